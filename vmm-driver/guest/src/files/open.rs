//! Open files and directories.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::iter::Peekable;
use std::os::unix::fs::FileExt;
use std::path::Path;

use forkd_wire::ByteBuf;
use forkd_wire::files::{Entry, FileReply, NewFile, Stat};
use nix::dir::{Dir, OwningIter};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, FallocateFlags, OFlag, fallocate, open};
use nix::sys::stat::{Mode, fstatat};

use super::attributes::{Subject, convert};
use super::create::{self, Owners};

/// The flags of open(2) that are passed on. The rest concern the host's side, or could block.
const HONOURED_FLAGS: i32 = libc::O_ACCMODE | libc::O_APPEND | libc::O_TRUNC | libc::O_DIRECTORY;
/// With the longest names, this many entries still fit one frame.
const BATCH: usize = 512;

pub struct OpenFile {
    pub file: File,
    listing: Option<Peekable<OwningIter>>,
}

impl OpenFile {
    pub fn open(
        path: &Path,
        flags: i32,
        new: Option<&NewFile>,
        owners: &mut Owners,
    ) -> io::Result<(Self, Stat)> {
        let honoured = flags & HONOURED_FLAGS;
        let (file, stat) = match new.map(|new| create::file(path, honoured, new, owners)) {
            Some(Ok(file)) => Subject::Open(&file).stat().map(|stat| (file, stat))?,
            Some(Err(error)) if error.kind() != ErrorKind::AlreadyExists || flags & libc::O_EXCL != 0 => {
                return Err(error);
            }
            _ => open_existing(path, honoured)?,
        };
        Ok((Self { file, listing: None }, stat))
    }

    /// Fills the buffer unless the file ends first. Files in `/proc` claim to be empty and give a
    /// page at a time, so only a read of nothing marks the end.
    pub fn read<'a>(&mut self, offset: u64, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let mut filled = 0;
        while filled < buffer.len() {
            let result = match self.file.read_at(&mut buffer[filled..], offset.saturating_add(filled as u64))
            {
                Err(error) if error.kind() == ErrorKind::NotSeekable => self.file.read(&mut buffer[filled..]),
                result => result,
            };
            match result {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock && filled > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(&buffer[..filled])
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    pub fn allocate(&self, mode: i32, offset: u64, len: u64) -> io::Result<()> {
        let signed = |number: u64| i64::try_from(number).map_err(|_| Errno::EFBIG);
        Ok(fallocate(&self.file, FallocateFlags::from_bits_retain(mode), signed(offset)?, signed(len)?)?)
    }

    pub fn list(&mut self) -> io::Result<FileReply> {
        let listing = match &mut self.listing {
            Some(listing) => listing,
            unstarted => {
                unstarted.insert(Dir::from_fd(self.file.try_clone()?.into())?.into_iter().peekable())
            }
        };
        let mut entries = Vec::new();
        while entries.len() < BATCH
            && let Some(entry) = listing.next().transpose()?
        {
            let name = entry.file_name();
            // An entry may be gone by the time it is examined.
            if !matches!(name.to_bytes(), b"." | b"..")
                && let Ok(stat) = fstatat(&self.file, name, AtFlags::AT_SYMLINK_NOFOLLOW)
            {
                entries.push(Entry { name: ByteBuf::from(name.to_bytes()), stat: convert(&stat) });
            }
        }
        let more = entries.len() == BATCH && listing.peek().is_some();
        Ok(FileReply::Entries { entries, more })
    }
}

/// Opens a regular file or a directory. The type is checked first because merely opening a device
/// or a FIFO has effects, and again in case the file was swapped in between.
pub fn open_existing(path: &Path, flags: i32) -> io::Result<(File, Stat)> {
    let checked = |stat: Stat| match stat.mode & libc::S_IFMT {
        libc::S_IFREG | libc::S_IFDIR => Ok(stat),
        libc::S_IFLNK => Err(Errno::ELOOP),
        _ => Err(Errno::ENXIO),
    };
    checked(Subject::Path(path).stat()?)?;
    let careful = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let file = File::from(open(path, OFlag::from_bits_retain(flags) | careful, Mode::empty())?);
    let stat = checked(Subject::Open(&file).stat()?)?;
    Ok((file, stat))
}
