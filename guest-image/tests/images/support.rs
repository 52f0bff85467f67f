//! Fixtures, and ways to look into an image.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use forkd_image::Cache;
use tar::{EntryType, Header};
use tempfile::TempDir;

pub fn quiet(_: &str) {}

pub fn no_work(line: &str) {
    panic!("expected a cache hit, but: {line}");
}

/// A temporary directory with an empty cache in it.
pub struct Scratch {
    dir: TempDir,
    pub cache: Cache,
}

impl Scratch {
    pub fn new() -> Scratch {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(&dir.path().join("cache")).unwrap();
        Scratch { dir, cache }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Runs a shell script in the directory, and returns its output.
    pub fn sh(&self, script: &str) -> Vec<u8> {
        output(Command::new("sh").args(["-ec", script]).current_dir(self.dir.path()))
    }

    pub fn assert_cache_is_empty(&self) {
        for section in children(self.cache.dir()) {
            assert_eq!(children(&section), [] as [PathBuf; 0]);
        }
    }
}

pub fn children(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let said = [&output.stderr[..], &output.stdout[..output.stdout.len().min(4096)]].concat();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&said));
    output.stdout
}

const CHILD: &str = "FORKD_IMAGE_TEST_CHILD";

/// A command that runs the calling test again, with [`is_child`] true: how a test gets its own
/// environment, or a process to kill.
pub fn rerun() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, "1");
    command
}

pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

pub fn assert_passes(child: &mut Command) {
    assert_contains(String::from_utf8_lossy(&output(child)), "1 passed");
}

#[track_caller]
pub fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Each path in an image, with `MODE UID/GID`, then a device's numbers or a link's target.
pub fn list(image: &Path) -> BTreeMap<String, String> {
    let text = output(Command::new("unsquashfs").args(["-lln", "-d", "@"]).arg(image));
    let entry = |line: &str| {
        let (attributes, name) = line.split_once(" @")?;
        let words: Vec<_> = attributes.split_whitespace().collect();
        let (name, detail) = match name.split_once(" -> ") {
            Some((name, target)) => (name, target.to_owned()),
            None if line.starts_with(['c', 'b']) => (name, words[2..words.len() - 2].concat()),
            None => (name, String::new()),
        };
        Some((
            name.trim_start_matches('/').into(),
            format!("{} {} {detail}", words[0], words[1]).trim().into(),
        ))
    };
    String::from_utf8_lossy(&text).lines().filter_map(entry).collect()
}

pub fn cat(image: &Path, name: &str) -> Vec<u8> {
    output(Command::new("unsquashfs").arg("-cat").arg(image).arg(name))
}

/// Extracts `names`, or everything, with the attributes that any user may set.
pub fn extract(image: &Path, to: &Path, names: &[&str]) {
    output(Command::new("unsquashfs").args(["-user-xattrs", "-d"]).arg(to).arg(image).args(names));
}

/// An archive under construction. Names go into pax records verbatim, however wrong.
pub struct Archive(tar::Builder<Vec<u8>>);

impl Archive {
    pub fn new() -> Archive {
        Archive(tar::Builder::new(Vec::new()))
    }

    pub fn add(
        mut self,
        kind: EntryType,
        name: impl AsRef<OsStr>,
        records: &[(&str, &[u8])],
        data: &[u8],
        edit: impl FnOnce(&mut Header),
    ) -> Archive {
        let path = [("path", name.as_ref().as_encoded_bytes())];
        self.0.append_pax_extensions(path.iter().chain(records).copied()).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_000_000_000);
        header.set_size(data.len() as u64);
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, data).unwrap();
        self
    }

    pub fn file(self, name: &str, text: &str) -> Archive {
        self.add(EntryType::Regular, name, &[], text.as_bytes(), |_| {})
    }

    pub fn link(self, kind: EntryType, name: &str, target: &str) -> Archive {
        self.add(kind, name, &[("linkpath", target.as_bytes())], b"", |header| header.set_mode(0o777))
    }

    pub fn device(self, kind: EntryType, name: &str, major: u32, minor: u32) -> Archive {
        self.add(kind, name, &[], b"", |header| {
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
        })
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}
