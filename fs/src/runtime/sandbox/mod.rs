//! One sandbox. [`Sandbox`] is the handle that callers hold. Behind it, the supervisor owns the lifecycle, the job
//! table owns the jobs, and the journal's actor owns the file.

mod config;
mod control;
mod idle;
mod lifecycle;
mod ports;
mod supervisor;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkd_store::{Name, Store};
use forkd_vmm::Engine;
use serde_json::{Value, json};

pub(super) use config::{Config, Origin, Values};
use control::{Control, Request, State};
use idle::IdleTimer;
pub(crate) use idle::InUse;
use ports::Ports;
pub(super) use supervisor::{StartFrom, Supervisor, Tools};

use super::clock::{due_after, now_ms, time_until, unix_ms};
use super::id::Id;
use super::images::ForkSource;
use super::jobs::{Job, JobTable, Jobs, OnEnd, ProgramQuotas, ProgramText};
use super::journal::{self, Journal};
use super::launcher::Guest;
use crate::error::{ErrorLog, Result, error};
use crate::interrupt::{on_disk, uninterruptible};
use crate::keeper::DiskUsage;
use crate::resource_limits::ResourceLimit;
use crate::settings::{Setting, Settings};

pub(crate) struct Sandbox {
    pub id: Id,
    pub jobs: Jobs,
    config: Arc<Config>,
    control: Control,
    ports: Ports,
    /// Whether its first guest may bring jobs with it, whose names are not known until it answers.
    inherits_jobs: bool,
}

impl Sandbox {
    /// Nothing happens to it until its supervisor is spawned.
    pub(super) fn new(
        tools: &Arc<Tools>,
        config: Config,
        inherits_jobs: bool,
        max_output_bytes: u64,
        program_quotas: &ProgramQuotas,
    ) -> (Arc<Self>, Supervisor) {
        let (id, config, reporter) = (config.id, Arc::new(config), tools.reporter.clone());
        let idle = IdleTimer::new();
        let since_job = idle.clone();
        let on_end: OnEnd = Box::new(move |job, submitter, ended| {
            since_job.reset();
            reporter.job_ended(id, job, submitter, ended.status, json!(ended.reason))
        });
        let jobs =
            Jobs::new(config.journal.clone(), !config.leased, max_output_bytes, program_quotas, on_end);
        let state = match config.values().recorded_state {
            journal::State::Hibernated(saved) => State::Hibernated(saved),
            journal::State::Failed { cause } => State::Failed(cause),
            journal::State::Starting { .. } | journal::State::Live { .. } => State::Starting,
        };
        let (supervisor, control) = Supervisor::new(tools.clone(), config.clone(), jobs.clone(), state, idle);
        (Arc::new(Self { id, jobs, config, control, ports: Ports::default(), inherits_jobs }), supervisor)
    }

    pub(crate) fn created(&self) -> SystemTime {
        self.config.created
    }

    pub(crate) fn errors(&self) -> &ErrorLog {
        &self.control.errors
    }

