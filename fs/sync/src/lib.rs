//! Moving trees of files between the host and a guest.
//!
//! The guest's side is the *helper*: the agent's own program, run as a job. [`Helper`] lists what it does, and each of
//! those says what travels on the job's streams. A snapshot freezes its helper, so as in `forkd-wire` nothing here may
//! be reordered, removed or extended; add variants at the end.
//!
//! All that a guest sends is hostile. [`WriteBack`] is the only code that puts it on the host.

pub mod archive;
pub mod changes;
pub mod files;
pub mod frames;
mod helper;
mod manifest;
pub mod outputs;
pub mod sources;
mod write_back;

use std::io;
use std::path::Path;

pub use helper::{
    Destination, Helper, Mount, NOTES_DIR, Offer, PROGRAM, WORK_DIR, decode_argument, encode_argument,
};
pub use manifest::{Entry, Manifest, Scope};
pub use write_back::{Outcome, WriteBack};

/// Names the file that an error is about.
pub trait About<T> {
    fn about(self, action: &str, path: impl AsRef<Path>) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> About<T> for Result<T, E> {
    fn about(self, action: &str, path: impl AsRef<Path>) -> io::Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            io::Error::new(cause.kind(), format!("cannot {action} {:?}: {cause}", path.as_ref()))
        })
    }
}
