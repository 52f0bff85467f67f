//! The keeper: a small process that is the parent of every VMM and serves their memory.
//!
//! It is apart from the daemon because it outlives it, and because the daemon reads guest memory: a
//! process must not wait on a filesystem that it serves itself. Each connection to it holds one
//! thing: the daemon's attendance, a VMM or a view.

mod attendance;
mod client;
mod machine;
mod protocol;
mod server;
mod views;

pub(crate) use attendance::{Attendance, clear_run_dir, dismiss_unattended};
pub use client::Keeper;
pub(crate) use client::View;
pub use server::serve;

/// The keeper's socket and the mount of its views, in the run directory.
const SOCKET: &str = "keeper";
const VIEWS: &str = "views";
