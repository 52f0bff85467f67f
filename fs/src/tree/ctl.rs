//! An open `ctl` file. Each command is checked, as it comes, for whoever opened the file.

use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;

use super::files::{OpenFile, Text};
use super::{Node, Tree};
use crate::access::{Credentials, Right};
use crate::command;
use crate::error::Result;
use crate::runtime::Target;

type Commands = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

struct Opened {
    tree: Arc<Tree>,
    opener: Credentials,
    node: Node,
    target: Target,
}

pub(super) struct Ctl {
    opened: Arc<Opened>,
    settings: Text,
    /// An interrupted write. Shells and Python retry one, and it must then go on, not start again.
    unfinished: tokio::sync::Mutex<Option<(Vec<u8>, Commands)>>,
}

impl Opened {
    fn settings(&self) -> Result<Vec<u8>> {
        self.tree.permit(&self.opener, self.node, Right::Read)?;
        self.tree.runtime.settings_of(&self.target).map(Into::into)
    }

    async fn execute(self: Arc<Self>, lines: Vec<command::Line>) -> Result<()> {
        let Self { tree, opener, node, target } = &*self;
        for command::Line { label, command } in lines {
            let label = match target {
                Target::Job(_, job) => format!("jobs/{}: {label}", job.name),
                Target::Object(_) => label,
            };
            let audited = tree.audited(opener, *node, None, label);
            audited.finish(async { tree.runtime.execute(opener, target, command?).await }.await)?;
        }
        Ok(())
    }
}

impl Ctl {
    pub(super) fn new(tree: Arc<Tree>, opener: &Credentials, node: Node, target: Target) -> Self {
        let opened = Arc::new(Opened { tree, opener: opener.pinned(), node, target });
        let reader = opened.clone();
        Self { opened, settings: Text::new(false, move || reader.settings()), unfinished: Default::default() }
    }
}

#[async_trait]
impl OpenFile for Ctl {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        self.settings.read(offset, most).await
    }

    async fn write(&self, _offset: u64, bytes: Vec<u8>) -> Result<()> {
        let mut unfinished = self.unfinished.lock().await;
        let retried = unfinished.take().filter(|(text, _)| *text == bytes);
        let (_, commands) = unfinished.insert(retried.unwrap_or_else(|| {
            let commands = self.opened.clone().execute(command::lines(&bytes).collect());
            (bytes, Box::pin(commands))
        }));
        let result = commands.await;
        *unfinished = None;
        result
    }
}
