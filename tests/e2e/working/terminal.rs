//! `run` on a real terminal, which tmux provides.

use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::support::wait_until_gone;
use crate::harness::{Dir, eventually, shared, succeed, tiny};

/// A private tmux server with one shell, in the sandbox's directory.
struct Terminal(TempDir);

impl Terminal {
    fn open(sandbox: &Dir) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let mut start = terminal.tmux(&["new-session", "-d", "-x", "100", "-y", "30", "-c"]);
        succeed(start.arg(&sandbox.path).args(["env", "PS1=host>", "HISTFILE=", "bash", "--norc"]));
        terminal.expect("host>");
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> Command {
        let mut tmux = shared().command("tmux");
        tmux.args(["-f", "/dev/null", "-S"]).arg(self.0.path().join("socket")).args(arguments);
        tmux
    }

    fn press(&self, keys: &[&str]) {
        succeed(self.tmux(&["send-keys"]).args(keys));
    }

    fn enter(&self, line: &str) {
        self.press(&[line, "Enter"]);
    }

    /// The guest's shell asks where the cursor is at each prompt. Typed ahead of that, a line would
    /// leave the terminal's answer to whatever it runs.
    fn enter_at_prompt(&self, line: &str) {
        eventually("the prompt", || {
            succeed(&mut self.tmux(&["capture-pane", "-p"])).trim_end().ends_with("guest>")
        });
        self.enter(line);
    }

    /// Waits for a line of the screen to start with `wanted`.
    #[track_caller]
    fn expect(&self, wanted: &str) {
        let began = Instant::now();
        eventually(wanted, || {
            let screen = succeed(&mut self.tmux(&["capture-pane", "-p"]));
            assert!(began.elapsed() < Duration::from_secs(120), "no {wanted:?} in:\n{screen}");
            let after_answer =
                |line: &str| line.split_once('R').is_some_and(|(_, rest)| rest.starts_with(wanted));
            screen
                .lines()
                .any(|line| line.starts_with(wanted) || (line.starts_with("^[[") && after_answer(line)))
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]).output();
    }
}

#[test]
fn a_shell_has_an_editor_ctrl_c_and_the_size_of_the_window() {
    let sandbox = tiny().fork();
    let terminal = Terminal::open(&sandbox);
    terminal
        .enter(r#"a=$(stty -g); ./run --env 'PS1=guest>'; s=$?; [ "$a" = "$(stty -g)" ] && echo sane $s"#);
    terminal.expect("guest>");
    terminal.enter_at_prompt("stty size");
    terminal.expect("30 100");

    terminal
        .enter_at_prompt("sh -c 'trap \"stty size; exit\" WINCH; echo waiting; while :; do sleep 1; done'");
    terminal.expect("waiting");
    succeed(&mut terminal.tmux(&["resize-window", "-x", "120", "-y", "40"]));
    terminal.expect("40 120");

    terminal.enter_at_prompt("sh -c 'echo asleep; exec sleep 7003'");
    terminal.expect("asleep");
    terminal.press(&["C-c"]);
    wait_until_gone(&sandbox, "7003");
    terminal.enter_at_prompt("echo status $?");
    terminal.expect("status 130");

    terminal.enter_at_prompt("vi /tmp/note; exit 5");
    terminal.expect("- /tmp/note");
    terminal.press(&["ityped in vi", "Escape"]);
    terminal.expect("- /tmp/note [Modified]");
    terminal.enter(":wq");
    terminal.expect("sane 5");
    assert_eq!(sandbox.read("root/tmp/note"), "typed in vi\n");

    // With its output redirected, the job has no terminal there, and Ctrl-C is the host's.
    terminal.enter("clear; ./run -c 'test -t 1 || echo piped; exec sleep 7004' | cat");
    terminal.expect("piped");
    terminal.press(&["C-c"]);
    wait_until_gone(&sandbox, "7004");

    terminal.enter("./run -c 'echo left open; exec sleep 7005'");
    terminal.expect("left open");
    drop(terminal);
    wait_until_gone(&sandbox, "7005");
}
