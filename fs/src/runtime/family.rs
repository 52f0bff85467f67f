//! Who is whose child, and by what name. One lock covers it all, so each change is atomic.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use forkd_store::Name;

use super::snapshot::Snapshot;
use super::{Id, Sandbox};
use crate::access::Ownership;
use crate::error::{Error, ErrorLog, Result, error};

/// The parent of every snapshot.
pub(crate) const ROOT: Id = 0;

#[derive(Clone)]
pub(crate) enum Object {
    Snapshot(Arc<Snapshot>),
    Sandbox(Arc<Sandbox>),
}

impl Object {
    pub(crate) fn id(&self) -> Id {
        match self {
            Self::Snapshot(snapshot) => snapshot.id,
            Self::Sandbox(sandbox) => sandbox.id,
        }
    }

    pub(crate) fn errors(&self) -> &ErrorLog {
        match self {
            Self::Snapshot(snapshot) => &snapshot.errors,
            Self::Sandbox(sandbox) => &sandbox.errors,
        }
    }

    pub(crate) fn ownership(&self) -> Ownership {
        match self {
            Self::Snapshot(snapshot) => *snapshot.ownership.lock(),
            Self::Sandbox(sandbox) => *sandbox.ownership.lock(),
        }
    }

    pub(crate) fn created(&self) -> SystemTime {
        match self {
            Self::Snapshot(snapshot) => snapshot.created(),
            Self::Sandbox(sandbox) => sandbox.created,
        }
    }
}

struct Member {
    object: Object,
    parent: Id,
    name: Name,
}

#[derive(Default)]
pub(crate) struct Family {
    members: HashMap<Id, Member>,
    /// Has no empty entry.
    children: HashMap<Id, BTreeMap<Name, Id>>,
    closed: bool,
}

impl Family {
    pub(crate) fn get(&self, id: Id) -> Result<Object> {
        self.member(id).map(|member| member.object.clone())
    }

    pub(crate) fn sandbox(&self, id: Id) -> Result<Arc<Sandbox>> {
        match self.get(id)? {
            Object::Sandbox(sandbox) => Ok(sandbox),
            Object::Snapshot(_) => Err(Error::gone()),
        }
    }

    /// An object's parent and name.
    pub(crate) fn place(&self, id: Id) -> Result<(Id, Name)> {
        self.member(id).map(|member| (member.parent, member.name.clone()))
    }

    /// Where an object is, from the top of the tree.
    pub(crate) fn path(&self, id: Id) -> Option<String> {
        let ancestry =
            std::iter::successors(Some(self.members.get(&id)?), |member| self.members.get(&member.parent));
        let mut names: Vec<&str> = ancestry.map(|member| member.name.as_str()).collect();
        names.reverse();
        Some(names.join("/children/"))
    }

    /// Tells a sandbox that is about to lose its place what that was.
    fn part_with(&self, id: Id) {
        if let (Ok(sandbox), Some(path)) = (self.sandbox(id), self.path(id)) {
            *sandbox.last_path.lock() = path;
        }
    }

    pub(crate) fn child(&self, parent: Id, name: &Name) -> Option<Id> {
        self.children.get(&parent)?.get(name).copied()
    }

    pub(crate) fn children(&self, parent: Id) -> impl Iterator<Item = (&Name, Id)> {
        self.children.get(&parent).into_iter().flatten().map(|(name, id)| (name, *id))
    }

    pub(crate) fn child_count(&self, parent: Id) -> usize {
        self.children.get(&parent).map_or(0, BTreeMap::len)
    }

    pub(super) fn snapshot(&self, name: &Name) -> Option<Arc<Snapshot>> {
        match self.get(self.child(ROOT, name)?) {
            Ok(Object::Snapshot(snapshot)) => Some(snapshot),
            _ => None,
        }
    }

    pub(super) fn snapshots(&self) -> impl Iterator<Item = Arc<Snapshot>> {
        self.children(ROOT).filter_map(|(name, _)| self.snapshot(name))
    }

    pub(super) fn sandboxes(&self) -> impl Iterator<Item = &Arc<Sandbox>> {
        self.members.values().filter_map(|member| match &member.object {
            Object::Sandbox(sandbox) => Some(sandbox),
            Object::Snapshot(_) => None,
        })
    }

