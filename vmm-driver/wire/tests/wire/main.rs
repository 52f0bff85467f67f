//! The protocol, with both ends in one process.

mod delivery;
mod encoding;
mod hostile;
mod succession;
mod support;
