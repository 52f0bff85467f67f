//! Starting, waking and adopting guests, and the limit on how many start at once.
//!
//! A start has steps, so that the warm pool can take some of them ahead of a fork. Each step takes a `cancel`
//! token. After a failure or a cancellation, no process is left.

mod compatibility;
mod guest;
mod reclaim;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use forkd_store::Digest;
use forkd_vmm::process::Restraints;
use forkd_vmm::{Accelerator, Console, Hardware, PageSet, Vm, VmContext, VmOptions};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(super) use compatibility::Compatibility;
pub(crate) use guest::Guest;
pub(super) use guest::Kept;

use super::host_memory::HostMemory;
use super::id::random_key;
use super::images::{GuestMemory, Image, Images, Stored, blob_role};
use super::limits::Limits;
use crate::error::{Error, Result, error};
use crate::interrupt::on_disk;
use crate::keeper::Keeper;
use crate::resource_limits::ResourceLimits;

/// A start that takes longer than this stops holding up the starts behind it.
const SLOT_TIME: Duration = Duration::from_secs(5);
/// How long a cancelled start waits for a VMM that is being launched, so as to see it die.
const LAUNCH_GRACE: Duration = Duration::from_secs(5);
/// Job output needs room in the store's filesystem.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub(super) struct Launcher {
    /// Its engine is the mount's default.
    context: VmContext,
    keeper: Arc<Keeper>,
    images: Arc<Images>,
    compatibility: Arc<Compatibility>,
    host_memory: Arc<HostMemory>,
    slots: Arc<Semaphore>,
    start_timeout: Duration,
}

/// The right to be one of the guests that are starting.
pub(super) type Slot = OwnedSemaphorePermit;

/// A VMM whose guest has not run yet.
pub(super) struct Launched {
    pub kept: Kept,
    pub standby: Standby,
}

/// A [`forkd_vmm::Standby`], with what it will need to be loaded.
pub(super) struct Standby {
    vmm: forkd_vmm::Standby,
    /// Until it is loaded.
    memory: Option<GuestMemory>,
    /// Whether it gets pages that it may never write, which makes it a poor sample.
    pub is_patched: bool,
}

impl Standby {
    pub(super) fn vm(&self) -> &Arc<Vm> {
        self.vmm.vm()
    }

    pub(super) async fn warm_up(&mut self) -> Result<()> {
        Ok(self.vmm.warm_up().await?)
    }
}

/// A hibernated guest that is in a VMM again, and has not run yet.
pub(super) struct Loaded {
    pub guest: Arc<Guest>,
    standby: Standby,
    slot: Slot,
}

/// A VMM that an earlier daemon started, as its journal describes it.
pub(super) struct Orphan {
    pub key: String,
    pub layer: Digest,
    pub session: u64,
    pub limited: bool,
}

/// Runs `work`, unless `cancel` comes first.
pub(super) async fn unless_cancelled<T>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = cancel.cancelled() => Err(Error::gone()),
        result = work => result,
    }
}

impl Launcher {
    pub(super) fn new(
        context: VmContext,
        keeper: Arc<Keeper>,
        images: Arc<Images>,
        compatibility: Arc<Compatibility>,
        host_memory: Arc<HostMemory>,
        limits: &Limits,
    ) -> Self {
        let slots = Arc::new(Semaphore::new(Limits::concurrent_starts()));
        Self {
            context,
            keeper,
            images,
            compatibility,
            host_memory,
            slots,
            start_timeout: limits.start_timeout(),
        }
    }

    pub(super) fn context(&self) -> &VmContext {
        &self.context
    }

    /// Fails unless there is memory for `count` more VMMs, and the store has room for their output.
    pub(super) async fn check_room(&self, count: usize) -> Result<()> {
        let (store, memory) = (self.images.store.clone(), self.host_memory.clone());
        let check = move || {
            memory.admit(count)?;
            if store.free_bytes()? < MIN_FREE_BYTES {
                return Err(error!(
                    ENOSPC,
                    "the filesystem of the store {:?} is full; remove snapshots",
                    store.dir()
                ));
            }
            Ok(())
        };
        on_disk(check).await
    }

