//! A mounted tree with a store of its own, and the snapshots that tests share.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use serde_json::Value;
use tempfile::TempDir;

use super::{Dir, succeed};

pub fn vmm() -> String {
    std::env::var("FORKD_TEST_VMM").unwrap_or_else(|_| "qemu".into())
}

/// Unmounted and deleted on drop.
pub struct Host {
    pub root: PathBuf,
    pub store: PathBuf,
    /// Room for the test's own files.
    pub dir: TempDir,
}

impl Host {
    /// Paths for a tree, with nothing mounted yet.
    pub fn unmounted() -> Self {
        let dir = tempfile::Builder::new().prefix("forkd-test-").tempdir().unwrap();
        Self { root: dir.path().join("tree"), store: dir.path().join("store"), dir }
    }

    /// A private tree, for tests that damage, count or restart things. `options` go to `mount`.
    pub fn new(options: &[&str]) -> Self {
        let host = Self::unmounted();
        host.mount(options);
        host
    }

    pub fn mount(&self, options: &[&str]) {
        succeed(self.forkd(&["mount"]).args(options));
        assert_eq!(self.status()["vmm"], vmm());
    }

    pub fn umount(&self) {
        succeed(&mut self.forkd(&["umount"]));
    }

    /// Any program, with `forkd` on its PATH and pointed at this tree.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let ours = Path::new(env!("CARGO_BIN_EXE_forkd")).parent().unwrap().display();
        let mut command = Command::new(program);
        command.env("PATH", format!("{ours}:{}", std::env::var("PATH").unwrap()));
        command.env("FORKD_ROOT", &self.root).env("FORKD_STORE", &self.store).env("FORKD_VMM", vmm());
        // `--run` would otherwise set up NAT on this machine. A test in namespaces of its own removes this.
        command.env("FORKD_BAKE_NET", "none");
        // The tests themselves may run under make.
        command.env_remove("MAKELEVEL").env_remove("MAKEFLAGS");
        command
    }

    pub fn forkd(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_forkd"));
        command.args(arguments);
        command
    }

    pub fn status(&self) -> Value {
        serde_json::from_slice(&fs::read(self.root.join(".status")).unwrap()).unwrap()
    }

    pub fn tag(&self, tag: &str) -> Dir {
        Dir::at(self.root.join(tag))
    }

    pub fn bake(&self, tag: &str, options: &[&str]) -> Dir {
        succeed(self.forkd(&["bake", tag]).args(options));
        self.tag(tag)
    }

    /// The quickest bake: BusyBox alone in 256 MiB.
    pub fn bake_tiny(&self, tag: &str, options: &[&str]) -> Dir {
        let root = busybox_root(self.dir.path());
        let memory: &[&str] = if options.contains(&"--memory") { &[] } else { &["--memory", "256M"] };
        self.bake(tag, &[&["--rootfs", root.to_str().unwrap()], memory, options].concat())
    }

    fn clean_up(&self) {
        // It fails if the test has unmounted already.
        let _ = self.forkd(&["umount"]).output();
        let _ = fs::remove_dir_all(self.dir.path());
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.clean_up();
    }
}

/// A new root directory under `parent`, with BusyBox and the users `root` and `nobody`.
pub fn busybox_root(parent: &Path) -> PathBuf {
    let root = parent.join(super::unique("rootfs"));
    for dir in ["bin", "etc", "root", "usr/bin"] {
        fs::create_dir_all(root.join(dir)).unwrap();
    }
    fs::copy("/bin/busybox", root.join("bin/busybox")).expect("busybox-static is installed");
    for applet in
        succeed(Command::new("/bin/busybox").arg("--list")).lines().filter(|name| *name != "busybox")
    {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    symlink("/bin/env", root.join("usr/bin/env")).unwrap();
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n")
        .unwrap();
    fs::write(root.join("etc/group"), "root:x:0:\nnogroup:x:65534:\n").unwrap();
    // The same times in every run, so that the image comes from the cache.
    succeed(Command::new("find").arg(&root).args(["-exec", "touch", "-hd", "@1700000000", "{}", "+"]));
    root
}

/// The tree that most tests share, each with names of its own. It lasts until the run ends.
pub fn shared() -> &'static Host {
    static HOST: OnceLock<Host> = OnceLock::new();
    extern "C" fn clean_up() {
        HOST.get().inspect(|host| host.clean_up());
    }
    HOST.get_or_init(|| {
        // SAFETY: the handler is a plain function that lives as long as the process.
        unsafe { libc::atexit(clean_up) };
        Host::new(&["--start-timeout", "5m"])
    })
}

/// Python with numpy imported; one vCPU and 1 GiB.
pub fn py() -> &'static Dir {
    static SNAPSHOT: LazyLock<Dir> = LazyLock::new(|| {
        shared().bake(
            "py",
            &["--debian", "python3,python3-numpy", "--warm", "import numpy, random", "--memory", "1G"],
        )
    });
    &SNAPSHOT
}

/// Python; two vCPUs and 4 GiB, which Firecracker splits into two regions.
pub fn smp() -> &'static Dir {
    static SNAPSHOT: LazyLock<Dir> = LazyLock::new(|| {
        shared().bake("smp", &["--debian", "python3,python3-numpy", "--cpus", "2", "--memory", "4G"])
    });
    &SNAPSHOT
}

/// BusyBox and no Python. Its children are the quickest.
pub fn tiny() -> &'static Dir {
    static SNAPSHOT: LazyLock<Dir> = LazyLock::new(|| shared().bake_tiny("tiny", &[]));
    &SNAPSHOT
}
