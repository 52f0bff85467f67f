//! Links, routes and neighbours. The numbers are those of `linux/rtnetlink.h` and `linux/if_link.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{IFLA_ADDRESS, IFLA_AF_SPEC, IFLA_GROUP, IFLA_IFNAME, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use nix::errno::Errno;

use super::{Attributes, Socket, find, find_array, unless};
use crate::policy::ranges::Cidr;

const INET: u8 = 2;
const INET6: u8 = 10;
const UP: u32 = 1;
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET_CONF: u16 = 1;
const DEVCONF_FORWARDING: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const ADDR_GEN_MODE_NONE: u8 = 1;
const ONLINK: u32 = 4;
const OPERATIONAL: u8 = 6;
/// The sizes of `struct ifinfomsg` and `struct rtmsg`.
const LINK_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;

/// One end of a veth pair.
pub struct End<'a> {
    pub name: &'a str,
    pub mac: [u8; 6],
}

pub struct LinkState {
    pub can_send: bool,
    pub has_received: bool,
}

/// `struct ifinfomsg`, which turns `flags` on.
fn link_header(flags: u32) -> Attributes {
    Attributes::after(&[[0; 4], [0; 4], flags.to_ne_bytes(), flags.to_ne_bytes()].concat())
}

fn link(name: &str) -> Attributes {
    link_header(0).text(IFLA_IFNAME, name)
}

impl Socket {
    /// The far end is born in its namespace, since moving a link waits for an RCU grace period.
    pub fn add_veth(&self, near: &End, group: u32, far: &End, namespace: BorrowedFd) -> io::Result<()> {
        let end = |end: &End| {
            let queues =
                link(end.name).native(libc::IFLA_NUM_TX_QUEUES, 1).native(libc::IFLA_NUM_RX_QUEUES, 1);
            queues.bytes(IFLA_ADDRESS, &end.mac)
        };
        let far = end(far).native(libc::IFLA_NET_NS_FD, namespace.as_raw_fd().cast_unsigned());
        let kind = Attributes::new()
            .text(libc::IFLA_INFO_KIND, "veth")
            .nest(libc::IFLA_INFO_DATA, Attributes::new().bytes(VETH_INFO_PEER, far.as_bytes()));
        let near = end(near).native(IFLA_GROUP, group).nest(libc::IFLA_LINKINFO, kind);
        self.change(&near.request(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL))
    }

    /// Lets a link forward IPv4. Unlike `/proc/sys`, this is never read-only.
    pub fn forward_from(&self, name: &str) -> io::Result<()> {
        let forwarding = Attributes::new().native(DEVCONF_FORWARDING, 1);
        self.configure(name, INET, Attributes::new().nest(IFLA_INET_CONF, forwarding))
    }

    /// Brings a link up to forward IPv4, with no IPv6 address.
    pub fn raise(&self, name: &str) -> io::Result<()> {
        let no_address = Attributes::new().bytes(IFLA_INET6_ADDR_GEN_MODE, &[ADDR_GEN_MODE_NONE]);
        unless(Errno::EAFNOSUPPORT, self.configure(name, INET6, no_address))?;
        self.forward_from(name)?;
        self.change(&link_header(UP).text(IFLA_IFNAME, name).request(libc::RTM_SETLINK, 0))
    }

    fn configure(&self, name: &str, family: u8, settings: Attributes) -> io::Result<()> {
        let settings = Attributes::new().nest(family.into(), settings);
        self.change(&link(name).nest(IFLA_AF_SPEC, settings).request(libc::RTM_SETLINK, 0))
    }

    pub fn link_state(&self, name: &str) -> io::Result<LinkState> {
        let body = self.get(libc::RTM_GETLINK, &link(name))?;
        let list = body.get(LINK_HEADER..).unwrap_or_default();
        // The first of the statistics is the count of packets received.
        let received = find(list, &[libc::IFLA_STATS64]).and_then(<[u8]>::first_chunk);
        Ok(LinkState {
            can_send: find_array(list, &[libc::IFLA_OPERSTATE]) == Some([OPERATIONAL]),
            has_received: received != Some(&[0; 8]),
        })
    }

    /// Its peer, routes and neighbours go with it.
    pub fn delete_link(&self, name: &str) -> io::Result<()> {
        unless(Errno::ENODEV, self.change(&link(name).request(libc::RTM_DELLINK, 0)))
    }

    pub fn delete_group(&self, group: u32) -> io::Result<()> {
        let request = link_header(0).native(IFLA_GROUP, group).request(libc::RTM_DELLINK, 0);
        unless(Errno::ENODEV, self.change(&request))
    }

    /// A permanent entry needs no ARP, and does not count against the kernel's limit on neighbours.
    pub fn add_neighbour(&self, link: u32, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let state = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[INET, 0, 0, 0], link.to_ne_bytes(), [state[0], state[1], 0, 0]].concat();
        let entry =
            Attributes::after(&header).bytes(libc::NDA_DST, &address.octets()).bytes(libc::NDA_LLADDR, &mac);
        self.change(&entry.request(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE))
    }

    pub fn add_host_route(&self, link: u32, address: Ipv4Addr) -> io::Result<()> {
        self.add_route(link, route(32, libc::RT_SCOPE_LINK, 0).bytes(libc::RTA_DST, &address.octets()))
    }

    pub fn add_default_route(&self, link: u32, via: Ipv4Addr) -> io::Result<()> {
        self.add_route(
            link,
            route(0, libc::RT_SCOPE_UNIVERSE, ONLINK).bytes(libc::RTA_GATEWAY, &via.octets()),
        )
    }

    /// It comes before any equal route that is there already.
    fn add_route(&self, link: u32, route: Attributes) -> io::Result<()> {
        self.change(&route.native(libc::RTA_OIF, link).request(libc::RTM_NEWROUTE, NLM_F_CREATE))
    }

    /// The destinations within or around `range`, from every routing table.
    pub fn routes_overlapping(&self, range: Cidr) -> io::Result<Vec<Cidr>> {
        let mut header = [0; ROUTE_HEADER];
        header[0] = INET;
        self.dump(libc::RTM_GETROUTE, &Attributes::after(&header), |body| {
            let address = find_array::<4>(body.get(ROUTE_HEADER..)?, &[libc::RTA_DST])?.into();
            Some(Cidr { address, prefix: body[1] }).filter(|route| route.overlaps(range))
        })
    }
}

/// `struct rtmsg`.
fn route(prefix: u8, scope: u8, flags: u32) -> Attributes {
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST];
    Attributes::after(&[[INET, prefix, 0, 0], kind, flags.to_ne_bytes()].concat())
}
