//! Progress of long steps on stderr: a spinner on a terminal, plain lines elsewhere.

use std::io::IsTerminal;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

/// Without a terminal, a step reports its detail at most this often.
const QUIET_TIME: Duration = Duration::from_secs(3);

pub struct Step {
    title: String,
    began: Instant,
    spinner: Option<ProgressBar>,
    last_line: Mutex<Instant>,
}

impl Step {
    /// Shows what the step is doing now.
    pub fn detail(&self, text: &str) {
        let text = forkd_fs::one_line(text);
        match (&self.spinner, self.last_line.lock()) {
            (Some(spinner), _) => spinner.set_message(format!("{}: {text}", self.title)),
            (None, Ok(mut last)) if last.elapsed() >= QUIET_TIME => {
                *last = Instant::now();
                eprintln!("  {text}");
            }
            (None, _) => {}
        }
    }
}

/// Runs `work` as a step called `title`.
pub fn step<T, E: Into<anyhow::Error>>(
    title: &str,
    work: impl FnOnce(&Step) -> Result<T, E>,
) -> anyhow::Result<T> {
    let spinner = std::io::stderr().is_terminal().then(|| {
        let style =
            ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}").expect("the template is valid");
        let spinner = ProgressBar::new_spinner().with_style(style).with_message(title.to_owned());
        spinner.enable_steady_tick(Duration::from_millis(120));
        spinner
    });
    if spinner.is_none() {
        eprintln!("{title}");
    }
    let began = Instant::now();
    let step = Step { title: title.to_owned(), began, spinner, last_line: Mutex::new(began) };
    let result = work(&step);
    if let Some(spinner) = &step.spinner {
        spinner.finish_and_clear();
        eprintln!("{title} ({:.1} s)", step.began.elapsed().as_secs_f64());
    }
    result.map_err(Into::into)
}
