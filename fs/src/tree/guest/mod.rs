//! `root/`: a guest's filesystem, by way of its agent. Every answer is checked before it is shown.

mod change;
mod file;
mod links;
mod paths;

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use forkd_vmm::wire::files::{FileReply, FileRequest, Stat, Target, Time};
use forkd_vmm::wire::{Reply, Request};
use parking_lot::Mutex;

pub(crate) use change::{NewNode, RENAME_TIMEOUT, Update};
use file::RemoteHandle;
pub(crate) use paths::{GUEST_ROOT, PathId};
use paths::{Paths, QueryTime};

use super::node::serial;
use super::{Attributes, Listed, Node};
use crate::access::Ownership;
use crate::error::{Errno, Error, Result, error};
use crate::runtime::{Guest, Id, InUse, Sandbox};

const MAX_ENTRIES: usize = 500_000;

/// What is known of each sandbox's files.
#[derive(Default)]
pub(super) struct FileCaches(Mutex<HashMap<Id, Arc<FileCache>>>);

#[derive(Default)]
struct FileCache {
    paths: Mutex<Paths>,
    /// The ids of the sandbox's user, for the guest and the `user` setting that were last asked about.
    owner: Mutex<Option<(OwnerKey, Option<Owner>)>>,
}

type OwnerKey = (Id, Option<String>);
type Owner = (u32, u32);

impl FileCaches {
    /// Waits for the sandbox to start.
    pub(super) async fn guest_fs(&self, sandbox: Arc<Sandbox>, ownership: Ownership) -> Result<GuestFs> {
        let (in_use, guest) = (Arc::new(sandbox.begin_use()), sandbox.guest_for_files().await?);
        let cache = self.0.lock().entry(sandbox.id).or_default().clone();
        let user = sandbox.settings().user.clone();
        let Ownership { uid, gid, .. } = ownership;
        Ok(GuestFs { sandbox: sandbox.id, guest, in_use, cache, user, host_owner: (uid, gid) })
    }

    pub(super) fn forget(&self, sandbox: Id, path: PathId, sandbox_is_gone: bool) {
        let mut file_caches = self.0.lock();
        if sandbox_is_gone || file_caches.get(&sandbox).is_some_and(|cache| cache.paths.lock().forget(path)) {
            file_caches.remove(&sandbox);
        }
    }
}

/// One operation on a guest's files.
pub(crate) struct GuestFs {
    sandbox: Id,
    guest: Arc<Guest>,
    in_use: Arc<InUse>,
    cache: Arc<FileCache>,
    user: Option<String>,
    /// The sandbox's owner and group, which stand for that user on the host.
    host_owner: Owner,
}

/// The size of a filesystem and what is free of it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Space {
    pub block_size: u32,
    pub blocks: u64,
    pub free_blocks: u64,
    pub files: u64,
    pub free_files: u64,
}

fn bad_reply() -> Error {
    error!(EIO, "the guest's answer is invalid")
}

/// Sends a request now. `None` is a bare success.
fn ask(
    guest: &Guest,
    request: FileRequest,
) -> impl Future<Output = Result<Option<FileReply>>> + Send + use<> {
    let reply = guest.vm.agent().request(Request::File(request));
    async move {
        match reply.await {
            Ok(Reply::File(reply)) => Ok(Some(reply)),
            Ok(Reply::Done) => Ok(None),
            Ok(Reply::Bytes(_)) => Err(bad_reply()),
            Err(forkd_vmm::Error::Died(cause)) => Err(error!(ESTALE, "{cause}")),
            Err(error) => Err(error.into()),
        }
    }
}

fn is_plausible(stat: &Stat) -> bool {
    use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_IFSOCK};
    let known = [S_IFREG, S_IFDIR, S_IFLNK, S_IFIFO, S_IFSOCK, S_IFCHR, S_IFBLK]
        .contains(&(stat.mode & libc::S_IFMT));
    known && i64::try_from(stat.size).is_ok()
}

fn stat_in(reply: Option<FileReply>) -> Result<Stat> {
    match reply {
        Some(FileReply::Stat(stat)) if is_plausible(&stat) => Ok(stat),
        _ => Err(bad_reply()),
    }
}

