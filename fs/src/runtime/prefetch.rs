//! Fills a new branch's view with what its first child is about to touch.
//!
//! A branch shares no cached page with its parent, and each miss stops a vCPU for a round trip to
//! the keeper. But every fork of a lineage touches much the same few thousand pages on its way to
//! a first answer, so one child, the scout, is watched, and later views are read ahead from that.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forkd_vmm::{PageSet, Vm};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use parking_lot::Mutex;

/// How long after its start the scout is looked at, unless something needs the answer sooner.
const SCOUTING_TIME: Duration = Duration::from_secs(3);
/// More pages than this are some job's data, which a child may never touch.
const MOST_PAGES: u64 = 8192;
/// The store verifies this much at a time, so a smaller gap is cheaper to read than to skip.
const SMALL_GAP: u64 = 16 << 10;

#[derive(Default)]
enum Knowledge {
    #[default]
    None,
    Scouting(Weak<Vm>),
    Pages(PageSet),
}

/// The pages that a fork touches first. A snapshot shares it with the branches of its descendants.
#[derive(Default)]
pub(super) struct WorkingSet(Mutex<Knowledge>);

impl WorkingSet {
    /// Makes a machine that has just been launched the scout, if one is needed.
    pub(super) async fn offer(self: &Arc<Self>, vm: &Arc<Vm>) {
        {
            let mut knowledge = self.0.lock();
            match &*knowledge {
                Knowledge::Pages(_) => return,
                Knowledge::Scouting(scout) if scout.strong_count() > 0 => return,
                _ => *knowledge = Knowledge::Scouting(Arc::downgrade(vm)),
            }
        }
        vm.map_pages_singly().await;
        let (this, scout, agent) = (self.clone(), Arc::downgrade(vm), vm.agent().clone());
        tokio::spawn(async move {
            if agent.started().await.is_ok() {
                tokio::time::sleep(SCOUTING_TIME).await;
            }
            if let Some(scout) = scout.upgrade() {
                this.debrief(&scout);
            }
        });
    }

    /// Learns what `vm` has touched so far, if it is the scout.
    pub(super) fn debrief(&self, vm: &Arc<Vm>) {
        if matches!(&*self.0.lock(), Knowledge::Scouting(scout) if scout.as_ptr() == Arc::as_ptr(vm)) {
            let pages = vm.touched_pages().filter(|pages| (1..=MOST_PAGES).contains(&pages.count()));
            *self.0.lock() = pages.map_or(Knowledge::None, Knowledge::Pages);
        }
    }

    /// Starts reading `view` ahead, in the background. `changed` are the pages of its newest layer.
    pub(super) fn prefetch(&self, view: PathBuf, changed: &PageSet) {
        let mut pages =
            if let Knowledge::Pages(pages) = &*self.0.lock() { pages.clone() } else { PageSet::default() };
        if changed.count() <= MOST_PAGES {
            pages.add(changed);
        }
        let mut runs: Vec<Range<u64>> = Vec::new();
        for range in pages.ranges() {
            match runs.last_mut() {
                Some(last) if range.start - last.end <= SMALL_GAP => last.end = range.end,
                _ => runs.push(range.clone()),
            }
        }
        // It is only advice, so a failure changes nothing.
        tokio::task::spawn_blocking(move || {
            let view = File::open(view).ok()?;
            runs.iter().try_for_each(|run| {
                let (offset, len) = (run.start.cast_signed(), (run.end - run.start).cast_signed());
                posix_fadvise(&view, offset, len, PosixFadviseAdvice::POSIX_FADV_WILLNEED).ok()
            })
        });
    }
}
