//! The kernel's interfaces for tracking writes: userfaultfd and `PAGEMAP_SCAN`.
//!
//! The structures are those of `linux/userfaultfd.h` and `linux/fs.h`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;

/// `UFFD_USER_MODE_ONLY` needs no privilege, and asynchronous tracking sees kernel writes anyway.
pub(crate) const USERFAULTFD_FLAGS: i32 = libc::O_CLOEXEC | 1;

const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_WP_ASYNC: u64 = 1 << 15;
const UFFDIO_REGISTER_MODE_WP: u64 = 1 << 1;

const PM_SCAN_WP_MATCHING: u64 = 1 << 0;
const PM_SCAN_CHECK_WPASYNC: u64 = 1 << 1;
const PAGE_IS_WRITTEN: u64 = 1 << 1;
const PAGE_IS_FILE: u64 = 1 << 2;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;

#[repr(C)]
struct Api {
    api: u64,
    features: u64,
    ioctls: u64,
}

#[repr(C)]
struct Register {
    start: u64,
    len: u64,
    mode: u64,
    ioctls: u64,
}

#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Found {
    start: u64,
    end: u64,
    categories: u64,
}

mod ioctl {
    nix::ioctl_readwrite!(api, 0xaa, 0x3f, super::Api);
    nix::ioctl_readwrite!(register, 0xaa, 0x00, super::Register);
    nix::ioctl_readwrite!(scan, b'f', 16, super::Scan);
}

/// Whether this host can track a process's writes, as live branches need, or why not.
pub fn can_track_writes() -> Result<(), String> {
    static ANSWER: LazyLock<Result<(), String>> = LazyLock::new(|| {
        // SAFETY: userfaultfd takes an integer and returns a new descriptor.
        let fd =
            unsafe { crate::process::pidfd::own(libc::syscall(libc::SYS_userfaultfd, USERFAULTFD_FLAGS)) };
        let fd = fd.map_err(|error| format!("userfaultfd is not available: {error}"))?;
        enable(&fd).map_err(|_| format!("the host kernel is {}, before 6.7", crate::host::kernel_release()))
    });
    ANSWER.clone()
}

/// Turns on asynchronous write protection. A descriptor takes this once.
pub(super) fn enable(userfaultfd: &OwnedFd) -> io::Result<()> {
    let mut api = Api { api: UFFD_API, features: UFFD_FEATURE_WP_ASYNC, ioctls: 0 };
    // SAFETY: `api` has the layout that the request names, and outlives the call.
    unsafe { ioctl::api(userfaultfd.as_raw_fd(), &mut api) }?;
    Ok(())
}

pub(super) fn register(userfaultfd: &OwnedFd, addresses: Range<u64>) -> io::Result<()> {
    let len = addresses.end - addresses.start;
    let mut register = Register { start: addresses.start, len, mode: UFFDIO_REGISTER_MODE_WP, ioctls: 0 };
    // SAFETY: `register` has the layout that the request names, and outlives the call.
    unsafe { ioctl::register(userfaultfd.as_raw_fd(), &mut register) }?;
    Ok(())
}

/// What a scan does with the written pages that it finds. Those that were merely read from the file
/// count as written until they are first protected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    Report,
    /// KVM then drops its mappings of all that was scanned, and the guest must fault them in again.
    ReportAndProtect,
    /// The same, but pages of the file are not reported, which is several times slower.
    ReportOwnAndProtect,
}

/// Finds the pages written since they were last protected.
pub(super) fn scan_written(
    pagemap: &File,
    addresses: Range<u64>,
    treatment: Treatment,
    mut report: impl FnMut(Range<u64>),
) -> io::Result<()> {
    let protect = if treatment == Treatment::Report { 0 } else { PM_SCAN_WP_MATCHING };
    let skip_file = treatment == Treatment::ReportOwnAndProtect;
    let mut found = [Found::default(); 1024];
    let mut start = addresses.start;
    while start < addresses.end {
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            // Without the check, a scan of memory that is no longer tracked succeeds and finds nothing.
            flags: protect | PM_SCAN_CHECK_WPASYNC,
            start,
            end: addresses.end,
            vec: found.as_mut_ptr() as u64,
            vec_len: found.len() as u64,
            category_mask: PAGE_IS_WRITTEN,
            // A page under migration reads as swapped. Unpopulated pages must stay unprotected,
            // because their markers would read as swapped too.
            category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
            return_mask: if skip_file { PAGE_IS_FILE } else { 0 } | PAGE_IS_WRITTEN,
            ..Scan::default()
        };
        // SAFETY: `scan` has the layout that the request names. It points at `found`, into which the
        // kernel writes at most `vec_len` entries.
        let count = unsafe { ioctl::scan(pagemap.as_raw_fd(), &mut scan) }?;
        let found = &found[..count.unsigned_abs() as usize];
        found
            .iter()
            .filter(|run| run.categories & PAGE_IS_FILE == 0)
            .for_each(|run| report(run.start..run.end));
        // After a scan that filled the kernel's own buffer, `walk_end` can lag the last report.
        let next = scan.walk_end.max(found.last().map_or(0, |run| run.end));
        if next <= start {
            return Err(io::Error::other("the scan made no progress"));
        }
        start = next;
    }
    Ok(())
}
