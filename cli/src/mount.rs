//! `forkd mount`.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use forkd_client::default_root;
use forkd_fs::{Limits, daemon, mounts, units};
use forkd_image::Cache;
use forkd_store::Store;
use forkd_vmm::{Accelerator, Engine, Vmm, host};

use crate::daemon_log::Log;
use crate::mounted::Mounted;

/// The daemon's log, in the store's directory.
const LOG: &str = "daemon.log";
const AUDIT_LOG: &str = "audit.log";
const READY: &str = "ready";
/// Descriptors that the daemon keeps for its callers and the store.
const SPARE_DESCRIPTORS: u64 = 512;

#[derive(Clone, Copy, ValueEnum)]
pub enum VmmChoice {
    /// Firecracker where hardware KVM works, else emulated QEMU
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OnStop {
    Remove,
    Hibernate,
}

#[derive(clap::Parser)]
pub struct MountArgs {
    /// Where to mount the tree [default: $FORKD_ROOT, or /forkd]
    dir: Option<PathBuf>,
    /// Where snapshots are kept [default: /var/lib/forkd for root, else ~/.local/share/forkd]
    #[arg(long, value_name = "DIR", env = "FORKD_STORE")]
    store: Option<PathBuf>,
    #[arg(long, default_value = "auto", ignore_case = true, env = "FORKD_VMM")]
    vmm: VmmChoice,
    /// Stay attached and log to stderr
    #[arg(long)]
    foreground: bool,
    /// Open the tree to other users, and let this group's members fork (root only)
    #[arg(long, value_name = "NAME|GID", value_parser = group)]
    group: Option<u32>,
    /// What `umount`, a stop of the service or a shutdown does to running sandboxes
    #[arg(long, value_name = "ACTION", default_value = "remove", ignore_case = true)]
    on_stop: OnStop,
    /// The most sandboxes at once [default: what the limit on open files allows]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<usize>,
    /// The most guest memory that all sandboxes together may claim
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_memory: Option<u64>,
    /// The most host memory that all sandboxes together may really use
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    memory_budget: Option<u64>,
    /// Do not share memory between branches, or return to the host what guests free
    #[arg(long, env = "FORKD_NO_REMAP", value_parser = clap::builder::FalseyValueParser::new())]
    no_remap: bool,
    /// The most sandboxes that one user, other than root, may own
    #[arg(long, value_name = "N")]
    user_sandboxes: Option<usize>,
    /// The most guest memory that the sandboxes of one user, other than root, may claim
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    user_memory: Option<u64>,
    /// The most disk that the sandboxes of one user, other than root, may claim
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    user_disk: Option<u64>,
    /// The most job output that one sandbox keeps
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = units::parse_size)]
    max_output: u64,
    /// How long a guest may take to answer after a boot or a fork
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = timeout)]
    start_timeout: Duration,
    /// How many recently forked snapshots keep a VMM loaded, to speed up their next fork
    #[arg(long, value_name = "N", default_value = "4", env = "FORKD_STANDBY", value_parser = clap::value_parser!(u8).range(0..=16))]
    standby: u8,
    /// Where to record who did what [default: audit.log in the store]
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Report readiness, or the error, on stdout
    #[arg(long, hide = true)]
    detached: bool,
}

fn group(text: &str) -> Result<u32> {
    let named = nix::unistd::Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    let gid = named.or_else(|| text.parse().ok().filter(|gid| *gid != u32::MAX));
    gid.context("there is no such group; make it with `groupadd`, or give a number")
}

fn timeout(text: &str) -> Result<Duration> {
    Ok(units::parse_duration(text)?.unwrap_or(Duration::from_secs(u32::MAX.into())))
}

pub fn default_store() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let system = || nix::unistd::geteuid().is_root().then(|| "/var/lib/forkd".into());
    let personal = || {
        let data = variable("XDG_DATA_HOME").filter(|dir| dir.is_absolute());
        Some(data.or_else(|| Some(variable("HOME")?.join(".local/share")))?.join("forkd"))
    };
    variable("FORKD_STORE")
        .or_else(system)
        .or_else(personal)
        .context("HOME is not set; name a store with --store")
}

fn select_engine(choice: VmmChoice) -> Result<Engine> {
    let wanted = match choice {
        VmmChoice::Auto => None,
        VmmChoice::Firecracker => Some(Vmm::Firecracker),
        VmmChoice::Qemu => Some(Vmm::Qemu),
    };
    Ok(Engine::select(wanted, Cache::open_default()?.dir(), &|line| eprintln!("{line}"))?)
}

pub fn warn_of_emulation(accelerator: Accelerator) {
    if accelerator == Accelerator::Tcg {
        let why = host::hardware_kvm().err().unwrap_or_else(|| "the tree was mounted without KVM".into());
        eprintln!("forkd: {why}, so {}", Engine::EMULATION_WARNING);
    }
}

