//! A job's input and output, between its spools, its guest and its callers.

use std::sync::Arc;

use forkd_vmm::wire::{Lane, MAX_CHUNK, WINDOW};
use forkd_vmm::{Channel, ChannelEvent, Outcome};

use super::{Ending, Job, Stage};
use crate::error::{Result, error};

/// What became of a job's time on one channel.
pub(in crate::runtime) enum Verdict {
    Ended(Ending),
    NeverStarted,
    GuestGone,
}

impl Job {
    /// Lets the guest send more as its output is spooled, until there will be no more.
    pub(in crate::runtime) async fn collect(&self, channel: &Channel) -> Verdict {
        let streams = self.setup.lock().stream;
        loop {
            let event = channel.next().await;
            if let Some(ended) = self.tape.ended() {
                return Verdict::Ended(Ending { status: ended.status, reason: ended.reason, message: None });
            }
            match event {
                Ok(ChannelEvent::Finished(Outcome::NeverStarted)) => return Verdict::NeverStarted,
                Ok(_) if streams => {}
                Ok(_) => [Lane::Stdout, Lane::Stderr]
                    .into_iter()
                    .for_each(|lane| channel.consumed(lane, self.output_len(lane))),
                Err(_) => return Verdict::GuestGone,
            }
        }
    }

    /// Sends the input to the guest, from where it has got to, until either has had enough.
    pub(in crate::runtime) async fn feed(&self, channel: &Channel) {
        let input = &self.tape.input;
        if !self.setup.lock().stdin_opened {
            return;
        }
        let mut offset = match channel.input_offset().await {
            Ok(Some(offset)) => offset,
            Ok(None) => return input.close(),
            Err(_) => return,
        };
        input.rewind(offset);
        while let Ok(bytes) = input.read(offset, MAX_CHUNK).await {
            match channel.write(&bytes).await {
                Ok(count @ 1..) => offset += count as u64,
                Ok(0) => break,
                // The next guest may want the rest.
                Err(_) => return,
            }
            input.consume(offset);
        }
        input.close();
        channel.end_input();
    }

    pub(crate) fn open_input(&self) -> Result<()> {
        let mut setup = self.setup.lock();
        if setup.stdin_opened || self.tape.input.extent().closed {
            return Err(error!(EPIPE, "a job's stdin is opened once, before the job starts"));
        }
        setup.stdin_opened = true;
        drop(setup);
        self.note_setup();
        Ok(())
    }

    /// Waits until input would not pile up. Before the start it may, so that it can be written first.
    pub(crate) async fn input_wanted(&self) {
        if matches!(*self.stage.borrow(), Stage::Queued | Stage::Running(_) | Stage::Away) {
            self.tape.input.when(|extent| extent.len - extent.floor < WINDOW).await;
        }
    }

    /// If its input is open, a wait for the next write or the close.
    pub(in crate::runtime) fn input_stirs(&self) -> Option<impl Future<Output = ()> + use<>> {
        let (tape, before) = (self.tape.clone(), self.tape.input.extent());
        (!before.closed).then_some(async move {
            tape.input.when(|now| now.len > before.len).await;
        })
    }

    pub(crate) fn write_input(&self, bytes: &[u8]) -> Result<()> {
        if self.tape.input.extent().closed {
            return Err(error!(EPIPE, "the job reads no more input"));
        }
        self.tape.input.append(bytes)
    }

    pub(crate) fn close_input(&self) {
        self.tape.input.close();
        self.note_setup();
    }

    /// A streaming job's lane is consumed by its first reader that `may_consume`.
    pub(crate) fn open_output(self: &Arc<Self>, lane: Lane, may_consume: bool) -> OutputReader {
        let mut setup = self.setup.lock();
        let consumes =
            may_consume && setup.stream && !std::mem::replace(&mut setup.claimed[lane as usize], true);
        OutputReader { job: self.clone(), lane, consumes }
    }
}

pub(crate) struct OutputReader {
    job: Arc<Job>,
    lane: Lane,
    consumes: bool,
}

impl OutputReader {
    /// Waits until a read at `offset` would not.
    pub(crate) async fn ready(&self, offset: u64) {
        self.job.tape.output[self.lane as usize].when(|extent| extent.len > offset).await;
    }

    pub(crate) async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        let spool = &self.job.tape.output[self.lane as usize];
        let bytes = spool.read(offset, most).await?;
        if self.consumes && !bytes.is_empty() {
            let end = offset + bytes.len() as u64;
            spool.consume(end);
            self.job.channel().inspect(|channel| channel.consumed(self.lane, end));
        }
        Ok(bytes)
    }
}
