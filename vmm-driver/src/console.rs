//! The tail of what a guest's serial console and its VMM have printed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::unix::pipe;

/// How many of the latest bytes are kept.
const KEPT: usize = 64 << 10;

#[derive(Debug, Clone, Default)]
pub struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    pub fn contents(&self) -> Vec<u8> {
        self.0.lock().iter().copied().collect()
    }

    /// The line that best explains why the machine stopped. It is the guest's text.
    pub(crate) fn last_words(&self) -> Option<String> {
        let contents = self.contents();
        let text = String::from_utf8_lossy(&contents);
        let lines = || text.lines().rev().map(str::trim).filter(|line| !line.is_empty());
        let from = |mark: &str| lines().take(100).find_map(|line| line.find(mark).map(|at| &line[at..]));
        let known = ["forkd-agent: ", "Kernel panic", "reboot: "].into_iter().find_map(from);
        Some(known.or_else(|| lines().next())?.chars().take(300).collect())
    }

    /// Records what comes from `pipe`, until it closes.
    pub(crate) async fn record(self, pipe: pipe::Receiver) {
        while pipe.readable().await.is_ok() && self.take_from(&pipe) {
            tokio::task::yield_now().await;
        }
    }

    fn take_from(&self, pipe: &pipe::Receiver) -> bool {
        let mut buffer = [0; 4096];
        let count = match pipe.try_read(&mut buffer) {
            Ok(0) => return false,
            Ok(count) => count,
            Err(error) => return error.kind() == std::io::ErrorKind::WouldBlock,
        };
        let mut tail = self.0.lock();
        let excess = (tail.len() + count).saturating_sub(KEPT);
        tail.drain(..excess);
        tail.extend(buffer[..count].iter().filter(|byte| **byte != b'\r'));
        true
    }
}
