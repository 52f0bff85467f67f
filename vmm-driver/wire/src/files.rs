//! Requests on the guest's files.
//!
//! Paths are absolute in the guest. The host resolves symbolic links itself, so the agent never
//! follows one in the last component. The host picks handles, and may therefore send an `Open`, its
//! writes and its `Close` without waiting in between.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Names an open file or directory. An unknown one fails with `ESTALE`.
pub type Handle = u64;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Path(ByteBuf),
    Open(Handle),
}

/// The mode and owner of a new file. No umask applies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewFile {
    pub mode: u32,
    /// As in `JobSpec::user`.
    pub user: Option<String>,
}

/// Each variant names its reply; `Done` is the bare `Reply::Done`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileRequest {
    /// `Stat`.
    Stat(Target),
    /// `Stat`, after the change.
    Change { target: Target, change: Change },
    /// `Bytes`.
    ReadLink { path: ByteBuf },
    /// `Stat`. Opens a regular file or a directory and never blocks; `flags` are those of open(2).
    Open { handle: Handle, path: ByteBuf, flags: i32, create: Option<NewFile> },
    /// `Bytes`, short only at the end of the file or at `MAX_CHUNK`.
    Read { handle: Handle, offset: u64, len: u32 },
    /// `Done`, once every byte is written.
    Write { handle: Handle, offset: u64, bytes: ByteBuf },
    /// `Done`. As fallocate(2).
    Allocate { handle: Handle, mode: i32, offset: u64, len: u64 },
    /// `Entries`: the next batch of an open directory, without `.` and `..`.
    List { handle: Handle },
    /// `Done`.
    Close { handle: Handle },
    /// `Stat`. The type bits of the mode choose a directory, file, FIFO, socket or device.
    Make { path: ByteBuf, new: NewFile, device: u64 },
    /// `Stat`.
    Symlink { path: ByteBuf, target: ByteBuf, user: Option<String> },
    /// `Stat`.
    Link { from: ByteBuf, to: ByteBuf },
    /// `Done`. As renameat2(2).
    Rename { from: ByteBuf, to: ByteBuf, flags: u32 },
    /// `Done`.
    Remove { path: ByteBuf, directory: bool },
    /// `Space`.
    Space { path: ByteBuf },
    /// `Owner`: who a new file of this user would belong to.
    Owner { user: Option<String> },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<NewTime>,
    pub mtime: Option<NewTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NewTime {
    Now,
    At(Time),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileReply {
    Stat(Stat),
    Bytes(ByteBuf),
    Entries { entries: Vec<Entry>, more: bool },
    Space { block_size: u32, blocks: u64, free_blocks: u64, files: u64, free_files: u64 },
    Owner { uid: u32, gid: u32 },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub filesystem: u64,
    pub inode: u64,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u64,
    pub size: u64,
    pub blocks: u64,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: ByteBuf,
    pub stat: Stat,
}