    /// Readies the files of `image`, and waits until few enough other guests are starting.
    pub(super) async fn wait_for_slot(&self, image: &Image) -> Result<Slot> {
        self.images.files(image).await?;
        self.slots.clone().acquire_owned().await.map_err(|_| Error::gone())
    }

    /// Starts a VMM for `image`. With a `session`, its guest will be no fork, but go on in that session.
    pub(super) async fn launch(
        &self,
        image: &Image,
        restraints: &Restraints,
        console: Console,
        session: Option<u64>,
        cancel: &CancellationToken,
    ) -> Result<Launched> {
        let (files, key) = (self.images.files(image).await?, random_key().to_string());
        let (restraints, memory) = (restraints.clone(), self.images.guest_memory(image).await?);
        let options =
            VmOptions { console, restraints, key: Some(key.clone()), session, ..VmOptions::default() };
        let context = VmContext {
            engine: self.compatibility.choose_engine(image).await?.engine,
            ..self.context.clone()
        };
        let disk = match image.chain.disk() {
            Some(_) => Some(
                unless_cancelled(cancel, async { Ok(self.keeper.fork_disk(&key, image.chain.id()).await?) })
                    .await?,
            ),
            None => None,
        };
        let kept = Kept { key, disk };
        let hardware = self.hardware(image, &kept).with_layout(&memory.layout);
        let (view, is_patched) = (memory.view.clone(), memory.layout.patches.0.count() > 0);
        let mut launch = pin!(forkd_vmm::Standby::launch(&context, hardware, &view, &files.roots, options));
        tokio::select! {
            vmm = &mut launch => {
                Ok(Launched { kept, standby: Standby { vmm: vmm?, memory: Some(memory), is_patched } })
            }
            () = cancel.cancelled() => {
                if let Ok(Ok(standby)) = timeout(LAUNCH_GRACE, launch).await {
                    standby.vm().stop("the sandbox was removed").await;
                }
                Err(Error::gone())
            }
        }
    }

    fn hardware(&self, image: &Image, kept: &Kept) -> Hardware {
        Hardware::new(image.stored.machine.shape, &image.format)
            .with_modules(Stored::blobs(&self.images.store, &image.chain, blob_role::MODULES).pop())
            .with_disk(kept.disk.clone().map(|disk| disk as _))
    }

    /// Loads the guest into its VMM and leaves it stopped, with its own copies of the pages that it `will_write`.
    pub(super) async fn load(&self, image: &Image, standby: &mut Standby, will_write: PageSet) -> Result<()> {
        let Some(memory) = standby.memory.take() else { return Ok(()) };
        standby
            .vmm
            .preload_as(&self.images.files(image).await?.device_state, &memory.layout, will_write)
            .await?;
        memory.loaded();
        Ok(())
    }

    /// Lets the guest run, with `name` as its host name. It has yet to answer.
    pub(super) async fn run(
        &self,
        image: &Image,
        mut standby: Standby,
        name: &str,
        cancel: &CancellationToken,
    ) -> Result<Arc<Vm>> {
        let vm = standby.vm().clone();
        let run = async {
            // An emulator's own faults cost no more than taking them here would.
            let is_kvm = self.context.engine.accelerator == Accelerator::Kvm;
            let will_write = if is_kvm { image.first_writes.pages() } else { PageSet::default() };
            if self.images.remaps || will_write.count() > 0 {
                self.load(image, &mut standby, will_write).await?;
            }
            Ok(standby.vmm.restore(name, &self.images.files(image).await?.device_state).await?)
        };
        self.stop_on_failure(image, &vm, unless_cancelled(cancel, run).await).await?;
        image.working_set.offer(&vm).await;
        Ok(vm)
    }

