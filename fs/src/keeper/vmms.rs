//! The keeper's hold on each VMM, through any number of daemons.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use forkd_vmm::Console;
use forkd_vmm::process::{Launch, Launcher, PidFd, Process};
use forkd_vmm::wire::Failure;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::protocol::{Connection, Reply, Request};
use super::server::Server;
use crate::procfs::{ThreadStatus, threads_of};

/// A console that never stops is passed on no more often than this.
const CONSOLE_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Vmms {
    /// The running VMMs by process id, each with the damage it was killed for, if any.
    running: Mutex<HashMap<u32, (PidFd, Option<String>)>>,
    /// How to reach each VMM that has a key, or how it ended while no daemon was there to be told.
    keyed: Mutex<HashMap<String, Result<mpsc::UnboundedSender<Connection>, String>>>,
    count: watch::Sender<usize>,
}

impl Vmms {
    /// Kills the VMM that `thread` belongs to, if it belongs to one.
    pub(super) fn kill_for_damage(&self, thread: u32, damage: String) {
        let pid = process_of(thread);
        if let Some((pidfd, cause)) = self.running.lock().get_mut(&pid) {
            cause.get_or_insert(damage);
            pidfd.kill();
        }
    }

    /// Stops the VMM that `thread` belongs to. Each of its threads is signalled, because the kernel would give a signal for
    /// the process to the main one. In Firecracker that is `thread`, which cannot act on it while it waits for the disk.
    pub(super) fn stop(&self, thread: u32) {
        let pid = process_of(thread);
        if self.running.lock().contains_key(&pid) {
            for thread in threads_of(pid) {
                // SAFETY: it takes no pointer. The id is still the VMM's, which cannot end before its write is answered.
                unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, libc::SIGSTOP) };
            }
        }
    }

    pub(super) fn resume(&self, thread: u32) {
        let pid = process_of(thread);
        if let Some((pidfd, _)) = self.running.lock().get(&pid) {
            pidfd.signal(libc::SIGCONT);
        }
    }

    pub(super) fn kill_all(&self) {
        self.running.lock().values().for_each(|(pidfd, _)| pidfd.kill());
    }

    pub(super) async fn none_left(&self) {
        let _ = self.count.subscribe().wait_for(|count| *count == 0).await;
    }

    pub(super) fn keys(&self) -> Vec<String> {
        self.keyed.lock().keys().cloned().collect()
    }

    /// Makes `connection` the one that the VMM with `key` answers on.
    pub(super) async fn hand_over(&self, key: &str, connection: Connection) {
        let found = self.keyed.lock().get(key).cloned();
        let (mut connection, message) = match found {
            Some(Ok(door)) => match door.send(connection) {
                Ok(()) => return,
                Err(refused) => (refused.0, "is gone".to_owned()),
            },
            Some(Err(how)) => (connection, how),
            None => (connection, "is gone: the host restarted, or it ended while no daemon ran".to_owned()),
        };
        self.keyed.lock().remove(key);
        let _ = connection.send(&Reply::Failed(Failure { errno: libc::ESRCH, message }), &[]).await;
    }
}

fn process_of(thread: u32) -> u32 {
    ThreadStatus::of(thread).field("Tgid").parse().unwrap_or(0)
}

/// Starts a VMM and serves its clients until it ends.
pub(super) async fn keep(server: Arc<Server>, connection: Connection, launch: Launch) {
    let vmms = &server.vmms;
    let (key, console) = (launch.key.clone(), Console::default());
    let (door, mut successors) = mpsc::unbounded_channel();
    vmms.count.send_modify(|count| *count += 1);
    vmms.keyed.lock().extend(key.clone().map(|key| (key, Ok(door))));
    let layers =
        launch.files.iter().filter_map(|file| file.path.strip_prefix(&server.views_dir).ok()?.to_str());
    let views: Vec<_> = layers.filter_map(|layer| server.views.share(layer.parse().ok()?)).collect();
    let disk = launch.files.iter().find_map(|file| file.path.strip_prefix(&server.disks_dir).ok()?.to_str());
    let disk = disk.map(String::from).inspect(|disk| server.disks.give_to_vmm(disk));

    let (last_word, mut client) = match server.launcher.launch(launch, console.clone()).await {
        Ok(process) => {
            let mut kept =
                RunningVmm { process, console, printed: 0, client: None, adoptable: key.is_some() };
            let how = kept.serve(connection, &mut successors, vmms).await;
            (Reply::Ended { how }, kept.client)
        }
        Err(failure) => (Reply::Failed(failure), Some(connection)),
    };
    for view in views {
        view.release().await;
    }
    if let Some(disk) = disk {
        server.disks.remove(&disk).await;
    }
    let told = match &mut client {
        Some(client) => client.send(&last_word, &[]).await.is_ok(),
        None => false,
    };
    if let Some(key) = key {
        match last_word {
            Reply::Ended { how } if !told => drop(vmms.keyed.lock().insert(key.clone(), Err(how))),
            _ => drop(vmms.keyed.lock().remove(&key)),
        }
        // A daemon may have asked for it while it was ending.
        while let Ok(late) = successors.try_recv() {
            vmms.hand_over(&key, late).await;
        }
    }
    vmms.count.send_modify(|count| *count -= 1);
}

