//! A sandbox and its lifecycle.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkd_store::Name;
use forkd_vmm::{Console, Ready, Tenancy};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::bounding::{self, Deadline};
use super::caps::Claim;
use super::image::Seed;
use super::job::Reason;
use super::jobs::Jobs;
use super::ports::Ports;
use super::snapshot::Label;
use super::{Guest, Id, Runtime, new_id, unix_ms};
use crate::access::Ownership;
use crate::error::{Error, ErrorLog, Result, error};
use crate::settings::Settings;

const TROUBLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
enum Life {
    Starting,
    Running(Arc<Guest>),
    Paused(Arc<Guest>),
    Failed(String),
    Removed,
}

enum Event {
    Started(Arc<Guest>, Ready),
    NotStarted(Error),
    Restored(Arc<Guest>, Ready),
    /// The guest with this id was paused, or resumed.
    Turned {
        guest: Id,
        paused: bool,
    },
    Died {
        guest: Id,
        cause: String,
    },
    Removed,
}

impl Life {
    fn guest(&self) -> Option<&Arc<Guest>> {
        match self {
            Self::Running(guest) | Self::Paused(guest) => Some(guest),
            Self::Starting | Self::Failed(_) | Self::Removed => None,
        }
    }

    /// The guest, or why there will be none. `None` while starting.
    fn outcome(&self) -> Option<Result<Arc<Guest>>> {
        match self {
            Self::Starting => None,
            Self::Running(guest) | Self::Paused(guest) => Some(Ok(guest.clone())),
            Self::Failed(cause) => {
                Some(Err(error!(EIO, "the sandbox failed: {cause}; restore or remove it")))
            }
            Self::Removed => Some(Err(Error::gone())),
        }
    }
}

pub(crate) struct Sandbox {
    pub id: Id,
    pub created: SystemTime,
    pub errors: ErrorLog,
    /// Changed only with the family locked, since caps count by owner.
    pub ownership: Mutex<Ownership>,
    pub settings: Mutex<Settings>,
    pub console: Mutex<Console>,
    pub jobs: Arc<Jobs>,
    pub ports: Ports,
    /// The snapshot that it, or its source, came from.
    pub(super) origin: Mutex<Label>,
    /// Whether job names may be claimed by inheritance when the guest answers.
    inherits_jobs: bool,
    pub(super) claim: Mutex<Claim>,
    pub(super) deadline: Mutex<Option<Deadline>>,
    life: watch::Sender<Life>,
    first_start: Mutex<Option<JoinHandle<()>>>,
    /// Held over a pause, resume, restore or change of bounds.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl Sandbox {
    /// A new sandbox, which starts in the background.
    pub(super) fn start(
        runtime: &Arc<Runtime>,
        name: &Name,
        seed: Seed,
        settings: Settings,
        origin: Label,
        ownership: Ownership,
    ) -> Arc<Self> {
        let (console, bounds) = (Console::default(), settings.bounds.clone());
        let sandbox = Arc::new(Self {
            id: new_id(),
            created: SystemTime::now(),
            errors: ErrorLog::default(),
            ownership: Mutex::new(ownership),
            settings: Mutex::new(settings),
            console: Mutex::new(console.clone()),
            jobs: Jobs::new(runtime.spool_dir.clone(), runtime.limits.max_output_bytes),
            ports: Ports::default(),
            origin: Mutex::new(origin),
            inherits_jobs: seed.running_jobs,
            claim: Mutex::new(Claim { ram: seed.memory_bytes, incoming: 0, limit: bounds.host.memory_bytes }),
            deadline: Mutex::default(),
            life: watch::Sender::new(Life::Starting),
            first_start: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        });
        runtime.start_ttl(&sandbox, bounds.ttl);
        let tenancy = Tenancy { name: name.to_string(), console, ..Tenancy::default() };
        let (runtime, this) = (runtime.clone(), sandbox.clone());
        let start = tokio::spawn(async move {
            let overtaken = async { drop(this.guest().await) };
            let event = match runtime.start_guest(seed, tenancy, &bounds, overtaken).await {
                Ok((guest, ready)) => Event::Started(guest, ready),
                Err(error) => Event::NotStarted(error),
            };
            this.apply(event).await;
        });
        *sandbox.first_start.lock() = Some(start);
        sandbox
    }

