//! The top of a mounted tree.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkd_protocol::{Name, why_unreadable};
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::unistd::{User, geteuid};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::dir::Dir;
use crate::error::{Errno, Error, Result, if_visible};
use crate::id::{Id, parse_name};
use crate::raw;
use crate::sandbox::Sandbox;
use crate::snapshot::{Snapshot, SnapshotInfo};

/// `$FORKD_ROOT`, or `/forkd`.
pub fn default_root() -> PathBuf {
    let root = std::env::var_os("FORKD_ROOT").filter(|root| !root.is_empty());
    root.map_or_else(|| "/forkd".into(), PathBuf::from)
}

/// A user's name, or else number.
pub fn user_name(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// It holds only a path, so it goes on working when the tree is mounted again.
#[derive(Clone)]
pub struct Tree(Arc<Path>);

impl Tree {
    /// The tree at [`default_root`]. It fails unless a daemon answers.
    pub fn open() -> Result<Self> {
        let tree = Self::at(&default_root())?;
        tree.check().map(|()| tree)
    }

    /// The tree at `root`, which need not be mounted yet.
    pub fn at(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|cause| Error::io("find the tree", cause))?;
        Ok(Self(root.into()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path_of(&self, tag: &Name) -> PathBuf {
        self.0.join(tag.as_str())
    }

    /// Fails unless a daemon answers.
    pub fn check(&self) -> Result<()> {
        self.read(".status").map(drop)
    }

    /// Reads one of the files at the top, such as `.metrics`.
    pub fn read(&self, file: &str) -> Result<String> {
        raw::read_text(AT_FDCWD, &self.0.join(file)).map_err(|errno| self.unreachable(errno))
    }

    /// The fields of `.status` that `T` has.
    pub fn status<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.read(".status")?).map_err(|cause| {
            Error::new(Errno::EPROTO, format_args!("{:?} is not a tree of this forkd: {cause}", self.0))
        })
    }

    /// Fails with `EACCES` unless this is the daemon's user, who alone can reach the store and signal the
    /// daemon. `action` ends the message.
    pub fn require_operator(&self, action: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Daemon {
            uid: u32,
        }
        let Daemon { uid } = self.status()?;
        if uid != geteuid().as_raw() {
            let (root, user) = (&self.0, user_name(uid));
            let cause = format!("the daemon of {root:?} runs as {user}, and only that user can {action}");
            return Err(Error::new(Errno::EACCES, cause));
        }
        Ok(())
    }

    pub(crate) fn unreachable(&self, errno: Errno) -> Error {
        match errno {
            Errno::EINTR => Error::new(errno, "the caller stopped waiting"),
            _ => Error::new(Errno::ENOTCONN, why_unreadable(&self.0, errno)),
        }
    }

    /// The tags of the snapshots that are not [a cache](Name::is_cache), sorted.
    pub fn tags(&self) -> Result<Vec<Name>> {
        Ok(self.listed_tags()?.into_iter().filter(|tag| !tag.is_cache()).collect())
    }

    /// The tag of every snapshot, sorted.
    pub fn all_tags(&self) -> Result<Vec<Name>> {
        let mut tags = BTreeSet::from_iter(self.listed_tags()?);
        // An older daemon lacks the file, and lists every tag.
        if self.0.join(".cache").exists() {
            tags.extend(self.read(".cache")?.lines().flat_map(parse_name));
        }
        Ok(Vec::from_iter(tags))
    }

    fn listed_tags(&self) -> Result<Vec<Name>> {
        self.check()?;
        Dir::open(self, "", "tree".into(), OFlag::O_PATH)?.names(".")
    }

    /// Whether any user has a snapshot of this name.
    pub fn has(&self, tag: &Name) -> bool {
        self.path_of(tag).is_dir()
    }

    pub fn snapshot(&self, tag: impl AsRef<str>) -> Result<Snapshot> {
        let tag = parse_name(tag.as_ref())?;
        let dir = Dir::open(self, tag.as_str(), format!("snapshot {tag}"), OFlag::O_RDONLY)?;
        Ok(Snapshot { tag, dir })
    }

    /// As [`Self::snapshot`], for a tag that a person typed: if there is none, the error lists those that exist.
    pub fn find_snapshot(&self, tag: &str) -> Result<Snapshot> {
        if parse_name(tag).is_ok_and(|tag| self.has(&tag)) {
            return self.snapshot(tag);
        }
        let tags: Vec<String> = self.tags()?.iter().map(Name::to_string).collect();
        let known = match tags.is_empty() {
            true => "`forkd bake` makes one".into(),
            false => format!("the tags are {}", tags.join(", ")),
        };
        Err(Error::new(Errno::ENOENT, format_args!("there is no snapshot {tag:?}; {known}")))
    }

    pub fn sandbox(&self, id: &Id) -> Result<Sandbox> {
        self.open_sandbox(id.clone(), OFlag::O_RDONLY)
    }

    /// A sandbox that this user has just made. Its rights are known, so the daemon is not asked.
    pub(crate) fn new_sandbox(&self, id: Id) -> Result<Sandbox> {
        self.open_sandbox(id, OFlag::O_PATH)
    }

    fn open_sandbox(&self, id: Id, access: OFlag) -> Result<Sandbox> {
        Ok(Sandbox { dir: Dir::open(self, &id.path(), format!("sandbox {id}"), access)?, id })
    }

    /// Every snapshot that this user may read, cached ones too.
    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.describe_snapshots(&self.all_tags()?)
    }

    /// The same without [the cached ones](Name::is_cache).
    pub fn named_snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.describe_snapshots(&self.tags()?)
    }

    fn describe_snapshots(&self, tags: &[Name]) -> Result<Vec<SnapshotInfo>> {
        let info = |tag: &Name| if_visible(self.snapshot(tag).and_then(|snapshot| snapshot.info()));
        tags.iter().filter_map(|tag| info(tag).transpose()).collect()
    }

    /// What `describe` says of every sandbox that this user may read, parents first.
    pub fn sandboxes<T>(&self, describe: impl Fn(&Sandbox) -> Result<T>) -> Result<Vec<T>> {
        let (mut pending, mut found) = (Vec::new(), Vec::new());
        for tag in self.listed_tags()? {
            pending.extend(if_visible(self.snapshot(&tag).and_then(|it| it.children()))?.unwrap_or_default());
        }
        pending.reverse();
        while let Some(id) = pending.pop() {
            let seen = self.sandbox(&id).and_then(|it| Ok((describe(&it)?, it.children()?)));
            if let Some((description, children)) = if_visible(seen)? {
                found.push(description);
                pending.extend(children.into_iter().rev());
            }
        }
        Ok(found)
    }
}
