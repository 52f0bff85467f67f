//! Telling a guest that a connection was cut.
//!
//! The rules reset a forbidden connection when the guest next sends on it, which a reader never does,
//! and only the guest knows the sequence number that a reset needs. So each connection gets a segment
//! from outside its window, which TCP answers with an acknowledgement. The rules then reset it, or pass
//! it to a server that ignores it.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd};

use forkd_wire::boot::{GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, TAP};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, sendto, socket};

use crate::netlink::Socket;
use crate::netlink::flows::Flow;
use crate::nft::Rule;
use crate::policy::ranges::Cidr;

/// Linux answers a stray bare ACK only twice a second, and a stray FIN always.
const FIN_ACK: u8 = 0x11;
const ETHERTYPE_IPV4: [u8; 2] = [8, 0];

/// `tracker` is a netfilter socket in that namespace.
pub fn reset_connections(namespace: BorrowedFd, tracker: &Socket) -> io::Result<()> {
    let connections: Vec<_> =
        tracker.flows_from(Cidr::host(GUEST_ADDRESS))?.iter().filter_map(Flow::connection).collect();
    if connections.is_empty() {
        return Ok(());
    }
    super::inside(namespace, || {
        let mut addresses = getifaddrs()?.filter(|link| link.interface_name == TAP);
        let tap = addresses.find_map(|link| link.address?.as_link_addr().copied());
        let tap = tap.ok_or(io::ErrorKind::NotFound)?;
        // Whole frames pass by the rules and the connection tracker.
        let raw = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        for &(guest, server) in &connections {
            sendto(raw.as_raw_fd(), &frame(server, guest), &tap, MsgFlags::MSG_DONTWAIT)?;
        }
        Ok(())
    })
}

/// An empty segment whose sequence numbers are 0.
fn frame(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let mut tcp = [&ports[..], &[0; 8], &[5 << 4, FIN_ACK], &[0; 6]].concat();
    let sum = checksum(&[&addresses[..], &[0, Rule::TCP, 0, 20], &tcp].concat());
    tcp[16..18].copy_from_slice(&sum);
    let mut ip = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, Rule::TCP, 0, 0], &addresses[..]].concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum);
    [&GUEST_MAC[..], &GATEWAY_MAC, &ETHERTYPE_IPV4, &ip, &tcp].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.chunks_exact(2).map(|pair| u16::from_be_bytes([pair[0], pair[1]]));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}
