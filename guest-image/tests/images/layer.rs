//! Layers from a guest's untrusted tar stream.

use std::fs;
use std::io::{self, Read};

use tar::{EntryType, Header};

use crate::support::*;

#[test]
fn an_overlay_upper_directory_keeps_its_whiteouts_and_attributes() {
    let scratch = Scratch::new();
    let archive = Archive::new()
        .add(EntryType::Directory, "opaque", &[("SCHILY.xattr.trusted.overlay.opaque", b"y")], b"", |_| {})
        .add(EntryType::Regular, "acl", &[("SCHILY.xattr.system.posix_acl_access", b"x")], b"", |_| {})
        .device(EntryType::Char, "gone", 0, 0)
        .link(EntryType::Link, "gone-too", "gone")
        .file("opaque/new", "text");
    let layer = scratch.cache.layer_from(&mut &archive.bytes()[..]).unwrap();

    let files = list(&layer);
    assert_eq!((&*files["gone"], &*files["gone-too"]), ("crw-r--r-- 0/0 0,0", "crw-r--r-- 0/0 0,0"));
    assert_eq!(cat(&layer, "opaque/new"), b"text");
    // Only root could extract it, so look for squashfs's own record: namespace, name and value.
    let record = b"\x01\0\x0e\0overlay.opaque\x01\0\0\0y";
    assert!(fs::read(&layer).unwrap().windows(record.len()).any(|window| window == record));

    drop(layer);
    scratch.assert_cache_is_empty();
}

#[test]
fn a_layer_may_be_empty_and_reading_stops_at_its_end() {
    let scratch = Scratch::new();
    let stream = [&Archive::new().bytes()[..], b"more"].concat();
    let mut stream = &stream[..];
    let layer = scratch.cache.layer_from(&mut stream).unwrap();
    assert_eq!(Vec::from_iter(list(&layer)), [("".into(), "drwxr-xr-x 0/0".into())]);
    assert_eq!(stream, b"more");
}

#[test]
fn the_longest_names_and_attributes_that_linux_allows_are_stored() {
    let scratch = Scratch::new();
    let (deep, target, value) = ("d/".repeat(2047) + "f", "t".repeat(4095), vec![b'v'; 65536]);
    let archive = Archive::new()
        .add(EntryType::Regular, &deep, &[("SCHILY.xattr.user.big", &value)], b"text", |_| {})
        .link(EntryType::Link, "hard", &deep)
        .link(EntryType::Symlink, "soft", &target);
    let layer = scratch.cache.layer_from(&mut &archive.bytes()[..]).unwrap();
    assert_eq!(cat(&layer, "hard"), b"text");
    assert_eq!(list(&layer)["soft"], format!("lrwxrwxrwx 0/0 {target}"));
}

#[test]
fn malformed_members_are_refused_with_their_cause() {
    let scratch = Scratch::new();
    let new = Archive::new;
    let with =
        |records: &[(&str, &[u8])], data: &[u8]| new().add(EntryType::Regular, "a", records, data, |_| {});
    let sparse = |size: &str, map: &str| {
        let records = [("GNU.sparse.major", &b"1"[..]), ("GNU.sparse.realsize", size.as_bytes())];
        with(&records, format!("{map:\0<512}").as_bytes())
    };
    for (archive, cause) in [
        (new().file("../a", ""), "contains `..`"),
        (new().file("a/../../b", ""), "contains `..`"),
        (new().file("a\0b", ""), "NUL"),
        (new().file(".", ""), "root is not a directory"),
        (new().file(&"n".repeat(256), ""), "too long"),
        (new().file(&"d/".repeat(3000), ""), "too long"),
        (new().link(EntryType::Symlink, "a", "/tmp").file("a/b", ""), "not a directory"),
        (new().link(EntryType::Symlink, "a", ""), "target is empty"),
        (new().link(EntryType::Link, "a", "../b"), "contains `..`"),
        (new().link(EntryType::Link, "a", "/etc/passwd"), "not an earlier file"),
        (new().file("d/f", "").link(EntryType::Link, "a", "d"), "not an earlier file"),
        (new().device(EntryType::Char, "a", 4096, 0), "out of range"),
        (new().add(EntryType::new(b'V'), "a", &[], b"", |_| {}), "unknown member type"),
        (with(&[("uid", b"4294967296")], b""), "bad pax uid"),
        (with(&[("size", b"18446744073709551615")], b""), "more than 64 GiB"),
        (with(&[("size", b"100000")], b""), "truncated"),
        (with(&[("SCHILY.xattr.user.a", &[0; 65537])], b""), "too long"),
        (sparse("1000000000000000", "0\n"), "more than 64 GiB"),
        (sparse("10", "1\n11\n0\n"), "sparse map"),
        (sparse("10", "2\n5\n0\n4\n0\n"), "sparse map"),
        (sparse("10", "1\n0\n5\n"), "sparse map"),
    ] {
        assert_contains(scratch.cache.layer_from(&mut &archive.bytes()[..]).expect_err(cause), cause);
    }
    scratch.assert_cache_is_empty();
}

#[test]
fn an_endless_extension_header_is_not_buffered() {
    let scratch = Scratch::new();
    for kind in [EntryType::XHeader, EntryType::XGlobalHeader, EntryType::GNULongName, EntryType::GNULongLink]
    {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(1 << 60);
        header.set_cksum();
        let mut stream = header.as_bytes().chain(io::repeat(b'a'));
        assert_contains(scratch.cache.layer_from(&mut stream).unwrap_err(), "extension headers");
    }
}

#[test]
fn errors_do_not_pass_terminal_escapes_on() {
    let archive = Archive::new().file("\x1b[2J/../a", "").bytes();
    let error = Scratch::new().cache.layer_from(&mut &archive[..]).unwrap_err().to_string();
    assert!(!error.contains(char::is_control), "{error:?}");
}
