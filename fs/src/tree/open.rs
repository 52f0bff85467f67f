//! What opening each file does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forkd_store::Name;
use serde::Serialize;

use super::ctl::Ctl;
use super::files::{EventReader, Exit, Input, Lease, OpenFile, Output, ProgramWriter, RunProgram, Text};
use super::rights::rights_to_open;
use super::{HELP, JobPart, Node, Part, Tree};
use crate::access::{Credentials, Right};
use crate::command;
use crate::error::{Error, Result};
use crate::runtime::{Object, Target};

fn json(value: impl Serialize) -> Result<Vec<u8>> {
    let text = serde_json::to_string_pretty(&value).map_err(|cause| Error::io("write JSON", cause))?;
    Ok((text + "\n").into())
}

/// A name that `taken` does not know, for a `.clone`.
fn fresh_name(taken: impl Fn(&Name) -> bool) -> Result<Name> {
    static LAST: AtomicU64 = AtomicU64::new(0);
    loop {
        let name = command::name(&format!("run-{}", LAST.fetch_add(1, Ordering::Relaxed) + 1))?;
        if !taken(&name) {
            return Ok(name);
        }
    }
}

impl Tree {
    /// `flags` are those of open(2).
    pub(crate) async fn open(
        self: &Arc<Self>,
        who: &Credentials,
        node: Node,
        flags: i32,
    ) -> Result<Arc<dyn OpenFile>> {
        if let Node::Guest(id, path, _) = node {
            rights_to_open(flags).try_for_each(|right| self.permit_guest(who, id, right))?;
            return self.mirrors.visit(self.sandbox(id)?).await?.open(path, flags).await;
        }
        let operation = match node {
            Node::Object(_, Part::CloneChild | Part::CloneJob) => "open .clone",
            Node::Job(.., JobPart::Stdin) => "open stdin",
            Node::Object(_, Part::Program(_)) | Node::Job(.., JobPart::Program(_)) => "start a job",
            _ => "open",
        };
        let makes_something = match node {
            Node::Object(_, Part::CloneChild | Part::CloneJob) => true,
            Node::Object(_, Part::Program(_)) | Node::Job(.., JobPart::Program(_)) => {
                flags & libc::O_ACCMODE != libc::O_RDONLY
            }
            _ => false,
        };
        if makes_something {
            let audited = self.audited(who, node, None, operation);
            return audited.finish(self.open_file(who, node, flags).await);
        }
        self.noted(who, node, operation, self.open_file(who, node, flags).await)
    }

    async fn open_file(
        self: &Arc<Self>,
        who: &Credentials,
        node: Node,
        flags: i32,
    ) -> Result<Arc<dyn OpenFile>> {
        self.own_attributes(who, node)?;
        rights_to_open(flags).try_for_each(|right| self.permit_use(who, node, right))?;
        let writing = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let runtime = self.runtime.clone();
        Ok(match node {
            Node::Run => Arc::new(RunProgram),
            Node::Events => Arc::new(EventReader::new(runtime, who.caller.uid)),
            Node::Object(_, Part::Ctl) | Node::Job(.., JobPart::Ctl) => {
                Arc::new(Ctl::new(self.clone(), who, node, self.target(node)?))
            }
            Node::Object(id, Part::Program(kind)) if writing => {
                let sandbox = self.with_jobs(id).await?;
                let settings = sandbox.settings.lock().clone();
                let job = sandbox.jobs.enqueue(settings)?;
                Arc::new(ProgramWriter::new(who.caller, sandbox, job, kind))
            }
            Node::Object(id, Part::CloneChild) => {
                let name = fresh_name(|name| runtime.family.lock().child(id, name).is_some())?;
                let child =
                    runtime.fork(who.caller, &self.object(id)?, vec![name.clone()], true).await?[0].id;
                Arc::new(Lease::new(&name, move || runtime.discard(child)))
            }
            Node::Object(id, Part::CloneJob) => {
                let jobs = self.with_jobs(id).await?.jobs.clone();
                let job = jobs.create(fresh_name(|name| jobs.find(name).is_some())?, true)?;
                Arc::new(Lease::new(&job.name.clone(), move || jobs.remove(&job)))
            }
            Node::Job(id, job, part) => {
                let sandbox = self.sandbox(id)?;
                let job = sandbox.jobs.get(job)?;
                if matches!(part, JobPart::Stdout | JobPart::Stderr | JobPart::Exit) {
                    sandbox.rouse_for(&job);
                }
                match (part, part.lane()) {
                    (_, Some(lane)) => {
                        let may_consume = self.ownership(node)?.allows(who, Right::Write);
                        Arc::new(Output::new(job.open_output(lane, may_consume)))
                    }
                    (JobPart::Exit, _) => Arc::new(Exit(job)),
                    (JobPart::Stdin, _) if writing => Arc::new(Input::open(job)?),
                    (JobPart::Program(kind), _) if writing => {
                        job.open(&sandbox.settings.lock())?;
                        Arc::new(ProgramWriter::new(who.caller, sandbox, job, kind))
                    }
                    _ => self.open_text(who, node),
                }
            }
            _ => self.open_text(who, node),
        })
    }

    fn open_text(self: &Arc<Self>, who: &Credentials, node: Node) -> Arc<dyn OpenFile> {
        let (tree, who) = (self.clone(), who.pinned());
        let grows = matches!(node, Node::RootError | Node::Object(_, Part::Error | Part::Console));
        Arc::new(Text::new(grows, move || {
            tree.permit(&who, node, Right::Read)?;
            tree.text(&who, node)
        }))
    }

    fn target(&self, node: Node) -> Result<Target> {
        match node {
            Node::Object(id, _) => self.object(id).map(Target::Object),
            Node::Job(id, job, _) => {
                let sandbox = self.sandbox(id)?;
                sandbox.jobs.get(job).map(|job| Target::Job(sandbox.clone(), job))
            }
            _ => Err(Error::gone()),
        }
    }

    /// The contents of a file that never waits.
    pub(super) fn text(&self, who: &Credentials, node: Node) -> Result<Vec<u8>> {
        let runtime = &self.runtime;
        let line = |text: &str| Ok(format!("{text}\n").into());
        match node {
            Node::Help => Ok(HELP.into()),
            Node::Status => json(runtime.status()?),
            Node::Metrics => Ok(runtime.metrics_text().into()),
            Node::RootError => Ok(self.own_failures(who)),
            Node::Object(id, part) => match (self.object(id)?, part) {
                (object, Part::Error) => Ok(self.failures_in(who, &object)),
                (Object::Snapshot(snapshot), Part::State) => line(runtime.snapshot_state(&snapshot)),
                (Object::Snapshot(snapshot), Part::Info) => json(runtime.snapshot_info(&snapshot)),
                (Object::Sandbox(sandbox), Part::State) => line(sandbox.state()),
                (Object::Sandbox(sandbox), Part::Info) => json(sandbox.info()),
                (Object::Sandbox(sandbox), Part::Console) => Ok(sandbox.console.lock().contents()),
                (Object::Sandbox(sandbox), Part::Port(port)) => {
                    line(&sandbox.ports.list().get(&port).ok_or_else(Error::gone)?.to_string())
                }
                _ => Ok(Vec::new()),
            },
            Node::Job(id, job, JobPart::State) => line(self.sandbox(id)?.jobs.get(job)?.state()),
            Node::Job(id, job, JobPart::Info) => json(self.sandbox(id)?.jobs.get(job)?.info()),
            _ => Ok(Vec::new()),
        }
    }
}
