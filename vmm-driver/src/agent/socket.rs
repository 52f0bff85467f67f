//! The socket to a guest's agent.
//!
//! Tokio's own stream watches for room to write at all times, and so wakes a thread whenever the VMM
//! reads. This one watches for it only while something is left to write.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{MsgFlags, send};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) struct Socket(AsyncFd<UnixStream>);

/// Tells when a socket that was full takes bytes again.
pub(super) struct Room(AsyncFd<UnixStream>);

fn watch(stream: UnixStream, interest: Interest) -> io::Result<AsyncFd<UnixStream>> {
    // SAFETY: the stream owns its descriptor, and is never replaced.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}

impl Socket {
    pub(crate) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        watch(stream, Interest::READABLE).map(Self)
    }

    pub(super) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(self.0.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL)?)
    }

    pub(super) fn room(&self) -> io::Result<Room> {
        watch(self.0.get_ref().try_clone()?, Interest::WRITABLE).map(Room)
    }

    /// Waits until there may be bytes, and hands `take` those of one read. It is safe to cancel.
    pub(super) async fn read(&self, take: impl FnOnce(&[u8])) -> io::Result<()> {
        thread_local! {
            /// One a thread, where one a guest would add up.
            static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; 256 << 10].into();
        }
        let mut ready = self.0.readable().await?;
        BUFFER.with_borrow_mut(|buffer| {
            let count = match self.0.get_ref().read(buffer) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                other => other?,
            };
            // A short read has emptied it.
            if count < buffer.len() {
                ready.clear_ready();
            }
            take(&buffer[..count]);
            Ok(())
        })
    }
}

impl Room {
    /// Waits for the next time. The caller must then write until the socket is full again.
    pub(super) async fn wait(&self) -> io::Result<()> {
        self.0.writable().await.map(|mut ready| ready.clear_ready())
    }
}
