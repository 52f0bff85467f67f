//! The host space that a disk takes: getting it back, bounding it, and running out of it.

use std::fs;
use std::time::{Duration, Instant};

use super::support::*;
use crate::surviving::full_disk::{fill, make_room, with_small_store};

#[test]
fn freed_space_comes_back_and_is_in_no_later_branch() {
    let host = private_host();
    let sandbox = host.tag("tiny").fork();
    sandbox.exec(&[write_file("/kept", 2), write_file("/large", 32)].join("\n"));
    let kept = sum_on_disk(&sandbox, "/kept");
    assert!(host_space(&host) >= 34 * MIB);
    sandbox.exec("rm /large");
    eventually("the space comes back", || host_space(&host) < 4 * MIB);

    // A branch does not wait for the next regular trim.
    sandbox.exec(&format!("{} && rm /again", write_file("/again", 16)));
    let snapshot = branch(&host, &sandbox, "");
    assert!(number(&snapshot, "disk_page_bytes") < 4 * MIB, "{}", snapshot.info());
    assert_eq!(sum_on_disk(&snapshot.fork(), "/kept"), kept);
    let metrics = fs::read_to_string(host.root.join(".metrics")).unwrap();
    assert_contains(&metrics, &format!("\nforkd_disk_claimed_bytes {}\n", 20u64 << 30));
    assert!(!metrics.contains("\nforkd_disk_used_bytes 0\n"), "{metrics}");
    drop(sandbox);
    eventually("nothing is left", || host_space(&host) == 0);
}

#[test]
fn a_file_that_is_on_the_disk_and_in_the_guests_cache_is_stored_once() {
    let sandbox = tiny().fork();
    sandbox.exec(&write_file("/warm-up", 1));
    let _before = branch(shared(), &sandbox, "");
    sandbox.exec("head -c 16000000 /dev/urandom >/file; sync");
    let layer_bytes = number(&branch(shared(), &sandbox, ""), "layer_bytes");
    assert!((16_000_000..20_000_000).contains(&layer_bytes), "{layer_bytes}");
}

#[test]
fn what_a_source_had_yet_to_write_is_not_written_by_each_fork() {
    let source = tiny().fork();
    source.exec("head -c 4000000 /dev/urandom >/file");
    let fork = source.fork();
    fork.exec("sync");
    assert!(
        number(&fork, "disk_used_bytes") > 4_000_000 && number(&fork, "disk_own_bytes") < MIB,
        "{}",
        fork.info()
    );
}

#[test]
fn at_its_limit_a_guest_runs_out_of_space_and_can_free_some() {
    let sandbox = tiny().fork();
    sandbox.ctl("disk 16M");
    assert_contains(&sandbox.read("ctl"), "\ndisk 16M\n");
    // Quicker than any trim.
    for _ in 0..3 {
        sandbox.write("exec", format!("rm -f /fill; {} || ! sync", write_file("/fill", 32)));
        assert_ne!(sandbox.exit(), 0);
        assert_contains(&sandbox.read("stderr"), "No space left");
    }
    await_error(&sandbox, "raise `disk`");
    assert!((10 * MIB..=16 * MIB).contains(&number(&sandbox, "disk_used_bytes")), "{}", sandbox.info());
    assert!(!sandbox.read("error").contains("paused"));

    // A branch has the limit, and can lift it.
    let snapshot = branch(shared(), &sandbox, "");
    snapshot.ctl("disk max");
    let fork = snapshot.fork();
    fork.exec(&write_file("/more", 10));
    assert_eq!(errno(fork.try_ctl("disk 16M")), libc::EBUSY);
    assert_eq!(errno(branch(shared(), &fork, "").try_ctl("disk 16M")), libc::EBUSY);
    assert_eq!(errno(fork.try_ctl("hibernate\ndisk 16M")), libc::EBUSY);
    fork.exec("rm /more /fill");
    fork.ctl("disk 16M");
}

/// Writes 24 MiB over the free part of the device, as a hostile root could.
fn write_past_the_filesystem(sandbox: &Dir) -> Dir {
    let job = sandbox.new_job("raw");
    let script = format!(
        "yes | dd of={DEVICE} bs=1M seek=9000 count=24 iflag=fullblock oflag=direct 2>/dev/null && echo done"
    );
    submit(&job, &script);
    eventually("it is paused", || sandbox.state() == "paused");
    await_error(sandbox, "has reached the `disk` limit");
    job
}

