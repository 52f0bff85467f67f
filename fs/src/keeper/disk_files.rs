//! Serves each disk as the file that its VMM opens.
//!
//! It is a mount of its own, because a request here may first fault on a view. Its files use direct I/O, so no write
//! is left in the kernel's hands at a pause, and nothing is cached twice.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkd_disk::Error as DiskError;
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request,
    TimeOrNow, WriteFlags,
};

use super::disks::{Disks, ServedDisk};
use super::vmms::Vmms;
use super::{FOR_EVER, mount_for_vmms};
use crate::error::Result;
use crate::mounts;
use crate::procfs::ThreadStatus;

/// No event says when a filesystem has room again.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
struct DiskFiles {
    disks: Arc<Disks>,
    vmms: Arc<Vmms>,
}

pub(super) fn mount(dir: &Path, disks: Arc<Disks>, vmms: Arc<Vmms>) -> Result<()> {
    // More than the cores, since they also wait for the host's disk.
    let threads = (2 * forkd_vmm::host::cores()).max(4);
    let notifier = mount_for_vmms(DiskFiles { disks: disks.clone(), vmms }, dir, "forkd-disks", threads)?;
    disks.notifier.get_or_init(|| notifier);
    Ok(())
}

impl DiskFiles {
    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        if ino == INodeNo::ROOT {
            return Some(mounts::attributes(ino, FileType::Directory, 0o500, 0, UNIX_EPOCH));
        }
        let bytes = self.disks.get(ino)?.disk.device_bytes();
        Some(mounts::attributes(ino, FileType::RegularFile, 0o600, bytes, UNIX_EPOCH))
    }

    fn reply_attributes(&self, ino: INodeNo, reply: ReplyAttr) {
        match self.attributes(ino) {
            Some(attributes) => reply.attr(&FOR_EVER, &attributes),
            None => reply.error(Errno::ESTALE),
        }
    }

    /// An error would damage the guest's filesystem, so the VMM of `thread` is killed in its place.
    fn fail(&self, thread: u32, error: DiskError) -> Errno {
        if matches!(error, DiskError::OutOfRange) {
            return Errno::EINVAL;
        }
        tracing::error!(%error, "a disk has failed");
        self.vmms.kill_for_damage(thread, error.to_string());
        Errno::from_i32(crate::Error::from(error).errno as i32)
    }

    fn answer_write(&self, thread: u32, outcome: Result<(), DiskError>, len: usize, reply: ReplyWrite) {
        match outcome {
            Ok(()) => reply.written(len.try_into().unwrap_or(u32::MAX)),
            Err(error) => reply.error(self.fail(thread, error)),
        }
    }

    /// Keeps the VMM of `thread` stopped until the write can be made, and gives `None` if it is killed first. The kernel
    /// sends no other write to this disk meanwhile.
    fn write_when_there_is_room(
        &self,
        served: &ServedDisk,
        thread: u32,
        offset: u64,
        data: &[u8],
    ) -> Option<Result<(), DiskError>> {
        // A killed VMM cannot end before it has its answer.
        while !ThreadStatus::of(thread).is_killed() {
            match served.disk.write(offset, data) {
                Err(error) if lacks_room(&error) => {
                    self.vmms.stop(thread);
                    let cause = Some(describe_stall(&error));
                    served.stall.send_if_modified(|stall| std::mem::replace(stall, cause.clone()) != cause);
                    std::thread::sleep(RETRY_INTERVAL);
                }
                outcome => {
                    self.vmms.resume(thread);
                    served.stall.send_replace(None);
                    return Some(outcome);
                }
            }
        }
        None
    }
}

fn lacks_room(error: &DiskError) -> bool {
    matches!(error, DiskError::AtLimit | DiskError::Write(_))
}

fn describe_stall(error: &DiskError) -> String {
    match error {
        DiskError::AtLimit => "its disk has reached the `disk` limit; it goes on once that is raised".into(),
        other => format!("{other}; it goes on once the store's filesystem has room"),
    }
}

impl Filesystem for DiskFiles {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| self.attributes(self.disks.inode(name)?)) {
            Some(attributes) => reply.entry(&FOR_EVER, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.reply_attributes(ino, reply);
    }

    /// The jail gives a writable file to the VMM's uid. Only that jail can reach this one, so nothing need change.
    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        if size.is_some() { reply.error(Errno::EPERM) } else { self.reply_attributes(ino, reply) }
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH);
    }

    /// Firecracker syncs in every pause, and only a layer needs to be durable. After this answer the kernel stops asking.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(served) = self.disks.get(ino) else { return reply.error(Errno::EIO) };
        let left = served.disk.device_bytes().saturating_sub(offset);
        let len = u32::try_from(left).map_or(size, |left| left.min(size)) as usize;
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(len), 0);
            match served.disk.read(offset, &mut buffer[..len]) {
                Ok(()) => reply.data(&buffer[..len]),
                Err(error) => reply.error(self.fail(request.pid(), error)),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(served) = self.disks.get(ino) else { return reply.error(Errno::EIO) };
        let thread = request.pid();
        match served.disk.write(offset, data) {
            Err(error) if lacks_room(&error) && served.waits_for_room => {
                let (this, data) = (self.clone(), data.to_vec());
                std::thread::spawn(move || {
                    let outcome = this.write_when_there_is_room(&served, thread, offset, &data);
                    // Its layers are to be closed by the time that its VMM has ended.
                    drop(served);
                    match outcome {
                        Some(outcome) => this.answer_write(thread, outcome, data.len(), reply),
                        None => reply.error(Errno::EIO),
                    }
                });
            }
            outcome => self.answer_write(thread, outcome, data.len(), reply),
        }
    }
}
