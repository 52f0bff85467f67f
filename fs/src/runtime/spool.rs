//! One stream of a job, kept on disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::{Error, Result, error};
use crate::units::format_size;

/// Consumed bytes go back to the filesystem in pieces of this size, and a piece late: input that
/// was sent may have to be sent again.
const FREED_AT_ONCE: u64 = 1 << 20;

/// What all the spools of one sandbox may hold.
#[derive(Debug)]
pub(super) struct Quota {
    used: AtomicU64,
    limit: u64,
}

impl Quota {
    pub(super) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { used: AtomicU64::new(0), limit })
    }

    pub(super) fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Extent {
    /// Bytes before this offset were consumed.
    pub floor: u64,
    pub len: u64,
    pub closed: bool,
}

/// The file is made at the first byte and removed on drop.
#[derive(Debug)]
pub(super) struct Spool {
    path: PathBuf,
    quota: Arc<Quota>,
    extent: watch::Sender<Extent>,
    /// Open only while bytes are being added, since a sandbox keeps a thousand finished jobs.
    file: Mutex<Option<Arc<File>>>,
}

impl Spool {
    pub(super) fn new(path: PathBuf, quota: Arc<Quota>) -> Self {
        Self { path, quota, extent: watch::Sender::default(), file: Mutex::default() }
    }

    pub(super) fn extent(&self) -> Extent {
        *self.extent.borrow()
    }

    pub(super) async fn when(&self, wanted: impl Fn(&Extent) -> bool) -> Extent {
        let _ = self.extent.subscribe().wait_for(|extent| extent.closed || wanted(extent)).await;
        self.extent()
    }

    /// Adds `bytes`, or fails with `EDQUOT` after adding as many as the quota allows.
    pub(super) fn append(&self, bytes: &[u8]) -> Result<()> {
        let room = usize::try_from(self.quota.limit.saturating_sub(self.quota.used())).unwrap_or(usize::MAX);
        self.append_anyway(&bytes[..bytes.len().min(room)])?;
        if bytes.len() > room {
            let limit = format_size(self.quota.limit);
            return Err(error!(
                EDQUOT,
                "the sandbox's jobs hold {limit} of output, its limit; remove finished jobs"
            ));
        }
        Ok(())
    }

    /// Adds `bytes` whatever the quota says, unless the spool is closed.
    pub(super) fn append_anyway(&self, bytes: &[u8]) -> Result<()> {
        let mut slot = self.file.lock();
        let extent = self.extent();
        if extent.closed || bytes.is_empty() {
            return Ok(());
        }
        let file = match &*slot {
            Some(file) => file,
            None => slot.insert(self.open(true)?),
        };
        file.write_all_at(bytes, extent.len)
            .map_err(|cause| Error::io("keep the job's output in the store", cause))?;
        self.quota.used.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.extent.send_modify(|extent| extent.len += bytes.len() as u64);
        Ok(())
    }

    pub(super) fn close(&self) {
        let mut slot = self.file.lock();
        *slot = None;
        self.extent.send_modify(|extent| extent.closed = true);
    }

    /// Waits for bytes at `offset`, and gives none once the spool is closed and has no more.
    pub(super) async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        let extent = self.when(|extent| extent.len > offset).await;
        let mut bytes =
            vec![0; usize::try_from(extent.len.saturating_sub(offset)).map_or(most, |left| left.min(most))];
        if !bytes.is_empty() {
            self.file()?
                .read_exact_at(&mut bytes, offset)
                .map_err(|cause| Error::io("read the job's output", cause))?;
        }
        if offset < self.extent().floor {
            return Err(error!(
                ESPIPE,
                "this job streams its output, and its first reader has taken that part"
            ));
        }
        Ok(bytes)
    }

    /// Gives up the bytes before `offset`.
    pub(super) fn consume(&self, offset: u64) {
        let mut before = offset;
        self.extent.send_if_modified(|extent| {
            before = extent.floor.min(offset);
            extent.floor = extent.floor.max(offset);
            before < offset
        });
        self.quota.used.fetch_sub(offset - before, Ordering::Relaxed);
        let [start, end] =
            [before, offset].map(|at| (at - at % FREED_AT_ONCE).saturating_sub(FREED_AT_ONCE).cast_signed());
        if let Some(Ok(file)) = (start < end).then(|| self.file()) {
            // A filesystem that cannot make holes frees it all when the job is removed.
            let _ = fallocate(
                &file,
                FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
                start,
                end - start,
            );
        }
    }

    /// Makes `offset` the first byte that is not consumed, even if it was.
    pub(super) fn rewind(&self, offset: u64) {
        let offset = offset.min(self.extent().len);
        self.consume(offset);
        self.extent.send_modify(|extent| {
            self.quota
                .used
                .fetch_add(std::mem::replace(&mut extent.floor, offset) - offset, Ordering::Relaxed);
        });
    }

    /// Takes up the file that an earlier daemon wrote, if there is one.
    pub(super) fn reload(&self) {
        let Ok(file) = self.open(false) else { return };
        let len = file.metadata().map_or(0, |found| found.len());
        // What was consumed is a hole by now.
        let floor = lseek(&*file, 0, Whence::SeekData).map_or(len, |start| start.cast_unsigned().min(len));
        self.quota.used.fetch_add(len - floor, Ordering::Relaxed);
        self.extent.send_replace(Extent { floor, len, closed: false });
    }

    fn file(&self) -> Result<Arc<File>> {
        let open = self.file.lock().clone();
        open.map_or_else(|| self.open(false), Ok)
    }

    fn open(&self, create: bool) -> Result<Arc<File>> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(create)
            .truncate(false)
            .mode(0o600)
            .open(&self.path);
        file.map(Arc::new).map_err(|cause| Error::io("open the job's spool in the store", cause))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let extent = self.extent();
        self.quota.used.fetch_sub(extent.len - extent.floor, Ordering::Relaxed);
        let _ = fs::remove_file(&self.path);
    }
}
