//! What names resolved to for one guest, and so which addresses are open.
//!
//! Names that are not listed are remembered too: when `public` is narrowed to a list, connections to
//! the names on it go on.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::Policy;
use crate::policy::ranges::SPECIAL;

/// An address counts once for each port that it is open on, and once if it is closed.
const CAPACITY: usize = 2048;

/// An address, and its port unless all are open.
pub type Opening = (Ipv4Addr, Option<u16>);

/// Oldest first.
#[derive(Default, Clone)]
pub struct Resolved(Vec<Record>);

#[derive(Clone)]
struct Record {
    name: Arc<str>,
    address: Ipv4Addr,
    ports: Arc<[Option<u16>]>,
}

impl Resolved {
    pub fn learn(&mut self, policy: &Policy, name: &str, addresses: &[Ipv4Addr]) {
        let (name, ports): (Arc<str>, Arc<[_]>) = (name.into(), policy.ports_of(name).into());
        self.0.retain(|record| record.name != name || !addresses.contains(&record.address));
        let ordinary =
            addresses.iter().filter(|&&address| !SPECIAL.iter().any(|block| block.contains(address)));
        self.0.extend(ordinary.map(|&address| Record { name: name.clone(), address, ports: ports.clone() }));
        self.trim();
    }

    pub fn apply(&mut self, policy: &Policy) {
        for record in &mut self.0 {
            record.ports = policy.ports_of(&record.name).into();
        }
        self.trim();
    }

    pub fn openings(&self) -> BTreeSet<Opening> {
        self.0.iter().flat_map(|record| record.ports.iter().map(|&port| (record.address, port))).collect()
    }

    /// Forgets the oldest, and closed addresses before open ones.
    fn trim(&mut self) {
        let weight = |record: &Record| record.ports.len().max(1);
        let mut total: usize = self.0.iter().map(weight).sum();
        for spare_open in [true, false] {
            self.0.retain(|record| {
                let keep = total <= CAPACITY || spare_open && !record.ports.is_empty();
                total -= if keep { 0 } else { weight(record) };
                keep
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIRROR: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

    #[test]
    fn a_name_opens_what_the_policy_of_the_moment_lists() {
        let mut resolved = Resolved::default();
        resolved.learn(
            &Policy::public(),
            "a.test",
            &[MIRROR, Ipv4Addr::new(169, 254, 1, 1), Ipv4Addr::LOCALHOST],
        );
        assert!(resolved.openings().is_empty());
        resolved.apply(&"allow *.test:80 a.test:443 b.test".parse().unwrap());
        assert_eq!(resolved.openings(), [(MIRROR, Some(80)), (MIRROR, Some(443))].into());
        resolved.apply(&Policy::default());
        assert!(resolved.openings().is_empty());
    }

    #[test]
    fn a_flood_of_names_is_bounded_and_unlisted_ones_close_nothing() {
        let policy = "public allow mirror *.listed".parse().unwrap();
        let mut resolved = Resolved::default();
        resolved.learn(&policy, "mirror", &[MIRROR]);
        for (suffix, mirror_stays) in [("other", true), ("listed", false)] {
            for number in 0..3000 {
                resolved.learn(&policy, &format!("{number}.{suffix}"), &[(11 << 24 | number).into()]);
            }
            assert_eq!(resolved.0.len(), CAPACITY);
            assert_eq!(resolved.openings().contains(&(MIRROR, None)), mirror_stays);
        }
    }
}
