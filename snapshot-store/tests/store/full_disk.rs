//! The store on a small tmpfs, in a mount namespace that the test makes.

use std::fs;
use std::path::Path;
use std::process::Command;

use forkd_store::{Chain, PAGE_SIZE, Result, Store};
use serde_json::json;

use crate::support::*;

#[test]
fn a_full_disk_gives_enospc_harms_nothing_and_can_be_emptied() {
    if let Some(dir) = helper_dir() {
        return fill_and_recover(&dir);
    }
    let temp = tempfile::tempdir().unwrap();
    let unshare = ["unshare", "--map-root-user", "--mount", "--propagation=private"];
    let output = helper(&unshare, temp.path()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "this test needs root or user namespaces; its helper said:\n{report}");
    assert!(temp.path().join("finished").exists());
}

fn large_layer(store: &Store, pages: u64) -> Result<Chain> {
    let mut writer = store.begin_layer(None, 1 << 30)?;
    (1..=pages).try_for_each(|number| writer.put(number * PAGE_SIZE, &page(number)))?;
    writer.commit(b"", vec![], json!(null))
}

fn fill_and_recover(dir: &Path) {
    let disk = dir.join("disk");
    fs::create_dir(&disk).unwrap();
    let mount = Command::new("mount").args(["-t", "tmpfs", "-o", "size=1m", "tmpfs"]).arg(&disk).status();
    assert!(mount.unwrap().success());
    let image = dir.join("image");
    fs::write(&image, page(1).repeat(100)).unwrap();

    let store = Store::open(&disk.join("store")).unwrap();
    let base = layer(&store, None, &[(0, 1)]);
    store.create_tag(&name("base"), &tag_of(&base)).unwrap();
    store.create_tag(&name("large"), &tag_of(&large_layer(&store, 200).unwrap())).unwrap();
    let before = (files_in(store.dir()), store.free_bytes().unwrap());
    assert_errno(large_layer(&store, 150), libc::ENOSPC, "No space left");
    assert_errno(store.import_blob(&image), libc::ENOSPC, "No space left");
    assert_eq!((files_in(store.dir()), store.free_bytes().unwrap()), before);

    fs::write(disk.join("ballast"), vec![1; 1 << 20]).unwrap_err();
    let store = Store::open(store.dir()).unwrap();
    assert_eq!(store.free_bytes().unwrap(), 0);
    assert_errno(large_layer(&store, 1), libc::ENOSPC, "layer");
    assert_errno(store.compact(&base), libc::ENOSPC, "layer");
    assert_errno(store.create_tag(&name("new"), &tag_of(&base)), libc::ENOSPC, "tag new");
    assert_errno(store.replace_tag(&name("large"), &tag_of(&base)), libc::ENOSPC, "tag large");
    assert_errno(edit_tag(&store, &name("base"), |tag| tag.meta = json!(1)), libc::ENOSPC, "tag base");
    assert_eq!(files_in(store.dir()), before.0);
    assert_eq!(store.tag(&name("base")).unwrap(), Some(tag_of(&base)));
    assert_eq!(read_page(&store.chain(&base.id()).unwrap(), 0), page(1));
    assert_clean(&store);

    store.remove_tag(&name("large")).unwrap();
    assert_eq!(store.gc().unwrap().layers, 1);
    store.import_blob(&image).unwrap();
    store.create_tag(&name("new"), &tag_of(&large_layer(&store, 50).unwrap())).unwrap();
    assert_clean(&store);
    fs::write(dir.join("finished"), "").unwrap();
}
