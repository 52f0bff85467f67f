//! `forkd ls`: the family tree.

use std::collections::HashMap;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use forkd_fs::units::format_size;
use serde_json::{Value, json};

use crate::client::{Dir, Tree, user_name};

/// Deeper rows are indented no further, so that a long chain still fits a screen.
const DEEPEST_INDENT: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// Print each one's `info`, with its `path` and `kind`
    #[arg(long)]
    json: bool,
}

struct Row {
    level: usize,
    dir: Dir,
    info: Value,
    is_snapshot: bool,
}

/// Its `info`, or for someone who may not read that, its name and owner.
fn describe(dir: &Dir) -> Option<Value> {
    let outside =
        || Some(json!({ "name": dir.0.file_name()?.to_str()?, "owner": dir.0.metadata().ok()?.uid() }));
    dir.info().ok().or_else(outside)
}

/// Each snapshot, then its sandboxes, then the snapshots built on it. What vanishes meanwhile is
/// left out.
fn rows(tree: &Tree) -> Result<Vec<Row>> {
    let row = |level, dir: Dir, is_snapshot| Some(Row { level, info: describe(&dir)?, dir, is_snapshot });
    let tags = tree.tags()?;
    let mut branches: HashMap<Option<String>, Vec<Row>> = HashMap::new();
    for snapshot in tags.iter().filter_map(|tag| row(0, Dir(tree.root.join(tag)), true)) {
        let parent = snapshot.info["parent"].as_str().filter(|parent| tags.iter().any(|tag| tag == parent));
        branches.entry(parent.map(str::to_owned)).or_default().push(snapshot);
    }
    let mut pending = branches.remove(&None).unwrap_or_default();
    pending.reverse();
    let mut rows = Vec::new();
    while let Some(next) = pending.pop() {
        let name = next.info["name"].as_str().map(str::to_owned).filter(|_| next.is_snapshot);
        let mut built_on = branches.remove(&name).unwrap_or_default();
        built_on.sort_by_key(|row| row.info["created_unix_ms"].as_u64());
        pending.extend(built_on.into_iter().rev().map(|row| Row { level: next.level + 1, ..row }));
        let children = next.dir.children().unwrap_or_default();
        pending.extend(
            children.iter().rev().filter_map(|name| row(next.level + 1, next.dir.child(name), false)),
        );
        rows.push(next);
    }
    Ok(rows)
}

pub fn run(args: &Args) -> Result<()> {
    let rows = rows(&Tree::open()?)?;
    let kind = |row: &Row| if row.is_snapshot { "snapshot" } else { "sandbox" };
    if args.json {
        let entry = |row: &Row| {
            let mut entry = row.info.clone();
            (entry["path"], entry["kind"]) = (json!(row.dir.0.to_string_lossy()), json!(kind(row)));
            entry
        };
        crate::print(&serde_json::to_string_pretty(&rows.iter().map(entry).collect::<Vec<_>>())?);
        return Ok(());
    }

    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let size = |value: &Value| value.as_u64().map_or("-".into(), format_size);
    let label = |row: &Row| "  ".repeat(row.level.min(DEEPEST_INDENT)) + &text(&row.info["name"]);
    let width = rows.iter().map(|row| label(row).len()).max().unwrap_or(0).max(4);
    let mut table = format!(
        "{:width$}  {:8}  {:8}  {:>5}  {:>10}  {:>10}  OWNER\n",
        "NAME", "KIND", "STATE", "DEPTH", "LAYER", "MEMORY"
    );
    let mut owners = HashMap::new();
    for row in &rows {
        let Row { info, .. } = row;
        let depth = info["depth"].as_u64().map_or("-".into(), |depth| depth.to_string());
        let (state, layer, memory) =
            (text(&info["state"]), size(&info["layer_bytes"]), size(&info["memory_bytes"]));
        let uid = info["owner"].as_u64().and_then(|uid| u32::try_from(uid).ok());
        let owner = owners.entry(uid).or_insert_with(|| uid.map_or("-".into(), user_name));
        writeln!(
            table,
            "{:width$}  {:8}  {state:8}  {depth:>5}  {layer:>10}  {memory:>10}  {owner}",
            label(row),
            kind(row)
        )?;
    }
    crate::print(&table);
    Ok(())
}
