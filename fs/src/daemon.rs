//! The daemon's life: claim the store, find or start the keeper, serve the tree, and end.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use forkd_store::Store;
use forkd_vmm::Engine;
use forkd_vmm::process::check_ptrace;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result, error};
use crate::fuse::TreeFs;
use crate::keeper::{KeeperSession, stop_if_no_daemon};
use crate::mounts;
use crate::observe::Audit;
use crate::runtime::{Limits, Service, forget_sandboxes};

/// The daemon's lock in the store's directory.
const LOCK: &str = "daemon.lock";
/// How the names of other commands' short-lived files there begin.
pub const SCRATCH_PREFIX: &str = "scratch-";

/// The most threads that wait for a disk or for a lock in the store. Past it, one caller's wait could delay another's.
const BLOCKING_THREADS: usize = 4096;

pub struct Config {
    pub mountpoint: PathBuf,
    pub store: Store,
    pub engine: Engine,
    pub limits: Limits,
    /// Opens the tree to other users, and lets the members of this group fork.
    pub group: Option<u32>,
    pub audit_log: PathBuf,
    /// A program that calls [`crate::keeper::serve`] when it is run as `keeper STORE RUN_DIR`.
    pub keeper: PathBuf,
}

/// The settings that have a default.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// The disk that the sandboxes of each user but root may claim.
    pub user_disk_bytes: Option<u64>,
    /// The host memory that all sandboxes together may use.
    pub memory_budget_bytes: Option<u64>,
    /// Maps each guest's memory from its own snapshot alone, and takes none back.
    pub no_remap: bool,
    /// Hibernates the sandboxes that an unmount would remove.
    pub hibernate_on_stop: bool,
}

/// The signal that ends the daemon and leaves the sandboxes for the next. SIGHUP does too.
pub const KEEP_SIGNAL: i32 = libc::SIGUSR1;

/// What becomes of the sandboxes when the daemon ends.
#[derive(PartialEq, Eq)]
enum OnExit {
    Stopped,
    Running,
}

/// Once a large buffer has been freed, glibc would keep twice its size idle in each thread's arena. The usual buffers
/// of file transfers are still reused.
fn bound_idle_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set thresholds of the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Serves the tree until it is unmounted or the process is told to end. Calls `ready` once the tree
/// is usable. The process must exit when this returns.
pub fn run(config: Config, ready: impl FnOnce()) -> Result<()> {
    run_with(config, Options::default(), ready)
}

/// The same, with options.
pub fn run_with(config: Config, options: Options, ready: impl FnOnce()) -> Result<()> {
    let claim = lock_store(config.store.dir())?;
    // Only `umount` reads it, to find the store of a tree that has no daemon.
    let _ = claim.set_len(0).and_then(|()| claim.write_all_at(config.mountpoint.as_os_str().as_bytes(), 0));
    remove_scratch(config.store.dir());
    bound_idle_heap();
    let executor = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build();
    let executor = executor.map_err(|cause| Error::io("start threads", cause))?;
    let served = executor.block_on(serve(config, options, ready));
    // Dropping a sandbox would kill its VMM, and remove its output.
    std::mem::forget((executor, claim));
    served
}