    pub(super) fn sandbox_count(&self) -> usize {
        self.members.len() - self.child_count(ROOT)
    }

    /// Fails unless `parent` could take a child called `name`.
    pub(super) fn check_vacant(&self, parent: Id, name: &Name) -> Result<()> {
        if self.closed {
            return Err(error!(ESHUTDOWN, "the tree is being unmounted"));
        }
        if parent != ROOT {
            self.member(parent)?;
        }
        match self.child(parent, name) {
            Some(_) => Err(error!(EEXIST, "the name {name} is taken; choose another, or remove it first")),
            None => Ok(()),
        }
    }

    /// Fails unless `id` is present and childless.
    pub(super) fn check_leaf(&self, id: Id) -> Result<()> {
        self.member(id)?;
        match self.child_count(id) {
            0 => Ok(()),
            count => {
                Err(error!(ENOTEMPTY, "it has {count} in children/; remove or move them, or use rm -rf"))
            }
        }
    }

    /// The name must be [vacant](Self::check_vacant).
    pub(super) fn add(&mut self, parent: Id, name: Name, object: Object) {
        self.children.entry(parent).or_default().insert(name.clone(), object.id());
        self.members.insert(object.id(), Member { object, parent, name });
    }

    /// Removes an object with its descendants, and gives the sandboxes among them.
    pub(super) fn remove(&mut self, id: Id) -> Vec<Arc<Sandbox>> {
        let (mut doomed, mut next, mut sandboxes) = (vec![id], 0, Vec::new());
        while let Some(id) = doomed.get(next).copied() {
            doomed.extend(self.children(id).map(|(_, child)| child));
            next += 1;
        }
        // Children first, while their paths are whole.
        for id in doomed.into_iter().rev() {
            self.part_with(id);
            if let Some(Object::Sandbox(sandbox)) = self.unlink(id) {
                sandboxes.push(sandbox);
            }
        }
        sandboxes
    }

    /// Moves an object, with its descendants. It never replaces another.
    pub(super) fn relocate(&mut self, id: Id, parent: Id, name: Name) -> Result<()> {
        self.check_vacant(parent, &name)?;
        let mut ancestry = std::iter::successors(Some(parent), |id| Some(self.members.get(id)?.parent));
        if ancestry.any(|ancestor| ancestor == id) {
            return Err(error!(EINVAL, "a sandbox cannot move under itself"));
        }
        let object = self.unlink(id).ok_or_else(Error::gone)?;
        self.add(parent, name, object);
        Ok(())
    }

    /// Removes a sandbox, and puts its children in its place. One whose name is taken there gets a
    /// suffix. Gives the children.
    pub(super) fn splice_out(&mut self, id: Id) -> Vec<Arc<Sandbox>> {
        let Ok((parent, _)) = self.place(id) else { return Vec::new() };
        self.part_with(id);
        self.unlink(id);
        let children: Vec<(Name, Id)> =
            self.children(id).map(|(name, child)| (name.clone(), child)).collect();
        for (name, child) in &children {
            if let Some(object) = self.unlink(*child) {
                self.add(parent, self.vacant_name(parent, name), object);
            }
        }
        children.iter().filter_map(|(_, child)| self.sandbox(*child).ok()).collect()
    }

    /// `wanted`, or the nearest name that is free under `parent`.
    pub(super) fn vacant_name(&self, parent: Id, wanted: &Name) -> Name {
        let others = (1..).map(|nth| wanted.numbered(nth));
        let mut names = std::iter::once(wanted.clone()).chain(others);
        names.find(|name| self.child(parent, name).is_none()).expect("the alternatives never end")
    }

    /// Refuses new names from now on.
    pub(super) fn close(&mut self) {
        self.closed = true;
    }

    fn member(&self, id: Id) -> Result<&Member> {
        self.members.get(&id).ok_or_else(Error::gone)
    }

    fn unlink(&mut self, id: Id) -> Option<Object> {
        let Member { object, parent, name } = self.members.remove(&id)?;
        let siblings = self.children.get_mut(&parent)?;
        siblings.remove(&name);
        if siblings.is_empty() {
            self.children.remove(&parent);
        }
        Some(object)
    }
}
