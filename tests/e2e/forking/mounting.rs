//! `mount` and `umount`, and the limits that a mount sets.

use std::fs;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::support::{
    assert_ends, assert_no_machine, assert_nothing_left, begin, mounts_in, pid_in, processes_in, run_dir,
};
use crate::harness::{Dir, Host, assert_contains, errno, eventually, refuse, signal, succeed};

#[test]
fn a_mount_that_would_do_harm_is_refused() {
    let host = Host::new(&[]);
    let (daemon, run_dir) = (host.status()["pid"].clone(), run_dir(&host));
    assert_contains(&refuse(&mut host.forkd(&["mount"])), "already mounted");

    let other = host.dir.path().join("other");
    assert_contains(&refuse(host.forkd(&["mount"]).arg(&other)), "another forkd serves the store");
    assert!(!other.exists(), "a refused mount made its directory");
    assert!(run_dir.exists());

    let mount = |dir: &std::path::Path, store: &std::path::Path| {
        refuse(host.forkd(&["mount"]).arg(dir).arg("--store").arg(store))
    };
    let second_store = host.dir.path().join("second-store");
    assert_contains(&mount(&other, &other.join("store")), "inside the tree");
    let link = host.dir.path().join("link");
    std::os::unix::fs::symlink(&other, &link).unwrap();
    assert_contains(&mount(&other, &link.join("store")), "inside the tree");
    fs::write(other.join("precious"), "kept").unwrap();
    assert_contains(&mount(&other, &second_store), "not empty");
    assert_contains(&mount(&other.join("precious"), &second_store), "is a file");
    assert_eq!(fs::read_to_string(other.join("precious")).unwrap(), "kept");

    assert_eq!(host.status()["pid"], daemon);
    assert_eq!(mounts_in(host.dir.path()).len(), 1);
    host.umount();
    assert_nothing_left(&host, &run_dir);
}

#[test]
fn commands_say_when_nothing_is_mounted() {
    let host = Host::unmounted();
    for command in [&["umount"][..], &["ls"], &["bake", "x", "--rootfs", "/"]] {
        assert_contains(&refuse(&mut host.forkd(command)), "no tree is mounted");
    }
    for (option, cause) in [
        ("--vmm=xen", "firecracker"),
        ("--start-timeout=soon", "not a duration"),
        ("--max-output=lots", "not a size"),
    ] {
        assert_contains(&refuse(&mut host.forkd(&["mount", option])), cause);
    }
    assert!(!host.root.exists() && !host.store.exists());
}

#[test]
fn a_foreground_daemon_ends_cleanly_on_ctrl_c() {
    let host = Host::unmounted();
    let mut daemon = host.forkd(&["mount", "--foreground"]).stderr(Stdio::null()).spawn().unwrap();
    eventually("the tree appears", || host.root.join(".status").exists());
    assert_eq!(host.status()["pid"], daemon.id());
    let run_dir = run_dir(&host);
    signal(daemon.id(), Signal::SIGINT);
    assert!(daemon.wait().unwrap().success());
    assert_nothing_left(&host, &run_dir);
}

/// These share one test because they share one bake.
#[test]
fn one_store_through_several_mounts() {
    let host = Host::new(&["--max-sandboxes=3", "--max-output=64K", "--start-timeout=5m", "--standby=0"]);
    let snapshot = host.bake_tiny("base", &[]);
    sandboxes_are_limited(&host, &snapshot);
    output_is_limited(&snapshot);
    a_killed_daemon_is_replaced(&host, &snapshot);
    umount_stops_sandboxes_in_every_state(&host, &snapshot);
    a_child_that_does_not_answer_fails(&host, &snapshot);
}

fn sandboxes_are_limited(host: &Host, snapshot: &Dir) {
    assert_eq!(errno(snapshot.try_ctl("fork 4")), libc::EAGAIN);
    assert_eq!(snapshot.list("children"), [""; 0]);
    let mut children = vec![snapshot.fork(), snapshot.fork(), snapshot.fork()];
    assert_eq!(errno(fs::create_dir(&snapshot.child("extra").path)), libc::EAGAIN);
    assert_contains(&snapshot.last_error(), "--max-sandboxes");
    assert_eq!(host.status()["sandboxes"], 3);
    children.pop();
    children.push(snapshot.fork());
    // Most are still starting.
    drop(children);
    assert_eq!(host.status()["sandboxes"], 0);
    assert_no_machine(host);
}

fn output_is_limited(snapshot: &Dir) {
    let sandbox = snapshot.fork();
    sandbox.write("exec", "yes");
    assert_ends(&sandbox, 125, "output_limit", "remove finished jobs");
    assert_eq!(sandbox.read("stdout").len(), 64 << 10);
    fs::remove_dir(&sandbox.job("1").path).unwrap();
    eventually("the output is freed", || sandbox.info()["output_bytes"] == 0);
    assert_eq!(sandbox.exec("echo room"), "room\n");
}

fn a_killed_daemon_is_replaced(host: &Host, snapshot: &Dir) {
    signal(pid_in(&host.status()["pid"]), Signal::SIGKILL);
    // With no sandbox to keep, the keeper goes too.
    eventually("its processes end", || processes_in(host.dir.path()).is_empty());
    assert_contains(&refuse(&mut host.forkd(&["ls"])), "has died");
    host.mount(&["--start-timeout=5m"]);
    assert_eq!(mounts_in(host.dir.path()).len(), 1);
    assert_eq!(snapshot.state(), "ready");
}

fn umount_stops_sandboxes_in_every_state(host: &Host, snapshot: &Dir) {
    snapshot.ctl("fork 2");
    let (busy, run_dir) = (snapshot.child("c1"), run_dir(host));
    begin(&busy, "exec", "echo started; sleep 1000");
    snapshot.child("c2").ctl("pause");
    let exit = fs::File::open(busy.join("exit")).unwrap();
    let reader = std::thread::spawn(|| std::io::read_to_string(exit));
    snapshot.ctl("fork 1 starting");
    host.umount();
    assert_ne!(reader.join().unwrap().unwrap_or_default(), "0\n");
    assert_nothing_left(host, &run_dir);
}

fn a_child_that_does_not_answer_fails(host: &Host, snapshot: &Dir) {
    host.mount(&["--start-timeout=5m"]);
    let source = snapshot.fork();
    source.exec(
        "mkdir -p /etc/forkd/after-fork.d; cd /etc/forkd/after-fork.d
         printf '#!/bin/sh\\nsleep 1000\\n' >hang; chmod +x hang",
    );
    source.ctl("branch mute");
    drop(source);
    host.umount();

    host.mount(&["--start-timeout=500ms", "--standby=0"]);
    let child = host.tag("mute").fork();
    assert_eq!(errno(child.try_ctl("wait")), libc::EIO);
    assert_eq!(child.state(), "failed");
    assert_contains(&child.read("error"), "did not answer");
    assert_no_machine(host);
}

#[test]
fn umount_clears_the_mount_of_a_killed_daemon() {
    let host = Host::new(&[]);
    let run_dir = run_dir(&host);
    signal(pid_in(&host.status()["pid"]), Signal::SIGKILL);
    eventually("its processes end", || processes_in(host.dir.path()).is_empty());
    succeed(host.forkd(&["umount"]).arg(&host.root).env_remove("FORKD_ROOT"));
    assert_nothing_left(&host, &run_dir);
}
