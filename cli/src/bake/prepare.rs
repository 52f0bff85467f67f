//! `--run`, `--start` and `--warm`, on whichever kind of guest is being baked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::Args;
use crate::direct::cpu_time;

/// How often a workbench asks whether to let go of a task.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A guest that uses under a twentieth of a core for this long has finished starting things.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// A `--start` that stays busy is left to it after this long.
const LONGEST_START: Duration = Duration::from_secs(120);

/// Runs its argument, and ends with it or on SIGURG, which the command itself ignores by default.
const LEAVE_RUNNING: &str = r#"trap 'exit 0' URG; /bin/sh -c "$1" & wait $!"#;

pub(super) enum Task<'a> {
    Command { arguments: Vec<&'a [u8]>, as_root: bool },
    Eval(&'a [u8]),
}

pub(super) trait Workbench {
    /// The process id of the VMM.
    fn pid(&self) -> Result<u32>;

    /// Runs a task with its output on stderr, and gives its status. Every [`TICK`] at which `let_go`
    /// says so, the task is sent SIGURG.
    fn perform(&self, task: Task<'_>, let_go: &mut dyn FnMut() -> bool) -> Result<u8>;
}

pub(super) fn run_commands(bench: &dyn Workbench, args: &Args) -> Result<()> {
    args.run.iter().try_for_each(|command| {
        let arguments = vec![&b"/bin/sh"[..], b"-c", command.as_bytes()];
        perform(bench, "--run", command, Task::Command { arguments, as_root: true }, &mut || false)
    })
}

pub(super) fn start_and_warm(bench: &dyn Workbench, args: &Args) -> Result<()> {
    for command in &args.start {
        let arguments = vec![&b"/bin/sh"[..], b"-c", LEAVE_RUNNING.as_bytes(), b"start", command.as_bytes()];
        let mut watch = IdleWatch::new(bench.pid()?)?;
        perform(bench, "--start", command, Task::Command { arguments, as_root: false }, &mut || {
            watch.is_settled()
        })?;
        // A command that puts its server in the background ends before the server is ready.
        while !watch.is_settled() {
            std::thread::sleep(TICK);
        }
    }
    args.warm
        .iter()
        .try_for_each(|code| perform(bench, "--warm", code, Task::Eval(code.as_bytes()), &mut || false))
}

fn perform(
    bench: &dyn Workbench,
    option: &str,
    text: &OsStr,
    task: Task<'_>,
    let_go: &mut dyn FnMut() -> bool,
) -> Result<()> {
    eprintln!("Running {option} {text:?}");
    match bench.perform(task, let_go).with_context(|| format!("{option} {text:?} failed"))? {
        0 => Ok(()),
        137 => bail!("{option} {text:?} was killed; if the guest ran out of memory, raise --memory"),
        status => bail!("{option} {text:?} failed with status {status}"),
    }
}

/// Tells from outside when a guest has gone idle. Nothing in it would know.
struct IdleWatch {
    pid: u32,
    began: Instant,
    /// When it was last busy, and its CPU time then.
    busy: (Instant, Duration),
}

impl IdleWatch {
    fn new(pid: u32) -> Result<Self> {
        let began = Instant::now();
        Ok(Self { pid, began, busy: (began, cpu_time(pid)?) })
    }

    fn is_settled(&mut self) -> bool {
        let Ok(used) = cpu_time(self.pid) else { return true };
        if used.saturating_sub(self.busy.1) > IDLE_TIME / 20 {
            self.busy = (Instant::now(), used);
        }
        self.busy.0.elapsed() >= IDLE_TIME || self.began.elapsed() >= LONGEST_START
    }
}
