//! What `stat`, `readlink`, `access` and `df` see.

use std::ffi::OsString;

use super::{Attributes, GUEST_FILES, JobPart, Node, Part, RUN_PROGRAM, Space, Tree, Update, files};
use crate::error::{Error, Result, error};
use crate::runtime::Object;

impl Tree {
    pub(crate) async fn attributes(&self, node: Node) -> Result<Attributes> {
        match node {
            Node::Guest(id, path, kind) => self.visit(id).await?.attributes(path, kind).await,
            _ => self.own_attributes(node),
        }
    }

    /// The attributes that need no guest. It fails if the node is gone.
    pub(super) fn own_attributes(&self, node: Node) -> Result<Attributes> {
        let mut modified = match node {
            Node::Object(id, _) | Node::Guest(id, ..) => self.object(id)?.created(),
            Node::Job(id, job, _) => self.sandbox(id)?.jobs.get(job)?.created,
            _ => self.runtime.started,
        };
        // Files that are made up as they are read have size 0, as in /proc: some readers trust a
        // size, and would cut such a file short.
        let size = match node {
            Node::Run => RUN_PROGRAM.len() as u64,
            Node::Help | Node::RootError | Node::Object(_, Part::Error | Part::Console | Part::Port(_)) => {
                self.text(node)?.len() as u64
            }
            Node::Object(_, Part::Parent | Part::Root) => self.own_link(node)?.len() as u64,
            Node::Job(id, job, part) => {
                let job = self.sandbox(id)?.jobs.get(job)?;
                modified = job.ended().filter(|_| part != JobPart::Dir).unwrap_or(modified);
                match part {
                    JobPart::Exit => job.status().map_or(0, |status| files::exit_text(status).len() as u64),
                    _ => part.lane().map_or(0, |lane| job.output_len(lane)),
                }
            }
            _ => 0,
        };
        let (uid, gid) = crate::mounts::owner();
        let (number, mode, blocks) = (node.number(), node.mode(), size.div_ceil(512));
        Ok(Attributes {
            number,
            mode,
            size,
            blocks,
            links: 1,
            uid,
            gid,
            accessed: modified,
            modified,
            changed: modified,
        })
    }

    /// The tree's own files take truncation and new times, as `>` and `cp` need, and ignore them.
    pub(crate) async fn update(&self, node: Node, update: Update) -> Result<Attributes> {
        if let Node::Guest(id, path, kind) = node {
            return self.visit(id).await?.update(path, kind, update).await;
        }
        let now = self.own_attributes(node)?;
        let same = |new: Option<u32>, old: u32| new.is_none_or(|new| new == old);
        let same_mode = same(update.mode.map(|mode| mode & 0o7777), now.mode & 0o7777);
        if node.takes_writes()
            || (same_mode && same(update.uid, now.uid) && same(update.gid, now.gid) && update.size.is_none())
        {
            return Ok(now);
        }
        self.noted(
            node,
            "chmod, chown or truncate",
            Err(error!(EPERM, "the tree's own files cannot be changed")),
        )
    }

    /// As access(2). Only the user who mounted the tree reaches it, and may read and write it all.
    pub(crate) async fn check_access(&self, node: Node, wanted: i32) -> Result<()> {
        let executing = wanted & libc::X_OK != 0 && node.mode() & libc::S_IFMT != libc::S_IFDIR;
        let attributes = if executing { self.attributes(node).await? } else { self.own_attributes(node)? };
        if executing && attributes.mode & 0o111 == 0 {
            Err(error!(EACCES, "it is not a program"))
        } else {
            Ok(())
        }
    }

    pub(crate) async fn read_link(&self, node: Node) -> Result<OsString> {
        match node {
            Node::Guest(id, path, _) => self.visit(id).await?.read_link(path).await,
            _ => self.own_link(node).map(Into::into),
        }
    }

    fn own_link(&self, node: Node) -> Result<String> {
        let Node::Object(id, part) = node else { return Err(error!(EINVAL, "it is not a link")) };
        match (self.object(id)?, part) {
            (Object::Snapshot(snapshot), Part::Parent) => self
                .runtime
                .named_ancestor(&snapshot)
                .map(|parent| format!("../{parent}"))
                .ok_or_else(Error::gone),
            (_, Part::Root) => Ok(GUEST_FILES.into()),
            _ => Err(error!(EINVAL, "it is not a link")),
        }
    }

    pub(crate) async fn space(&self, node: Node) -> Result<Space> {
        match node {
            Node::Guest(id, path, _) => self.visit(id).await?.space(path).await,
            _ => Ok(Space { block_size: 4096, ..Space::default() }),
        }
    }
}
