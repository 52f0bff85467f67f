//! A sandbox: what it is made of, and what can be asked of it.

mod adoption;
mod hibernation;
mod life;
mod moves;

use std::sync::Arc;
use std::time::SystemTime;

use forkd_vmm::Console;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use life::{Event, Life};

use super::bounding::Deadline;
use super::caps::Claim;
use super::jobs::Jobs;
use super::journal::{Journal, State, Usage};
use super::ports::Ports;
use super::snapshot::Label;
use super::{Guest, Id, Job, Runtime, new_id, unix_ms};
use crate::access::Ownership;
use crate::error::{ErrorLog, Result};
use crate::settings::Settings;

/// What a new sandbox is given.
#[derive(Clone)]
pub(super) struct Heritage {
    pub settings: Settings,
    pub origin: Label,
    pub ownership: Ownership,
    /// Whether it is to last only while a `.clone` stays open.
    pub leased: bool,
    /// The RAM of its guest.
    pub ram: u64,
    /// Whether job names may be claimed by inheritance when the guest answers.
    pub inherits_jobs: bool,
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
    pub(super) claim: Mutex<Claim>,
    pub(super) deadline: Mutex<Option<Deadline>>,
    pub(super) usage: Mutex<Usage>,
    /// Where it was when it was removed.
    pub(super) last_path: Mutex<String>,
    pub(super) journal: Arc<Journal>,
    /// Held over a pause, resume, restore, hibernation, waking or change of bounds.
    pub(super) changing: tokio::sync::Mutex<()>,
    runtime: Arc<Runtime>,
    leased: bool,
    inherits_jobs: bool,
    life: watch::Sender<Life>,
    /// The state in the journal. Held over each change of state and each record, and taken before
    /// the family's lock.
    recorded: Mutex<State>,
    first_start: Mutex<Option<JoinHandle<()>>>,
}

impl Sandbox {
    /// One that is `starting`, though nothing starts it yet.
    pub(super) fn new(
        runtime: &Arc<Runtime>,
        journal: Arc<Journal>,
        heritage: Heritage,
        created: SystemTime,
        state: State,
    ) -> Arc<Self> {
        let Heritage { settings, origin, ownership, leased, ram, inherits_jobs } = heritage;
        let (id, announcer) = (new_id(), runtime.clone());
        let on_end = Arc::new(move |job: &Job| announcer.announce_end(id, job));
        Arc::new(Self {
            id,
            created,
            errors: ErrorLog::default(),
            ownership: Mutex::new(ownership),
            claim: Mutex::new(Claim { ram, incoming: 0, limit: settings.bounds.host.memory_bytes }),
            settings: Mutex::new(settings),
            console: Mutex::default(),
            jobs: Jobs::new(journal.clone(), !leased, runtime.limits.max_output_bytes, on_end),
            ports: Ports::default(),
            origin: Mutex::new(origin),
            deadline: Mutex::default(),
            usage: Mutex::default(),
            last_path: Mutex::default(),
            journal,
            changing: tokio::sync::Mutex::default(),
            runtime: runtime.clone(),
            leased,
            inherits_jobs,
            life: watch::Sender::new(Life::Starting),
            recorded: Mutex::new(state),
            first_start: Mutex::default(),
        })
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

    async fn life_when(&self, wanted: impl FnMut(&Life) -> bool) -> Life {
        self.life.subscribe().wait_for(wanted).await.map_or(Life::Removed, |life| life.clone())
    }

    /// Waits out a start or a hibernation, and gives the guest if there is one. It wakes nothing.
    pub(super) async fn present_guest(&self) -> Result<Arc<Guest>> {
        self.life_when(Life::is_settled).await.outcome()
    }

    /// Gives the guest, running or paused. A hibernated one is woken.
    pub(crate) async fn guest(self: &Arc<Self>) -> Result<Arc<Guest>> {
        loop {
            match self.life_when(Life::is_settled).await {
                Life::Hibernated(_) => tokio::spawn(self.clone().wake()).await??,
                life => return life.outcome(),
            }
        }
    }

    /// Waits until the names of its jobs are settled: at once, unless it may inherit some.
    pub(crate) async fn jobs_known(&self) {
        if self.inherits_jobs {
            self.life_when(|life| !matches!(life, Life::Starting)).await;
        }
    }

    /// The memory that counts against the caps. Whatever raises it checks them first.
    pub(super) fn claim(&self) -> u64 {
        self.claim.lock().bytes()
    }

    pub(crate) fn note_use(&self) {
        self.usage.lock().used_unix_ms = Some(unix_ms(SystemTime::now()));
    }

    pub(crate) fn state(&self) -> &'static str {
        self.life.borrow().name()
    }

    pub(crate) fn info(&self) -> Value {
        let life = self.life.borrow().clone();
        let (machine, engine) =
            (life.guest().map(|guest| &guest.image.stored.machine), &self.runtime.site.engine);
        let name = self.runtime.family.lock().place(self.id).ok().map(|(_, name)| name);
        let snapshot = self.origin.lock().lock().clone();
        let owner = self.ownership.lock().uid;
        let expires_unix_ms = self.deadline.lock().as_ref().map(|deadline| deadline.due_ms);
        let usage = *self.usage.lock();
        json!({
            "name": name,
            "id": self.journal.key,
            "state": life.name(),
            "owner": owner,
            "snapshot": snapshot,
            "vmm": machine.map_or(engine.vmm, |machine| machine.vmm),
            "accelerator": machine.map_or(engine.accelerator, |machine| machine.accelerator),
            "pid": life.guest().map(|guest| guest.vm.pid()),
            "memory_bytes": machine.map(|machine| machine.shape.memory_bytes),
            "cpus": machine.map(|machine| machine.shape.cpus),
            "output_bytes": self.jobs.retained_bytes(),
            "branches": usage.branches,
            "created_unix_ms": unix_ms(self.created),
            "used_unix_ms": usage.used_unix_ms,
            "expires_unix_ms": expires_unix_ms,
            "failure": if let Life::Failed(cause) = &life { Some(cause) } else { None },
        })
    }
}
