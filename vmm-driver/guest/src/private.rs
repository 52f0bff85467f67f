//! The agent's own files. They have a tmpfs to themselves, so jobs start even when the root is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::stat::Mode;

pub const DIRECTORY: &str = "/dev/.forkd";
/// Room for two of the largest scripts, and a small one for every other job.
pub const MOUNT_OPTIONS: &str = "mode=711,size=40m,nr_inodes=4096";

/// A file that one user can read, removed when dropped.
pub struct PrivateFile {
    path: String,
}

impl PrivateFile {
    /// A regular file with these contents.
    pub fn write(kind: &str, contents: &[u8], uid: u32) -> io::Result<Self> {
        let private = Self::name(kind);
        let mut file = File::options().write(true).create_new(true).mode(0o500).open(&private.path)?;
        file.write_all(contents)?;
        give(&file, uid)?;
        Ok(private)
    }

    /// A named pipe, and a non-blocking descriptor that writes to it.
    pub fn pipe(kind: &str, uid: u32) -> io::Result<(Self, File)> {
        let private = Self::name(kind);
        nix::unistd::mkfifo(private.path(), Mode::S_IRUSR)?;
        // A descriptor that could only write would not open before there is a reader.
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&private.path)?;
        give(&file, uid)?;
        Ok((private, file))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    fn name(kind: &str) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self { path: format!("{DIRECTORY}/{kind}-{}", SERIAL.fetch_add(1, Ordering::Relaxed)) }
    }
}

impl Drop for PrivateFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Hands something that the agent has just made to a job's user.
pub fn give(file: impl std::os::fd::AsFd, uid: u32) -> io::Result<()> {
    if uid == 0 { Ok(()) } else { fchown(file, Some(uid), None) }
}
