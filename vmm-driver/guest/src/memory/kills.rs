//! Counts the processes that the kernel has killed for want of memory.
//!
//! A job needs the count at its start, but `/proc/vmstat` is too slow to read for every job. The
//! kernel logs each kill, so the count is read again only then.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use crate::watch::{Event, Watch};

pub struct OomKills {
    kernel_log: File,
    count: u64,
}

impl OomKills {
    pub fn new() -> io::Result<Self> {
        let mut kernel_log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        kernel_log.seek(SeekFrom::End(0))?;
        Ok(Self { kernel_log, count: 0 })
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether there has been a kill since [`Self::count`] was `earlier`.
    pub fn rose_since(&mut self, earlier: u64) -> bool {
        self.refresh();
        self.count > earlier
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(&self.kernel_log, Event::KernelLog);
    }

    pub fn on_kernel_log(&mut self, buffer: &mut [u8]) {
        const KILL: &[u8] = b"Killed process";
        let mut stale = false;
        // Each read gives one record. The bound keeps a flood of them from holding up the agent.
        for _ in 0..256 {
            match self.kernel_log.read(buffer) {
                Ok(count) => stale |= buffer[..count].windows(KILL.len()).any(|window| window == KILL),
                // Records were overwritten before they were read.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => stale = true,
                Err(_) => break,
            }
        }
        if stale {
            self.refresh();
        }
    }

    fn refresh(&mut self) {
        let statistics = fs::read_to_string("/proc/vmstat").unwrap_or_default();
        self.count = super::figure(&statistics, "oom_kill").unwrap_or(self.count);
    }
}
