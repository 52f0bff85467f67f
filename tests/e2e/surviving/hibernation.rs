//! `hibernate`: no process, and a guest that wakes intact.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use super::support::*;

#[track_caller]
fn hibernate(sandbox: &Dir) {
    let pid = sandbox.pid();
    sandbox.ctl("hibernate");
    assert!(!is_alive(pid));
    assert_eq!((sandbox.state(), sandbox.info()["pid"].as_u64()), ("hibernated".into(), None));
}

/// The newest layer of the one sandbox that sleeps.
fn slumber(host: &Host) -> PathBuf {
    let hold = fs::read_dir(host.store.join("holds")).unwrap().next().unwrap().unwrap();
    host.store.join("layers").join(fs::read_link(hold.path()).unwrap())
}

fn wakes_intact(cycles: u32) {
    let host = private_host();
    let sandbox = child(&host.tag("tiny"), "a");
    sandbox.ctl("pids 40\nenv WORD=kept");
    // The total is in a variable of a job that runs throughout.
    let adder = sandbox.new_job("adder");
    let mut input = File::create(adder.join("stdin")).unwrap();
    submit(&adder, "while read n; do total=$((total + n)); echo $total; done");
    let (settings, mut totals) = (sandbox.read("ctl"), String::new());
    let mut sums = sandbox.exec("echo 0 >/0.data; md5sum /*.data");
    for cycle in 1..=cycles {
        writeln!(input, "{cycle}").unwrap();
        totals += &format!("{}\n", cycle * (cycle + 1) / 2);
        hibernate(&sandbox);
        assert_eq!(sandbox.exec("md5sum /*.data"), sums);
        sums = sandbox.exec(&format!("head -c 100000 /dev/urandom >/{cycle}.data; md5sum /*.data"));
    }
    drop(input);
    assert_eq!(adder.answer(), totals);
    assert_eq!(sandbox.read("ctl"), settings);

    sandbox.exec("date -s @1000000000");
    hibernate(&sandbox);
    let before = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    assert!(sandbox.exec("date +%s").trim().parse::<u64>().unwrap() >= before);
    assert_eq!(sandbox.exec("echo $WORD $(hostname)"), "kept a\n");
    let greedy = sandbox.new_job("greedy");
    greedy.write("exec", "for n in $(seq 50); do sleep 9999 & done");
    assert_ne!(greedy.exit(), 0);
    eventually("earlier layers are freed", || stored(&host, "layers") <= 34);
    assert_no_orphans(&host);
    assert_sound(&host);
}

#[test(Core, OldHost)]
fn it_wakes_intact_again_and_again() {
    wakes_intact(3);
}

#[test]
#[ignore = "soak: enough cycles that the chain is flattened twice"]
fn it_wakes_intact_seventy_times() {
    wakes_intact(70);
}

#[test]
fn each_use_of_the_guest_wakes_it_and_looking_does_not() {
    let sandbox = tiny().fork();
    serve(&sandbox);
    sandbox.exec("echo earlier");
    let [victim, waiter] = ["victim", "waiter"].map(|name| gated(&sandbox, name, "true"));
    let reader = sandbox.new_job("reader");
    let stdin = File::create(reader.join("stdin")).unwrap();
    submit(&reader, "cat");

    hibernate(&sandbox);
    sandbox.ctl("hibernate\nenv WORD=set\npids 100");
    for file in ["info", "ctl", "console", "error", "stdout", "exit", "jobs/waiter/info"] {
        sandbox.read(file);
    }
    assert_eq!([sandbox.state(), waiter.state()], ["hibernated", "running"]);

    let uses: [(&str, &dyn Fn()); 11] = [
        ("resume", &|| sandbox.ctl("resume")),
        ("wait", &|| sandbox.ctl("wait")),
        ("exec", &|| sandbox.write("exec", "true")),
        ("run", &|| assert_eq!(succeed(&mut sandbox.run(&["-c", "echo $WORD"])), "set\n")),
        ("a file", &|| assert_eq!(sandbox.read("root/tmp/page"), "served\n")),
        ("a port", &|| assert_serves(&sandbox.read("ports/80"))),
        ("a fork", &|| assert_eq!(exec_beside(&sandbox.fork(), "cat /tmp/page"), "served\n")),
        ("a branch", &|| drop(branch(shared(), &sandbox, ""))),
        ("a reader", &|| drop(File::open(waiter.join("exit")).unwrap())),
        ("stdin", &|| (&stdin).write_all(b"woken").unwrap()),
        ("kill", &|| victim.ctl("kill")),
    ];
    for (what, wake) in uses {
        sandbox.ctl("hibernate");
        wake();
        eventually(&format!("{what} wakes it"), || sandbox.state() == "running");
    }
    drop(stdin);
    assert_eq!((victim.exit(), reader.answer()), (137, "woken".into()));
    release(&sandbox, "waiter");
    assert_eq!(waiter.answer(), "before\n");
}

