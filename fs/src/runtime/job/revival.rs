//! A job in the journal, and back.

use std::sync::Arc;

use super::{Ending, Job, Reason, Setup, Stage, Tape};
use crate::runtime::from_unix_ms;
use crate::runtime::journal::{self, JobRecord};
use crate::settings::Settings;

impl Job {
    /// The entry for a change to `setup`.
    pub(super) fn setup_news(&self, setup: &Setup, opened: bool) -> JobRecord {
        let setup = journal::Setup {
            settings: setup.settings.render_for_job(),
            terminal: setup.terminal,
            opened,
            stdin_opened: setup.stdin_opened,
            stdin_closed: self.tape.input.extent().closed,
            submitter: setup.submitter,
        };
        JobRecord { setup: Some(setup), ..JobRecord::default() }
    }

    pub(super) fn note_setup(&self) {
        let setup = self.setup.lock();
        let own =
            if let Stage::New(own) = &*self.stage.borrow() { Some(Settings::lines_of(own)) } else { None };
        self.tape.note(|| {
            let mut news = self.setup_news(&setup, own.is_none());
            news.setup.iter_mut().zip(own).for_each(|(setup, own)| setup.settings = own);
            news
        });
    }

    /// Rebuilds a job that an earlier daemon recorded. Also says whether its input was cut short.
    pub(in crate::runtime) fn revive(record: JobRecord, tape: Tape) -> Option<(Arc<Self>, bool)> {
        let JobRecord { made, setup, program, started, ended } = record;
        let (made, was) = (made?, setup.unwrap_or_default());
        tape.reload(ended);
        let stage = match (started, &program) {
            (Some(_), _) => Stage::Away,
            (None, Some(_)) => Stage::Queued,
            (None, None) if was.opened => Stage::Opened,
            (None, None) => Stage::New(Settings::parse_lines(&was.settings)),
        };
        let unwritten = matches!(stage, Stage::Opened);
        // Whoever had it open lost it with the mount.
        if was.stdin_opened || started.is_some() {
            tape.input.close();
        }
        let setup = Setup {
            settings: Settings::parse(&was.settings).unwrap_or_default(),
            terminal: was.terminal,
            stdin_opened: was.stdin_opened,
            submitter: was.submitter,
            program: program.map(|(kind, text)| (kind, text.into())),
            started,
            ..Setup::default()
        };
        let job = Self::with(made.name, from_unix_ms(made.unix_ms), tape, stage, setup);
        if ended.is_some() || unwritten {
            // An end that is on record stands.
            job.end(Ending::failed(
                Reason::Empty,
                "nothing was run: the daemon stopped while the program was being written",
            ));
        }
        let cut_short = was.stdin_opened && !was.stdin_closed && job.status().is_none();
        Some((job, cut_short))
    }
}
