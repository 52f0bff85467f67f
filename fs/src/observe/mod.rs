//! What operators watch: events, metrics and the audit log. docs/observing.md is the manual.

mod audit;
mod events;
mod metrics;

pub use audit::{Act, Audit};
pub(crate) use events::{Cursor, Events};
pub(crate) use metrics::{Census, Metrics};

fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
