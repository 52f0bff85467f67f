//! A guest that a bake has booted, and drives through its agent.

use std::io::{self, Read, Write};

use anyhow::{Result, bail};
use forkd_vmm::wire::{ByteBuf, ImageConfig, JobSpec, Lane, Program, Request};
use forkd_vmm::{Channel, ChannelEvent, Outcome, Vm};
use tokio::runtime::Runtime;

use super::prepare::{TICK, Task, Workbench};
use crate::direct::{self, Scratch};

pub(super) struct Guest<'a> {
    pub executor: &'a Runtime,
    pub vm: Vm,
    pub memory: Scratch,
}

impl Guest<'_> {
    pub(super) fn configure(&self, config: ImageConfig) -> Result<()> {
        self.executor.block_on(self.vm.agent().request(Request::Configure(config)))?;
        Ok(())
    }

    /// The tar stream of all that it has written to its root.
    pub(super) fn changes(&self) -> impl Read {
        let channel = self.vm.agent().start(direct::job(Program::ExportChanges));
        JobOutput { executor: self.executor, channel, unread: io::Cursor::default() }
    }

    /// Runs one job of each kind, so that every fork finds the shell in memory and the interpreter
    /// started. An image may lack either, but its user and directory must exist.
    pub(super) fn rehearse(&self) -> Result<()> {
        for program in [Program::Script(ByteBuf::from(":")), Program::Eval(ByteBuf::from("0"))] {
            let channel = self.vm.agent().start(direct::job(program));
            if let (Outcome::Exit { status: 125, .. }, [_, complaint]) =
                self.executor.block_on(channel.output(4096))?
            {
                let complaint = String::from_utf8_lossy(&complaint);
                bail!(
                    "no job can start in this image: {}",
                    forkd_fs::one_line(complaint.trim().trim_start_matches("forkd: "))
                );
            }
        }
        Ok(())
    }
}

impl Workbench for Guest<'_> {
    fn pid(&self) -> Result<u32> {
        Ok(self.vm.pid())
    }

    fn perform(&self, task: Task<'_>, let_go: &mut dyn FnMut() -> bool) -> Result<u8> {
        let job = match task {
            Task::Eval(code) => direct::job(Program::Eval(ByteBuf::from(code))),
            Task::Command { arguments, as_root } => JobSpec {
                user: as_root.then(|| "0:0".into()),
                ..direct::job(Program::Command(arguments.into_iter().map(ByteBuf::from).collect()))
            },
        };
        let channel = self.vm.agent().start(job);
        self.executor.block_on(async {
            let mut ticks = tokio::time::interval(TICK);
            loop {
                tokio::select! {
                    event = channel.next() => match event? {
                        ChannelEvent::Data(lane, bytes) => {
                            let _ = io::stderr().write_all(&bytes);
                            channel.consumed(lane, u64::MAX);
                        }
                        ChannelEvent::Finished(Outcome::Exit { status, .. }) => return Ok(status),
                        other => bail!("the guest answered with {other:?}"),
                    },
                    _ = ticks.tick() => if let_go() { channel.signal(libc::SIGURG) },
                }
            }
        })
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.executor.block_on(self.vm.stop("the bake is over"));
    }
}

/// A job's stdout. It ends with an error unless the job succeeds.
struct JobOutput<'a> {
    executor: &'a Runtime,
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
                        Lane::Stderr => io::stderr().write_all(&bytes)?,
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
