//! A sandbox in the journal, and back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forkd_vmm::{Tenancy, Vm};
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Event, Life, Sandbox};
use crate::error::{Error, Result, error};
use crate::runtime::image::{Seed, Stored, blob_role};
use crate::runtime::journal::{Entry, FORMAT, Parent, Record, State};
use crate::runtime::{Guest, Object, unix_ms};

impl Sandbox {
    /// Its whole record, in `state`.
    pub(super) fn entry(&self, state: &State) -> Entry {
        let origin = self.origin.lock().lock().clone();
        let (parent, name) = {
            let family = self.runtime.family.lock();
            // One that has no place is being removed.
            let (parent, name) = family
                .place(self.id)
                .map_or((None, origin.clone()), |(id, name)| (family.get(id).ok(), name));
            (parent, name)
        };
        let parent = match parent {
            Some(Object::Sandbox(parent)) => Parent::Sandbox(parent.journal.key.clone()),
            Some(Object::Snapshot(tag)) => Parent::Tag { name: tag.name(), layer: tag.seen.lock().layer },
            None => Parent::Tag { name: origin.clone(), layer: None },
        };
        let mut state = state.clone();
        if let (State::Live { limited, .. }, Some(guest)) = (&mut state, self.life.borrow().guest()) {
            *limited |= guest.limited.load(Ordering::Relaxed);
        }
        let expires_unix_ms = self.deadline.lock().as_ref().map(|deadline| deadline.due_ms);
        let (ownership, settings) = ({ *self.ownership.lock() }, { self.settings.lock().render() });
        let usage = *self.usage.lock();
        Entry::Sandbox(Box::new(Record {
            format: FORMAT,
            name,
            parent,
            origin,
            created_unix_ms: unix_ms(self.created),
            expires_unix_ms,
            ownership,
            settings,
            ports: self.ports.list(),
            leased: self.leased,
            usage,
            state,
        }))
    }

    /// Writes its first record.
    pub(in crate::runtime) fn enrol(&self) -> Result<()> {
        let recorded = self.recorded.lock();
        self.journal.commit(&self.entry(&recorded))
    }

    /// Records a change to its name, owner, settings or ports. The family must not be locked.
    pub(crate) fn save(&self) {
        let recorded = self.recorded.lock();
        self.journal.note(&self.entry(&recorded));
        if let State::Hibernated(_) = *recorded {
            let journal = self.journal.clone();
            spawn_blocking(move || journal.sync());
        }
    }

    /// Gives a sandbox that was read from its journal its recorded state, if that needs no guest.
    pub(in crate::runtime) fn show_recorded_state(&self) {
        let state = self.recorded.lock().clone();
        match &state {
            State::Hibernated(slumber) => self.show(Life::Hibernated(*slumber)),
            State::Failed { cause } => self.show(self.fail("run", cause)),
            State::Starting { .. } | State::Live { .. } => {}
        }
    }

    /// Brings its guest back. The task completes once that is there or has failed, or if it must
    /// start afresh, once that has begun.
    pub(in crate::runtime) fn revive(self: &Arc<Self>) -> JoinHandle<()> {
        let this = self.clone();
        tokio::spawn(async move {
            let _changing = this.changing.lock().await;
            let state = this.recorded.lock().clone();
            let taken_up = tokio::select! {
                biased;
                () = this.removed() => Err(Error::gone()),
                taken_up = this.take_up(state.clone()) => taken_up,
            };
            let Err(error) = taken_up else { return };
            if let State::Live { machine, .. } = state {
                this.runtime.keeper.kill(&machine).await;
            }
            this.apply(Event::NotStarted(error!(EIO, "it could not be adopted: {error}"))).await;
        })
    }

    async fn take_up(self: &Arc<Self>, state: State) -> Result<()> {
        let runtime = &self.runtime;
        match state {
            State::Hibernated(_) | State::Failed { .. } => {}
            State::Starting { layer: None } => {
                return Err(error!(
                    EIO,
                    "the daemon stopped before the moment that it was forked from was stored"
                ));
            }
            State::Starting { layer: Some(layer) } => {
                let seed = Seed::of(runtime.open_image(layer).await?);
                self.claim.lock().ram = seed.memory_bytes;
                self.start(seed);
            }
            State::Live { machine: key, layer, session, limited, paused } => {
                let console = self.console.lock().clone();
                let arrival = self.arrival(&self.console)?;
                let process = runtime.keeper.adopt(&key, console.clone()).await.map_err(|failure| {
                    match failure.errno {
                        libc::ESRCH => error!(ESRCH, "its VMM {}", failure.message),
                        _ => Error::from(failure),
                    }
                })?;
                let image = runtime.open_image(layer).await?;
                let roots = Stored::blobs(&runtime.store, &image.chain, blob_role::ROOT).len();
                let tenancy =
                    Tenancy { name: arrival.name, console, session: Some(session), ..Tenancy::default() };
                let vm = Vm::adopt(
                    process,
                    &image.stored.machine,
                    &runtime.keeper.view_path(layer),
                    roots,
                    tenancy,
                )
                .await?;
                self.claim.lock().ram = image.chain.memory_bytes();
                let guest = Guest::new(key, Arc::new(vm), image, AtomicBool::new(limited));
                self.jobs.pick_up(guest.vm.agent());
                // The last daemon may have died between changing these and recording them.
                let restrained = guest.vm.restrain(arrival.bounds.host.clone()).await.map_err(Error::from);
                if let Err(error) = restrained.and(guest.limit(&arrival.bounds).await) {
                    self.errors.record("adopt", error);
                }
                // It may also have died in the pause of a branch.
                let paused = paused && guest.vm.is_paused().await;
                guest.vm.set_paused(paused).await?;
                if !paused {
                    guest.vm.agent().release();
                }
                self.apply(Event::Rejoined { guest, paused }).await;
            }
        }
        Ok(())
    }
}