    pub(crate) fn state(&self) -> &'static str {
        state_name(&self.control.state())
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.config.settings()
    }

    pub(crate) fn console(&self) -> Vec<u8> {
        self.config.values().console.contents()
    }

    pub(crate) fn ports(&self) -> BTreeMap<u16, SocketAddr> {
        self.ports.list()
    }

    pub(super) fn journal(&self) -> &Journal {
        &self.config.journal
    }

    pub(super) fn origin(&self) -> Origin {
        self.config.origin()
    }

    pub(super) fn expires_unix_ms(&self) -> Option<u64> {
        self.config.values.lock().expires_unix_ms
    }

    /// What reading its `ctl` gives.
    pub(super) fn settings_text(&self) -> String {
        let mut settings = Settings::clone(&self.settings());
        settings.resources.ttl = self.expires_unix_ms().map(time_until);
        let mut text = settings.render();
        for (port, address) in self.ports() {
            let _ = writeln!(text, "expose {port} {address}");
        }
        text
    }

    /// `engine` is the mount's default.
    pub(super) async fn info(&self, engine: &Engine, store: &Store) -> Result<Value> {
        let (disk_bytes, disk) = (self.config.registry.size(self.id).disk, self.disk_usage(store).await);
        let (state, location) = (self.control.state(), self.config.registry.locate(self.id)?);
        let machine = state.guest().map(|guest| &guest.image.stored.machine);
        let Values { usage, expires_unix_ms, .. } = self.config.values();
        Ok(json!({
            "name": location.name,
            "id": self.config.journal.key,
            "state": state_name(&state),
            "owner": location.owner,
            "snapshot": self.origin().name,
            "vmm": machine.map_or(engine.vmm, |machine| machine.vmm),
            "accelerator": machine.map_or(engine.accelerator, |machine| machine.accelerator),
            "pid": state.guest().map(|guest| guest.vm.pid()),
            "memory_bytes": machine.map(|machine| machine.shape.memory_bytes),
            "memory_used_bytes": self.used_bytes(),
            "disk_bytes": (disk_bytes > 0).then_some(disk_bytes),
            "disk_used_bytes": disk.map(|disk| disk.used_bytes),
            "disk_own_bytes": disk.map(|disk| disk.own_bytes),
            "cpus": machine.map(|machine| machine.shape.cpus),
            "cpu_used_ms": state.guest().and_then(|guest| Some(forkd_vmm::host::cpu_time(guest.vm.pid()).ok()?.as_millis())),
            "labels": self.settings().labels,
            "output_bytes": self.jobs.output_bytes(),
            "branches": usage.branches,
            "created_unix_ms": unix_ms(self.created()),
            "used_unix_ms": usage.used_unix_ms,
            "expires_unix_ms": expires_unix_ms,
            "failure": if let State::Failed(cause) = &state { Some(cause) } else { None },
        }))
    }

    async fn disk_usage(&self, store: &Store) -> Option<DiskUsage> {
        match self.control.state() {
            State::Hibernated(saved) if self.config.registry.size(self.id).disk > 0 => {
                let store = store.clone();
                let used_bytes =
                    on_disk(move || Some(store.chain(&saved.layer).ok()?.disk()?.data_bytes())).await?;
                Some(DiskUsage { used_bytes, own_bytes: 0 })
            }
            state => DiskUsage::unless_slow(state.guest()?.kept.disk.as_ref()?.usage()).await,
        }
    }

    /// Writes its first record. It blocks.
    pub(super) fn create_record(&self) -> Result<()> {
        let config = self.config.clone();
        self.config.journal.file.call_blocking(move |file| config.commit(file))
    }

    /// Records a change to its name or owner. The future need not be awaited.
    pub(super) fn save(&self) -> impl Future<Output = ()> + use<> {
        self.config.save()
    }

    /// For when the snapshot that it came from has been renamed.
    pub(super) fn rename_origin(&self, name: Name) {
        self.config.change(|values| values.origin.name = name);
    }

    pub(super) async fn count_branch(&self) {
        self.config.change(|values| values.usage.branches += 1);
        self.save().await;
    }

    /// The host memory that its VMM has to itself, if it has one.
    pub(super) fn used_bytes(&self) -> Option<u64> {
        self.control.state().guest().map(|guest| guest.used_bytes())
    }

    pub(super) fn running_guest(&self) -> Option<Arc<Guest>> {
        if let State::Running(guest) = self.control.state() { Some(guest) } else { None }
    }

    pub(crate) fn begin_use(&self) -> InUse {
        self.control.idle.begin_use()
    }

    pub(super) fn idle_time(&self) -> Duration {
        self.control.idle_time()
    }

    /// Hibernates it if it has gone unused for `idle`, and says whether it is hibernated now.
    pub(super) async fn hibernate_if_idle(&self, idle: Duration) -> bool {
        if self.idle_time() >= idle {
            let _ = self.control.request(Request::HibernateIfIdle(idle)).await;
        }
        matches!(self.control.state(), State::Hibernated(_))
    }

    fn note_use(&self) {
        self.control.idle.reset();
        self.config.change(|values| values.usage.used_unix_ms = Some(now_ms()));
    }

    /// Applies `settings` in order. A failure stops the rest, and comes with the number that were applied.
    pub(super) async fn configure(&self, settings: Vec<Setting>) -> (usize, Result<()>) {
        let (applied, result) =
            self.config.change(|values| Arc::make_mut(&mut values.settings).apply_all(settings));
        if applied > 0 {
            self.save().await;
        }
        (applied, result)
    }

    /// Starts its time to live afresh. The change has yet to be [saved](Self::save).
    pub(super) fn set_ttl(&self, ttl: Option<Duration>) {
        self.config.change(|values| {
            Arc::make_mut(&mut values.settings).resources.ttl = ttl;
            values.expires_unix_ms = ttl.map(due_after);
        });
    }

    /// Changes a limit other than `ttl`, or the network policy.
    pub(super) async fn set_resource_limit(&self, bound: ResourceLimit) -> Result<()> {
        self.control.settled().await;
        self.control.request(Request::SetBound(bound)).await
    }

    /// The change has yet to be [saved](Self::save).
    pub(super) fn expose(&self, port: u16, address: SocketAddr) -> Result<()> {
        self.ports.expose(&self.control, port, address)?;
        self.config.change(|values| values.ports = self.ports.list());
        Ok(())
    }

    pub(crate) async fn unexpose(&self, port: u16) -> Result<()> {
        self.ports.unexpose(port)?;
        self.config.change(|values| values.ports = self.ports.list());
        self.save().await;
        Ok(())
    }

    /// Gives the guest, running or paused. A hibernated one is woken.
    pub(crate) async fn guest(&self) -> Result<Arc<Guest>> {
        self.control.guest().await
    }

    /// The same for `root/`, whose callers get only an errno.
    pub(crate) async fn guest_for_files(&self) -> Result<Arc<Guest>> {
        self.control.guest_or_log().await
    }

    pub(super) async fn wait_until_running(&self) -> Result<()> {
        self.guest().await?.require_disk_room().await?;
        match self.control.state() {
            State::Paused(_) => Err(error!(EBUSY, "the sandbox is paused; write resume first")),
            _ => Ok(()),
        }
    }

    pub(super) async fn set_paused(&self, paused: bool) -> Result<()> {
        self.guest().await?;
        self.control.request(Request::SetPaused(paused)).await?;
        if !paused {
            self.note_use();
        }
        Ok(())
    }

    /// Returns once it would outlast the host. After a failure it runs on as it was.
    pub(super) async fn hibernate(&self) -> Result<()> {
        self.control.settled().await;
        self.control.request(Request::Hibernate).await
    }

    /// If it is hibernated, keeps it so for the rest of this daemon's life. Says whether it is.
    pub(super) async fn stay_hibernated(&self) -> bool {
        matches!(self.control.state(), State::Hibernated(_))
            && self.control.request(Request::StayHibernated).await.is_ok()
    }

    /// Hibernates it for the rest of this daemon's life. It is no failure if there is no guest to save.
    pub(super) async fn hibernate_and_stay(&self) -> Result<()> {
        self.control.settled().await;
        let outcome = self.control.request(Request::HibernateAndStay).await;
        if self.control.state().guest().is_some() { outcome } else { Ok(()) }
    }

    /// Whether it ends with an open `.clone`.
    pub(super) fn is_leased(&self) -> bool {
        self.config.leased
    }

    /// Replaces the guest with a fork of `source`. The old one runs on until the new one answers.
    pub(super) async fn restore(&self, source: ForkSource, origin: Origin) -> Result<()> {
        self.control.request(Request::Restore(source, origin)).await
    }

    /// Ends a sandbox that has left the registry. The future completes once all that it held is free.
    pub(super) fn remove(&self) -> impl Future<Output = ()> + use<> {
        self.ports.close();
        let control = self.control.clone();
        control.removed.cancel();
        async move { control.ended().await }
    }

    /// Waits until its list of jobs is up to date: at once, unless it may inherit some or a file has just been closed.
    pub(crate) async fn jobs_known(&self) {
        if self.inherits_jobs {
            self.control.wait_for(|state| !matches!(state, State::Starting)).await;
        }
        self.jobs.catch_up().await;
    }

    /// Takes a job's whole program, or why there is none. It wakes the sandbox if the job needs that.
    pub(crate) fn submit(&self, job: Arc<Job>, submitter: u32, program: Result<ProgramText>) {
        self.note_use();
        let control = self.control.clone();
        self.jobs.submit(job.id, submitter, program, move || {
            if job.needs_guest() {
                control.wake_soon();
            }
        });
    }

    /// Wakes it in the background, if it is asleep and `job` needs it.
    pub(crate) fn wake_for(&self, job: &Job) {
        if job.needs_guest() {
            self.control.wake_soon();
        }
    }

    /// Signals a job, or with `None` the queue's current one.
    pub(super) async fn signal(&self, job: Option<Id>, signal: i32) -> Result<()> {
        if self.control.is_hibernating()
            && uninterruptible(self.jobs.table.call(JobTable::activity)).await.running
        {
            self.guest().await?;
        }
        self.jobs.signal(job, signal).await
    }
}

/// A guest that is stopped until its disk has room counts as paused.
fn state_name(state: &State) -> &'static str {
    if state.guest().is_some_and(|guest| guest.vm.disk_stall().is_some()) { "paused" } else { state.name() }
}
