//! Nothing that a guest sends panics the host's parser, or makes it hold much memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use forkd_wire::{HostLink, LinkError, MAX_CHUNK, Received, ToGuest, ToHost};
use proptest::prelude::*;

use crate::encoding::to_host;
use crate::support::*;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (now, peak) = HELD.get();
    HELD.set((now + change, peak.max(now + change)));
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Feeds the host all of `input`, through any errors, and gives the most memory that this took.
fn peak_memory(host: &mut HostLink, mut input: &[u8]) -> usize {
    HELD.set((0, 0));
    while !input.is_empty() {
        let _ = host.receive(&mut input);
        take(host, usize::MAX);
    }
    HELD.get().1.unsigned_abs()
}

fn frame(body: &[u8]) -> Vec<u8> {
    let escaped = body.iter().flat_map(|byte| if *byte == 0xf5 { vec![0xf5, 0] } else { vec![*byte] });
    [0xf5, 1].into_iter().chain(escaped).chain([0xf5, 2]).collect()
}

fn receive(body: &[u8]) -> Result<Option<Received<forkd_wire::Welcome, ToHost>>, LinkError> {
    connected().0.receive(&mut &frame(body)[..])
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn arbitrary_frames_are_harmless(
        bodies in prop::collection::vec(prop::collection::vec(prop_oneof![0..8u8, Just(0xff), any::<u8>()], 0..40), 0..8),
        garbage in prop::collection::vec(prop_oneof![0..3u8, Just(0xf5), any::<u8>()], 0..100),
        dialling: bool,
    ) {
        let (mut host, _) = connected();
        if dialling {
            host.dial(0, &hello(1));
        }
        let input: Vec<u8> = bodies.iter().flat_map(|body| frame(body)).chain(garbage).collect();
        prop_assert!(peak_memory(&mut host, &input) < 64 << 10);
    }

    #[test]
    fn mutated_traffic_is_harmless(changes in prop::collection::vec(any::<(prop::sample::Index, u8, u8)>(), 1..6)) {
        let (mut host, mut guest) = connected();
        to_host().iter().for_each(|(message, _)| guest.send(message));
        let mut input = take(&mut guest, usize::MAX);
        for (place, how, byte) in changes {
            let at = place.index(input.len());
            match how % 4 {
                0 => input[at] = byte,
                1 => drop(input.remove(at)),
                2 => input.insert(at, byte),
                // The start of a huge length.
                _ => drop(input.splice(at..at, [0xff; 4])),
            }
        }
        prop_assert!(peak_memory(&mut host, &input) < 64 << 10);
    }
}

#[test]
fn an_endless_frame_is_refused_and_not_kept() {
    let endless = [&[0xf5, 1][..], &vec![b'x'; 64 * MAX_CHUNK]].concat();
    let (mut host, _) = connected();
    assert!(
        endless
            .chunks(4096)
            .any(|mut part| matches!(host.receive(&mut part), Err(LinkError::Oversized { .. })))
    );
    assert!(peak_memory(&mut connected().0, &endless) < 8 * MAX_CHUNK);
}

#[test]
fn the_densest_frame_expands_within_bounds() {
    let (mut host, mut guest) = connected();
    // One byte each on the wire.
    guest.send(&ToHost::Ready { problems: vec![String::new(); 2 * MAX_CHUNK - 16] });
    let peak = peak_memory(&mut host, &take(&mut guest, usize::MAX));
    assert!((1 << 20..32 << 20).contains(&peak), "{peak}");
}

#[test]
fn each_breach_is_named() {
    assert!(matches!(receive(&[9]), Err(LinkError::Malformed(_))));
    assert_eq!(receive(&[1, 5, 0, 2, 1]), Err(LinkError::OutOfOrder { expected: 0, got: 5 }));
    assert_eq!(receive(&[1, 0, 3, 2, 1]), Err(LinkError::FalseAck { acknowledged: 3, sent: 0 }));
    assert_eq!(receive(&[2, 1]), Err(LinkError::FalseAck { acknowledged: 1, sent: 0 }));
}

#[test]
fn unasked_greetings_and_farewells_make_the_host_send_nothing() {
    let (mut host, _) = connected();
    host.send(&ToGuest::End { channel: 1 });
    take(&mut host, usize::MAX);
    let input = [frame(&[0, 1, 0, 1, 0, 0]), frame(&[3])].concat().repeat(100);
    assert_eq!(host.receive(&mut &input[..]), Ok(None));
    assert!(host.is_up() && host.outgoing().is_empty());
}
