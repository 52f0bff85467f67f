//! Branches of a snapshot that already hold a copy of the caller's directory.
//!
//! A snapshot's `run` forks afresh each time, and would send a large directory each time. So once it has, it branches
//! the child before the command starts, and later runs fork that branch.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkd_client::COPY_PREFIX;

/// Each is a branch of the one before. After the last, runs send what differs from it until it expires.
const MAX_GENERATIONS: u32 = 16;
const KEPT_FOR: &str = "1h";

pub struct Copies {
    top: PathBuf,
    /// Their tags, but for the generation.
    stem: String,
    newest: Option<u32>,
}

impl Copies {
    /// `key` stands for what is sent. `None` if the rest of the tree is out of reach, as in a container.
    pub fn find(snapshot: &Path, key: &str) -> Option<Self> {
        let (top, found, uid) =
            (snapshot.parent()?, snapshot.metadata().ok()?, nix::unistd::geteuid().as_raw());
        top.metadata().ok().filter(|above| above.dev() == found.dev())?;
        let (ctl, mut hash) = (fs::read_to_string(snapshot.join("ctl")).ok()?, DefaultHasher::new());
        let settings: Vec<&str> = ctl.lines().filter(|line| !line.starts_with("expire")).collect();
        (snapshot.file_name(), found.modified().ok()?, settings, uid, key).hash(&mut hash);
        let mut copies =
            Self { top: top.into(), stem: format!("{COPY_PREFIX}{:016x}-", hash.finish()), newest: None };
        let is_ours =
            |generation: &u32| copies.path(*generation).metadata().is_ok_and(|found| found.uid() == uid);
        copies.newest = (0..MAX_GENERATIONS).rfind(is_ours);
        Some(copies)
    }

    fn path(&self, generation: u32) -> PathBuf {
        self.top.join(format!("{}{generation}", self.stem))
    }

    pub fn newest(&self) -> Option<PathBuf> {
        self.newest.map(|generation| self.path(generation))
    }

    /// Branches the sandbox that is the current directory. That only saves time, so a failure is ignored; of parallel
    /// runs, one gets the name.
    pub fn add(&self) {
        let generation = self.newest.map_or(0, |newest| newest + 1);
        if generation < MAX_GENERATIONS
            && fs::write("ctl", format!("branch {}{generation} diff\n", self.stem)).is_ok()
        {
            let _ = fs::write(self.path(generation).join("ctl"), format!("expire {KEPT_FOR}\n"));
        }
    }
}
