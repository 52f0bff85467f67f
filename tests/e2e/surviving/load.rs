//! Many forks, and many sandboxes at once: what the daemon and the keeper are left holding.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::support::*;

const CLIENTS: usize = 16;

#[derive(Debug, Clone, Copy)]
struct Usage {
    descriptors: usize,
    threads: usize,
    memory_kib: usize,
}

fn usage(pid: u32) -> Usage {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    Usage { descriptors, threads: field("Threads:"), memory_kib: field("RssAnon:") }
}

/// Each fork runs a command. One client in four is killed at some moment of it.
fn storm(host: &Host, forks: usize) {
    let (tiny, next) = (host.tag("tiny"), AtomicUsize::new(0));
    let fork = |nth: usize| {
        let (mut dice, child) = (Dice::new(nth as u64), tiny.child(&format!("c{nth}")));
        let mut command = tiny.run(&["echo", "ran"]);
        if dice.below(2) == 0 {
            command = Command::new("sh");
            command.args(["-c", r#"mkdir "$0" && echo 'echo ran' >"$0/exec" && exec cat "$0/stdout""#]);
            command.arg(&child.path);
        }
        if dice.below(4) == 0 {
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
            let mut client = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
            let longest = 1000 << dice.below(11);
            thread::sleep(Duration::from_micros(dice.below(longest) as u64));
            let group = nix::unistd::Pid::from_raw(client.id().cast_signed());
            nix::sys::signal::killpg(group, nix::sys::signal::Signal::SIGKILL).unwrap();
            // The pipe ends with the last process of the group.
            std::io::copy(client.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
            client.wait().unwrap();
        } else {
            assert_eq!(succeed(&mut command), "ran\n");
        }
        drop(child.owned());
    };
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            scope.spawn(move || turns.take_while(|nth| *nth < forks).for_each(fork));
        }
    });
    eventually("the sandboxes of killed clients go", || {
        // A `mkdir` may have been carried through after its caller was killed.
        let named = tiny.list("children").into_iter().filter(|name| name.starts_with('c'));
        named.for_each(|name| drop(tiny.child(&name).owned()));
        tiny.list("children").is_empty()
    });
    assert_no_orphans(host);
}

/// Memory is compared with that after `warm_up` forks, which fill the allocator's pools and must write
/// at least `event_bytes` to `.events`.
fn ends_flat(warm_up: usize, event_bytes: u64, forks: usize, slack_kib: usize) {
    let host = private_host();
    host.tag("tiny").fork().exec("true");
    eventually("its standby is there", || waiting(&host).len() == 1);
    assert_no_orphans(&host);
    let pids = [daemon_pid(&host), keeper_pid(&host)];
    let first = pids.map(usage);
    storm(&host, warm_up);
    let warm = pids.map(usage);
    let written = fs::metadata(host.root.join(".events")).unwrap().len();
    assert!(written >= event_bytes, "the warm-up wrote only {written} bytes of events");
    storm(&host, forks);
    let growth = [(0, "daemon"), (1, "keeper")].map(|(index, name)| {
        let (pid, first, warm) = (pids[index], first[index], warm[index]);
        eventually(&format!("the {name} is back at {first:?}"), || {
            let now = usage(pid);
            now.descriptors <= first.descriptors && now.threads <= first.threads
        });
        let last = usage(pid);
        println!("{name}: {first:?} at first, {warm:?} after {warm_up} forks, {last:?} after {forks} more");
        last.memory_kib.saturating_sub(warm.memory_kib)
    });
    assert!(growth.iter().all(|kib| *kib < slack_kib), "the daemon and the keeper grew by {growth:?} KiB");
}

#[test]
fn a_few_forks_leave_nothing_behind() {
    ends_flat(16, 1, 24, 4096);
}

#[test]
#[ignore = "soak: 5,000 forks"]
fn five_thousand_forks_leave_nothing_behind() {
    // The daemon keeps the last MiB of `.events`, and a fork writes about 440 bytes there.
    ends_flat(2600, 1 << 20, 2400, 512);
}

/// The least time that `ls -l` takes for each child.
fn listing_time(parent: &Dir) -> Duration {
    let once = |_| {
        let began = Instant::now();
        let entries = fs::read_dir(parent.join("children")).unwrap();
        let count = entries.filter(|entry| entry.as_ref().unwrap().metadata().unwrap().is_dir()).count();
        began.elapsed() / u32::try_from(count).unwrap()
    };
    (0..20).map(once).min().unwrap()
}

#[test]
#[ignore = "soak: 500 sandboxes at once, which take 16 GiB on QEMU"]
fn five_hundred_idle_sandboxes_cost_the_daemon_little() {
    let host = private_host();
    let (tiny, daemon) = (host.tag("tiny"), daemon_pid(&host));
    tiny.fork().exec("true");
    let grow = |batch: usize| {
        tiny.ctl(&format!("fork 50 b{batch}-"));
        (1..=50).for_each(|nth| tiny.child(&format!("b{batch}-{nth}")).ctl("wait"));
    };
    let before = usage(daemon);
    grow(0);
    let few = listing_time(&tiny);
    (1..10).for_each(grow);
    let (many, after) = (listing_time(&tiny), usage(daemon));
    let each = after.memory_kib.saturating_sub(before.memory_kib) / 500;
    let ratio = many.div_duration_f64(few);
    println!(
        "{each} KiB each, {after:?}; an entry lists in {few:?} among 50, {many:?} among 500: {ratio:.2}"
    );
    assert!(each < 256);
    restart(&host, crash);
    assert_no_orphans(&host);
    assert_eq!(vmms(&host).len(), 500);
}
