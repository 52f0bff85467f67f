//! What the runtime tells `.events`, `.metrics` and the audit log.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use super::snapshot::Snapshot;
use super::{Id, Job, Runtime, Sandbox};
use crate::observe::{Act, Census};

impl Runtime {
    /// The family must not be locked.
    pub(super) fn announce(&self, sandbox: &Sandbox, event: &str, mut details: Value) {
        let path = self.family.lock().path(sandbox.id).unwrap_or_else(|| sandbox.last_path.lock().clone());
        details["id"] = json!(sandbox.journal.key);
        tracing::info!(path, %details, "sandbox {event}");
        let owner = sandbox.ownership.lock().uid;
        self.events.publish(owner, &format!("sandbox.{event}"), &path, &details);
    }

    pub(super) fn announce_snapshot(&self, snapshot: &Snapshot, event: &str, details: &Value) {
        let (owner, name) = ({ snapshot.ownership.lock().uid }, snapshot.name());
        tracing::info!(%name, %details, "snapshot {event}");
        self.events.publish(owner, &format!("snapshot.{event}"), name.as_str(), details);
    }

    /// Nothing is said of the jobs that go with a sandbox which is being removed.
    pub(super) fn announce_end(&self, sandbox: Id, job: &Job) {
        self.metrics.jobs.fetch_add(1, Ordering::Relaxed);
        let (sandbox, path) = {
            let family = self.family.lock();
            let (Ok(sandbox), Some(path)) = (family.sandbox(sandbox), family.path(sandbox)) else { return };
            (sandbox, format!("{path}/jobs/{}", job.name))
        };
        let (status, reason, submitter) = job.verdict();
        let owner = sandbox.ownership.lock().uid;
        self.events.publish(owner, "job.done", &path, &json!({ "exit": status, "reason": reason }));
        let act = Act { uid: submitter, operation: "job ended".into(), path, ..Act::default() };
        self.audit.done(&act, &format!("exit {}", status.unwrap_or_default()));
    }

    /// Audits something that nobody asked for at the time.
    pub(crate) fn audit_own(&self, operation: &str, path: String) {
        self.audit.done(
            &Act { pid: Some(std::process::id()), operation: operation.into(), path, ..Act::default() },
            "ok",
        );
    }

    pub(crate) fn metrics_text(&self) -> String {
        let _ = self.discover_snapshots();
        let (snapshots, sandboxes) = {
            let family = self.family.lock();
            (family.snapshots().count(), family.sandboxes().cloned().collect::<Vec<_>>())
        };
        let mut states = BTreeMap::new();
        sandboxes.iter().for_each(|sandbox| *states.entry(sandbox.state()).or_default() += 1);
        self.metrics.render(&Census {
            snapshots,
            states,
            claimed_bytes: sandboxes.iter().map(|sandbox| sandbox.claim()).sum(),
            max_sandboxes: self.limits.max_sandboxes,
            free_bytes: self.store.free_bytes().unwrap_or(0),
            lost_audit_lines: self.audit.lost_lines(),
        })
    }
}
