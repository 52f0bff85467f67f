//! The daemon's side of the keeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use forkd_store::Digest;
use forkd_vmm::process::{AddressSpace, Launch, Launcher, Process};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::protocol::{Connection, Reply, Request};
use super::{SOCKET, VIEWS};

pub(crate) struct Keeper {
    run_dir: PathBuf,
}

/// A snapshot's memory as one flat file, served until this is dropped or released.
pub(crate) struct View {
    pub path: PathBuf,
    connection: Connection,
}

impl View {
    /// Returns once the keeper has let go of the layers.
    pub(crate) async fn release(self) {
        self.connection.close().await;
    }
}

impl Keeper {
    pub(crate) fn new(run_dir: &Path) -> Self {
        Self { run_dir: run_dir.to_owned() }
    }

    pub(crate) async fn view(&self, layer: Digest) -> io::Result<View> {
        let (connection, _, _) = self.ask(&Request::View(layer), &[]).await?;
        Ok(View { path: self.run_dir.join(VIEWS).join(layer.to_string()), connection })
    }

    async fn ask(
        &self,
        request: &Request,
        with: &[BorrowedFd<'_>],
    ) -> io::Result<(Connection, Reply, Vec<OwnedFd>)> {
        let unreachable =
            |error| io::Error::other(format!("the keeper process does not answer ({error}); mount again"));
        let mut connection =
            Connection::new(UnixStream::connect(self.run_dir.join(SOCKET)).await.map_err(unreachable)?);
        connection.send(request, with).await.map_err(unreachable)?;
        match connection.receive().await.map_err(unreachable)? {
            (Reply::Failed { message }, _) => Err(io::Error::other(message)),
            (reply, descriptors) => Ok((connection, reply, descriptors)),
        }
    }
}

#[async_trait]
impl Launcher for Keeper {
    async fn launch(&self, mut launch: Launch) -> io::Result<Process> {
        let given = std::mem::take(&mut launch.descriptors);
        let given: Vec<BorrowedFd<'_>> = given.iter().map(AsFd::as_fd).collect();
        let (mut connection, reply, descriptors) = self.ask(&Request::Launch(launch), &given).await?;
        let mut descriptors = descriptors.into_iter();
        let (Reply::Launched { pid }, Some(pidfd), Some(mem), Some(pagemap)) =
            (reply, descriptors.next(), descriptors.next(), descriptors.next())
        else {
            return Err(io::Error::other("the keeper's reply is incomplete"));
        };
        let (report, ended) = oneshot::channel();
        tokio::spawn(async move {
            let _ = report.send(match connection.receive().await {
                Ok((Reply::Ended { how }, _)) => how,
                _ => "ended with the keeper process; mount again".into(),
            });
        });
        let address_space =
            AddressSpace { mem: mem.into(), pagemap: pagemap.into(), userfaultfd: descriptors.next() };
        Ok(Process { pid, pidfd: pidfd.into(), address_space, ended })
    }
}
