//! One running machine.

mod hardware;
mod remap;
mod start;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkd_wire::Request;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

pub use hardware::Hardware;
pub use start::{BootFiles, RestoreFiles, Standby, VmContext, VmOptions};

use crate::driver::{Driver, Drives};
use crate::error::Step;
use crate::memory::Tracker;
use crate::process::{PidFd, Restraints, Warden};
use crate::{Agent, Capture, CaptureMode, Disk, Error, PageSet, Result};

/// How long a VMM may take over one request.
const VMM_TIMEOUT: Duration = Duration::from_secs(120);
/// A guest that takes no messages for this long is paused as it is.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a guest gets to trim and flush its disk. Nothing depends on that but the space that it saves.
const TRIM_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a broken connection to a VMM waits for news of its death, which explains more.
const DEATH_NOTICE: Duration = Duration::from_secs(2);
/// Before Linux 6.7, KVM takes a restored timestamp counter of under a second for a new machine's, and
/// starts it from zero. So no machine is saved younger than this.
const MIN_AGE: Duration = Duration::from_secs(2);

struct Control {
    driver: Box<dyn Driver>,
    paused: bool,
}

/// A VMM process and its guest. Dropping it kills the process.
pub struct Vm {
    pid: u32,
    pidfd: PidFd,
    warden: Arc<dyn Warden>,
    drives: Drives,
    disk: Option<Arc<dyn Disk>>,
    launched: Instant,
    agent: Agent,
    control: Mutex<Control>,
    tracker: Arc<Mutex<Tracker>>,
    /// Closes once the process is reaped and its directory removed.
    gone: watch::Receiver<()>,
}

impl Vm {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Changes what the host lets the machine have.
    pub async fn restrain(&self, restraints: Restraints) -> Result<()> {
        self.warden.restrain(restraints).await.map_err(Error::Host)
    }

    #[deprecated(note = "renamed to `limit_io`")]
    pub async fn limit_reads(&self, rate: Option<u64>) -> Result<()> {
        self.limit_io(rate).await
    }

    /// Caps the bytes a second that the guest reads and writes on its root image and its disk. Firecracker saves the
    /// cap with its devices. Must not be cancelled.
    pub async fn limit_io(&self, rate: Option<u64>) -> Result<()> {
        self.ask(self.control.lock().await.driver.limit_io(self.drives, rate)).await
    }

    /// See [`Disk::stall`]. Until it is over, the VMM answers nothing.
    pub fn disk_stall(&self) -> Option<String> {
        self.disk.as_ref()?.stall().borrow().clone()
    }