/// Makes `dir` an empty directory that `store` can be mounted on, and gives its real path.
fn prepare_mountpoint(dir: &Path, store: &Path) -> Result<PathBuf> {
    if mounts::is_stale(dir) {
        mounts::detach(dir)?;
    }
    if let Ok(tree) = Mounted::at(dir) {
        bail!("a tree is already mounted at {dir:?}, by process {}", tree.status.pid);
    }
    daemon::check_unclaimed(store)?;
    let fix =
        || format!("make it yours with `sudo install -d -o $USER {}`, or set FORKD_ROOT", dir.display());
    ensure!(!dir.is_file(), "{dir:?} is a file; the tree needs an empty directory");
    fs::create_dir_all(dir).with_context(|| format!("cannot make {dir:?} ({})", fix()))?;
    nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK)
        .with_context(|| format!("cannot mount on {dir:?} ({})", fix()))?;
    ensure!(
        fs::read_dir(dir)?.next().is_none(),
        "{dir:?} is not empty, and a mount would hide what is in it"
    );
    Ok(dir.canonicalize()?)
}

/// `path` need not exist. `dir` is a real path.
fn is_inside(path: &Path, dir: &Path) -> bool {
    path.ancestors().find_map(|path| path.canonicalize().ok()).is_some_and(|real| real.starts_with(dir))
}

/// `written` is what `args` was parsed from, for the daemon to parse again.
pub fn mount(args: &MountArgs, written: &[OsString]) -> Result<()> {
    let outcome = start(args, written);
    if let (Err(error), true) = (&outcome, args.detached) {
        let _ = writeln!(std::io::stdout(), "{error:#}");
    }
    outcome
}

fn start(args: &MountArgs, written: &[OsString]) -> Result<()> {
    ensure!(
        args.group.is_none() || nix::unistd::geteuid().is_root(),
        "only root can open a tree to other users; mount as root, or leave out --group"
    );
    let engine = select_engine(args.vmm)?;
    let store = std::path::absolute(args.store.clone().map_or_else(default_store, Ok)?)?;
    let mountpoint = prepare_mountpoint(&args.dir.clone().unwrap_or_else(default_root), &store)?;
    ensure!(!is_inside(&store, &mountpoint), "the store {store:?} cannot be inside the tree");
    let store = Store::open(&store)?;
    // The command that started a detached daemon has done this.
    if !args.detached {
        warn_of_emulation(engine.accelerator);
        forkd_bake::vmms::prepare_store(&store, &engine, &crate::progress::show)?;
    }
    let room =
        daemon::raise_descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / Limits::DESCRIPTORS_PER_SANDBOX;
    let limits = Limits {
        max_sandboxes: args.max_sandboxes.unwrap_or(room.min(10_000).try_into()?),
        max_memory_bytes: args.max_memory,
        user_sandboxes: args.user_sandboxes,
        user_memory_bytes: args.user_memory,
        max_output_bytes: args.max_output,
        standby: args.standby.into(),
        start_timeout_ms: args.start_timeout.as_millis().try_into()?,
    };
    if !args.foreground {
        // So that `ps` shows which tree a daemon serves.
        let implied = args.dir.is_none().then(|| mountpoint.clone().into_os_string());
        detach(written.iter().cloned().chain(implied), &store)?;
        let abilities = Mounted::at(&mountpoint)?.status.abilities;
        abilities.jail_warning().inspect(|warning| eprintln!("forkd: {warning}"));
        return Ok(());
    }

    let audit_log =
        std::path::absolute(args.audit_log.clone().unwrap_or_else(|| store.dir().join(AUDIT_LOG)))?;
    ensure!(!is_inside(&audit_log, &mountpoint), "the audit log {audit_log:?} cannot be inside the tree");
    let _log = Log::start();
    std::env::set_current_dir("/")?;
    let keeper = std::env::current_exe()?;
    let ready = || {
        if args.detached {
            let _ = writeln!(std::io::stdout(), "{READY}");
        } else if let Err(error) = notify_ready() {
            eprintln!("forkd: cannot report readiness to NOTIFY_SOCKET: {error}");
        }
    };
    let mut options = daemon::Options::default();
    options.user_disk_bytes = args.user_disk;
    options.memory_budget_bytes = args.memory_budget;
    options.no_remap = args.no_remap;
    options.hibernate_on_stop = args.on_stop == OnStop::Hibernate;
    Ok(daemon::run_with(
        daemon::Config { mountpoint, store, engine, limits, group: args.group, audit_log, keeper },
        options,
        ready,
    )?)
}

/// Tells the service manager, if there is one, that the tree is usable. See sd_notify(3).
fn notify_ready() -> std::io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return Ok(());
    };
    let address = match socket.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1\n", &address).map(drop)
}

/// Starts the daemon in a session of its own, and waits for its word.
fn detach(arguments: impl Iterator<Item = OsString>, store: &Store) -> Result<()> {
    let log = store.dir().join(LOG);
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["mount", "--foreground", "--detached"]).args(arguments);
    let (mut daemon, said) = daemon::spawn_detached(&mut command, &log).context("cannot start the daemon")?;
    if said.as_deref() != Some(READY) {
        daemon.wait()?;
        bail!(said.unwrap_or_else(|| format!("the daemon ended before the tree was ready; see {log:?}")));
    }
    Ok(())
}

pub fn keeper(store: &Path, run_dir: &Path) -> Result<()> {
    let _log = Log::start();
    // The daemon reads the reason for a failed start from stdout.
    Ok(forkd_fs::keeper::serve(store, run_dir)
        .inspect_err(|error| drop(writeln!(std::io::stdout(), "{error}")))?)
}