    async fn stop_on_failure(&self, image: &Image, vm: &Vm, loaded: Result<()>) -> Result<()> {
        match vm.stop_on(loaded).await {
            Err(error) => Err(self.compatibility.with_warnings(image, error).await),
            loaded => loaded,
        }
    }

    /// Waits for the `answer` of a starting guest, for as long as a start may take.
    pub(super) async fn wait_for_answer<T>(
        &self,
        vm: &Vm,
        slot: Option<Slot>,
        cancel: &CancellationToken,
        answer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let on_signal = self.start_timeout;
        let free_slot = async move {
            sleep(SLOT_TIME).await;
            drop(slot);
            std::future::pending().await
        };
        let outcome = tokio::select! {
            answer = unless_cancelled(cancel, answer) => answer,
            () = sleep(on_signal) => Err(error!(ETIMEDOUT, "the guest did not answer within {on_signal:?}; see its console")),
            () = vm.disk_stalled() => Err(error!(
                ENOSPC,
                "the guest wrote to its disk before it answered, and there is no room; free some in the store, or raise `disk`"
            )),
            never = free_slot => never,
        };
        vm.stop_on(outcome).await
    }

    /// The first half of waking. The journal must name the new VMM before [`Self::wake`] lets the guest run.
    pub(super) async fn load_hibernated(
        &self,
        image: Arc<Image>,
        last_used: &PageSet,
        session: u64,
        restraints: &Restraints,
        console: Console,
        cancel: &CancellationToken,
    ) -> Result<Loaded> {
        let slot = unless_cancelled(cancel, self.wait_for_slot(&image)).await?;
        let Launched { kept, mut standby } =
            self.launch(&image, restraints, console, Some(session), cancel).await?;
        standby.memory.iter().for_each(|memory| memory.prefetch(last_used));
        let (vm, will_write) = (standby.vm().clone(), PageSet::default());
        let loaded = unless_cancelled(cancel, self.load(&image, &mut standby, will_write)).await;
        self.stop_on_failure(&image, &vm, loaded).await?;
        let limited = image.stored.limited;
        Ok(Loaded { guest: Guest::new(kept, vm, image, limited), standby, slot })
    }

    /// The second half. The guest's jobs must be attached by now.
    pub(super) async fn wake(
        &self,
        loaded: Loaded,
        name: &str,
        resources: &ResourceLimits,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let Loaded { guest, standby, slot } = loaded;
        let vm = self.run(&guest.image, standby, name, cancel).await?;
        let answer = async {
            guest.limit(resources).await?;
            vm.agent().release();
            Ok(vm.agent().started().await?)
        };
        self.wait_for_answer(&vm, Some(slot), cancel, answer).await
    }

    /// Finds a running VMM, which has yet to be [taken over](Vm::take_over). Its agent stays held until its jobs are attached.
    pub(super) async fn adopt(&self, orphan: &Orphan, name: String, console: Console) -> Result<Arc<Guest>> {
        let process =
            self.keeper.adopt(&orphan.key, console.clone()).await.map_err(|failure| match failure.errno {
                libc::ESRCH => error!(ESRCH, "its VMM {}", failure.message),
                _ => Error::from(failure),
            })?;
        let image = self.images.open(orphan.layer).await?;
        let (view, roots) = (self.keeper.view_path(orphan.layer), self.images.roots(&image).len());
        let options = VmOptions { name, console, session: Some(orphan.session), ..VmOptions::default() };
        let disk = match image.chain.disk() {
            Some(_) => Some(self.keeper.adopt_disk(&orphan.key).await?),
            None => None,
        };
        let kept = Kept { key: orphan.key.clone(), disk };
        let hardware = self.hardware(&image, &kept);
        let vm = Vm::reattach(process, image.stored.machine.vmm, &hardware, &view, roots, options).await?;
        Ok(Guest::new(kept, Arc::new(vm), image, orphan.limited))
    }

    /// Ends the VMM that the keeper knows by `key`, if it runs.
    pub(super) async fn kill(&self, key: &str) {
        self.keeper.kill(key).await;
    }
}
