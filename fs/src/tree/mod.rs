//! The tree: names and files for the runtime's objects. docs/reference/tree.md is its manual.

mod attributes;
mod auditing;
mod caller_errors;
mod change;
mod ctl;
mod failures;
mod files;
mod guest;
mod line_buffer;
mod node;
mod open;
mod open_quota;
mod rights;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::SystemTime;

use forkd_store::Name;
use parking_lot::Mutex;

use caller_errors::CallerErrors;
use failures::UserLogs;
pub(crate) use files::{Caching, OpenFile};
use guest::{FileCaches, GUEST_ROOT};
pub(crate) use guest::{NewNode, RENAME_TIMEOUT, Space, Update};
pub(crate) use node::Node;
use node::{
    CALLER_ERRORS, CHANGES, CLONE, GUEST_FILES, JOB_PARTS, JobPart, OBJECT_PARTS, Part, ROOT_FILES,
    SANDBOX_PARTS,
};
pub(crate) use open_quota::Charge;
use open_quota::OpenQuota;

use crate::access::{Credentials, Right};
use crate::error::{Error, Result, error};
use crate::runtime::{Id, Object, ROOT, Sandbox, Service};

const HELP: &str = include_str!("help.txt");
const RUN_PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/forkd-run"));

#[derive(Debug, Clone, Copy)]
pub(crate) struct Attributes {
    pub number: u64,
    pub mode: u32,
    pub size: u64,
    pub blocks: u64,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

/// A directory entry.
pub(crate) struct Listed {
    pub name: OsString,
    pub number: u64,
    pub mode: u32,
}

/// The result of a lookup.
pub(crate) struct Found {
    pub node: Node,
    pub attributes: Attributes,
    /// Whether the name means this node for as long as the node exists.
    pub cacheable: bool,
    /// Whether reading it may give more than its size says.
    pub open_ended: bool,
}

impl Found {
    /// A guest may change any name at any time.
    fn in_guest((node, attributes): (Node, Attributes)) -> Self {
        Self { node, attributes, cacheable: false, open_ended: false }
    }
}

pub(crate) struct Tree {
    service: Arc<Service>,
    file_caches: FileCaches,
    user_logs: Mutex<UserLogs>,
    caller_errors: Mutex<CallerErrors>,
    open_quota: Arc<OpenQuota>,
}

fn not_found() -> Error {
    error!(ENOENT, "there is no such file")
}

impl Tree {
    pub(crate) fn new(service: Arc<Service>) -> Self {
        Self {
            service,
            file_caches: FileCaches::default(),
            user_logs: Mutex::default(),
            caller_errors: Mutex::default(),
            open_quota: Arc::default(),
        }
    }

    fn object(&self, id: Id) -> Result<Object> {
        self.service.object(id)
    }

    fn sandbox(&self, id: Id) -> Result<Arc<Sandbox>> {
        self.service.sandbox(id)
    }

    /// A sandbox, once its list of jobs is up to date.
    async fn with_jobs(&self, id: Id) -> Result<Arc<Sandbox>> {
        let sandbox = self.sandbox(id)?;
        sandbox.jobs_known().await;
        Ok(sandbox)
    }

    pub(crate) fn exists(&self, node: Node) -> bool {
        match node {
            Node::Job(id, job, _) => self.sandbox(id).is_ok_and(|sandbox| sandbox.jobs.get(job).is_ok()),
            _ => node.object().is_none_or(|id| self.object(id).is_ok()),
        }
    }

    /// The kernel no longer refers to `node`.
    pub(crate) fn forget(&self, node: Node) {
        if let Node::Guest(sandbox, path, _) = node {
            self.file_caches.forget(sandbox, path, self.sandbox(sandbox).is_err());
        }
    }

    fn found(&self, who: &Credentials, node: Node) -> Result<Found> {
        let open_ended = match node {
            Node::Job(id, job, JobPart::Stdout | JobPart::Stderr | JobPart::Exit) => {
                self.sandbox(id)?.jobs.get(job)?.exit_status().is_none()
            }
            _ => node.is_generated(),
        };
        let cacheable = !open_ended && !node.writes_wait();
        Ok(Found { node, attributes: self.own_attributes(who, node)?, cacheable, open_ended })
    }

