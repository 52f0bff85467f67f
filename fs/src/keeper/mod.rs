//! The keeper: a small process that is the parent of every VMM and serves their memory.
//!
//! It is apart from the daemon because the daemon reads guest memory, and a process must not wait on
//! a filesystem that it serves itself. Each connection to it holds one thing, a VMM or a view, which
//! lasts until the connection closes.

mod client;
mod protocol;
mod server;
mod views;

pub(crate) use client::{Keeper, View};
pub use server::serve;

/// The keeper's socket and the mount of its views, in the run directory.
const SOCKET: &str = "keeper";
pub(crate) const VIEWS: &str = "views";
