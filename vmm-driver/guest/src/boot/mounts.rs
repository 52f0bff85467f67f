//! The root overlay and the kernel's filesystems.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chroot;

use nix::mount::{MntFlags, MsFlags, umount2};

use super::budget::Budget;
use super::devices::TTY_GROUP;
use super::parameters::{Parameters, Writes, disk};
use crate::console::{Step, tolerate};
use crate::repair::{ensure_directory, ensure_link, ensure_mode};
use crate::{cgroup, modules, private};

const PLAIN: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const INERT: MsFlags = PLAIN.union(MsFlags::MS_NOEXEC);

/// Every change must be whole in the upper directory, so that it can be a lower layer later. That
/// rules out `index` and `metacopy`.
const OVERLAY_FEATURES: &str = "redirect_dir=on,xino=on,index=off,metacopy=off";

/// Where container engines keep their layers. Their overlays cannot sit on the root's, so these are directories of the disk.
const CONTAINER_STORES: [&str; 3] = ["/var/lib/docker", "/var/lib/containerd", "/var/lib/containers/storage"];

/// Directories that no path leads to once the root is in place.
pub struct Hidden {
    /// The overlay's upper directory.
    pub changes: File,
    /// The top of the filesystem that it is on.
    pub writable: File,
}

/// Mounts what is needed to find the root.
pub fn mount_early() -> io::Result<()> {
    mount("proc", "/proc", "proc", INERT, "")?;
    mount("dev", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")
}

/// Assembles the root and moves into it.
pub fn enter_root(parameters: &Parameters, memory: u64) -> io::Result<Hidden> {
    let mut layers = Vec::new();
    for index in (0..parameters.roots).rev() {
        let layer = format!("/layers/{index}");
        mount(&disk(index), &layer, "squashfs", MsFlags::MS_RDONLY, "")?;
        layers.push(layer);
    }
    let Budget { bytes, inodes } = Budget::new(memory);
    mount("ram", "/ram", "tmpfs", MsFlags::MS_NOATIME, &format!("size={bytes},nr_inodes={inodes}"))?;
    let writable = if parameters.writes == Writes::Ram { "/ram" } else { "/disk" };
    if parameters.writes != Writes::Ram {
        mount_disk(&parameters.writable_disk(), writable)?;
    }
    let top = open_directory(writable, 0o755)?;
    let changes = open_directory(&format!("{writable}/upper"), 0o755)?;
    ensure_directory(format!("{writable}/work"), 0o700)?;
    // With no disk, shared memory draws on the same budget as the root.
    let shared_memory = open_directory("/ram/shm", 0o1777)?;
    let work = open_directory(&format!("{writable}/helper"), 0o700)?;
    let lower = layers.join(":");
    let options =
        format!("lowerdir={lower},upperdir={writable}/upper,workdir={writable}/work,{OVERLAY_FEATURES}");
    mount("root", "/overlay", "overlay", MsFlags::MS_NOATIME, &options)?;

    let stores = CONTAINER_STORES.iter().filter(|_| parameters.writes == Writes::Disk);
    let stores = stores.map(|path| Ok((path, open_directory(&format!("{writable}{path}"), 0o711)?)));
    let stores: Vec<_> = stores.collect::<io::Result<_>>()?;

    switch_root("/overlay").step("switch to the root")?;
    mount_system(&shared_memory)?;
    tolerate(bind(&work, forkd_sync::WORK_DIR).and_then(|()| ensure_mode(forkd_sync::WORK_DIR, 0o700)));
    tolerate(ensure_directory("/tmp", 0o1777).and_then(|()| ensure_mode("/tmp", 0o1777)));
    tolerate(ensure_directory("/etc", 0o755).and_then(|()| ensure_link("/etc/mtab", "/proc/self/mounts")));
    // What an image has put there stays in view.
    for (path, store) in stores.iter().filter(|(path, _)| is_empty_or_missing(path)) {
        tolerate(bind(store, path));
    }
    if parameters.modules {
        tolerate(mount_modules(parameters));
    }
    Ok(Hidden { changes, writable: top })
}

fn is_empty_or_missing(path: &str) -> bool {
    fs::read_dir(path)
        .map_or_else(|_| fs::symlink_metadata(path).is_err(), |mut entries| entries.next().is_none())
}

fn mount_disk(device: &str, target: &str) -> io::Result<()> {
    // The guest's page cache is saved with its disk, so nothing needs flushing. ext4 may do no work in the background,
    // or each fork of a young snapshot would repeat it.
    const OPTIONS: &str = "nobarrier,noinit_itable";
    let mount_with = |options: &str| mount(device, target, "ext4", MsFlags::MS_NOATIME, options);
    // Linux before 5.13 refuses this option, and does not prefetch.
    mount_with(&format!("{OPTIONS},no_prefetch_block_bitmaps")).or_else(|_| mount_with(OPTIONS))
}

fn mount_modules(parameters: &Parameters) -> io::Result<()> {
    let mount_on =
        |target| mount(&disk(parameters.roots), target, "squashfs", INERT | MsFlags::MS_RDONLY, "");
    mount_on(modules::DIRECTORY)?;
    modules::load_on_demand()?;
    // The mount point would become part of the image that is being baked.
    if parameters.writes == Writes::Scratch {
        return Ok(());
    }
    mount_on(&format!("/lib/modules/{}", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim()))
}

fn bind(directory: &File, target: &str) -> io::Result<()> {
    mount(&format!("/proc/self/fd/{}", directory.as_raw_fd()), target, "", MsFlags::MS_BIND, "")
}

/// The move matters: the kernel denies user namespaces to a process that is merely chrooted.
fn switch_root(new_root: &str) -> io::Result<()> {
    umount2("/proc", MntFlags::MNT_DETACH)?;
    umount2("/dev", MntFlags::MNT_DETACH)?;
    std::env::set_current_dir(new_root)?;
    nix::mount::mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    chroot(".")?;
    std::env::set_current_dir("/")
}

fn mount_system(shared_memory: &File) -> io::Result<()> {
    mount("proc", "/proc", "proc", INERT, "")?;
    mount("sys", "/sys", "sysfs", INERT, "")?;
    // `favordynmods` spares each move between cgroups an RCU grace period.
    mount("cgroup", cgroup::MOUNT, "cgroup2", INERT, "favordynmods")?;
    mount("dev", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "size=1m,nr_inodes=4096")?;
    let terminals = format!("gid={TTY_GROUP},mode=620,ptmxmode=666");
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, &terminals)?;
    bind(shared_memory, "/dev/shm")?;
    // A bind mount takes its flags only from a remount.
    mount("shm", "/dev/shm", "", MsFlags::MS_BIND | MsFlags::MS_REMOUNT | PLAIN, "")?;
    // A user's own kernel may lack it.
    tolerate(mount("mqueue", "/dev/mqueue", "mqueue", INERT, ""));
    mount("forkd", private::DIRECTORY, "tmpfs", PLAIN | MsFlags::MS_NOATIME, private::MOUNT_OPTIONS)
}

fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> io::Result<()> {
    ensure_directory(target, 0o755)?;
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))
        .step(format_args!("mount {source} ({kind}) on {target}"))
}

fn open_directory(path: &str, mode: u32) -> io::Result<File> {
    ensure_directory(path, mode)?;
    File::open(path).step(format_args!("open {path}"))
}
