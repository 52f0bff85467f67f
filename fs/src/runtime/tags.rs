//! Changing, renaming and removing the tags of snapshots.

use std::sync::Arc;

use forkd_store::{Digest, Name};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::snapshot::{Meta, Snapshot};
use super::{ROOT, Runtime, Sandbox};
use crate::error::{Error, Result, error};

impl Runtime {
    /// Changes a snapshot's tag durably. It runs to its end even if the caller stops waiting.
    pub(super) async fn edit_tag(
        self: &Arc<Self>,
        snapshot: &Arc<Snapshot>,
        change: impl FnOnce(&mut Digest, &mut Meta) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        snapshot.written().await?;
        let (runtime, snapshot) = (self.clone(), snapshot.clone());
        let edit = move || {
            let _editing = snapshot.editing.blocking_lock();
            runtime.family.lock().get(snapshot.id)?;
            let mut ownership = None;
            let tag = runtime.store.update_tag(&snapshot.name(), |tag| {
                let mut meta = Meta::of(tag)?;
                change(&mut tag.layer, &mut meta)?;
                (ownership, tag.meta) = (meta.ownership, meta.to_value());
                Ok::<_, Error>(())
            })?;
            snapshot.note(&tag);
            *snapshot.ownership.lock() = ownership.unwrap_or(runtime.common_ownership());
            runtime.expiry.notify_one();
            runtime.stock.bell.notify_one();
            Ok(())
        };
        spawn_blocking(edit).await?
    }

    /// Points the tag at one flat layer with the same contents.
    pub(super) async fn compact(self: &Arc<Self>, snapshot: &Arc<Snapshot>) -> Result<()> {
        let chain = self.seed_of(snapshot).await?.0.image().await?.chain.clone();
        if chain.depth() == 0 {
            return Ok(());
        }
        let (store, old) = (self.store.clone(), chain.id());
        let flat = spawn_blocking(move || store.compact(&chain)).await??;
        let flat_id = flat.id();
        self.edit_tag(snapshot, move |layer, _| {
            if ![old, flat_id].contains(layer) {
                return Err(error!(EBUSY, "the snapshot was replaced meanwhile; write compact again"));
            }
            *layer = flat_id;
            Ok(())
        })
        .await?;
        *snapshot.image.lock() = None;
        Ok(())
    }

    pub(super) async fn rename_snapshot(self: &Arc<Self>, snapshot: Arc<Snapshot>, to: Name) -> Result<()> {
        snapshot.written().await?;
        let runtime = self.clone();
        let rename = move || {
            let _editing = snapshot.editing.blocking_lock();
            // Held across the store's change, or a lookup could adopt the new name as a stranger's.
            let mut family = runtime.family.lock();
            family.get(snapshot.id).and(family.check_vacant(ROOT, &to))?;
            let from = snapshot.name();
            runtime.store.rename_tag(&from, &to)?;
            *snapshot.label.lock() = to.clone();
            family.relocate(snapshot.id, ROOT, to)?;
            // Their journals hold the name.
            let names_it = |sandbox: &&Arc<Sandbox>| {
                Arc::ptr_eq(&sandbox.origin.lock(), &snapshot.label)
                    || family.place(sandbox.id).is_ok_and(|(parent, _)| parent == snapshot.id)
            };
            let affected: Vec<_> = family.sandboxes().filter(names_it).cloned().collect();
            drop(family);
            affected.iter().for_each(|sandbox| sandbox.save());
            runtime.announce_snapshot(&snapshot, "moved", &json!({ "from": from }));
            Ok(())
        };
        spawn_blocking(rename).await?
    }

    pub(super) async fn remove_snapshot(self: &Arc<Self>, snapshot: Arc<Snapshot>) -> Result<()> {
        let stored = snapshot.written().await.is_ok();
        let (runtime, id) = (self.clone(), snapshot.id);
        let remove = move || {
            let _editing = snapshot.editing.blocking_lock();
            // Held across the store's change, or a child could be admitted in between.
            let mut family = runtime.family.lock();
            family.check_leaf(snapshot.id)?;
            match stored.then(|| runtime.store.remove_tag(&snapshot.name())) {
                Some(Err(error)) if error.errno() != libc::ENOENT => return Err(error.into()),
                _ => drop(family.remove(snapshot.id)),
            }
            *snapshot.image.lock() = None;
            drop(family);
            runtime.announce_snapshot(&snapshot, "removed", &json!({}));
            runtime.garbage.notify_one();
            Ok::<_, Error>(())
        };
        spawn_blocking(remove).await??;
        self.stock.forget(id).await;
        Ok(())
    }
}
