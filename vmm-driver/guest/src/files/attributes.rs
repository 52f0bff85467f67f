//! Reading and changing a file's attributes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use forkd_wire::files::{Change, FileReply, NewTime, Stat, Time};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{FileStat, UtimensatFlags, fstat, futimens, lstat, utimensat};
use nix::sys::statvfs::fstatvfs;
use nix::sys::time::TimeSpec;

use super::open::open_existing;

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Path(&'a Path),
    Open(&'a File),
}

impl Subject<'_> {
    pub fn stat(self) -> io::Result<Stat> {
        Ok(convert(&match self {
            Self::Path(path) => lstat(path)?,
            Self::Open(file) => fstat(file)?,
        }))
    }

    /// The order matters: a new owner clears the set-id bits, and a new size sets the times.
    pub fn change(self, change: &Change) -> io::Result<()> {
        if change.uid.is_some() || change.gid.is_some() {
            self.set_owner(change.uid, change.gid)?;
        }
        match (change.size, self) {
            (Some(size), Self::Path(path)) => open_existing(path, libc::O_WRONLY)?.0.set_len(size)?,
            // The host names a file by any of its handles, which may be one for reading.
            (Some(size), Self::Open(file)) => match file.set_len(size) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    nix::unistd::truncate(
                        format!("/proc/self/fd/{}", file.as_raw_fd()).as_str(),
                        size.try_into().map_err(|_| Errno::EFBIG)?,
                    )?;
                }
                result => result?,
            },
            (None, _) => {}
        }
        if let Some(mode) = change.mode {
            self.set_mode(mode)?;
        }
        if change.atime.is_some() || change.mtime.is_some() {
            let (atime, mtime) = (time_spec(change.atime), time_spec(change.mtime));
            match self {
                Self::Path(path) => {
                    utimensat(AT_FDCWD, path, &atime, &mtime, UtimensatFlags::NoFollowSymlink)?
                }
                Self::Open(file) => futimens(file, &atime, &mtime)?,
            }
        }
        Ok(())
    }

    pub fn set_owner(self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        match self {
            Self::Path(path) => lchown(path, uid, gid),
            Self::Open(file) => fchown(file, uid, gid),
        }
    }

    pub fn set_mode(self, mode: u32) -> io::Result<()> {
        let permissions = Permissions::from_mode(mode & 0o7777);
        match self {
            Self::Path(path) if path.is_symlink() => Err(Errno::EOPNOTSUPP.into()),
            Self::Path(path) => fs::set_permissions(path, permissions),
            Self::Open(file) => file.set_permissions(permissions),
        }
    }
}

pub fn space(path: &Path) -> io::Result<FileReply> {
    let space =
        fstatvfs(File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?)?;
    Ok(FileReply::Space {
        block_size: space.fragment_size().try_into().unwrap_or(u32::MAX),
        blocks: space.blocks(),
        free_blocks: space.blocks_available(),
        files: space.files(),
        free_files: space.files_available(),
    })
}

pub fn convert(stat: &FileStat) -> Stat {
    let time = |seconds, nanos: i64| Time { seconds, nanos: nanos.try_into().unwrap_or(0) };
    Stat {
        filesystem: stat.st_dev,
        inode: stat.st_ino,
        mode: stat.st_mode,
        links: stat.st_nlink.try_into().unwrap_or(u32::MAX),
        uid: stat.st_uid,
        gid: stat.st_gid,
        device: stat.st_rdev,
        size: stat.st_size.try_into().unwrap_or(0),
        blocks: stat.st_blocks.try_into().unwrap_or(0),
        atime: time(stat.st_atime, stat.st_atime_nsec),
        mtime: time(stat.st_mtime, stat.st_mtime_nsec),
        ctime: time(stat.st_ctime, stat.st_ctime_nsec),
    }
}

fn time_spec(time: Option<NewTime>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(NewTime::Now) => TimeSpec::UTIME_NOW,
        Some(NewTime::At(Time { seconds, nanos })) => TimeSpec::new(seconds, nanos.into()),
    }
}
