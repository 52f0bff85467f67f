//! Starting, pausing and restoring a sandbox.

use std::sync::Arc;

use forkd_vmm::Console;
use parking_lot::Mutex;

use super::{Event, Life, Sandbox};
use crate::error::{Result, error};
use crate::runtime::image::Seed;
use crate::runtime::journal::State;
use crate::runtime::snapshot::Label;
use crate::runtime::starting::Arrival;

impl Sandbox {
    /// What its next guest is to be.
    pub(super) fn arrival<'a>(&self, console: &'a Mutex<Console>) -> Result<Arrival<'a>> {
        let (_, name) = self.runtime.family.lock().place(self.id)?;
        Ok(Arrival {
            name: name.to_string(),
            session: None,
            bounds: self.settings.lock().bounds.clone(),
            console,
        })
    }

    pub(super) async fn removed(&self) {
        self.life_when(|life| matches!(life, Life::Removed)).await;
    }

    /// Starts its first guest, in the background.
    pub(in crate::runtime) fn start(self: &Arc<Self>, seed: Seed) {
        let (this, unrecorded) = (self.clone(), self.runtime.unrecorded_seeds.subscribe());
        let start = async move {
            let overtaken = || async { drop(this.present_guest().await) };
            if seed.layer().is_none() {
                tokio::select! {
                    _ = seed.clone().image() => this.note_seed(&seed),
                    () = overtaken() => {}
                }
            }
            drop(unrecorded);
            let started =
                async { this.runtime.start_guest(seed, this.arrival(&this.console)?, overtaken()).await };
            let event =
                started.await.map_or_else(Event::NotStarted, |(guest, ready)| Event::Started(guest, ready));
            this.apply(event).await;
        };
        *self.first_start.lock() = Some(tokio::spawn(start));
    }

    /// Lets the next daemon start it afresh, now that its layer is written.
    fn note_seed(&self, seed: &Seed) {
        if let State::Starting { layer } = &mut *self.recorded.lock() {
            *layer = seed.layer();
        }
        self.save();
    }

    pub(in crate::runtime) async fn wait(self: &Arc<Self>) -> Result<()> {
        self.guest().await?;
        match *self.life.borrow() {
            Life::Paused(_) => Err(error!(EBUSY, "the sandbox is paused; write resume first")),
            _ => Ok(()),
        }
    }

    pub(in crate::runtime) async fn set_paused(self: &Arc<Self>, paused: bool) -> Result<()> {
        self.guest().await?;
        let this = self.clone();
        let turn = async move {
            let _changing = this.changing.lock().await;
            let guest = this.present_guest().await?;
            guest.vm.set_paused(paused).await?;
            this.apply(Event::Turned { guest: guest.id, paused }).await;
            Ok(())
        };
        tokio::spawn(turn).await?
    }

    /// Replaces the guest with a fork of `seed`. The old one runs on until the new one answers.
    pub(in crate::runtime) async fn restore(self: &Arc<Self>, seed: Seed, origin: Label) -> Result<()> {
        let this = self.clone();
        let restore = async move {
            let _changing = this.changing.lock().await;
            let (runtime, console, ram) = (&this.runtime, Mutex::default(), seed.memory_bytes);
            let arrival = this.arrival(&console)?;
            runtime.change_claim(&this, |claim| claim.incoming = ram)?;
            let started = runtime.start_guest(seed, arrival, this.removed()).await;
            let (guest, ready) = started.inspect_err(|_| this.claim.lock().incoming = 0)?;
            (*this.console.lock(), *this.origin.lock()) = (console.into_inner(), origin);
            let stop_old = this.apply(Event::Restored(guest, ready));
            runtime.change_claim(&this, |claim| (claim.ram, claim.incoming) = (ram, 0))?;
            stop_old.await;
            Ok(())
        };
        tokio::spawn(restore).await?
    }
}
