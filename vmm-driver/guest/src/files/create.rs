//! New files, with the mode and the owner that were asked for.

use std::fs::File;
use std::io;
use std::path::Path;

use forkd_wire::files::NewFile;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::{Mode, SFlag, mknod};

use super::attributes::Subject;
use crate::users::Users;

const SET_ID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;

/// Decides whose a new file is.
pub struct Owners<'a> {
    pub users: &'a mut Users,
    /// The image's user.
    pub default: Option<&'a str>,
}

impl Owners<'_> {
    /// The user and group that a new file of `user` would get.
    pub(super) fn ids(&mut self, user: Option<&str>) -> io::Result<(u32, u32)> {
        self.find(user).map(|owner| (owner.uid, owner.gid))
    }

    fn find(&mut self, user: Option<&str>) -> io::Result<Owner> {
        let account = self.users.owner(user.or(self.default));
        let account = account.map_err(|message| io::Error::new(io::ErrorKind::InvalidInput, message))?;
        Ok(Owner { uid: account.uid, gid: account.gid })
    }
}

struct Owner {
    uid: u32,
    gid: u32,
}

impl Owner {
    /// Takes over what the agent has just made as root.
    fn claim(&self, subject: Subject, mode: u32) -> io::Result<()> {
        if (self.uid, self.gid) != (0, 0) {
            subject.set_owner(Some(self.uid), Some(self.gid))?;
        }
        // A change of owner clears these bits, and mkdir ignores them.
        if mode & SET_ID_BITS != 0 {
            subject.set_mode(mode)?;
        }
        Ok(())
    }
}

/// Fails with `EEXIST` if anything is at the path.
pub fn file(path: &Path, flags: i32, new: &NewFile, owners: &mut Owners) -> io::Result<File> {
    let owner = owners.find(new.user.as_deref())?;
    let flags = OFlag::from_bits_retain(flags) | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let file = File::from(open(path, flags, Mode::from_bits_truncate(new.mode))?);
    owner.claim(Subject::Open(&file), new.mode)?;
    Ok(file)
}

pub fn node(path: &Path, new: &NewFile, device: u64, owners: &mut Owners) -> io::Result<()> {
    let owner = owners.find(new.user.as_deref())?;
    let permissions = Mode::from_bits_truncate(new.mode);
    match new.mode & libc::S_IFMT {
        libc::S_IFDIR => nix::unistd::mkdir(path, permissions)?,
        kind => mknod(path, SFlag::from_bits_retain(kind), permissions, device)?,
    }
    owner.claim(Subject::Path(path), new.mode)
}

pub fn symlink(path: &Path, target: &Path, user: Option<&str>, owners: &mut Owners) -> io::Result<()> {
    let owner = owners.find(user)?;
    std::os::unix::fs::symlink(target, path)?;
    owner.claim(Subject::Path(path), 0)
}
