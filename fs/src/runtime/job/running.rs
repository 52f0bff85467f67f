//! A job's way through the guest: to it, through a change of daemon or VMM, and to its end.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkd_vmm::wire::{JobSpec, Lane};
use forkd_vmm::{Agent, Channel};

use super::{Ending, Job, ProgramKind, Reason, Stage};
use crate::access::Caller;
use crate::runtime::journal::{JobRecord, Started};
use crate::runtime::spool::Spool;
use crate::runtime::unix_ms;

impl Job {
    pub(in crate::runtime) fn queue(&self, submitter: Caller, kind: ProgramKind, text: Vec<u8>) {
        let mut setup = self.setup.lock();
        if !matches!(*self.stage.borrow(), Stage::Opened) {
            return;
        }
        setup.submitter = Some(submitter.uid);
        let news =
            || JobRecord { program: Some((kind, text.clone().into())), ..self.setup_news(&setup, true) };
        match self.tape.commit(news) {
            Ok(()) => {
                setup.program = Some((kind, text));
                self.stage.send_replace(Stage::Queued);
            }
            Err(error) => {
                drop(setup);
                self.end(Ending::failed(Reason::SandboxFailed, &format!("nothing was run: {error}")));
            }
        }
    }

    /// Sends a queued job to the guest, and gives its channel and timeout. If it cannot, the job ends.
    pub(in crate::runtime) fn start(&self, agent: &Agent) -> Option<(Arc<Channel>, Option<Duration>)> {
        let mut setup = self.setup.lock();
        let (kind, text) = setup.program.as_ref()?;
        let spec = setup.settings.job(self.name.as_str(), kind.program(text));
        let spec = JobSpec { stdin: setup.stdin_opened, terminal: setup.terminal, ..spec };
        let channel = Arc::new(agent.channel());
        let started =
            Started { session: agent.session(), channel: channel.id(), unix_ms: unix_ms(SystemTime::now()) };
        if let Err(error) = self.tape.commit(|| JobRecord { started: Some(started), ..JobRecord::default() })
        {
            drop(setup);
            self.end(Ending::failed(Reason::SandboxFailed, &format!("nothing was run: {error}")));
            return None;
        }
        channel.record_to(self.tape.clone());
        channel.start(spec);
        self.stage.send_replace(Stage::Running(channel.clone()));
        setup.started = Some(started);
        if !setup.stdin_opened {
            self.tape.input.close();
        }
        Some((channel, setup.settings.timeout))
    }

    /// Takes over a job that is already running in a forked guest.
    pub(in crate::runtime) fn continue_on(&self, channel: Arc<Channel>, session: u64) {
        let started = Some(Started { session, channel: channel.id(), unix_ms: unix_ms(self.created) });
        self.setup.lock().started = started;
        self.tape.note(|| JobRecord { started, ..JobRecord::default() });
        self.tape.input.close();
        channel.record_to(self.tape.clone());
        self.stage.send_replace(Stage::Running(channel));
    }

    /// Lets go of the channel of a guest that has been put to sleep.
    pub(in crate::runtime) fn detach(&self) {
        if self.channel().is_some() {
            self.stage.send_replace(Stage::Away);
        }
    }

    /// Picks the job up on a rejoined session, if it is away, and gives its channel and timeout.
    pub(in crate::runtime) fn pick_up(&self, agent: &Agent) -> Option<(Arc<Channel>, Option<Duration>)> {
        if !matches!(*self.stage.borrow(), Stage::Away) {
            return None;
        }
        let (started, timeout) = {
            let setup = self.setup.lock();
            (setup.started, setup.settings.timeout)
        };
        let Some(started) = started.filter(|started| started.session == agent.session()) else {
            self.end(Ending::failed(Reason::Restored, "the daemon stopped in the middle of a restore"));
            return None;
        };
        let recorded = [Lane::Stdout, Lane::Stderr].map(|lane| self.output_len(lane));
        let channel = Arc::new(agent.pick_up(started.channel, recorded, self.tape.clone()));
        self.stage.send_replace(Stage::Running(channel.clone()));
        Some((channel, timeout))
    }

    /// Puts back a job that never reached the guest.
    pub(in crate::runtime) fn requeue(&self) {
        if self.setup.lock().program.is_none() {
            self.end(Ending::failed(Reason::SandboxFailed, "the guest has lost the job"));
        } else if self.status().is_none() {
            self.stage.send_replace(Stage::Queued);
        }
    }

    /// Ends the job, unless it has ended. If it still runs in the guest, it is killed.
    pub(in crate::runtime) fn end(&self, ending: Ending) {
        if self.status().is_some() {
            return;
        }
        let ended = self.tape.settle(ending);
        if let Some(channel) = self.channel().filter(|channel| !channel.is_finished()) {
            channel.abandon();
        }
        self.setup.lock().program = None;
        let on_end = self.tape.on_end.lock().take();
        on_end.inspect(|on_end| on_end(self));
        self.stage.send_modify(|stage| {
            self.tape.output.iter().chain([&self.tape.input]).for_each(Spool::close);
            *stage = Stage::Done(ended);
        });
        self.tape.input.consume(self.tape.input.extent().len);
    }
}
