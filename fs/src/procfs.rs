//! What `/proc` says of a caller.

/// A thread's `status` file. It is empty if the thread has gone, or cannot be seen from here.
pub(crate) struct ThreadStatus(String);

impl ThreadStatus {
    pub(crate) fn of(thread: u32) -> Self {
        let bytes = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
        Self(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(crate) fn field(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
    }
}
