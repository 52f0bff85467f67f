//! The Rust SDK: snapshots, sandboxes, jobs and guest files, through a mounted tree.
//!
//! It uses the same files as any other program, and keeps no state of its own. Every call may block;
//! [`cancel`] ends such a wait from another thread.
//!
//! ```no_run
//! use forkd_client::{JobOptions, Program, Tree};
//!
//! let (sandbox, _lease) = Tree::open()?.snapshot("py311")?.lease()?;
//! let output = sandbox.run(Program::Code("6 * 7".into()), JobOptions::default())?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok::<(), forkd_client::Error>(())
//! ```

pub mod cancel;
mod dir;
mod error;
mod files;
pub mod helper;
mod id;
mod job;
mod lookup_limit;
mod pending;
pub mod raw;
mod sandbox;
mod snapshot;
mod tree;
mod upload;

pub use dir::Dir;
pub use error::{Errno, Error, Result, if_visible};
pub use files::{FileEntry, FileKind, GuestPath};
pub use forkd_protocol::{COPY_PREFIX, Name, STEP_PREFIX, ctl_line, one_line, parse_size};
pub use id::{Id, parse_name, unique_name};
pub use job::{Exit, Job, JobOptions, Output, Program, Stream};
pub use pending::PendingSandboxes;
pub use raw::Lease;
pub use sandbox::{BranchMode, Sandbox, SandboxInfo};
pub use snapshot::{Snapshot, SnapshotInfo};
pub use tree::{Tree, default_root, user_name};
