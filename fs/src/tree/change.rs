//! Making, removing and moving things in the tree.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use super::{Found, JobPart, NewNode, Node, OpenFile, Part, Tree};
use crate::command;
use crate::error::{Errno, Error, Result, error};
use crate::runtime::ROOT;

impl Tree {
    pub(crate) async fn make(&self, dir: Node, name: &OsStr, new: NewNode) -> Result<Found> {
        match (dir, new) {
            (Node::Guest(id, dir, _), new) => {
                self.visit(id).await?.make(dir, name.as_bytes(), new).await.map(Found::in_guest)
            }
            (_, NewNode::Plain { mode, .. }) if mode & libc::S_IFMT == libc::S_IFDIR => {
                self.found(self.make_dir(dir, name).await?)
            }
            _ => self.refuse_file(dir, name),
        }
    }

    pub(crate) async fn create(
        &self,
        dir: Node,
        name: &OsStr,
        mode: u32,
        flags: i32,
    ) -> Result<(Found, Arc<dyn OpenFile>)> {
        let Node::Guest(id, dir, _) = dir else { return self.refuse_file(dir, name) };
        let (made, file) = self.visit(id).await?.create(dir, name.as_bytes(), mode, flags).await?;
        Ok((Found::in_guest(made), file))
    }

    async fn make_dir(&self, dir: Node, name: &OsStr) -> Result<Node> {
        let text = name.to_string_lossy();
        let make = async {
            match dir {
                Node::Root => Err(Error { errno: Errno::EPERM, ..self.runtime.no_such_tag(&text) }),
                Node::Object(id, Part::Children) => {
                    let children = self.runtime.fork(&self.object(id)?, vec![command::name(&text)?]).await?;
                    Ok(Node::Object(children[0].id, Part::Dir))
                }
                Node::Object(id, Part::Jobs) => {
                    let job = self.with_jobs(id).await?.jobs.create(command::name(&text)?)?;
                    Ok(Node::Job(id, job.id, JobPart::Dir))
                }
                _ => Err(error!(EPERM, "directories are made in children/, to fork, and in jobs/")),
            }
        };
        let made = make.await;
        self.noted(dir, format_args!("mkdir {text}"), made)
    }

    fn refuse_file<T>(&self, dir: Node, name: &OsStr) -> Result<T> {
        self.own_attributes(dir)?;
        let refusal =
            error!(EPERM, "there is no such file, and none can be made here; .help lists the files");
        self.noted(dir, format_args!("create {}", name.display()), Err(refusal))
    }

    /// Removes a directory. A fixed one stays, so that `rm -rf` can go on, and its node is given.
    pub(crate) async fn remove_dir(&self, dir: Node, name: &OsStr) -> Result<Option<Node>> {
        if let Node::Guest(id, dir, _) = dir {
            return self.visit(id).await?.remove(dir, name.as_bytes(), true).await.map(|()| None);
        }
        let node = self.lookup(dir, name).await?.node;
        let remove = async {
            match node {
                Node::Object(id, Part::Dir) => self.runtime.remove(self.object(id)?).await.map(|()| None),
                Node::Job(id, job, JobPart::Dir) => {
                    let jobs = &self.sandbox(id)?.jobs;
                    jobs.remove(&jobs.get(job)?);
                    Ok(None)
                }
                Node::Object(..) if self.list(node).await?.is_empty() => Ok(Some(node)),
                _ => Err(error!(ENOTEMPTY, "it is not empty")),
            }
        };
        let operation = format!("rmdir {}", name.display());
        self.noted(dir, operation, remove.await)
    }

    /// Removing a fixed file succeeds and does nothing, so that `rm -rf` can go on.
    pub(crate) async fn remove_file(&self, dir: Node, name: &OsStr) -> Result<()> {
        match dir {
            Node::Guest(id, dir, _) => self.visit(id).await?.remove(dir, name.as_bytes(), false).await,
            Node::Object(_, Part::Ports) => match self.lookup(dir, name).await?.node {
                Node::Object(id, Part::Port(port)) => self.sandbox(id)?.ports.unexpose(port),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    pub(crate) async fn rename(&self, from: (Node, &OsStr), to: (Node, &OsStr), flags: u32) -> Result<()> {
        match (from.0, to.0) {
            (Node::Guest(id, old, _), Node::Guest(other, new, _)) if id == other => {
                return self
                    .visit(id)
                    .await?
                    .rename((old, from.1.as_bytes()), (new, to.1.as_bytes()), flags)
                    .await;
            }
            (Node::Guest(..), Node::Guest(..)) => {
                return Err(error!(EXDEV, "each guest has a filesystem of its own"));
            }
            _ => {}
        }
        let rename = async {
            let parent = match to.0 {
                _ if flags & !libc::RENAME_NOREPLACE != 0 => {
                    return Err(error!(EINVAL, "names cannot be exchanged"));
                }
                Node::Root => Some(ROOT),
                Node::Object(id, Part::Children) => Some(id),
                _ => None,
            };
            let (Node::Object(id, Part::Dir), Some(parent)) =
                (self.lookup(from.0, from.1).await?.node, parent)
            else {
                return Err(error!(
                    EPERM,
                    "only a snapshot can be renamed, and a sandbox moved to a children/"
                ));
            };
            self.runtime.relocate(self.object(id)?, parent, command::name(&to.1.to_string_lossy())?).await
        };
        let renamed = rename.await;
        self.noted(from.0, format_args!("mv {} {}", from.1.display(), to.1.display()), renamed)
    }
}
