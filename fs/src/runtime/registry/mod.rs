//! The names and owners of all snapshots and sandboxes, and the caps that they count against.
//!
//! It is plain data behind one private lock. Each method is atomic, so racing callers can neither take the
//! same name nor pass a cap together.

mod caps;
mod names;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use forkd_store::{Digest, Name};
use parking_lot::Mutex;

use caps::Caps;
pub(super) use caps::{Charge, Load, Size};
use names::Names;

use super::id::{Id, ROOT};
use super::limits::Limits;
use crate::access::Ownership;
use crate::error::{Error, Result, error};

pub(crate) struct Registry(Mutex<Tables>);

struct Tables {
    names: Names,
    entries: HashMap<Id, Entry>,
    caps: Caps,
    /// Tags that a rename in the store is about to take.
    reserved_tags: HashSet<Name>,
    unmounting: bool,
}

struct Entry {
    ownership: Ownership,
    kind: Kind,
}

#[derive(Clone)]
pub(super) enum Kind {
    /// One that is `being_removed` takes no new children.
    Snapshot { layer: Option<Digest>, being_removed: bool },
    /// `key` names its journal.
    Sandbox { key: Name, claim: Charge },
}

/// A sandbox to be added.
pub(super) struct NewSandbox {
    pub id: Id,
    pub name: Name,
    pub key: Name,
}

/// Where an object is, or was until its removal.
pub(super) struct Location {
    pub id: Id,
    pub parent: Id,
    pub name: Name,
    /// From the top of the tree.
    pub path: String,
    pub owner: u32,
}

impl Registry {
    pub(super) fn new(limits: Limits, user_disk_bytes: Option<u64>) -> Self {
        Self(Mutex::new(Tables {
            names: Names::default(),
            entries: HashMap::new(),
            caps: Caps::new(limits, user_disk_bytes),
            reserved_tags: HashSet::new(),
            unmounting: false,
        }))
    }

    pub(crate) fn ownership(&self, id: Id) -> Result<Ownership> {
        self.0.lock().entry(id).map(|entry| entry.ownership)
    }

    pub(super) fn kind(&self, id: Id) -> Result<Kind> {
        self.0.lock().entry(id).map(|entry| entry.kind.clone())
    }

    /// Of a sandbox's guest, or of the one that it hibernated.
    pub(super) fn size(&self, id: Id) -> Size {
        if let Ok(Kind::Sandbox { claim, .. }) = self.kind(id) { claim.size } else { Size::default() }
    }

    pub(super) fn name(&self, id: Id) -> Result<Name> {
        self.0.lock().names.place(id).map(|(_, name)| name.clone())
    }

    pub(super) fn locate(&self, id: Id) -> Result<Location> {
        self.0.lock().locate(id)
    }

    /// Where an object is, from the top of the tree.
    pub(crate) fn path(&self, id: Id) -> Option<String> {
        self.0.lock().names.path(id)
    }

    /// The name and kind of a sandbox's parent.
    pub(super) fn parent(&self, id: Id) -> Result<(Name, Kind)> {
        let tables = self.0.lock();
        let parent = tables.names.place(id)?.0;
        Ok((tables.names.place(parent)?.1.clone(), tables.entry(parent)?.kind.clone()))
    }

    pub(crate) fn child(&self, parent: Id, name: &Name) -> Option<Id> {
        self.0.lock().names.child(parent, name)
    }

    /// In the order of their names.
    pub(crate) fn children(&self, parent: Id) -> Vec<(Name, Id)> {
        self.0.lock().names.children(parent)
    }

    pub(crate) fn child_count(&self, parent: Id) -> usize {
        self.0.lock().names.child_count(parent)
    }

    /// What all sandboxes count for.
    pub(super) fn total(&self) -> Load {
        self.0.lock().caps.total
    }

    /// Fails unless `owner` has room for `own` more, and the host for `all` more.
    pub(super) fn check_caps(&self, owner: u32, own: Load, all: Load) -> Result<()> {
        let caps = &self.0.lock().caps;
        caps.check_user(owner, own)?;
        caps.check_host(all)
    }

    pub(super) fn add_snapshot(&self, id: Id, name: Name, ownership: Ownership) -> Result<()> {
        let mut tables = self.0.lock();
        tables.check_free(ROOT, &name)?;
        tables.add(
            id,
            ROOT,
            name,
            Entry { ownership, kind: Kind::Snapshot { layer: None, being_removed: false } },
        );
        Ok(())
    }

