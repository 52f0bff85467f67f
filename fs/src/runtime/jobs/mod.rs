//! The jobs of one sandbox: its queue, and those that run beside it.

mod handover;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use forkd_store::Name;
use forkd_vmm::{Agent, Channel};
use parking_lot::Mutex;

use super::job::{Ending, OnEnd, Reason, TIMED_OUT, Tape, Verdict};
use super::journal::Journal;
use super::spool::Quota;
use super::{Id, Job, ProgramKind};
use crate::access::Caller;
use crate::command;
use crate::error::{Error, Result, error};
use crate::settings::Settings;

/// The queue keeps this many finished jobs, and takes this many unfinished ones.
const QUEUE_LENGTH: usize = 1000;
const MAX_JOBS: usize = 10_000;
/// The guest enforces timeouts. One that has not done so this much later is overruled.
const TIMEOUT_GRACE: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Table {
    by_id: HashMap<Id, Arc<Job>>,
    by_name: BTreeMap<Name, Id>,
    /// The queue's unfinished jobs. Only the first may run.
    queue: VecDeque<Arc<Job>>,
    /// All its jobs, oldest first.
    history: VecDeque<Arc<Job>>,
    last_number: u64,
    last_serial: u64,
    /// Jobs beside the queue that wait for the guest.
    waiting: Vec<Arc<Job>>,
    /// Present while the guest runs.
    agent: Option<Agent>,
    pauses: u64,
    starts: u64,
    /// Why no job can be made.
    closed: Option<String>,
}

/// Changes whenever a job starts.
#[derive(PartialEq, Eq)]
pub(super) struct Activity {
    pub running: bool,
    starts: u64,
}

pub(crate) struct Jobs {
    table: Mutex<Table>,
    journal: Arc<Journal>,
    /// Whether the sandbox could outlast this daemon.
    lasting: bool,
    quota: Arc<Quota>,
    on_end: OnEnd,
}

fn queue_number(name: &Name) -> Option<u64> {
    let digits = name.as_str().bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| name.as_str().parse().unwrap_or(u64::MAX))
}

impl Jobs {
    pub(super) fn new(
        journal: Arc<Journal>,
        lasting: bool,
        max_output_bytes: u64,
        on_end: OnEnd,
    ) -> Arc<Self> {
        Arc::new(Self {
            table: Mutex::default(),
            journal,
            lasting,
            quota: Quota::new(max_output_bytes),
            on_end,
        })
    }

    pub(crate) fn get(&self, id: Id) -> Result<Arc<Job>> {
        self.table.lock().by_id.get(&id).cloned().ok_or_else(Error::gone)
    }

    pub(crate) fn find(&self, name: &Name) -> Option<Id> {
        self.table.lock().by_name.get(name).copied()
    }

    pub(crate) fn list(&self) -> Vec<(Name, Id)> {
        self.table.lock().by_name.iter().map(|(name, id)| (name.clone(), *id)).collect()
    }

    /// The job whose streams are the sandbox's own.
    pub(crate) fn newest(&self) -> Option<Id> {
        self.table.lock().history.back().map(|job| job.id)
    }

    pub(super) fn retained_bytes(&self) -> u64 {
        self.quota.used()
    }

    pub(super) fn activity(&self) -> Activity {
        let table = self.table.lock();
        Activity { running: table.by_id.values().any(|job| job.state() == "running"), starts: table.starts }
    }

    /// Makes the queue's next job, whose program is now being written.
    pub(crate) fn enqueue(&self, settings: Settings) -> Result<Arc<Job>> {
        let mut table = self.table.lock();
        if table.queue.len() >= QUEUE_LENGTH {
            return Err(error!(
                EAGAIN,
                "{QUEUE_LENGTH} jobs are waiting in the queue; read exit before adding more"
            ));
        }
        let name = command::name(&(table.last_number + 1).to_string())?;
        self.add(&mut table, name, true, Some(settings))
    }

    /// Makes a job that runs beside the queue. One that is `leased` goes when a `.clone` is closed.
    pub(crate) fn create(&self, name: Name, leased: bool) -> Result<Arc<Job>> {
        if queue_number(&name).is_some() {
            return Err(error!(EINVAL, "names that are all digits belong to the queue; add a letter"));
        }
        self.add(&mut self.table.lock(), name, !leased, None)
    }

    fn add(
        &self,
        table: &mut Table,
        name: Name,
        lasting: bool,
        opened: Option<Settings>,
    ) -> Result<Arc<Job>> {
        if let Some(why) = &table.closed {
            return Err(error!(EIO, "{why}"));
        } else if table.by_name.contains_key(&name) {
            return Err(error!(EEXIST, "job {name} exists; choose another name, or remove it first"));
        } else if table.by_id.len() >= MAX_JOBS {
            return Err(error!(EAGAIN, "the sandbox has {MAX_JOBS} jobs; remove finished ones"));
        }
        table.last_serial += 1;
        let lasting = lasting && self.lasting;
        let tape = Tape::new(&self.journal, table.last_serial, &self.quota, lasting, self.on_end.clone());
        let job = Job::new(name, tape, opened)?;
        table.insert(&job);
        Ok(job)
    }

