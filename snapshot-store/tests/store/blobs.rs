//! Importing, verifying and collecting blobs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use forkd_store::Digest;
use serde_json::json;

use crate::support::*;

#[test]
fn an_import_is_a_copy_made_once() {
    let store = Scratch::new();
    let contents = page(1).repeat(100);
    let blob = store.blob(&contents);
    assert_eq!(blob.digest(), Digest::of(&contents));
    let path = store.blob_path(&blob.digest());
    let inode = fs::metadata(&path).unwrap().ino();

    // This overwrites the first import's source, with a file of the same size.
    assert_ne!(store.blob(&page(2).repeat(100)).digest(), blob.digest());
    assert!(fs::read(&path).unwrap() == contents);
    store.blob(&contents);
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
}

#[test]
fn only_a_regular_file_can_be_imported() {
    let store = Scratch::new();
    let fifo = store.temp.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_errno(store.import_blob(&fifo), libc::EINVAL, "not a regular file");
    assert_errno(store.import_blob(store.temp.path()), libc::EINVAL, "not a regular file");
    assert_errno(store.import_blob(&store.temp.path().join("absent")), libc::ENOENT, "absent");
}

#[test]
fn damage_is_noticed_and_another_import_heals_it() {
    let damages: [fn(&std::path::Path); 3] = [
        |path| flip(path, 100),
        |path| open_to_damage(path).set_len(100).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for damage in damages {
        let store = Scratch::new();
        let kernel = store.blob(&page(1)).reference("kernel");
        let chain = layer_with(&store, None, &[], vec![kernel.clone()]);
        store.create_tag(&name("base"), &tag_of(&chain)).unwrap();
        store.verify_blob(&kernel).unwrap();

        damage(&store.blob_path(&kernel.digest));
        assert_damage(chain.check(), kernel.digest);
        assert_damage(store.verify_blob(&kernel), kernel.digest);
        assert_damage(store.reopen().verify_blob(&kernel), kernel.digest);
        let [problem] = &store.fsck().unwrap().problems[..] else { panic!("expected one problem") };
        assert!(problem.contains(&kernel.digest.to_string()) && problem.ends_with(": base"), "{problem}");

        store.blob(&page(1));
        chain.check().unwrap();
        store.verify_blob(&kernel).unwrap();
        assert_clean(&store);
    }
}

#[test]
fn check_repeats_what_verification_found() {
    let store = Scratch::new();
    let kernel = store.blob(&page(1)).reference("kernel");
    let id = layer_with(&store, None, &[], vec![kernel.clone()]).id();
    flip(&store.blob_path(&kernel.digest), 0);
    let chain = store.chain(&id).unwrap();
    assert_damage(store.verify_blob(&kernel), kernel.digest);
    assert_damage(chain.check(), kernel.digest);
}

#[test]
fn a_blob_lives_while_its_handle_or_a_needed_layer_does() {
    let store = Scratch::new();
    let collect = || store.reopen().gc().unwrap();
    let blob = store.blob(b"root image");
    assert_eq!(collect().blobs, 0);
    let root = blob.reference("root");
    let chain = layer_with(&store, None, &[], vec![root.clone()]);
    drop(blob);
    assert_eq!(collect().blobs, 0);
    let bytes = chain.layer_bytes() + root.bytes;
    drop(chain);
    let report = collect();
    assert_eq!((report.layers, report.blobs, report.bytes), (1, 1, bytes));

    let before = files_in(store.dir());
    let writer = store.begin_layer(None, MEMORY).unwrap();
    assert_damage(writer.commit(b"", vec![root.clone()], json!(null)), root.digest);
    assert_eq!(files_in(store.dir()), before);
}
