//! Messages arrive in order and exactly once, wherever the connection is cut.

use std::collections::VecDeque;

use forkd_wire::{ByteBuf, GuestLink, HostLink, Lane, Received, ToGuest, ToHost};
use proptest::prelude::*;

use crate::support::*;

/// Both ends, the bytes between them, and the messages that each is still owed.
struct World {
    host: HostLink,
    guest: GuestLink,
    down: VecDeque<u8>,
    up: VecDeque<u8>,
    owed_to_guest: VecDeque<ToGuest>,
    owed_to_host: VecDeque<ToHost>,
    /// For a guest that has not yet learnt that it is a fork: what its source had sent it.
    owed_by_source: VecDeque<ToGuest>,
    session: u64,
    guest_session: u64,
    last_number: u64,
}

#[derive(Debug, Clone)]
enum Step {
    HostSends(Vec<u8>),
    GuestSends(Vec<u8>),
    HostWrites(usize),
    GuestWrites(usize),
    HostReads(usize),
    GuestReads(usize),
    /// Only so many of the bytes under way survive, and they precede those of the next connection.
    Redial {
        down: usize,
        up: usize,
        guest_notices: bool,
    },
    Farewell,
    /// A new host takes over the guest, with whatever is in its buffers.
    Fork,
}

impl World {
    fn new() -> Self {
        let (host, guest) = connected();
        Self {
            host,
            guest,
            down: VecDeque::new(),
            up: VecDeque::new(),
            owed_to_guest: VecDeque::new(),
            owed_to_host: VecDeque::new(),
            owed_by_source: VecDeque::new(),
            session: 1,
            guest_session: 1,
            last_number: 1,
        }
    }

    fn take_step(&mut self, step: Step) {
        self.last_number += 1;
        let channel = self.last_number;
        match step {
            Step::HostSends(bytes) => {
                let message = ToGuest::Data { channel, bytes: ByteBuf::from(bytes) };
                self.host.send(&message);
                self.owed_to_guest.push_back(message);
            }
            Step::GuestSends(bytes) => {
                let message =
                    ToHost::Data { channel, lane: Lane::Stdout, offset: 0, bytes: ByteBuf::from(bytes) };
                self.guest.send(&message);
                if self.guest_session == self.session {
                    self.owed_to_host.push_back(message);
                }
            }
            Step::HostWrites(most) => self.down.extend(take(&mut self.host, most)),
            Step::GuestWrites(most) => self.up.extend(take(&mut self.guest, most)),
            Step::HostReads(most) => self.host_reads(most),
            Step::GuestReads(most) => self.guest_reads(most),
            Step::Redial { down, up, guest_notices } => {
                self.down.truncate(down);
                if guest_notices {
                    self.up.truncate(up);
                    self.guest.hang_up();
                }
                self.host.dial(self.last_number, &hello(self.session));
            }
            Step::Farewell => self.host.say_farewell(),
            // Only a guest that has answered is ever captured.
            Step::Fork if self.guest_session != self.session => {}
            Step::Fork => {
                self.owed_by_source = std::mem::take(&mut self.owed_to_guest);
                self.owed_to_host.clear();
                (self.host, self.session) = (HostLink::host(), self.session + 1);
                self.host.dial(self.last_number, &hello(self.session));
            }
        }
    }

    fn host_reads(&mut self, most: usize) {
        let bytes: Vec<u8> = self.up.drain(..most.min(self.up.len())).collect();
        let (mut input, was_leaving) = (&bytes[..], !self.host.is_down());
        while let Some(received) = self.host.receive(&mut input).unwrap() {
            if let Received::Message(message) = received {
                assert_eq!(Some(message), self.owed_to_host.pop_front());
            }
        }
        assert!(!(was_leaving && self.host.is_down() && self.guest.is_up()), "a farewell was imagined");
    }

    fn guest_reads(&mut self, most: usize) {
        let bytes: Vec<u8> = self.down.drain(..most.min(self.down.len())).collect();
        let mut input = &bytes[..];
        while let Some(received) = self.guest.receive(&mut input).unwrap() {
            match received {
                Received::Greeting(hello) => {
                    if std::mem::replace(&mut self.guest_session, hello.session) != hello.session {
                        self.guest.forget_session();
                    }
                    self.guest.answer(&welcome()).unwrap();
                }
                Received::Message(message) if self.guest_session == self.session => {
                    assert_eq!(Some(message), self.owed_to_guest.pop_front());
                }
                Received::Message(message) => assert_eq!(Some(message), self.owed_by_source.pop_front()),
            }
        }
    }

