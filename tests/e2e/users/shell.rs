//! A shell that runs as another user. It keeps its working directory and open files between commands.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::harness::assert_contains;

pub const EACCES: &str = "Permission denied";
pub const EPERM: &str = "Operation not permitted";
pub const EAGAIN: &str = "Resource temporarily unavailable";
pub const EDQUOT: &str = "Disk quota exceeded";

const END: &str = "\n--status ";

pub struct Shell {
    process: Child,
    output: BufReader<ChildStdout>,
}

/// The arguments of a command that runs bash as `uid`, with the group of that number and `groups`.
pub fn bash_as(uid: u32, groups: &[u32]) -> Vec<String> {
    let groups: Vec<String> = [uid].iter().chain(groups).map(u32::to_string).collect();
    let command = format!("setpriv --reuid={uid} --regid={uid} --groups={} bash --norc", groups.join(","));
    command.split(' ').map(str::to_owned).collect()
}

impl Shell {
    /// `command` must end up as a shell that reads its input.
    pub fn start(command: &mut Command) -> Self {
        command.env("LC_ALL", "C").env_remove("BASH_ENV").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    /// Whether `script` succeeds, and all that it prints.
    pub fn run(&mut self, script: &str) -> (bool, String) {
        let input = self.process.stdin.as_mut().unwrap();
        writeln!(input, "{{ {script}\n}} 2>&1 </dev/null; echo \"{END}$?\"").unwrap();
        let mut text = String::new();
        loop {
            assert_ne!(self.output.read_line(&mut text).unwrap(), 0, "the shell ended in `{script}`: {text}");
            if let Some((printed, status)) = text.split_once(END) {
                return (status == "0\n", printed.to_owned());
            }
        }
    }

    #[track_caller]
    pub fn ok(&mut self, script: &str) -> String {
        let (succeeded, printed) = self.run(script);
        assert!(succeeded, "`{script}` failed: {printed}{}", self.last_error());
        printed
    }

    /// Checks that `script` fails, and prints `complaint`.
    #[track_caller]
    pub fn fails(&mut self, script: &str, complaint: &str) {
        let (succeeded, printed) = self.run(script);
        assert!(
            !succeeded && printed.contains(complaint),
            "`{script}` should fail with {complaint:?}: {printed}"
        );
    }

    /// Checks that each script fails with `EACCES`.
    #[track_caller]
    pub fn denied(&mut self, scripts: &[&str]) {
        for script in scripts {
            self.fails(script, EACCES);
        }
    }

    /// Checks that `script` prints `complaint`, and that `.error` then gives `reason`.
    #[track_caller]
    pub fn refused(&mut self, script: &str, complaint: &str, reason: &str) {
        self.fails(script, complaint);
        assert_contains(&self.last_error(), reason);
    }

    /// What access(2) allows on `path`, as `ls` would write it.
    pub fn access(&mut self, path: &str) -> String {
        self.ok(&format!("for bit in r w x; do test -$bit {path} && printf $bit || printf -; done"))
    }

    fn last_error(&mut self) -> String {
        self.run("tail -n 1 $FORKD_ROOT/.error").1
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // `wait` closes its input, which ends it.
        let _ = self.process.wait();
    }
}
