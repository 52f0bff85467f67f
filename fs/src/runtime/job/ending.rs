//! How a job ends.

use serde::{Deserialize, Serialize};

/// The status of a job that forkd, not the job's own code, made fail.
pub(crate) const FAILED: u8 = 125;
pub(crate) const TIMED_OUT: u8 = 124;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reason {
    Exited,
    Signal,
    Timeout,
    Oom,
    OutputLimit,
    Empty,
    Restored,
    SandboxFailed,
}

/// How a job ends, with a last line for its stderr where forkd was the cause.
pub(crate) struct Ending {
    pub status: u8,
    pub reason: Reason,
    pub message: Option<String>,
}

impl Ending {
    pub(crate) fn failed(reason: Reason, message: &str) -> Self {
        Self { status: FAILED, reason, message: Some(message.to_owned()) }
    }

    pub(crate) fn signalled(signal: i32) -> Self {
        Self { status: u8::try_from(128 + signal).unwrap_or(u8::MAX), reason: Reason::Signal, message: None }
    }
}
