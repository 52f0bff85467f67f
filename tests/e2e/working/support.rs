//! Host programs for these tests.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use crate::harness::{Dir, eventually, shared, succeed};

/// Runs a bash script in an empty host directory, with the sandbox's path in `$S`. Every command
/// must succeed, except one that is given to `fails`.
#[track_caller]
pub fn on_host(sandbox: &Dir, script: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let script = format!("fails() {{ ! \"$@\"; }}\n{script}");
    let mut bash = shared().command("bash");
    bash.args(["-euxo", "pipefail", "-c", &script]).current_dir(&dir);
    succeed(
        bash.env("S", &sandbox.path)
            .env("GIT_CONFIG_GLOBAL", dir.path().join(".gitconfig"))
            .env("LC_ALL", "C"),
    )
}

/// Bytes in which any loss, repeat or swap shows.
pub fn noise(len: usize) -> Vec<u8> {
    let next = |x: &u64| Some(x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).flat_map(|x| (x ^ x >> 32).to_le_bytes()).take(len).collect()
}

/// Runs a command with this input.
pub fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // The command may stop reading, which its output then shows.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// A process with pipes for input and output, killed on drop.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line
    }

    pub fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.stdout.as_mut().unwrap().read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn status(&mut self) -> ExitStatus {
        eventually("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // No wait: a process that is stuck on its guest ends only with the sandbox.
        let _ = self.0.kill();
    }
}

/// Waits until no process in the guest has this text in its command line.
#[track_caller]
pub fn wait_until_gone(sandbox: &Dir, command: &str) {
    eventually("the guest's process ends", || !succeed(&mut sandbox.run(&["ps"])).contains(command));
}
