use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::fd::watch;

/// A reference to one process that, unlike its id, never comes to mean another.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: pidfd_open takes two integers and returns a new descriptor.
        unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid, 0)).map(Self) }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Sends a signal, unless the process has ended.
    pub fn signal(&self, signal: i32) {
        // SAFETY: a null siginfo is allowed, and the descriptor is open.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal, 0usize, 0) };
    }

    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

    /// Waits until the process has ended.
    pub async fn ended(&self) -> io::Result<()> {
        watch(self.0.as_fd())?.readable().await.map(drop)
    }

    /// Copies one of the process's descriptors into this process.
    pub fn copy_descriptor(&self, theirs: RawFd) -> io::Result<OwnedFd> {
        // SAFETY: pidfd_getfd takes three integers and returns a new descriptor.
        unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, self.0.as_raw_fd(), theirs, 0)) }
    }
}

impl From<OwnedFd> for PidFd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// # Safety
///
/// `result` must come straight from a system call that returns a new descriptor, or -1.
pub(crate) unsafe fn own(result: libc::c_long) -> io::Result<OwnedFd> {
    match RawFd::try_from(result) {
        // SAFETY: the caller vouches that nothing else owns the descriptor.
        Ok(fd) if fd >= 0 => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}
