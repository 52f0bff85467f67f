//! What is kept of a job on disk: its streams, and its entries in the sandbox's journal.

use std::sync::Arc;
use std::time::SystemTime;

use forkd_vmm::wire::{ExitCause, Lane};
use forkd_vmm::{Outcome, Recorder};
use parking_lot::Mutex;

use super::{Ending, Reason};
use crate::error::Result;
use crate::runtime::journal::{Ended, Entry, JobRecord, Journal};
use crate::runtime::spool::{Quota, Spool};
use crate::runtime::unix_ms;

/// Told of a job's end, just before its readers are.
pub(in crate::runtime) type OnEnd = Arc<dyn Fn(&super::Job) + Send + Sync>;

pub(in crate::runtime) struct Tape {
    pub(super) input: Spool,
    pub(super) output: [Spool; 2],
    pub serial: u64,
    /// A job that dies with its `run` is of no use to the next daemon.
    lasting: bool,
    /// Set once, by the guest or by forkd, whichever is first.
    ended: Mutex<Option<Ended>>,
    pub(super) on_end: Mutex<Option<OnEnd>>,
    /// After the spools, whose directory it may remove.
    journal: Arc<Journal>,
}

impl Tape {
    pub(in crate::runtime) fn new(
        journal: &Arc<Journal>,
        serial: u64,
        quota: &Arc<Quota>,
        lasting: bool,
        on_end: OnEnd,
    ) -> Self {
        let spool = |stream| Spool::new(journal.dir.join(format!("{serial}.{stream}")), quota.clone());
        let (input, output) = (spool("stdin"), [spool("stdout"), spool("stderr")]);
        Self {
            input,
            output,
            serial,
            lasting,
            ended: Mutex::default(),
            on_end: Mutex::new(Some(on_end)),
            journal: journal.clone(),
        }
    }

    /// Takes up the files that an earlier daemon wrote.
    pub(super) fn reload(&self, ended: Option<Ended>) {
        self.output.iter().chain([&self.input]).for_each(Spool::reload);
        *self.ended.lock() = ended;
        self.on_end.lock().take_if(|_| ended.is_some());
    }

    /// See [`Journal::commit`].
    pub(super) fn commit(&self, news: impl FnOnce() -> JobRecord) -> Result<()> {
        if self.lasting { self.journal.commit(&Entry::Job(self.serial, Box::new(news()))) } else { Ok(()) }
    }

    pub(super) fn note(&self, news: impl FnOnce() -> JobRecord) {
        if self.lasting {
            self.journal.note(&Entry::Job(self.serial, Box::new(news())));
        }
    }

    pub(in crate::runtime) fn forget(&self) {
        if self.lasting {
            self.journal.note(&Entry::Forget(self.serial));
        }
    }

    pub(super) fn ended(&self) -> Option<Ended> {
        *self.ended.lock()
    }

    /// Decides how the job ends, unless that is decided.
    pub(super) fn settle(&self, ending: Ending) -> Ended {
        *self.ended.lock().get_or_insert_with(|| {
            if let Some(message) = ending.message {
                // If the disk is too full for this, `reason` still tells.
                let _ = self.output[Lane::Stderr as usize]
                    .append_anyway(format!("forkd: {message}\n").as_bytes());
            }
            let ended =
                Ended { status: ending.status, reason: ending.reason, unix_ms: unix_ms(SystemTime::now()) };
            self.note(|| JobRecord { ended: Some(ended), ..JobRecord::default() });
            ended
        })
    }
}

impl Recorder for Tape {
    fn output(&self, lane: Lane, bytes: &[u8]) {
        if self.ended().is_none()
            && let Err(error) = self.output[lane as usize].append(bytes)
        {
            self.settle(Ending::failed(Reason::OutputLimit, &format!("the job was stopped: {error}")));
        }
    }

    fn outcome(&self, outcome: &Outcome) {
        let ending = match *outcome {
            Outcome::Exit { status, cause } => {
                let reason = match cause {
                    ExitCause::Exited => Reason::Exited,
                    ExitCause::Signal => Reason::Signal,
                    ExitCause::Timeout => Reason::Timeout,
                    ExitCause::OutOfMemory => Reason::Oom,
                };
                Ending { status, reason, message: None }
            }
            Outcome::Closed(_) => {
                Ending::failed(Reason::SandboxFailed, "the job has ended, and its status is lost")
            }
            Outcome::NeverStarted => return,
        };
        self.settle(ending);
    }
}
