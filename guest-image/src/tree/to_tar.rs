//! Writing a tree in one canonical form: sorted, parents first, with extensions only where needed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};
use tar::{EntryType, Header};

use super::{Data, Kind, Node, Tree, about, pax};
use crate::error::invalid;

const ZEROS: [u8; 1024] = [0; 1024];

impl Tree {
    /// Equal trees give equal bytes, so this stream also serves as a tree's identity.
    pub fn write_tar(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut first_names = HashMap::new();
        for (path, node) in &self.nodes {
            let name = path.as_os_str().as_bytes();
            let first = if Rc::strong_count(node) > 1 {
                *first_names.entry(Rc::as_ptr(node)).or_insert(name)
            } else {
                name
            };
            write_member(output, name, node, (first != name).then_some(first))
                .map_err(|error| about(name, error))?;
        }
        output.write_all(&ZEROS)
    }
}

fn write_member(output: &mut dyn Write, name: &[u8], node: &Node, same_as: Option<&[u8]>) -> io::Result<()> {
    let mut header = Header::new_ustar();
    header.set_mode(node.mode);
    header.set_uid(node.uid.into());
    header.set_gid(node.gid.into());
    header.set_mtime(node.mtime.into());
    header.set_size(0);

    let (kind, link) = match (&node.kind, same_as) {
        (_, Some(first)) => (EntryType::Link, first),
        (Kind::Symlink(target), _) => (EntryType::Symlink, &target[..]),
        (Kind::Directory, _) => (EntryType::Directory, &[][..]),
        (Kind::File { .. }, _) => (EntryType::Regular, &[][..]),
        (Kind::CharDevice(_), _) => (EntryType::Char, &[][..]),
        (Kind::BlockDevice(_), _) => (EntryType::Block, &[][..]),
        (Kind::Fifo, _) => (EntryType::Fifo, &[][..]),
    };
    header.set_entry_type(kind);
    if let Kind::CharDevice(device) | Kind::BlockDevice(device) = &node.kind {
        header.set_device_major(device.major)?;
        header.set_device_minor(device.minor)?;
    }

    let mut records = Vec::new();
    if !fill(&mut header.as_old_mut().name, name) {
        pax::append(&mut records, b"path", name);
    }
    if !fill(&mut header.as_old_mut().linkname, link) {
        // Not a pax record, from which mksquashfs 4.5 would strip a leading `/` or `../`.
        write_extension(output, &header, EntryType::GNULongLink, &[link, b"\0"].concat())?;
    }
    if same_as.is_none() {
        for (name, value) in &node.xattrs {
            pax::append(&mut records, &[pax::XATTR_PREFIX, name].concat(), value);
        }
    }
    if !records.is_empty() {
        write_extension(output, &header, EntryType::XHeader, &records)?;
    }

    match (&node.kind, same_as) {
        (Kind::File { size, data }, None) => {
            write_entry(output, header, *size, |output| data.write(*size, output))
        }
        _ => write_entry(output, header, 0, |_| Ok(())),
    }
}

/// Puts `text` into a header's field, and tells whether all of it fitted, with its terminator.
fn fill(field: &mut [u8; 100], text: &[u8]) -> bool {
    let len = text.len().min(field.len() - 1);
    field[..len].copy_from_slice(&text[..len]);
    len == text.len()
}

fn write_extension(output: &mut dyn Write, member: &Header, kind: EntryType, body: &[u8]) -> io::Result<()> {
    let mut header = member.clone();
    header.set_entry_type(kind);
    write_entry(output, header, body.len() as u64, |output| output.write_all(body))
}

fn write_entry(
    output: &mut dyn Write,
    mut header: Header,
    size: u64,
    body: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    header.set_size(size);
    header.set_cksum();
    output.write_all(header.as_bytes())?;
    body(output)?;
    output.write_all(&ZEROS[..(size.wrapping_neg() % 512) as usize])
}

impl Data {
    /// Writes exactly `size` bytes.
    fn write(&self, size: u64, output: &mut dyn Write) -> io::Result<()> {
        match self {
            Data::Inline(text) => output.write_all(text.as_bytes()),
            Data::Host { path, id } => copy(&reopen(path, *id, size)?, size, output),
            Data::Spooled { spool, start, extents } => {
                (&**spool).seek(SeekFrom::Start(*start))?;
                let mut position = 0;
                for extent in extents {
                    copy(io::repeat(0), extent.offset - position, output)?;
                    copy(&**spool, extent.len, output)?;
                    position = extent.offset + extent.len;
                }
                copy(io::repeat(0), size - position, output)
            }
        }
    }
}

/// Opens a listed file, unless something else has taken its place: a link that leads out of the
/// directory, say, or a FIFO that would block.
fn reopen(path: &Path, id: (u64, u64), size: u64) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    if (found.dev(), found.ino()) == id && found.len() == size { Ok(file) } else { Err(changed()) }
}

fn copy(input: impl Read, len: u64, output: &mut dyn Write) -> io::Result<()> {
    if io::copy(&mut input.take(len), output)? == len { Ok(()) } else { Err(changed()) }
}

fn changed() -> io::Error {
    invalid("the file changed while it was being read")
}