async fn serve(config: Config, options: Options, ready: impl FnOnce()) -> Result<()> {
    let Config { mountpoint, store, engine, limits, group, audit_log, keeper: program } = config;
    let listen = |kind| signal(kind).map_err(|cause| Error::io("listen for signals", cause));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (mut keep, mut hangup) = (listen(SignalKind::from_raw(KEEP_SIGNAL))?, listen(SignalKind::hangup())?);
    let audit = Audit::open(audit_log)?;
    // After any failure from here on, the keeper stays if it has sandboxes, and otherwise ends by itself.
    let mut keeper = KeeperSession::begin(store.dir(), &program, &engine).await?;
    // Sandboxes that are running already are adopted, since the keeper has their memory open.
    if let Err(why) = check_ptrace(keeper.greeting.abilities.isolation)
        && keeper.greeting.keys.is_empty()
    {
        keeper.dismiss().await;
        return Err(error!(EPERM, "{why}"));
    }
    if let (Some(why), Some(_)) = (&keeper.greeting.abilities.jail_obstacle, group) {
        return Err(error!(EOPNOTSUPP, "a tree is opened to other users only with the full jail: {why}"));
    }
    let hibernate_on_stop = options.hibernate_on_stop;
    let service = Service::start(store, engine.clone(), limits, options, group, audit, &keeper).await?;
    std::mem::forget(service.clone());
    // One thread reads requests, so a `close` is always seen before whatever its caller does next.
    let session = mounts::mount(TreeFs::new(service.clone()), &mountpoint, "forkd", 1, group.is_some())?;
    let (ended, mut unmounted) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || ended.send(session.run()));
    tracing::info!(?mountpoint, "serving");
    service.reporter.audit_own("mount", String::new());
    service.reporter.audit.written().await;
    ready();

    let mut outcome = Ok(());
    let (mut leave, still_mounted) = loop {
        tokio::select! {
            () = keeper.ended() => match keeper.renew(&program, &engine).await {
                Ok(()) => service.keeper_replaced(keeper.greeting.pid),
                Err(error) => {
                    outcome = Err(error!(EIO, "the keeper has died, and a new one cannot start: {error}"));
                    break (OnExit::Running, true);
                }
            },
            // Only an unmount ends the session cleanly. An aborted connection must not cost the sandboxes.
            ended = &mut unmounted => match matches!(ended, Ok(Ok(()))) && !mounts::is_stale(&mountpoint) {
                true => break (OnExit::Stopped, false),
                false => {
                    outcome = Err(error!(EIO, "the connection to the kernel broke; mount again"));
                    break (OnExit::Running, true);
                }
            },
            _ = terminate.recv() => break (OnExit::Stopped, true),
            _ = interrupt.recv() => break (OnExit::Stopped, true),
            _ = keep.recv() => break (OnExit::Running, true),
            _ = hangup.recv() => break (OnExit::Running, true),
        }
    };
    service.close_pool().await;
    if leave == OnExit::Stopped
        && hibernate_on_stop
        && let Err(error) = service.hibernate_sandboxes().await
    {
        (leave, outcome) = (OnExit::Running, Err(error));
    }
    if leave == OnExit::Stopped {
        service.stop_sandboxes().await;
        keeper.dismiss().await;
    }
    let detached = if still_mounted { mounts::detach(&mountpoint) } else { Ok(()) };
    service.finish_writes().await;
    service
        .reporter
        .audit_own(if leave == OnExit::Running { "umount --keep" } else { "umount" }, String::new());
    service.reporter.audit.written().await;
    tracing::info!(?mountpoint, kept = leave == OnExit::Running, "unmounted");
    outcome.and(detached)
}

/// Stops the sandboxes that the last daemon of `store` left, if it served `mountpoint`. Says whether it did.
pub fn stop_kept(store: &Path, mountpoint: &Path) -> Result<bool> {
    if !fs::read(store.join(LOCK)).is_ok_and(|served| served == mountpoint.as_os_str().as_bytes()) {
        return Ok(false);
    }
    let claim = lock_store(store)?;
    forget_sandboxes(store)?;
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let had_keeper = executor.map_err(|cause| Error::io("start", cause))?.block_on(stop_if_no_daemon(store));
    drop(claim);
    Ok(had_keeper)
}

/// Lets this process open as many files as it may, and says how many that is.
pub fn raise_descriptor_limit() -> u64 {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}

/// Fails if a daemon serves `store`.
pub fn check_unclaimed(store: &Path) -> Result<()> {
    if store.join(LOCK).exists() { lock_store(store).map(drop) } else { Ok(()) }
}

fn lock_store(store: &Path) -> Result<File> {
    let path = store.join(LOCK);
    let lock = File::options().write(true).create(true).truncate(false).open(&path);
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

/// Starts a process that outlives this one, in a session of its own, and gives it with the first line
/// of its stdout. Its stderr is added to `log`.
pub fn spawn_detached(command: &mut Command, log: &Path) -> io::Result<(Child, Option<String>)> {
    let log = match File::options().append(true).create(true).mode(0o600).open(log) {
        // A full store must still mount, since that is how snapshots are removed.
        Err(error) if error.kind() == io::ErrorKind::StorageFull => Stdio::null(),
        opened => opened?.into(),
    };
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    // SAFETY: both calls are async-signal-safe, and close nothing before the exec.
    unsafe {
        command.pre_exec(|| {
            // A pipe or lock inherited from the caller would otherwise stay open for good.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(nix::unistd::setsid().map(drop)?)
        });
    }
    let mut child = command.spawn()?;
    let said = child.stdout.take().and_then(|output| BufReader::new(output).lines().next()?.ok());
    Ok((child, said))
}
