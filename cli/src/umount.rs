//! `forkd umount`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use forkd_client::default_root;
use forkd_fs::{daemon, mounts};
use forkd_vmm::process::PidFd;

use crate::mount::default_store;
use crate::mounted::Mounted;

#[derive(clap::Args)]
pub struct Args {
    /// The tree [default: $FORKD_ROOT, or /forkd]
    dir: Option<PathBuf>,
    /// Leave the sandboxes running, for the next mount to adopt
    #[arg(long)]
    keep: bool,
    /// The store, if the daemon has gone and left sandboxes [default: as for mount]
    #[arg(long, value_name = "DIR", env = "FORKD_STORE")]
    store: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let dir = args.dir.clone().unwrap_or_else(default_root);
    let stale = mounts::is_stale(&dir);
    if stale {
        mounts::detach(&dir)?;
    }
    let tree = match Mounted::at(&dir) {
        Ok(tree) => tree,
        Err(absent) => {
            let store = args.store.clone().map_or_else(default_store, Ok)?;
            let stopped = match (dir.canonicalize(), store.canonicalize()) {
                (Ok(dir), Ok(store)) if !args.keep => daemon::stop_kept(&store, &dir)?,
                _ => false,
            };
            return if stale || stopped { Ok(()) } else { Err(absent) };
        }
    };
    tree.require_operator("unmount it")?;
    let status = tree.status;
    let daemon = PidFd::open(status.pid)
        .with_context(|| format!("cannot reach the daemon, process {}", status.pid))?;
    // In a container, or from a copy of `.status`, that number is some other process.
    let command_line = fs::read(format!("/proc/{}/cmdline", status.pid)).unwrap_or_default();
    let is_daemon = command_line.split(|byte| *byte == 0).nth(1) == Some(b"mount") && status.run_dir.exists();
    ensure!(
        is_daemon,
        "process {} is not the daemon of {dir:?}; unmount it from where it was mounted",
        status.pid
    );
    daemon.signal(if args.keep { daemon::KEEP_SIGNAL } else { libc::SIGTERM });
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(daemon.ended())?;
    // The keeper's directory goes with the last VMM.
    ensure!(
        args.keep || !status.run_dir.exists(),
        "the tree is unmounted, but some sandboxes still run; the daemon's log says why. \
         Mount again to use them, or repeat this command to remove them"
    );
    Ok(())
}
