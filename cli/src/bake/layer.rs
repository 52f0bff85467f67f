//! `bake --from`: a fork, some jobs and a branch, all through the tree.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use anyhow::{Context, Result};
use forkd_fs::ctl_line;
use forkd_store::Store;
use forkd_vmm::process::PidFd;

use super::Args;
use super::prepare::{self, TICK, Task, Workbench};
use crate::client::{Dir, Tree};

pub(super) fn bake(tree: &Tree, parent: &str, args: &Args) -> Result<()> {
    let leased = tree.snapshot(parent)?.lease()?;
    let sandbox = &leased.dir;
    sandbox
        .ctl(&args.env.iter().map(|assignment| ctl_line("env", assignment.as_bytes())).collect::<String>())?;
    // These two come later, since a `--run` may be what makes the directory or the user.
    let workdir = args.workdir.iter().map(|dir| ctl_line("cd", dir.as_os_str().as_bytes()));
    let defaults: String =
        workdir.chain(args.user.iter().map(|user| ctl_line("user", user.as_bytes()))).collect();
    sandbox.ctl("wait")?;
    args.copies()?.iter().try_for_each(|copy| copy.run(sandbox))?;
    if !args.run.is_empty() {
        sandbox.ctl(&format!("net {}", args.network_for_run(&tree.status)))?;
    }
    prepare::run_commands(sandbox, args)?;
    sandbox.ctl(&format!("net {}", args.net.clone().unwrap_or_default()))?;
    sandbox.ctl(&defaults)?;
    prepare::start_and_warm(sandbox, args)?;
    if args.replace && tree.has(args.tag.as_str()) {
        return replace(tree, sandbox, args);
    }
    sandbox.ctl(&format!("net none\nbranch {}", args.tag))?;
    // What the daemon's user bakes is for the whole group, as a base is.
    if tree.is_ours() {
        let path = tree.root.join(args.tag.as_str());
        fs::set_permissions(&path, Permissions::from_mode(0o750))
            .with_context(|| format!("cannot share {path:?}"))?;
    }
    Ok(())
}

/// The tree never replaces a name, so the branch gets a passing one.
fn replace(tree: &Tree, sandbox: &Dir, args: &Args) -> Result<()> {
    let passing = format!("baking-{}", std::process::id());
    sandbox.ctl(&format!("net none\nbranch {passing}"))?;
    let (branch, store) = (tree.snapshot(&passing)?, Store::open(&tree.status.store)?);
    let mut tag = store.tag(&passing.parse()?)?.context("the branch was removed")?;
    // A branch is private, but the name keeps its rights.
    tag.meta["ownership"] = serde_json::Value::Null;
    // If this process is killed, the daemon drops the name.
    branch.ctl("expire 1m")?;
    let replaced = args.publish(&store, tag.layer, tag.meta);
    branch.remove().and(replaced)
}

impl Workbench for Dir {
    fn pid(&self) -> Result<u32> {
        Dir::pid(self)
    }

    fn perform(&self, task: Task<'_>, let_go: &mut dyn FnMut() -> bool) -> Result<u8> {
        let mut run = Command::new(self.0.join("run"));
        match task {
            Task::Eval(code) => run.arg("--eval").arg(OsStr::from_bytes(code)),
            Task::Command { arguments, as_root } => run
                .args(as_root.then_some("--user=0:0"))
                .arg("--")
                .args(arguments.into_iter().map(OsStr::from_bytes)),
        };
        // Through a pipe, so that the task gets no terminal for what it leaves running to lose.
        let (mut output, sink) = io::pipe()?;
        let mut child = run
            .stdin(Stdio::null())
            .stdout(sink.try_clone()?)
            .stderr(sink)
            .spawn()
            .context("cannot start run")?;
        drop(run);
        let process = PidFd::open(child.id())?;
        let (copying, copied) = mpsc::channel();
        std::thread::spawn(move || copying.send(io::copy(&mut output, &mut io::stderr())));
        while let Err(mpsc::RecvTimeoutError::Timeout) = copied.recv_timeout(TICK) {
            if let_go() {
                process.signal(libc::SIGURG);
            }
        }
        Ok(child.wait()?.code().context("run was killed")?.try_into()?)
    }
}
