//! A store whose filesystem has no byte free.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use super::support::*;

pub fn fill(host: &Host) {
    let mut ballast = File::options().append(true).create(true).open(host.store.join("ballast")).unwrap();
    let refusal = std::iter::repeat_with(|| ballast.write(&[1; 1 << 16])).find(Result::is_err).unwrap();
    assert_eq!(errno(refusal), libc::ENOSPC);
}

pub fn make_room(host: &Host) {
    fs::remove_file(host.store.join("ballast")).unwrap();
}

fn errors_and_no_damage(host: &Host) {
    let [sandbox, sleeper] = ["a", "sleeper"].map(|name| child(&host.tag("tiny"), name));
    [&sandbox, &sleeper].into_iter().for_each(stop_writeback);
    // With nothing left to write, it can wake where there is no room.
    sleeper.exec("echo kept >/note; sync");
    sleeper.ctl("hibernate");
    sandbox.write("root/note", "kept");
    let (pid, job) = (sandbox.pid(), gated(&sandbox, "job", "echo after"));
    let files = store_files(host);
    fill(host);

    for parent in [&host.tag("tiny"), &sandbox] {
        assert_eq!(errno(fs::create_dir(&parent.child("new").path)), libc::ENOSPC);
    }
    for line in ["branch new", "hibernate"] {
        assert_eq!(errno(sandbox.try_ctl(line)), libc::ENOSPC);
        assert_contains(&sandbox.last_error(), "No space left");
    }
    // Its output finds no room, and then its script finds none.
    sandbox.write("exec", "echo lost");
    assert_eq!(sandbox.exit(), 125);
    assert_contains(&sandbox.read("stderr"), "No space left");
    assert_contains(&refuse(&mut sandbox.run(&["echo", "lost"])), "No space left");
    sandbox.write("exec", format!("touch /ran # {}", "x".repeat(8192)));
    assert_eq!(sandbox.exit(), 125);
    // The journal's last block fills up too.
    let refusal =
        (0..100).map(|nth| fs::create_dir(&sandbox.job(&format!("j{nth}")).path)).find(Result::is_err);
    assert_eq!(errno(refusal.unwrap()), libc::ENOSPC);
    sandbox.ctl("env WORD=owed");
    assert_eq!((sandbox.state(), sandbox.read("root/note")), ("running".into(), "kept".into()));
    assert_eq!(store_files(host), files);
    assert_sound(host);

    make_room(host);
    restart(host, keep);
    assert_eq!(sandbox.exec("test ! -e /ran && echo $WORD"), "owed\n");

    // Nor has the daemon's log any room left in its last block.
    File::create(host.store.join("daemon.log")).unwrap();
    fill(host);
    restart(host, crash);
    assert_eq!(sleeper.state(), "hibernated");
    assert_eq!(sleeper.read("root/note"), "kept\n");
    make_room(host);
    // It has paused if it wrote to its disk meanwhile.
    eventually("it runs", || sandbox.state() == "running");
    assert_eq!(sandbox.pid(), pid);
    release(&sandbox, "job");
    assert_eq!(job.answer(), "before\nafter\n");
    sandbox.ctl("hibernate\nbranch new");
    assert_eq!(host.tag("new").fork().exec("cat /note"), "kept");
    assert_eq!(sleeper.exec("cat /note"), "kept\n");
    assert_no_orphans(host);
    assert_sound(host);
}

/// Runs `test` on a mounted host that has the snapshot `tiny`, in a store of 256 MiB.
pub fn with_small_store(test: impl FnOnce(&Host) + Send) {
    in_mount_namespace(|host| {
        let seed = host.dir.path().join("seed");
        fs::rename(&host.store, &seed).unwrap();
        fs::create_dir(&host.store).unwrap();
        succeed(Command::new("mount").args(["-t", "tmpfs", "-o", "size=256m", "tmpfs"]).arg(&host.store));
        succeed(Command::new("cp").arg("-aT").args([&seed, &host.store]));
        mount(&host);
        test(&host);
        host.umount();
        succeed(Command::new("umount").arg("--lazy").arg(&host.store));
    });
}

#[test]
fn a_full_store_gives_errors_and_recovers_once_there_is_room() {
    with_small_store(errors_and_no_damage);
}
