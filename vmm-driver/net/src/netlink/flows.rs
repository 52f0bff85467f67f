//! The connection tracker's entries. The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io;
use std::net::SocketAddrV4;

use nix::errno::Errno;

use super::{Attributes, Socket, byte, find, find_array, unless};
use crate::policy::ranges::Cidr;

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const HEADER: [u8; 4] = [byte(libc::NFPROTO_IPV4), 0, 0, 0];

const ORIGINAL: u16 = 1;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const BY_SOURCE: u32 = 1;
const IP: u16 = 1;
const IP_SOURCE: u16 = 1;
const IP_DESTINATION: u16 = 2;
const TRANSPORT: u16 = 2;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const TCP_STATE: [u16; 3] = [4, 1, 1];
/// Established, or closed in one direction.
const TCP_OPEN: [u8; 3] = [3, 4, 5];

/// The attributes of one entry.
pub struct Flow(Vec<u8>);

impl Flow {
    /// The client and the server, if it is an open TCP connection.
    pub fn connection(&self) -> Option<(SocketAddrV4, SocketAddrV4)> {
        find_array(&self.0, &TCP_STATE).filter(|[state]| TCP_OPEN.contains(state))?;
        let end = |address, port| {
            let address = find_array::<4>(&self.0, &[ORIGINAL, IP, address])?;
            let port = find_array(&self.0, &[ORIGINAL, TRANSPORT, port])?;
            Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(port)))
        };
        end(IP_SOURCE, SOURCE_PORT).zip(end(IP_DESTINATION, DESTINATION_PORT))
    }
}

impl Socket {
    /// The flows that these addresses began. The kernel walks its whole table, which takes milliseconds.
    pub fn flows_from(&self, sources: Cidr) -> io::Result<Vec<Flow>> {
        let mut request = Attributes::after(&HEADER);
        // It can pick out one address, but not a block.
        if sources.prefix == 32 {
            let tuple =
                Attributes::new().nest(IP, Attributes::new().bytes(IP_SOURCE, &sources.address.octets()));
            request = request
                .nest(ORIGINAL, tuple)
                .nest(FILTER, Attributes::new().native(FILTER_ORIGINAL, BY_SOURCE));
        }
        self.dump(GET, &request, |body| {
            let entry = body.get(HEADER.len()..)?;
            let source = find_array::<4>(entry, &[ORIGINAL, IP, IP_SOURCE])?;
            sources.contains(source.into()).then(|| Flow(entry.into()))
        })
    }

    pub fn forget(&self, flow: &Flow) -> io::Result<()> {
        // A request without a tuple would empty the whole table.
        let tuple = find(&flow.0, &[ORIGINAL]).ok_or(io::ErrorKind::InvalidData)?;
        let mut request = Attributes::after(&HEADER).nest(ORIGINAL, Attributes::after(tuple));
        if let Some(zone) = find(&flow.0, &[ZONE]) {
            request = request.bytes(ZONE, zone);
        }
        unless(Errno::ENOENT, self.change(&request.request(DELETE, 0)))
    }
}
