//! QEMU's `microvm` machine, with KVM or emulated.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use nix::sys::socket::{MsgFlags, recv};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::qmp::Qmp;
use super::{Driver, INITRAMFS, KERNEL, MEMORY, Origin, Plan, Prepared, STATE};
use crate::agent::Dialer;
use crate::engine::series;
use crate::error::Step;
use crate::{Accelerator, Result, host};

/// `-initrd` would put the initramfs at the very top of low memory, where for some sizes it overwrites
/// the firmware's ACPI tables and the boot hangs. So it is placed this far below.
const FIRMWARE_ROOM: u64 = 32 << 20;
/// Memory up to here is never moved above 4 GiB.
const LOW_MEMORY: u64 = 2 << 30;

struct Qemu {
    qmp: Qmp,
    dir: PathBuf,
    /// Where the device state is written when restoring.
    incoming: Option<UnixStream>,
    /// QEMU's own end of the guest's serial port.
    far_serial: OwnedFd,
}

pub(super) fn prepare(plan: Plan<'_>) -> Result<Prepared> {
    let (qmp, far_qmp) = socket_pair()?;
    let (serial, far_serial) = socket_pair()?;
    let mut descriptors = vec![far_qmp, far_serial.try_clone().step("copy a socket")?];
    let mut incoming = None;
    if let Origin::Snapshot { .. } = plan.origin {
        let (near, far) = socket_pair()?;
        descriptors.push(far);
        incoming = Some(near);
    }
    Ok(Prepared {
        args: arguments(plan)?.into_iter().map(Into::into).collect(),
        descriptors,
        driver: Box::new(Qemu { qmp: Qmp::new(qmp), dir: plan.dir.to_owned(), incoming, far_serial }),
        dialer: Dialer::Serial(Arc::new(serial)),
    })
}

fn socket_pair() -> Result<(UnixStream, OwnedFd)> {
    let pair = std::os::unix::net::UnixStream::pair().and_then(|(near, far)| {
        near.set_nonblocking(true)?;
        Ok((UnixStream::from_std(near)?, far.into()))
    });
    pair.step("make a socket pair")
}

/// Empties a socket that nobody writes to, in one call. Between two calls its other reader could take
/// some bytes, and would join the start of one frame to the end of another.
fn discard_unread(socket: &OwnedFd) -> std::io::Result<()> {
    nix::ioctl_read_bad!(unread_bytes, libc::FIONREAD, libc::c_int);
    let mut count = 0;
    // SAFETY: the request writes one `c_int`, to `count`.
    unsafe { unread_bytes(socket.as_raw_fd(), &mut count) }?;
    match recv(socket.as_raw_fd(), &mut vec![0; count.unsigned_abs() as usize], MsgFlags::MSG_DONTWAIT) {
        Ok(_) | Err(nix::errno::Errno::EAGAIN) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Saved device state fits only this set of devices, so stored snapshots depend on it.
fn arguments(plan: Plan<'_>) -> Result<Vec<String>> {
    let emulated = plan.engine.accelerator == Accelerator::Tcg;
    let booting = matches!(plan.origin, Origin::Boot { .. });
    let size = plan.shape.memory_bytes >> 20;
    let mut args: Vec<String> = ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
    let mut add = |option: &str, value: &str| args.extend([option.to_owned(), value.to_owned()]);

    add(
        "-M",
        "microvm,memory-backend=ram,pit=off,pic=off,rtc=on,ioapic2=off,mem-merge=off,suppress-vmdesc=on",
    );
    if emulated {
        // Before 8.0, parallel vCPUs can crash a kernel that patches its own code.
        let threads = if series(&plan.engine.version) < (8, 0) { "single" } else { "multi" };
        add("-accel", &format!("tcg,tb-size=64,thread={threads}"));
        // x86-64-v2, which binary wheels assume. Without ARAT an idle guest keeps its timer ticking.
        add("-cpu", "Nehalem-v1,+arat");
    } else {
        add("-accel", "kvm");
        add("-cpu", "host");
    }
    add("-smp", &plan.shape.cpus.to_string());
    add("-m", &format!("{size}M"));
    let share = if booting { "on" } else { "off" };
    add("-object", &format!("memory-backend-file,id=ram,size={size}M,mem-path={MEMORY},share={share}"));
    add("-global", "virtio-mmio.force-legacy=false");
    add("-global", "migration.send-configuration=off");
    add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny");
    add("-display", "none");
    add("-serial", "stdio");
    add("-chardev", "socket,id=qmp,fd=3");
    add("-mon", "qmp,mode=control");
    add("-chardev", "socket,id=agent,fd=4");
    add("-device", "virtio-serial-device,max_ports=2");
    add("-device", "virtserialport,chardev=agent,name=forkd");
    for (name, read_only) in plan.disks() {
        let mode = if read_only { "read-only=on" } else { "cache.no-flush=on" };
        add("-blockdev", &format!("driver=file,node-name={name},filename={name},locking=off,{mode}"));
        add("-device", &format!("virtio-blk-device,drive={name}"));
    }
    if booting {
        let mut parameters = plan.kernel_parameters("serial") + " reboot=t";
        if emulated {
            // Calibrating against emulated timers can hang, and an emulator does not speculate. Its
            // translations are kept by address, so random addresses make every program start cold.
            parameters += &format!(" tsc_early_khz={} mitigations=off norandmaps", host::tsc_khz());
        }
        add("-kernel", KERNEL);
        let size = fs::metadata(plan.dir.join(INITRAMFS)).step("find the initramfs")?.len();
        let address =
            plan.shape.memory_bytes.min(LOW_MEMORY).saturating_sub(FIRMWARE_ROOM + size) & !0xf_ffff;
        add("-device", &format!("loader,file={INITRAMFS},addr={address:#x},force-raw=on"));
        // The kernel reserves an initramfs before it reads `initrdmem`, so `memmap` must do that.
        let reserved = size.next_multiple_of(crate::PAGE_SIZE);
        parameters += &format!(" initrdmem={address:#x},{size} memmap={reserved:#x}${address:#x}");
        add("-append", &parameters);
    } else {
        add("-incoming", "fd:5");
    }
    Ok(args)
}

#[async_trait]
impl Driver for Qemu {
    async fn start(&mut self, plan: Plan<'_>) -> Result<()> {
        if let (Origin::Snapshot { device_state }, Some(mut incoming)) = (plan.origin, self.incoming.take()) {
            incoming.write_all(device_state).await.step("send QEMU the device state")?;
        }
        self.qmp.next(|greeting| greeting["QMP"].is_object()).await?;
        self.qmp.execute("qmp_capabilities", json!({})).await?;
        self.qmp.await_start().await
    }

    async fn pause(&mut self) -> Result<()> {
        // A stopped QEMU still copies serial input into guest memory. Take back what it has not
        // read; the link sends that again.
        discard_unread(&self.far_serial).step("empty the serial port")?;
        self.qmp.execute("stop", json!({})).await.map(drop)
    }

    async fn resume(&mut self) -> Result<()> {
        self.qmp.execute("cont", json!({})).await.map(drop)
    }

    async fn save_devices(&mut self) -> Result<Vec<u8>> {
        // The one command that leaves out RAM. It needs no Xen.
        self.qmp.execute("xen-save-devices-state", json!({ "filename": STATE, "live": false })).await?;
        fs::read(self.dir.join(STATE)).step("read the device state")
    }

    async fn save_booted(&mut self) -> Result<Vec<u8>> {
        self.save_devices().await
    }
}