    pub(super) fn set_layer(&self, snapshot: Id, new: Digest) {
        if let Ok(Kind::Snapshot { layer, .. }) = self.0.lock().kind_mut(snapshot) {
            *layer = Some(new);
        }
    }

    /// Fails if [`Self::add_sandboxes`] would now, for sandboxes that each have this `claim`.
    pub(super) fn check_admission(
        &self,
        parent: Id,
        owner: u32,
        names: &[Name],
        claim: Charge,
    ) -> Result<()> {
        let tables = self.0.lock();
        names.iter().try_for_each(|name| tables.check_free(parent, name))?;
        tables.caps.check(owner, claim.load().times(names.len()))
    }

    /// Adds all of them or none.
    pub(super) fn add_sandboxes(
        &self,
        parent: Id,
        sandboxes: Vec<NewSandbox>,
        ownership: Ownership,
        claim: Charge,
    ) -> Result<()> {
        let mut tables = self.0.lock();
        sandboxes.iter().try_for_each(|new| tables.check_free(parent, &new.name))?;
        tables.caps.check(ownership.uid, claim.load().times(sandboxes.len()))?;
        for NewSandbox { id, name, key } in sandboxes {
            tables.add(id, parent, name, Entry { ownership, kind: Kind::Sandbox { key, claim } });
        }
        Ok(())
    }

    /// Adds a sandbox of an earlier daemon, whatever the caps say. If its name is taken, it gets a suffix.
    pub(super) fn adopt_sandbox(&self, parent: Id, sandbox: NewSandbox, ownership: Ownership, claim: Charge) {
        let mut tables = self.0.lock();
        let name = tables.names.free_name(parent, &sandbox.name);
        tables.add(
            sandbox.id,
            parent,
            name,
            Entry { ownership, kind: Kind::Sandbox { key: sandbox.key, claim } },
        );
    }

    /// Changes what a sandbox claims, unless that would pass a cap.
    pub(super) fn try_change_charge(&self, id: Id, change: impl FnOnce(&mut Charge)) -> Result<()> {
        self.0.lock().change_charge(id, true, change)
    }

    /// Changes what a sandbox claims, whatever the caps say.
    pub(super) fn change_charge(&self, id: Id, change: impl FnOnce(&mut Charge)) {
        // A sandbox that has been removed claims nothing.
        let _ = self.0.lock().change_charge(id, false, change);
    }

    /// A sandbox that changes hands must fit under its new owner's caps.
    pub(super) fn change_ownership(
        &self,
        id: Id,
        change: impl FnOnce(Ownership) -> Result<Ownership>,
    ) -> Result<()> {
        let Tables { entries, caps, .. } = &mut *self.0.lock();
        let entry = entries.get_mut(&id).ok_or_else(Error::gone)?;
        let (old, new) = (entry.ownership, change(entry.ownership)?);
        if let Kind::Sandbox { claim, .. } = entry.kind
            && new.uid != old.uid
        {
            caps.check_user(new.uid, claim.load())?;
            caps.remove(old.uid, claim);
            caps.add(new.uid, claim);
        }
        entry.ownership = new;
        Ok(())
    }

    /// Moves a sandbox with its descendants, and says where it was. It never replaces another.
    pub(super) fn move_sandbox(&self, id: Id, parent: Id, name: Name) -> Result<Location> {
        let mut tables = self.0.lock();
        tables.check_free(parent, &name)?;
        if tables.names.ancestry(parent).any(|ancestor| ancestor == id) {
            return Err(error!(EINVAL, "a sandbox cannot move under itself"));
        }
        let from = tables.locate(id)?;
        tables.names.put(id, parent, name);
        Ok(from)
    }

    /// Keeps the tag `name` free for a snapshot until [`Self::finish_rename`].
    pub(super) fn begin_rename(&self, snapshot: Id, name: &Name) -> Result<()> {
        let mut tables = self.0.lock();
        tables.entry(snapshot)?;
        tables.check_free(ROOT, name)?;
        tables.reserved_tags.insert(name.clone());
        Ok(())
    }

