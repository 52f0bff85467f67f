//! A guest that a bake has booted, and drives through its agent.

use std::io::{self, Read};
use std::pin::pin;
use std::time::Duration;

use forkd_vmm::wire::{ByteBuf, ImageConfig, JobSpec, Lane, Program, Request};
use forkd_vmm::{Channel, ChannelEvent, Outcome, Vm};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::commands::{Runner, TICK, Task};
use crate::error::{Error, Result};
use crate::progress::{Event, Progress};
use crate::standalone::{self, ScratchFile};

pub(super) struct BootedGuest<'a> {
    pub executor: &'a Runtime,
    pub vm: Vm,
    pub memory: ScratchFile,
    pub progress: Progress<'a>,
}

impl BootedGuest<'_> {
    pub(super) fn configure(&self, config: ImageConfig) -> Result<()> {
        self.executor.block_on(self.vm.agent().request(Request::Configure(config)))?;
        Ok(())
    }

    /// The tar stream of all that it has written to its root.
    pub(super) fn changes(&self) -> impl Read {
        let channel = self.vm.agent().start(standalone::job(Program::ExportChanges));
        JobOutput { executor: self.executor, progress: self.progress, channel, unread: io::Cursor::default() }
    }

    /// Runs one job of each kind, so that every fork finds the shell in memory and the interpreter
    /// started. An image may lack either, but its user and directory must exist.
    pub(super) fn warm_up(&self, warn_after: Duration) -> Result<()> {
        let jobs = [
            ("/bin/sh", Program::Script(ByteBuf::from(":"))),
            ("the interpreter (see --runtime)", Program::Eval(ByteBuf::from("0"))),
        ];
        for (name, program) in jobs {
            let channel = self.vm.agent().start(standalone::job(program));
            let output = self.executor.block_on(async {
                let mut output = pin!(channel.output(4096));
                if let Ok(output) = timeout(warn_after, &mut output).await {
                    return output;
                }
                // A user's own runtime may take any time to start.
                let warning = format!("{name} has not answered in {warn_after:?}; the bake is still waiting");
                (self.progress)(Event::Warning(&warning));
                output.await
            });
            if let (Outcome::Exit { status: 125, .. }, [_, stderr]) = output? {
                let stderr = String::from_utf8_lossy(&stderr);
                let cause = forkd_fs::one_line(stderr.trim().trim_start_matches("forkd: "));
                return Err(Error::Guest(format!("no job can start in this image: {cause}")));
            }
        }
        Ok(())
    }
}

impl Runner for BootedGuest<'_> {
    fn pid(&self) -> Result<u32> {
        Ok(self.vm.pid())
    }

    fn run(&self, task: Task<'_>, detach: &mut dyn FnMut() -> bool) -> Result<u8> {
        let job = match task {
            Task::Eval(code) => standalone::job(Program::Eval(ByteBuf::from(code))),
            Task::Command { arguments, as_root } => JobSpec {
                user: as_root.then(|| "0:0".into()),
                ..standalone::job(Program::Command(arguments.into_iter().map(ByteBuf::from).collect()))
            },
        };
        let channel = self.vm.agent().start(job);
        self.executor.block_on(async {
            let mut ticks = tokio::time::interval(TICK);
            loop {
                tokio::select! {
                    event = channel.next() => match event? {
                        ChannelEvent::Data(lane, bytes) => {
                            (self.progress)(Event::Output(&bytes));
                            channel.consumed(lane, u64::MAX);
                        }
                        ChannelEvent::Finished(Outcome::Exit { status, .. }) => return Ok(status),
                        other => return Err(Error::Guest(format!("the guest answered with {other:?}"))),
                    },
                    _ = ticks.tick() => if detach() { channel.signal(libc::SIGURG) },
                }
            }
        })
    }
}

impl Drop for BootedGuest<'_> {
    fn drop(&mut self) {
        self.executor.block_on(self.vm.stop("the bake is over"));
    }
}

/// A job's stdout. It ends with an error unless the job succeeds.
struct JobOutput<'a> {
    executor: &'a Runtime,
    progress: Progress<'a>,
    channel: Channel,
    unread: io::Cursor<Vec<u8>>,
}

impl Read for JobOutput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            match self.executor.block_on(self.channel.next()).map_err(io::Error::other)? {
                ChannelEvent::Data(lane, bytes) => {
                    self.channel.consumed(lane, u64::MAX);
                    match lane {
                        Lane::Stdout => self.unread = io::Cursor::new(bytes),
                        Lane::Stderr => (self.progress)(Event::Output(&bytes)),
                    }
                }
                ChannelEvent::Finished(Outcome::Exit { status: 0, .. }) => return Ok(0),
                other => {
                    return Err(io::Error::other(format!("the guest could not send its changes: {other:?}")));
                }
            }
        }
        self.unread.read(buffer)
    }
}
