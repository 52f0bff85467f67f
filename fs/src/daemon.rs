//! The daemon's life: claim the store, start the keeper, serve the tree, and leave nothing behind.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use forkd_store::Store;
use forkd_vmm::Engine;
use forkd_vmm::process::PidFd;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result, error};
use crate::fuse::TreeFs;
use crate::mounts;
use crate::runtime::{Limits, Runtime};

/// The daemon's own entries in the store's directory.
const LOCK: &str = "daemon.lock";
const RUN_LINK: &str = "run";
const SPOOL: &str = "spool";
const RUN_PREFIX: &str = "forkd-";

pub struct Config {
    pub mountpoint: PathBuf,
    pub store: Store,
    pub engine: Engine,
    pub limits: Limits,
    /// Opens the tree to other users, and lets the members of this group fork.
    pub group: Option<u32>,
    /// A command that calls [`crate::keeper::serve`] with two further arguments: the store and the
    /// run directory.
    pub keeper: Command,
}

/// Serves the tree until it is unmounted or the process is told to end. Calls `ready` once the tree
/// is usable.
pub fn run(config: Config, ready: impl FnOnce()) -> Result<()> {
    let Config { mountpoint, store, engine, limits, group, keeper } = config;
    let _claim = claim(store.dir())?;
    let run_dir = RunDir::create(store.dir())?;
    let keeper = KeeperProcess::start(keeper, store.dir(), &run_dir.path)?;
    let executor = tokio::runtime::Runtime::new().map_err(|cause| Error::io("start threads", cause))?;
    let served = executor.block_on(async {
        let spool = run_dir.store.join(SPOOL);
        let runtime = Runtime::start(store, engine, limits, group, &run_dir.path, spool, keeper.0.id())?;
        let keeper = PidFd::open(keeper.0.id()).map_err(|cause| Error::io("watch the keeper", cause))?;
        serve(&mountpoint, runtime, keeper, ready).await
    });
    executor.shutdown_background();
    served
}

async fn serve(mountpoint: &Path, runtime: Arc<Runtime>, keeper: PidFd, ready: impl FnOnce()) -> Result<()> {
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

/// Where sockets and device state live. It is on tmpfs, because VMMs sync that state during a pause.
struct RunDir {
    path: PathBuf,
    store: PathBuf,
}

impl RunDir {
    fn create(store: &Path) -> Result<Self> {
        Self::clear(store);
        let create = || {
            let mut builder = tempfile::Builder::new();
            builder.prefix(RUN_PREFIX).permissions(fs::Permissions::from_mode(0o700));
            let dir = builder.tempdir_in("/dev/shm").or_else(|_| builder.tempdir())?;
            symlink(dir.path(), store.join(RUN_LINK))?;
            fs::create_dir(store.join(SPOOL))?;
            Ok(Self { path: dir.keep(), store: store.to_owned() })
        };
        create().map_err(|cause: std::io::Error| Error::io("make the run directory", cause))
    }

    /// Removes what this daemon, or one that was killed, left.
    fn clear(store: &Path) {
        let ours = |dir: &PathBuf| {
            dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(RUN_PREFIX))
        };
        if let Some(dir) = fs::read_link(store.join(RUN_LINK)).ok().filter(ours) {
            mounts::clear_run_dir(&dir);
        }
        let _ = fs::remove_file(store.join(RUN_LINK));
        let _ = fs::remove_dir_all(store.join(SPOOL));
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        Self::clear(&self.store);
    }
}

struct KeeperProcess(Child);

impl KeeperProcess {
    fn start(mut command: Command, store: &Path, run_dir: &Path) -> Result<Self> {
        // In a group of its own, so that Ctrl-C reaches the daemon alone and the end is orderly.
        command.arg(store).arg(run_dir).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut keeper = Self(command.spawn().map_err(|cause| Error::io("start the keeper", cause))?);
        let said = keeper.0.stdout.take().and_then(|output| BufReader::new(output).lines().next()?.ok());
        match said.as_deref() {
            Some("ready") => Ok(keeper),
            said => Err(error!(EIO, "the keeper did not start: {}", said.unwrap_or("it said nothing"))),
        }
    }
}

impl Drop for KeeperProcess {
    fn drop(&mut self) {
        // `wait` closes its input, which is its cue to end.
        let _ = self.0.wait();
    }
}
