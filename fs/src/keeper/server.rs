//! The keeper process.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use forkd_store::{Digest, Store};
use forkd_vmm::process::{Launch, Launcher, LocalLauncher, PidFd, Process};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, unix::pipe};
use tokio::task::JoinSet;

use super::protocol::{Connection, Reply, Request};
use super::views::Views;
use super::{SOCKET, VIEWS};
use crate::error::{Error, Result};
use crate::mounts;

/// The running VMMs by process id, each with the damage it was killed for, if any.
#[derive(Default)]
pub(super) struct Machines(Mutex<HashMap<u32, (PidFd, Option<String>)>>);

impl Machines {
    /// Kills the VMM that `thread` belongs to, if it belongs to one.
    pub(super) fn kill_for_damage(&self, thread: u32, damage: String) {
        let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
        let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        if let Some((pidfd, cause)) = self.0.lock().get_mut(&pid.unwrap_or(0)) {
            cause.get_or_insert(damage);
            pidfd.kill();
        }
    }
}

/// Runs the keeper. It prints a line once it is ready, and ends when its standard input, a pipe from
/// the daemon, closes. Its VMMs end with it.
pub fn serve(store: &Path, run_dir: &Path) -> Result<()> {
    let store = Store::open(store)?;
    let machines = Arc::new(Machines::default());
    let views = Views::mount(&run_dir.join(VIEWS), machines.clone())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let served = runtime.and_then(|runtime| runtime.block_on(accept(run_dir, &store, &views, &machines)));
    machines.0.lock().values().for_each(|(pidfd, _)| pidfd.kill());
    mounts::clear_run_dir(run_dir);
    served.map_err(|error| Error::io("serve the daemon", error))
}

async fn accept(
    run_dir: &Path,
    store: &Store,
    views: &Arc<Views>,
    machines: &Arc<Machines>,
) -> io::Result<()> {
    let listener = UnixListener::bind(run_dir.join(SOCKET))?;
    let mut lifeline = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    println!("ready");
    let mut connections = JoinSet::new();
    loop {
        let stream = tokio::select! {
            accepted = listener.accept() => accepted?.0,
            Some(_) = connections.join_next() => continue,
            _ = lifeline.read_u8() => return Ok(()),
        };
        let (store, views, machines) = (store.clone(), views.clone(), machines.clone());
        connections.spawn(async move {
            let mut connection = Connection::new(stream);
            let outcome = match connection.receive().await {
                Ok((Request::Launch(launch), descriptors)) => {
                    keep_machine(&mut connection, Launch { descriptors, ..launch }, &machines).await
                }
                Ok((Request::View(layer), _)) => keep_view(&mut connection, layer, store, views).await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                let _ = connection.send(&Reply::Failed { message: error.to_string() }, &[]).await;
            }
        });
    }
}

async fn keep_machine(connection: &mut Connection, launch: Launch, machines: &Machines) -> io::Result<()> {
    let Process { pid, pidfd, address_space: space, mut ended } = LocalLauncher.launch(launch).await?;
    machines.0.lock().insert(pid, (pidfd.try_clone().inspect_err(|_| pidfd.kill())?, None));
    let mut descriptors: Vec<BorrowedFd<'_>> = vec![pidfd.as_fd(), space.mem.as_fd(), space.pagemap.as_fd()];
    descriptors.extend(space.userfaultfd.as_ref().map(AsFd::as_fd));
    // A daemon that is not listening is noticed just below.
    let _ = connection.send(&Reply::Launched { pid }, &descriptors).await;
    drop(space);
    let how = tokio::select! {
        how = &mut ended => how,
        () = connection.closed() => {
            pidfd.kill();
            ended.await
        }
    };
    let damage = machines.0.lock().remove(&pid).and_then(|(_, damage)| damage);
    let how =
        damage.map_or_else(|| how.unwrap_or_default(), |damage| format!("was stopped, because {damage}"));
    connection.send(&Reply::Ended { how }, &[]).await
}

async fn keep_view(
    connection: &mut Connection,
    layer: Digest,
    store: Store,
    views: Arc<Views>,
) -> io::Result<()> {
    let chain = tokio::task::spawn_blocking(move || store.chain(&layer)).await?.map_err(io::Error::other)?;
    views.add(chain);
    let _ = connection.send(&Reply::Serving, &[]).await;
    connection.closed().await;
    Ok(tokio::task::spawn_blocking(move || views.remove(layer)).await?)
}
