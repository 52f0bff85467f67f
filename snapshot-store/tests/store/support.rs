//! What the tests share.

use std::fmt::{Debug, Display};
use std::fs::{self, File, Permissions};
use std::ops::Deref;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use forkd_store::{Blob, BlobRef, Chain, Error, Name, PAGE_SIZE, Result, Store, Tag};
use serde_json::json;
use tempfile::TempDir;

pub const PAGE: usize = 4096;
/// The size of the memory in most tests.
pub const PAGES: u64 = 64;
pub const MEMORY: u64 = PAGES * PAGE_SIZE;

/// A store in a directory of its own.
pub struct Scratch {
    pub store: Store,
    pub temp: TempDir,
}

impl Deref for Scratch {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Scratch {
    pub fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        Self { store: Store::open(&temp.path().join("store")).unwrap(), temp }
    }

    /// The same directory, with nothing cached or shared, as another process would see it.
    pub fn reopen(&self) -> Store {
        Store::open(self.dir()).unwrap()
    }

    pub fn blob(&self, contents: &[u8]) -> Blob {
        let path = self.temp.path().join("input");
        fs::write(&path, contents).unwrap();
        self.import_blob(&path).unwrap()
    }
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn tag_of(chain: &Chain) -> Tag {
    Tag { layer: chain.id(), created_unix_ms: 1, meta: json!({}) }
}

/// A page in which every word differs, so that a misplaced read shows. Seed 0 gives zeros.
pub fn page(seed: u64) -> Vec<u8> {
    (1..=512u64)
        .flat_map(|word| seed.wrapping_mul(word).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes())
        .collect()
}

/// Commits a layer that sets each `(page number, seed)`.
pub fn layer(store: &Store, parent: Option<&Chain>, pages: &[(u64, u64)]) -> Chain {
    layer_with(store, parent, pages, vec![])
}

pub fn layer_with(store: &Store, parent: Option<&Chain>, pages: &[(u64, u64)], blobs: Vec<BlobRef>) -> Chain {
    let mut writer = store.begin_layer(parent, MEMORY).unwrap();
    for &(number, seed) in pages {
        writer.put(number * PAGE_SIZE, &page(seed)).unwrap();
    }
    writer.commit(b"devices", blobs, json!({"vmm": "test"})).unwrap()
}

pub fn read(chain: &Chain, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0xee; len];
    chain.read_at(offset, &mut bytes).map(|()| bytes)
}

pub fn read_page(chain: &Chain, number: u64) -> Vec<u8> {
    read(chain, number * PAGE_SIZE, PAGE).unwrap()
}

pub fn read_all(chain: &Chain) -> Result<Vec<u8>> {
    read(chain, 0, chain.memory_bytes().try_into().unwrap())
}

/// Every file under `dir`, with its size.
pub fn files_in(dir: &Path) -> Vec<(PathBuf, u64)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let stat = entry.metadata().unwrap();
        files.extend(if stat.is_dir() { files_in(&entry.path()) } else { vec![(entry.path(), stat.len())] });
    }
    files.sort();
    files
}

pub fn open_to_damage(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

/// Flips one bit in place. Doing so again repairs the file.
pub fn flip(path: &Path, offset: u64) {
    let file = open_to_damage(path);
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

#[track_caller]
pub fn assert_damage<T>(outcome: Result<T>, culprit: impl Display) -> Error {
    let Err(error) = outcome else { panic!("damage to {culprit} went unnoticed") };
    assert!(error.is_damage() && error.errno() == libc::EIO, "{error}");
    assert!(error.to_string().contains(&culprit.to_string()), "{error} does not name {culprit}");
    error
}

#[track_caller]
pub fn assert_errno<T: Debug>(outcome: Result<T>, errno: i32, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.errno() == errno && !error.is_damage(), "{error}");
    assert!(error.to_string().contains(words), "{error} does not say {words:?}");
}

#[track_caller]
pub fn assert_clean(store: &Store) {
    assert_eq!(store.fsck().unwrap().problems, [""; 0]);
}

const HELPER_DIR: &str = "FORKD_STORE_TEST_DIR";

/// Runs the current test again in a second process, where [`helper_dir`] returns `dir`.
/// `wrapper` is a command to start it with.
pub fn helper(wrapper: &[&str], dir: &Path) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(HELPER_DIR, dir);
    command
}

pub fn helper_dir() -> Option<PathBuf> {
    std::env::var_os(HELPER_DIR).map(PathBuf::from)
}

/// `update_tag`, with a change that cannot fail.
pub fn edit_tag(store: &Store, name: &Name, change: impl FnOnce(&mut Tag)) -> Result<Tag, Error> {
    store.update_tag(name, |tag| {
        change(tag);
        Ok(())
    })
}
