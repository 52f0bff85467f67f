//! One VMM's worth of a sandbox. `restore` gives the sandbox another.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use forkd_store::Chain;
use forkd_vmm::process::Isolation;
use forkd_vmm::{Ready, RestoreFiles, Tenancy, Vm};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::image::{Image, Reclaim, Seed};
use super::jobs::Jobs;
use super::journal::random_key;
use super::{Id, Runtime, new_id};
use crate::bounds::Bounds;
use crate::error::{Error, Result, error};

/// A start that takes longer than this stops holding up the starts behind it.
const SLOT_TIME: Duration = Duration::from_secs(5);
/// How long an unwanted start waits for a VMM that is being launched, so as to see it die.
const LAUNCH_GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Guest {
    pub id: Id,
    pub vm: Arc<Vm>,
    /// The keeper's name for the VMM.
    pub(super) key: String,
    /// What the VMM maps.
    pub(super) image: Arc<Image>,
    /// The latest durable capture, which the next one builds on.
    pub(super) last_capture: Mutex<Option<(Chain, Reclaim)>>,
    /// Whether `pids` or `io` was ever set in it, or in the guest that it was forked from.
    pub(super) limited: AtomicBool,
}

/// What a guest that is being started is to be.
pub(super) struct Arrival<'a> {
    pub tenancy: Tenancy,
    pub bounds: Bounds,
    /// They are picked up if the tenancy names a session.
    pub jobs: &'a Arc<Jobs>,
}

impl Guest {
    pub(super) fn new(key: String, vm: Arc<Vm>, image: Arc<Image>, limited: AtomicBool) -> Arc<Self> {
        Arc::new(Self { id: new_id(), vm, key, image, last_capture: Mutex::default(), limited })
    }

    /// Comes before anything that would end or blur what this guest has to tell as a scout.
    pub(super) fn debrief(&self) {
        self.image.working_set.debrief(&self.vm);
    }
}

impl Runtime {
    /// Starts a guest and waits for it to answer. On failure, or once `unwanted` completes, no
    /// process is left.
    pub(super) async fn start_guest(
        &self,
        seed: Seed,
        arrival: Arrival<'_>,
        unwanted: impl Future<Output = ()>,
    ) -> Result<(Arc<Guest>, Ready)> {
        let mut unwanted = pin!(unwanted);
        let turn = async {
            let image = seed.image().await?;
            image.stored.machine.check(&self.site.engine)?;
            if self.abilities.isolation == Isolation::None && self.store.has_imports() {
                return Err(error!(
                    EOPNOTSUPP,
                    "this store holds snapshots from elsewhere, which run only in a jail; see `forkd doctor`"
                ));
            }
            image.files(self).await?;
            Ok::<_, Error>((image, self.starts.acquire().await))
        };
        let (image, slot) = tokio::select! {
            biased;
            () = &mut unwanted => return Err(Error::gone()),
            turn = turn => turn?,
        };

        let files = image.files(self).await?;
        let files =
            RestoreFiles { memory: &files.view.path, roots: &files.roots, device_state: &files.device_state };
        let (Arrival { tenancy, bounds, jobs }, key) = (arrival, random_key().to_string());
        let waking = tenancy.session.is_some();
        let tenancy = Tenancy { restraints: bounds.host.clone(), key: Some(key.clone()), ..tenancy };
        let vm = {
            let mut launch = pin!(Vm::restore(&self.site, image.stored.machine.shape, files, tenancy));
            tokio::select! {
                vm = &mut launch => vm?,
                () = &mut unwanted => {
                    if let Ok(Ok(vm)) = timeout(LAUNCH_GRACE, launch).await {
                        vm.stop("the sandbox was removed").await;
                    }
                    return Err(Error::gone());
                }
            }
        };

        let vm = Arc::new(vm);
        image.working_set.offer(&vm).await;
        let limited = AtomicBool::new(image.stored.limited);
        let guest = Guest::new(key, vm, image, limited);
        let answer = async {
            let agent = guest.vm.agent();
            guest.limit(&bounds).await?;
            if !waking {
                return Ok(agent.ready().await?);
            }
            jobs.pick_up(agent);
            agent.release();
            agent.started().await?;
            Ok(Ready { inherited: Vec::new(), problems: Vec::new() })
        };

        let patience = self.limits.start_timeout();
        let give_way = async move {
            sleep(SLOT_TIME).await;
            drop(slot);
            std::future::pending().await
        };
        let ready = tokio::select! {
            ready = answer => ready,
            () = sleep(patience) => Err(error!(ETIMEDOUT, "the guest did not answer within {patience:?}; see its console")),
            () = unwanted => Err(Error::gone()),
            never = give_way => never,
        };
        match ready {
            Ok(ready) => Ok((guest, ready)),
            Err(error) => {
                guest.vm.stop(&error.message).await;
                Err(error)
            }
        }
    }
}
