//! Mounts, snapshots and sandboxes for tests.

mod dir;
mod host;

use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use dir::Dir;
pub use forkd_test_runner::require_root;
pub use host::{Host, busybox_root, py, shared, smp, tiny, vmm};

/// Only there so that a hang fails instead of lasting for ever; no test is about speed.
const PATIENCE: Duration = Duration::from_secs(180);

/// What `ctl` shows while nothing is limited.
pub const NO_BOUNDS: &str = "memory max\ncpu max\npids max\nio max\nttl max\nnet none\n";

/// For the mount of a test that counts processes or what they hold, since standbys come and go.
pub const NO_STANDBY: &str = "--standby=0";

/// A name that no other test of this run has.
pub fn unique(prefix: &str) -> String {
    static LAST: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}", LAST.fetch_add(1, Ordering::Relaxed) + 1)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The errno of an operation that must fail.
#[track_caller]
pub fn errno<T: std::fmt::Debug>(result: std::io::Result<T>) -> i32 {
    result.expect_err("it should have failed").raw_os_error().expect("an errno")
}

/// Runs a command that must succeed, and gives its stdout.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("the program starts");
    assert!(status.success(), "{command:?}: {status}\n{}{}", text(&stdout), text(&stderr));
    text(&stdout)
}

/// Runs a command that must succeed, and gives its stderr.
#[track_caller]
pub fn messages(command: &mut Command) -> String {
    messages_in(&command.output().expect("the program starts"))
}

/// The stderr of a command that must have succeeded.
#[track_caller]
pub fn messages_in(output: &Output) -> String {
    assert!(output.status.success(), "{}\n{}", output.status, text(&output.stderr));
    text(&output.stderr)
}

/// Runs a command that must fail, and gives its stderr.
#[track_caller]
pub fn refuse(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("the program starts");
    assert!(!status.success(), "{command:?} succeeded\n{}{}", text(&stdout), text(&stderr));
    text(&stderr)
}

#[track_caller]
pub fn assert_contains(haystack: &str, needle: &str) {
    assert!(haystack.contains(needle), "{needle:?} is not in {haystack:?}");
}

/// A program that scripts/install-deps has unpacked.
pub fn tool(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tools").join(name)
}

pub fn is_alive(pid: u32) -> bool {
    std::path::Path::new(&format!("/proc/{pid}")).exists()
}

pub fn signal(pid: u32, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.cast_signed()), signal).unwrap();
}
