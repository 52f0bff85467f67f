//! Sandboxes, and their `ctl`.

use forkd_store::Name;
use serde::Deserialize;

use super::{Dir, Id, Lease, Tree};
use crate::error::{Errno, Result};
use crate::task::{call, shielded};

/// A sandbox's `info`.
#[derive(Deserialize)]
pub(crate) struct SandboxInfo {
    /// The daemon's own, which no other sandbox ever has.
    pub id: String,
    pub state: String,
    pub snapshot: Name,
    pub pid: Option<u32>,
    #[serde(default)]
    pub branches: u64,
    pub created_unix_ms: u64,
    pub used_unix_ms: Option<u64>,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    Live,
    Diff,
    Full,
}

#[derive(Clone)]
pub(crate) struct Sandbox {
    pub id: Id,
    pub(super) dir: Dir,
}

impl Sandbox {
    pub(crate) fn network(&self) -> Result<String> {
        self.dir.network()
    }

    pub(crate) fn info(&self) -> Result<SandboxInfo> {
        self.dir.json("info")
    }

    /// Whether it has been removed, or its daemon has ended.
    pub(crate) fn is_gone(&self) -> bool {
        self.info().is_err_and(|error| matches!(error.errno, Errno::ENOENT | Errno::ENOTCONN))
    }

    /// Whether its id still leads to it, and not to another that has taken the name.
    pub(crate) fn is_in_place(&self) -> bool {
        let there = self.dir.tree.sandbox(&self.id).and_then(|there| there.info());
        self.info().is_ok_and(|own| there.is_ok_and(|there| there.id == own.id))
    }

    pub(crate) fn children(&self) -> Result<Vec<Id>> {
        Ok(self.dir.names("children")?.into_iter().map(|name| self.id.child(name)).collect())
    }

    /// In bytes.
    pub(crate) fn memory_limit(&self) -> Result<Option<u64>> {
        let settings = self.dir.read("ctl")?;
        let limit = settings.lines().find_map(|line| line.strip_prefix("memory "));
        limit.filter(|limit| *limit != "max").map(forkd_fs::units::parse_size).transpose()
    }

    pub(crate) fn limit_memory(&self, mebibytes: u32) -> Result<()> {
        self.dir.control(&format!("memory {mebibytes}M"))
    }

    /// Waits until it runs.
    pub(crate) fn wait(&self) -> Result<()> {
        self.dir.control("wait")
    }

    /// Has the guest's agent answer a question that no cache can.
    pub(crate) fn ping(&self) -> Result<()> {
        self.wait()?;
        let root = self.root()?;
        call(|| nix::sys::statvfs::fstatvfs(&root)).map(drop).map_err(|errno| self.dir.plain(errno))
    }

    pub(crate) fn hibernate(&self) -> Result<()> {
        self.dir.control("hibernate")
    }

    pub(crate) fn resume(&self) -> Result<()> {
        self.dir.control("resume")
    }

    pub(crate) fn branch(&self, tag: &Name, mode: Mode, wait: bool) -> Result<()> {
        let mode = match mode {
            Mode::Live => "live",
            Mode::Diff => "diff",
            Mode::Full => "full",
        };
        self.dir.control(&format!("branch {tag} {mode}{}", if wait { "" } else { " nowait" }))
    }

    pub(crate) fn restore(&self, tag: &Name) -> Result<()> {
        self.dir.control(&format!("restore {tag}"))
    }

    /// Forks it as it is now. The child lasts as long as its lease.
    pub(crate) fn lease(&self) -> Result<(Self, Lease)> {
        let lease = self.dir.lease("children")?;
        Ok((self.dir.tree.sandbox(&self.id.child(lease.name.clone()))?, lease))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.dir.remove()
    }
}

/// New sandboxes that nobody has been told of. They are removed unless they are claimed.
pub(crate) struct Unclaimed {
    tree: Tree,
    ids: Vec<Id>,
}

impl Unclaimed {
    pub(super) fn new(tree: &Tree, ids: Vec<Id>) -> Self {
        Self { tree: tree.clone(), ids }
    }

    pub(crate) fn ids(&self) -> &[Id] {
        &self.ids
    }

    /// Gives each its memory limit, of which 0 is none, and waits until all run.
    pub(crate) fn prepare(&self, memory_limit_mib: Option<u32>) -> Result<()> {
        if let Some(limit) = memory_limit_mib.filter(|limit| *limit > 0) {
            self.ids.iter().try_for_each(|id| self.tree.sandbox(id)?.limit_memory(limit))?;
        }
        self.ids.iter().try_for_each(|id| self.tree.sandbox(id)?.wait())
    }

    pub(crate) fn claim(mut self) {
        self.ids.clear();
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        // The last are the least likely to have begun to start.
        for id in self.ids.iter().rev() {
            match shielded(|| self.tree.sandbox(id)?.remove()) {
                Err(error) if error.errno != Errno::ENOENT => {
                    eprintln!("forkd: cannot remove the unclaimed sandbox {id}: {error}");
                }
                _ => {}
            }
        }
    }
}
