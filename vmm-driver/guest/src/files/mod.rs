//! Requests on the guest's files. They run as root, and never follow a link in the last component.

mod attributes;
mod create;
mod open;

pub use create::Owners;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use forkd_wire::files::{FileReply, FileRequest, Handle, Target};
use forkd_wire::{ByteBuf, Failure, Reply};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use crate::console::describe;
use attributes::Subject;
use open::OpenFile;

#[derive(Default)]
pub struct Files {
    handles: BTreeMap<Handle, OpenFile>,
}

impl Files {
    /// `buffer` bounds the size of a read.
    pub fn answer(
        &mut self,
        request: FileRequest,
        owners: &mut Owners,
        buffer: &mut [u8],
    ) -> io::Result<Reply> {
        let stat = |subject: Subject| subject.stat().map(|stat| Reply::File(FileReply::Stat(stat)));
        let bytes = |bytes: Vec<u8>| Reply::File(FileReply::Bytes(ByteBuf::from(bytes)));
        let done = |()| Reply::Done;
        match request {
            FileRequest::Stat(target) => stat(self.subject(&target)?),
            FileRequest::Change { target, change } => {
                let subject = self.subject(&target)?;
                subject.change(&change)?;
                stat(subject)
            }
            FileRequest::ReadLink { path } => {
                Ok(bytes(fs::read_link(as_path(&path))?.into_os_string().into_vec()))
            }
            FileRequest::Open { handle, path, flags, create } => {
                self.handles.remove(&handle);
                let (file, stat) = OpenFile::open(as_path(&path), flags, create.as_ref(), owners)?;
                self.handles.insert(handle, file);
                Ok(Reply::File(FileReply::Stat(stat)))
            }
            FileRequest::Read { handle, offset, len } => {
                let len = buffer.len().min(len as usize);
                Ok(bytes(self.open_file(handle)?.read(offset, &mut buffer[..len])?.to_vec()))
            }
            FileRequest::Write { handle, offset, bytes } => {
                self.open_file(handle)?.write(offset, &bytes).map(done)
            }
            FileRequest::Allocate { handle, mode, offset, len } => {
                self.open_file(handle)?.allocate(mode, offset, len).map(done)
            }
            FileRequest::List { handle } => self.open_file(handle)?.list().map(Reply::File),
            FileRequest::Close { handle } => {
                Ok(self.handles.remove(&handle).map(|_| Reply::Done).ok_or(Errno::ESTALE)?)
            }
            FileRequest::Make { path, new, device } => {
                create::node(as_path(&path), &new, device, owners)?;
                stat(Subject::Path(as_path(&path)))
            }
            FileRequest::Symlink { path, target, user } => {
                create::symlink(as_path(&path), as_path(&target), user.as_deref(), owners)?;
                stat(Subject::Path(as_path(&path)))
            }
            FileRequest::Link { from, to } => {
                fs::hard_link(as_path(&from), as_path(&to))?;
                stat(Subject::Path(as_path(&to)))
            }
            FileRequest::Rename { from, to, flags } => {
                let flags = RenameFlags::from_bits_retain(flags);
                Ok(renameat2(AT_FDCWD, as_path(&from), AT_FDCWD, as_path(&to), flags).map(done)?)
            }
            FileRequest::Remove { path, directory: true } => fs::remove_dir(as_path(&path)).map(done),
            FileRequest::Remove { path, directory: false } => fs::remove_file(as_path(&path)).map(done),
            FileRequest::Owner { user } => {
                owners.ids(user.as_deref()).map(|(uid, gid)| Reply::File(FileReply::Owner { uid, gid }))
            }
            FileRequest::Space { path } => attributes::space(as_path(&path)).map(Reply::File),
        }
    }

    fn open_file(&mut self, handle: Handle) -> io::Result<&mut OpenFile> {
        Ok(self.handles.get_mut(&handle).ok_or(Errno::ESTALE)?)
    }

    fn subject<'a>(&'a mut self, target: &'a Target) -> io::Result<Subject<'a>> {
        Ok(match target {
            Target::Path(path) => Subject::Path(as_path(path)),
            Target::Open(handle) => Subject::Open(&self.open_file(*handle)?.file),
        })
    }
}

/// An error as the host receives it.
pub fn failure(error: &io::Error) -> Failure {
    let fallback = if error.kind() == io::ErrorKind::InvalidInput { libc::EINVAL } else { libc::EIO };
    Failure { errno: error.raw_os_error().unwrap_or(fallback), message: describe(error) }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

#[cfg(test)]
mod tests;
