//! One running machine.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::unix::pipe;
use tokio::sync::{Mutex, watch};
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::driver::{self, Driver, Origin, Plan};
use crate::error::Step;
use crate::memory::Tracker;
use crate::process::{Launch, Launcher, PidFd, Process};
use crate::{Agent, Capture, CaptureMode, Console, Engine, Error, PageSet, Result, Shape};

/// How long a VMM may take over one request.
const VMM_PATIENCE: Duration = Duration::from_secs(120);
/// A guest that takes no messages for this long is paused as it is.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a broken connection to a VMM waits for news of its death, which explains more.
const DEATH_NOTICE: Duration = Duration::from_secs(2);

/// Where and how machines run.
#[derive(Clone)]
pub struct Site {
    pub engine: Engine,
    pub launcher: Arc<dyn Launcher>,
    /// Each machine gets a directory here. It should be on tmpfs, and its path short.
    pub run_dir: PathBuf,
    pub track_writes: bool,
}

pub struct BootFiles<'a> {
    pub kernel: &'a Path,
    pub initramfs: &'a Path,
    /// Lowest layer first.
    pub roots: &'a [PathBuf],
    /// An ext4 image that takes the guest's writes in place of its RAM.
    pub scratch: Option<&'a Path>,
    /// A new, sparse file for the guest's memory; see [`Vm::save_booted`].
    pub memory: &'a Path,
}

pub struct RestoreFiles<'a> {
    /// The flat image of guest memory. It is mapped privately and never written.
    pub memory: &'a Path,
    pub roots: &'a [PathBuf],
    pub device_state: &'a [u8],
}

struct Control {
    driver: Box<dyn Driver>,
    paused: bool,
}

/// A VMM process and its guest. Dropping it kills the process.
pub struct Vm {
    pid: u32,
    pidfd: PidFd,
    agent: Agent,
    control: Mutex<Control>,
    tracker: Arc<Mutex<Tracker>>,
    /// Closes once the process is reaped and its directory removed.
    gone: watch::Receiver<()>,
}

impl Vm {
    /// Launches a VMM that boots a kernel. The guest is usable once its agent is ready.
    pub async fn boot(
        site: &Site,
        shape: Shape,
        files: BootFiles<'_>,
        name: &str,
        console: Console,
    ) -> Result<Self> {
        File::create(files.memory)
            .and_then(|file| file.set_len(shape.memory_bytes))
            .step("make the memory file")?;
        let disks = files.roots.iter().map(PathBuf::as_path).chain(files.scratch);
        let mut links = links(files.memory, disks);
        links.extend([(driver::KERNEL.into(), files.kernel), (driver::INITRAMFS.into(), files.initramfs)]);
        let origin = Origin::Boot { scratch: files.scratch.is_some() };
        let plan = Plan { engine: &site.engine, dir: &site.run_dir, shape, roots: files.roots.len(), origin };
        Self::start(site, plan, &links, name, console).await
    }

    /// Launches a VMM that continues a snapshot, as a fork with the host name `name`.
    pub async fn restore(
        site: &Site,
        shape: Shape,
        files: RestoreFiles<'_>,
        name: &str,
        console: Console,
    ) -> Result<Self> {
        let links = links(files.memory, files.roots.iter().map(PathBuf::as_path));
        let origin = Origin::Snapshot { device_state: files.device_state };
        let plan = Plan { engine: &site.engine, dir: &site.run_dir, shape, roots: files.roots.len(), origin };
        Self::start(site, plan, &links, name, console).await
    }