fn system_time(time: Time) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs().min(1 << 40));
    let whole = if time.seconds < 0 { UNIX_EPOCH - seconds } else { UNIX_EPOCH + seconds };
    whole + Duration::from_nanos(time.nanos.min(999_999_999).into())
}

impl FileCache {
    fn now(&self, guest: &Guest) -> QueryTime {
        let (activity, edits) = (guest.vm.agent().activity(), self.paths.lock().edits);
        QueryTime { guest: guest.id, activity, edits, at: Instant::now() }
    }

    /// Sends a change now, and gives the query time of its answer.
    fn edit(
        &self,
        guest: &Guest,
        request: FileRequest,
    ) -> (QueryTime, impl Future<Output = Result<Option<FileReply>>> + Send + use<>) {
        self.paths.lock().edits += 1;
        (self.now(guest), ask(guest, request))
    }
}

impl GuestFs {
    fn now(&self) -> QueryTime {
        self.cache.now(&self.guest)
    }

    fn path(&self, id: PathId, child: Option<&[u8]>) -> Result<forkd_vmm::wire::ByteBuf> {
        self.cache.paths.lock().path(id, child).map(Into::into)
    }

    fn target(&self, id: PathId) -> Result<Target> {
        let handle = self.cache.paths.lock().handle(id, self.guest.id)?;
        handle.map_or_else(|| self.path(id, None).map(Target::Path), |handle| Ok(Target::Open(handle)))
    }

    /// The guest's ids for the sandbox's user, if the guest knows them.
    async fn owner(&self) -> Result<Option<Owner>> {
        let key = (self.guest.id, self.user.clone());
        let known = self.cache.owner.lock().clone().filter(|(asked, _)| *asked == key);
        if let Some((_, owner)) = known {
            return Ok(owner);
        }
        let owner = match ask(&self.guest, FileRequest::Owner { user: self.user.clone() }).await {
            Ok(Some(FileReply::Owner { uid, gid })) => Some((uid, gid)),
            Err(error) if error.errno == Errno::ESTALE => return Err(error),
            _ => None,
        };
        *self.cache.owner.lock() = Some((key, owner));
        Ok(owner)
    }

    fn number(&self, stat: &Stat) -> u64 {
        serial((self.sandbox, stat.filesystem, stat.inode))
    }

    /// A guest's file as the host sees it: with nothing that would carry power in a copy, and the
    /// sandbox user's files as its owner's.
    fn show(&self, id: PathId, stat: &Stat, owner: Option<Owner>) -> (Node, Attributes) {
        let kind = stat.mode & libc::S_IFMT;
        let mode = kind | stat.mode & if kind == libc::S_IFDIR { 0o3777 } else { 0o1777 };
        let (host_uid, host_gid) = self.host_owner;
        let attributes = Attributes {
            number: self.number(stat),
            mode,
            size: stat.size,
            blocks: stat.blocks,
            links: stat.links,
            uid: if owner.is_some_and(|(uid, _)| uid == stat.uid) { host_uid } else { stat.uid },
            gid: if owner.is_some_and(|(_, gid)| gid == stat.gid) { host_gid } else { stat.gid },
            accessed: system_time(stat.atime),
            modified: system_time(stat.mtime),
            changed: system_time(stat.ctime),
        };
        (Node::Guest(self.sandbox, id, kind), attributes)
    }

    pub(crate) async fn lookup(&self, dir: PathId, name: &[u8]) -> Result<(Node, Attributes)> {
        let (owner, path, now) = (self.owner().await?, self.path(dir, Some(name))?, self.now());
        let cached = self.cache.paths.lock().cached_lookup(dir, name, &now);
        let (stat, queried) = match cached {
            Some(known) => known.ok_or_else(super::not_found)?,
            None => {
                let asked = ask(&self.guest, FileRequest::Stat(Target::Path(path))).await.and_then(stat_in);
                if asked.as_ref().is_err_and(|error| error.errno == Errno::ENOENT) {
                    self.cache.paths.lock().unbind(dir, name);
                }
                (asked?, now)
            }
        };
        let id = self.cache.paths.lock().bind(dir, name, stat, queried);
        Ok(self.show(id, &stat, owner))
    }

