//! Writes the overlay's upper directory as a tar archive that can be a lower layer.
//!
//! This runs as a child process, like any job, so it may block on its output. The directory is its
//! standard input. Whiteouts stay character devices 0:0, and opaque and renamed directories keep
//! their extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use forkd_wire::MAX_CHUNK;
use tar::{Builder, EntryType, Header};

use crate::console::Step;

/// The first argument of the agent's program when it is to export.
pub const COMMAND: &str = "export-changes";

const OVERLAY_PREFIX: &[u8] = b"trusted.overlay.";

/// The command that exports all but the given files.
pub fn command(omitted: &[&Path]) -> Vec<Vec<u8>> {
    let omitted = omitted.iter().map(|path| path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes());
    [b"/proc/self/exe", COMMAND.as_bytes()].into_iter().chain(omitted).map(Vec::from).collect()
}

pub fn main(omitted: Vec<PathBuf>) -> io::Result<()> {
    nix::unistd::fchdir(io::stdin()).step("enter the directory on standard input")?;
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    archive(Path::new("."), &omitted, BufWriter::with_capacity(MAX_CHUNK, stdout))?.flush()
}

fn archive<W: Write>(root: &Path, omitted: &[PathBuf], output: W) -> io::Result<W> {
    let mut archive = Archive { builder: Builder::new(output), first_names: BTreeMap::new() };
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        match archive.visit(&root.join(&name), &name) {
            Ok(children) => {
                pending.extend(children.into_iter().rev().filter(|child| !omitted.contains(child)))
            }
            // A background process may remove files meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).step(format_args!("export /{}", name.display())),
        }
    }
    archive.builder.into_inner()
}

struct Archive<W: Write> {
    builder: Builder<W>,
    /// For each inode with several links, the name under which it was written.
    first_names: BTreeMap<u64, Vec<u8>>,
}

impl<W: Write> Archive<W> {
    /// Adds one entry, and returns the names of its children in order.
    fn visit(&mut self, path: &Path, name: &Path) -> io::Result<Vec<PathBuf>> {
        let metadata = fs::symlink_metadata(path)?;
        if !name.as_os_str().is_empty() {
            self.add(path, name.as_os_str().as_bytes(), &metadata)?;
        }
        let mut children = Vec::new();
        if metadata.is_dir() {
            for entry in fs::read_dir(path)? {
                children.push(name.join(entry?.file_name()));
            }
            children.sort();
        }
        Ok(children)
    }

    fn add(&mut self, path: &Path, name: &[u8], metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_size(0);
        let (mut link, mut contents) = (Vec::new(), None);
        let kind = match metadata.mode() & libc::S_IFMT {
            _ if self.first_names.contains_key(&metadata.ino()) => {
                link.clone_from(&self.first_names[&metadata.ino()]);
                EntryType::Link
            }
            libc::S_IFREG => {
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                contents = Some(File::options().read(true).custom_flags(flags).open(path)?);
                header.set_size(metadata.len());
                EntryType::Regular
            }
            libc::S_IFLNK => {
                link = fs::read_link(path)?.into_os_string().into_vec();
                EntryType::Symlink
            }
            libc::S_IFDIR => EntryType::Directory,
            libc::S_IFIFO => EntryType::Fifo,
            libc::S_IFCHR => EntryType::Char,
            libc::S_IFBLK => EntryType::Block,
            // A socket means nothing without its process, and tar has no entry for one.
            _ => return Ok(()),
        };
        header.set_entry_type(kind);
        header.set_device_major(libc::major(metadata.rdev()))?;
        header.set_device_minor(libc::minor(metadata.rdev()))?;
        if kind != EntryType::Link {
            self.add_attributes(path)?;
        }
        self.set_name(&mut header.as_old_mut().linkname, EntryType::GNULongLink, &link)?;
        self.set_name(&mut header.as_old_mut().name, EntryType::GNULongName, name)?;
        header.set_cksum();
        match contents {
            // The entry must have the length in its header even if the file changes meanwhile.
            Some(file) => self.builder.append(&header, file.chain(io::repeat(0)).take(metadata.len()))?,
            None => self.builder.append(&header, io::empty())?,
        }
        // Overlayfs links all its whiteouts to one inode, but each should stand alone.
        let is_whiteout = kind == EntryType::Char && metadata.rdev() == 0;
        if metadata.nlink() > 1 && !metadata.is_dir() && !is_whiteout {
            self.first_names.entry(metadata.ino()).or_insert_with(|| name.to_vec());
        }
        Ok(())
    }

    fn add_attributes(&mut self, path: &Path) -> io::Result<()> {
        let mut records = Vec::new();
        for name in xattr::list(path)?.filter(|name| is_portable(name.as_bytes())) {
            if let (Some(name), Some(value)) = (name.to_str(), xattr::get(path, &name)?) {
                records.push((format!("SCHILY.xattr.{name}"), value));
            }
        }
        self.builder
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))
    }

    /// Stores a name byte for byte; the setters of `tar` would normalise a link's target.
    fn set_name(&mut self, field: &mut [u8; 100], long_kind: EntryType, name: &[u8]) -> io::Result<()> {
        let fitting = name.len().min(field.len());
        field[..fitting].copy_from_slice(&name[..fitting]);
        if name.len() < field.len() {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        header.set_entry_type(long_kind);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(name.len() as u64 + 1);
        header.set_cksum();
        self.builder.append(&header, name.chain(&[0][..]))
    }
}

/// Most of overlayfs's own attributes describe this mount, and would mislead the next.
fn is_portable(attribute: &[u8]) -> bool {
    attribute
        .strip_prefix(OVERLAY_PREFIX)
        .is_none_or(|rest| matches!(rest, b"opaque" | b"redirect") || rest.starts_with(b"overlay."))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn names_links_and_contents_are_exact() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &[u8]| root.path().join(OsStr::from_bytes(name));
        let long = [&b"d/"[..], &[0xff; 200]].concat();
        fs::create_dir(at(b"d")).unwrap();
        fs::write(at(&long), "data").unwrap();
        fs::hard_link(at(&long), at(b"hard")).unwrap();
        std::os::unix::fs::symlink("a//b/./", at(b"soft")).unwrap();
        fs::write(at(b"d/omitted"), "").unwrap();
        std::os::unix::net::UnixListener::bind(at(b"socket")).unwrap();

        let bytes = archive(root.path(), &["d/omitted".into()], Vec::new()).unwrap();
        let mut found = Vec::new();
        for entry in tar::Archive::new(&bytes[..]).entries().unwrap() {
            let mut entry = entry.unwrap();
            let mut body = entry.link_name_bytes().unwrap_or_default().into_owned();
            entry.read_to_end(&mut body).unwrap();
            found.push((entry.path_bytes().into_owned(), entry.header().entry_type(), body));
        }
        let expected = [
            (b"d".to_vec(), EntryType::Directory, Vec::new()),
            (long.clone(), EntryType::Regular, b"data".to_vec()),
            (b"hard".to_vec(), EntryType::Link, long),
            (b"soft".to_vec(), EntryType::Symlink, b"a//b/./".to_vec()),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn only_attributes_that_a_lower_layer_needs_are_kept() {
        let kept = ["user.note", "security.capability", "trusted.overlay.opaque", "trusted.overlay.redirect"];
        assert!(kept.iter().all(|name| is_portable(name.as_bytes())));
        assert!(!is_portable(b"trusted.overlay.origin") && !is_portable(b"trusted.overlay.impure"));
    }
}