    /// Waits until there is a [stall](Self::disk_stall).
    pub async fn disk_stalled(&self) {
        match &self.disk {
            Some(disk) if disk.stall().wait_for(Option::is_some).await.is_ok() => {}
            _ => std::future::pending().await,
        }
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

    /// The same for those that it has written.
    pub fn written_pages(&self) -> Option<PageSet> {
        self.tracker.try_lock().ok()?.written_pages().ok()
    }

    /// Kills the process, and waits until all that it held is free. Waiters are given `cause`.
    pub async fn stop(&self, cause: &str) {
        self.agent.end(cause.to_owned());
        self.pidfd.kill();
        let _ = self.gone.clone().changed().await;
        self.agent.recorded().await;
    }

    /// Passes `outcome` on, once the machine is [stopped](Self::stop) if it is a failure.
    pub async fn stop_on<T, E: std::fmt::Display>(&self, outcome: Result<T, E>) -> Result<T, E> {
        if let Some(cause) = outcome.as_ref().err().map(E::to_string) {
            self.stop(&cause).await;
        }
        outcome
    }

    pub async fn is_paused(&self) -> bool {
        self.control.lock().await.paused
    }

    /// Pauses or resumes the guest. Must not be cancelled.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        if paused {
            self.trim_disk(false).await;
        }
        let mut control = self.control.lock().await;
        if paused {
            self.quiesce(&control).await;
        }
        self.apply_paused(&mut control, paused).await
    }

    /// Has a running guest give back its disk's free blocks, so that no layer stores them. With `flush` it also writes
    /// out its cache, which each fork would otherwise do to a disk of its own.
    pub async fn trim_disk(&self, flush: bool) {
        if self.disk.is_some() && !self.is_paused().await {
            let _ = timeout(TRIM_TIMEOUT, self.agent.request(Request::Trim { flush })).await;
        }
    }

    /// Comes before every pause of a restored machine, since any may be captured.
    async fn quiesce(&self, control: &Control) {
        if !control.paused {
            let _ = timeout(FAREWELL_TIMEOUT, self.agent.say_farewell()).await;
        }
    }

    async fn apply_paused(&self, control: &mut Control, paused: bool) -> Result<()> {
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
        let drain = || Handle::current().block_on(self.drain_disk()).map_err(io::Error::other);
        let mut capture = self
            .ask(async { block_in_place(|| Capture::begin(tracker, mode, drain)).step("copy guest memory") })
            .await?;
        let mut control = self.control.lock().await;
        self.quiesce(&control).await;
        let (was_paused, began) = (control.paused, Instant::now());
        self.apply_paused(&mut control, true).await?;
        let save = async {
            let state = self.ask(control.driver.save_devices()).await?;
            self.freeze_disk().await?;
            block_in_place(|| capture.finish()).step("copy guest memory")?;
            Ok::<_, Error>(state)
        };
        let saved = save.await;
        self.apply_paused(&mut control, was_paused).await?;
        capture.pause = began.elapsed();
        capture.device_state = saved?;
        Ok(capture)
    }

    async fn drain_disk(&self) -> Result<()> {
        if self.disk.is_none() {
            return Ok(());
        }
        let mut control = self.control.lock().await;
        // It changes nothing, so unlike other requests it can be given up.
        tokio::select! {
            biased;
            () = self.disk_stalled() => Err(io::ErrorKind::StorageFull).step("drain the disk"),
            drained = self.ask(control.driver.drain_disk()) => drained,
        }
    }

    async fn freeze_disk(&self) -> Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        self.ask(async { disk.freeze().await.map_err(Error::Host) }).await
    }

    /// Pauses a booted machine for good. Gives its device state, and leaves its memory in
    /// [`BootFiles::memory`].
    pub async fn save_booted(&self) -> Result<Vec<u8>> {
        if self.disk.is_some() {
            self.ask(self.agent.request(Request::Trim { flush: true })).await?;
        }
        sleep(MIN_AGE.saturating_sub(self.launched.elapsed())).await;
        let mut control = self.control.lock().await;
        self.apply_paused(&mut control, true).await?;
        let state = self.ask(control.driver.save_booted()).await?;
        self.freeze_disk().await.map(|()| state)
    }

    /// Runs a request to the VMM, which may die or hang over it.
    async fn ask<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut request, mut stall) = (pin!(request), self.disk.as_ref().map(|disk| disk.stall()));
        let answer = loop {
            let is_stalled = stall.as_mut().is_some_and(|stall| stall.borrow_and_update().is_some());
            tokio::select! {
                biased;
                death = self.agent.ended() => return Err(death),
                answer = &mut request => break answer,
                Some(()) = async { stall.as_mut()?.changed().await.ok() } => {}
                // A VMM that waits for room on its disk is not hung.
                () = sleep(VMM_TIMEOUT), if !is_stalled => {
                    return Err(Error::Silent { what: "the VMM", seconds: VMM_TIMEOUT.as_secs() });
                }
            }
        };
        match answer {
            Err(error @ Error::Io { .. }) => {
                Err(timeout(DEATH_NOTICE, self.agent.ended()).await.unwrap_or(error))
            }
            result => result,
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.agent.end("the machine was stopped".into());
        self.pidfd.kill();
    }
}
