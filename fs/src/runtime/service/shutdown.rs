//! What the daemon finishes before it ends.

use tokio::task::JoinSet;

use super::Service;
use crate::error::{Result, error};
use crate::runtime::journal::JournalFile;

impl Service {
    /// Ends the spares and standbys, for good.
    pub(crate) async fn close_pool(&self) {
        self.tools.pool.close().await;
    }

    /// Hibernates every sandbox that a later daemon could use, and admits no more. One that cannot be saved runs on.
    pub(crate) async fn hibernate_sandboxes(&self) -> Result<()> {
        self.registry.close();
        for leased in self.all_sandboxes().into_iter().filter(|sandbox| sandbox.is_leased()) {
            self.discard(leased.id);
        }
        let tasks: JoinSet<Result<()>> = (self.all_sandboxes().into_iter())
            .map(|sandbox| async move { sandbox.hibernate_and_stay().await })
            .collect();
        let failures: Vec<_> = tasks.join_all().await.into_iter().filter_map(Result::err).collect();
        let Some(cause) = failures.first() else { return Ok(()) };
        Err(error!(EIO, "{} of the sandboxes could not hibernate, and run on: {cause}", failures.len()))
    }

    /// Stops every sandbox that is not hibernated, and admits no more.
    pub(crate) async fn stop_sandboxes(&self) {
        self.registry.close();
        let (mut stopping, mut hibernated) = (Vec::new(), Vec::new());
        for sandbox in self.all_sandboxes() {
            // It must not wake, only to die with the keeper.
            if sandbox.stay_hibernated().await {
                hibernated.push(sandbox);
            } else if let Ok((_, stopped)) = self.splice_out(sandbox.id) {
                stopping.push(stopped);
            }
        }
        for stopped in stopping {
            stopped.await;
        }
        for sandbox in hibernated {
            let _ = sandbox.journal().file.call(JournalFile::sync_all).await;
        }
        self.finish_writes().await;
    }

    /// Waits until the branches, forks, removals and jobs that were acknowledged are in the store.
    pub(crate) async fn finish_writes(&self) {
        for snapshot in self.snapshots.all() {
            let _ = snapshot.written().await;
        }
        self.unrecorded.closed().await;
        for sandbox in self.all_sandboxes() {
            sandbox.jobs.catch_up().await;
            // A full disk may have held lines up.
            let _ = sandbox.journal().file.call(JournalFile::flush).await;
        }
    }
}
