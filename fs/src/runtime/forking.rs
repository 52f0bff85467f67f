//! Admitting, moving and removing sandboxes. The caller's rights have been checked by then.

use std::sync::Arc;
use std::time::SystemTime;

use forkd_store::Name;
use forkd_vmm::{CaptureMode, Vmm, host};
use serde_json::json;
use tokio::task::JoinHandle;

use super::journal::{Journal, State};
use super::sandbox::Heritage;
use super::{Family, Id, Object, ROOT, Runtime, Sandbox};
use crate::access::Caller;
use crate::error::{Result, error};
use crate::units::format_size;

/// Job output needs room in the store's filesystem.
const MIN_FREE_BYTES: u64 = 1 << 20;

impl Runtime {
    /// Forks a child of `parent` for each name, all from one moment: all or none. One that
    /// is `leased` goes when a `.clone` is closed.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        caller: Caller,
        parent: &Object,
        names: Vec<Name>,
        leased: bool,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let launches = names.len().saturating_sub(self.stock.ready(parent.id(), true));
        match self.check_room(launches) {
            Err(error) if error.errno == nix::Error::EAGAIN => {
                self.stock.make_way(parent.id()).await;
                self.check_room(launches)?;
            }
            room => room?,
        }
        let (seed, settings, origin) = match parent {
            Object::Snapshot(snapshot) => {
                let (seed, settings) = self.seed_of(snapshot).await?;
                snapshot.note_fork();
                (seed, settings, snapshot.label.clone())
            }
            Object::Sandbox(source) => {
                self.admit(&self.family.lock(), caller.uid, parent.id(), &names, source.claim())?;
                let seed = self.capture(source, CaptureMode::Live, None).await?;
                (seed, source.settings.lock().clone(), source.origin.lock().clone())
            }
        };
        self.abilities.check(&settings.bounds.host)?;
        let (ram, inherits_jobs, ttl) = (seed.memory_bytes, seed.running_jobs, settings.bounds.ttl);
        let heritage =
            Heritage { settings, origin, ownership: self.private_to(caller), leased, ram, inherits_jobs };
        let each = heritage.settings.bounds.claim(ram);
        self.admit(&self.family.lock(), caller.uid, parent.id(), &names, each)?;

        let (mut children, state) = (Vec::new(), State::Starting { layer: seed.layer() });
        let mut enrol = || {
            for _ in &names {
                let journal = Journal::create(self.store.dir())?;
                children.push(Sandbox::new(
                    self,
                    journal,
                    heritage.clone(),
                    SystemTime::now(),
                    state.clone(),
                ));
            }
            let mut family = self.family.lock();
            self.admit(&family, caller.uid, parent.id(), &names, each)?;
            for (name, child) in names.iter().zip(&children) {
                family.add(parent.id(), name.clone(), Object::Sandbox(child.clone()));
            }
            drop(family);
            children.iter().try_for_each(|child| {
                self.start_ttl(child, ttl);
                child.enrol()
            })
        };
        if let Err(error) = enrol() {
            for child in children {
                self.discard(child.id);
                child.journal.erase();
            }
            return Err(error);
        }
        for child in &children {
            self.announce(child, "starting", json!({}));
            child.start(seed.clone());
        }
        Ok(children)
    }

    /// `each` is the memory that one child would claim.
    fn admit(&self, family: &Family, owner: u32, parent: Id, names: &[Name], each: u64) -> Result<()> {
        names.iter().try_for_each(|name| family.check_vacant(parent, name))?;
        self.check_caps(family, owner, names.len(), each.saturating_mul(names.len() as u64))
    }

    pub(super) fn check_room(&self, count: usize) -> Result<()> {
        // What an idle child takes. What a busy one will take cannot be known.
        let each: u64 = if self.site.engine.vmm == Vmm::Qemu { 32 << 20 } else { 8 << 20 };
        let needed = each * count as u64;
        if let Some(free) = host::available_memory().filter(|free| *free < needed) {
            let (needed, free) = (format_size(needed), format_size(free));
            return Err(error!(
                EAGAIN,
                "that needs {needed} of memory, and the host has {free} free; remove some sandboxes"
            ));
        }
        if self.store.free_bytes()? < MIN_FREE_BYTES {
            return Err(error!(
                ENOSPC,
                "the filesystem of the store {:?} is full; remove snapshots",
                self.store.dir()
            ));
        }
        Ok(())
    }

    /// Removes a childless snapshot or sandbox, and waits until all that it held is free.
    pub(crate) async fn remove(self: &Arc<Self>, object: Object) -> Result<()> {
        let sandbox = match object {
            Object::Snapshot(snapshot) => return self.remove_snapshot(snapshot).await,
            Object::Sandbox(sandbox) => sandbox,
        };
        {
            let mut family = self.family.lock();
            family.check_leaf(sandbox.id)?;
            family.remove(sandbox.id);
        }
        self.expiry.notify_one();
        Ok(sandbox.retire().await?)
    }

    /// Removes a sandbox with its descendants. Their names are free at once.
    pub(crate) fn discard(&self, sandbox: Id) {
        let removed = self.family.lock().remove(sandbox);
        removed.iter().for_each(|sandbox| drop(sandbox.retire()));
        self.expiry.notify_one();
    }

    /// Removes a sandbox, and moves its children up. Gives where it was, and the task that frees it.
    pub(super) fn splice_out(&self, id: Id) -> Option<((Object, Name), JoinHandle<()>)> {
        let mut family = self.family.lock();
        let (sandbox, (parent, name)) = (family.sandbox(id).ok()?, family.place(id).ok()?);
        let (parent, children) = (family.get(parent).ok()?, family.splice_out(id));
        drop(family);
        for child in children {
            child.save();
            self.announce(&child, "moved", json!({}));
        }
        self.expiry.notify_one();
        Some(((parent, name), sandbox.retire()))
    }

    /// Renames a snapshot, or moves a sandbox undisturbed.
    pub(crate) async fn relocate(self: &Arc<Self>, object: Object, parent: Id, name: Name) -> Result<()> {
        match (object, parent) {
            (Object::Snapshot(snapshot), ROOT) => self.rename_snapshot(snapshot, name).await,
            (Object::Snapshot(_), _) => Err(error!(EPERM, "a snapshot stays at the top of the tree")),
            (Object::Sandbox(_), ROOT) => {
                Err(error!(EPERM, "a sandbox stays in a children/; `branch` makes a snapshot"))
            }
            (Object::Sandbox(sandbox), _) => {
                let mut family = self.family.lock();
                let from = family.path(sandbox.id);
                family.relocate(sandbox.id, parent, name)?;
                drop(family);
                sandbox.save();
                self.announce(&sandbox, "moved", json!({ "from": from }));
                self.expiry.notify_one();
                Ok(())
            }
        }
    }
}
