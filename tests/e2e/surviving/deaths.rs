//! The death of a VMM, an agent or the keeper: every waiter gets an answer.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::support::*;

/// Overwrites the stack of process 1, which no signal can end.
const BREAK_THE_AGENT: &str = r#"set -- $(grep -F '[stack]' /proc/1/maps | tr - ' ')
dd if=/dev/zero of=/proc/1/mem bs=4096 seek=$((0x$1 / 4096)) count=$(((0x$2 - 0x$1) / 4096)) conv=notrunc"#;

/// Gives the reason that the sandbox shows after `end`.
fn every_waiter_is_answered(end: impl FnOnce(&Host, &Dir)) -> String {
    let host = private_host();
    let [sandbox, sleeper] = ["a", "sleeper"].map(|name| child(&host.tag("tiny"), name));
    sleeper.exec("echo kept >/note");
    sleeper.ctl("hibernate");
    serve(&sandbox);
    let (running, queued) = (enqueue(&sandbox, "echo before; sleep 9999"), enqueue(&sandbox, "true"));
    let mut command = sandbox.run(&["-c", "echo started; sleep 9999"]);
    let mut run = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    run.stdout.as_mut().unwrap().read_exact(&mut [0; 8]).unwrap();
    eventually("the job prints", || number(&running, "stdout_bytes") > 0);

    let pid = sandbox.pid();
    let reader = |job: &Dir, file| {
        let path = job.join(file);
        std::thread::spawn(|| fs::read_to_string(path).unwrap())
    };
    let readers = [reader(&running, "stdout"), reader(&running, "exit"), reader(&queued, "exit")];
    let mut client = TcpStream::connect(sandbox.read("ports/80").trim()).unwrap();
    end(&host, &sandbox);
    eventually("the readers are answered", || readers.iter().all(|reader| reader.is_finished()));
    assert_eq!(readers.map(|reader| reader.join().unwrap()), ["before\n", "125\n", "125\n"]);
    assert_eq!(run.wait().unwrap().code(), Some(125));
    assert!(client.read(&mut [0]).is_err());
    assert_eq!(errno(sandbox.try_ctl("wait")), libc::EIO);
    assert_eq!(sandbox.state(), "failed");
    assert!(fs::read(sandbox.join("root/tmp/page")).is_err());
    eventually("the VMM ends", || has_ended(pid));
    let failure = sandbox.info()["failure"].as_str().unwrap().to_owned();

    sandbox.ctl("restore tiny");
    assert_eq!(sandbox.exec("echo again"), "again\n");
    assert_eq!(sleeper.exec("cat /note"), "kept\n");
    restart(&host, crash);
    assert_eq!(sandbox.fork().exec("echo new"), "new\n");
    assert_no_orphans(&host);
    failure
}

#[test]
fn a_vmm_dies_under_a_branch_and_a_hibernation() {
    let failure = every_waiter_is_answered(|host, sandbox| {
        let pid = sandbox.pid();
        signal(pid, Signal::SIGSTOP);
        std::thread::scope(|scope| {
            let branch = scope.spawn(|| sandbox.try_ctl("branch lost"));
            eventually("the branch begins", || host.root.join("lost").exists());
            let writers = [branch, scope.spawn(|| sandbox.try_ctl("hibernate"))];
            await_idle(daemon_pid(host));
            signal(pid, Signal::SIGKILL);
            assert_eq!(writers.map(|writer| errno(writer.join().unwrap())), [libc::EIO; 2]);
        });
    });
    assert_contains(&failure, "was killed");
}

#[test]
fn an_agent_dies() {
    let failure =
        every_waiter_is_answered(|_, sandbox| sandbox.new_job("end").write("exec", BREAK_THE_AGENT));
    assert_contains(&failure, "its console says");
}

#[test]
fn the_keeper_dies() {
    let failure = every_waiter_is_answered(|host, _| {
        let keeper = keeper_pid(host);
        kill(keeper);
        eventually("another keeper starts", || keeper_pid(host) != keeper);
    });
    assert_contains(&failure, "keeper");
}
