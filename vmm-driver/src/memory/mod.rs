//! Capturing what a guest has changed, on an unmodified VMM.

mod kernel;
mod mapping;
mod maps;
mod pages;
mod remap;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use memmap2::{MmapMut, MmapOptions};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use kernel::ScanMode;
pub(crate) use kernel::USERFAULTFD_FLAGS;
pub use kernel::{can_remap, can_track_writes};
use mapping::Mapping;
pub use pages::PageSet;
pub use remap::Layout;

use crate::process::AddressSpace;

pub const PAGE_SIZE: u64 = 4096;

/// A live capture copies at most this many rounds before it pauses, however fast the guest writes.
const MAX_ROUNDS: usize = 8;
/// A round of so few pages took no longer than saving the devices will.
const FEW_PAGES: u64 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaptureMode {
    /// Copy while the guest runs, and pause for the remainder.
    Live,
    /// Pause, and copy what changed since the last capture.
    Diff,
    /// Pause, and copy all that changed since the VMM started, trusting no write tracking.
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Tracking {
    NotYet,
    On,
    /// Some writes went unreported.
    Lost,
}

/// Knows which pages differ from the last capture that was kept.
#[derive(Debug)]
pub(crate) struct Tracker {
    mapping: Mapping,
    pid: u32,
    file: PathBuf,
    size: u64,
    tracking: Tracking,
    /// A scan consumes the kernel's record of writes, so pages stay here until a capture is kept.
    unsaved: PageSet,
    /// The pages given back since then. Each is zero, unless it has been written again.
    released: PageSet,
}

impl Tracker {
    pub(crate) fn new(space: AddressSpace, pid: u32, file: PathBuf, size: u64) -> Self {
        Self {
            mapping: Mapping::new(space),
            pid,
            file,
            size,
            tracking: Tracking::NotYet,
            unsaved: PageSet::default(),
            released: PageSet::default(),
        }
    }

    /// For a machine that another process may have scanned.
    pub(crate) fn assume_all_dirty(&mut self) {
        self.tracking = Tracking::Lost;
    }

    fn located(&mut self) -> io::Result<&mut Mapping> {
        self.mapping.locate(self.pid, &self.file, self.size)?;
        Ok(&mut self.mapping)
    }

    /// Registering for tracking turns off fault-around. Nothing is protected until the first scan.
    pub(crate) fn map_pages_singly(&mut self) -> io::Result<()> {
        self.located()?.track()
    }

    pub(crate) fn touched_pages(&mut self) -> io::Result<PageSet> {
        self.located()?.present()
    }

    pub(crate) fn written_pages(&mut self) -> io::Result<PageSet> {
        self.located()?.private()
    }

    /// See [`Mapping::unshare`].
    pub(crate) fn unshare(&mut self, pages: &PageSet) -> io::Result<()> {
        self.located()?.unshare(pages)
    }

    /// The pages written since they were last protected, or `None` if there is no telling.
    fn written(&mut self, mode: ScanMode) -> Option<PageSet> {
        if self.tracking != Tracking::On {
            return None;
        }
        let written = self.mapping.written(mode).inspect_err(|error| {
            tracing::warn!(pid = self.pid, %error, "write tracking was lost");
            self.tracking = Tracking::Lost;
        });
        written.inspect(|pages| self.unsaved.add(pages)).ok()
    }

    /// Counts every change since the VMM started as unsaved. The two sets grow together, or a page that is in use
    /// would be stored as a zero.
    fn add_all_changes(&mut self) -> io::Result<()> {
        let (unbacked, written) = (self.mapping.unbacked(self.pid)?, self.mapping.anonymous()?);
        self.released.add(&unbacked);
        self.unsaved.add(&written);
        Ok(())
    }

    /// Brings `unsaved` up to date, and turns tracking on where it is off and can be had.
    fn catch_up(&mut self) -> io::Result<()> {
        if self.written(ScanMode::ReportOwnAndProtect).is_some() || self.mapping.track().is_err() {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.tracking, Tracking::On);
        self.written(ScanMode::ReportOwnAndProtect);
        if before == Tracking::Lost {
            self.add_all_changes().inspect_err(|_| self.tracking = Tracking::Lost)?;
        }
        Ok(())
    }
}

/// A guest's changed memory and its device state at one moment.
///
/// The pages include all that differ from the last capture that was [kept](Self::keep), or from the
/// restored snapshot if none was. No other capture of the machine begins while this one exists.
#[derive(Debug)]
pub struct Capture {
    tracker: OwnedMutexGuard<Tracker>,
    /// As large as the guest, but only `pages` are populated.
    image: MmapMut,
    pages: PageSet,
    /// The mode used: `Live` becomes `Diff` where writes are not tracked.
    pub mode: CaptureMode,
    pub device_state: Vec<u8>,
    /// From asking the VMM to pause until it confirmed the resume.
    pub pause: Duration,
}

impl Capture {
    /// Does all that can be done while the guest runs. `drain` waits out the disk's reads that have begun.
    pub(crate) fn begin(
        mut tracker: OwnedMutexGuard<Tracker>,
        mode: CaptureMode,
        drain: impl Fn() -> io::Result<()>,
    ) -> io::Result<Self> {
        tracker.located()?;
        let image = MmapOptions::new().len(to_usize(tracker.size)).no_reserve_swap().map_anon()?;
        // Huge pages would fill 2 MiB for each scattered page.
        let _ = image.advise(memmap2::Advice::NoHugePage);
        if mode != CaptureMode::Full {
            tracker.catch_up()?;
        }
        let pages = PageSet::default();
        let mut capture =
            Self { tracker, image, pages, mode, device_state: Vec::new(), pause: Duration::ZERO };
        if mode == CaptureMode::Live && capture.tracker.tracking == Tracking::On {
            capture.copy_rounds(drain)?;
        }
        Ok(capture)
    }

    fn copy_rounds(&mut self, drain: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let mut round = self.tracker.unsaved.clone();
        let mut before = u64::MAX;
        for left in (0..MAX_ROUNDS).rev() {
            // A page counts as written when a direct read pins it, but is filled later, and no scan sees that.
            drain()?;
            self.copy(&round)?;
            let count = round.count();
            if left == 0 || count <= FEW_PAGES || count >= before {
                break;
            }
            before = count;
            // Only the first scan has many pages of the file to leave out.
            round = self.tracker.written(ScanMode::ReportAndProtect).unwrap_or_default();
        }
        Ok(())
    }

    /// Copies the rest. The guest must be paused and its devices saved, since saving writes to it.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        // Left unprotected, these few come again in the next capture, and the pause is the shorter for it.
        let written =
            if self.mode == CaptureMode::Full { None } else { self.tracker.written(ScanMode::Report) };
        if written.is_none() {
            if self.mode == CaptureMode::Live {
                self.mode = CaptureMode::Diff;
            }
            self.tracker.add_all_changes()?;
        }
        let rest = match written {
            Some(written) if self.mode == CaptureMode::Live => written,
            _ => self.tracker.unsaved.clone(),
        };
        self.copy(&rest)
    }

    fn copy(&mut self, pages: &PageSet) -> io::Result<()> {
        self.tracker.mapping.copy(pages, &mut self.image)?;
        self.pages.add(pages);
        Ok(())
    }

    /// Adds the pages that the guest has [given back](crate::Vm::reclaim), as zeros. `data_in` gives the parts of a range
    /// that are not zero already in what this capture builds on.
    pub fn add_released<I: Iterator<Item = Range<u64>>>(&mut self, data_in: impl Fn(Range<u64>) -> I) {
        self.pages.add(&self.tracker.released.ranges().iter().cloned().flat_map(data_in).collect());
    }

    pub fn pages(&self) -> &PageSet {
        &self.pages
    }

    /// The captured runs of pages, with their offsets, in ascending order.
    pub fn runs(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.pages.ranges().iter().map(|run| (run.start, &self.image[to_usize(run.start)..to_usize(run.end)]))
    }

    /// Records that this capture is durable, so that the next holds only later changes.
    pub fn keep(mut self) {
        (self.tracker.unsaved, self.tracker.released) = Default::default();
    }
}

#[allow(clippy::cast_possible_truncation)] // forkd runs on x86-64 only.
const fn to_usize(value: u64) -> usize {
    value as usize
}
