//! TCP connections to the guest's loopback.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};

use forkd_wire::{ChannelId, GuestLink, Lane, ToHost};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, socket};

use crate::files::failure;
use crate::stream::{Inlet, Outlet, Sink};
use crate::watch::{Event, Watch};

enum State {
    /// To 127.0.0.1, or to ::1 once that has failed with `first_error`.
    Connecting {
        port: u16,
        first_error: Option<io::Error>,
    },
    Open,
    ServerFinished,
}

pub struct Tunnel {
    pub input: Inlet,
    pub output: Outlet,
    socket: TcpStream,
    state: State,
}

impl Tunnel {
    fn on_output(&mut self, channel: ChannelId, buffer: &mut [u8], link: &mut GuestLink) -> io::Result<()> {
        match &mut self.state {
            State::Connecting { port, first_error } => match (connected(&self.socket), first_error.take()) {
                (Ok(true), _) => {
                    self.socket.set_nodelay(true)?;
                    self.input.attach(Sink::Socket(OwnedFd::from(self.socket.try_clone()?).into()), link);
                    self.state = State::Open;
                }
                (Ok(false), earlier) => *first_error = earlier,
                (Err(_), Some(first)) => return Err(first),
                (Err(error), None) => match dial((Ipv6Addr::LOCALHOST, *port).into()) {
                    Ok(socket) => (self.socket, *first_error) = (socket, Some(error)),
                    Err(_) => return Err(error),
                },
            },
            State::Open => {
                let room @ 1.. = self.output.room(link).min(buffer.len()) else { return Ok(()) };
                match self.socket.read(&mut buffer[..room]) {
                    Ok(0) => {
                        link.send(&ToHost::End { channel });
                        self.state = State::ServerFinished;
                    }
                    Ok(count) => self.output.send(&buffer[..count], link),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
            }
            State::ServerFinished => {}
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Tunnels(BTreeMap<ChannelId, Tunnel>);

impl Tunnels {
    pub fn get(&mut self, channel: ChannelId) -> Option<&mut Tunnel> {
        self.0.get_mut(&channel)
    }

    pub fn open(&mut self, channel: ChannelId, port: u16, link: &mut GuestLink) {
        let dialled = dial((Ipv4Addr::LOCALHOST, port).into()).map(|socket| (socket, None)).or_else(
            |first| match dial((Ipv6Addr::LOCALHOST, port).into()) {
                Ok(socket) => Ok((socket, Some(first))),
                Err(_) => Err(first),
            },
        );
        match dialled {
            Ok((socket, first_error)) => {
                let (input, output) = (Inlet::new(channel), Outlet::new(channel, Lane::Stdout));
                self.0.insert(
                    channel,
                    Tunnel { input, output, socket, state: State::Connecting { port, first_error } },
                );
            }
            Err(error) => link.send(&ToHost::Closed { channel, error: Some(failure(&error)) }),
        }
    }

    pub fn close(&mut self, channel: ChannelId, error: Option<io::Error>, link: &mut GuestLink) {
        if self.0.remove(&channel).is_some() {
            link.send(&ToHost::Closed { channel, error: error.as_ref().map(failure) });
        }
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>, link: &GuestLink) {
        for (&channel, tunnel) in &self.0 {
            tunnel.input.watch(watch, Event::TunnelInput(channel));
            match tunnel.state {
                State::Connecting { .. } => watch.writable(&tunnel.socket, Event::TunnelOutput(channel)),
                State::Open if tunnel.output.is_open(link) => {
                    watch.readable(&tunnel.socket, Event::TunnelOutput(channel));
                }
                State::Open | State::ServerFinished => {}
            }
        }
    }

    pub fn on_output(&mut self, channel: ChannelId, buffer: &mut [u8], link: &mut GuestLink) {
        if let Some(Err(error)) = self.get(channel).map(|tunnel| tunnel.on_output(channel, buffer, link)) {
            self.close(channel, Some(error), link);
        }
    }

    /// Closes the tunnels that are finished in both directions.
    pub fn advance(&mut self, link: &mut GuestLink) {
        self.0.retain(|&channel, tunnel| {
            let finished = matches!(tunnel.state, State::ServerFinished) && tunnel.input.is_closed();
            if finished {
                link.send(&ToHost::Closed { channel, error: None });
            }
            !finished
        });
    }
}

fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    match connect(socket.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket.into()),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether a dialled socket has reached a server yet.
fn connected(socket: &TcpStream) -> io::Result<bool> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    match socket.peer_addr() {
        // With no server on an ephemeral port, TCP can connect a socket to itself.
        Ok(peer) if peer == socket.local_addr()? => Err(Errno::ECONNREFUSED.into()),
        peer => Ok(peer.is_ok()),
    }
}