    /// Anyone may pass through any directory but a guest's.
    pub(crate) async fn lookup(&self, who: &Credentials, dir: Node, name: &OsStr) -> Result<Found> {
        let text = name.to_str().unwrap_or_default();
        let valid = || text.parse::<Name>().ok();
        let caller_errors = CALLER_ERRORS.iter().find(|(fixed, _)| *fixed == text);
        let node = match dir {
            Node::Guest(id, dir, _) => {
                return self
                    .guest_fs(who, id, Right::Read)
                    .await?
                    .lookup(dir, name.as_bytes())
                    .await
                    .map(Found::in_guest);
            }
            Node::Object(id, Part::Dir) if text == GUEST_FILES && self.sandbox(id).is_ok() => {
                Some(Node::Guest(id, GUEST_ROOT, libc::S_IFDIR))
            }
            Node::Object(id, Part::Dir) if text == CHANGES => Some(Node::Object(id, Part::Changes)),
            Node::Root | Node::Object(_, Part::Dir) if caller_errors.is_some() => {
                caller_errors.map(|(_, scope)| Node::CallerErrors(*scope))
            }
            Node::Root => match valid() {
                Some(tag) => {
                    self.service.snapshots.find(&tag).await.map(|found| Node::Object(found.id, Part::Dir))
                }
                None => ROOT_FILES.iter().find(|(fixed, _)| *fixed == text).map(|(_, node)| *node),
            },
            Node::Object(id, Part::Children) if text == CLONE => Some(Node::Object(id, Part::CloneChild)),
            Node::Object(id, Part::Jobs) if text == CLONE => Some(Node::Object(id, Part::CloneJob)),
            Node::Object(id, Part::Children) => {
                self.object(id)?;
                valid()
                    .and_then(|name| self.service.registry.child(id, &name))
                    .map(|child| Node::Object(child, Part::Dir))
            }
            Node::Object(id, Part::Jobs) => {
                let sandbox = self.with_jobs(id).await?;
                valid().and_then(|name| sandbox.jobs.find(&name)).map(|job| Node::Job(id, job, JobPart::Dir))
            }
            _ => self
                .fixed_entries(dir, Some(text))?
                .into_iter()
                .find(|(entry, _)| entry == text)
                .map(|(_, node)| node),
        };
        match node.ok_or_else(not_found)? {
            Node::Object(id, Part::Newest(part)) => {
                let newest = self.with_jobs(id).await?.jobs.newest();
                let node =
                    newest.map_or(Node::Object(id, Part::Newest(part)), |job| Node::Job(id, job, part));
                Ok(Found { cacheable: false, ..self.found(who, node)? })
            }
            node => self.found(who, node),
        }
    }

    /// The entries of a directory with a fixed shape. Costly ones are left out unless `wanted`.
    fn fixed_entries(&self, dir: Node, wanted: Option<&str>) -> Result<Vec<(String, Node)>> {
        let mut entries = Vec::new();
        match dir {
            Node::Object(id, Part::Dir) => {
                let mut parts = OBJECT_PARTS.to_vec();
                match self.object(id)? {
                    Object::Sandbox(_) => parts.extend(SANDBOX_PARTS),
                    Object::Snapshot(snapshot) if wanted.is_none_or(|name| name == "parent") => {
                        parts.extend(
                            self.service
                                .snapshots
                                .named_ancestor(&snapshot)
                                .map(|_| ("parent", Part::Parent)),
                        );
                    }
                    Object::Snapshot(_) => {}
                }
                entries
                    .extend(parts.into_iter().map(|(name, part)| (name.to_owned(), Node::Object(id, part))));
                entries.push(("run".into(), Node::Run));
            }
            Node::Object(id, Part::Ports) => {
                let ports = self.sandbox(id)?.ports().into_keys();
                entries.extend(ports.map(|port| (port.to_string(), Node::Object(id, Part::Port(port)))));
            }
            Node::Job(id, job, JobPart::Dir) => {
                self.sandbox(id)?.jobs.get(job)?;
                entries.extend(JOB_PARTS.map(|(name, part)| (name.to_owned(), Node::Job(id, job, part))));
            }
            _ => return Err(error!(ENOTDIR, "it is not a directory")),
        }
        Ok(entries)
    }

    pub(crate) async fn list_with_dots(&self, who: &Credentials, dir: Node) -> Result<Vec<Listed>> {
        self.check_listing(who, dir)?;
        let show = |(name, node): (OsString, Node)| Listed { name, number: node.number(), mode: node.kind() };
        let mut entries: Vec<Listed> = [".", ".."].map(|name| show((name.into(), dir))).into();
        match dir {
            Node::Guest(id, dir, _) => {
                entries.extend(self.guest_fs(who, id, Right::Read).await?.list(dir).await?)
            }
            _ => entries.extend(self.list(dir).await?.into_iter().map(show)),
        }
        Ok(entries)
    }

    async fn list(&self, dir: Node) -> Result<Vec<(OsString, Node)>> {
        let registry = &self.service.registry;
        let entries = |objects: Vec<(Name, Id)>| {
            objects
                .into_iter()
                .map(|(name, id)| (name.as_str().into(), Node::Object(id, Part::Dir)))
                .collect()
        };
        Ok(match dir {
            Node::Root => {
                self.service.snapshots.discover().await?;
                let mut tags = registry.children(ROOT);
                // One that has sandboxes is listed, so that a walk of the tree finds them all.
                tags.retain(|(tag, id)| !tag.is_cache() || registry.child_count(*id) > 0);
                [ROOT_FILES.map(|(name, node)| (name.into(), node)).to_vec(), entries(tags)].concat()
            }
            Node::Object(id, Part::Children) => self.object(id).map(|_| entries(registry.children(id)))?,
            Node::Object(id, Part::Jobs) => {
                let jobs = self.with_jobs(id).await?.jobs.list().into_iter();
                jobs.map(|(name, job)| (name.as_str().into(), Node::Job(id, job, JobPart::Dir))).collect()
            }
            _ => self.fixed_entries(dir, None)?.into_iter().map(|(name, node)| (name.into(), node)).collect(),
        })
    }
}
