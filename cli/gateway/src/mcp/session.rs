//! The leases on one client's sandboxes. It can reach no others.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::{CallToolResult, ContentBlock};

use super::Args;
use super::tools::Answer;
use crate::audit::Entry;
use crate::error::{Errno, Result, error};
use crate::tree::{Id, Lease, Sandbox, Tree};

pub(super) struct Session {
    pub tree: Tree,
    pub max_output: usize,
    pub expire: Option<Duration>,
    max_sandboxes: usize,
    held: Mutex<BTreeMap<Id, (Sandbox, Lease)>>,
}

impl Session {
    pub(super) fn new(tree: Tree, args: &Args) -> Self {
        let Args { max_output, expire, max_sandboxes, .. } = *args;
        Self { tree, max_output, expire, max_sandboxes, held: Mutex::default() }
    }

    /// Those that still exist. A `ttl`, an operator or the end of the daemon may have removed others.
    pub(super) fn sandboxes(&self) -> Vec<Sandbox> {
        let mut held = self.held.lock();
        held.retain(|_, (sandbox, _)| !sandbox.is_gone());
        held.values().map(|(sandbox, _)| sandbox.clone()).collect()
    }

    pub(super) fn sandbox(&self, id: &str, entry: &Entry) -> Result<Sandbox> {
        let id: Id = id.parse()?;
        entry.concerns(id.path());
        let found = self.held.lock().get(&id).map(|(sandbox, _)| sandbox.clone());
        let fix = "`list` shows those that it has, and `fork` makes one";
        found.ok_or_else(|| error(Errno::ENOENT, format_args!("this session has no sandbox {id}; {fix}")))
    }

    pub(super) fn check_room(&self, more: usize) -> Result<()> {
        self.check_count(self.sandboxes().len(), more)
    }

    fn check_count(&self, now: usize, more: usize) -> Result<()> {
        let most = self.max_sandboxes;
        if now.saturating_add(more) <= most {
            return Ok(());
        }
        let cause = format!("this session has {now} sandboxes, and --max-sandboxes is {most}; `kill` some");
        Err(error(Errno::EDQUOT, cause))
    }

    /// Takes over an answer's sandboxes, now that the model is to hear of them.
    fn adopt(&self, forked: Vec<(Sandbox, Lease)>) -> Result<()> {
        let mut held = self.held.lock();
        self.check_count(held.len(), forked.len())?;
        held.extend(forked.into_iter().map(|child| (child.0.id.clone(), child)));
        Ok(())
    }

    pub(super) fn deliver(&self, answer: Answer) -> Result<CallToolResult> {
        self.adopt(answer.forked)?;
        let content = vec![ContentBlock::text(answer.text)];
        Ok(if answer.is_error { CallToolResult::error(content) } else { CallToolResult::success(content) })
    }

    /// Removes the sandboxes that are `chosen`, and gives their ids.
    pub(super) fn release(&self, chosen: impl Fn(&Id) -> bool) -> Vec<Id> {
        let released: Vec<_> = {
            let mut held = self.held.lock();
            let ids: Vec<Id> = held.keys().filter(|id| chosen(id)).cloned().collect();
            ids.iter().rev().filter_map(|id| held.remove(id)).collect()
        };
        // The end of its lease removes a sandbox in any case. This waits until that is done.
        let remove = |(sandbox, _lease): (Sandbox, Lease)| {
            let _ = sandbox.is_in_place().then(|| sandbox.remove());
            sandbox.id
        };
        released.into_iter().map(remove).collect()
    }

    pub(super) fn end(&self) {
        self.release(|_| true);
    }
}
