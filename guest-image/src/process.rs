//! Running a host tool so that neither it nor its helpers outlive this process.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use crate::Progress;
use crate::error::{Context, Error, Result};

const KEPT_LINES: usize = 200;
const SHOWN_LINES: usize = 10;

/// A process group that is killed when this value is dropped or this process dies, even by SIGKILL:
/// its leader waits for the end of a pipe that only we hold open. `PR_SET_PDEATHSIG` would reach one
/// process, and be lost when that changes user.
struct Group(Child);

impl Group {
    fn new() -> io::Result<Group> {
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]).process_group(0);
        leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Group)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        let _ = self.0.wait();
    }
}

/// Runs `command` while `talk` uses the pipes that the caller asked for on its stdin or stdout. Each
/// line of its stderr goes to `on_line`.
///
/// When one side of a pipe fails, so does the other. The error returned is the one that came first:
/// the tool's if `talk` only met the end of the pipe, otherwise `talk`'s, as the inner result.
pub(crate) fn run<T>(
    program: &'static str,
    command: &mut Command,
    on_line: Progress,
    talk: impl FnOnce(&mut Child) -> io::Result<T>,
) -> Result<io::Result<T>> {
    let name = Path::new(program);
    let group = Group::new().context("run", Path::new("/bin/sh"))?;
    command.process_group(group.0.id().cast_signed()).stderr(Stdio::piped());
    let mut child = command.spawn().context("run", name)?;
    let stderr = child.stderr.take().expect("stderr was piped");

    thread::scope(|scope| {
        let log = scope.spawn(|| last_lines(stderr, on_line));
        let mut group = Some(group);
        let talked = talk(&mut child);
        let ours = talked.as_ref().is_err_and(|error| {
            !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::UnexpectedEof)
        });
        if ours {
            group.take();
        }
        child.stdout.take();
        let status = child.wait().context("wait for", name)?;
        // A helper that was left behind would hold stderr open.
        drop(group);
        let lines = log.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if ours || status.success() {
            Ok(talked)
        } else {
            Err(Error::ToolFailed { program, status, output: summarize(&lines) })
        }
    })
}

fn last_lines(stream: impl Read, on_line: Progress) -> VecDeque<String> {
    let mut lines = VecDeque::new();
    for line in BufReader::new(stream).split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line).trim_end().replace(char::is_control, " ");
        if !line.is_empty() {
            on_line(&line);
            if lines.len() == KEPT_LINES {
                lines.pop_front();
            }
            lines.push_back(line);
        }
    }
    lines
}

/// The lines in which apt, dpkg or mmdebstrap give a cause or, failing that, simply the last ones.
fn summarize(lines: &VecDeque<String>) -> String {
    const CAUSES: [&str; 6] = ["E: ", "W: ", "dpkg: ", "Depends: ", "Conflicts: ", "No space left"];
    const NOISE: [&str; 8] = [
        "E: apt-get ",
        "E: command failed",
        "E: mmdebstrap failed",
        "E: setup failed: E: apt-get",
        "W: gpg --version",
        "W: hooklistener",
        "W: listening on",
        "deprecated option",
    ];
    let mut shown: Vec<_> = lines
        .iter()
        .filter(|line| !line.starts_with("I: ") && CAUSES.iter().any(|mark| line.contains(mark)))
        .filter(|line| !NOISE.iter().any(|mark| line.contains(mark)))
        .collect();
    if shown.is_empty() {
        shown.extend(lines);
    }
    let shown = &shown[shown.len().saturating_sub(SHOWN_LINES)..];
    shown.iter().map(|line| format!("  {line:.300}")).collect::<Vec<_>>().join("\n")
}
