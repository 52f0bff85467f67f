//! The task that owns a sandbox's lifecycle. It turns requests into events, and performs their effects.

mod effects;
mod first_guest;
mod limits;
mod watchers;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use forkd_vmm::{PageSet, Ready};
use tokio::sync::{mpsc, oneshot, watch};

use first_guest::FirstStart;
pub(in crate::runtime) use first_guest::StartFrom;

use super::config::{Config, Origin};
use super::control::{Control, Envelope, Request, State, require_guest};
use super::idle::IdleTimer;
use super::lifecycle::{self, step};
use crate::error::{Errno, Result, error};
use crate::runtime::captures::Captures;
use crate::runtime::images::{ForkSource, Images};
use crate::runtime::jobs::{JobTable, Jobs};
use crate::runtime::journal::JournalFile;
use crate::runtime::launcher::{Compatibility, Guest, Launcher, Loaded};
use crate::runtime::registry::Size;
use crate::runtime::reporter::Reporter;
use crate::runtime::warm_pool::{ForkRequest, WarmPool};

type Event = lifecycle::Event<Arc<Guest>>;

/// What every supervisor works with.
pub(in crate::runtime) struct Tools {
    pub reporter: Arc<Reporter>,
    pub images: Arc<Images>,
    pub compatibility: Arc<Compatibility>,
    pub launcher: Arc<Launcher>,
    pub pool: Arc<WarmPool>,
    pub captures: Arc<Captures>,
}

pub(in crate::runtime) struct Supervisor {
    tools: Arc<Tools>,
    config: Arc<Config>,
    jobs: Jobs,
    control: Control,
    requests: mpsc::Receiver<Envelope>,
    published: watch::Sender<State>,
    /// Where the watchers of its guests report their deaths.
    deaths: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    state: State,
    first_start: FirstStart,
    /// What a new guest has answered, until its jobs are inherited.
    ready: Option<Ready>,
    /// A waking guest, until it runs.
    loaded: Option<Loaded>,
    /// The layer of a hibernation, until the store holds it.
    captured: Option<ForkSource>,
    /// How long it must have been idle for the hibernation that is under way to go on.
    required_idle_time: Option<Duration>,
    /// The pages that a hibernated guest had mapped.
    last_used: PageSet,
    stays_hibernated: bool,
}

impl Supervisor {
    pub(super) fn new(
        tools: Arc<Tools>,
        config: Arc<Config>,
        jobs: Jobs,
        state: State,
        idle: IdleTimer,
    ) -> (Self, Control) {
        let (control, requests, published) = Control::new(state.clone(), idle);
        let supervisor = Self {
            tools,
            config,
            jobs,
            control: control.clone(),
            requests,
            published,
            deaths: mpsc::unbounded_channel(),
            state,
            first_start: FirstStart::default(),
            ready: None,
            loaded: None,
            captured: None,
            required_idle_time: None,
            last_used: PageSet::default(),
            stays_hibernated: false,
        };
        (supervisor, control)
    }

    /// Starts the task. The future completes once a guest has been adopted, or its start has begun.
    pub(in crate::runtime) fn spawn(mut self, beginning: StartFrom) -> impl Future<Output = ()> + use<> {
        let (begun, has_begun) = oneshot::channel::<()>();
        tokio::spawn(async move {
            self.begin(beginning).await;
            drop(begun);
            self.serve().await;
            self.clean_up().await;
        });
        async { drop(has_begun.await) }
    }

    async fn serve(&mut self) {
        let control = self.control.clone();
        loop {
            let event = tokio::select! {
                biased;
                () = control.removed.cancelled() => return,
                Some(death) = self.deaths.1.recv() => death,
                started = self.first_start.finished() => self.start_event(started),
                Some((request, reply)) = self.requests.recv() => {
                    let _ = reply.send(stop_guest_on_removal(&control, self.execute(request)).await);
                    continue;
                }
            };
            // Only the effects of a request can fail.
            let _ = self.apply(event).await;
        }
    }

    async fn clean_up(mut self) {
        let _ = self.apply(Event::Remove).await;
        if let Some(Ok((guest, _))) = self.first_start.cancel().await {
            let _ = self.apply(Event::Started(guest)).await;
        }
        self.jobs.table.call(JobTable::clear).await;
        self.config.journal.file.call(JournalFile::remove_dir).await;
    }

