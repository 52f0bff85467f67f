//! Snapshots, and forking them.

use std::time::Duration;

use forkd_fs::units::format_duration;
use forkd_store::Name;
use serde::Deserialize;

use super::{Dir, Id, Lease, Mode, Sandbox, Unclaimed, name, unique_name};
use crate::error::Result;
use crate::task::shielded;

/// A snapshot's `info`. Most of it is unknown until the snapshot is `ready`.
#[derive(Deserialize)]
pub(crate) struct SnapshotInfo {
    pub name: Name,
    pub state: String,
    pub parent: Option<Name>,
    pub parent_id: Option<String>,
    pub depth: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub page_bytes: Option<u64>,
    pub device_state_bytes: Option<u64>,
    pub source: Option<String>,
    pub mode: Option<String>,
    pub pause_ms: Option<f64>,
    pub created_unix_ms: u64,
}

pub(crate) struct Snapshot {
    pub tag: Name,
    pub(super) dir: Dir,
}

impl Snapshot {
    pub(crate) fn info(&self) -> Result<SnapshotInfo> {
        self.dir.json("info")
    }

    pub(crate) fn children(&self) -> Result<Vec<Id>> {
        Ok(self.dir.names("children")?.into_iter().map(|name| Id::new(&self.tag, name)).collect())
    }

    /// Forks `count` children, all or none, under names that are never used again.
    pub(crate) fn fork(&self, count: u32) -> Result<Unclaimed> {
        let prefix = format!("{}-", unique_name("sb")?);
        let id = |nth| Ok(Id::new(&self.tag, name(&format!("{prefix}{nth}"))?));
        let ids = (1..=count).map(id).collect::<Result<_>>()?;
        // An interrupted fork may or may not have happened, and then nobody would know to undo it.
        shielded(|| self.dir.control(&format!("fork {count} {prefix}")))?;
        Ok(Unclaimed::new(&self.dir.tree, ids))
    }

    pub(crate) fn fork_as(&self, name: &Name) -> Result<Unclaimed> {
        shielded(|| self.dir.make_child(name))?;
        Ok(Unclaimed::new(&self.dir.tree, vec![Id::new(&self.tag, name.clone())]))
    }

    /// Forks a child that lasts as long as its lease.
    pub(crate) fn lease(&self) -> Result<(Sandbox, Lease)> {
        let lease = self.dir.lease("children")?;
        Ok((self.dir.tree.sandbox(&Id::new(&self.tag, lease.name.clone()))?, lease))
    }

    /// Makes `to` a snapshot with no parent, from a child that has only just started.
    pub(crate) fn flatten_into(&self, to: &Name) -> Result<()> {
        let (child, _lease) = self.lease()?;
        child.branch(to, Mode::Full, true)?;
        child.remove()
    }

    pub(crate) fn expire(&self, after: Duration) -> Result<()> {
        self.dir.control(&format!("expire {}", format_duration(Some(after))))
    }

    pub(crate) fn network(&self) -> Result<String> {
        self.dir.network()
    }

    pub(crate) fn check_control(&self) -> Result<()> {
        self.dir.check_control()
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.dir.remove()
    }
}
