//! A bake that fails names the cause and leaves nothing.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::support::{assert_no_machine, mounts_in, processes_in, run_dir};
use crate::harness::{Host, assert_contains, busybox_root, eventually, refuse, shared, succeed, tiny};

#[track_caller]
fn assert_refused(host: &Host, arguments: &[&str], causes: &[&str]) {
    let complaint = refuse(host.forkd(&["bake"]).args(arguments));
    causes.iter().for_each(|cause| assert_contains(&complaint, cause));
    assert_eq!(host.status()["snapshots"], 0);
    assert_eq!(mounts_in(host.dir.path()).len(), 1);
    assert_no_machine(host);
}

/// Bakes BusyBox with each set of options, which must fail for those causes.
#[track_caller]
fn assert_all_refused(host: &Host, cases: &[(&[&str], &[&str])]) {
    let root = busybox_root(host.dir.path());
    for (options, causes) in cases {
        let base = ["bad", "--rootfs", root.to_str().unwrap(), "--memory", "256M"];
        assert_refused(host, &[&base, *options].concat(), causes);
    }
    let large = succeed(host.command("find").arg(&host.store).args(["-type", "f", "-size", "+64k"]));
    assert_eq!(large, "");
}

#[test]
fn bad_arguments_are_refused_before_any_boot() {
    let host = Host::new(&[]);
    let junk = host.dir.path().join("junk");
    fs::write(&junk, "neither a kernel nor an archive\n".repeat(100)).unwrap();
    let (junk, root) = (junk.to_str().unwrap(), busybox_root(host.dir.path()));
    let root = root.to_str().unwrap();
    let long = "x".repeat(65);
    let cases: &[(&[&str], &str)] = &[
        (&["../up", "--rootfs", root], "../up"),
        (&[".hidden", "--rootfs", root], ".hidden"),
        (&[&long, "--rootfs", root], "64"),
        (&["bad"], "--rootfs"),
        (&["bad", "--rootfs", root, "--debian", "bash"], "cannot be used with"),
        (&["bad", "--debian", "two;words"], "two;words"),
        (&["bad", "--rootfs", "/no/such/root"], "/no/such/root"),
        (&["bad", "--rootfs", junk], junk),
        (&["bad", "--from", "nowhere"], "no snapshot \"nowhere\""),
        (&["bad", "--rootfs", root, "--kernel", "/no/such/kernel"], "/no/such/kernel"),
        (&["bad", "--rootfs", root, "--kernel", junk], junk),
        (&["bad", "--rootfs", root, "--memory", "lots"], "not a size"),
        (&["bad", "--rootfs", root, "--memory", "512"], "too little memory"),
        (&["bad", "--rootfs", root, "--memory", "9000T"], "more than"),
        (&["bad", "--rootfs", root, "--cpus", "0"], "--cpus"),
        (&["bad", "--rootfs", root, "--env", "NOVALUE"], "NAME=VALUE"),
    ];
    for (arguments, cause) in cases {
        assert_refused(&host, arguments, &[cause]);
    }
}

#[test]
fn a_taken_tag_is_kept() {
    let id = tiny().info()["id"].clone();
    assert_contains(&refuse(&mut shared().forkd(&["bake", "tiny", "--debian", "bash"])), "tiny exists");
    assert_eq!(tiny().info()["id"], id);
}

#[test]
fn a_failing_command_or_a_panic_fails_the_bake() {
    assert_all_refused(
        &Host::new(&["--start-timeout=5m"]),
        &[
            (&["--run", "echo $((6 * 7)) went wrong >&2; exit 3"], &["42 went wrong", "--run", "status 3"]),
            (&["--start", "echo c >/proc/sysrq-trigger"], &["Kernel panic"]),
        ],
    );
}

#[test]
fn a_guest_that_does_not_answer_fails_the_bake() {
    let host = Host::new(&["--start-timeout=20ms"]);
    assert_all_refused(&host, &[(&[], &["did not answer", "--start-timeout"])]);
}

#[test]
#[ignore = "soak: a boot for each case"]
fn a_mistake_in_any_later_step_fails_the_bake() {
    assert_all_refused(
        &Host::new(&["--start-timeout=5m"]),
        &[
            (&["--start", "no-such-server"], &["--start", "status 127"]),
            (&["--warm", "import os"], &["--warm", "python3"]),
            (&["--user", "stranger"], &["stranger"]),
            (&["--workdir", "/etc/passwd"], &["/etc/passwd"]),
            (&["--run", "tail /dev/zero"], &["raise --memory"]),
        ],
    );
}

#[test]
#[ignore = "soak: a boot"]
fn a_kernel_without_its_drivers_fails_the_bake() {
    let host = Host::new(&["--start-timeout=5m"]);
    let kernel = forkd_image::Cache::open_default().unwrap().debian_kernel(&|_| {}).unwrap();
    let alone = host.dir.path().join("vmlinux");
    fs::copy(kernel.image, &alone).unwrap();
    assert_all_refused(
        &host,
        &[(&["--kernel", alone.to_str().unwrap()], &["did not boot", "lacks a driver"])],
    );
}

#[test]
#[ignore = "soak: a boot"]
fn a_killed_bake_leaves_no_process_or_tag() {
    let host = Host::new(&["--start-timeout=5m"]);
    let mut bake = host.forkd(&["bake", "cut", "--run", "echo begun; sleep 1000", "--rootfs"]);
    let mut bake = bake.arg(busybox_root(host.dir.path())).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(bake.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "begun"));
    bake.kill().unwrap();
    bake.wait().unwrap();
    eventually("only the keeper is left", || processes_in(&run_dir(&host)).len() == 1);
    assert_eq!(host.status()["snapshots"], 0);
}
