//! What `/proc` says of a caller or a VMM.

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

    /// A field that is a set of signals, in which signal N is bit N - 1.
    pub(crate) fn signals(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0)
    }

    /// Whether the thread will end as soon as it wakes, or has gone.
    pub(crate) fn is_killed(&self) -> bool {
        self.0.is_empty()
            || (self.signals("SigPnd") | self.signals("ShdPnd")) & (1 << (libc::SIGKILL - 1)) != 0
    }
}

/// The ids of a process's threads. There are none if it has gone.
pub(crate) fn threads_of(pid: u32) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// How much anonymous memory a process has, in RAM or in swap. It is 0 if the process has gone.
pub(crate) fn anonymous_bytes(pid: u32) -> u64 {
    let status = ThreadStatus::of(pid);
    let kib = |name| status.field(name).trim_end_matches(" kB").parse::<u64>().unwrap_or(0);
    (kib("RssAnon") + kib("VmSwap")) << 10
}
