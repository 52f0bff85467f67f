//! VMMs that wait for forks.
//!
//! A *standby* is a jailed process whose guest has not run yet; the snapshots forked last have one each.
//! A *spare* has been restored and has rehearsed; a snapshot has as many as `spares` asks for.

mod making;
mod ordering;

use std::sync::Arc;
use std::time::Duration;

use forkd_vmm::process::Restraints;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::task::JoinHandle;

pub(super) use ordering::Demand;

use super::image::Image;
use super::snapshot::Snapshot;
use super::starting::HeadStart;
use super::{Id, Limits};

const LONGEST_LULL: Duration = Duration::from_secs(1);

pub(super) struct Stock {
    /// Rung when more or fewer may be wanted.
    pub bell: Notify,
    /// Oldest first.
    items: watch::Sender<Vec<Item>>,
    /// How long to leave the CPU to a new child's first job before replacing what it took.
    lull: Mutex<Duration>,
    /// Fewer than the turns to start, so that no fork queues behind a long order.
    hands: Semaphore,
    /// Held over a review. It is true once the daemon is ending.
    closed: tokio::sync::Mutex<bool>,
}

/// What one waiting VMM is for.
#[derive(Clone)]
struct Order {
    snapshot: Arc<Snapshot>,
    image: Arc<Image>,
    restraints: Restraints,
    spare: bool,
    /// The memory that it would claim as a sandbox.
    claim: u64,
}

struct Item {
    id: Id,
    order: Order,
    /// Absent while it is being made.
    machine: Option<HeadStart>,
    /// Dropping it ends `task`.
    wanted: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Order {
    fn fits(&self, image: &Arc<Image>, restraints: &Restraints) -> bool {
        Arc::ptr_eq(&self.image, image) && self.restraints == *restraints
    }

    fn is(&self, other: &Self) -> bool {
        (self.snapshot.id, self.spare) == (other.snapshot.id, other.spare)
            && self.fits(&other.image, &other.restraints)
    }
}

impl Stock {
    pub(super) fn new() -> Self {
        Self {
            bell: Notify::new(),
            items: watch::Sender::default(),
            lull: Mutex::default(),
            hands: Semaphore::new(Limits::concurrent_starts() - 1),
            closed: tokio::sync::Mutex::default(),
        }
    }

    /// The oldest machine that waits for such a fork, and a spare before a standby.
    pub(super) fn take(&self, image: &Arc<Image>, restraints: &Restraints) -> Option<HeadStart> {
        let mut taken = None;
        self.items.send_if_modified(|items| {
            let usable = |item: &&Item| {
                item.order.fits(image, restraints)
                    && item.machine.as_ref().is_some_and(|machine| !machine.vm().agent().has_ended())
            };
            let best = items.iter().filter(usable).min_by_key(|item| !item.order.spare).map(|item| item.id);
            taken = items.extract_if(.., |item| Some(item.id) == best).next().and_then(|item| item.machine);
            taken.is_some()
        });
        taken
    }

    /// Notes how long a guest took to start, other than from a spare.
    pub(super) fn pace(&self, start: Duration) {
        *self.lull.lock() = start.min(LONGEST_LULL);
    }

    /// How many spares, or else standbys, a snapshot has waiting.
    pub(super) fn ready(&self, snapshot: Id, spare: bool) -> usize {
        let is_one = |item: &&Item| item.order.snapshot.id == snapshot && item.order.spare == spare;
        self.items.borrow().iter().filter(is_one).filter(|item| item.machine.is_some()).count()
    }

    pub(super) fn pids(&self) -> Vec<u32> {
        self.items.borrow().iter().filter_map(|item| Some(item.machine.as_ref()?.vm().pid())).collect()
    }

    /// For a snapshot that has been removed.
    pub(super) async fn forget(&self, snapshot: Id) {
        let _reviewing = self.closed.lock().await;
        self.discard(|item| item.order.snapshot.id == snapshot).await;
    }

    /// Frees the memory of all that waits for other snapshots.
    pub(super) async fn make_way(&self, snapshot: Id) {
        self.discard(|item| item.order.snapshot.id != snapshot).await;
    }

    /// Ends every waiting VMM, and lets no more start.
    pub(super) async fn close(&self) {
        let mut closed = self.closed.lock().await;
        *closed = true;
        self.discard(|_| true).await;
    }

    fn remove(&self, unwanted: impl FnMut(&mut Item) -> bool) -> Vec<Item> {
        let mut removed = Vec::new();
        self.items.send_if_modified(|items| {
            removed.extend(items.extract_if(.., unwanted));
            !removed.is_empty()
        });
        removed
    }

    /// Returns once their processes are gone.
    async fn discard(&self, unwanted: impl FnMut(&mut Item) -> bool) {
        let end = |Item { machine, wanted, task, .. }| {
            drop(wanted);
            tokio::spawn(async move {
                if let Some(machine) = machine {
                    machine.vm().stop("it is not needed").await;
                }
                let _ = task.await;
            })
        };
        for ending in self.remove(unwanted).into_iter().map(end).collect::<Vec<_>>() {
            let _ = ending.await;
        }
    }
}
