//! One VMM's worth of a sandbox. `restore` gives the sandbox another.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forkd_store::Chain;
use forkd_vmm::Vm;
use parking_lot::Mutex;

use super::image::{Image, Reclaim};
use super::{Id, new_id};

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

impl Guest {
    pub(super) fn new(key: String, vm: Arc<Vm>, image: Arc<Image>, limited: AtomicBool) -> Arc<Self> {
        Arc::new(Self { id: new_id(), vm, key, image, last_capture: Mutex::default(), limited })
    }

    /// Comes before anything that would end or blur what this guest has to tell as a scout.
    pub(super) fn debrief(&self) {
        self.image.working_set.debrief(&self.vm);
        self.image.first_writes.debrief(&self.vm);
    }
}
