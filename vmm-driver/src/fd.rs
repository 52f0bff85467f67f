//! Handing descriptors to tokio.

use std::io;
use std::os::fd::BorrowedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

/// Lets a task wait for `fd` to become readable.
pub(crate) fn watch(fd: BorrowedFd<'_>) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the borrow keeps the descriptor open, and the same file, for as long as it is registered.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

pub(crate) fn asynchronous(socket: impl Into<std::os::unix::net::UnixStream>) -> io::Result<UnixStream> {
    let socket = socket.into();
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