    /// Every change of state happens here, at once. The future stops any guest that is left over.
    fn apply(self: &Arc<Self>, event: Event) -> impl Future<Output = ()> + use<> {
        let mut leftover = None;
        self.life.send_modify(|life| {
            let current = life.guest().cloned();
            match (&*life, event, current) {
                (Life::Starting, Event::Started(guest, ready), _) => *life = self.adopt(guest, ready),
                (Life::Starting, Event::NotStarted(error), _) => *life = self.fail("start", error.message),
                (Life::Removed, Event::Restored(guest, _), _) | (_, Event::Started(guest, _), _) => {
                    leftover = Some(guest)
                }
                (_, Event::Restored(guest, ready), current) => {
                    self.jobs.end_all(Reason::Restored, "the sandbox was restored");
                    (*life, leftover) = (self.adopt(guest, ready), current);
                }
                (_, Event::Turned { guest, paused }, Some(current)) if current.id == guest => {
                    self.jobs.set_agent((!paused).then(|| current.vm.agent().clone()));
                    *life = if paused { Life::Paused(current) } else { Life::Running(current) };
                }
                (_, Event::Died { guest, cause }, Some(current)) if current.id == guest => {
                    (*life, leftover) = (self.fail("run", cause), Some(current));
                }
                (_, Event::Removed, current) => {
                    self.jobs.close(Reason::SandboxFailed, "the sandbox was removed");
                    self.ports.close();
                    *self.deadline.lock() = None;
                    (*life, leftover) = (Life::Removed, current);
                }
                (_, Event::NotStarted(_) | Event::Turned { .. } | Event::Died { .. }, _) => {}
            }
        });
        async move {
            if let Some(guest) = leftover {
                guest.debrief();
                guest.vm.stop("the sandbox was removed or restored").await;
            }
        }
    }

    fn adopt(self: &Arc<Self>, guest: Arc<Guest>, ready: Ready) -> Life {
        ready.problems.iter().for_each(|problem| self.errors.record("after-fork", problem));
        self.jobs.inherit(ready.inherited);
        self.jobs.set_agent(Some(guest.vm.agent().clone()));
        let (this, agent, id) = (self.clone(), guest.vm.agent().clone(), guest.id);
        tokio::spawn(async move {
            while let Ok(trouble) = agent.trouble().await {
                this.errors.record("run", bounding::describe(trouble));
                // A guest could report without pause.
                let _ = tokio::time::timeout(TROUBLE_INTERVAL, agent.ended()).await;
            }
            let cause = agent.ended().await.to_string();
            this.apply(Event::Died { guest: id, cause }).await;
        });
        Life::Running(guest)
    }

    fn fail(&self, operation: &str, cause: String) -> Life {
        let cause = crate::one_line(&cause);
        self.errors.record(operation, &cause);
        self.claim.lock().ram = 0;
        self.jobs.close(Reason::SandboxFailed, &format!("the sandbox failed: {cause}"));
        Life::Failed(cause)
    }

    /// Ends the sandbox now. The task completes once all that it held is free.
    pub(super) fn retire(self: &Arc<Self>) -> JoinHandle<()> {
        let (stop, start, this) = (self.apply(Event::Removed), self.first_start.lock().take(), self.clone());
        tokio::spawn(async move {
            stop.await;
            if let Some(start) = start {
                let _ = start.await;
            }
            drop(this.changing.lock().await);
            this.jobs.forget_all();
        })
    }

    /// Waits out the start, and gives the guest, running or paused.
    pub(crate) async fn guest(&self) -> Result<Arc<Guest>> {
        let mut life = self.life.subscribe();
        let life = life.wait_for(|life| !matches!(life, Life::Starting)).await.map_err(|_| Error::gone())?;
        life.outcome().unwrap_or_else(|| Err(Error::gone()))
    }

