//! One daemon after another: who may serve a store, upgrades, and containers that hold the tree.

use std::fs;
use std::process::Command;
use std::sync::mpsc;

use super::support::*;

#[test]
fn a_second_daemon_is_refused_and_umount_stops_what_none_serves() {
    let host = private_host();
    let [awake, asleep] = ["awake", "asleep"].map(|name| child(&host.tag("tiny"), name));
    asleep.exec("echo kept >/note");
    asleep.ctl("hibernate");
    let elsewhere = host.dir.path().join("elsewhere");
    assert_contains(&refuse(host.forkd(&["mount"]).arg(elsewhere)), "another forkd serves the store");
    assert_contains(&refuse(&mut host.forkd(&["mount"])), "already mounted");
    assert_eq!(awake.exec("echo runs"), "runs\n");

    for leave in [crash, keep] {
        let (vmm, keeper, run_dir) = (awake.pid(), keeper_pid(&host), run_dir(&host));
        leave(&host);
        assert!(!has_ended(vmm));
        host.umount();
        assert!(has_ended(vmm) && !run_dir.exists());
        eventually("the keeper ends", || has_ended(keeper));
        mount(&host);
        assert_eq!(host.tag("tiny").list("children"), ["asleep"]);
        child(&host.tag("tiny"), "awake");
    }
    assert_eq!(asleep.exec("cat /note"), "kept\n");
    assert_no_orphans(&host);
}

#[test]
fn an_upgrade_leaves_the_keeper_running() {
    let host = private_host();
    host.umount();
    let program = host.dir.path().join("forkd");
    let install_and_mount = || {
        // As a package manager does, it makes a new file in place of the old.
        succeed(Command::new("install").arg(env!("CARGO_BIN_EXE_forkd")).arg(&program));
        succeed(host.command(&program).args(["mount", "--start-timeout", "5m"]));
    };
    install_and_mount();
    let sandbox = child(&host.tag("tiny"), "a");
    let (job, keeper, vmm) = (gated(&sandbox, "job", "echo after"), keeper_pid(&host), sandbox.pid());

    keep(&host);
    install_and_mount();
    assert_eq!((keeper_pid(&host), sandbox.pid()), (keeper, vmm));
    assert_contains(fs::read_link(format!("/proc/{keeper}/exe")).unwrap().to_str().unwrap(), "(deleted)");
    release(&sandbox, "job");
    assert_eq!(job.answer(), "before\nafter\n");
    assert_eq!(sandbox.fork().exec("echo new"), "new\n");
}

#[test]
fn a_container_that_binds_the_parent_as_a_slave_sees_each_new_mount() {
    in_mount_namespace(|host| {
        let (parent, inside) = (host.dir.path(), tempfile::tempdir().unwrap());
        succeed(Command::new("mount").arg("--bind").args([parent, parent]));
        succeed(Command::new("mount").arg("--make-shared").arg(parent));
        mount(&host);
        child(&host.tag("tiny"), "a").exec("echo kept >/note");

        let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
        let container = || {
            let (asked, answer) = (asked, answer);
            succeed(Command::new("mount").arg("--rbind").args([parent, inside.path()]));
            succeed(Command::new("mount").arg("--make-rslave").arg(inside.path()));
            let sandbox = Dir::at(inside.path().join("tree/tiny/children/a"));
            for () in asked {
                answer.send(succeed(&mut sandbox.run(&["cat", "/note"]))).unwrap();
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| on_thread_with_mounts("slave", container));
            let ask = ask;
            let look = || ask.send(()).map(|()| answered.recv().unwrap()).unwrap();
            assert_eq!(look(), "kept\n");
            for leave in [crash, keep] {
                restart(&host, leave);
                assert_eq!(look(), "kept\n");
            }
        });
        host.umount();
        succeed(Command::new("umount").arg("--lazy").arg(parent));
    });
}
