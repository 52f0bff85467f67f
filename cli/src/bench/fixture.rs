//! What every part of the benchmark works with.

use std::cell::{Cell, OnceCell};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkd_bake::Recipe;
use forkd_client::{Dir, Name, Program, Sandbox, Snapshot};
use forkd_fs::Stored;
use forkd_store::{Chain, Store};
use forkd_vmm::Shape;
use nix::sys::signal::{SigHandler, Signal, signal};
use serde_json::Value;

use super::bare::Bare;
use crate::mounted::Mounted;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Whether Ctrl-C or SIGTERM has come.
pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// What a child is given to run, and its answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Workload {
    pub file: &'static str,
    pub text: &'static str,
    /// The same, for a guest that has only just booted.
    pub from_cold: &'static str,
    pub answer: &'static str,
}

pub const NUMPY: Workload = Workload {
    file: "eval",
    text: "numpy.zeros(5).tolist()",
    from_cold: "import numpy; numpy.zeros(5).tolist()",
    answer: "[0.0, 0.0, 0.0, 0.0, 0.0]\n",
};
const PYTHON: Workload = Workload { file: "eval", text: "6 * 7", from_cold: "6 * 7", answer: "42\n" };
const SHELL: Workload = Workload { file: "exec", text: "echo 42", from_cold: "echo 42", answer: "42\n" };

pub struct Fixture {
    pub tree: Mounted,
    pub snapshot: Snapshot,
    pub shape: Shape,
    /// The first of the three that the snapshot can answer.
    pub workload: Workload,
    pub rounds: usize,
    pub store: Store,
    pub chain: Chain,
    bare: OnceCell<Bare>,
    names: Cell<u64>,
}

/// A sandbox or snapshot of the benchmark's, removed on drop.
pub struct Temporary<T: Deref<Target = Dir>>(T);

impl<T: Deref<Target = Dir>> Deref for Temporary<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Deref<Target = Dir>> Drop for Temporary<T> {
    fn drop(&mut self) {
        if let Err(error) = self.0.remove() {
            eprintln!("forkd: {error}");
        }
    }
}

/// `file` is `exec` or `eval`.
fn enqueue(sandbox: &Sandbox, file: &str, text: &str) -> Result<()> {
    Ok(sandbox.enqueue(if file == "eval" {
        Program::Code(text.into())
    } else {
        Program::Script(text.into())
    })?)
}

/// Runs `text` through `exec` or `eval`, and gives its output if it succeeds.
pub fn ask(sandbox: &Sandbox, file: &str, text: &str) -> Result<String> {
    enqueue(sandbox, file, text)?;
    Ok(sandbox.last_output()?)
}

pub fn vmm_pid(sandbox: &Sandbox) -> Result<u32> {
    sandbox.info()?.pid.context("the sandbox has no VMM")
}

/// The milliseconds that `work` takes, and its result. After Ctrl-C it fails, so that all is removed.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    ensure!(!interrupted(), "interrupted");
    let began = Instant::now();
    let result = work()?;
    Ok((began.elapsed().as_secs_f64() * 1000.0, result))
}

/// `count` samples of each of two figures, taken in turn so that a busy spell touches both.
pub fn in_turn(
    count: usize,
    mut first: impl FnMut() -> Result<f64>,
    mut second: impl FnMut() -> Result<f64>,
) -> Result<(Vec<f64>, Vec<f64>)> {
    (0..count).map(|_| Ok((first()?, second()?))).collect()
}

/// Waits up to `patience` for a figure to fall to `goal`. Gives the figure, and the seconds that it took.
pub fn wait_until_below(
    goal: f64,
    patience: Duration,
    figure: impl Fn() -> Result<f64>,
) -> Result<(f64, f64)> {
    let began = Instant::now();
    while began.elapsed() < patience && timed(&figure)?.1 > goal {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok((figure()?, began.elapsed().as_secs_f64()))
}

/// A field of `/proc/PID/status` or of one mapping in `smaps`, in MiB.
pub fn mebibytes<'a>(mut lines: impl Iterator<Item = &'a str>, field: &str) -> Result<f64> {
    let value =
        lines.find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Ok(value.with_context(|| format!("/proc has no {field}"))? / 1024.0)
}

impl Fixture {
    pub fn new(tree: Mounted, tag: &str, rounds: usize) -> Result<Self> {
        extern "C" fn interrupt(_: libc::c_int) {
            INTERRUPTED.store(true, Ordering::Relaxed);
        }
        for ending in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: the handler only stores to an atomic.
            unsafe { signal(ending, SigHandler::Handler(interrupt)) }?;
        }