    /// Waits until the names of its jobs are settled: at once, unless it may inherit some.
    pub(crate) async fn jobs_known(&self) {
        if self.inherits_jobs {
            let _ = self.guest().await;
        }
    }

    pub(super) async fn wait(&self) -> Result<()> {
        self.guest().await?;
        match *self.life.borrow() {
            Life::Paused(_) => Err(error!(EBUSY, "the sandbox is paused; write resume first")),
            _ => Ok(()),
        }
    }

    pub(super) async fn set_paused(self: &Arc<Self>, paused: bool) -> Result<()> {
        self.guest().await?;
        let this = self.clone();
        let turn = async move {
            let _changing = this.changing.lock().await;
            let guest = this.guest().await?;
            guest.vm.set_paused(paused).await?;
            this.apply(Event::Turned { guest: guest.id, paused }).await;
            Ok(())
        };
        tokio::spawn(turn).await?
    }

    /// Replaces the guest with a fork of `seed`. The old one runs on until the new one answers.
    pub(super) async fn restore(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
        seed: Seed,
        origin: Label,
    ) -> Result<()> {
        let (this, runtime) = (self.clone(), runtime.clone());
        let restore = async move {
            let _changing = this.changing.lock().await;
            let (_, name) = runtime.family.lock().place(this.id)?;
            let ram = seed.memory_bytes;
            runtime.change_claim(&this, |claim| claim.incoming = ram)?;
            let (console, bounds) = (Console::default(), this.settings.lock().bounds.clone());
            let tenancy = Tenancy { name: name.to_string(), console: console.clone(), ..Tenancy::default() };
            let removed =
                async { drop(this.life.subscribe().wait_for(|life| matches!(life, Life::Removed)).await) };
            let started = runtime.start_guest(seed, tenancy, &bounds, removed).await;
            let (guest, ready) = started.inspect_err(|_| this.claim.lock().incoming = 0)?;
            (*this.console.lock(), *this.origin.lock()) = (console, origin);
            let stop_old = this.apply(Event::Restored(guest, ready));
            runtime.change_claim(&this, |claim| (claim.ram, claim.incoming) = (ram, 0))?;
            stop_old.await;
            Ok(())
        };
        tokio::spawn(restore).await?
    }

    /// The memory that counts against the caps. Whatever raises it checks them first.
    pub(super) fn claim(&self) -> u64 {
        self.claim.lock().bytes()
    }

    pub(crate) fn state(&self) -> &'static str {
        match *self.life.borrow() {
            Life::Starting => "starting",
            Life::Running(_) => "running",
            Life::Paused(_) => "paused",
            Life::Failed(_) | Life::Removed => "failed",
        }
    }

    pub(crate) fn info(&self, runtime: &Runtime) -> Value {
        let life = self.life.borrow().clone();
        let shape = life.guest().map(|guest| guest.image.stored.machine.shape);
        let name = runtime.family.lock().place(self.id).ok().map(|(_, name)| name);
        let snapshot = self.origin.lock().lock().clone();
        let owner = self.ownership.lock().uid;
        let expires_unix_ms = self.deadline.lock().as_ref().map(|deadline| deadline.due_ms);
        json!({
            "name": name,
            "state": self.state(),
            "owner": owner,
            "snapshot": snapshot,
            "vmm": runtime.site.engine.vmm,
            "accelerator": runtime.site.engine.accelerator,
            "pid": life.guest().map(|guest| guest.vm.pid()),
            "memory_bytes": shape.map(|shape| shape.memory_bytes),
            "cpus": shape.map(|shape| shape.cpus),
            "output_bytes": self.jobs.retained_bytes(),
            "created_unix_ms": unix_ms(self.created),
            "expires_unix_ms": expires_unix_ms,
            "failure": if let Life::Failed(cause) = &life { Some(cause) } else { None },
        })
    }
}
