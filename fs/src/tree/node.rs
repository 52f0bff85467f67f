//! The shape of the tree: what each directory holds.

use std::hash::{DefaultHasher, Hash, Hasher};

use forkd_vmm::wire::Lane;

use super::caller_errors::Scope;
use super::guest::PathId;
use crate::runtime::{Id, ProgramKind};

/// A file or directory. It holds ids only, so it keeps nothing alive and is stale once they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    Root,
    Help,
    Status,
    RootError,
    /// The reader's own failures. It is one file in every directory.
    CallerErrors(Scope),
    Events,
    Metrics,
    /// The tags of cached snapshots, which the top does not list.
    Cache,
    /// The one program behind every `run`, so that the kernel caches it once.
    Run,
    /// Part of a snapshot or a sandbox.
    Object(Id, Part),
    /// Part of a job, by sandbox and job.
    Job(Id, Id, JobPart),
    /// A file in a sandbox's guest, with the type bits of its mode.
    Guest(Id, PathId, u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Dir,
    Ctl,
    State,
    Info,
    Error,
    Parent,
    Console,
    Changes,
    /// The link `root`.
    Root,
    Children,
    CloneChild,
    Jobs,
    CloneJob,
    Ports,
    Port(u16),
    Program(ProgramKind),
    /// Stands for that part of the queue's newest job, and is empty while there is none.
    Newest(JobPart),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum JobPart {
    Dir,
    Ctl,
    State,
    Info,
    Program(ProgramKind),
    Stdin,
    Stdout,
    Stderr,
    Exit,
}

impl JobPart {
    pub(super) fn lane(self) -> Option<Lane> {
        match self {
            Self::Stdout => Some(Lane::Stdout),
            Self::Stderr => Some(Lane::Stderr),
            _ => None,
        }
    }
}

/// In `children/` and `jobs/`. It is not listed, because opening it makes something.
pub(super) const CLONE: &str = ".clone";

/// What the link `root` points at. It is not listed, so that no walk of the tree enters a guest.
pub(super) const GUEST_FILES: &str = ".root";

/// In each snapshot and sandbox. It is not listed, because reading it starts guests.
pub(super) const CHANGES: &str = "changes";

pub(super) const ROOT_FILES: [(&str, Node); 6] = [
    (".help", Node::Help),
    (".status", Node::Status),
    (".error", Node::RootError),
    (".events", Node::Events),
    (".metrics", Node::Metrics),
    (".cache", Node::Cache),
];

/// At the top, and in each snapshot and sandbox. They are not listed, since each reader sees other lines.
pub(super) const CALLER_ERRORS: [(&str, Scope); 2] =
    [(".thread-error", Scope::Thread), (".process-error", Scope::Process)];

pub(super) const OBJECT_PARTS: [(&str, Part); 5] = [
    ("ctl", Part::Ctl),
    ("state", Part::State),
    ("info", Part::Info),
    ("error", Part::Error),
    ("children", Part::Children),
];

pub(super) const SANDBOX_PARTS: [(&str, Part); 9] = [
    ("root", Part::Root),
    ("console", Part::Console),
    ("exec", Part::Program(ProgramKind::Exec)),
    ("eval", Part::Program(ProgramKind::Eval)),
    ("stdout", Part::Newest(JobPart::Stdout)),
    ("stderr", Part::Newest(JobPart::Stderr)),
    ("exit", Part::Newest(JobPart::Exit)),
    ("jobs", Part::Jobs),
    ("ports", Part::Ports),
];

pub(super) const JOB_PARTS: [(&str, JobPart); 10] = [
    ("ctl", JobPart::Ctl),
    ("state", JobPart::State),
    ("info", JobPart::Info),
    ("exec", JobPart::Program(ProgramKind::Exec)),
    ("eval", JobPart::Program(ProgramKind::Eval)),
    ("argv", JobPart::Program(ProgramKind::Argv)),
    ("stdin", JobPart::Stdin),
    ("stdout", JobPart::Stdout),
    ("stderr", JobPart::Stderr),
    ("exit", JobPart::Exit),
];

impl Node {
    /// The snapshot or sandbox that it belongs to.
    pub(super) fn object(self) -> Option<Id> {
        match self {
            Self::Object(id, _) | Self::Job(id, ..) | Self::Guest(id, ..) => Some(id),
            Self::Root
            | Self::Help
            | Self::Status
            | Self::RootError
            | Self::CallerErrors(_)
            | Self::Events
            | Self::Metrics
            | Self::Cache
            | Self::Run => None,
        }
    }

    pub(super) fn is_dir(self) -> bool {
        self.kind() == libc::S_IFDIR
    }

    /// Its `st_mode`, given the permissions of what it belongs to.
    pub(super) fn mode(self, permissions: u32) -> u32 {
        self.kind()
            | match self.kind() {
                libc::S_IFDIR => permissions,
                libc::S_IFLNK => 0o777,
                _ if self == Self::Run => 0o755,
                _ if self.takes_writes() => permissions & 0o666,
                // Read-only files claim to be writable too, so that a copy of one can be replaced.
                _ => permissions & 0o644,
            }
    }

    /// The type bits of its mode.
    pub(super) fn kind(self) -> u32 {
        use {JobPart as J, Part as P};
        match self {
            Self::Root
            | Self::Object(_, P::Dir | P::Children | P::Jobs | P::Ports)
            | Self::Job(.., J::Dir) => libc::S_IFDIR,
            Self::Object(_, P::Parent | P::Root) => libc::S_IFLNK,
            Self::Guest(.., kind) => kind,
            _ => libc::S_IFREG,
        }
    }

    pub(super) fn takes_writes(self) -> bool {
        matches!(
            self,
            Self::Object(_, Part::Ctl | Part::Program(_) | Part::CloneChild | Part::CloneJob)
                | Self::Job(.., JobPart::Ctl | JobPart::Program(_) | JobPart::Stdin)
        )
    }

    /// Whether its contents are generated as it is read.
    pub(super) fn is_generated(self) -> bool {
        use {JobPart as J, Part as P};
        matches!(
            self,
            Self::Status
                | Self::RootError
                | Self::CallerErrors(_)
                | Self::Events
                | Self::Metrics
                | Self::Cache
                | Self::Object(
                    _,
                    P::Ctl | P::State | P::Info | P::Error | P::Console | P::Changes | P::Port(_)
                )
                | Self::Job(.., J::Ctl | J::State | J::Info)
        )
    }

    /// Whether a write to it can wait. The kernel holds an inode's lock meanwhile, so each opener
    /// needs an inode of its own.
    pub(crate) fn writes_wait(self) -> bool {
        matches!(self, Self::Object(_, Part::Ctl) | Self::Job(.., JobPart::Stdin | JobPart::Ctl))
    }

    /// Its `st_ino`.
    pub(crate) fn number(self) -> u64 {
        serial(self)
    }
}

/// A stable inode number for anything with an identity.
pub(super) fn serial(identity: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    hasher.finish() >> 1 | 1 << 32
}