    fn run_until_quiet(&mut self) {
        while self.down.len() + self.up.len() + self.host.outgoing().len() + self.guest.outgoing().len() > 0 {
            let steps = [Step::HostWrites, Step::GuestReads, Step::GuestWrites, Step::HostReads];
            steps.into_iter().for_each(|step| self.take_step(step(usize::MAX)));
        }
    }

    fn redial(&mut self) {
        self.take_step(Step::Redial { down: 0, up: 0, guest_notices: true });
        self.run_until_quiet();
    }

    fn is_settled(&self) -> bool {
        self.owed_to_guest.is_empty() && self.owed_to_host.is_empty()
    }
}

fn step() -> impl Strategy<Value = Step> {
    // Rich in the bytes that mark frames.
    let byte = prop::sample::select(&[0xf5, 0xf5, 0, 1, 2, b'x'][..]);
    let bytes = prop_oneof![20 => prop::collection::vec(byte, 0..24), 1 => Just(vec![b'x'; 20_000])];
    let count = || prop_oneof![0..40usize, 0..200usize, Just(usize::MAX)];
    prop_oneof![
        4 => bytes.clone().prop_map(Step::HostSends),
        4 => bytes.prop_map(Step::GuestSends),
        8 => count().prop_map(Step::HostWrites),
        8 => count().prop_map(Step::GuestWrites),
        8 => count().prop_map(Step::HostReads),
        8 => count().prop_map(Step::GuestReads),
        2 => (count(), count(), any::<bool>())
            .prop_map(|(down, up, guest_notices)| Step::Redial { down, up, guest_notices }),
        1 => Just(Step::Farewell),
        1 => Just(Step::Fork),
    ]
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn every_message_arrives_once_through_cuts_farewells_and_forks(steps in prop::collection::vec(step(), 0..200)) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take_step(step));
        world.redial();
        prop_assert!(world.is_settled());
        // The next greetings acknowledge all of it.
        world.redial();
        prop_assert_eq!((world.host.backlog(), world.guest.backlog()), (0, 0));
    }
}

#[test]
fn a_cut_at_each_byte_in_each_direction_loses_nothing() {
    for (down, up) in (0..64).flat_map(|down| (0..64).map(move |up| (down, up))) {
        let mut world = World::new();
        for bytes in [vec![0xf5, 2, 0xf5, 0xf5, 1], vec![], vec![0xf5]] {
            world.take_step(Step::HostSends(bytes.clone()));
            world.take_step(Step::GuestSends(bytes));
        }
        assert!(world.host.outgoing().len().max(world.guest.outgoing().len()) < 64);
        for step in
            [Step::HostWrites(down), Step::GuestWrites(up), Step::GuestReads(down), Step::HostReads(up)]
        {
            world.take_step(step);
        }
        world.redial();
        assert!(world.is_settled(), "cut at {down} and {up}");
    }
}

#[test]
fn a_farewell_delivers_all_before_it_and_nothing_after() {
    let mut world = World::new();
    for step in [Step::HostSends(vec![1]), Step::GuestSends(vec![2]), Step::Farewell] {
        world.take_step(step);
    }
    // The host gives up only on a connection that is dialling.
    assert!(!world.host.is_up() && !world.host.is_down() && !world.host.is_dialling());
    world.run_until_quiet();
    assert!(world.is_settled() && world.host.is_down() && world.guest.is_down());

    world.take_step(Step::HostSends(vec![3]));
    world.take_step(Step::GuestSends(vec![4]));
    assert!(world.host.outgoing().is_empty() && world.guest.outgoing().is_empty());
    world.redial();
    assert!(world.is_settled());
}

#[test]
fn one_way_traffic_is_acknowledged() {
    let mut world = World::new();
    for _ in 0..1000 {
        world.take_step(Step::GuestSends(vec![0; 1000]));
        world.run_until_quiet();
        assert!(world.guest.backlog() < 32 << 10);
    }
}
