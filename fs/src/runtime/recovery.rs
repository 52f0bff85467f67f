//! What one daemon leaves, and the next takes up.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forkd_store::Name;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::journal::{Contents, Entry, Journal, Parent, Record, State};
use super::sandbox::Heritage;
use super::snapshot::{Phase, Snapshot};
use super::{Id, Object, ROOT, Runtime, Sandbox, from_unix_ms};
use crate::error::{Result, error};
use crate::settings::Settings;

/// How long a mount waits for adoptions. A sandbox whose VMM hangs stays `starting` beyond it.
const PATIENCE: Duration = Duration::from_secs(20);

type Found = (Arc<Journal>, Record, Contents);

/// Removes the sandboxes of a store that has no daemon, less the hibernated ones.
pub(crate) fn forget_sandboxes(store: &Path) -> Result<()> {
    for (journal, contents) in Journal::read_all(store)? {
        if contents.record.is_some_and(|record| !matches!(record.state, State::Hibernated(_))) {
            journal.erase();
        }
    }
    Ok(())
}

impl Runtime {
    /// Rebuilds the sandboxes in the store. `machines` are the keys of the VMMs that the keeper has.
    pub(super) async fn recover(self: &Arc<Self>, machines: &[String]) -> Result<()> {
        let (found, unreadable) = self.read_journals()?;
        let state_of = |(_, record, _): &Found| record.state.clone();
        let claimed: HashSet<String> = found
            .iter()
            .filter_map(
                |one| if let State::Live { machine, .. } = state_of(one) { Some(machine) } else { None },
            )
            .collect();
        let mut tasks: Vec<JoinHandle<()>> = Vec::new();
        for key in machines.iter().filter(|key| !claimed.contains(*key)) {
            let (keeper, key) = (self.keeper.clone(), key.clone());
            tasks.push(tokio::spawn(async move { keeper.kill(&key).await }));
        }
        let asleep = found.iter().filter(|one| matches!(state_of(one), State::Hibernated(_)));
        let needed: HashSet<Name> =
            asleep.map(|(journal, ..)| journal.key.clone()).chain(unreadable).collect();
        for holder in self.store.holders()?.iter().filter(|holder| !needed.contains(holder)) {
            self.store.let_go(holder)?;
        }

        // Parents come first, each with its id if it is to stay.
        let mut placed: HashMap<Name, Option<Id>> = HashMap::new();
        let keys: HashSet<Name> = found.iter().map(|(journal, ..)| journal.key.clone()).collect();
        let (mut pending, mut rebuilt) = (found, Vec::new());
        while !pending.is_empty() {
            let waits = |(_, record, _): &Found| matches!(&record.parent, Parent::Sandbox(key) if keys.contains(key) && !placed.contains_key(key));
            let (mut later, mut now): (Vec<Found>, Vec<Found>) = pending.into_iter().partition(waits);
            if now.is_empty() {
                // Two moves, of which one went unrecorded, can make a circle.
                now.extend(later.pop());
            }
            for (journal, record, contents) in now {
                let (key, parent) = (journal.key.clone(), self.find_parent(&record, &placed));
                let sandbox = self.rebuild(journal, &record, contents, parent);
                placed.insert(key, sandbox.as_ref().map(|sandbox| sandbox.id));
                match sandbox {
                    Some(sandbox) => rebuilt.push((sandbox, record.expires_unix_ms)),
                    None => tasks.push(self.end_machine_of(record.state)),
                }
            }
            pending = later;
        }
        {
            // A ttl that has run out waits for this lock, and so moves whole children up.
            let _family = self.family.lock();
            rebuilt.iter().for_each(|(sandbox, due_ms)| self.set_deadline(sandbox, *due_ms));
        }
        tasks.extend(rebuilt.iter().map(|(sandbox, _)| sandbox.revive()));
        let all_done = async {
            for task in tasks {
                let _ = task.await;
            }
        };
        let _ = timeout(PATIENCE, all_done).await;
        Ok(())
    }

    /// Gives those that hold a record, and the keys of those that are damaged.
    fn read_journals(&self) -> Result<(Vec<Found>, Vec<Name>)> {
        let (mut found, mut unreadable) = (Vec::new(), Vec::new());
        for (journal, mut contents) in Journal::read_all(self.store.dir())? {
            match (contents.too_new, contents.record.take()) {
                (Some(format), _) => {
                    return Err(error!(
                        EPROTO,
                        "the sandbox in {:?} has format {format}, which needs a newer forkd", journal.dir
                    ));
                }
                (None, Some(record)) => found.push((journal, record, contents)),
                (None, None) if contents.damaged_lines == 0 => journal.erase(),
                (None, None) => {
                    self.errors.record(
                        "adopt",
                        format_args!("the journal in {:?} is damaged; remove that directory", journal.dir),
                    );
                    unreadable.push(journal.key.clone());
                }
            }
        }
        found.sort_by_key(|(_, record, _)| record.created_unix_ms);
        Ok((found, unreadable))
    }

