//! Files and directories that are owned through `flock`, so that ownership ends with the process.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

/// The sole right to build one cache entry.
pub(crate) struct BuildLock {
    path: PathBuf,
    _file: File,
}

impl BuildLock {
    /// Calls `on_wait` if it has to wait for another holder.
    pub fn acquire(path: &Path, on_wait: impl Fn()) -> io::Result<BuildLock> {
        loop {
            let file = File::create(path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    on_wait();
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // A holder unlinks the file as it leaves, and a lock on an unlinked file excludes nobody.
            if is_at(&file, path) {
                return Ok(BuildLock { path: path.to_owned(), _file: file });
            }
        }
    }

    /// Removes a lock file whose holder was killed.
    pub fn remove_if_abandoned(path: &Path) {
        if let Ok(file) = File::open(path)
            && file.try_lock().is_ok()
            && is_at(&file, path)
        {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for BuildLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A directory for work in progress. It is removed on drop or, if its process is killed, when the
/// next one is made beside it.
pub(crate) struct WorkDir {
    path: PathBuf,
    remove: fn(&Path),
    _lock: File,
}

const WORK_PREFIX: &str = "forkd-build-";

impl WorkDir {
    /// `remove` deletes such a directory with all that is in it.
    pub fn create(parent: &Path, remove: fn(&Path)) -> Result<WorkDir> {
        sweep(parent, remove);
        Self::claim(parent, remove).context("create a directory in", parent)
    }

    fn claim(parent: &Path, remove: fn(&Path)) -> io::Result<WorkDir> {
        loop {
            let private = fs::Permissions::from_mode(0o700);
            let path =
                tempfile::Builder::new().prefix(WORK_PREFIX).permissions(private).tempdir_in(parent)?;
            let path = path.keep();
            // Until it is locked, another process's sweep may take it for abandoned.
            let lock = match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                lock => lock?,
            };
            lock.lock()?;
            if is_at(&lock, &path) {
                return Ok(WorkDir { path, remove, _lock: lock });
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        (self.remove)(&self.path);
    }
}

/// Removes this user's abandoned work directories. What resists is tried again next time.
fn sweep(parent: &Path, remove: fn(&Path)) {
    let user = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(WORK_PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
            && let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
            && is_at(&lock, &path)
        {
            remove(&path);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::symlink_metadata(path)) {
        (Ok(open), Ok(named)) => (open.dev(), open.ino()) == (named.dev(), named.ino()),
        _ => false,
    }
}
