//! A job's input and output, between its spools, its guest and its callers.

use std::sync::Arc;

use forkd_vmm::wire::{ExitCause, Lane, WINDOW};
use forkd_vmm::{Channel, ChannelEvent, Outcome};

use super::{Ending, Job, Reason, Stage};
use crate::error::{Result, error};

impl Job {
    /// Spools the output until the job ends. Gives `None` if the guest ends first.
    pub(in crate::runtime) async fn collect(&self, channel: &Channel) -> Option<Ending> {
        let streams = self.setup.lock().stream;
        loop {
            match channel.next().await.ok()? {
                ChannelEvent::Data(lane, bytes) => {
                    let spool = &self.output[lane as usize];
                    if let Err(error) = spool.append(&bytes) {
                        return Some(Ending::failed(
                            Reason::OutputLimit,
                            &format!("the job was stopped: {error}"),
                        ));
                    }
                    if !streams {
                        channel.consumed(lane, spool.extent().len);
                    }
                }
                ChannelEvent::End => {}
                ChannelEvent::Finished(Outcome::Exit { status, cause }) => {
                    let reason = match cause {
                        ExitCause::Exited => Reason::Exited,
                        ExitCause::Signal => Reason::Signal,
                        ExitCause::Timeout => Reason::Timeout,
                        ExitCause::OutOfMemory => Reason::Oom,
                    };
                    return Some(Ending { status, reason, message: None });
                }
                ChannelEvent::Finished(Outcome::Closed(_)) => {
                    return Some(Ending::failed(Reason::SandboxFailed, "the guest gave the job no status"));
                }
            }
        }
    }

    /// Sends the input to the guest, until either has had enough.
    pub(in crate::runtime) async fn feed(&self, channel: &Channel) {
        if !self.setup.lock().stdin_opened {
            return;
        }
        let mut offset = 0;
        while let Ok(bytes) = self.input.read(offset, forkd_vmm::wire::MAX_CHUNK).await {
            match channel.write(&bytes).await {
                Ok(count @ 1..) => offset += count as u64,
                _ => break,
            }
            self.input.consume(offset);
        }
        self.input.close();
        channel.end_input();
    }

    pub(crate) fn open_input(&self) -> Result<()> {
        let mut setup = self.setup.lock();
        if setup.stdin_opened || self.input.extent().closed {
            return Err(error!(EPIPE, "a job's stdin is opened once, before the job starts"));
        }
        setup.stdin_opened = true;
        Ok(())
    }

    /// Waits until input would not pile up. Before the start it may, so that it can be written first.
    pub(crate) async fn input_wanted(&self) {
        if matches!(*self.stage.borrow(), Stage::Queued(_) | Stage::Running(_)) {
            self.input.when(|extent| extent.len - extent.floor < WINDOW).await;
        }
    }

    pub(crate) fn write_input(&self, bytes: &[u8]) -> Result<()> {
        if self.input.extent().closed {
            return Err(error!(EPIPE, "the job reads no more input"));
        }
        self.input.append(bytes)
    }

    pub(crate) fn close_input(&self) {
        self.input.close();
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
        self.job.output[self.lane as usize].when(|extent| extent.len > offset).await;
    }

    pub(crate) async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        let spool = &self.job.output[self.lane as usize];
        let bytes = spool.read(offset, most).await?;
        if self.consumes && !bytes.is_empty() {
            let end = offset + bytes.len() as u64;
            spool.consume(end);
            self.job.channel().inspect(|channel| channel.consumed(self.lane, end));
        }
        Ok(bytes)
    }
}
