//! The caller's terminal, if it has one.

use std::io::{IsTerminal, stderr, stdin, stdout};
use std::sync::Mutex;

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

nix::ioctl_read_bad!(window_size, libc::TIOCGWINSZ, libc::winsize);

static BEFORE_RAW: Mutex<Option<Termios>> = Mutex::new(None);

/// Which of the job's streams are a terminal.
#[derive(Clone, Copy)]
pub struct Streams {
    /// Keys go to the guest as they are typed, and it does the echoing.
    pub interactive: bool,
    /// The caller's input is a terminal that belongs to another job.
    pub in_background: bool,
    stdout: bool,
    stderr: bool,
}

impl Streams {
    pub fn of_caller() -> Self {
        let (typed, stdout, stderr) = (stdin().is_terminal(), stdout().is_terminal(), stderr().is_terminal());
        let in_background = typed && tcgetpgrp(stdin()).is_ok_and(|owner| owner != getpgrp());
        // Under make, other recipes share the terminal, so it is not ours to change.
        let interactive = typed && stdout && !in_background && std::env::var_os("MAKELEVEL").is_none();
        Self { interactive, in_background, stdout, stderr }
    }

    /// The interpreter's streams are pipes, whatever the caller has.
    pub fn without_terminal(self) -> Self {
        Self { interactive: false, stdout: false, stderr: false, ..self }
    }

    /// `ROWS COLUMNS`, if there is a terminal.
    pub fn size(self) -> Option<String> {
        let fd = [(self.stdout, 1), (self.stderr, 2)].into_iter().find(|(is_terminal, _)| *is_terminal)?.1;
        let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request fills one `winsize`, and leaves it alone if it fails.
        let _ = unsafe { window_size(fd, &mut size) };
        Some(format!("{} {}", size.ws_row, size.ws_col))
    }

    /// The `ctl` line that gives the job a terminal.
    pub fn command(self) -> Option<String> {
        let streams = [(self.interactive, " stdin"), (self.stdout, " stdout"), (self.stderr, " stderr")];
        let names: String = streams.into_iter().filter(|(used, _)| *used).map(|(_, name)| name).collect();
        Some(format!("terminal {}{names}\n", self.size()?))
    }
}

pub fn make_raw() {
    let Ok(before) = tcgetattr(stdin()) else { return };
    let mut raw = before.clone();
    cfmakeraw(&mut raw);
    if let Ok(mut saved) = BEFORE_RAW.lock() {
        *saved = tcsetattr(stdin(), SetArg::TCSADRAIN, &raw).ok().map(|()| before);
    }
}

pub fn restore() {
    if let Some(before) = BEFORE_RAW.lock().ok().and_then(|mut saved| saved.take()) {
        let _ = tcsetattr(stdin(), SetArg::TCSADRAIN, &before);
    }
}
