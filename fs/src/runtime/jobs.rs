//! The jobs of one sandbox: its queue, and those that run beside it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forkd_store::Name;
use forkd_vmm::{Agent, Channel, Inherited};
use parking_lot::Mutex;

use super::job::{Ending, Reason, TIMED_OUT};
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
    spool_dir: Arc<Path>,
    quota: Arc<Quota>,
}

fn queue_number(name: &Name) -> Option<u64> {
    let digits = name.as_str().bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| name.as_str().parse().unwrap_or(u64::MAX))
}

impl Jobs {
    pub(super) fn new(spool_dir: Arc<Path>, max_output_bytes: u64) -> Arc<Self> {
        Arc::new(Self { table: Mutex::default(), spool_dir, quota: Quota::new(max_output_bytes) })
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
        Activity { running: table.by_id.values().any(|job| job.channel().is_some()), starts: table.starts }
    }

    /// Makes the queue's next job, whose program is now being written.
    pub(crate) fn enqueue(&self, settings: &Settings) -> Result<Arc<Job>> {
        let mut table = self.table.lock();
        if table.queue.len() >= QUEUE_LENGTH {
            return Err(error!(
                EAGAIN,
                "{QUEUE_LENGTH} jobs are waiting in the queue; read exit before adding more"
            ));
        }
        let name = command::name(&(table.last_number + 1).to_string())?;
        let job = self.add(&mut table, name)?;
        job.open(settings)?;
        Ok(job)
    }

    /// Makes a job that runs beside the queue.
    pub(crate) fn create(&self, name: Name) -> Result<Arc<Job>> {
        if queue_number(&name).is_some() {
            return Err(error!(EINVAL, "names that are all digits belong to the queue; add a letter"));
        }
        self.add(&mut self.table.lock(), name)
    }

    fn add(&self, table: &mut Table, name: Name) -> Result<Arc<Job>> {
        if let Some(why) = &table.closed {
            return Err(error!(EIO, "{why}"));
        } else if table.by_name.contains_key(&name) {
            return Err(error!(EEXIST, "job {name} exists; choose another name, or remove it first"));
        } else if table.by_id.len() >= MAX_JOBS {
            return Err(error!(EAGAIN, "the sandbox has {MAX_JOBS} jobs; remove finished ones"));
        }
        let job = Job::new(name.clone(), &self.spool_dir, &self.quota);
        if let Some(number) = queue_number(&name) {
            table.last_number = table.last_number.max(number);
            table.queue.push_back(job.clone());
            table.history.push_back(job.clone());
            while table.history.len() > QUEUE_LENGTH && table.history[0].status().is_some() {
                let oldest = table.history[0].clone();
                table.forget(&oldest);
            }
        }
        table.by_name.insert(name, job.id);
        table.by_id.insert(job.id, job.clone());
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
        match text.map(|text| kind.program(text)) {
            Ok(Some(program)) => job.queue(caller, program),
            Ok(None) => {
                job.end(Ending::failed(Reason::Empty, "nothing was written, so there is nothing to run"))
            }
            Err(error) => job.end(Ending::failed(Reason::Empty, &format!("nothing was run: {error}"))),
        }
        if queue_number(&job.name).is_none() {
            table.waiting.push(job.clone());
        }
        self.dispatch(&mut table);
    }

    fn dispatch(self: &Arc<Self>, table: &mut Table) {
        table.queue.retain(|job| job.status().is_none());
        let Some(agent) = &table.agent else { return };
        let due = table.queue.front().cloned().into_iter().chain(table.waiting.drain(..));
        for job in due.filter(|job| job.is_queued()) {
            if let Some((channel, timeout)) = job.start(agent) {
                table.starts += 1;
                tokio::spawn(self.clone().attend(job, channel, timeout));
            }
        }
    }

    /// Moves a running job's streams until it ends.
    async fn attend(self: Arc<Self>, job: Arc<Job>, channel: Arc<Channel>, timeout: Option<Duration>) {
        let feed = async {
            job.feed(&channel).await;
            std::future::pending().await
        };
        let ending = tokio::select! {
            ending = job.collect(&channel) => ending,
            ending = self.overrule(timeout) => Some(ending),
            _ = job.exit() => None,
            never = feed => never,
        };
        // When the guest has died, the sandbox ends its jobs.
        if let Some(ending) = ending {
            self.end(&job, ending);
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

    /// Lets jobs start on `agent`, or with `None` holds them back.
    pub(super) fn set_agent(self: &Arc<Self>, agent: Option<Agent>) {
        let mut table = self.table.lock();
        table.pauses += 1;
        table.agent = agent;
        self.dispatch(&mut table);
    }

    /// Opens the table to a new guest, and lists the jobs that are running in it.
    pub(super) fn inherit(self: &Arc<Self>, inherited: Vec<Inherited>) {
        let mut table = self.table.lock();
        table.closed = None;
        for Inherited { name, timeout_left_ms, channel } in inherited {
            let name = table.vacant_name(&name);
            let Ok(job) = self.add(&mut table, name) else { continue };
            if queue_number(&job.name).is_some() {
                table.queue.rotate_right(1);
            }
            let channel = Arc::new(channel);
            job.continue_on(channel.clone());
            tokio::spawn(self.clone().attend(job, channel, timeout_left_ms.map(Duration::from_millis)));
        }
    }

    /// Ends every unfinished job with 125.
    pub(super) fn end_all(&self, reason: Reason, message: &str) {
        let mut table = self.table.lock();
        table.by_id.values().for_each(|job| job.end(Ending::failed(reason, message)));
        (table.agent, table.queue, table.waiting) = (None, VecDeque::new(), Vec::new());
    }

    /// The same, and refuses new jobs with `message`.
    pub(super) fn close(&self, reason: Reason, message: &str) {
        self.table.lock().closed = Some(message.to_owned());
        self.end_all(reason, message);
    }

    /// Frees the output, except what is still being read.
    pub(super) fn forget_all(&self) {
        let mut table = self.table.lock();
        (table.by_id, table.by_name, table.history) = Default::default();
    }
}

impl Table {
    fn forget(&mut self, job: &Job) {
        if self.by_id.remove(&job.id).is_some() {
            self.by_name.remove(&job.name);
            self.history.retain(|other| other.id != job.id);
        }
    }

    /// The name that a guest claims for a job, or the nearest that is valid and free. After a
    /// restore, the old job of that name keeps its output.
    fn vacant_name(&self, claimed: &str) -> Name {
        let claimed = command::name(claimed).ok();
        let alternatives =
            (1..).filter_map(|nth| match claimed.as_ref().map(|name| (name, queue_number(name))) {
                Some((_, Some(_))) => (self.last_number + nth).to_string().parse().ok(),
                Some((name, None)) => format!("{:.48}.{nth}", name.as_str()).parse().ok(),
                None => format!("inherited.{nth}").parse().ok(),
            });
        let countable = |name: &Name| queue_number(name).is_none_or(|number| number < u64::MAX / 2);
        let mut candidates = claimed.clone().filter(countable).into_iter().chain(alternatives);
        candidates.find(|name| !self.by_name.contains_key(name)).expect("the alternatives never end")
    }
}
