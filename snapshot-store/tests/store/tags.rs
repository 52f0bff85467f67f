//! Tags, where the model does not reach: races, limits and damage.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread;

use forkd_store::{Digest, Tag};
use serde_json::json;

use crate::support::*;

#[test]
fn one_of_many_racing_creators_wins() {
    let store = Scratch::new();
    let base = layer(&store, None, &[]);
    let winners: Vec<Tag> = thread::scope(|scope| {
        let create = |number| {
            let (store, tag) = (store.reopen(), Tag { meta: json!(number), ..tag_of(&base) });
            scope.spawn(move || match store.create_tag(&name("t"), &tag) {
                Ok(()) => Some(tag),
                refused => {
                    assert_errno(refused, libc::EEXIST, "tag t");
                    None
                }
            })
        };
        let threads: Vec<_> = (0..8).map(create).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(winners, [store.tag(&name("t")).unwrap().unwrap()]);
    assert_eq!(fs::metadata(store.dir().join("tags/t")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(files_in(&store.dir().join("tmp")), []);
}

#[test]
fn updates_lose_neither_each_other_nor_a_replacement() {
    let store = Scratch::new();
    let (old, new) = (layer(&store, None, &[]), layer(&store, None, &[(0, 1)]));
    for tag in ["counted", "replaced", "removed"] {
        store.create_tag(&name(tag), &tag_of(&old)).unwrap();
    }
    let bump = |tag: &mut Tag| tag.created_unix_ms += 1;
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..10 {
                    edit_tag(&store, &name("counted"), bump).unwrap();
                    edit_tag(&store, &name("replaced"), bump).unwrap();
                    if let Err(error) = edit_tag(&store, &name("removed"), bump) {
                        assert_eq!(error.errno(), libc::ENOENT);
                    }
                }
            });
        }
        store.replace_tag(&name("replaced"), &tag_of(&new)).unwrap();
        store.remove_tag(&name("removed")).unwrap();
    });
    assert_eq!(store.tag(&name("counted")).unwrap().unwrap().created_unix_ms, 41);
    assert_eq!(store.tag(&name("replaced")).unwrap().unwrap().layer, new.id());
    assert_eq!(store.tag(&name("removed")).unwrap(), None);
}

#[test]
fn a_tag_that_could_not_be_used_is_not_written() {
    let store = Scratch::new();
    let base = layer(&store, None, &[]);
    let absent = Digest::of(b"no such layer");
    assert_damage(store.create_tag(&name("t"), &Tag { layer: absent, ..tag_of(&base) }), absent);
    let nested = (0..200).fold(json!(0), |inner, _| json!([inner]));
    for meta in [nested, json!("x".repeat(5 << 20))] {
        assert_errno(store.create_tag(&name("t"), &Tag { meta, ..tag_of(&base) }), libc::EINVAL, "tag t");
    }
    assert_eq!(store.tags().unwrap(), []);
}

#[test]
fn a_damaged_tag_is_listed_stops_gc_and_can_be_removed() {
    let store = Scratch::new();
    store.create_tag(&name("t"), &tag_of(&layer(&store, None, &[(0, 1)]))).unwrap();
    let path = store.dir().join("tags/t");
    for offset in 0..fs::metadata(&path).unwrap().len() {
        flip(&path, offset);
        assert_damage(store.tag(&name("t")), "tag t");
        flip(&path, offset);
    }
    for len in [1 << 40, 10, 0] {
        open_to_damage(&path).set_len(len).unwrap();
        assert_damage(store.tag(&name("t")), "tag t");
    }
    assert_eq!(store.tags().unwrap(), [name("t")]);
    assert!(store.fsck().unwrap().problems[0].starts_with("tag t is damaged"));
    let report = store.gc().unwrap();
    assert_eq!(report.layers, 0);
    assert!(report.unreadable[0].starts_with("tag t is damaged"));

    store.remove_tag(&name("t")).unwrap();
    assert_eq!(store.gc().unwrap().layers, 1);
}
