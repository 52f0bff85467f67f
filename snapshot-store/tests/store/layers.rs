//! Sizes, depth and refused requests.

use forkd_store::{MAX_MEMORY_BYTES, PAGE_SIZE};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::support::*;

#[test]
fn scattered_pages_cost_under_one_percent_extra() {
    let store = Scratch::new();
    let mut writer = store.begin_layer(None, 1 << 30).unwrap();
    for number in 1..=2000 {
        writer.put(number * 100 * PAGE_SIZE, &page(number)).unwrap();
    }
    let chain = writer.commit(b"", vec![], json!(null)).unwrap();
    assert!(chain.layer_bytes() < 2000 * PAGE_SIZE * 101 / 100, "{}", chain.layer_bytes());

    let reopened = store.reopen().chain(&chain.id()).unwrap();
    assert!((1..=2000).all(|number| read_page(&reopened, number * 100) == page(number)));
    assert_eq!(store.compact(&reopened).unwrap().id(), chain.id());
}

#[test]
fn unchanged_and_zeroed_pages_take_no_space() {
    let store = Scratch::new();
    let base = layer(&store, None, &[(0, 1), (1, 2), (2, 3), (3, 0)]);
    assert_eq!(store.layer_info(&base.id()).unwrap().pages, 3);
    let child = layer(&store, Some(&base), &[(0, 1), (1, 0), (2, 3), (3, 0)]);
    assert!(child.layer_bytes() < 1024);
    assert_eq!(child.data_ranges(), [0..PAGE_SIZE, 2 * PAGE_SIZE..3 * PAGE_SIZE]);
}

#[test]
fn the_id_covers_everything_and_nothing_else() {
    let store = Scratch::new();
    let (base, blob) = (layer(&store, None, &[]), store.blob(b"kernel"));
    let id = |parent, memory, offset, seed, devices: &[u8], role, machine: u8| {
        let mut writer = store.begin_layer(parent, memory).unwrap();
        writer.put(offset, &page(seed)).unwrap();
        writer.commit(devices, vec![blob.reference(role)], json!(machine)).unwrap().id()
    };
    let original = id(None, MEMORY, 0, 1, b"a", "kernel", 1);
    assert_eq!(id(None, MEMORY, 0, 1, b"a", "kernel", 1), original);
    let variants = [
        id(Some(&base), MEMORY, 0, 1, b"a", "kernel", 1),
        id(None, 2 * MEMORY, 0, 1, b"a", "kernel", 1),
        id(None, MEMORY, PAGE_SIZE, 1, b"a", "kernel", 1),
        id(None, MEMORY, 0, 2, b"a", "kernel", 1),
        id(None, MEMORY, 0, 1, b"b", "kernel", 1),
        id(None, MEMORY, 0, 1, b"a", "root", 1),
        id(None, MEMORY, 0, 1, b"a", "kernel", 2),
    ];
    assert!(!variants.contains(&original));
}

#[test]
fn the_largest_memory_works_to_its_last_byte() {
    let store = Scratch::new();
    let last = MAX_MEMORY_BYTES - PAGE_SIZE;
    let mut writer = store.begin_layer(None, MAX_MEMORY_BYTES).unwrap();
    writer.put(last, &page(1)).unwrap();
    let chain = writer.commit(b"", vec![], json!(null)).unwrap();
    assert_eq!(read(&chain, last, PAGE).unwrap(), page(1));
    assert!(chain.is_hole(0, last) && !chain.is_hole(last, u64::MAX));
    for offset in [last + 1, u64::MAX] {
        assert_errno(read(&chain, offset, PAGE), libc::EINVAL, "outside its memory");
    }
}

#[test]
fn bad_requests_are_refused_and_leave_nothing() {
    let store = Scratch::new();
    let base = layer(&store, None, &[]);
    let before = files_in(store.dir());
    for size in [0, 100, MAX_MEMORY_BYTES + PAGE_SIZE] {
        assert_errno(store.begin_layer(None, size), libc::EINVAL, "memory size");
    }
    assert_errno(store.begin_layer(Some(&base), 2 * MEMORY), libc::EINVAL, "its parent");
    assert_errno(Scratch::new().begin_layer(Some(&base), MEMORY), libc::EINVAL, "another store");
    for (offset, len, words) in [
        (2 * PAGE_SIZE + 1, PAGE, "aligned"),
        (2 * PAGE_SIZE, 100, "aligned"),
        (PAGE_SIZE, PAGE, "previous run"),
        (MEMORY, PAGE, "outside"),
        (u64::MAX - PAGE_SIZE + 1, PAGE, "outside"),
    ] {
        let mut writer = store.begin_layer(None, MEMORY).unwrap();
        writer.put(PAGE_SIZE, &page(1)).unwrap();
        assert_errno(writer.put(offset, &page(2)[..len]), libc::EINVAL, words);
        assert_errno(writer.commit(b"", vec![], json!(null)), libc::EINVAL, "earlier write");
    }
    let writer = store.begin_layer(None, MEMORY).unwrap();
    assert_errno(writer.commit(b"", vec![], json!("x".repeat(1 << 20))), libc::EINVAL, "limit");
    assert_eq!(files_in(store.dir()), before);
}

#[test]
fn a_chain_of_a_thousand_works_on_a_small_stack() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let test = || {
        let store = Scratch::new();
        let mut seeds = [0; 64];
        let mut chain = layer(&store, None, &[]);
        for depth in 1..=1000 {
            let number = depth * 7 % PAGES;
            let seed = if depth % 5 == 0 { 0 } else { depth };
            seeds[usize::try_from(number).unwrap()] = seed;
            chain = layer(&store, Some(&chain), &[(number, seed)]);
        }
        let expected = seeds.map(page).concat();
        assert!(read_all(&chain).unwrap() == expected);
        let id = chain.id();
        assert_eq!(store.reopen().gc().unwrap().layers, 0);
        drop(chain);

        let chain = store.chain(&id).unwrap();
        assert_eq!((chain.depth(), chain.ancestors().len()), (1000, 1000));
        chain.check().unwrap();
        assert!(read_all(&chain).unwrap() == expected);
        assert_clean(&store);

        let flat = store.compact(&chain).unwrap();
        drop(chain);
        assert_eq!(store.gc().unwrap().layers, 1001);
        assert!(read_all(&flat).unwrap() == expected);
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn many_threads_read_an_unverified_chain_at_once() {
    let store = Scratch::new();
    let base = layer(&store, None, &Vec::from_iter((0..PAGES).map(|number| (number, number + 1))));
    let child = layer(&store, Some(&base), &[(5, 100), (6, 0), (40, 101)]);
    let expected = read_all(&child).unwrap();
    let cold = store.reopen().chain(&child.id()).unwrap();
    std::thread::scope(|scope| {
        for len in [1, 1000, 4096, 5000, 16384, 70000] {
            let (cold, expected) = (&cold, &expected);
            scope.spawn(move || {
                for offset in (0..expected.len() - len).step_by(3001) {
                    assert!(read(cold, offset as u64, len).unwrap() == expected[offset..offset + len]);
                }
            });
        }
    });
}
