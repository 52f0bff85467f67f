//! Links in known states, and sample traffic.

use forkd_wire::{GuestLink, Hello, HostLink, Link, Received, VERSION, Welcome};
use proptest::test_runner::{Config, RngSeed};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn hello(session: u64) -> Hello {
    Hello { version: VERSION, session, unix_nanos: 3, hostname: "h".into(), entropy: [0xf5; 32] }
}

pub fn welcome() -> Welcome {
    Welcome { version: VERSION, jobs: Vec::new(), last_started: 0 }
}

/// Takes up to `most` of the bytes that a link wants written.
pub fn take<SG: Serialize, SM: Serialize, RG: DeserializeOwned, RM: DeserializeOwned>(
    link: &mut Link<SG, SM, RG, RM>,
    most: usize,
) -> Vec<u8> {
    let bytes: Vec<u8> = link.outgoing().iter().take(most).copied().collect();
    link.wrote(bytes.len());
    bytes
}

/// Two ends that have greeted each other.
pub fn connected() -> (HostLink, GuestLink) {
    let (mut host, mut guest) = (HostLink::host(), GuestLink::guest());
    host.dial(1, &hello(1));
    assert_eq!(guest.receive(&mut &take(&mut host, usize::MAX)[..]), Ok(Some(Received::Greeting(hello(1)))));
    guest.answer(&welcome()).unwrap();
    assert_eq!(host.receive(&mut &take(&mut guest, usize::MAX)[..]), Ok(Some(Received::Greeting(welcome()))));
    (host, guest)
}