    /// Takes a job's whole program, or why there is none. If nothing is ahead of the job, it is on
    /// its way to the guest when this returns.
    pub(crate) fn submit(
        self: &Arc<Self>,
        caller: Caller,
        job: &Arc<Job>,
        kind: ProgramKind,
        text: Result<Vec<u8>>,
    ) {
        let mut table = self.table.lock();
        match text {
            Ok(text) if !ProgramKind::is_blank(&text) => job.queue(caller, kind, text),
            Ok(_) => {
                job.end(Ending::failed(Reason::Empty, "nothing was written, so there is nothing to run"))
            }
            Err(error) => job.end(Ending::failed(Reason::Empty, &format!("nothing was run: {error}"))),
        }
        self.line_up(&mut table, job);
    }

    fn line_up(self: &Arc<Self>, table: &mut Table, job: &Arc<Job>) {
        if queue_number(&job.name).is_none() {
            table.waiting.push(job.clone());
        }
        self.dispatch(table);
    }

    fn dispatch(self: &Arc<Self>, table: &mut Table) {
        while self.start_due(table) {}
    }

    /// Says whether the queue's first job could not be started, so that the next is due.
    fn start_due(self: &Arc<Self>, table: &mut Table) -> bool {
        table.queue.retain(|job| job.status().is_none());
        let Some(agent) = &table.agent else { return false };
        let due = table.queue.front().cloned().into_iter().chain(table.waiting.drain(..));
        for job in due.filter(|job| job.is_queued()) {
            if let Some((channel, timeout)) = job.start(agent) {
                table.starts += 1;
                tokio::spawn(self.clone().attend(job, channel, timeout));
            }
        }
        table.queue.front().is_some_and(|job| job.status().is_some())
    }

    /// Moves a running job's streams until it ends.
    async fn attend(self: Arc<Self>, job: Arc<Job>, channel: Arc<Channel>, timeout: Option<Duration>) {
        let feed = async {
            job.feed(&channel).await;
            std::future::pending().await
        };
        let verdict = tokio::select! {
            verdict = job.collect(&channel) => verdict,
            ending = self.overrule(timeout) => Verdict::Ended(ending),
            _ = job.exit() => return,
            never = feed => never,
        };
        match verdict {
            Verdict::Ended(ending) => self.end(&job, ending),
            Verdict::NeverStarted => {
                let mut table = self.table.lock();
                job.requeue();
                self.line_up(&mut table, &job);
            }
            // The sandbox ends its jobs, or keeps them for the next guest.
            Verdict::GuestGone => {}
        }
    }

    /// Completes when a guest has had a job's timeout and more, without a pause, and not ended it.
    async fn overrule(&self, timeout: Option<Duration>) -> Ending {
        let Some(timeout) = timeout else { return std::future::pending().await };
        loop {
            let pauses = self.table.lock().pauses;
            tokio::time::sleep(timeout.saturating_add(TIMEOUT_GRACE)).await;
            let table = self.table.lock();
            if table.pauses == pauses && table.agent.is_some() {
                let message = Some("the job timed out, and the guest did not stop it".into());
                return Ending { status: TIMED_OUT, reason: Reason::Timeout, message };
            }
        }
    }

    fn end(self: &Arc<Self>, job: &Job, ending: Ending) {
        let mut table = self.table.lock();
        job.end(ending);
        self.dispatch(&mut table);
    }

    /// Signals `job`, or with `None` the queue's current job. One that has not started never will.
    pub(super) fn signal(self: &Arc<Self>, job: Option<&Arc<Job>>, signal: i32) -> Result<()> {
        const HARMLESS: [i32; 4] = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];
        let mut table = self.table.lock();
        let job = job.or(table.queue.front()).cloned();
        match job.as_ref().map(|job| (job, job.channel())) {
            Some((_, Some(channel))) => channel.signal(signal),
            Some((job, None)) if job.is_queued() && HARMLESS.contains(&signal) => {}
            Some((job, None)) if job.is_queued() => job.end(Ending::signalled(signal)),
            _ => return Err(error!(ESRCH, "no job is running")),
        }
        self.dispatch(&mut table);
        Ok(())
    }

    /// Kills and forgets a job.
    pub(crate) fn remove(self: &Arc<Self>, job: &Arc<Job>) {
        let mut table = self.table.lock();
        job.end(Ending::signalled(libc::SIGKILL));
        table.forget(job);
        self.dispatch(&mut table);
    }
}

impl Table {
    fn insert(&mut self, job: &Arc<Job>) {
        if let Some(number) = queue_number(&job.name) {
            self.last_number = self.last_number.max(number);
            self.queue.push_back(job.clone());
            self.history.push_back(job.clone());
            while self.history.len() > QUEUE_LENGTH && self.history[0].status().is_some() {
                let oldest = self.history[0].clone();
                self.forget(&oldest);
            }
        }
        self.by_name.insert(job.name.clone(), job.id);
        self.by_id.insert(job.id, job.clone());
    }

    fn forget(&mut self, job: &Job) {
        if self.by_id.remove(&job.id).is_some() {
            self.by_name.remove(&job.name);
            self.history.retain(|other| other.id != job.id);
            job.tape.forget();
        }
    }
}
