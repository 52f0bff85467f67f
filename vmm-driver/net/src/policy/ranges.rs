//! Blocks of IPv4 addresses, and those that are not the internet.

use std::fmt;
use std::net::Ipv4Addr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cidr {
    pub address: Ipv4Addr,
    /// At most 32.
    pub prefix: u8,
}

const fn block(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Cidr {
    Cidr { address: Ipv4Addr::new(a, b, c, d), prefix }
}

/// Closed under `public`. A listed name may lead here.
pub const PRIVATE: [Cidr; 8] = [
    block(10, 0, 0, 0, 8),
    block(100, 64, 0, 0, 10),
    block(172, 16, 0, 0, 12),
    block(192, 0, 2, 0, 24),
    block(192, 168, 0, 0, 16),
    block(198, 18, 0, 0, 15),
    block(198, 51, 100, 0, 24),
    block(203, 0, 113, 0, 24),
];

/// Closed unless listed by address, since whoever owns a name chooses what it resolves to.
pub const SPECIAL: [Cidr; 8] = [
    block(0, 0, 0, 0, 8),
    block(127, 0, 0, 0, 8),
    block(169, 254, 0, 0, 16),
    block(192, 0, 0, 0, 24),
    block(192, 88, 99, 0, 24),
    // Multicast, reserved and broadcast.
    block(224, 0, 0, 0, 3),
    // The instance services of Alibaba Cloud and Azure, which are not link-local.
    block(100, 100, 100, 200, 32),
    block(168, 63, 129, 16, 32),
];

impl Cidr {
    pub fn host(address: Ipv4Addr) -> Self {
        Self { address, prefix: 32 }
    }

    pub fn mask(self) -> Ipv4Addr {
        u32::MAX.checked_shl(32 - u32::from(self.prefix)).unwrap_or(0).into()
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        address & self.mask() == self.address
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.address) || other.contains(self.address)
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix {
            32 => write!(f, "{}", self.address),
            prefix => write!(f, "{}/{prefix}", self.address),
        }
    }
}
