//! The named snapshots. The store's tags are the truth, since `forkd bake` adds to them from outside.

mod ancestry;
mod describe;
mod meta;
mod snapshot;
mod tag_changes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forkd_store::{Digest, Name, Store, Tag};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use ancestry::Ancestry;
pub use meta::TagMeta;
pub(crate) use snapshot::Snapshot;
use snapshot::{Phase, Summary};

use super::captures::PendingLayer;
use super::deadlines::Deadlines;
use super::id::{Id, ROOT};
use super::images::{ForkSource, Image, Images};
use super::launcher::Compatibility;
use super::registry::Registry;
use super::reporter::Reporter;
use crate::access::Ownership;
use crate::error::{Error, Result, error};
use crate::interrupt::on_disk;
use crate::settings::Settings;

/// What [`Snapshots`] is made from.
pub(super) struct Parts {
    pub registry: Arc<Registry>,
    pub reporter: Arc<Reporter>,
    pub deadlines: Arc<Deadlines>,
    pub images: Arc<Images>,
    pub compatibility: Arc<Compatibility>,
    /// For a tag that records none.
    pub default_ownership: Ownership,
    /// Notified when a tag has been changed or removed.
    pub changed: Arc<Notify>,
}

pub(crate) struct Snapshots {
    parts: Parts,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<Id, Arc<Snapshot>>,
    with_spares: HashSet<Id>,
    ancestry: Ancestry,
    /// How many names have been removed or renamed away. A tag that was read before one of those may be gone.
    names_freed: u64,
}

impl Snapshots {
    pub(super) fn new(parts: Parts) -> Self {
        Self { parts, table: Mutex::default() }
    }

    fn store(&self) -> &Store {
        &self.parts.images.store
    }