#[test]
fn a_guest_that_gets_around_its_limit_is_paused() {
    let host = private_host();
    host.tag("tiny").ctl("disk 16M");
    let [sandbox, doomed, sibling] = ["a", "doomed", "sibling"].map(|name| child(&host.tag("tiny"), name));
    let job = write_past_the_filesystem(&sandbox);
    assert!(host_space(&host) <= 18 * MIB, "{}", host_space(&host));
    for verb in ["resume", "hibernate", "branch never"] {
        assert_eq!(errno(sandbox.try_ctl(verb)), libc::ENOSPC, "{verb}");
    }
    let untouched =
        format!("dd if={DEVICE} bs=1M skip=9000 count=1 iflag=direct 2>/dev/null | tr -d '\\0' | wc -c");
    assert_eq!(sibling.exec(&untouched), "0\n");

    write_past_the_filesystem(&doomed);
    let pid = doomed.pid();
    fs::remove_dir(&doomed.path).unwrap();
    eventually("its VMM ends", || has_ended(pid));

    restart(&host, crash);
    assert_eq!(sandbox.state(), "paused");
    sandbox.ctl("disk 64M");
    assert_eq!((job.answer(), sandbox.state()), ("done\n".into(), "running".into()));
    drop(branch(&host, &sandbox, ""));
}

/// One stopped thread stops the others, apart from those that wait for the disk.
fn is_stopped(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads
        .any(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
}

#[test(OldHost)]
fn a_full_host_pauses_the_sandbox_and_loses_nothing() {
    with_small_store(|host| {
        let sandbox = child(&host.tag("tiny"), "a");
        let script = format!(
            "{} && dd if=/file bs=1M skip=11 iflag=direct 2>/dev/null | cmp - /dev/shm/mib && echo whole",
            write_file("/file", 12)
        );
        let job = gated(&sandbox, "writer", &script);
        sandbox.write("root/early", "kept");
        fill(host);
        // Room for a job's records, but less than disks leave free.
        let ballast = fs::File::options().write(true).open(host.store.join("ballast")).unwrap();
        ballast.set_len(ballast.metadata().unwrap().len() - 3 * MIB).unwrap();
        drop(ballast);
        sandbox.new_job("release").write("exec", ": >/writer");
        eventually("it is paused", || sandbox.state() == "paused");
        await_error(&sandbox, "No space left on device");
        assert_eq!(job.state(), "running");
        eventually("its VMM is stopped", || is_stopped(sandbox.pid()));

        make_room(host);
        assert_eq!((job.answer(), sandbox.state()), ("before\nwhole\n".into(), "running".into()));
        assert_eq!(sandbox.exec("cat /early; dmesg | grep -ci 'i/o error'; :"), "kept0\n");
        DiskImage::of(host, &branch(host, &sandbox, "")).assert_clean();
    });
}

#[test]
fn a_guest_that_writes_as_it_wakes_on_a_full_host_says_why_it_stops() {
    with_small_store(|host| {
        let sandbox = child(&host.tag("tiny"), "a");
        sandbox.exec("echo kept >/note; while :; do dd if=/dev/zero of=/file bs=4k count=1000 oflag=direct; done >/dev/null 2>&1 &");
        sandbox.ctl("hibernate");
        fill(host);
        // It stays hibernated, unless it answers first and is then paused.
        let _ = sandbox.try_ctl("resume");
        await_error(&sandbox, "room");
        assert!(["hibernated", "paused"].contains(&&*sandbox.state()), "{}", sandbox.state());

        make_room(host);
        assert_eq!(sandbox.exec("cat /note"), "kept\n");
    });
}

#[test]
fn ext4_does_no_work_in_the_background() {
    let options = tiny().fork().exec("cat /proc/fs/ext4/*/options; ! grep -sl lazyinit /proc/[0-9]*/comm");
    assert_contains(&options, "no_prefetch_block_bitmaps");
}

/// A slow machine can only make this pass more easily.
#[test]
fn the_io_limit_covers_the_disk() {
    let sandbox = tiny().fork();
    sandbox.exec(&write_file("/file", 1));
    sandbox.ctl("io 512K");
    for transfer in
        ["if=/dev/shm/mib of=/file conv=notrunc oflag=direct", "if=/file of=/dev/null iflag=direct"]
    {
        let start = Instant::now();
        sandbox.exec(&format!("dd {transfer} bs=16k"));
        assert!(
            start.elapsed() >= Duration::from_millis(900),
            "{transfer}: 1 MiB took {:?}",
            start.elapsed()
        );
    }
}
