//! `mount --on-stop hibernate`: a stop that keeps the sandboxes.

use std::fs::{self, File};

use super::full_disk::{fill, make_room, with_small_store};
use super::support::*;

const HIBERNATE: &str = "--on-stop=hibernate";

#[test]
fn each_sandbox_that_a_later_mount_could_use_is_hibernated() {
    let host = private_host_with(&[HIBERNATE]);
    let tiny = host.tag("tiny");
    let busy = child(&tiny, "busy");
    busy.exec("echo kept >/note");
    let paused = child(&busy, "paused");
    paused.ctl("pause");
    let job = gated(&busy, "job", "cat /note");
    child(&tiny, "asleep").ctl("hibernate");
    let mut lease = File::open(tiny.join("children/.clone")).unwrap();
    child(&tiny.child(std::io::read_to_string(&mut lease).unwrap().trim()), "under-a-lease");
    fs::create_dir(&tiny.child("starting").path).unwrap();

    host.umount();
    drop(lease);
    mount(&host);
    assert_eq!(tiny.list("children"), ["asleep", "busy", "starting"]);
    for sandbox in [&busy, &paused, &tiny.child("asleep"), &tiny.child("starting")] {
        assert_eq!(sandbox.state(), "hibernated");
    }
    assert_eq!(paused.exec("cat /note"), "kept\n");
    release(&busy, "job");
    assert_eq!(job.answer(), "before\nkept\n");
    assert_no_orphans(&host);
    assert_sound(&host);
}

#[test]
fn one_that_cannot_be_saved_runs_on_and_umount_says_so() {
    with_small_store(|host| {
        host.umount();
        host.mount(&["--start-timeout=5m", HIBERNATE]);
        let sandbox = child(&host.tag("tiny"), "a");
        stop_writeback(&sandbox);
        sandbox.write("root/note", "kept");
        let pid = sandbox.pid();
        fill(host);

        assert_contains(&refuse(&mut host.forkd(&["umount"])), "some sandboxes still run");
        make_room(host);
        mount(host);
        // It has paused if it wrote to its disk meanwhile.
        eventually("it runs", || sandbox.state() == "running");
        assert_eq!((sandbox.pid(), sandbox.read("root/note")), (pid, "kept".into()));
    });
}
