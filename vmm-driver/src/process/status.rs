//! Reaping a child.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

/// Waits for the child `pid`, and says how it ended.
pub(super) fn reap(pid: u32) -> String {
    loop {
        match waitpid(Pid::from_raw(pid.cast_signed()), None) {
            Ok(WaitStatus::Exited(_, status)) => return format!("exited with status {status}"),
            Ok(WaitStatus::Signaled(_, signal, _)) => return format!("was killed by {signal}"),
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return format!("was lost: {error}"),
        }
    }
}
