//! What the daemon and the clients of its tree agree on: names, `ctl` lines and error messages.

mod cache;
mod ctl;
mod errors;
mod name;
mod size;

pub use cache::{COPY_PREFIX, STEP_PREFIX};
pub use ctl::ctl_line;
pub use errors::{has_error_line, one_line, why_unreadable};
pub use name::{InvalidName, Name};
pub use size::parse_size;