    /// `links` are the files that the VMM may name, the memory first.
    async fn start(
        site: &Site,
        plan: Plan<'_>,
        links: &[(String, &Path)],
        name: &str,
        console: Console,
    ) -> Result<Self> {
        let dir =
            tempfile::Builder::new().prefix("vm-").tempdir_in(plan.dir).step("make the VMM's directory")?;
        for (link, target) in links {
            symlink(target, dir.path().join(link)).step("link the VMM's files")?;
        }
        let path = dir.path().to_owned();
        let plan = Plan { dir: &path, ..plan };
        let prepared = driver::prepare(plan)?;
        let (output, far_output) = std::io::pipe().step("make the console pipe")?;
        let output = pipe::Receiver::from_owned_fd(output.into()).step("make the console pipe")?;
        let launch = Launch {
            program: site.engine.program.clone(),
            args: prepared.args,
            dir: path.clone(),
            track_writes: site.track_writes,
            descriptors: std::iter::once(far_output.into()).chain(prepared.descriptors).collect(),
        };
        let Process { pid, pidfd, address_space, ended } =
            site.launcher.launch(launch).await.step("start the VMM")?;

        let agent = Agent::new(prepared.dialer, name);
        let (alive, gone) = watch::channel(());
        let (vmm, mourner) = (site.engine.vmm, agent.clone());
        tokio::spawn(async move {
            let (how, ()) = tokio::join!(ended, console.clone().record(output));
            let how = how.unwrap_or_else(|_| "was lost".into());
            let words =
                console.last_words().map_or_else(String::new, |line| format!("; its console says {line:?}"));
            mourner.end(format!("{vmm} {how}{words}"));
            drop((dir, alive));
        });

        let tracker = Tracker::new(address_space, pid, links[0].1.to_owned(), plan.shape.memory_bytes);
        let control = Mutex::new(Control { driver: prepared.driver, paused: false });
        let vm = Self { pid, pidfd, agent, control, tracker: Arc::new(Mutex::new(tracker)), gone };
        vm.ask(vm.control.lock().await.driver.start(plan)).await?;
        vm.agent.hold(false);
        Ok(vm)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Moves a lagging guest clock forward.
    pub fn sync_clock(&self) {
        self.agent.hold(false);
    }

    /// Stops the host from mapping neighbours along with each page that the guest touches, where it
    /// can, so that [`Self::touched_pages`] is exact.
    pub async fn map_pages_singly(&self) {
        let _ = self.tracker.lock().await.map_pages_singly();
    }

    /// The pages that a restored guest has read or written. `None` during a capture, or once it is gone.
    pub fn touched_pages(&self) -> Option<PageSet> {
        self.tracker.try_lock().ok()?.touched_pages().ok()
    }

    /// Kills the process, and waits until all that it held is free. Waiters are given `cause`.
    pub async fn stop(&self, cause: &str) {
        self.agent.end(cause.to_owned());
        self.pidfd.kill();
        let _ = self.gone.clone().changed().await;
    }

    /// Pauses or resumes the guest. Must not be cancelled.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        let mut control = self.control.lock().await;
        if paused {
            self.take_leave(&control).await;
        }
        self.turn(&mut control, paused).await
    }

    /// Comes before every pause, since any pause may be captured.
    async fn take_leave(&self, control: &Control) {
        if !control.paused {
            let _ = timeout(FAREWELL_PATIENCE, self.agent.say_farewell()).await;
        }
    }

    async fn turn(&self, control: &mut Control, paused: bool) -> Result<()> {
        if control.paused == paused {
            return Ok(());
        }
        // No connection survives a pause: Firecracker resets vsock, and QEMU's port is drained.
        self.agent.hold(true);
        let turned = self.ask(if paused { control.driver.pause() } else { control.driver.resume() }).await;
        if let Err(error) = &turned {
            // Nobody knows now whether the guest runs.
            self.agent.end(error.to_string());
        }
        control.paused = paused;
        self.agent.hold(paused);
        turned
    }

    /// Captures a restored machine and leaves it running, or paused, as it was. Must not be cancelled.
    pub async fn capture(&self, mode: CaptureMode) -> Result<Capture> {
        let tracker = self.tracker.clone().lock_owned().await;
        let mut capture = self
            .ask(async { block_in_place(|| Capture::begin(tracker, mode)).step("copy guest memory") })
            .await?;
        let mut control = self.control.lock().await;
        self.take_leave(&control).await;
        let (was_paused, began) = (control.paused, Instant::now());
        self.turn(&mut control, true).await?;
        let saved = self.ask(control.driver.save_devices()).await.and_then(|state| {
            block_in_place(|| capture.finish()).step("copy guest memory")?;
            Ok(state)
        });
        self.turn(&mut control, was_paused).await?;
        capture.pause = began.elapsed();
        capture.device_state = saved?;
        Ok(capture)
    }

    /// Pauses a booted machine for good. Gives its device state, and leaves its memory in
    /// [`BootFiles::memory`].
    pub async fn save_booted(&self) -> Result<Vec<u8>> {
        let mut control = self.control.lock().await;
        self.turn(&mut control, true).await?;
        self.ask(control.driver.save_booted()).await
    }

    /// Runs a request to the VMM, which may die or hang over it.
    async fn ask<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::select! {
            biased;
            death = self.agent.ended() => return Err(death),
            answer = timeout(VMM_PATIENCE, request) => answer,
        };
        match answer {
            Ok(Err(error @ Error::Io { .. })) => {
                Err(timeout(DEATH_NOTICE, self.agent.ended()).await.unwrap_or(error))
            }
            Ok(result) => result,
            Err(_) => Err(Error::Silent { what: "the VMM", seconds: VMM_PATIENCE.as_secs() }),
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.agent.end("the machine was stopped".into());
        self.pidfd.kill();
    }
}

fn links<'a>(memory: &'a Path, disks: impl Iterator<Item = &'a Path>) -> Vec<(String, &'a Path)> {
    let disks = disks.enumerate().map(|(index, disk)| (driver::disk_name(index), disk));
    std::iter::once((driver::MEMORY.to_owned(), memory)).chain(disks).collect()
}
