//! Calls the OOM killer when programs no longer have room for their own code.
//!
//! The kernel kills only when it can reclaim nothing, and it can always evict code that is needed
//! again a moment later. A process that grows slowly would make the guest crawl for minutes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use super::figure;
use crate::cgroup::EVERYTHING;
use crate::console::{Step, tolerate};
use crate::watch::{Event, Watch, is_due};

/// The least time between two looks. There are none while the limit is not being hit.
const PAUSE: Duration = Duration::from_millis(250);
/// A longer gap between two looks means that the pressure had lifted.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// How many looks in a row must find the guest starved.
const PATIENCE: u32 = 5;

pub struct Starvation {
    /// Signals each time the cgroup hits its limit.
    events: File,
    limit: u64,
    pause_ends: Option<Instant>,
    streak: Option<Streak>,
}

struct Streak {
    looks: u32,
    latest: Instant,
    oom_kills: u64,
}

impl Starvation {
    pub fn new(limit: u64) -> io::Result<Self> {
        let events = File::open(format!("{EVERYTHING}/memory.events"))?;
        let starvation = Self { events, limit, pause_ends: None, streak: None };
        starvation.rearm();
        Ok(starvation)
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        if self.pause_ends.is_none() {
            watch.add(&self.events, PollFlags::POLLPRI, Event::MemoryLimit);
        }
        watch.until(self.pause_ends);
    }

    pub fn advance(&mut self) {
        if is_due(self.pause_ends) {
            self.pause_ends = None;
        }
    }

    /// Any kill starts the count afresh, so that its victim has time to give its memory back.
    pub fn on_limit(&mut self, oom_kills: u64) {
        self.rearm();
        let now = Instant::now();
        self.pause_ends = Some(now + PAUSE);
        let earlier = self
            .streak
            .take()
            .filter(|streak| streak.oom_kills == oom_kills && now - streak.latest < LONGEST_GAP);
        if self.room().is_none_or(|room| room >= (self.limit / 32).clamp(12 << 20, 32 << 20)) {
            return;
        }
        let looks = earlier.map_or(1, |streak| streak.looks + 1);
        if looks < PATIENCE {
            self.streak = Some(Streak { looks, latest: now, oom_kills });
        } else {
            // The kernel picks the victim, and does nothing if there is none.
            tolerate(fs::write("/proc/sysrq-trigger", "f").step("call the OOM killer"));
        }
    }

    /// The memory that is free or could be reclaimed.
    fn room(&self) -> Option<u64> {
        let read = |name| fs::read_to_string(format!("{EVERYTHING}/memory.{name}")).ok();
        let (used, statistics) = (read("current")?.trim().parse().ok()?, read("stat")?);
        let caches =
            ["active_file", "inactive_file", "slab_reclaimable"].map(|name| figure(&statistics, name));
        Some(self.limit.saturating_sub(used) + caches.into_iter().sum::<Option<u64>>()?)
    }

    fn rearm(&self) {
        let _ = self.events.read_at(&mut [0; 128], 0);
    }
}
