//! Snapshots, sandboxes and jobs.

mod bounding;
mod branch;
mod caps;
mod control;
mod family;
mod forking;
mod guest;
mod housekeeping;
mod image;
mod job;
mod jobs;
mod journal;
mod ports;
mod prefetch;
mod recovery;
mod reporting;
mod rights;
mod sandbox;
mod snapshot;
mod spool;
mod starting;
mod stock;
mod tags;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkd_store::{Digest, Store};
use forkd_vmm::process::Abilities;
use forkd_vmm::{Engine, Site, host};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore};

pub(crate) use control::Target;
pub(crate) use family::{Family, Object, ROOT};
pub(crate) use guest::Guest;
use image::Image;
pub use image::{Stored, blob_role};
pub(crate) use job::{Job, OutputReader, ProgramKind};
pub(crate) use recovery::forget_sandboxes;
pub(crate) use sandbox::Sandbox;
use stock::Stock;

use crate::error::{ErrorLog, Result};
use crate::keeper::{Attendance, Keeper};
use crate::observe::{Audit, Events, Metrics};

/// Names a snapshot, sandbox or job for the life of the daemon, through any renaming.
pub(crate) type Id = u64;

pub(crate) fn new_id() -> Id {
    static LAST: AtomicU64 = AtomicU64::new(ROOT);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

fn from_unix_ms(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis)
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub max_sandboxes: usize,
    /// The memory that all sandboxes together may claim.
    pub max_memory_bytes: Option<u64>,
    /// The same two caps for each user but root.
    pub user_sandboxes: Option<usize>,
    pub user_memory_bytes: Option<u64>,
    /// Job output and input that one sandbox may keep on disk.
    pub max_output_bytes: u64,
    /// How long a guest may take to answer after its VMM is launched.
    pub start_timeout_ms: u64,
    /// How many of the snapshots forked last each keep a VMM launched for their next fork.
    #[serde(default)]
    pub standby: usize,
}

impl Limits {
    /// The most descriptors that a sandbox running one job takes in the daemon, or in the keeper.
    pub const DESCRIPTORS_PER_SANDBOX: u64 = 16;

    pub fn start_timeout(&self) -> Duration {
        Duration::from_millis(self.start_timeout_ms)
    }

    /// Starting a guest is CPU work, so more at once only makes each slower.
    pub fn concurrent_starts() -> usize {
        (host::cores() + 1).min(64)
    }
}

/// The contents of `.status`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// The daemon's user.
    pub uid: u32,
    /// The group whose members may fork, if the tree is open to other users.
    pub group: Option<u32>,
    pub keeper_pid: u32,
    pub store: PathBuf,
    pub run_dir: PathBuf,
    pub vmm: forkd_vmm::Vmm,
    pub accelerator: forkd_vmm::Accelerator,
    pub vmm_program: PathBuf,
    pub vmm_version: String,
    pub live_branch: bool,
    #[serde(flatten)]
    pub abilities: Abilities,
    pub warnings: Vec<String>,
    pub snapshots: usize,
    pub sandboxes: usize,
    /// The process ids of the spares and standbys.
    #[serde(default)]
    pub waiting_pids: Vec<u32>,
    pub limits: Limits,
}

impl Status {
    pub fn engine(&self) -> Engine {
        let (program, version) = (self.vmm_program.clone(), self.vmm_version.clone());
        Engine { vmm: self.vmm, accelerator: self.accelerator, program, version }
    }
}

pub(crate) struct Runtime {
    pub started: SystemTime,
    /// The daemon's own failures, and those of its user in the root directory.
    pub errors: ErrorLog,
    pub family: Mutex<Family>,
    pub group: Option<u32>,
    pub events: Events,
    pub audit: Audit,
    metrics: Metrics,
    store: Store,
    site: Site,
    keeper: Arc<Keeper>,
    keeper_pid: AtomicU32,
    abilities: Abilities,
    limits: Limits,
    images: Mutex<HashMap<Digest, Weak<Image>>>,
    starts: Semaphore,
    stock: Stock,
    /// Rung when a layer may have lost its last user.
    garbage: Arc<Notify>,
    /// Rung when a snapshot may have become due to expire.
    expiry: Notify,
}

impl Runtime {
    pub(crate) async fn start(
        store: Store,
        engine: Engine,
        limits: Limits,
        group: Option<u32>,
        audit: Audit,
        attendance: &Attendance,
    ) -> Result<Arc<Self>> {
        let (run_dir, keeper_pid) = (&attendance.run_dir, attendance.greeting.pid);
        let keeper = Arc::new(Keeper::new(run_dir));
        // Measured now, so that the first fork does not wait for it.
        host::tsc_khz();
        let runtime = Arc::new(Self {
            started: SystemTime::now(),
            errors: ErrorLog::default(),
            family: Mutex::default(),
            group,
            events: Events::default(),
            audit,
            metrics: Metrics::default(),
            store,
            site: Site { engine, launcher: keeper.clone(), run_dir: run_dir.to_owned(), track_writes: true },
            keeper,
            keeper_pid: keeper_pid.into(),
            abilities: attendance.greeting.abilities.clone(),
            limits,
            images: Mutex::default(),
            starts: Semaphore::new(Limits::concurrent_starts()),
            stock: Stock::new(),
            garbage: Arc::default(),
            expiry: Notify::new(),
        });
        runtime.discover_snapshots()?;
        runtime.recover(&attendance.greeting.keys).await?;
        runtime.garbage.notify_one();
        tokio::spawn(runtime.clone().collect_garbage());
        tokio::spawn(runtime.clone().expire_snapshots());
        tokio::spawn(runtime.clone().keep_stock());
        Ok(runtime)
    }

    pub(crate) fn status(&self) -> Result<Status> {
        self.discover_snapshots()?;
        let Engine { vmm, accelerator, program, version } = self.site.engine.clone();
        let untracked = forkd_vmm::can_track_writes().err();
        let mut warnings: Vec<String> =
            untracked.iter().map(|why| format!("branches use diff mode: {why}")).collect();
        warnings
            .extend((accelerator == forkd_vmm::Accelerator::Tcg).then(|| Engine::EMULATION_WARNING.into()));
        warnings.extend(self.abilities.jail_warning());
        let waiting_pids = self.stock.pids();
        let family = self.family.lock();
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uid: crate::mounts::owner().0,
            group: self.group,
            keeper_pid: self.keeper_pid.load(Ordering::Relaxed),
            store: self.store.dir().to_owned(),
            run_dir: self.site.run_dir.clone(),
            vmm,
            accelerator,
            vmm_program: program,
            vmm_version: version,
            live_branch: untracked.is_none(),
            abilities: self.abilities.clone(),
            warnings,
            snapshots: family.snapshots().count(),
            sandboxes: family.sandbox_count(),
            waiting_pids,
            limits: self.limits,
        })
    }

    /// Forgets what the last keeper served, now that another has taken its place.
    pub(crate) fn keeper_renewed(&self, pid: u32) {
        self.errors.record(
            "keeper",
            "the keeper process died, and with it every running sandbox; another has started",
        );
        self.audit_own("keeper replaced", String::new());
        self.keeper_pid.store(pid, Ordering::Relaxed);
        self.images.lock().clear();
        let snapshots: Vec<_> = self.family.lock().snapshots().collect();
        snapshots.iter().for_each(|snapshot| *snapshot.image.lock() = None);
    }

    /// Ends the spares and standbys, for good.
    pub(crate) async fn close_stock(&self) {
        self.stock.close().await;
    }
}