    /// `None` if it went with a `.clone`, its own or an ancestor's.
    fn find_parent(&self, record: &Record, placed: &HashMap<Name, Option<Id>>) -> Option<Id> {
        let (name, layer) = match &record.parent {
            _ if record.leased => return None,
            Parent::Sandbox(key) if placed.contains_key(key) => return placed[key],
            Parent::Sandbox(_) => (&record.origin, None),
            Parent::Tag { name, layer } => (name, *layer),
        };
        let mut family = self.family.lock();
        let renamed = || family.snapshots().find(|tag| layer.is_some() && tag.seen.lock().layer == layer);
        if let Some(snapshot) = family.snapshot(name).or_else(renamed) {
            return Some(snapshot.id);
        }
        let lost = error!(ENOENT, "it is not in the store, and is shown for its children alone");
        let stand_in = Snapshot::new(name.clone(), Phase::Failed(lost), record.ownership);
        family.add(ROOT, name.clone(), Object::Snapshot(stand_in.clone()));
        Some(stand_in.id)
    }

    fn rebuild(
        self: &Arc<Self>,
        journal: Arc<Journal>,
        record: &Record,
        mut contents: Contents,
        parent: Option<Id>,
    ) -> Option<Arc<Sandbox>> {
        let Some(parent) = parent else {
            journal.erase();
            let _ = self.store.let_go(&journal.key);
            return None;
        };
        let (settings, state) = match Settings::parse(&record.settings) {
            Ok(settings) => (settings, record.state.clone()),
            Err(error) => {
                drop(self.end_machine_of(record.state.clone()));
                (Settings::default(), State::Failed { cause: format!("its settings are damaged: {error}") })
            }
        };
        let starting = matches!(state, State::Starting { .. });
        let origin = self.find_snapshot(&record.origin).map(|snapshot| snapshot.label.clone());
        let heritage = Heritage {
            settings,
            origin: origin.unwrap_or_else(|| Arc::new(record.origin.clone().into())),
            ownership: record.ownership,
            leased: false,
            ram: 0,
            inherits_jobs: starting,
        };
        let sandbox = Sandbox::new(self, journal, heritage, from_unix_ms(record.created_unix_ms), state);
        *sandbox.usage.lock() = record.usage;
        {
            let mut family = self.family.lock();
            let name = family.vacant_name(parent, &record.name);
            family.add(parent, name, Object::Sandbox(sandbox.clone()));
        }
        let complain = |cause: &dyn std::fmt::Display| sandbox.errors.record("adopt", cause);
        if contents.damaged_lines > 0 {
            complain(&format_args!(
                "{} lines of its journal are damaged, so jobs may be missing",
                contents.damaged_lines
            ));
        }
        // A guest that starts afresh brings its inherited jobs again.
        contents.jobs.retain(|serial, job| {
            let again = starting && job.started.is_some();
            again.then(|| sandbox.journal.note(&Entry::Forget(*serial))).is_none()
        });
        for name in sandbox.jobs.revive(contents.jobs) {
            complain(&format_args!(
                "the stdin of job {name} was still open, and ends where the daemon stopped"
            ));
        }
        for (port, address) in &record.ports {
            let _ = sandbox
                .ports
                .expose(&sandbox, *port, *address)
                .inspect_err(|error| complain(&format_args!("port {port}: {error}")));
        }
        sandbox.show_recorded_state();
        Some(sandbox)
    }

    fn end_machine_of(&self, state: State) -> JoinHandle<()> {
        let keeper = self.keeper.clone();
        tokio::spawn(async move {
            if let State::Live { machine, .. } = state {
                keeper.kill(&machine).await;
            }
        })
    }

    /// Stops every sandbox that is not hibernated, and admits no more.
    pub(crate) async fn shut_down(&self) {
        let sandboxes: Vec<Arc<Sandbox>> = {
            let mut family = self.family.lock();
            family.close();
            family.sandboxes().cloned().collect()
        };
        let mut stopping = Vec::new();
        for sandbox in &sandboxes {
            if sandbox.is_hibernated() {
                let changing = sandbox.changing.lock().await;
                if sandbox.is_hibernated() {
                    // It must not wake, only to die with the keeper.
                    std::mem::forget(changing);
                    continue;
                }
            }
            stopping.extend(self.splice_out(sandbox.id).map(|(_, stopped)| stopped));
        }
        for stopped in stopping {
            let _ = stopped.await;
        }
        for sandbox in sandboxes.iter().filter(|sandbox| sandbox.is_hibernated()) {
            let _ = tokio::task::block_in_place(|| sandbox.journal.sync());
        }
        self.finish_branches().await;
    }

    /// Waits until the branches and forks that were acknowledged are durable, and writes what journals owe.
    pub(crate) async fn finish_branches(&self) {
        let snapshots: Vec<_> = self.family.lock().snapshots().collect();
        for snapshot in snapshots {
            let _ = snapshot.written().await;
        }
        self.unrecorded_seeds.closed().await;
        let sandboxes: Vec<_> = self.family.lock().sandboxes().cloned().collect();
        sandboxes.iter().for_each(|sandbox| sandbox.journal.catch_up());
    }
}
