//! The two background tasks: reclaiming layers, and dropping tags whose time has come.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use super::{Runtime, unix_ms};

/// A collection reads every manifest, so removals that come in a burst share one.
const GATHER: Duration = Duration::from_millis(200);
/// Timers stop while the host sleeps, and its clock can be set, so no wait for a date is longer.
const LONGEST_WAIT_MS: u64 = 60_000;

pub(super) async fn sleep_until_ms(due_ms: u64) {
    while let left @ 1.. = due_ms.saturating_sub(unix_ms(SystemTime::now())) {
        sleep(Duration::from_millis(left.min(LONGEST_WAIT_MS))).await;
    }
}

impl Runtime {
    pub(super) async fn collect_garbage(self: Arc<Self>) {
        loop {
            self.garbage.notified().await;
            sleep(GATHER).await;
            let store = self.store.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || store.gc()).await {
                self.errors.record("gc", error);
            }
        }
    }

    pub(super) async fn expire_snapshots(self: Arc<Self>) {
        loop {
            let snapshots: Vec<_> = self.family.lock().snapshots().collect();
            let mut wait_ms = None;
            for snapshot in snapshots {
                let Some(due) = ({ snapshot.seen.lock().expires_unix_ms }) else { continue };
                let left = due.saturating_sub(unix_ms(SystemTime::now()));
                if left > 0 {
                    wait_ms = Some(left.min(wait_ms.unwrap_or(LONGEST_WAIT_MS)));
                } else if { self.family.lock().check_leaf(snapshot.id) }.is_ok() {
                    match self.remove_snapshot(snapshot.clone()).await {
                        Ok(()) => self.audit_own("expired", snapshot.name().to_string()),
                        Err(error) => snapshot.errors.record("expire", error),
                    }
                }
            }
            let _ =
                timeout(wait_ms.map_or(Duration::MAX, Duration::from_millis), self.expiry.notified()).await;
        }
    }
}
