//! A sandbox's states, and every change between them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forkd_vmm::Ready;
use serde_json::json;
use tokio::time::timeout;

use super::Sandbox;
use crate::error::{Error, Result, error};
use crate::runtime::job::Reason;
use crate::runtime::journal::{Slumber, State};
use crate::runtime::{Guest, Id, bounding};

/// A guest could report its troubles without pause.
const TROUBLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) enum Life {
    /// Or being adopted.
    Starting,
    Running(Arc<Guest>),
    Paused(Arc<Guest>),
    /// On its way to hibernation.
    Dozing(Arc<Guest>),
    Hibernated(Slumber),
    Failed(String),
    Removed,
}

pub(super) enum Event {
    Started(Arc<Guest>, Ready),
    NotStarted(Error),
    Restored(Arc<Guest>, Ready),
    /// A guest that was running under an earlier daemon, or asleep, goes on.
    Rejoined {
        guest: Arc<Guest>,
        paused: bool,
    },
    /// The guest with this id was paused, or resumed.
    Turned {
        guest: Id,
        paused: bool,
    },
    Dozing,
    Slept(Slumber),
    Died {
        guest: Id,
        cause: String,
    },
    Removed,
}

impl Life {
    pub(super) fn guest(&self) -> Option<&Arc<Guest>> {
        match self {
            Self::Running(guest) | Self::Paused(guest) | Self::Dozing(guest) => Some(guest),
            Self::Starting | Self::Hibernated(_) | Self::Failed(_) | Self::Removed => None,
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        !matches!(self, Self::Starting | Self::Dozing(_))
    }

    /// The guest, or why there is none.
    pub(super) fn outcome(&self) -> Result<Arc<Guest>> {
        match self {
            Self::Failed(cause) => Err(error!(EIO, "the sandbox failed: {cause}; restore or remove it")),
            Self::Hibernated(_) => Err(error!(EBUSY, "the sandbox is hibernated; write resume first")),
            _ => self.guest().cloned().ok_or_else(Error::gone),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running(_) | Self::Dozing(_) => "running",
            Self::Paused(_) => "paused",
            Self::Hibernated(_) => "hibernated",
            Self::Failed(_) | Self::Removed => "failed",
        }
    }

    /// What the next daemon is to find, if that follows from this.
    fn record(&self) -> Option<State> {
        match self {
            Self::Running(guest) | Self::Paused(guest) => Some(State::Live {
                machine: guest.key.clone(),
                layer: guest.image.chain.id(),
                session: guest.vm.agent().session(),
                limited: guest.limited.load(Ordering::Relaxed),
                paused: matches!(self, Self::Paused(_)),
            }),
            Self::Hibernated(slumber) => Some(State::Hibernated(*slumber)),
            Self::Failed(cause) => Some(State::Failed { cause: cause.clone() }),
            Self::Starting | Self::Dozing(_) | Self::Removed => None,
        }
    }
}

impl Sandbox {
    /// Every change of state happens here, at once. It is on record before any job starts under it.
    /// The future stops any guest that is left over.
    pub(super) fn apply(self: &Arc<Self>, event: Event) -> impl Future<Output = ()> + use<> {
        let mut recorded = self.recorded.lock();
        let old = self.life.borrow().clone();
        let how = match (&old, &event) {
            (_, Event::Started(..)) => Some("forked"),
            (_, Event::Restored(..)) => Some("restored"),
            (Life::Starting, Event::Rejoined { .. }) => Some("adopted"),
            (_, Event::Rejoined { .. }) => Some("woken"),
            _ => None,
        };
        let (new, leftover) = self.next(&old, event);
        if let Some(new) = new {
            self.report(&old, &new, how);
            if let Some(state) = new.record() {
                *recorded = state;
                self.journal.note(&self.entry(&recorded));
            }
            // Whoever sees it running may branch it, and must find the queued jobs sent. Whoever
            // queues a job that is held back must see why.
            if let Life::Running(guest) = &new {
                self.jobs.set_agent(Some(guest.vm.agent().clone()));
                self.life.send_replace(new);
            } else {
                self.show(new);
            }
            if matches!(old, Life::Hibernated(_)) {
                self.let_go_of_slumber();
            }
        }
        async move {
            if let Some(guest) = leftover {
                guest.debrief();
                guest.vm.stop("the sandbox was removed, restored or hibernated").await;
            }
        }
    }

