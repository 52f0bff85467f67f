//! `forkd ls`: the family tree.

use std::collections::HashMap;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use forkd_client::{Id, Name, Tree, user_name};
use forkd_fs::units::format_size;
use serde_json::{Value, json};

use crate::everyday::Filter;

/// Deeper rows are indented no further, so that a long chain still fits a screen.
const DEEPEST_INDENT: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// Print each one's `info`, with its `path` and `kind`
    #[arg(long)]
    json: bool,
    /// Show the snapshots that Dockerfiles and `run --here` keep as a cache, too
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
}

pub struct Row {
    pub level: usize,
    /// A tag, or `TAG:NAME`.
    pub id: String,
    pub path: PathBuf,
    pub info: Value,
    children: Vec<Id>,
    pub is_snapshot: bool,
}

impl Row {
    fn of_snapshot(tree: &Tree, tag: &Name) -> Option<Self> {
        let read = tree.snapshot(tag).and_then(|it| Ok((it.json("info")?, it.children()?)));
        Self::new(tag.to_string(), tree.path_of(tag), read.ok(), true)
    }

    fn of_sandbox(tree: &Tree, id: &Id) -> Option<Self> {
        let read = tree.sandbox(id).and_then(|it| Ok((it.json("info")?, it.children()?)));
        Self::new(id.to_string(), tree.root().join(id.path()), read.ok(), false)
    }

    /// Someone who may not read its `info` and children still sees its name and owner.
    fn new(id: String, path: PathBuf, read: Option<(Value, Vec<Id>)>, is_snapshot: bool) -> Option<Self> {
        let outside =
            || Some(json!({ "name": path.file_name()?.to_str()?, "owner": path.metadata().ok()?.uid() }));
        let (info, children) = read.or_else(|| Some((outside()?, Vec::new())))?;
        Some(Self { level: 0, id, path, info, children, is_snapshot })
    }

    pub fn is_cache(&self) -> bool {
        self.is_snapshot && self.id.parse::<Name>().is_ok_and(|tag| tag.is_cache())
    }

    fn kind(&self) -> &'static str {
        if self.is_snapshot { "snapshot" } else { "sandbox" }
    }
}

pub fn print_json(rows: &[Row]) -> Result<()> {
    let entry = |row: &Row| {
        let mut entry = row.info.clone();
        (entry["path"], entry["kind"]) = (json!(row.path.to_string_lossy()), json!(row.kind()));
        entry["ref"] = json!(row.id);
        entry
    };
    crate::print(&serde_json::to_string_pretty(&rows.iter().map(entry).collect::<Vec<_>>())?);
    Ok(())
}

/// Indents each row by the rows above it that are still there.
fn close_gaps(rows: &mut [Row], all: &[(String, usize)]) {
    let (mut above, mut rows) = (Vec::new(), rows.iter_mut().peekable());
    for (id, level) in all {
        above.retain(|outer| outer < level);
        if let Some(row) = rows.next_if(|row| row.id == *id) {
            row.level = above.len();
            above.push(*level);
        }
    }
}

/// Each snapshot, then its sandboxes, then the snapshots built on it. What vanishes meanwhile is
/// left out.
pub fn rows(tree: &Tree) -> Result<Vec<Row>> {
    let tags = tree.all_tags()?;
    let mut branches: HashMap<Option<String>, Vec<Row>> = HashMap::new();
    for snapshot in tags.iter().filter_map(|tag| Row::of_snapshot(tree, tag)) {
        let parent =
            snapshot.info["parent"].as_str().filter(|parent| tags.iter().any(|tag| tag.as_str() == *parent));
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
        let children = next.children.iter().rev().filter_map(|id| Row::of_sandbox(tree, id));
        pending.extend(children.map(|row| Row { level: next.level + 1, ..row }));
        rows.push(next);
    }
    Ok(rows)
}

pub fn run(args: &Args) -> Result<()> {
    let tree = Tree::open()?;
    let rows = rows(&tree)?;
    let levels: Vec<(String, usize)> = rows.iter().map(|row| (row.id.clone(), row.level)).collect();
    let mut rows = args.filter.select(&tree, rows)?;
    rows.retain(|row| args.all || !row.is_cache());
    if args.json {
        return print_json(&rows);
    }
    close_gaps(&mut rows, &levels);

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
            row.kind()
        )?;
    }
    crate::print(&table);
    Ok(())
}