    pub(super) fn finish_rename(&self, snapshot: Id, name: &Name, succeeded: bool) {
        let mut tables = self.0.lock();
        tables.reserved_tags.remove(name);
        if succeeded {
            tables.names.put(snapshot, ROOT, name.clone());
        }
    }

    /// Keeps a snapshot without children while its tag is removed from the store, or calls that off.
    pub(super) fn set_being_removed(&self, snapshot: Id, value: bool) -> Result<()> {
        let mut tables = self.0.lock();
        tables.names.check_leaf(snapshot)?;
        if let Kind::Snapshot { being_removed, .. } = tables.kind_mut(snapshot)? {
            *being_removed = value;
        }
        Ok(())
    }

    /// Removes an object that has no children.
    pub(super) fn remove_leaf(&self, id: Id) -> Result<Location> {
        let mut tables = self.0.lock();
        tables.names.check_leaf(id)?;
        tables.remove(id)
    }

    /// Removes an object with its descendants, children first.
    pub(super) fn remove_subtree(&self, id: Id) -> Vec<Location> {
        let mut tables = self.0.lock();
        let subtree = tables.names.subtree(id);
        subtree.into_iter().rev().filter_map(|id| tables.remove(id).ok()).collect()
    }

    /// Removes a sandbox, and moves its children up to its parent. One whose name is taken there gets a suffix.
    /// Gives the children too.
    pub(super) fn splice_out(&self, id: Id) -> Result<(Location, Vec<Id>)> {
        let mut tables = self.0.lock();
        let (removed, children) = (tables.remove(id)?, tables.names.children(id));
        for (name, child) in &children {
            let name = tables.names.free_name(removed.parent, name);
            tables.names.put(*child, removed.parent, name);
        }
        Ok((removed, children.into_iter().map(|(_, child)| child).collect()))
    }

    /// Refuses new names from now on.
    pub(super) fn close(&self) {
        self.0.lock().unmounting = true;
    }
}

impl Tables {
    fn entry(&self, id: Id) -> Result<&Entry> {
        self.entries.get(&id).ok_or_else(Error::gone)
    }

    fn kind_mut(&mut self, id: Id) -> Result<&mut Kind> {
        self.entries.get_mut(&id).map(|entry| &mut entry.kind).ok_or_else(Error::gone)
    }

    fn locate(&self, id: Id) -> Result<Location> {
        let (parent, name) = self.names.place(id)?.clone();
        let path = self.names.path(id).unwrap_or_default();
        Ok(Location { id, parent, name, path, owner: self.entry(id)?.ownership.uid })
    }

    /// Fails unless `parent` could take a child called `name`.
    fn check_free(&self, parent: Id, name: &Name) -> Result<()> {
        if self.unmounting {
            return Err(error!(ESHUTDOWN, "the tree is being unmounted"));
        }
        if parent != ROOT && matches!(self.entry(parent)?.kind, Kind::Snapshot { being_removed: true, .. }) {
            return Err(Error::gone());
        }
        if self.names.child(parent, name).is_some() || (parent == ROOT && self.reserved_tags.contains(name)) {
            return Err(error!(EEXIST, "the name {name} is taken; choose another, or remove it first"));
        }
        Ok(())
    }

    fn add(&mut self, id: Id, parent: Id, name: Name, entry: Entry) {
        if let Kind::Sandbox { claim, .. } = entry.kind {
            self.caps.add(entry.ownership.uid, claim);
        }
        self.names.put(id, parent, name);
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: Id) -> Result<Location> {
        let location = self.locate(id)?;
        self.names.remove(id);
        if let Some(Entry { kind: Kind::Sandbox { claim, .. }, .. }) = self.entries.remove(&id) {
            self.caps.remove(location.owner, claim);
        }
        Ok(location)
    }

    fn change_charge(&mut self, id: Id, within_caps: bool, change: impl FnOnce(&mut Charge)) -> Result<()> {
        let Some(Entry { ownership, kind: Kind::Sandbox { claim, .. } }) = self.entries.get_mut(&id) else {
            return Err(Error::gone());
        };
        let mut new = *claim;
        change(&mut new);
        if within_caps {
            self.caps.check(ownership.uid, new.load().minus(claim.load()))?;
        }
        self.caps.remove(ownership.uid, *claim);
        self.caps.add(ownership.uid, new);
        *claim = new;
        Ok(())
    }
}
