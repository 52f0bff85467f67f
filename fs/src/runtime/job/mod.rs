//! One job, from its settings to its end.

mod ending;
mod revival;
mod running;
mod streams;
mod tape;

use std::sync::Arc;
use std::time::SystemTime;

use forkd_store::Name;
use forkd_vmm::Channel;
use forkd_vmm::wire::{ByteBuf, Lane, Program, Terminal, TerminalSize};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use ending::FAILED;
pub(super) use ending::{Ending, Reason, TIMED_OUT};
pub(crate) use streams::OutputReader;
pub(super) use streams::Verdict;
pub(super) use tape::{OnEnd, Tape};

use super::journal::{Ended, JobRecord, Made, Started};
use super::{Id, from_unix_ms, new_id, unix_ms};
use crate::error::{Result, error};
use crate::settings::{Setting, Settings};

/// Which file a job's program is written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProgramKind {
    Exec,
    Eval,
    /// Arguments, each ended by a NUL.
    Argv,
}

impl ProgramKind {
    /// Whether there is nothing to run in `text`.
    pub(super) fn is_blank(text: &[u8]) -> bool {
        text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii().is_empty()
    }

    fn program(self, text: &[u8]) -> Program {
        let arguments = |text: &[u8]| text.split(|byte| *byte == 0).map(ByteBuf::from).collect();
        match self {
            Self::Exec => Program::Script(ByteBuf::from(text)),
            Self::Eval => Program::Eval(ByteBuf::from(text)),
            Self::Argv => Program::Command(arguments(text.strip_suffix(&[0]).unwrap_or(text))),
        }
    }
}

enum Stage {
    /// No program has been opened, so the job's own settings can still change.
    New(Vec<Setting>),
    /// Its program is being written.
    Opened,
    Queued,
    Running(Arc<Channel>),
    /// Started, in a guest to which there is no connection.
    Away,
    Done(Ended),
}

#[derive(Default)]
struct Setup {
    /// Fixed when the program is opened.
    settings: Settings,
    terminal: Option<Terminal>,
    /// Whether the first reader of each lane consumes it, and whether it has come.
    stream: bool,
    claimed: [bool; 2],
    stdin_opened: bool,
    /// Kept to the end, in case it turns out never to have reached the guest.
    program: Option<(ProgramKind, Vec<u8>)>,
    started: Option<Started>,
    /// The user who wrote its program. An inherited job has nobody.
    submitter: Option<u32>,
}

pub(crate) struct Job {
    pub id: Id,
    pub name: Name,
    pub created: SystemTime,
    pub(super) tape: Arc<Tape>,
    setup: Mutex<Setup>,
    stage: watch::Sender<Stage>,
}

impl Job {
    /// With `opened`, its program is being written, under those settings.
    pub(super) fn new(name: Name, tape: Tape, opened: Option<Settings>) -> Result<Arc<Self>> {
        let (created, is_opened) = (SystemTime::now(), opened.is_some());
        let made = Some(Made { name: name.clone(), unix_ms: unix_ms(created) });
        let stage = if is_opened { Stage::Opened } else { Stage::New(Vec::new()) };
        let job = Self::with(
            name,
            created,
            tape,
            stage,
            Setup { settings: opened.unwrap_or_default(), ..Setup::default() },
        );
        // One entry, or a crash could leave the queue waiting on a job that nobody will ever open.
        job.tape.commit(|| {
            let setup = is_opened.then(|| job.setup_news(&job.setup.lock(), true));
            JobRecord { made, ..setup.unwrap_or_default() }
        })?;
        Ok(job)
    }

    fn with(name: Name, created: SystemTime, tape: Tape, stage: Stage, setup: Setup) -> Arc<Self> {
        let (tape, stage, setup) = (Arc::new(tape), watch::Sender::new(stage), Mutex::new(setup));
        Arc::new(Self { id: new_id(), name, created, tape, stage, setup })
    }

