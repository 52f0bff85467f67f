//! Starts VMMs as children of this process. They die with it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;

use async_trait::async_trait;
use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpid, getppid, setsid};
use tokio::sync::oneshot;

use super::{AddressSpace, Launch, Launcher, PidFd, Process, inject};

/// Firecracker grows its descriptor table to the limit when it starts, so the limit is kept low.
const DESCRIPTOR_LIMIT: u64 = 256;
/// Descriptors wait above this number while the low ones are being assigned.
const PARKING: RawFd = 32;

type Task = Box<dyn FnOnce() + Send>;

/// The parent-death signal fires when the parent *thread* ends, so these threads never do.
static PARENTS: LazyLock<crossbeam_channel::Sender<Task>> = LazyLock::new(|| {
    let (sender, tasks) = crossbeam_channel::unbounded::<Task>();
    for _ in 0..crate::host::cores().min(8) {
        let tasks = tasks.clone();
        std::thread::spawn(move || tasks.iter().for_each(|task| task()));
    }
    sender
});

#[derive(Debug, Clone, Copy, Default)]
pub struct LocalLauncher;

#[async_trait]
impl Launcher for LocalLauncher {
    async fn launch(&self, launch: Launch) -> io::Result<Process> {
        let (reply, started) = oneshot::channel();
        let runtime = tokio::runtime::Handle::current();
        let task = move || {
            let _context = runtime.enter();
            if let Err(Ok(unwanted)) = reply.send(start(launch)) {
                unwanted.pidfd.kill();
            }
        };
        PARENTS.send(Box::new(task)).map_err(|_| io::Error::other("the launching threads have ended"))?;
        started.await.map_err(io::Error::other)?
    }
}

fn start(launch: Launch) -> io::Result<Process> {
    let traced = launch.track_writes && crate::can_track_writes().is_ok();
    let (mut child, traced) = match spawn(&launch, traced) {
        // Where ptrace is forbidden, the VMM runs without write tracking.
        Err(error) if traced && error.raw_os_error() == Some(libc::EPERM) => (spawn(&launch, false)?, false),
        spawned => (spawned?, traced),
    };
    let pid = child.id();
    let opened = PidFd::open(pid)
        .and_then(|pidfd| Ok((address_space(pid, &pidfd, traced)?, pidfd.try_clone()?, pidfd)));
    let (address_space, watched, pidfd) = opened.inspect_err(|_| drop((child.kill(), child.wait())))?;
    // When the host runs out of memory, a guest should go before forkd or anything else does.
    let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), "500");

    let (report, ended) = oneshot::channel();
    tokio::spawn(async move {
        if watched.ended().await.is_err() {
            watched.kill();
        }
        let _ = report.send(child.wait().map_or_else(|error| format!("was lost: {error}"), describe));
    });
    Ok(Process { pid, pidfd, address_space, ended })
}

fn address_space(pid: u32, pidfd: &PidFd, traced: bool) -> io::Result<AddressSpace> {
    let open = |name: &str| File::open(format!("/proc/{pid}/{name}"));
    let userfaultfd =
        if traced { inject::take_userfaultfd(Pid::from_raw(pid.cast_signed()), pidfd)? } else { None };
    Ok(AddressSpace { mem: open("mem")?, pagemap: open("pagemap")?, userfaultfd })
}

fn spawn(launch: &Launch, traced: bool) -> io::Result<Child> {
    let (output, extra) = launch.descriptors.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut extra: Vec<RawFd> = extra.iter().map(AsRawFd::as_raw_fd).collect();
    let parent = getpid();
    let mut command = Command::new(&launch.program);
    command.args(&launch.args).current_dir(&launch.dir).env_clear();
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    // SAFETY: the closure allocates nothing and makes only async-signal-safe calls. The descriptors
    // that it copies stay open in `launch` until `spawn` returns.
    unsafe {
        command.pre_exec(move || {
            for fd in &mut extra {
                *fd = Errno::result(libc::fcntl(*fd, libc::F_DUPFD_CLOEXEC, PARKING))?;
            }
            for (number, fd) in (3..).zip(&extra) {
                Errno::result(libc::dup2(*fd, number))?;
            }
            setsid()?;
            setrlimit(Resource::RLIMIT_NOFILE, DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT)?;
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
            if traced {
                nix::sys::ptrace::traceme()?;
            }
            Ok(())
        });
    }
    command.spawn()
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(Signal::try_from) {
        Some(Ok(signal)) => format!("was killed by {signal}"),
        _ => format!("exited with status {}", status.code().unwrap_or(-1)),
    }
}
