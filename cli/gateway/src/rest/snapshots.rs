//! Listing, describing and removing snapshots.

use std::time::Duration;

use forkd_client::{Errno, Error, Id, Name, Result, SnapshotInfo, Tree};
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::Reply;
use super::request::{Call, Named, Query};
use super::response::{no_content, ok};

pub(super) fn describe(tree: &Tree, info: &SnapshotInfo) -> Value {
    let mut snapshot = json!({
        "tag": info.name,
        "dir": tree.path_of(&info.name).to_string_lossy(),
        "created_at_unix": info.created_unix_ms / 1000,
        "status": info.state,
        "bootable": info.state == "ready",
    });
    if let Some(mode) = &info.mode {
        snapshot["mode"] = json!(mode);
        snapshot["branched_from"] =
            json!(info.source.as_deref().and_then(Id::of_path).map(|id| id.to_string()));
        // Clients take it for a whole number. Rounding up never flatters.
        let pause = info.pause_ms.and_then(|millis| Duration::try_from_secs_f64(millis / 1000.0).ok());
        snapshot["pause_ms"] = json!(pause.map(|pause| pause.as_micros().div_ceil(1000)));
    }
    snapshot
}

/// The tags whose nearest named ancestor is `tag`.
fn dependents(all: &[SnapshotInfo], tag: &Name) -> Vec<Name> {
    all.iter().filter(|other| other.parent.as_ref() == Some(tag)).map(|other| other.name.clone()).collect()
}

fn joined(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

pub(super) async fn list(call: Call) -> Reply {
    let all = call.work(|call| call.gateway.tree.named_snapshots()).await?;
    Ok(ok(&all.iter().map(|info| describe(&call.gateway.tree, info)).collect::<Vec<_>>()))
}

pub(super) async fn detail(call: Call, Named(tag): Named) -> Reply {
    let (info, all) =
        call.work(move |call| Ok((call.snapshot(&tag)?.info()?, call.gateway.tree.snapshots()?))).await?;
    let parent_of = |tag: &Name| all.iter().find(|other| other.name == *tag)?.parent.clone();
    // Tags may be renamed while they are read, so the walk is bounded.
    let mut ancestors: Vec<Name> =
        std::iter::successors(info.parent.clone(), parent_of).take(all.len()).collect();
    ancestors.reverse();
    Ok(ok(&json!({
        "tag": info.name,
        "dir": call.gateway.tree.path_of(&info.name).to_string_lossy(),
        "created_at_unix": info.created_unix_ms / 1000,
        "memory_logical_bytes": info.memory_bytes,
        "memory_physical_bytes": info.page_bytes,
        "vmstate_bytes": info.device_state_bytes,
        "parent_tag": info.parent,
        "parent_content_hash": info.parent_id,
        "chain_depth": info.depth,
        "ancestors": ancestors,
        "dependents": dependents(&all, &info.name),
    })))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Removal {
    cascade: bool,
    force: bool,
}

pub(super) async fn remove(call: Call, Named(tag): Named, Query(removal): Query<Removal>) -> Reply {
    if removal.cascade && removal.force {
        return Err(Error::invalid("give cascade or force, not both").into());
    }
    call.work(move |call| remove_tags(call, &tag, &removal)).await?;
    Ok(no_content())
}

fn remove_tags(call: &Call, tag: &str, removal: &Removal) -> Result<()> {
    let (tree, mut doomed) = (&call.gateway.tree, vec![call.snapshot(tag)?]);
    let all = if removal.force { Vec::new() } else { tree.snapshots()? };
    let mut next = 0;
    while let Some(snapshot) = doomed.get(next) {
        snapshot.check_control()?;
        let (tag, dependents, sandboxes) =
            (&snapshot.tag, dependents(&all, &snapshot.tag), snapshot.children()?);
        if !dependents.is_empty() && !removal.cascade {
            let fix = "cascade=true removes them too, and with force=true they stay and keep working";
            let cause = format!("{tag} has dependents; {fix}: {}", joined(&dependents));
            return Err(Error::new(Errno::ENOTEMPTY, cause));
        }
        if !sandboxes.is_empty() {
            let cause = format!("{tag} has sandboxes; remove them first: {}", joined(&sandboxes));
            return Err(Error::new(Errno::ENOTEMPTY, cause));
        }
        for dependent in dependents {
            if doomed.iter().all(|snapshot| snapshot.tag != dependent) {
                doomed.push(tree.snapshot(&dependent)?);
            }
        }
        next += 1;
    }
    for snapshot in doomed.iter().rev() {
        snapshot.remove()?;
        if removal.cascade {
            call.entry.add_detail(&snapshot.tag);
        }
    }
    Ok(())
}
