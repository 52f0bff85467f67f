//! The way to a sandbox's supervisor: its published state, and requests to change that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::config::Origin;
use super::idle::IdleTimer;
use super::lifecycle::{self, failure_message};
use crate::error::{Error, ErrorLog, Result, error};
use crate::resource_limits::ResourceLimit;
use crate::runtime::images::ForkSource;
use crate::runtime::launcher::Guest;

/// Further callers wait for room, and leave nothing behind if they stop waiting.
const QUEUED_REQUESTS: usize = 16;

pub(super) type State = lifecycle::State<Arc<Guest>>;

/// The supervisor runs these one at a time, each to its end even if its caller stops waiting.
pub(super) enum Request {
    SetPaused(bool),
    Hibernate,
    /// Does nothing unless it is running, and has been idle for this long.
    HibernateIfIdle(Duration),
    Wake,
    Restore(ForkSource, Origin),
    SetBound(ResourceLimit),
    /// Fails unless it is hibernated. From then on it does not wake.
    StayHibernated,
    /// Both in one step, so that nothing wakes it in between.
    HibernateAndStay,
}

pub(super) type Envelope = (Request, oneshot::Sender<Result<()>>);

#[derive(Clone)]
pub(super) struct Control {
    requests: mpsc::Sender<Envelope>,
    state: watch::Receiver<State>,
    /// Cancelling it removes the sandbox, ahead of any request.
    pub removed: CancellationToken,
    pub errors: Arc<ErrorLog>,
    pub idle: IdleTimer,
}

/// The guest of `state`, or why there is none.
pub(super) fn require_guest(state: &State) -> Result<Arc<Guest>> {
    match state {
        State::Failed(cause) => Err(error!(EIO, "{}; restore or remove it", failure_message(cause))),
        State::Hibernated(_) => Err(error!(EBUSY, "the sandbox is hibernated; write resume first")),
        _ => state.guest().cloned().ok_or_else(Error::gone),
    }
}

impl Control {
    /// Also gives the supervisor's ends of the channels.
    pub(super) fn new(
        state: State,
        idle: IdleTimer,
    ) -> (Self, mpsc::Receiver<Envelope>, watch::Sender<State>) {
        let ((requests, inbox), (publisher, state)) = (mpsc::channel(QUEUED_REQUESTS), watch::channel(state));
        (
            Self { requests, state, removed: CancellationToken::new(), errors: Arc::default(), idle },
            inbox,
            publisher,
        )
    }

    pub(super) fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Whether it is hibernated, or about to be.
    pub(super) fn is_hibernating(&self) -> bool {
        matches!(*self.state.borrow(), State::Hibernating { .. } | State::Hibernated(_))
    }

    pub(super) async fn wait_for(&self, wanted: impl FnMut(&State) -> bool) -> State {
        self.state.clone().wait_for(wanted).await.map_or(State::Removed, |state| state.clone())
    }

    /// It is zero while a job runs.
    pub(super) fn idle_time(&self) -> Duration {
        let is_busy = self.state.borrow().guest().is_some_and(|guest| guest.vm.agent().is_busy());
        if is_busy { Duration::ZERO } else { self.idle.elapsed() }
    }

    /// Waits out a start or a hibernation.
    pub(super) async fn settled(&self) -> State {
        self.wait_for(|state| !matches!(state, State::Starting | State::Hibernating { .. })).await
    }

    /// Waits until the supervisor has ended, and so all that the sandbox held is free.
    pub(super) async fn ended(&self) {
        self.wait_for(|_| false).await;
    }

    pub(super) async fn request(&self, request: Request) -> Result<()> {
        let (reply, result) = oneshot::channel();
        self.requests.send((request, reply)).await.map_err(|_| Error::gone())?;
        result.await.map_err(|_| Error::gone())?
    }

    /// Gives the guest, running or paused. A hibernated one is woken.
    pub(super) async fn guest(&self) -> Result<Arc<Guest>> {
        // Before the state is read. A hibernation for idleness that it does not show then sees this use.
        self.idle.reset();
        loop {
            let state = self.settled().await;
            if !matches!(state, State::Hibernated(_)) {
                return require_guest(&state);
            }
            tokio::select! {
                woken = self.request(Request::Wake) => woken?,
                _ = self.wait_for(|state| !matches!(state, State::Hibernated(_))) => {}
            }
        }
    }

    /// As [`Self::guest`], for callers that cannot pass a message on. Why it did not wake goes in `error`.
    pub(super) async fn guest_or_log(&self) -> Result<Arc<Guest>> {
        self.guest().await.inspect_err(|error| {
            if self.is_hibernating() {
                self.errors.record("wake", error);
            }
        })
    }

    /// Wakes it in the background, if it is asleep.
    pub(super) fn wake_soon(&self) {
        if self.is_hibernating() {
            let this = self.clone();
            tokio::spawn(async move { this.guest_or_log().await });
        }
    }
}
