//! Open files. The last close drops one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use forkd_store::Name;
use forkd_vmm::wire::MAX_PROGRAM;
use parking_lot::Mutex;

use super::RUN_PROGRAM;
use crate::access::Caller;
use crate::error::{Result, error};
use crate::observe::Cursor;
use crate::runtime::{Job, OutputReader, ProgramKind, Runtime, Sandbox};

/// How the kernel may treat a file's contents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Never,
    /// They never change.
    Always,
    /// Never, and its callers expect a file on a disk.
    Guest,
}

/// A future of any method may be dropped, when its caller is interrupted.
#[async_trait]
pub(crate) trait OpenFile: Send + Sync {
    async fn read(&self, _offset: u64, _most: usize) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Takes all of `bytes`, or fails.
    async fn write(&self, _offset: u64, _bytes: Vec<u8>) -> Result<()> {
        Err(error!(EBADF, "that file takes no writes"))
    }

    /// Completes when a read at `offset` would not wait. `None` is where the last read ended.
    async fn readable(&self, _offset: Option<u64>) {}

    /// Completes when a write would not wait for room.
    async fn writable(&self) {}

    /// Reports the failure of any earlier write.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    async fn allocate(&self, _mode: i32, _offset: u64, _len: u64) -> Result<()> {
        Err(error!(EOPNOTSUPP, "that file holds no space"))
    }

    fn caching(&self) -> Caching {
        Caching::Never
    }
}

fn slice(bytes: &[u8], offset: u64, most: usize) -> Vec<u8> {
    let rest = usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
    rest[..rest.len().min(most)].to_vec()
}

pub(super) fn exit_text(status: u8) -> String {
    format!("{status}\n")
}

pub(super) struct RunProgram;

#[async_trait]
impl OpenFile for RunProgram {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        Ok(slice(RUN_PROGRAM, offset, most))
    }

    fn caching(&self) -> Caching {
        Caching::Always
    }
}

/// Text that is made up when it is read from the start, so that one pass sees one version.
pub(super) struct Text {
    render: Box<dyn Fn() -> Result<Vec<u8>> + Send + Sync>,
    /// Whether to look for more at the end, for `tail -f`.
    grows: bool,
    version: Mutex<Vec<u8>>,
}

impl Text {
    pub(super) fn new(grows: bool, render: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self { render: Box::new(render), grows, version: Mutex::default() }
    }
}

#[async_trait]
impl OpenFile for Text {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        let mut version = self.version.lock();
        if offset == 0 || version.is_empty() || (self.grows && offset >= version.len() as u64) {
            *version = (self.render)()?;
        }
        Ok(slice(&version, offset, most))
    }
}

/// `.events`. It ends where the events do, so that `cat` does too and `tail -f` can follow it.
pub(super) struct EventReader {
    runtime: Arc<Runtime>,
    uid: u32,
    cursor: Mutex<Cursor>,
}

impl EventReader {
    pub(super) fn new(runtime: Arc<Runtime>, uid: u32) -> Self {
        Self { runtime, uid, cursor: Mutex::default() }
    }
}

#[async_trait]
impl OpenFile for EventReader {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        Ok(self.runtime.events.read(self.uid, &mut self.cursor.lock(), offset, most))
    }
}

/// `exec`, `eval` or `argv`. All that is written before the last close is one program.
pub(super) struct ProgramWriter {
    opener: Caller,
    sandbox: Arc<Sandbox>,
    job: Arc<Job>,
    kind: ProgramKind,
    /// An error once a write has failed, so that half a program never runs.
    text: Mutex<Result<Vec<u8>>>,
}

impl ProgramWriter {
    pub(super) fn new(opener: Caller, sandbox: Arc<Sandbox>, job: Arc<Job>, kind: ProgramKind) -> Self {
        Self { opener, sandbox, job, kind, text: Mutex::new(Ok(Vec::new())) }
    }
}

#[async_trait]
impl OpenFile for ProgramWriter {
    async fn write(&self, _offset: u64, bytes: Vec<u8>) -> Result<()> {
        let mut text = self.text.lock();
        if text.as_ref().is_ok_and(|text| text.len() + bytes.len() > MAX_PROGRAM) {
            let error =
                error!(EFBIG, "the program is over {} MiB; copy large data in as a file", MAX_PROGRAM >> 20);
            self.sandbox.errors.record(format_args!("write job {}", self.job.name), &error);
            *text = Err(error);
        }
        text.as_mut().map(|text| text.extend(bytes)).map_err(|error| error.clone())
    }
}

impl Drop for ProgramWriter {
    fn drop(&mut self) {
        self.sandbox.jobs.submit(
            self.opener,
            &self.job,
            self.kind,
            std::mem::replace(self.text.get_mut(), Ok(Vec::new())),
        );
        self.sandbox.note_use();
        self.sandbox.rouse_for(&self.job);
    }
}

pub(super) struct Input(Arc<Job>);

impl Input {
    pub(super) fn open(job: Arc<Job>) -> Result<Self> {
        job.open_input().map(|()| Self(job))
    }
}

#[async_trait]
impl OpenFile for Input {
    async fn write(&self, _offset: u64, bytes: Vec<u8>) -> Result<()> {
        self.0.input_wanted().await;
        self.0.write_input(&bytes)
    }

    async fn writable(&self) {
        self.0.input_wanted().await;
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        self.0.close_input();
    }
}

pub(super) struct Output {
    reader: OutputReader,
    position: AtomicU64,
}

impl Output {
    pub(super) fn new(reader: OutputReader) -> Self {
        Self { reader, position: AtomicU64::new(0) }
    }
}

#[async_trait]
impl OpenFile for Output {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        let bytes = self.reader.read(offset, most).await?;
        self.position.store(offset + bytes.len() as u64, Ordering::Relaxed);
        Ok(bytes)
    }

    async fn readable(&self, offset: Option<u64>) {
        offset.inspect(|offset| self.position.store(*offset, Ordering::Relaxed));
        self.reader.ready(self.position.load(Ordering::Relaxed)).await;
    }
}

pub(super) struct Exit(pub Arc<Job>);

#[async_trait]
impl OpenFile for Exit {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        Ok(slice(exit_text(self.0.exit().await).as_bytes(), offset, most))
    }

    async fn readable(&self, _offset: Option<u64>) {
        self.0.exit().await;
    }
}

/// A `.clone`: reads as the name of what it made, which lasts as long as this is open.
pub(super) struct Lease {
    name: String,
    end: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Lease {
    pub(super) fn new(name: &Name, end: impl FnOnce() + Send + 'static) -> Self {
        Self { name: format!("{name}\n"), end: Mutex::new(Some(Box::new(end))) }
    }
}

#[async_trait]
impl OpenFile for Lease {
    async fn read(&self, offset: u64, most: usize) -> Result<Vec<u8>> {
        Ok(slice(self.name.as_bytes(), offset, most))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(end) = self.end.get_mut().take() {
            end();
        }
    }
}