        let snapshot = tree.find_snapshot(tag)?;
        let spares = snapshot.json::<Value>("info")?["spares"].as_u64().unwrap_or(0);
        ensure!(
            spares == 0,
            "{tag} has spares, which would hide what a fork costs; write `spares 0` to its ctl"
        );
        // This child also fills the cache that all later ones share.
        let (probe, _lease) = snapshot.lease()?;
        probe.wait()?;
        let answers = |workload: &Workload| {
            ask(&probe, workload.file, workload.text).is_ok_and(|output| output == workload.answer)
        };
        let workload = [NUMPY, PYTHON, SHELL]
            .into_iter()
            .find(answers)
            .context("the snapshot has neither Python nor a shell")?;
        let store = Store::open(&tree.status.store)?;
        let chain = store.chain(&serde_json::from_value(snapshot.json::<Value>("info")?["id"].take())?)?;
        let shape = Stored::of(&chain)?.machine.shape;
        Ok(Self {
            tree,
            snapshot,
            shape,
            workload,
            rounds,
            store,
            chain,
            bare: OnceCell::new(),
            names: Cell::new(0),
        })
    }

    pub fn bare(&self) -> Result<&Bare> {
        if self.bare.get().is_none() {
            let _ = self.bare.set(Bare::new(&self.tree.status, &self.store, &self.chain)?);
        }
        self.bare.get().context("it was just set")
    }

    pub fn has_python(&self) -> bool {
        self.workload != SHELL
    }

    /// A name that nothing has yet.
    pub fn name(&self) -> Result<Name> {
        self.names.set(self.names.get() + 1);
        Ok(format!("bench-{}-{}", std::process::id(), self.names.get()).parse()?)
    }

    pub fn fork(&self, parent: &Snapshot) -> Result<Temporary<Sandbox>> {
        Ok(Temporary(parent.fork(&self.name()?)?))
    }

    /// `options` follow the tag in the `branch` command.
    pub fn branch(&self, sandbox: &Sandbox, options: &str) -> Result<Temporary<Snapshot>> {
        let tag = self.name()?;
        sandbox.ctl(&format!("branch {tag} {options}"))?;
        Ok(Temporary(self.tree.snapshot(tag)?))
    }

    /// Bakes a snapshot that goes with the benchmark.
    pub fn bake(&self, recipe: &Recipe) -> Result<Temporary<Snapshot>> {
        Ok(Temporary(forkd_bake::bake(&self.tree, recipe, &|_| {})?))
    }

    /// Forks `count` children, and gives them once each has answered.
    pub fn answered(&self, parent: &Snapshot, count: usize) -> Result<Vec<Temporary<Sandbox>>> {
        let start = |_| {
            let child = self.fork(parent)?;
            enqueue(&child, self.workload.file, self.workload.text).map(|()| child)
        };
        let children = (0..count).map(start).collect::<Result<Vec<_>>>()?;
        children.iter().try_for_each(|child| self.await_answer(child))?;
        Ok(children)
    }

    pub fn run_workload(&self, sandbox: &Sandbox) -> Result<()> {
        enqueue(sandbox, self.workload.file, self.workload.text)?;
        self.await_answer(sandbox)
    }

    /// Reads the job's status only to explain a wrong answer.
    fn await_answer(&self, sandbox: &Sandbox) -> Result<()> {
        self.check(&sandbox.read("stdout")?).or_else(|wrong| {
            sandbox.last_output()?;
            Err(wrong)
        })
    }

    /// The milliseconds until `count` new children have all answered.
    pub fn time_forks(&self, count: usize) -> Result<f64> {
        Ok(timed(|| self.answered(&self.snapshot, count))?.0)
    }

    /// The same for one child that finds no standby, since another has just taken that. The next is made only after a pause.
    pub fn time_cold_fork(&self) -> Result<f64> {
        self.settle()?;
        self.fork(&self.snapshot)?.wait()?;
        self.time_forks(1)
    }

    /// Waits until the daemon has launched the snapshot's standby, and so has nothing left to do.
    pub fn settle(&self) -> Result<()> {
        self.await_standby(&self.snapshot)
    }

    pub fn await_standby(&self, snapshot: &Snapshot) -> Result<()> {
        let (limits, began) = (self.tree.status.limits, Instant::now());
        let mut forked = began;
        while limits.standby > 0 && snapshot.json::<Value>("info")?["standby"] != true {
            ensure!(!interrupted(), "interrupted");
            ensure!(began.elapsed() < limits.start_timeout(), "{} gets no standby", snapshot.tag);
            std::thread::sleep(Duration::from_millis(50));
            // It lapses some time after the last fork.
            if forked.elapsed() > Duration::from_secs(5) {
                self.fork(snapshot)?.wait()?;
                forked = Instant::now();
            }
        }
        Ok(())
    }

    /// A child that has answered once, on a host that is quiet again.
    pub fn sandbox(&self) -> Result<Temporary<Sandbox>> {
        let child = self.answered(&self.snapshot, 1)?.remove(0);
        self.settle().map(|()| child)
    }

    pub fn check(&self, answer: &str) -> Result<()> {
        ensure!(answer == self.workload.answer, "a child answered {answer:?} to {:?}", self.workload.text);
        Ok(())
    }
}