#[test]
fn it_outlasts_umount_gc_and_the_host() {
    let host = private_host();
    let source = child(&host.tag("tiny"), "source");
    source.exec("echo kept >/note");
    let sandbox = child(&source, "a");
    serve(&sandbox);
    let (job, address) = (gated(&sandbox, "job", "cat /note"), sandbox.read("ports/80"));
    sandbox.ctl("pause");
    hibernate(&sandbox);
    let job_name = job.name().to_owned();

    // Its parent does not outlast the mount, so it moves up.
    host.umount();
    succeed(&mut host.forkd(&["gc"]));
    mount(&host);
    let sandbox = host.tag("tiny").child("a");
    assert_eq!(sandbox.state(), "hibernated");
    assert_serves(&address);
    hibernate(&sandbox);
    lose_power(&host);
    succeed(&mut host.forkd(&["gc"]));
    assert_sound(&host);

    let copy = Host::unmounted();
    succeed(Command::new("cp").arg("-a").args([&host.store, &copy.store]));
    for host in [&host, &copy] {
        mount(host);
        let sandbox = host.tag("tiny").child("a");
        assert_eq!(sandbox.state(), "hibernated");
        assert_serves(&address);
        release(&sandbox, &job_name);
        assert_eq!(sandbox.job(&job_name).answer(), "before\nkept\n");
        assert_no_orphans(host);
        host.umount();
    }
}

#[test]
fn a_failed_wake_leaves_it_whole_and_its_end_frees_its_layers() {
    let host = private_host();
    let (files, sandbox) = (store_files(&host), child(&host.tag("tiny"), "a"));
    let job = gated(&sandbox, "job", "echo after");
    hibernate(&sandbox);
    let (layer, aside) = (slumber(&host), host.dir.path().join("aside"));
    host.umount();
    fs::rename(&layer, &aside).unwrap();
    mount(&host);
    assert!(fs::read(sandbox.join("root/bin/sh")).is_err());
    assert_contains(&sandbox.last_error(), "cannot wake, and stays hibernated");
    assert!(sandbox.try_ctl("resume").is_err());
    assert_contains(&sandbox.last_error(), "resume: the sandbox cannot wake");
    sandbox.write("exec", "true");
    assert_eq!(sandbox.exit(), 125);
    assert_eq!([sandbox.state(), job.state()], ["hibernated", "running"]);
    fs::rename(&aside, &layer).unwrap();
    release(&sandbox, "job");
    assert_eq!(job.answer(), "before\nafter\n");

    let job = gated(&sandbox, "cut", "true");
    hibernate(&sandbox);
    sandbox.ctl("restore tiny");
    assert_eq!((job.exit(), &job.info()["reason"]), (125, &"restored".into()));
    eventually("a restore frees its layers", || store_files(&host) == files);
    hibernate(&sandbox);
    assert_ne!(store_files(&host), files);
    fs::remove_dir(&sandbox.path).unwrap();
    eventually("rmdir frees its layers", || store_files(&host) == files);
    assert_no_orphans(&host);
}

#[test]
fn a_crash_in_mid_wake_leaves_the_woken_guest_to_the_next_daemon() {
    let host = private_host();
    let sandbox = child(&host.tag("tiny"), "a");
    let job = gated(&sandbox, "job", "echo after");
    let journal = host.store.join("sandboxes").join(sandbox.info()["id"].as_str().unwrap()).join("journal");
    for _ in 0..2 {
        hibernate(&sandbox);
        let (daemon, asleep) = (daemon_pid(&host), fs::metadata(&journal).unwrap().len());
        std::thread::scope(|scope| {
            scope.spawn(|| sandbox.try_ctl("resume"));
            // The next line names the new VMM, and the guest runs only once that line is synced.
            while fs::metadata(&journal).unwrap().len() == asleep {
                std::thread::yield_now();
            }
            kill(daemon);
        });
        mount(&host);
        assert_eq!(sandbox.state(), "running");
        assert_eq!(exec_beside(&sandbox, "echo answers"), "answers\n");
    }
    release(&sandbox, "job");
    assert_eq!(job.answer(), "before\nafter\n");
    assert_no_orphans(&host);
}