struct RunningVmm {
    process: Process,
    console: Console,
    /// How much of the console the client has been sent.
    printed: u64,
    client: Option<Connection>,
    adoptable: bool,
}

impl RunningVmm {
    /// Returns once the VMM has ended, and says how.
    async fn serve(
        &mut self,
        first: Connection,
        successors: &mut mpsc::UnboundedReceiver<Connection>,
        vmms: &Vmms,
    ) -> String {
        let pid = self.process.pid;
        let known =
            self.process.pidfd.try_clone().map(|pidfd| vmms.running.lock().insert(pid, (pidfd, None)));
        // A client that was not told of the VMM has no record of it either.
        if known.is_err() || self.greet(first).await.is_err() {
            self.process.pidfd.kill();
        }
        let mut quiet_until = Instant::now();
        let how = loop {
            let Self { process, console, printed, client, .. } = self;
            let attended = client.is_some();
            let request = async { Some(client.as_mut()?.receive::<Request>().await) };
            let output = async {
                console.grown(*printed).await;
                sleep_until(quiet_until).await;
            };
            let served = tokio::select! {
                how = &mut process.ended => break how.unwrap_or_default(),
                Some(successor) = successors.recv() => self.greet(successor).await,
                Some(request) = request => match request {
                    Ok((request, _)) => self.answer(request).await,
                    Err(error) => Err(error),
                },
                () = output, if attended => {
                    quiet_until = Instant::now() + CONSOLE_INTERVAL;
                    self.print().await
                }
            };
            if served.is_err() {
                self.client = None;
                if !self.adoptable {
                    self.process.pidfd.kill();
                }
            }
        };
        let _ = self.print().await;
        let damage = vmms.running.lock().remove(&pid).and_then(|(_, damage)| damage);
        damage.map_or(how, |damage| format!("was stopped, because {damage}"))
    }

    async fn greet(&mut self, mut client: Connection) -> io::Result<()> {
        let Process { pid, pidfd, dir, address_space: space, keepsakes, warden, .. } = &self.process;
        let mut descriptors: Vec<BorrowedFd<'_>> =
            vec![pidfd.as_fd(), space.mem.as_fd(), space.pagemap.as_fd()];
        descriptors.extend(space.userfaultfd.iter().chain(keepsakes).map(AsFd::as_fd));
        let (tracked, remaps) = (space.userfaultfd.is_some(), warden.can_remap());
        let launched = Reply::Launched { pid: *pid, dir: dir.clone(), tracked, remaps };
        client.send(&launched, &descriptors).await?;
        (self.client, self.printed) = (Some(client), 0);
        Ok(())
    }

    async fn answer(&mut self, request: Request) -> io::Result<()> {
        let outcome = match request {
            Request::Restrain(restraints) => self.process.warden.restrain(restraints).await,
            Request::Remap(changes) => self.process.warden.remap(changes).await,
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        };
        self.send(&outcome.map_or_else(Reply::Failed, |()| Reply::Done)).await
    }

    async fn print(&mut self) -> io::Result<()> {
        let bytes = self.console.since(&mut self.printed);
        if bytes.is_empty() { Ok(()) } else { self.send(&Reply::Printed(bytes)).await }
    }

    async fn send(&mut self, reply: &Reply) -> io::Result<()> {
        self.client.as_mut().ok_or(io::ErrorKind::NotConnected)?.send(reply, &[]).await
    }
}
