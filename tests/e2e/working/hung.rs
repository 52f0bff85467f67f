//! A guest that does not answer blocks only its own callers, and they can be interrupted.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use super::support::Running;
use crate::harness::{Dir, eventually, signal, tiny};

/// Starts a command, and waits until it waits for the tree.
fn blocked(command: &mut Command) -> Running {
    let process = Running::start(command);
    let wchan = format!("/proc/{}/wchan", process.0.id());
    let waits =
        || fs::read_to_string(&wchan).is_ok_and(|at| at == "request_wait_answer" || at.contains("fuse"));
    // Calls that are answered wait there too, but not for many looks in a row.
    let mut looks = 0;
    eventually("it waits for the guest", || {
        looks = if waits() { looks + 1 } else { 0 };
        looks == 10
    });
    process
}

fn only_its_callers_wait(freeze: impl Fn(&Dir), thaw: impl Fn(&Dir)) {
    let (sandbox, neighbour) = (tiny().fork(), tiny().fork());
    let cat = |file: &str| blocked(Command::new("cat").arg(sandbox.join(file)).stderr(Stdio::null()));
    sandbox.exec("echo kept >/tmp/kept");
    let mut writer = Running::start(
        Command::new("dd").arg("bs=64k").arg(format!("of={}", sandbox.join("root/written").display())),
    );
    writer.send(&[0; 256 << 10]);
    eventually("the writes arrive", || {
        fs::metadata(sandbox.join("root/written")).is_ok_and(|file| file.len() == 256 << 10)
    });

    freeze(&sandbox);
    // More than the pipe holds, so the writer has writes that the guest has not answered.
    writer.send(&[0; 192 << 10]);
    sandbox.write("exec", "echo late");
    let mut patient = cat("root/tmp/kept");
    let mut callers = [
        (writer, Signal::SIGKILL),
        (cat("root/etc/passwd"), Signal::SIGTERM),
        (cat("stdout"), Signal::SIGTERM),
        (blocked(Command::new("mkdir").arg(sandbox.join("root/usr/new"))), Signal::SIGKILL),
        (blocked(&mut sandbox.run(&["true"])), Signal::SIGKILL),
    ];

    neighbour.write("root/tmp/a", "free");
    fs::rename(neighbour.join("root/tmp/a"), neighbour.join("root/b")).unwrap();
    assert_eq!(neighbour.exec("cat /b"), "free");
    assert!(sandbox.list(".").contains(&"root".into()) && sandbox.info()["pid"].is_u64());

    callers.iter().for_each(|(caller, fatal)| signal(caller.0.id(), *fatal));
    for (caller, fatal) in &mut callers {
        assert_eq!(caller.status().signal(), Some(*fatal as i32));
    }
    thaw(&sandbox);
    assert_eq!(patient.rest(), b"kept\n");
    assert_eq!(sandbox.answer(), "late\n");

    freeze(&sandbox);
    let mut abandoned = cat("root/tmp/kept");
    fs::remove_dir(&sandbox.path).unwrap();
    assert_eq!(abandoned.status().code(), Some(1));
}

#[test]
fn a_paused_guest() {
    only_its_callers_wait(|sandbox| sandbox.ctl("pause"), |sandbox| sandbox.ctl("resume"));
}

#[test]
fn a_guest_whose_vmm_has_stopped() {
    only_its_callers_wait(
        |sandbox| signal(sandbox.pid(), Signal::SIGSTOP),
        |sandbox| signal(sandbox.pid(), Signal::SIGCONT),
    );
}

/// The kernel lets one rename between directories run at a time on the whole mount.
#[test]
#[ignore = "soak: it waits out the patience for a rename"]
fn a_rename_in_a_paused_guest_gives_way_to_others() {
    let (sandbox, neighbour) = (tiny().fork(), tiny().fork());
    neighbour.write("root/tmp/a", "free");
    let [from, to] = ["root/etc", "root/tmp"].map(|dir| fs::File::open(sandbox.join(dir)).unwrap());
    sandbox.ctl("pause");
    // SAFETY: it takes no pointers. It lets the daemon see this process's calls despite Yama.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    let stuck = std::thread::spawn(move || nix::fcntl::renameat(from, "absent", to, "moved"));
    eventually("the rename gives up", || stuck.is_finished());
    assert_eq!(stuck.join().unwrap(), Err(nix::Error::ETIMEDOUT));
    fs::rename(neighbour.join("root/tmp/a"), neighbour.join("root/b")).unwrap();
    assert_eq!(neighbour.exec("cat /b"), "free");
}
