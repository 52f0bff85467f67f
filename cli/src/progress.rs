//! Progress of long steps on stderr: a spinner on a terminal, plain lines elsewhere.

use std::io::{self, IsTerminal, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use forkd_fs::units::format_size;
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

/// Bytes on their way: a bar on a terminal, and elsewhere a line now and then.
pub struct Transfer {
    title: String,
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

struct Counted<'a, R>(&'a Transfer, R);

impl Transfer {
    pub fn new(title: &str, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
            .expect("the template is valid");
        let bar = ProgressBar::new(total).with_style(style).with_message(title.to_owned());
        if bar.is_hidden() {
            eprintln!("{title}: {}", format_size(total));
        }
        Self { title: title.to_owned(), bar, last_line: Mutex::new(Instant::now()) }
    }

    pub fn count<R: Read>(&self, reader: R) -> impl Read + use<'_, R> {
        Counted(self, reader)
    }

    pub fn restart(&self) {
        self.bar.set_position(0);
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Transfer { title, bar, last_line }, count) = (self.0, self.1.read(buffer)?);
        bar.inc(count as u64);
        if let Some(mut last) =
            last_line.lock().ok().filter(|last| bar.is_hidden() && last.elapsed() >= QUIET_TIME)
        {
            *last = Instant::now();
            eprintln!(
                "{title}: {} of {}",
                format_size(bar.position()),
                format_size(bar.length().unwrap_or(0))
            );
        }
        Ok(count)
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
