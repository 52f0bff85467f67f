//! A way out of a sandbox's network namespace.
//!
//! ```text
//! guest ── tap0 [ namespace: policy, DNS, NAT to a transit address ] uplink ── fkd… [ host: NAT ] ──▶
//! ```
//!
//! All that differs between sandboxes lives in their namespaces and ends with them. The host has one
//! link and one route for each, and a table whose rules never change.

#![forbid(unsafe_code)]

mod dns;
mod gateway;
mod host;
mod netlink;
mod nft;
mod policy;
mod sandbox;

use std::fmt::Display;
use std::io;

pub use gateway::{Gateway, Uplink};
pub use host::firewall_obstacles;
pub use policy::{Policy, PolicyError};

/// Names the step that failed.
trait Step<T> {
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
    }
}

/// Logs the failure of a step that nobody could do anything about.
fn tolerate(result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("network: {error}");
    }
}

/// Runs work that waits on the kernel off the runtime's thread. It finishes even if the caller leaves.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