    pub(crate) async fn attributes(&self, id: PathId, kind: u32) -> Result<Attributes> {
        let (owner, now) = (self.owner().await?, self.now());
        let cached = self.cache.paths.lock().cached_stat(id).filter(|(_, queried)| queried.exact(&now));
        let (stat, queried) = match cached {
            Some(cached) => cached,
            None => (stat_in(ask(&self.guest, FileRequest::Stat(self.target(id)?)).await?)?, now),
        };
        self.confirm(id, kind, stat, queried, owner)
    }

    /// Takes a fresh `stat` for a path that the kernel knows to be of type `kind`.
    fn confirm(
        &self,
        id: PathId,
        kind: u32,
        stat: Stat,
        queried: QueryTime,
        owner: Option<Owner>,
    ) -> Result<Attributes> {
        let mut paths = self.cache.paths.lock();
        if stat.mode & libc::S_IFMT != kind {
            paths.invalidate(id);
            return Err(Error::gone());
        }
        paths.cache_stat(id, stat, queried);
        Ok(self.show(id, &stat, owner).1)
    }

    pub(crate) async fn read_link(&self, id: PathId) -> Result<OsString> {
        let reply = ask(&self.guest, FileRequest::ReadLink { path: self.path(id, None)? }).await?;
        let Some(FileReply::Bytes(target)) = reply else { return Err(bad_reply()) };
        let mut dir = self.cache.paths.lock().names(id)?;
        dir.pop();
        let shown = links::confine(&dir, &target);
        if shown.len() >= libc::PATH_MAX as usize {
            return Err(error!(ENAMETOOLONG, "the link's target is too long"));
        }
        Ok(OsString::from_vec(shown))
    }

    pub(crate) async fn list(&self, dir: PathId) -> Result<Vec<Listed>> {
        let (remote, asked) = (RemoteHandle::new(&self.guest), self.now());
        let (handle, flags) = (remote.handle, libc::O_RDONLY | libc::O_DIRECTORY);
        let opened =
            ask(&self.guest, FileRequest::Open { handle, path: self.path(dir, None)?, flags, create: None });
        let mut batch = ask(&self.guest, FileRequest::List { handle });
        opened.await?;
        let mut all = Vec::new();
        for _ in 0..MAX_ENTRIES {
            let Some(FileReply::Entries { entries, more }) = batch.await? else { return Err(bad_reply()) };
            for entry in entries {
                let name = entry.name.into_vec();
                let odd = matches!(&name[..], b"" | b"." | b"..")
                    || name.iter().any(|byte| matches!(byte, b'/' | 0));
                if odd || name.len() > paths::LONGEST_NAME || !is_plausible(&entry.stat) {
                    return Err(bad_reply());
                }
                all.push((name, entry.stat));
            }
            if all.len() > MAX_ENTRIES {
                break;
            } else if more {
                batch = ask(&self.guest, FileRequest::List { handle });
                continue;
            }
            let show = |(name, stat): &(Vec<u8>, Stat)| Listed {
                name: OsString::from_vec(name.clone()),
                number: self.number(stat),
                mode: stat.mode,
            };
            let listed = all.iter().map(show).collect();
            if self.cache.paths.lock().edits == asked.edits {
                self.cache.paths.lock().set_listing(dir, asked, all.into_iter());
            }
            return Ok(listed);
        }
        Err(error!(EOVERFLOW, "the directory has over {MAX_ENTRIES} entries; list it with `run`"))
    }

    pub(crate) async fn space(&self, id: PathId) -> Result<Space> {
        let path = self.path(id, None).or_else(|_| self.path(GUEST_ROOT, None))?;
        match ask(&self.guest, FileRequest::Space { path }).await? {
            Some(FileReply::Space { block_size, blocks, free_blocks, files, free_files }) => {
                Ok(Space { block_size: block_size.max(512), blocks, free_blocks, files, free_files })
            }
            _ => Err(bad_reply()),
        }
    }
}
