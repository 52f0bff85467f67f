//! Blocking netlink. A socket belongs for life to the namespace of the thread that opened it.

pub mod flows;
mod message;
pub mod route;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use rtnetlink::packet_core::{NLMSG_DONE, NLMSG_ERROR};

pub use message::{Attributes, attributes, find, find_array, find_text};

/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

/// One of libc's constants, for a field of one byte.
pub const fn byte(constant: libc::c_int) -> u8 {
    let [byte, 0, 0, 0] = constant.to_le_bytes() else { panic!("the constant does not fit in a byte") };
    byte
}

pub struct Socket(OwnedFd);

impl Socket {
    pub fn route() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkRoute)
    }

    /// Closing it can take an RCU grace period.
    pub fn netfilter() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkNetFilter)
    }

    fn open(protocol: SockProtocol) -> io::Result<Self> {
        Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?))
    }

    /// Makes changes, and returns the first refusal. The kernel does the work inside `send`, so once
    /// that returns, silence is success.
    pub fn change(&self, requests: &[u8]) -> io::Result<()> {
        send(self.0.as_raw_fd(), requests, MsgFlags::empty())?;
        let (mut outcome, mut buffer) = (Ok(()), [0; 64]);
        loop {
            match recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => {
                    let mut errors =
                        message::messages(&buffer[..length]).filter(|&(kind, _)| kind == NLMSG_ERROR);
                    outcome = outcome.and(errors.try_for_each(|(_, body)| status(body)));
                }
                Err(Errno::EAGAIN) => return outcome,
                // More refusals than the socket holds. The rest must not be left for the next caller.
                Err(Errno::ENOBUFS) => outcome = outcome.and(Err(Errno::ENOBUFS.into())),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// The body of one object.
    pub fn get(&self, kind: u16, request: &Attributes) -> io::Result<Vec<u8>> {
        send(self.0.as_raw_fd(), &request.request(kind, 0), MsgFlags::empty())?;
        let mut buffer = vec![0; DATAGRAM];
        let length = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT)?;
        let (kind, body) = message::messages(&buffer[..length]).next().ok_or(io::ErrorKind::InvalidData)?;
        if kind == NLMSG_ERROR {
            status(body)?;
        }
        Ok(body.into())
    }

    /// Lists objects, and keeps what `read` makes of the body of each.
    pub fn dump<T>(
        &self,
        kind: u16,
        request: &Attributes,
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        send(self.0.as_raw_fd(), &request.request(kind, libc::NLM_F_DUMP), MsgFlags::empty())?;
        let (mut found, mut buffer) = (Vec::new(), vec![0; DATAGRAM]);
        loop {
            let length = match recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Err(Errno::EINTR) => continue,
                length => length?,
            };
            for (kind, body) in message::messages(&buffer[..length]) {
                if kind == NLMSG_ERROR || kind == NLMSG_DONE {
                    return status(body).map(|()| found);
                }
                found.extend(read(body));
            }
        }
    }
}

fn status(body: &[u8]) -> io::Result<()> {
    match body.first_chunk().map(|&code| i32::from_ne_bytes(code)) {
        Some(code) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(()),
    }
}

/// Takes the given refusal to mean that there was nothing to do.
pub fn unless(errno: Errno, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.raw_os_error() == Some(errno as i32) { Ok(()) } else { Err(error) })
}
