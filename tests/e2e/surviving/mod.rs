//! What outlasts the death of a daemon, a keeper, a VMM or the host, and a full disk.

pub mod full_disk;
pub mod support;

mod adoption;
mod chaos;
mod daemons;
mod deaths;
mod hibernation;
mod jobs;
mod load;
mod model;
mod stopping;