    pub(crate) fn state(&self) -> &'static str {
        match *self.stage.borrow() {
            Stage::New(_) | Stage::Opened => "new",
            Stage::Queued => "queued",
            Stage::Running(_) | Stage::Away => "running",
            Stage::Done(_) => "done",
        }
    }

    pub(crate) fn info(&self) -> Value {
        let done = self.done();
        let Setup { started, submitter, .. } = *self.setup.lock();
        json!({
            "name": self.name,
            "state": self.state(),
            "submitter": submitter,
            "exit": done.map(|ended| ended.status),
            "reason": done.map(|ended| ended.reason),
            "stdout_bytes": self.output_len(Lane::Stdout),
            "stderr_bytes": self.output_len(Lane::Stderr),
            "started_unix_ms": started.map(|started| started.unix_ms),
            "ended_unix_ms": done.map(|ended| ended.unix_ms),
        })
    }

    /// Its status and reason, once it has ended, and who submitted it.
    pub(super) fn verdict(&self) -> (Option<u8>, Option<Reason>, Option<u32>) {
        let ended = self.tape.ended();
        (ended.map(|ended| ended.status), ended.map(|ended| ended.reason), self.setup.lock().submitter)
    }

    fn done(&self) -> Option<Ended> {
        if let Stage::Done(ended) = *self.stage.borrow() { Some(ended) } else { None }
    }

    pub(crate) fn ended(&self) -> Option<SystemTime> {
        self.done().map(|ended| from_unix_ms(ended.unix_ms))
    }

    pub(crate) fn output_len(&self, lane: Lane) -> u64 {
        self.tape.output[lane as usize].extent().len
    }

    pub(crate) fn status(&self) -> Option<u8> {
        self.done().map(|ended| ended.status)
    }

    /// Waits for the end, and gives the status.
    pub(crate) async fn exit(&self) -> u8 {
        let _ = self.stage.subscribe().wait_for(|stage| matches!(stage, Stage::Done(_))).await;
        self.status().unwrap_or(FAILED)
    }

    pub(super) fn channel(&self) -> Option<Arc<Channel>> {
        if let Stage::Running(channel) = &*self.stage.borrow() { Some(channel.clone()) } else { None }
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(*self.stage.borrow(), Stage::Queued)
    }

    /// The settings that it has, or would have if it were opened under `inherited`.
    pub(crate) fn settings(&self, inherited: &Settings) -> Result<Settings> {
        let own = if let Stage::New(own) = &*self.stage.borrow() { Some(own.clone()) } else { None };
        let Some(own) = own else { return Ok(self.setup.lock().settings.clone()) };
        let mut settings = inherited.clone();
        own.into_iter().try_for_each(|setting| settings.apply(setting))?;
        Ok(settings)
    }

    fn while_new(&self, change: impl FnOnce(&mut Stage) -> Result<()>) -> Result<()> {
        let mut outcome =
            Err(error!(EBUSY, "job {} already has its program, and runs once; make another", self.name));
        self.stage.send_modify(|stage| {
            if let Stage::New(_) = stage {
                outcome = change(stage);
            }
        });
        outcome
    }

    pub(super) fn set(&self, setting: Setting, inherited: &Settings) -> Result<()> {
        self.settings(inherited)?.apply(setting.clone())?;
        self.while_new(|stage| {
            if let Stage::New(own) = stage {
                own.push(setting);
            }
            Ok(())
        })?;
        self.note_setup();
        Ok(())
    }

    pub(super) fn set_terminal(&self, terminal: Terminal) -> Result<()> {
        self.while_new(|_| Ok(()))
            .map(|()| self.setup.lock().terminal = Some(terminal))
            .map(|()| self.note_setup())
    }

    pub(super) fn set_streaming(&self) -> Result<()> {
        self.while_new(|_| Ok(())).map(|()| self.setup.lock().stream = true)
    }

    pub(super) fn resize(&self, size: TerminalSize) -> Result<()> {
        let mut setup = self.setup.lock();
        setup.terminal.as_mut().ok_or_else(|| error!(ENOTTY, "the job has no terminal"))?.size = size;
        self.channel().inspect(|channel| channel.resize(size));
        Ok(())
    }

    /// Fixes the settings, as the program is opened.
    pub(crate) fn open(&self, inherited: &Settings) -> Result<()> {
        let settings = self.settings(inherited)?;
        self.while_new(|stage| {
            *stage = Stage::Opened;
            Ok(())
        })?;
        self.setup.lock().settings = settings;
        self.note_setup();
        Ok(())
    }
}
