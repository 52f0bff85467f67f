//! Each sandbox's directory in the store: its jobs' streams, and a journal from which the next daemon
//! rebuilds it.
//!
//! Appends are not synced, since a host that goes down takes running guests with it. Hibernation syncs.

mod entries;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkd_store::Name;
use parking_lot::Mutex;

pub(super) use entries::*;

use crate::error::{Error, Result};

const SANDBOXES: &str = "sandboxes";
const JOURNAL: &str = "journal";
const REWRITTEN: &str = "journal.new";
/// A journal is rewritten once it has doubled, and grown by this much.
const SLACK: u64 = 256 << 10;

pub(super) struct Journal {
    /// Names the sandbox for life.
    pub key: Name,
    pub dir: PathBuf,
    state: Mutex<Tail>,
}

#[derive(Default)]
struct Tail {
    /// Kept open from one append to the next.
    file: Option<File>,
    len: u64,
    rewritten_len: u64,
    /// Lines that a full disk has held up. Nothing later is written before them.
    owed: Vec<u8>,
    /// Where the newest of those that is a whole record lies.
    owed_record: std::ops::Range<usize>,
    erased: bool,
}

pub(super) fn random_key() -> Name {
    let key = format!("{:016x}", getrandom::u64().expect("Linux provides getrandom"));
    key.parse().expect("hex digits are a name")
}

fn line(entry: &Entry) -> Vec<u8> {
    let mut line = serde_json::to_vec(entry).expect("plain data is JSON");
    line.push(b'\n');
    line
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl Journal {
    pub(super) fn create(store: &Path) -> Result<Arc<Self>> {
        let key = random_key();
        let dir = store.join(SANDBOXES).join(key.as_str());
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.map_err(|cause| Error::io("make the sandbox's directory in the store", cause))?;
        Ok(Arc::new(Self { key, dir, state: Mutex::default() }))
    }

    /// Every journal in the store, with what it says.
    pub(super) fn read_all(store: &Path) -> Result<Vec<(Arc<Self>, Contents)>> {
        let dirs = fs::read_dir(store.join(SANDBOXES)).into_iter().flatten().flatten();
        let keyed = dirs.filter_map(|dir| Some((dir.file_name().to_str()?.parse().ok()?, dir.path())));
        let read = |(key, dir): (Name, PathBuf)| {
            let text = match fs::read(dir.join(JOURNAL)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                read => {
                    read.map_err(|cause| Error::io(format_args!("read the journal in {dir:?}"), cause))?
                }
            };
            let len = text.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1);
            let state = Mutex::new(Tail { len, ..Tail::default() });
            Ok((Arc::new(Self { key, dir, state }), Contents::replay(&text)))
        };
        keyed.map(read).collect()
    }

    /// Records something that is about to happen, and must not if this fails.
    pub(super) fn commit(&self, entry: &Entry) -> Result<()> {
        let mut tail = self.state.lock();
        let before = tail.owed.len();
        tail.owed.extend(line(entry));
        self.flush(&mut tail).inspect_err(|_| tail.owed.truncate(before))
    }

    /// Records something that has happened: now, or else once there is room.
    pub(super) fn note(&self, entry: &Entry) {
        let (mut tail, line) = (self.state.lock(), line(entry));
        if let Entry::Sandbox(_) = entry {
            let outdated = tail.owed_record.clone();
            tail.owed.drain(outdated);
            tail.owed_record = tail.owed.len()..tail.owed.len() + line.len();
        }
        tail.owed.extend(line);
        if let Err(error) = self.flush(&mut tail) {
            tracing::warn!(sandbox = %self.key, %error, "a crash now would lose the latest change");
        }
    }

    /// Writes what a full disk has held up, if there is room by now.
    pub(super) fn catch_up(&self) {
        let mut tail = self.state.lock();
        if !tail.owed.is_empty() {
            let _ = self.flush(&mut tail);
        }
    }

    fn flush(&self, tail: &mut Tail) -> Result<()> {
        if !tail.erased {
            self.append_owed(tail)
                .map_err(|cause| Error::io("write the sandbox's journal in the store", cause))?;
            tail.len += tail.owed.len() as u64;
            if tail.len > tail.rewritten_len * 2 + SLACK {
                // It can be tried again when it has doubled once more.
                tail.len = self.rewrite().unwrap_or(tail.len);
                (tail.rewritten_len, tail.file) = (tail.len, None);
            }
        }
        (tail.owed, tail.owed_record) = (Vec::new(), 0..0);
        Ok(())
    }

    fn append_owed(&self, tail: &mut Tail) -> io::Result<()> {
        let file = tail.file.take().map_or_else(|| open(&self.dir.join(JOURNAL)), Ok)?;
        // What was written in part would otherwise be read as if it had been meant.
        file.write_all_at(&tail.owed, tail.len).inspect_err(|_| drop(file.set_len(tail.len)))?;
        tail.file = Some(file);
        Ok(())
    }

    fn rewrite(&self) -> io::Result<u64> {
        let contents = Contents::replay(&fs::read(self.dir.join(JOURNAL))?);
        let durable = matches!(contents.record, Some(Record { state: State::Hibernated(_), .. }));
        let text: Vec<u8> = contents.into_entries().flat_map(|entry| line(&entry)).collect();
        let (new, len) = (self.dir.join(REWRITTEN), text.len() as u64);
        let write = |file: File| {
            file.write_all_at(&text, 0).and_then(|()| file.set_len(len))?;
            if durable { file.sync_all() } else { Ok(()) }
        };
        let replaced = open(&new).and_then(write).and_then(|()| fs::rename(&new, self.dir.join(JOURNAL)));
        replaced.map(|()| len).inspect_err(|_| drop(fs::remove_file(&new)))
    }

    /// Makes the journal and the streams beside it outlast the host. It blocks.
    pub(super) fn sync(&self) -> Result<()> {
        self.flush(&mut self.state.lock())?;
        let sync = || {
            let files = fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path());
            // A job may be removed meanwhile.
            let mut all = files.chain(self.dir.ancestors().take(3).map(Path::to_owned)).flat_map(File::open);
            all.try_for_each(|file| file.sync_all())
        };
        sync().map_err(|cause| Error::io("sync the sandbox's journal", cause))
    }

    /// The same for its record alone, or its erasure. It blocks.
    pub(super) fn sync_record(&self) -> Result<()> {
        self.flush(&mut self.state.lock())?;
        let mut both = [self.dir.join(JOURNAL), self.dir.clone()].into_iter().flat_map(File::open);
        both.try_for_each(|file| file.sync_all())
            .map_err(|cause| Error::io("sync the sandbox's journal", cause))
    }

    /// From now on no daemon will find the sandbox.
    pub(super) fn erase(&self) {
        let mut tail = self.state.lock();
        (tail.erased, tail.file) = (true, None);
        let _ = fs::remove_file(self.dir.join(JOURNAL));
    }

    /// Removes the files of which `wanted` does not know the name.
    pub(super) fn sweep(&self, wanted: impl Fn(&str) -> bool) {
        let files = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let unwanted = |name: &str| name != JOURNAL && !wanted(name);
        files
            .filter(|file| file.file_name().to_str().is_none_or(unwanted))
            .for_each(|file| drop(fs::remove_file(file.path())));
    }
}

