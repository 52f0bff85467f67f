//! What opening each file does.

use std::sync::Arc;

use serde::Serialize;

use super::ctl::Ctl;
use super::files::{EventReader, Exit, Input, Lease, OpenFile, Output, ProgramWriter, RunProgram, Text};
use super::rights::rights_to_open;
use super::{HELP, JobPart, Node, Part, Tree};
use crate::access::{Credentials, Right};
use crate::command;
use crate::error::{Error, Result};
use crate::runtime::{Job, Object, ProgramKind, ROOT, Sandbox, Target};

fn json(value: impl Serialize) -> Result<Vec<u8>> {
    let text = serde_json::to_string_pretty(&value).map_err(|cause| Error::io("write JSON", cause))?;
    Ok((text + "\n").into())
}

fn line(text: &str) -> Result<Vec<u8>> {
    Ok(format!("{text}\n").into())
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
            return self.guest_fs_unchecked(id).await?.open(path, flags).await;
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
        let opened = if makes_something {
            let audited = self.audited(who, node, None, operation);
            audited.finish(self.open_file(who, node, flags).await)
        } else {
            self.logged(who, node, operation, self.open_file(who, node, flags).await)
        };
        // A job does not wait for its line in the audit log, since that would slow every `eval`.
        if opened.is_err() {
            self.audit_written().await;
        }
        opened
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
        let service = self.service.clone();
        Ok(match node {
            Node::Run => Arc::new(RunProgram),
            Node::Events => Arc::new(EventReader::new(service.reporter.clone(), who.caller.uid)),
            Node::Object(_, Part::Ctl) | Node::Job(.., JobPart::Ctl) => {
                Arc::new(Ctl::new(self.clone(), who, node, self.target(node)?))
            }
            Node::Object(id, Part::Program(kind)) if writing => {
                let sandbox = self.with_jobs(id).await?;
                let job = sandbox.jobs.enqueue(sandbox.settings()).await?;
                self.open_program(who, node, sandbox, job, kind)
            }
            Node::Object(id, Part::CloneChild) => {
                let name = command::lease_name(|name| service.registry.child(id, name).is_some())?;
                let child = service.fork(who.caller, &self.object(id)?, vec![name.clone()], true).await?[0];
                Arc::new(Lease::new(&name, move || service.discard(child)))
            }
            Node::Object(id, Part::CloneJob) => {
                let jobs = self.with_jobs(id).await?.jobs.clone();
                let job = jobs.create_leased().await?;
                let id = job.id;
                Arc::new(Lease::new(&job.name, move || jobs.end_lease(id)))
            }
            Node::Job(id, job, part) => {
                let sandbox = self.sandbox(id)?;
                let job = sandbox.jobs.get(job)?;
                if matches!(part, JobPart::Stdout | JobPart::Stderr | JobPart::Exit) {
                    sandbox.wake_for(&job);
                }
                match (part, part.lane()) {
                    (_, Some(lane)) => {
                        let may_consume = self.ownership(node)?.allows(who, Right::Write);
                        Arc::new(Output::new(job.open_output(lane, may_consume)))
                    }
                    (JobPart::Exit, _) => Arc::new(Exit(job)),
                    (JobPart::Stdin, _) if writing => Arc::new(Input::open(sandbox, job).await?),
                    (JobPart::Program(kind), _) if writing => {
                        sandbox.jobs.open_program(job.id, sandbox.settings()).await?;
                        self.open_program(who, node, sandbox, job, kind)
                    }
                    _ => self.open_text(who, node),
                }
            }
            _ => self.open_text(who, node),
        })
    }

    fn open_program(
        self: &Arc<Self>,
        who: &Credentials,
        node: Node,
        sandbox: Arc<Sandbox>,
        job: Arc<Job>,
        kind: ProgramKind,
    ) -> Arc<dyn OpenFile> {
        let (tree, opener) = (self.clone(), who.pinned());
        let report = move |operation, error: &Error| {
            tree.record_failure(
                &opener,
                node,
                &tree.audit_event(opener.caller, node, None, operation),
                error,
            );
        };
        Arc::new(ProgramWriter::new(who.caller, sandbox, job, kind, report))
    }

    fn open_text(self: &Arc<Self>, who: &Credentials, node: Node) -> Arc<dyn OpenFile> {
        let (tree, who) = (self.clone(), who.pinned());
        let grows = matches!(node, Node::RootError | Node::Object(_, Part::Error | Part::Console));
        Arc::new(Text::new(grows, self.buffer_charge(&who, node), move || {
            let (tree, who) = (tree.clone(), who.clone());
            async move {
                tree.permit(&who, node, Right::Read)?;
                tree.text(&who, node).await
            }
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

    /// Only `changes` waits for a guest.
    async fn text(&self, who: &Credentials, node: Node) -> Result<Vec<u8>> {
        let service = &self.service;
        match node {
            Node::Status => json(service.status().await?),
            Node::Metrics => Ok(service.metrics_text().await.into()),
            Node::Cache => {
                service.snapshots.discover().await?;
                let tags = service.registry.children(ROOT).into_iter().filter(|(tag, _)| tag.is_cache());
                Ok(tags.flat_map(|(tag, _)| format!("{tag}\n").into_bytes()).collect())
            }
            Node::Object(id, Part::Info) => json(service.info(&self.object(id)?).await?),
            Node::Object(id, Part::Changes) => {
                let changes = service.changes(&self.object(id)?).await;
                self.logged(who, node, "read changes", changes)
            }
            Node::Object(id, Part::State) => match self.object(id)? {
                Object::Snapshot(snapshot) => line(service.snapshots.state(&snapshot).await),
                Object::Sandbox(sandbox) => line(sandbox.state()),
            },
            Node::Job(id, job, part @ (JobPart::State | JobPart::Info)) => {
                let sandbox = self.sandbox(id)?;
                sandbox.jobs.catch_up().await;
                let job = sandbox.jobs.get(job)?;
                if part == JobPart::State { line(job.state()) } else { json(job.info()) }
            }
            _ => self.text_in_memory(who, node),
        }
    }

    /// The contents of a file whose size `stat` gives.
    pub(super) fn text_in_memory(&self, who: &Credentials, node: Node) -> Result<Vec<u8>> {
        match node {
            Node::Help => Ok(HELP.into()),
            Node::RootError => Ok(self.own_failures(who)),
            Node::CallerErrors(scope) => Ok(self.caller_failures(who, scope)),
            Node::Object(id, Part::Error) => Ok(self.failures_in(who, &self.object(id)?)),
            Node::Object(id, Part::Console) => Ok(self.sandbox(id)?.console()),
            Node::Object(id, Part::Port(port)) => {
                line(&self.sandbox(id)?.ports().get(&port).ok_or_else(Error::gone)?.to_string())
            }
            _ => Ok(Vec::new()),
        }
    }
}
