//! `/etc/hostname`, `/etc/resolv.conf`, and the agent's lines in `/etc/hosts`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use forkd_wire::boot::GATEWAY_ADDRESS;

use crate::console::{Step, tolerate};

/// Ends each line of `/etc/hosts` that is the agent's to replace.
const MARK: &str = " # forkd\n";
/// A larger file is left as it is.
const LARGEST: usize = 8 << 20;

pub struct NameFiles {
    hostname: Managed,
    hosts: Managed,
    resolver: Managed,
}

impl NameFiles {
    /// Writes `resolv.conf`, which is the same in every fork.
    pub fn new(etc: &Path) -> Self {
        let managed = |name| Managed { path: etc.join(name), written: None, edited: false };
        let mut resolver = managed("resolv.conf");
        // The image's own may be a link to the file of a service that does not run here.
        let _ = fs::remove_file(&resolver.path);
        let contents = format!("nameserver {GATEWAY_ADDRESS}\n");
        tolerate(resolver.update(|_| contents.into()).step("write /etc/resolv.conf"));
        Self { hostname: managed("hostname"), hosts: managed("hosts"), resolver }
    }

    /// A failure, as on a full root, is only logged.
    pub fn write(&mut self, name: &str) {
        tolerate(self.hostname.update(|_| format!("{name}\n").into()).step("write /etc/hostname"));
        tolerate(self.hosts.update(|old| hosts(old, name)).step("write /etc/hosts"));
    }

    /// The files that nobody but the agent has changed.
    pub fn untouched(&self) -> Vec<&Path> {
        let files = [&self.hostname, &self.hosts, &self.resolver].into_iter();
        files.filter(|file| file.is_untouched()).map(|file| file.path.as_path()).collect()
    }
}

fn hosts(old: &[u8], name: &str) -> Vec<u8> {
    let mut new = Vec::with_capacity(old.len() + 128);
    for line in old.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.ends_with(MARK.as_bytes())) {
        new.extend_from_slice(line);
    }
    if new.last().is_some_and(|&last| last != b'\n') {
        new.push(b'\n');
    }
    for part in ["127.0.0.1 localhost", MARK, "::1 localhost", MARK, "127.0.1.1 ", name, MARK] {
        new.extend_from_slice(part.as_bytes());
    }
    new
}

struct Managed {
    path: PathBuf,
    written: Option<Vec<u8>>,
    /// Whether it was ever found different from how the agent left it.
    edited: bool,
}

impl Managed {
    /// Writes in place, which needs no new page and so works on a full root too.
    fn update(&mut self, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
        let file = self.open_for_update()?;
        let old = read(&file)?;
        self.edited |= self.written.as_ref().is_some_and(|written| *written != old);
        let new = change(&old);
        if let Err(error) = file.write_all_at(&new, 0) {
            let _ = file.write_all_at(&old, 0).and_then(|()| file.set_len(old.len() as u64));
            return Err(error);
        }
        if new.len() < old.len() {
            file.set_len(new.len() as u64)?;
        }
        self.written = Some(new);
        Ok(())
    }

    fn open_for_update(&self) -> io::Result<File> {
        let open = || options().write(true).create(true).mode(0o644).open(&self.path);
        match (open(), self.path.parent()) {
            (Err(error), Some(etc)) if error.kind() == ErrorKind::NotFound => {
                DirBuilder::new().mode(0o755).create(etc).map_err(|_| error)?;
                open()
            }
            (result, _) => result,
        }
    }

    fn is_untouched(&self) -> bool {
        let now = options().open(&self.path).and_then(|file| read(&file));
        !self.edited && now.is_ok_and(|now| Some(now) == self.written)
    }
}

/// A job may have put anything at the path, and opening it must not block.
fn options() -> std::fs::OpenOptions {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options
}

/// Takes one system call for a file of ordinary size.
fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 1024];
    loop {
        let count = file.read_at(&mut bytes, 0)?;
        if count < bytes.len() {
            bytes.truncate(count);
            return Ok(bytes);
        } else if count >= LARGEST {
            return Err(ErrorKind::FileTooLarge.into());
        }
        bytes.resize(count * 2, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_replaces_the_last_and_other_lines_stay() {
        let etc = tempfile::tempdir().unwrap();
        let theirs = format!("{}10.0.0.1 db", "# filler\n".repeat(500));
        fs::write(etc.path().join("hosts"), &theirs).unwrap();
        let mut files = NameFiles::new(etc.path());
        files.write("a-long-name");
        files.write("b");
        let ours = "127.0.0.1 localhost # forkd\n::1 localhost # forkd\n127.0.1.1 b # forkd\n";
        assert_eq!(fs::read_to_string(etc.path().join("hosts")).unwrap(), format!("{theirs}\n{ours}"));
        assert_eq!(fs::read_to_string(etc.path().join("hostname")).unwrap(), "b\n");
    }

    #[test]
    fn an_edit_is_remembered_across_forks() {
        let root = tempfile::tempdir().unwrap();
        let etc = root.path().join("etc");
        let mut files = NameFiles::new(&etc);
        files.write("a");
        assert_eq!(files.untouched(), [etc.join("hostname"), etc.join("hosts"), etc.join("resolv.conf")]);
        fs::write(etc.join("hosts"), "10.0.0.1 db\n").unwrap();
        assert_eq!(files.untouched(), [etc.join("hostname"), etc.join("resolv.conf")]);
        files.write("b");
        assert_eq!(files.untouched(), [etc.join("hostname"), etc.join("resolv.conf")]);
    }

    #[test]
    fn a_dangling_resolver_link_is_replaced_and_a_later_edit_survives_forks() {
        let etc = tempfile::tempdir().unwrap();
        let path = etc.path().join("resolv.conf");
        std::os::unix::fs::symlink("missing/stub-resolv.conf", &path).unwrap();
        let mut files = NameFiles::new(etc.path());
        assert_eq!(fs::read_to_string(&path).unwrap(), "nameserver 192.0.0.1\n");
        fs::write(&path, "nameserver 10.0.0.1\n").unwrap();
        files.write("a");
        assert_eq!(fs::read_to_string(&path).unwrap(), "nameserver 10.0.0.1\n");
        assert!(!files.untouched().contains(&path.as_path()));
    }
}
