//! VMM processes, and who starts them.

mod inject;
mod local;
pub(crate) mod pidfd;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use local::LocalLauncher;
pub use pidfd::PidFd;

/// A process to start, with an empty environment.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub dir: PathBuf,
    /// Whether to make a userfaultfd for the process, so that its writes can be tracked.
    pub track_writes: bool,
    /// The first is its stdout and stderr. The rest become its descriptors 3, 4, ...
    #[serde(skip)]
    pub descriptors: Vec<OwnedFd>,
}

/// A started process.
#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    pub pidfd: PidFd,
    pub address_space: AddressSpace,
    /// How it ended, such as `exited with status 1`. Sent once it has been reaped.
    pub ended: oneshot::Receiver<String>,
}

/// The descriptors through which a process's memory is captured.
#[derive(Debug)]
pub struct AddressSpace {
    pub mem: File,
    pub pagemap: File,
    /// Absent where the host cannot track writes.
    pub userfaultfd: Option<OwnedFd>,
}

/// Starts VMMs, as children of this process or of another.
#[async_trait]
pub trait Launcher: Send + Sync {
    async fn launch(&self, launch: Launch) -> io::Result<Process>;
}
