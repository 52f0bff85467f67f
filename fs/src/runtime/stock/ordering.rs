//! Which snapshots get spares and standbys, and how many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::{Item, Order};
use crate::error::{Error, Result};
use crate::runtime::snapshot::{Phase, Snapshot};
use crate::runtime::{Family, Id, Runtime};

/// How long after its last fork a snapshot keeps its standby.
const STANDBY_TIME: Duration = Duration::from_secs(60);
/// How often the stock is looked over unasked, while any is wanted.
const REVIEW: Duration = Duration::from_secs(10);

/// What the stock knows of one snapshot.
#[derive(Default)]
pub(in crate::runtime) struct Demand {
    forked: Option<Instant>,
    /// Nothing more is made for it until the next fork or `spares`.
    pub(super) failure: Option<Error>,
}

/// A number of spares, and the memory that they claim.
#[derive(Default, Clone, Copy)]
struct Share(usize, u64);

impl Share {
    fn plus(self, bytes: u64) -> Self {
        Self(self.0 + 1, self.1.saturating_add(bytes))
    }
}

impl Snapshot {
    pub(in crate::runtime) fn note_fork(&self) {
        *self.demand.lock() = Demand { forked: Some(Instant::now()), failure: None };
    }
}

impl Runtime {
    pub(in crate::runtime) async fn keep_stock(self: Arc<Self>) {
        loop {
            let patience = if self.review_stock().await { REVIEW } else { Duration::MAX };
            let _ = timeout(patience, self.stock.bell.notified()).await;
            let lull = *self.stock.lull.lock();
            sleep(lull).await;
        }
    }

    /// Sets how many spares a snapshot keeps, and waits for them. If one fails, the old number stays.
    pub(in crate::runtime) async fn set_spares(
        self: &Arc<Self>,
        snapshot: &Arc<Snapshot>,
        count: usize,
    ) -> Result<()> {
        if count > 0 {
            let (seed, settings) = self.seed_of(snapshot).await?;
            let (owner, each) = (snapshot.ownership.lock().uid, settings.bounds.claim(seed.memory_bytes));
            let asked = Share(count, each.saturating_mul(count as u64));
            let (mut all, mut own) = (asked, asked);
            for Item { order, .. } in self.stock.items.borrow().iter() {
                if order.spare && order.snapshot.id != snapshot.id {
                    all = all.plus(order.claim);
                    own = if order.snapshot.ownership.lock().uid == owner {
                        own.plus(order.claim)
                    } else {
                        own
                    };
                }
            }
            self.check_shares(&self.family.lock(), owner, own, all).map_err(|error| Error {
                message: format!("with every snapshot's spares counted, {error}"),
                ..error
            })?;
        }
        let (runtime, snapshot) = (self.clone(), snapshot.clone());
        let set = async move {
            let before = snapshot.seen.lock().spares;
            let filled = runtime.fill_spares(&snapshot, count).await;
            if filled.is_err() {
                let _ = runtime.fill_spares(&snapshot, before).await;
            }
            filled
        };
        tokio::spawn(set).await?
    }

    async fn fill_spares(self: &Arc<Self>, snapshot: &Arc<Snapshot>, count: usize) -> Result<()> {
        self.edit_tag(snapshot, move |_, meta| {
            meta.spares = count;
            Ok(())
        })
        .await?;
        snapshot.demand.lock().failure = None;
        self.review_stock().await;
        // Not those that replace them, or a steady run of forks would keep this waiting.
        let is_coming = |item: &Item| item.order.snapshot.id == snapshot.id && item.machine.is_none();
        let mut items = self.stock.items.subscribe();
        let awaited: Vec<Id> =
            items.borrow().iter().filter(|item| is_coming(item)).map(|item| item.id).collect();
        let failure = || snapshot.demand.lock().failure.clone().filter(|_| count > 0);
        let is_over = |items: &Vec<Item>| {
            failure().is_some() || !items.iter().any(|item| is_coming(item) && awaited.contains(&item.id))
        };
        let _ = items.wait_for(is_over).await.is_ok();
        failure().map_or(Ok(()), Err)
    }

    /// Ends what is no longer wanted, and starts making what is missing. Says whether any is wanted.
    async fn review_stock(self: &Arc<Self>) -> bool {
        let closed = self.stock.closed.lock().await;
        let mut orders = if *closed { Vec::new() } else { self.orders().await };
        let wanted =
            !orders.is_empty() || self.family.lock().snapshots().any(|one| one.seen.lock().spares > 0);
        let is_surplus = |item: &mut Item| {
            let order = orders.iter_mut().find(|(order, count)| *count > 0 && order.is(&item.order));
            order.map(|(_, count)| *count -= 1).is_none()
        };
        self.stock.discard(is_surplus).await;
        for (order, missing) in
            orders.iter().filter(|(order, _)| order.snapshot.demand.lock().failure.is_none())
        {
            (0..*missing).for_each(|_| self.make(order.clone()));
        }
        wanted
    }

    fn check_shares(&self, family: &Family, owner: u32, own: Share, all: Share) -> Result<()> {
        self.check_user_caps(family, owner, own.0, own.1)?;
        self.check_host_caps(family, all.0, all.1)
    }

    /// What is wanted, each with its number. Spares get only the room that sandboxes leave under the caps.
    async fn orders(&self) -> Vec<(Order, usize)> {
        let is_stored = |snapshot: &Arc<Snapshot>| matches!(*snapshot.phase.borrow(), Phase::Stored);
        let (with_spares, mut others): (Vec<_>, Vec<_>) =
            self.family.lock().snapshots().filter(is_stored).partition(|one| one.seen.lock().spares > 0);
        let idle_time = |snapshot: &Arc<Snapshot>| Some(snapshot.demand.lock().forked?.elapsed());
        others.retain(|snapshot| idle_time(snapshot).is_some_and(|time| time < STANDBY_TIME));
        others.sort_by_cached_key(idle_time);
        others.truncate(self.limits.standby);

        let (mut orders, mut all, mut by_owner) =
            (Vec::new(), Share::default(), HashMap::<u32, Share>::new());
        for snapshot in with_spares.into_iter().chain(others) {
            // A fork would report what is wrong with it.
            let Ok((seed, settings)) = self.seed_of(&snapshot).await else { continue };
            let each = settings.bounds.claim(seed.memory_bytes);
            let Ok(image) = seed.image().await else { continue };
            let (spares, owner) = (snapshot.seen.lock().spares, { snapshot.ownership.lock().uid });
            let (family, own) = (self.family.lock(), by_owner.entry(owner).or_default());
            let mut fits = || {
                let (more, more_own) = (all.plus(each), own.plus(each));
                let room = self.check_shares(&family, owner, more_own, more);
                room.map(|()| (all, *own) = (more, more_own)).is_ok()
            };
            let count = if spares == 0 { 1 } else { (0..spares).take_while(|_| fits()).count() };
            orders.push((
                Order { snapshot, image, restraints: settings.bounds.host, spare: spares > 0, claim: each },
                count,
            ));
        }
        orders
    }
}