    fn report(&self, old: &Life, new: &Life, how: Option<&str>) {
        let runtime = &self.runtime;
        match new {
            Life::Failed(cause) => {
                runtime.metrics.failures.fetch_add(1, Ordering::Relaxed);
                runtime.announce(self, "failed", json!({ "cause": cause }));
            }
            Life::Removed if matches!(old, Life::Removed) => {}
            Life::Removed => runtime.announce(self, "removed", json!({})),
            Life::Dozing(_) => {}
            _ if how.is_none() && old.name() == new.name() => {}
            _ => {
                runtime.announce(self, new.name(), how.map_or_else(|| json!({}), |how| json!({ "how": how })))
            }
        }
        if how == Some("forked") {
            runtime.metrics.fork_time.observe(self.created.elapsed().unwrap_or_default());
        }
    }

    /// Enters a state in which no job starts. Whoever is told that a job failed with the sandbox
    /// finds the sandbox failed.
    pub(super) fn show(&self, life: Life) {
        let failed = matches!(life, Life::Failed(_));
        self.life.send_replace(life);
        self.jobs.set_agent(None);
        if failed {
            self.jobs.close();
        }
    }

    /// The state that `event` leads to, if it changes anything, and the guest that it leaves over.
    fn next(self: &Arc<Self>, life: &Life, event: Event) -> (Option<Life>, Option<Arc<Guest>>) {
        let turned = |guest, paused| if paused { Life::Paused(guest) } else { Life::Running(guest) };
        match (life, event, life.guest().cloned()) {
            (Life::Starting, Event::Started(guest, ready), _) => (Some(self.welcome(guest, ready)), None),
            (Life::Starting, Event::NotStarted(error), _) => (Some(self.fail("start", &error.message)), None),
            (Life::Starting | Life::Hibernated(_), Event::Rejoined { guest, paused }, _) => {
                self.watch(&guest);
                (Some(turned(guest, paused)), None)
            }
            (Life::Removed, Event::Restored(guest, _), _)
            | (_, Event::Started(guest, _) | Event::Rejoined { guest, .. }, _) => (None, Some(guest)),
            (_, Event::Restored(guest, ready), current) => {
                self.jobs.end_all(Reason::Restored, "the sandbox was restored");
                (Some(self.welcome(guest, ready)), current)
            }
            (_, Event::Turned { guest, paused }, Some(current)) if current.id == guest => {
                (Some(turned(current, paused)), None)
            }
            (_, Event::Dozing, Some(current)) => (Some(Life::Dozing(current)), None),
            (Life::Dozing(_), Event::Slept(slumber), current) => {
                self.claim.lock().ram = 0;
                (Some(Life::Hibernated(slumber)), current)
            }
            (_, Event::Died { guest, cause }, Some(current)) if current.id == guest => {
                (Some(self.fail("run", &cause)), Some(current))
            }
            (_, Event::Removed, current) => {
                self.journal.erase();
                self.jobs.refuse("the sandbox was removed".into());
                self.jobs.close();
                self.ports.close();
                *self.deadline.lock() = None;
                (Some(Life::Removed), current)
            }
            (
                _,
                Event::NotStarted(_)
                | Event::Turned { .. }
                | Event::Dozing
                | Event::Slept(_)
                | Event::Died { .. },
                _,
            ) => (None, None),
        }
    }

    fn welcome(self: &Arc<Self>, guest: Arc<Guest>, ready: Ready) -> Life {
        ready.problems.iter().for_each(|problem| self.errors.record("after-fork", problem));
        self.jobs.inherit(ready.inherited, guest.vm.agent().session());
        self.watch(&guest);
        Life::Running(guest)
    }

    fn watch(self: &Arc<Self>, guest: &Guest) {
        let (this, agent, id) = (self.clone(), guest.vm.agent().clone(), guest.id);
        tokio::spawn(async move {
            while let Ok(trouble) = agent.trouble().await {
                this.errors.record("run", bounding::describe(trouble));
                let _ = timeout(TROUBLE_INTERVAL, agent.ended()).await;
            }
            let cause = agent.ended().await.to_string();
            this.apply(Event::Died { guest: id, cause }).await;
        });
    }

    pub(super) fn fail(&self, operation: &str, cause: &str) -> Life {
        let cause = crate::one_line(cause);
        self.errors.record(operation, &cause);
        self.claim.lock().ram = 0;
        self.jobs.refuse(format!("the sandbox failed: {cause}"));
        Life::Failed(cause)
    }
}
