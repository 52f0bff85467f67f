//! The addresses by which the host tells sandboxes apart, and the names that derive from them.

use std::net::Ipv4Addr;

use crate::policy::ranges::Cidr;

/// Part of the reserved 240.0.0.0/4, which Linux routes and the internet does not.
pub const RANGE: Cidr = Cidr { address: Ipv4Addr::new(248, 0, 0, 0), prefix: 6 };
/// How the name of every keeper's every link begins.
pub const LINK_PREFIX: &str = "fkd";
const TABLE_PREFIX: &str = "forkd-";

/// One keeper's /16 of the range, as its first 16 bits. Owning the table of that name is the claim to it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Block(u16);

impl Block {
    /// The blocks that hide none of these routes. One wider than a /8 is a default route in parts.
    pub fn avoiding(routes: &[Cidr]) -> impl Iterator<Item = Self> {
        let blocks = (0..=u16::MAX).map(Self).filter(|block| RANGE.contains(block.address(0)));
        blocks.filter(|block| !routes.iter().any(|route| route.prefix >= 8 && route.overlaps(block.cidr())))
    }

    pub fn of_table(name: &str) -> Option<Self> {
        u16::from_str_radix(name.strip_prefix(TABLE_PREFIX)?, 16).ok().map(Self)
    }

    pub fn table(self) -> String {
        format!("{TABLE_PREFIX}{:04x}", self.0)
    }

    pub fn cidr(self) -> Cidr {
        Cidr { address: self.address(0), prefix: 16 }
    }

    pub fn address(self, number: u16) -> Ipv4Addr {
        (u32::from(self.0) << 16 | u32::from(number)).into()
    }

    pub fn link(self, number: u16) -> String {
        format!("{LINK_PREFIX}{:04x}{number:04x}", self.0)
    }

    /// The pattern that all its links match.
    pub fn links(self) -> String {
        format!("{LINK_PREFIX}{:04x}*", self.0)
    }

    /// The link group through which they are deleted together.
    pub fn group(self) -> u32 {
        u32::from_be_bytes(*b"fk\0\0") | u32::from(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_in_use_are_passed_over_but_halves_of_a_default_route_are_not() {
        let route = |address: &str, prefix| Cidr { address: address.parse().unwrap(), prefix };
        let routes = [route("128.0.0.0", 1), route("248.0.0.0", 8), route("249.0.3.4", 32)];
        let block = Block::avoiding(&routes).next().unwrap();
        assert_eq!(block.cidr(), route("249.1.0.0", 16));
        assert_eq!(Block::of_table(&block.table()), Some(block));
        assert_eq!(Block::of_table("forkd-forwarding"), None);
    }
}
