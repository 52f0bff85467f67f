//! The jobs of a sandbox as its guest, its VMM or its daemon changes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use forkd_store::Name;
use forkd_vmm::{Agent, Inherited};

use super::{Jobs, Table, queue_number};
use crate::command;
use crate::runtime::Job;
use crate::runtime::job::{Ending, Reason, Tape};
use crate::runtime::journal::JobRecord;

impl Jobs {
    /// Lets jobs start on `agent`, or with `None` holds them back.
    pub(in crate::runtime) fn set_agent(self: &Arc<Self>, agent: Option<Agent>) {
        let mut table = self.table.lock();
        table.pauses += 1;
        table.agent = agent;
        self.dispatch(&mut table);
    }

    /// Opens the table to a new guest, and lists the jobs that are running in it.
    pub(in crate::runtime) fn inherit(self: &Arc<Self>, inherited: Vec<Inherited>, session: u64) {
        let mut table = self.table.lock();
        table.closed = None;
        for Inherited { name, timeout_left_ms, channel } in inherited {
            let name = table.vacant_name(&name);
            let Ok(job) = self.add(&mut table, name, true, None) else { continue };
            if queue_number(&job.name).is_some() {
                table.queue.rotate_right(1);
            }
            let channel = Arc::new(channel);
            job.continue_on(channel.clone(), session);
            tokio::spawn(self.clone().attend(job, channel, timeout_left_ms.map(Duration::from_millis)));
        }
    }

    /// The guest has been put to sleep with its running jobs in it. Gives them.
    pub(in crate::runtime) fn detach(&self) -> Vec<Arc<Job>> {
        let mut table = self.table.lock();
        table.agent = None;
        table.by_id.values().for_each(|job| job.detach());
        table.by_id.values().filter(|job| job.state() == "running").cloned().collect()
    }

    /// Takes the jobs that are away up again, on their guest's new connection.
    pub(in crate::runtime) fn pick_up(self: &Arc<Self>, agent: &Agent) {
        for job in self.table.lock().by_id.values() {
            if let Some((channel, timeout)) = job.pick_up(agent) {
                tokio::spawn(self.clone().attend(job.clone(), channel, timeout));
            }
        }
    }

    /// Fills the table from the journal. Gives the names of the jobs whose input was cut short.
    pub(in crate::runtime) fn revive(&self, records: BTreeMap<u64, JobRecord>) -> Vec<Name> {
        let serial = |file: &str| file.split('.').next()?.parse().ok();
        self.journal.sweep(|file| serial(file).is_some_and(|serial| records.contains_key(&serial)));
        let (mut table, mut cut_short) = (self.table.lock(), Vec::new());
        for (serial, record) in records {
            table.last_serial = serial;
            let Some((job, cut)) =
                Job::revive(record, Tape::new(&self.journal, serial, &self.quota, true, self.on_end.clone()))
            else {
                continue;
            };
            cut_short.extend(cut.then(|| job.name.clone()));
            table.insert(&job);
            match queue_number(&job.name) {
                Some(_) if job.state() == "running" => table.queue.rotate_right(1),
                None if job.is_queued() => table.waiting.push(job),
                _ => {}
            }
        }
        table.queue.retain(|job| job.status().is_none());
        cut_short
    }

    /// Ends the jobs that wait for a guest which cannot be had.
    pub(in crate::runtime) fn refuse_queued(&self, message: &str) {
        let mut table = self.table.lock();
        let queued = table.by_id.values().filter(|job| job.is_queued());
        queued.for_each(|job| job.end(Ending::failed(Reason::SandboxFailed, message)));
        table.queue.retain(|job| job.status().is_none());
        table.waiting.clear();
    }

    /// Ends every unfinished job with 125.
    pub(in crate::runtime) fn end_all(&self, reason: Reason, message: &str) {
        let mut table = self.table.lock();
        table.by_id.values().for_each(|job| job.end(Ending::failed(reason, message)));
        (table.agent, table.queue, table.waiting) = (None, VecDeque::new(), Vec::new());
    }

    /// Refuses new jobs with `message`, until the next guest.
    pub(in crate::runtime) fn refuse(&self, message: String) {
        self.table.lock().closed = Some(message);
    }

    /// Ends every unfinished job for the reason that new ones are [refused](Self::refuse).
    pub(in crate::runtime) fn close(&self) {
        let message = self.table.lock().closed.clone().unwrap_or_default();
        self.end_all(Reason::SandboxFailed, &message);
    }

    /// Frees the output, except what is still being read.
    pub(in crate::runtime) fn forget_all(&self) {
        let mut table = self.table.lock();
        (table.by_id, table.by_name, table.history) = Default::default();
    }
}

impl Table {
    /// The name that a guest claims for a job, or the nearest that is valid and free. After a
    /// restore, the old job of that name keeps its output.
    fn vacant_name(&self, claimed: &str) -> Name {
        let claimed = command::name(claimed).ok();
        let alternatives =
            (1..).filter_map(|nth| match claimed.as_ref().map(|name| (name, queue_number(name))) {
                Some((_, Some(_))) => (self.last_number + nth).to_string().parse().ok(),
                Some((name, None)) => Some(name.numbered(nth)),
                None => format!("inherited.{nth}").parse().ok(),
            });
        let countable = |name: &Name| queue_number(name).is_none_or(|number| number < u64::MAX / 2);
        let mut candidates = claimed.clone().filter(countable).into_iter().chain(alternatives);
        candidates.find(|name| !self.by_name.contains_key(name)).expect("the alternatives never end")
    }
}
