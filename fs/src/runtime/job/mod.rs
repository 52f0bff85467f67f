//! One job, from its settings to its end.

mod ending;
mod streams;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkd_store::Name;
use forkd_vmm::wire::{ByteBuf, JobSpec, Lane, Program, Terminal, TerminalSize};
use forkd_vmm::{Agent, Channel};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use ending::FAILED;
pub(super) use ending::{Ending, Reason, TIMED_OUT};
pub(crate) use streams::OutputReader;

use super::spool::{Quota, Spool};
use super::{Id, new_id, unix_ms};
use crate::access::Caller;
use crate::error::{Result, error};
use crate::settings::{Setting, Settings};

/// Which file a job's program is written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ProgramKind {
    Exec,
    Eval,
    /// Arguments, each ended by a NUL.
    Argv,
}

impl ProgramKind {
    /// `None` if there is nothing to run.
    pub(super) fn program(self, text: Vec<u8>) -> Option<Program> {
        if text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii().is_empty() {
            return None;
        }
        let arguments = |text: &[u8]| text.split(|byte| *byte == 0).map(ByteBuf::from).collect();
        Some(match self {
            Self::Exec => Program::Script(text.into()),
            Self::Eval => Program::Eval(text.into()),
            Self::Argv => Program::Command(arguments(text.strip_suffix(&[0]).unwrap_or(&text))),
        })
    }
}

enum Stage {
    /// No program has been opened, so the job's own settings can still change.
    New(Vec<Setting>),
    /// Its program is being written.
    Opened,
    Queued(Program),
    Running(Arc<Channel>),
    Done {
        status: u8,
        reason: Reason,
        at: SystemTime,
    },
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
    /// Who wrote its program. An inherited job has nobody.
    submitter: Option<Caller>,
    started: Option<SystemTime>,
}

pub(crate) struct Job {
    pub id: Id,
    pub name: Name,
    pub created: SystemTime,
    stage: watch::Sender<Stage>,
    setup: Mutex<Setup>,
    input: Spool,
    output: [Spool; 2],
}

impl Job {
    pub(super) fn new(name: Name, spool_dir: &Path, quota: &Arc<Quota>) -> Arc<Self> {
        let id = new_id();
        let spool = |stream| Spool::new(spool_dir.join(format!("{id}.{stream}")), quota.clone());
        Arc::new(Self {
            id,
            name,
            created: SystemTime::now(),
            stage: watch::Sender::new(Stage::New(Vec::new())),
            setup: Mutex::default(),
            input: spool("stdin"),
            output: [spool("stdout"), spool("stderr")],
        })
    }

    pub(crate) fn state(&self) -> &'static str {
        match *self.stage.borrow() {
            Stage::New(_) | Stage::Opened => "new",
            Stage::Queued(_) => "queued",
            Stage::Running(_) => "running",
            Stage::Done { .. } => "done",
        }
    }

    pub(crate) fn info(&self) -> Value {
        let done = match *self.stage.borrow() {
            Stage::Done { status, reason, at } => Some((status, reason, at)),
            _ => None,
        };
        let Setup { started, submitter, .. } = *self.setup.lock();
        json!({
            "name": self.name,
            "state": self.state(),
            "submitter": submitter.map(|caller| caller.uid),
            "exit": done.map(|(status, ..)| status),
            "reason": done.map(|(_, reason, _)| reason),
            "stdout_bytes": self.output_len(Lane::Stdout),
            "stderr_bytes": self.output_len(Lane::Stderr),
            "started_unix_ms": started.map(unix_ms),
            "ended_unix_ms": done.map(|(.., at)| unix_ms(at)),
        })
    }

    pub(crate) fn ended(&self) -> Option<SystemTime> {
        if let Stage::Done { at, .. } = *self.stage.borrow() { Some(at) } else { None }
    }

    pub(crate) fn output_len(&self, lane: Lane) -> u64 {
        self.output[lane as usize].extent().len
    }

    pub(crate) fn status(&self) -> Option<u8> {
        if let Stage::Done { status, .. } = *self.stage.borrow() { Some(status) } else { None }
    }

    /// Waits for the end, and gives the status.
    pub(crate) async fn exit(&self) -> u8 {
        let _ = self.stage.subscribe().wait_for(|stage| matches!(stage, Stage::Done { .. })).await;
        self.status().unwrap_or(FAILED)
    }

    pub(super) fn channel(&self) -> Option<Arc<Channel>> {
        if let Stage::Running(channel) = &*self.stage.borrow() { Some(channel.clone()) } else { None }
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(*self.stage.borrow(), Stage::Queued(_))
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
        })
    }

    pub(super) fn set_terminal(&self, terminal: Terminal) -> Result<()> {
        self.while_new(|_| Ok(())).map(|()| self.setup.lock().terminal = Some(terminal))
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
        Ok(())
    }

    pub(super) fn queue(&self, submitter: Caller, program: Program) {
        self.setup.lock().submitter = Some(submitter);
        self.stage.send_modify(|stage| {
            if let Stage::Opened = stage {
                *stage = Stage::Queued(program);
            }
        });
    }

    /// Sends a queued job to the guest, and gives its channel and timeout.
    pub(super) fn start(&self, agent: &Agent) -> Option<(Arc<Channel>, Option<Duration>)> {
        let mut setup = self.setup.lock();
        self.stage.send_modify(|stage| {
            *stage = match std::mem::replace(stage, Stage::Opened) {
                Stage::Queued(program) => {
                    let job = setup.settings.job(self.name.as_str(), program);
                    let job = JobSpec { stdin: setup.stdin_opened, terminal: setup.terminal, ..job };
                    Stage::Running(Arc::new(agent.start(job)))
                }
                other => other,
            };
        });
        setup.started = Some(SystemTime::now());
        if !setup.stdin_opened {
            self.input.close();
        }
        Some((self.channel()?, setup.settings.timeout))
    }

    /// Takes over a job that is already running in a forked guest.
    pub(super) fn continue_on(&self, channel: Arc<Channel>) {
        self.setup.lock().started = Some(self.created);
        self.input.close();
        self.stage.send_replace(Stage::Running(channel));
    }

    /// Ends the job, unless it has ended. If it still runs in the guest, it is killed.
    pub(super) fn end(&self, ending: Ending) {
        let Ending { status, reason, message } = ending;
        if self.status().is_some() {
            return;
        }
        if let Some(channel) = self.channel().filter(|channel| !channel.is_finished()) {
            channel.abandon();
        }
        if let Some(message) = message {
            // If the disk is too full for this, `reason` still tells.
            let _ =
                self.output[Lane::Stderr as usize].append_anyway(format!("forkd: {message}\n").as_bytes());
        }
        self.stage.send_modify(|stage| {
            self.output.iter().chain([&self.input]).for_each(Spool::close);
            *stage = Stage::Done { status, reason, at: SystemTime::now() };
        });
        self.input.consume(self.input.extent().len);
    }
}
