//! The tools that make, save and end sandboxes.

use forkd_client::cancel::shielded;
use forkd_client::{BranchMode, Error, Id, Result, if_visible, parse_name, unique_name};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::session::Session;
use super::tools::{Action, Answer, Effect};
use crate::audit::Entry;
use crate::excerpt::Excerpt;

fn bounded(lines: &[String], session: &Session) -> Answer {
    let mut text = Excerpt::new(session.max_output / 2, session.max_output / 2);
    text.push(lines.join("\n").as_bytes());
    text.into_text().into()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {}

impl Action for List {
    const NAME: &str = "list";
    const PURPOSE: &str = "List this session's sandboxes, and the snapshots that can be forked.";
    const EFFECT: Effect = Effect::Reads;

    fn run(self, session: &Session, _: &Entry) -> Result<Answer> {
        let mut lines = Vec::new();
        for sandbox in session.sandboxes() {
            if let Some(info) = if_visible(sandbox.info())? {
                let cause = info.failure.map(|cause| format!(": {}", forkd_fs::one_line(&cause)));
                lines.push(format!("sandbox {} ({}{})", sandbox.id, info.state, cause.unwrap_or_default()));
            }
        }
        for snapshot in session.tree.named_snapshots()? {
            let parent = snapshot.parent.filter(|parent| !parent.is_cache());
            let parent = parent.map(|parent| format!(", built on {parent}")).unwrap_or_default();
            lines.push(format!("snapshot {} ({}{parent})", snapshot.name, snapshot.state));
        }
        if lines.is_empty() {
            lines.push("There is no snapshot yet. The user can make one with `forkd bake`.".into());
        }
        Ok(bounded(&lines, session))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    /// A snapshot's tag, or the id of a sandbox to copy as it is now.
    source: String,
    /// How many sandboxes to make. The default is 1.
    count: Option<usize>,
}

impl Action for Fork {
    const NAME: &str = "fork";
    const PURPOSE: &str = "Make isolated sandboxes from a snapshot or from another sandbox, with all of its files, \
        processes and variables. Gives their ids, one a line.";
    const EFFECT: Effect = Effect::Adds;

    fn run(self, session: &Session, entry: &Entry) -> Result<Answer> {
        let count = self.count.unwrap_or(1);
        if count == 0 {
            return Err(Error::invalid("count must be 1 or more"));
        }
        let places = session.reserve(count)?;
        let forked: Vec<_> = if self.source.contains(':') {
            let source = session.sandbox(&self.source, entry)?;
            (0..count).map(|_| source.lease()).collect::<Result<_>>()?
        } else {
            let source = session.tree.snapshot(&self.source)?;
            entry.set_path(self.source);
            (0..count).map(|_| source.lease()).collect::<Result<_>>()?
        };
        forked.iter().try_for_each(|(child, _)| child.wait())?;
        let ids: Vec<String> = forked.iter().map(|(child, _)| child.id.to_string()).collect();
        entry.add_detail(ids.join(" "));
        Ok(Answer { forked, places, ..bounded(&ids, session) })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Branch {
    /// The sandbox's id.
    sandbox: String,
    /// A name for the snapshot, of letters, digits, _ . and -. By default one is made up.
    tag: Option<String>,
}

impl Action for Branch {
    const NAME: &str = "branch";
    const PURPOSE: &str = "Save a sandbox's files, processes and variables as a new snapshot, for `restore` or \
        `fork`. The sandbox runs on, and the snapshot outlasts this session. Gives its tag.";
    const EFFECT: Effect = Effect::Adds;

    fn run(self, session: &Session, entry: &Entry) -> Result<Answer> {
        let tag = self.tag.map_or_else(|| unique_name("branch"), |tag| parse_name(&tag))?;
        entry.add_detail(&tag);
        let sandbox = session.sandbox(&self.sandbox, entry)?;
        // A branch completes even if the call is cancelled, and must get its expiry then too.
        let _branching = session.branching.read();
        shielded(|| {
            sandbox.branch(&tag, BranchMode::Live, true)?;
            session.expire.map_or(Ok(()), |after| session.tree.snapshot(&tag)?.expire(after))
        })?;
        Ok(tag.to_string().into())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Restore {
    /// The sandbox's id.
    sandbox: String,
    /// The snapshot to go back to.
    tag: String,
}

impl Action for Restore {
    const NAME: &str = "restore";
    const PURPOSE: &str =
        "Roll a sandbox back to a snapshot, even after it has failed. It keeps its id and loses all else.";
    const EFFECT: Effect = Effect::Changes;

    fn run(self, session: &Session, entry: &Entry) -> Result<Answer> {
        let (sandbox, tag) = (session.sandbox(&self.sandbox, entry)?, parse_name(&self.tag)?);
        entry.add_detail(&tag);
        // A sandbox keeps its network, which must not become the way out for another snapshot's secrets.
        let network = sandbox.setting("net")?;
        if network.as_deref() != Some("none") && session.tree.snapshot(&tag)?.setting("net")? != network {
            return Err(Error::invalid(format_args!(
                "{tag} has another network policy than this sandbox; `fork` it"
            )));
        }
        sandbox.restore(&tag)?;
        Ok(format!("restored {} to {tag}", sandbox.id).into())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Kill {
    /// The sandbox's id.
    sandbox: String,
}

impl Action for Kill {
    const NAME: &str = "kill";
    const PURPOSE: &str = "Destroy a sandbox, and the sandboxes that were forked from it. Its branches stay.";
    const EFFECT: Effect = Effect::Changes;

    fn run(self, session: &Session, entry: &Entry) -> Result<Answer> {
        let top: Id = session.sandbox(&self.sandbox, entry)?.id;
        let killed = session.release(|id| id.is_within(&top));
        Ok(bounded(&killed.iter().map(|id| format!("killed {id}")).collect::<Vec<_>>(), session))
    }
}
