//! The gateways onto a mounted tree. They are ordinary clients of it, and keep no record of their own
//! of what is in it.
//!
//! - `tree` makes the file calls, which block, and `task` gives them threads that can be called back.
//! - [`rest`] and [`mcp`] translate.

mod audit;
mod error;
mod excerpt;
pub mod mcp;
pub mod rest;
mod task;
mod tree;

pub use error::StartError;
