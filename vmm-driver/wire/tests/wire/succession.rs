//! A host that has lost its state takes the link up again.

use forkd_wire::{ByteBuf, GuestLink, HostLink, Lane, Received, ToGuest, ToHost};
use proptest::prelude::*;

use crate::support::*;

/// Messages are told apart by their channel, which counts up in each direction.
struct World {
    host: HostLink,
    guest: GuestLink,
    /// A serial port keeps the bytes under way when its host dies.
    down: Vec<u8>,
    up: Vec<u8>,
    sent_down: u64,
    sent_up: u64,
    guest_got: Vec<u64>,
    /// The last message that this host has had, and that any host has.
    host_got: Option<u64>,
    recorded: u64,
    /// How many messages had been sent down when this host began.
    inherited: u64,
    nonce: u64,
}

#[derive(Debug, Clone)]
enum Step {
    HostSends,
    GuestSends(usize),
    Down { written: usize, read: usize },
    Up { written: usize, read: usize },
    Redial,
    Succeed { cut: bool },
}

impl World {
    fn new() -> Self {
        let (host, guest) = connected();
        Self {
            host,
            guest,
            down: Vec::new(),
            up: Vec::new(),
            sent_down: 0,
            sent_up: 0,
            guest_got: Vec::new(),
            host_got: None,
            recorded: 0,
            inherited: 0,
            nonce: 1,
        }
    }

    fn take_step(&mut self, step: Step) {
        match step {
            Step::HostSends if self.host.is_up() => {
                self.sent_down += 1;
                self.host.send(&ToGuest::End { channel: self.sent_down });
            }
            Step::HostSends => {}
            Step::GuestSends(len) => {
                self.sent_up += 1;
                let bytes = ByteBuf::from(vec![0xf5; len]);
                self.guest.send(&ToHost::Data {
                    channel: self.sent_up,
                    lane: Lane::Stdout,
                    offset: 0,
                    bytes,
                });
            }
            Step::Down { written, read } => {
                self.down.extend(take(&mut self.host, written));
                self.guest_reads(read);
            }
            Step::Up { written, read } => {
                self.up.extend(take(&mut self.guest, written));
                self.host_reads(read);
            }
            Step::Redial => {
                self.nonce += 1;
                self.host.dial(self.nonce, &hello(1));
            }
            Step::Succeed { cut } => {
                if cut {
                    (self.down, self.up) = Default::default();
                    self.guest.hang_up();
                }
                (self.host, self.host_got, self.inherited) = (HostLink::successor(), None, self.sent_down);
                self.take_step(Step::Redial);
            }
        }
    }

    fn guest_reads(&mut self, most: usize) {
        let bytes: Vec<u8> = self.down.drain(..most.min(self.down.len())).collect();
        let mut input = &bytes[..];
        while let Some(received) = self.guest.receive(&mut input).unwrap() {
            match received {
                Received::Greeting(_) => self.guest.answer(&welcome()).unwrap(),
                Received::Message(ToGuest::End { channel }) => self.guest_got.push(channel),
                Received::Message(other) => panic!("{other:?} was never sent"),
            }
        }
    }

    fn host_reads(&mut self, most: usize) {
        let bytes: Vec<u8> = self.up.drain(..most.min(self.up.len())).collect();
        let mut input = &bytes[..];
        while let Some(received) = self.host.receive(&mut input).unwrap() {
            if let Received::Message(ToHost::Data { channel, .. }) = received {
                assert!(channel <= self.recorded + 1, "a message was skipped");
                assert!(self.host_got.replace(channel).is_none_or(|last| channel == last + 1));
                self.recorded = self.recorded.max(channel);
            }
        }
    }

    fn run_until_quiet(&mut self) {
        while self.down.len() + self.up.len() + self.host.outgoing().len() + self.guest.outgoing().len() > 0 {
            self.take_step(Step::Down { written: usize::MAX, read: usize::MAX });
            self.take_step(Step::Up { written: usize::MAX, read: usize::MAX });
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    let count = || prop_oneof![0..40usize, Just(usize::MAX), Just(usize::MAX)];
    prop_oneof![
        4 => Just(Step::HostSends),
        4 => prop_oneof![10 => 0..8usize, 1 => Just(20_000)].prop_map(Step::GuestSends),
        8 => (count(), count()).prop_map(|(written, read)| Step::Down { written, read }),
        8 => (count(), count()).prop_map(|(written, read)| Step::Up { written, read }),
        1 => Just(Step::Redial),
        2 => any::<bool>().prop_map(|cut| Step::Succeed { cut }),
    ]
}

proptest! {
    #![proptest_config(seeded(1000))]

    /// What a dead host had sent may be lost, but nothing arrives twice.
    #[test]
    fn successors_miss_nothing_and_repeat_nothing(steps in prop::collection::vec(step(), 0..120)) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take_step(step));
        world.run_until_quiet();
        world.take_step(Step::HostSends);
        world.take_step(Step::GuestSends(0));
        world.run_until_quiet();
        prop_assert_eq!(world.recorded, world.sent_up);
        prop_assert!(world.guest_got.is_sorted_by(|earlier, later| earlier < later));
        prop_assert!(world.guest_got.ends_with(&Vec::from_iter(world.inherited + 1..=world.sent_down)));
        world.take_step(Step::Redial);
        world.run_until_quiet();
        prop_assert_eq!((world.host.backlog(), world.guest.backlog()), (0, 0));
    }
}
