//! The daemon's life: claim the store, start the keeper, serve the tree, and leave nothing behind.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkd_store::Store;
use forkd_vmm::Engine;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result, error};
use crate::fuse::TreeFs;
use crate::keeper::Attendance;
use crate::mounts;
use crate::runtime::{Limits, Runtime};

/// The daemon's own entries in the store's directory.
const LOCK: &str = "daemon.lock";
const SPOOL: &str = "spool";
/// How the names of other commands' short-lived files there begin.
pub const SCRATCH_PREFIX: &str = "scratch-";

pub struct Config {
    pub mountpoint: PathBuf,
    pub store: Store,
    pub engine: Engine,
    pub limits: Limits,
    /// Opens the tree to other users, and lets the members of this group fork.
    pub group: Option<u32>,
    /// A program that calls [`crate::keeper::serve`] when it is run as `keeper STORE RUN_DIR`.
    pub keeper: PathBuf,
}

/// Serves the tree until it is unmounted or the process is told to end. Calls `ready` once the tree
/// is usable.
pub fn run(config: Config, ready: impl FnOnce()) -> Result<()> {
    let _claim = claim(config.store.dir())?;
    remove_scratch(config.store.dir());
    let spool = config.store.dir().join(SPOOL);
    let _ = fs::remove_dir_all(&spool);
    fs::create_dir(&spool).map_err(|cause| Error::io("make the spool", cause))?;
    let executor = tokio::runtime::Runtime::new().map_err(|cause| Error::io("start threads", cause))?;
    let served = executor.block_on(async {
        let Config { mountpoint, store, engine, limits, group, keeper } = config;
        let mut keeper = Attendance::begin(store.dir(), &keeper, &engine).await?;
        let served = async {
            if let (Some(why), Some(_)) = (&keeper.greeting.abilities.jail_obstacle, group) {
                return Err(error!(
                    EOPNOTSUPP,
                    "a tree is opened to other users only with the full jail: {why}"
                ));
            }
            let runtime = Runtime::start(store, engine, limits, group, &keeper, spool.clone())?;
            serve(&mountpoint, runtime, &mut keeper, ready).await
        };
        let served = served.await;
        keeper.dismiss().await;
        served
    });
    executor.shutdown_background();
    let _ = fs::remove_dir_all(&spool);
    served
}

async fn serve(
    mountpoint: &Path,
    runtime: Arc<Runtime>,
    keeper: &mut Attendance,
    ready: impl FnOnce(),
) -> Result<()> {
    let listen = |kind| signal(kind).map_err(|cause| Error::io("listen for signals", cause));
    let [mut terminate, mut interrupt, mut hangup] =
        [listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?, listen(SignalKind::hangup())?];
    // One thread reads requests, so a `close` is always seen before whatever its caller does next.
    let session =
        mounts::mount(TreeFs::new(runtime.clone()), mountpoint, "forkd", 1, runtime.group.is_some())?;
    let (ended, unmounted) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || ended.send(session.run()));
    tracing::info!(?mountpoint, "serving");
    ready();
    let mut outcome = Ok(());
    let still_mounted = tokio::select! {
        // Its guests have gone with it, and no other can start.
        _ = keeper.ended() => {
            outcome = Err(error!(EIO, "the keeper has died, and with it every sandbox; mount again"));
            tracing::error!("the keeper has died");
            true
        }
        _ = unmounted => false,
        _ = terminate.recv() => true,
        _ = interrupt.recv() => true,
        _ = hangup.recv() => true,
    };
    runtime.shut_down().await;
    if still_mounted { mounts::detach(mountpoint).and(outcome) } else { outcome }
}

/// Lets this process open as many files as it may, and says how many that is.
pub fn raise_descriptor_limit() -> u64 {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}

/// Fails if a daemon serves `store`.
pub fn check_unclaimed(store: &Path) -> Result<()> {
    if store.join(LOCK).exists() { claim(store).map(drop) } else { Ok(()) }
}

fn claim(store: &Path) -> Result<File> {
    let path = store.join(LOCK);
    let lock = File::options().append(true).create(true).open(&path);
    let lock = lock.map_err(|cause| Error::io(format_args!("open {path:?}"), cause))?;
    lock.try_lock()
        .map_err(|_| error!(EBUSY, "another forkd serves the store {store:?}; unmount it, or use --store"))?;
    Ok(lock)
}

fn remove_scratch(store: &Path) {
    let entries = fs::read_dir(store).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(SCRATCH_PREFIX)) {
        let _ = fs::remove_file(entry.path());
    }
}