    pub(super) fn get(&self, id: Id) -> Option<Arc<Snapshot>> {
        self.table.lock().by_id.get(&id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Snapshot>> {
        self.table.lock().by_id.values().cloned().collect()
    }

    pub(super) fn with_spares(&self) -> Vec<Arc<Snapshot>> {
        let table = self.table.lock();
        table.with_spares.iter().map(|id| table.by_id[id].clone()).collect()
    }

    /// A snapshot that names `layer`.
    pub(super) fn of_layer(&self, layer: Digest) -> Option<Id> {
        self.table.lock().ancestry.snapshots_of(layer).min()
    }

    /// The name of the nearest snapshot that this one is built on.
    pub(crate) fn named_ancestor(&self, snapshot: &Snapshot) -> Option<Name> {
        let (layer, table) = (snapshot.summary().layer?, self.table.lock());
        let ancestor = table.ancestry.tagged_ancestor(layer)?;
        table.ancestry.snapshots_of(ancestor).map(|id| table.by_id[&id].name()).max()
    }

    /// The snapshot with this name, if the daemon has seen it.
    pub(super) fn known(&self, name: &Name) -> Option<Arc<Snapshot>> {
        self.get(self.parts.registry.child(ROOT, name)?)
    }

    /// The snapshot with this name, even if it has just been added from outside.
    pub(crate) async fn find(self: &Arc<Self>, name: &Name) -> Option<Arc<Snapshot>> {
        if let Some(known) = self.known(name) {
            return Some(known);
        }
        let (this, name) = (self.clone(), name.clone());
        on_disk(move || this.load(&name)).await
    }

    /// Learns of all the tags that were added from outside.
    pub(crate) async fn discover(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        let load_all = move || {
            this.store().tags()?.iter().for_each(|name| drop(this.load(name)));
            Ok(())
        };
        on_disk(load_all).await
    }

    /// Adds the snapshot of a tag in the store, unless it is known. It blocks.
    fn load(&self, name: &Name) -> Option<Arc<Snapshot>> {
        loop {
            if let Some(known) = self.known(name) {
                return Some(known);
            }
            let names_freed = self.table.lock().names_freed;
            // A tag that cannot be read is listed too, so that it can be seen and removed.
            let tag = self.store().tag(name).transpose()?;
            let ownership = tag.as_ref().ok().and_then(|tag| TagMeta::of(tag).ok()?.ownership);
            let snapshot = Snapshot::new(name.clone(), Phase::Stored);
            if let Ok(tag) = &tag {
                snapshot.summary.lock().created_unix_ms = tag.created_unix_ms;
            }
            let mut table = self.table.lock();
            if table.names_freed != names_freed {
                continue;
            }
            let added = self.add(&mut table, &snapshot, ownership.unwrap_or(self.parts.default_ownership));
            drop(table);
            if added.is_err() {
                return self.known(name);
            }
            tag.iter().for_each(|tag| self.update_summary(&snapshot, tag, 0));
            let event = if tag.is_ok() { "snapshot.ready" } else { "snapshot.failed" };
            self.parts.reporter.event(snapshot.id, event, &json!({}));
            return Some(snapshot);
        }
    }

    fn add(&self, table: &mut Table, snapshot: &Arc<Snapshot>, ownership: Ownership) -> Result<()> {
        self.parts.registry.add_snapshot(snapshot.id, snapshot.name(), ownership)?;
        table.by_id.insert(snapshot.id, snapshot.clone());
        Ok(())
    }

    /// Adds a failed snapshot in place of a tag that is missing, for sandboxes to be listed under.
    pub(super) fn add_missing(&self, name: Name, ownership: Ownership) -> Result<Id> {
        let missing =
            error!(ENOENT, "it is no longer in the store, and is listed only because it has children");
        let snapshot = Snapshot::new(name, Phase::Failed(missing));
        self.add(&mut self.table.lock(), &snapshot, ownership).map(|()| snapshot.id)
    }

    /// Takes a name for a branch that is about to be captured.
    pub(super) async fn begin_branch(
        self: &Arc<Self>,
        name: Name,
        ownership: Ownership,
    ) -> Result<Arc<Snapshot>> {
        self.find(&name).await;
        let snapshot = Snapshot::new(name, Phase::Capturing);
        self.add(&mut self.table.lock(), &snapshot, ownership).map(|()| snapshot)
    }

    /// Writes a branch's layer and then its tag, in the background. It can be forked at once.
    pub(super) fn write_branch(
        self: &Arc<Self>,
        snapshot: Arc<Snapshot>,
        layer: PendingLayer,
        meta: TagMeta,
    ) -> ForkSource {
        let (this, (sender, source)) = (self.clone(), layer.fork_source());
        snapshot.phase.send_replace(Phase::Writing(source.clone(), meta.clone()));
        spawn_blocking(move || {
            let image = layer.write(true).and_then(|image| this.create_tag(&snapshot, image, &meta));
            let (event, details, phase) = match &image {
                Ok(_) => {
                    ("snapshot.ready", json!({ "mode": meta.mode, "pause_us": meta.pause_us }), Phase::Stored)
                }
                Err(error) => {
                    snapshot.errors.record("branch", error);
                    ("snapshot.failed", json!({ "cause": error.message }), Phase::Failed(error.clone()))
                }
            };
            this.parts.reporter.event(snapshot.id, event, &details);
            snapshot.phase.send_replace(phase);
            sender.send_replace(Some(image));
        });
        source
    }

    fn create_tag(&self, snapshot: &Snapshot, image: Arc<Image>, meta: &TagMeta) -> Result<Arc<Image>> {
        let summary = snapshot.summary();
        let tag =
            Tag { layer: image.chain.id(), created_unix_ms: summary.created_unix_ms, meta: meta.to_value() };
        self.store().create_tag(&summary.name, &tag)?;
        self.update_summary(snapshot, &tag, 0);
        *snapshot.image.lock() = Some(image.clone());
        Ok(image)
    }

    /// Drops a snapshot that has left the registry.
    pub(super) fn forget(&self, id: Id) {
        let mut table = self.table.lock();
        let Some(snapshot) = table.by_id.remove(&id) else { return };
        table.with_spares.remove(&id);
        table.ancestry.retag(id, snapshot.summary().layer, None);
        drop(table);
        self.parts.deadlines.set(id, None);
        *snapshot.image.lock() = None;
        self.parts.images.request_gc();
        self.parts.changed.notify_one();
    }

    /// It blocks.
    fn read_tag(&self, snapshot: &Snapshot) -> Result<(Tag, TagMeta)> {
        let Summary { name, edits, .. } = snapshot.summary();
        let tag = self
            .store()
            .tag(&name)?
            .ok_or_else(|| error!(ENOENT, "the tag {name} is missing from the store"))?;
        self.update_summary(snapshot, &tag, edits);
        TagMeta::of(&tag).map(|meta| (tag, meta))
    }

    /// Takes in the tag as it was after this many `edits`, unless there has been another since. It blocks.
    fn update_summary(&self, snapshot: &Snapshot, tag: &Tag, edits: u64) {
        let (TagMeta { expires_unix_ms, spares, .. }, id) =
            (TagMeta::of(tag).unwrap_or_default(), snapshot.id);
        {
            let (mut table, mut summary) = (self.table.lock(), snapshot.summary.lock());
            if !table.by_id.contains_key(&id) || edits < summary.edits {
                return;
            }
            summary.edits = edits;
            table.ancestry.retag(id, summary.layer.replace(tag.layer), Some(tag.layer));
            if spares > 0 {
                table.with_spares.insert(id);
            } else {
                table.with_spares.remove(&id);
            }
            (summary.created_unix_ms, summary.expires_unix_ms, summary.spares) =
                (tag.created_unix_ms, expires_unix_ms, spares);
            self.parts.deadlines.set(id, expires_unix_ms);
        }
        self.parts.registry.set_layer(id, tag.layer);

        let mut next = Some(tag.layer);
        while let Some(unread) = next.and_then(|layer| self.table.lock().ancestry.first_unread(layer)) {
            // A fork reports a damaged layer. Here it only hides the snapshots below it.
            let Ok(layer) = self.store().layer_info(&unread) else { return };
            self.table.lock().ancestry.set_parent(unread, layer.parent);
            next = layer.parent;
        }
    }

    /// What a child of `snapshot` starts from, once the snapshot is known to be usable.
    pub(super) async fn fork_source(
        self: &Arc<Self>,
        snapshot: &Arc<Snapshot>,
    ) -> Result<(ForkSource, Settings)> {
        if let Phase::Writing(source, meta) =
            snapshot.wait_for(|phase| !matches!(phase, Phase::Capturing)).await
        {
            return Ok((source, spawn_blocking(move || Settings::parse(&meta.settings)).await??));
        }
        snapshot.written().await?;
        let (this, to_read) = (self.clone(), snapshot.clone());
        let open = move || {
            let (tag, meta) = this.read_tag(&to_read)?;
            Ok::<_, Error>((this.parts.images.open_blocking(tag.layer)?, Settings::parse(&meta.settings)?))
        };
        let (image, settings) = spawn_blocking(open).await??;
        let choice = self.parts.compatibility.choose_engine(&image).await?;
        let opened_before = snapshot.image.lock().replace(image.clone());
        if opened_before.is_none_or(|before| before.chain.id() != image.chain.id()) {
            choice.warnings.iter().for_each(|warning| snapshot.errors.record("warning", warning));
        }
        Ok((ForkSource::of(image), settings))
    }

    /// For when the keeper that served their memory has died.
    pub(super) fn close_images(&self) {
        self.all().iter().for_each(|snapshot| *snapshot.image.lock() = None);
    }

    /// The error for a tag that does not exist, naming those that do.
    pub(crate) async fn no_such_tag(&self, name: &str) -> Error {
        let store = self.store().clone();
        let mut tags = on_disk(move || store.tags()).await.unwrap_or_default();
        tags.retain(|tag| !tag.is_cache());
        let mut shown: Vec<&str> = tags.iter().take(40).map(Name::as_str).collect();
        shown.extend((tags.len() > shown.len()).then_some("..."));
        let known = match shown.is_empty() {
            true => "there are none yet".into(),
            false => format!("the tags are {}", shown.join(", ")),
        };
        error!(ENOENT, "there is no snapshot {name:?}; {known}; `forkd bake` and `branch` make new ones")
    }
}
