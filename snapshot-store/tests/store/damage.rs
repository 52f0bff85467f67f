//! Layer files that have been deleted, cut short or changed.

use std::fs;

use forkd_store::{Chain, Error, PAGE_SIZE};
use serde_json::json;

use crate::support::*;

const BASE: [(u64, u64); 6] = [(0, 1), (1, 2), (2, 3), (3, 4), (8, 5), (9, 6)];
/// Where the base's page data ends.
const DATA: u64 = 6 * PAGE_SIZE;

/// A store with the tags `base`, `child` (on `base`) and `other` (unrelated).
fn family() -> (Scratch, Chain, Chain) {
    let store = Scratch::new();
    let base = layer(&store, None, &BASE);
    let child = layer(&store, Some(&base), &[(20, 7)]);
    for (tag, chain) in [("base", &base), ("child", &child), ("other", &layer(&store, None, &[]))] {
        store.create_tag(&name(tag), &tag_of(chain)).unwrap();
    }
    (store, base, child)
}

#[track_caller]
fn assert_fsck_blames(store: &Scratch, layer: &Chain, tags: &str) {
    let problems = store.fsck().unwrap().problems;
    let [problem] = &problems[..] else { panic!("{problems:?}") };
    assert!(problem.starts_with(&format!("layer {}", layer.id())), "{problem}");
    assert!(problem.ends_with(&format!("tags broken: {tags}")), "{problem}");
}

#[test]
fn a_missing_parent_is_refused_by_name() {
    let (store, base, child) = family();
    fs::remove_file(store.layer_path(&base.id())).unwrap();
    for outcome in
        [child.check(), store.chain(&child.id()).map(drop), store.reopen().chain(&child.id()).map(drop)]
    {
        assert!(matches!(assert_damage(outcome, base.id()), Error::MissingParent { .. }));
    }
    assert_fsck_blames(&store, &base, "base, child");
    let writer = store.begin_layer(Some(&base), MEMORY).unwrap();
    assert_damage(writer.commit(b"", vec![], json!(null)), base.id());
}

#[test]
fn a_layer_of_the_wrong_length_is_refused_by_name() {
    let (store, base, child) = family();
    let whole = base.layer_bytes();
    for len in [whole + 1, whole - 1, whole - 16, DATA, PAGE_SIZE, 15, 0] {
        open_to_damage(&store.layer_path(&base.id())).set_len(len).unwrap();
        assert_damage(child.check(), base.id());
        assert_damage(store.chain(&child.id()), base.id());
        assert_damage(store.reopen().chain(&child.id()), base.id());
        assert_damage(store.layer_info(&base.id()), base.id());
        assert_fsck_blames(&store, &base, "base, child");
    }
    assert_damage(read_all(&child), base.id());
}

#[test]
fn something_else_in_a_layers_place_is_refused_by_name() {
    let (store, base, child) = family();
    let path = store.layer_path(&base.id());
    let without_first_page = fs::read(&path).unwrap().split_off(PAGE);
    for contents in [without_first_page, fs::read(store.layer_path(&child.id())).unwrap()] {
        fs::write(&path, contents).unwrap();
        assert_damage(child.check(), base.id());
    }
    fs::remove_file(&path).unwrap();
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_damage(child.check(), base.id());
}

#[test]
fn every_byte_after_the_pages_is_protected() {
    let (store, base, _) = family();
    let path = store.layer_path(&base.id());
    let other = store.reopen();
    for offset in DATA..base.layer_bytes() {
        flip(&path, offset);
        assert_damage(other.chain(&base.id()).and_then(|chain| chain.device_state()), base.id());
        flip(&path, offset);
    }
    assert_eq!(other.chain(&base.id()).unwrap().device_state().unwrap(), b"devices");
}

#[test]
fn a_bad_chunk_fails_only_the_reads_that_need_it() {
    let (store, base, child) = family();
    flip(&store.layer_path(&base.id()), 2 * PAGE_SIZE + 7);
    let cold = store.reopen().chain(&child.id()).unwrap();
    for (offset, len) in [(0, 1), (2 * PAGE_SIZE, PAGE), (0, 4 * PAGE), (100, 30 * PAGE)] {
        let mut buffer = vec![0xee; len];
        assert_damage(cold.read_at(offset, &mut buffer), base.id());
        assert!(buffer.iter().all(|&byte| byte == 0));
    }
    assert_eq!((read_page(&cold, 9), read_page(&cold, 20)), (page(6), page(7)));
    assert_damage(store.compact(&cold), base.id());
    assert_fsck_blames(&store, &base, "base, child");
}

#[test]
fn damage_after_a_verified_read_is_still_caught() {
    let (store, base, child) = family();
    let path = store.layer_path(&base.id());
    for chain in [store.reopen().chain(&child.id()).unwrap(), child] {
        let expected = read_all(&chain).unwrap();
        for offset in (0..DATA).step_by(1021) {
            flip(&path, offset);
            assert_damage(read_all(&chain), base.id());
            flip(&path, offset);
            assert!(read_all(&chain).unwrap() == expected);
        }
    }
}

#[test]
fn check_tells_a_rewritten_file_from_a_touched_one() {
    let (store, base, child) = family();
    let path = store.layer_path(&base.id());
    flip(&path, 0);
    assert_damage(child.check(), base.id());
    assert_damage(child.check(), base.id());
    flip(&path, 0);
    open_to_damage(&path).set_modified(std::time::UNIX_EPOCH).unwrap();
    child.check().unwrap();
}

#[test]
fn writing_a_layer_again_heals_it_for_open_chains() {
    let (store, base, child) = family();
    let expected = read_all(&child).unwrap();
    flip(&store.layer_path(&base.id()), 0);
    assert_damage(child.check(), base.id());
    assert_eq!(layer(&store.reopen(), None, &BASE).id(), base.id());
    child.check().unwrap();
    assert!(read_all(&child).unwrap() == expected);
    assert_clean(&store);
}

#[test]
fn a_page_whose_parent_copy_is_damaged_is_stored_again() {
    let (store, base, _) = family();
    flip(&store.layer_path(&base.id()), 0);
    assert_eq!(read_page(&layer(&store, Some(&base), &[(0, 1)]), 0), page(1));
}

#[test]
fn gc_keeps_everything_while_a_needed_manifest_is_unreadable() {
    let (store, base, child) = family();
    let id = child.id();
    flip(&store.layer_path(&id), child.layer_bytes() - 20);
    store.remove_tag(&name("base")).unwrap();
    drop((base, child));
    let report = store.gc().unwrap();
    assert_eq!(report.layers, 0);
    assert!(report.unreadable[0].contains(&id.to_string()) && report.unreadable[0].contains("tag child"));

    store.remove_tag(&name("child")).unwrap();
    let report = store.gc().unwrap();
    assert_eq!((report.layers, report.unreadable), (2, vec![]));
    assert_clean(&store);
}