    /// Runs `event`, and each event that follows from it. Gives the first failure.
    async fn apply(&mut self, event: Event) -> Result<()> {
        let (mut next, mut outcome) = (Some(event), Ok(()));
        while let Some(event) = next.take() {
            if self.control.removed.is_cancelled() {
                self.transition(Event::Remove).await?;
            }
            next = self.transition(event).await.unwrap_or_else(|error| {
                let aborted = Event::Aborted(error.message.clone());
                outcome = outcome.clone().and(Err(error));
                Some(aborted)
            });
        }
        outcome
    }

    async fn transition(&mut self, event: Event) -> Result<Option<Event>> {
        let ((state, effects), mut next) = (step(&self.state, event), None);
        self.state = state;
        for effect in effects {
            next = self.perform(effect).await?;
        }
        Ok(next)
    }

    async fn execute(&mut self, request: Request) -> Result<()> {
        match request {
            Request::SetPaused(paused) => {
                require_guest(&self.state)?.require_disk_room().await?;
                self.apply(Event::SetPaused(paused)).await
            }
            Request::Hibernate => self.hibernate().await,
            Request::HibernateIfIdle(idle) => {
                self.hibernate_if_idle(idle).await;
                Ok(())
            }
            Request::Wake | Request::Restore(..) if self.stays_hibernated => {
                Err(error!(ESHUTDOWN, "the tree is being unmounted"))
            }
            Request::Wake => self.apply(Event::Wake).await,
            Request::Restore(source, origin) => self.restore(source, origin).await,
            Request::SetBound(bound) => self.set_resource_limit(bound).await,
            Request::StayHibernated => {
                self.stays_hibernated = matches!(self.state, State::Hibernated(_));
                if self.stays_hibernated { Ok(()) } else { Err(error!(EBUSY, "the sandbox has woken")) }
            }
            Request::HibernateAndStay => self.hibernate().await.map(|()| self.stays_hibernated = true),
        }
    }

    async fn hibernate(&mut self) -> Result<()> {
        if let Some(guest) = self.state.guest() {
            guest.require_disk_room().await?;
        }
        self.apply(Event::Hibernate).await?;
        match self.state {
            State::Hibernated(_) => Ok(()),
            _ => require_guest(&self.state).map(drop),
        }
    }

    async fn hibernate_if_idle(&mut self, idle: Duration) {
        let runs = matches!(&self.state, State::Running(guest) if guest.vm.disk_stall().is_none());
        if !runs || self.control.idle_time() < idle {
            return;
        }
        self.required_idle_time = Some(idle);
        let outcome = self.apply(Event::Hibernate).await;
        self.required_idle_time = None;
        if let Some(error) = outcome.err().filter(|error| error.errno != Errno::EBUSY) {
            self.control.errors.record("idle", error);
        }
    }

    /// Replaces the guest with a fork of `source`. The old one runs on until the new one answers.
    async fn restore(&mut self, source: ForkSource, origin: Origin) -> Result<()> {
        let Config { id, registry, .. } = &*self.config;
        let (size, request) = (source.size, fork_request(&self.config, source)?);
        registry.try_change_charge(*id, |claim| claim.incoming = size)?;
        let mut console = None;
        let started =
            self.tools.pool.fork(request, |its_own| console = Some(its_own), &self.control.removed).await;
        let (guest, ready) =
            started.inspect_err(|_| registry.change_charge(*id, |claim| claim.incoming = Size::default()))?;
        if let Some(Ok((overtaken, _))) = self.first_start.cancel().await {
            overtaken.vm.stop("the sandbox was restored").await;
        }
        self.config.change(|values| (values.console, values.origin) = (console.unwrap_or_default(), origin));
        self.watch(&guest);
        self.ready = Some(ready);
        self.apply(Event::Restored(guest)).await
    }
}

fn fork_request(config: &Config, source: ForkSource) -> Result<ForkRequest> {
    let name = config.registry.name(config.id)?.to_string();
    Ok(ForkRequest { source, name, resources: config.settings().resources.clone() })
}

/// Runs `work` to its end. It may be waiting on a VMM that hangs, so a removal kills that VMM meanwhile.
async fn stop_guest_on_removal<T>(control: &Control, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    tokio::select! {
        biased;
        output = &mut work => return output,
        () = control.removed.cancelled() => {}
    }
    let stop = async {
        if let Some(guest) = control.state().guest() {
            guest.vm.stop("the sandbox was removed").await;
        }
    };
    tokio::join!(work, stop).0
}
