//! Jobs beside the queue.

use std::fs::{self, File};
use std::io::{Read, Write};

use super::support::{noise, wait_until_gone};
use crate::harness::{assert_contains, errno, eventually, tiny};

#[test]
fn input_is_what_was_written_to_stdin() {
    let sandbox = tiny().fork();

    let (before, bytes) = (sandbox.new_job("before"), noise(1_500_000));
    before.write("stdin", &bytes);
    before.write("exec", "cat");
    assert!(fs::read(before.join("stdout")).unwrap() == bytes);
    assert_eq!(before.exit(), 0);

    let during = sandbox.new_job("during");
    let mut stdin = File::create(during.join("stdin")).unwrap();
    during.write("exec", "while read -r word; do echo \"<$word>\"; done; echo end");
    let mut stdout = File::open(during.join("stdout")).unwrap();
    for word in ["one", "two"] {
        writeln!(stdin, "{word}").unwrap();
        let mut answer = [0; 6];
        stdout.read_exact(&mut answer).unwrap();
        assert_eq!(answer, format!("<{word}>\n").as_bytes());
    }
    assert_eq!(during.state(), "running");
    drop(stdin);
    assert_eq!(during.answer(), "<one>\n<two>\nend\n");

    let never = sandbox.new_job("never");
    assert_eq!(never.exec("wc -c"), "0\n");
    assert_eq!(errno(fs::write(never.join("stdin"), "late")), libc::EPIPE);
    assert_contains(&sandbox.last_error(), "before the job starts");

    let deaf = sandbox.new_job("deaf");
    let mut stdin = File::create(deaf.join("stdin")).unwrap();
    deaf.exec("true");
    assert_eq!(errno(stdin.write_all(b"unread")), libc::EPIPE);
}

#[test]
fn a_job_runs_once_under_a_name_of_its_own() {
    let sandbox = tiny().fork();
    let job = sandbox.new_job("once");
    assert_eq!(job.state(), "new");
    job.write("argv", b"printf\0[%s]\0a b\0\0$HOME\0\xff\n\0");
    assert_eq!(fs::read(job.join("stdout")).unwrap(), b"[a b][][$HOME][\xff\n]");
    assert_eq!((job.exit(), job.state().as_str()), (0, "done"));
    assert_eq!(job.info()["reason"], "exited");
    assert_eq!(sandbox.read("stdout"), "", "the sandbox's own streams are the queue's");

    assert_eq!(errno(fs::write(job.join("exec"), "true")), libc::EBUSY);
    for (name, expected) in [("once", libc::EEXIST), ("12", libc::EINVAL), ("a b", libc::EINVAL)] {
        assert_eq!(errno(fs::create_dir(&sandbox.job(name).path)), expected, "{name}");
    }
    fs::remove_dir_all(&job.path).unwrap();
    assert_eq!(sandbox.new_job("once").exec("echo again"), "again\n");
}

#[test]
fn jobs_run_beside_each_other_and_the_queue() {
    let sandbox = tiny().fork();
    sandbox.exec("cd /tmp; mkfifo 0 1 2 3 4 5 6");
    // A relay whose runners start last to first finishes only if all run at once.
    sandbox.write("exec", "cat /tmp/6");
    let jobs: Vec<_> = (0..6).rev().map(|nth| (nth, sandbox.new_job(&format!("leg{nth}")))).collect();
    for (nth, job) in &jobs {
        job.write("exec", format!("read -r x </tmp/{nth}; echo ${{x}}{nth} >/tmp/{}; exit {nth}", nth + 1));
    }
    sandbox.new_job("starter").exec("echo go >/tmp/0");
    assert_eq!(sandbox.answer(), "go012345\n");
    assert!(jobs.iter().all(|(nth, job)| job.exit() == *nth));
}

#[test]
fn removing_a_job_or_closing_its_clone_kills_all_it_started() {
    let sandbox = tiny().fork();
    let start = |name: &str| {
        sandbox.job(name).write("exec", "setsid sleep 7001 & echo; sleep 7001");
        File::open(sandbox.job(name).join("stdout")).unwrap().read_exact(&mut [0]).unwrap();
        File::open(sandbox.job(name).join("exit")).unwrap()
    };

    let job = sandbox.new_job("doomed");
    let exit = start("doomed");
    fs::remove_dir(&job.path).unwrap();
    assert_eq!(sandbox.list("jobs"), [""; 0]);
    assert_eq!(std::io::read_to_string(exit).unwrap(), "137\n");
    wait_until_gone(&sandbox, "7001");

    let lease = File::open(sandbox.join("jobs/.clone")).unwrap();
    let name = std::io::read_to_string(&lease).unwrap();
    let exit = start(name.trim());
    drop(lease);
    assert_eq!(std::io::read_to_string(exit).unwrap(), "137\n");
    wait_until_gone(&sandbox, "7001");
    eventually("the job is forgotten", || sandbox.list("jobs").is_empty());

    let lease = File::open(sandbox.join("children/.clone")).unwrap();
    let name = std::io::read_to_string(&lease).unwrap();
    assert_eq!(sandbox.child(name.trim()).exec("hostname"), name);
    drop(lease);
    eventually("the child is removed", || sandbox.list("children").is_empty());
}
