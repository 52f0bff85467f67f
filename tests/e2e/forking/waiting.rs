//! Calls that wait: each can be interrupted or avoided, and holds up nobody else.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};

use nix::sys::signal::Signal;

use super::support::{AT_GATE, make_gate, open_gate, shell, wait_until_blocked};
use crate::harness::{Dir, errno, signal, text, tiny};

fn blocked(sandbox: &Dir, script: &str, file: &str) -> Child {
    let process = shell(&sandbox.path, script).stdout(Stdio::piped()).spawn().unwrap();
    wait_until_blocked(&process, file);
    process
}

fn interrupt(mut process: Child, with: Signal) {
    signal(process.id(), with);
    assert_eq!(process.wait().unwrap().signal(), Some(with as i32));
}

fn is_readable(file: &File, milliseconds: i32) -> bool {
    let mut wanted = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it points at one live `pollfd`.
    let ready = unsafe { libc::poll(&raw mut wanted, 1, milliseconds) };
    ready == 1 && wanted.revents == libc::POLLIN
}

#[test]
fn a_blocked_read_ends_on_a_signal_and_the_job_goes_on() {
    let sandbox = tiny().fork();
    make_gate(&sandbox);
    sandbox.write("exec", format!("{AT_GATE}; echo through"));
    let patient = blocked(&sandbox, "read line <stdout; echo $line", "stdout");
    for (file, with) in [("stdout", Signal::SIGTERM), ("stderr", Signal::SIGHUP), ("exit", Signal::SIGKILL)] {
        interrupt(blocked(&sandbox, &format!("read line <{file}"), file), with);
    }
    // Neither a resized window nor a child's end is a reason to stop waiting.
    signal(patient.id(), Signal::SIGCHLD);
    signal(patient.id(), Signal::SIGWINCH);
    open_gate(&sandbox);
    assert_eq!(text(&patient.wait_with_output().unwrap().stdout), "through\n");
}

#[test]
fn a_stuck_vmm_blocks_only_those_who_wait_for_it() {
    let sandbox = tiny().fork();
    let pid = sandbox.pid();
    signal(pid, Signal::SIGSTOP);
    let writers = [(); 2].map(|()| blocked(&sandbox, "echo pause >ctl", "ctl"));
    sandbox.ctl("timeout 10m");
    assert_eq!((sandbox.state().as_str(), &sandbox.info()["pid"]), ("running", &pid.into()));
    sandbox.read("console");
    tiny().fork().exec("true");
    writers.into_iter().for_each(|writer| interrupt(writer, Signal::SIGTERM));

    signal(pid, Signal::SIGCONT);
    sandbox.ctl("resume");
    assert_eq!(sandbox.exec("echo back"), "back\n");

    signal(pid, Signal::SIGSTOP);
    let mut writer = blocked(&sandbox, "echo pause >ctl 2>&-", "ctl");
    std::fs::remove_dir(&sandbox.path).unwrap();
    assert!(!writer.wait().unwrap().success());
}

#[test]
fn nonblocking_reads_and_poll_follow_the_job() {
    let sandbox = tiny().fork();
    make_gate(&sandbox);
    sandbox.write("exec", format!("{AT_GATE}; echo out; sleep 1000"));
    let open = |file| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(sandbox.join(file));
    let [mut stdout, mut exit] = ["stdout", "exit"].map(|file| open(file).unwrap());
    let mut buffer = [0; 16];
    for file in [&mut stdout, &mut exit] {
        assert_eq!(errno(file.read(&mut buffer)), libc::EAGAIN);
        assert!(!is_readable(file, 0));
    }

    std::thread::scope(|scope| {
        scope.spawn(|| open_gate(&sandbox));
        assert!(is_readable(&stdout, -1));
    });
    assert_eq!(stdout.read(&mut buffer).unwrap(), 4);
    assert!(!is_readable(&stdout, 0) && !is_readable(&exit, 0));

    sandbox.ctl("kill");
    assert!(is_readable(&exit, -1) && is_readable(&stdout, -1));
    assert_eq!(stdout.read(&mut buffer).unwrap(), 0);
    assert_eq!(std::io::read_to_string(exit).unwrap(), "137\n");
}
