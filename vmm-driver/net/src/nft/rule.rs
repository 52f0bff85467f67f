//! Rules, built from left to right as `nft` would show them.
//!
//! Each expression numbers its attributes from 1, so they are given in the header file's order and named
//! in a comment.

use std::net::Ipv4Addr;

use super::{IPV4, LIST_ITEM, value};
use crate::netlink::{Attributes, byte};
use crate::policy::ranges::Cidr;

/// The register that every test uses, and the second word of it.
const REGISTER: u32 = libc::NFT_REG_1.cast_unsigned();
const SECOND_WORD: u32 = libc::NFT_REG32_01.cast_unsigned();
const EQUAL: u32 = libc::NFT_CMP_EQ.cast_unsigned();
const UNEQUAL: u32 = libc::NFT_CMP_NEQ.cast_unsigned();
const INVERTED: u32 = libc::NFT_LOOKUP_F_INV.cast_unsigned();

const IP_HEADER: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER.cast_unsigned();
const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER.cast_unsigned();
const META_INPUT: u32 = libc::NFT_META_IIFNAME.cast_unsigned();
const META_OUTPUT: u32 = libc::NFT_META_OIFNAME.cast_unsigned();
const META_PROTOCOL: u32 = libc::NFT_META_L4PROTO.cast_unsigned();
const FLOW_STATE: u32 = libc::NFT_CT_STATE.cast_unsigned();
const FLOW_DIRECTION: u32 = libc::NFT_CT_DIRECTION.cast_unsigned();
const FLOW_STATUS: u32 = libc::NFT_CT_STATUS.cast_unsigned();
const FLOW_PORT: u32 = libc::NFT_CT_PROTO_DST.cast_unsigned();
const FLOW_DESTINATION: u32 = libc::NFT_CT_DST_IP.cast_unsigned();
const STATUS_REDIRECTED: u32 = 1 << 5;
const ICMP_PROHIBITED: u8 = 13;

#[derive(Clone, Copy)]
pub enum Address {
    Source,
    Destination,
    /// Where the flow's first packet went, whichever way this one goes.
    FlowDestination,
}

#[derive(Clone, Copy)]
pub enum State {
    Invalid = 1,
    New = 8,
}