/// Streams that are still being read keep their journal alive.
impl Drop for Journal {
    fn drop(&mut self) {
        if self.state.get_mut().erased {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::ProgramKind;

    fn job(serial: u64, program: &[u8]) -> Entry {
        let made = Some(Made { name: "job".parse().unwrap(), unix_ms: 1 });
        let program = Some((ProgramKind::Exec, program.to_vec().into()));
        Entry::Job(serial, Box::new(JobRecord { made, program, ..JobRecord::default() }))
    }

    fn programs(store: &Path) -> Vec<Vec<u8>> {
        let (_, contents) = Journal::read_all(store).unwrap().remove(0);
        assert_eq!(contents.damaged_lines, 0);
        contents.jobs.into_values().map(|job| job.program.unwrap().1.into()).collect()
    }

    #[test]
    fn a_cut_line_is_dropped_and_overwritten() {
        let store = tempfile::tempdir().unwrap();
        let journal = Journal::create(store.path()).unwrap();
        journal.commit(&job(1, b"a\n\xff")).unwrap();
        let path = journal.dir.join(JOURNAL);
        fs::write(&path, [fs::read(&path).unwrap(), line(&job(2, &[b'b'; 900]))[..500].to_vec()].concat())
            .unwrap();
        Journal::read_all(store.path()).unwrap()[0].0.commit(&job(3, b"c")).unwrap();
        assert_eq!(programs(store.path()), [&b"a\n\xff"[..], b"c"]);
    }

    #[test]
    fn it_does_not_grow_with_what_is_forgotten() {
        let store = tempfile::tempdir().unwrap();
        let journal = Journal::create(store.path()).unwrap();
        journal.note(&job(0, b"kept"));
        for serial in 1..2000 {
            journal.note(&job(serial, &[b'x'; 1000]));
            journal.note(&Entry::Forget(serial));
        }
        assert!(fs::metadata(journal.dir.join(JOURNAL)).unwrap().len() < 2 * SLACK);
        assert_eq!(programs(store.path()), [b"kept"]);
    }

    #[test]
    fn what_could_not_be_written_comes_first_unless_it_was_refused() {
        let store = tempfile::tempdir().unwrap();
        let journal = Journal::create(store.path()).unwrap();
        fs::remove_dir(&journal.dir).unwrap();
        journal.note(&job(1, b"noted"));
        assert!(journal.commit(&job(2, b"refused")).is_err());
        fs::create_dir(&journal.dir).unwrap();
        journal.commit(&job(3, b"later")).unwrap();
        assert_eq!(programs(store.path()), [b"noted", b"later"]);
    }
}
