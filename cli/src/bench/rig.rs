//! What every part of the benchmark works with.

use std::cell::{Cell, OnceCell};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use forkd_fs::Stored;
use forkd_store::{Chain, Store};
use forkd_vmm::Shape;
use nix::sys::signal::{SigHandler, Signal, signal};

use super::bare::Bare;
use crate::client::{Dir, Tree};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// What a child is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub file: &'static str,
    pub text: &'static str,
    /// The same, for a guest that has only just booted.
    pub from_cold: &'static str,
    pub answer: &'static str,
}

pub const NUMPY: Question = Question {
    file: "eval",
    text: "numpy.zeros(5).tolist()",
    from_cold: "import numpy; numpy.zeros(5).tolist()",
    answer: "[0.0, 0.0, 0.0, 0.0, 0.0]\n",
};
const PYTHON: Question = Question { file: "eval", text: "6 * 7", from_cold: "6 * 7", answer: "42\n" };
const SHELL: Question = Question { file: "exec", text: "echo 42", from_cold: "echo 42", answer: "42\n" };

pub struct Rig {
    pub tree: Tree,
    pub snapshot: Dir,
    pub shape: Shape,
    /// The first of the three that the snapshot can answer.
    pub question: Question,
    pub rounds: usize,
    store: Store,
    chain: Chain,
    bare: OnceCell<Bare>,
    names: Cell<u64>,
}

/// A sandbox or snapshot of the benchmark's, removed on drop.
pub struct Temporary(Dir);

impl Deref for Temporary {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Err(error) = self.0.remove() {
            eprintln!("forkd: {error:#}");
        }
    }
}

/// The milliseconds that `work` takes, and its result. After Ctrl-C it fails, so that all is removed.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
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

/// A field of `/proc/PID/status` or of one mapping in `smaps`, in MiB.
pub fn mebibytes<'a>(mut lines: impl Iterator<Item = &'a str>, field: &str) -> Result<f64> {
    let value =
        lines.find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Ok(value.with_context(|| format!("/proc has no {field}"))? / 1024.0)
}

impl Rig {
    pub fn new(tree: Tree, tag: &str, rounds: usize) -> Result<Self> {
        extern "C" fn note(_: libc::c_int) {
            INTERRUPTED.store(true, Ordering::Relaxed);
        }
        for ending in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: the handler only stores to an atomic.
            unsafe { signal(ending, SigHandler::Handler(note)) }?;
        }

        let snapshot = tree.snapshot(tag)?;
        let spares = snapshot.info()?["spares"].as_u64().unwrap_or(0);
        ensure!(
            spares == 0,
            "{tag} has spares, which would hide what a fork costs; write `spares 0` to its ctl"
        );
        // This child also fills the cache that all later ones share.
        let probe = snapshot.lease()?;
        probe.dir.ctl("wait")?;
        let answers = |question: &Question| {
            probe.dir.ask(question.file, question.text).is_ok_and(|said| said == question.answer)
        };
        let question = [NUMPY, PYTHON, SHELL]
            .into_iter()
            .find(answers)
            .context("the snapshot has neither Python nor a shell")?;
        let store = Store::open(&tree.status.store)?;
        let chain = store.chain(&serde_json::from_value(snapshot.info()?["id"].take())?)?;
        let shape = Stored::of(&chain)?.machine.shape;
        Ok(Self {
            tree,
            snapshot,
            shape,
            question,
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
        self.question != SHELL
    }

    fn name(&self) -> String {
        self.names.set(self.names.get() + 1);
        format!("bench-{}-{}", std::process::id(), self.names.get())
    }

    pub fn fork(&self, parent: &Dir) -> Result<Temporary> {
        parent.fork(&self.name()).map(Temporary)
    }

    /// `options` follow the tag in the `branch` command.
    pub fn branch(&self, sandbox: &Dir, options: &str) -> Result<Temporary> {
        let tag = self.name();
        sandbox.ctl(&format!("branch {tag} {options}"))?;
        Ok(Temporary(Dir(self.tree.root.join(tag))))
    }

    /// Forks `count` children, and gives them once each has answered.
    pub fn answered(&self, parent: &Dir, count: usize) -> Result<Vec<Temporary>> {
        let ask = |child: Temporary| child.write(self.question.file, self.question.text).map(|()| child);
        let children = (0..count).map(|_| ask(self.fork(parent)?)).collect::<Result<Vec<_>>>()?;
        children.iter().try_for_each(|child| {
            self.check(&child.read("stdout")?).or_else(|wrong| child.answer().and(Err(wrong)))
        })?;
        Ok(children)
    }

    /// The milliseconds until `count` new children have all answered.
    pub fn time_forks(&self, count: usize) -> Result<f64> {
        Ok(timed(|| self.answered(&self.snapshot, count))?.0)
    }

    /// Waits until the daemon has launched the snapshot's standby, and so has nothing left to do.
    pub fn settle(&self) -> Result<()> {
        self.await_standby(&self.snapshot)
    }

    pub fn await_standby(&self, snapshot: &Dir) -> Result<()> {
        let (limits, began) = (self.tree.status.limits, Instant::now());
        let mut forked = began;
        while limits.standby > 0 && snapshot.info()?["standby"] != true {
            ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
            ensure!(began.elapsed() < limits.start_timeout(), "{:?} gets no standby", snapshot.0);
            std::thread::sleep(Duration::from_millis(50));
            // It lapses some time after the last fork.
            if forked.elapsed() > Duration::from_secs(5) {
                self.fork(snapshot)?.ctl("wait")?;
                forked = Instant::now();
            }
        }
        Ok(())
    }

    /// A child that has answered once, on a host that is quiet again.
    pub fn sandbox(&self) -> Result<Temporary> {
        let child = self.answered(&self.snapshot, 1)?.remove(0);
        self.settle().map(|()| child)
    }

    pub fn check(&self, answer: &str) -> Result<()> {
        ensure!(answer == self.question.answer, "a child answered {answer:?} to {:?}", self.question.text);
        Ok(())
    }
}