#[derive(Clone, Copy)]
pub enum Verdict {
    Drop,
    Accept,
    Jump(&'static str),
    Goto(&'static str),
    Return,
}

#[derive(Default, Clone)]
pub struct Rule(pub(super) Attributes);

fn fields() -> Attributes {
    Attributes::new()
}

/// Tests.
impl Rule {
    pub const TCP: u8 = byte(libc::IPPROTO_TCP);
    pub const UDP: u8 = byte(libc::IPPROTO_UDP);
    pub const ICMP: u8 = byte(libc::IPPROTO_ICMP);
    pub const FIN: u8 = 1;
    pub const SYN: u8 = 2;

    pub fn new() -> Self {
        Self::default()
    }

    /// A link's name may end in `*`.
    pub fn arrives_on(self, link: &str) -> Self {
        self.meta(META_INPUT).compare(EQUAL, &link_pattern(link))
    }

    pub fn leaves_on(self, link: &str) -> Self {
        self.meta(META_OUTPUT).compare(EQUAL, &link_pattern(link))
    }

    pub fn leaves_elsewhere_than(self, link: &str) -> Self {
        self.meta(META_OUTPUT).compare(UNEQUAL, &link_pattern(link))
    }

    pub fn within(self, address: Address, block: Cidr) -> Self {
        let loaded = self.address(address);
        let masked = if block.prefix == 32 { loaded } else { loaded.mask(&block.mask().octets(), &[0; 4]) };
        masked.compare(EQUAL, &block.address.octets())
    }

    pub fn has_no_ip_options(self) -> Self {
        self.payload(IP_HEADER, 0, 1).mask(&[0x0f], &[0]).compare(EQUAL, &[5])
    }

    pub fn dscp_is_not(self, dscp: u8) -> Self {
        self.payload(IP_HEADER, 1, 1).mask(&[0xfc], &[0]).compare(UNEQUAL, &[dscp << 2])
    }

    pub fn protocol(self, protocol: u8) -> Self {
        self.meta(META_PROTOCOL).compare(EQUAL, &[protocol])
    }

    pub fn port(self, port: u16) -> Self {
        self.payload(TRANSPORT_HEADER, 2, 2).compare(EQUAL, &port.to_be_bytes())
    }

    pub fn tcp_flag(self, flag: u8, set: bool) -> Self {
        let flags = self.protocol(Self::TCP).payload(TRANSPORT_HEADER, 13, 1);
        flags.mask(&[flag], &[0]).compare(if set { UNEQUAL } else { EQUAL }, &[0])
    }

    pub fn state(self, state: State) -> Self {
        self.flow_has(FLOW_STATE, state as u32)
    }

    /// The flow's destination was rewritten.
    pub fn redirected(self) -> Self {
        self.flow_has(FLOW_STATUS, STATUS_REDIRECTED)
    }

    /// An answer within a flow, or an ICMP error about it.
    pub fn reply(self) -> Self {
        self.flow(FLOW_DIRECTION).compare(EQUAL, &[1])
    }

    pub fn flow_port(self, port: u16) -> Self {
        self.original(FLOW_PORT, REGISTER).compare(EQUAL, &port.to_be_bytes())
    }

    pub fn flow_destination_in(self, set: &str) -> Self {
        self.address(Address::FlowDestination).look_up(set)
    }

    pub fn flow_endpoint_in(self, set: &str) -> Self {
        self.address(Address::FlowDestination).original(FLOW_PORT, SECOND_WORD).look_up(set)
    }

    pub fn faster_than(self, per_second: u64, burst: u32) -> Self {
        // Rate, seconds, burst, flags.
        let rate = fields().bytes(1, &per_second.to_be_bytes()).bytes(2, &1u64.to_be_bytes());
        self.with("limit", rate.big(3, burst).big(5, INVERTED))
    }

    pub fn source_has_more_flows_than(self, count: u32, meter: &str) -> Self {
        let limit = expression("connlimit", fields().big(1, count).big(2, INVERTED));
        // Set, operation (add), key, expression.
        self.address(Address::Source)
            .with("dynset", fields().text(1, meter).big(3, 0).big(4, REGISTER).nest(7, limit))
    }
}

/// Actions.
impl Rule {
    pub fn then(self, verdict: Verdict) -> Self {
        let code = |code: i32| fields().big(1, code.cast_unsigned());
        let verdict = match verdict {
            Verdict::Drop => code(libc::NF_DROP),
            Verdict::Accept => code(libc::NF_ACCEPT),
            Verdict::Jump(chain) => code(libc::NFT_JUMP).text(2, chain),
            Verdict::Goto(chain) => code(libc::NFT_GOTO).text(2, chain),
            Verdict::Return => code(libc::NFT_RETURN),
        };
        // The verdict register, data.
        self.with("immediate", fields().big(1, 0).nest(2, fields().nest(2, verdict)))
    }

    /// The rules of a chain that tells the sender at once.
    pub fn refusal() -> [Self; 2] {
        // Type (reset or ICMP), code.
        let reset = Self::new().protocol(Self::TCP).with("reject", fields().big(1, 1));
        [reset, Self::new().with("reject", fields().big(1, 0).bytes(2, &[ICMP_PROHIBITED]))]
    }

    pub fn set_dscp(self, dscp: u8) -> Self {
        // Base, offset, length, source, checksum type, checksum offset.
        let store = fields().big(2, IP_HEADER).big(3, 0).big(4, 2).big(5, REGISTER).big(6, 1).big(7, 10);
        self.payload(IP_HEADER, 0, 2).mask(&[0xff, 0x03], &[0, dscp << 2]).with("payload", store)
    }

    /// Lowers a SYN's segment size to what the routes in both directions carry.
    pub fn clamp_mss(self) -> Self {
        self.tcp_flag(Self::SYN, true)
            // Destination, key (TCP MSS).
            .with("rt", fields().big(1, REGISTER).big(2, 3))
            // Source, destination, operation (to network order), length, size.
            .with("byteorder", fields().big(1, REGISTER).big(2, REGISTER).big(3, 1).big(4, 2).big(5, 2))
            // Option (MSS), offset, length, operation (TCP option), source.
            .with("exthdr", fields().bytes(2, &[2]).big(3, 2).big(4, 2).big(6, 1).big(7, REGISTER))
    }

    pub fn translate_source(self, address: Ipv4Addr) -> Self {
        self.with("immediate", fields().big(1, REGISTER).nest(2, value(&address.octets())))
            // Type (source), family, address.
            .with("nat", fields().big(1, 0).big(2, IPV4.into()).big(3, REGISTER))
    }

    pub fn masquerade(self) -> Self {
        self.with("masq", fields())
    }
}

/// Single expressions.
impl Rule {
    fn with(self, name: &str, fields: Attributes) -> Self {
        Self(self.0.nest(LIST_ITEM, expression(name, fields)))
    }

    fn address(self, address: Address) -> Self {
        match address {
            Address::Source => self.payload(IP_HEADER, 12, 4),
            Address::Destination => self.payload(IP_HEADER, 16, 4),
            Address::FlowDestination => self.original(FLOW_DESTINATION, REGISTER),
        }
    }

    fn meta(self, key: u32) -> Self {
        self.with("meta", fields().big(1, REGISTER).big(2, key))
    }

    fn payload(self, base: u32, offset: u32, length: u32) -> Self {
        self.with("payload", fields().big(1, REGISTER).big(2, base).big(3, offset).big(4, length))
    }

    fn flow(self, key: u32) -> Self {
        self.with("ct", fields().big(1, REGISTER).big(2, key))
    }

    fn flow_has(self, key: u32, bit: u32) -> Self {
        self.flow(key).mask(&bit.to_ne_bytes(), &[0; 4]).compare(UNEQUAL, &[0; 4])
    }

    fn original(self, key: u32, register: u32) -> Self {
        self.with("ct", fields().big(1, register).big(2, key).bytes(3, &[0]))
    }

    fn mask<const N: usize>(self, and: &[u8; N], xor: &[u8; N]) -> Self {
        let length = u32::try_from(N).expect("a register is small");
        let registers = fields().big(1, REGISTER).big(2, REGISTER).big(3, length);
        self.with("bitwise", registers.nest(4, value(and)).nest(5, value(xor)))
    }

    fn compare(self, operation: u32, bytes: &[u8]) -> Self {
        self.with("cmp", fields().big(1, REGISTER).big(2, operation).nest(3, value(bytes)))
    }

    fn look_up(self, set: &str) -> Self {
        self.with("lookup", fields().text(1, set).big(2, REGISTER))
    }
}

fn expression(name: &str, data: Attributes) -> Attributes {
    fields().text(1, name).nest(2, data)
}

fn link_pattern(link: &str) -> Vec<u8> {
    link.strip_suffix('*').map_or_else(|| format!("{link:\0<16}").into(), Vec::from)
}
