//! Makes a userfaultfd inside an unmodified VMM.
//!
//! A userfaultfd belongs to the address space that created it, `exec` replaces that, and the VMM's
//! seccomp filter later forbids the call. So the VMM is stopped at its first instruction, made to
//! run the one call, and released.

use std::io;
use std::os::fd::{OwnedFd, RawFd};

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::PidFd;
use crate::memory::USERFAULTFD_FLAGS;

/// `syscall; int3`
const STUB: libc::c_long = 0xcc_050f;

/// `pid` must have called `PTRACE_TRACEME` and `exec`, as a child of this thread. Gives `None` if
/// the process may not make a userfaultfd; after an error it must be killed.
pub(super) fn take_userfaultfd(pid: Pid, pidfd: &PidFd) -> io::Result<Option<OwnedFd>> {
    await_trap(pid)?;
    let entry = ptrace::getregs(pid)?;
    let code = entry.rip as ptrace::AddressType;
    let original = ptrace::read(pid, code)?;
    ptrace::write(pid, code, original & !0xff_ffff | STUB)?;
    let call = |number: libc::c_long, argument: i32| -> io::Result<i64> {
        let (rax, rdi) = (number.cast_unsigned(), u64::from(argument.cast_unsigned()));
        ptrace::setregs(pid, libc::user_regs_struct { rax, rdi, ..entry })?;
        ptrace::cont(pid, None)?;
        await_trap(pid)?;
        Ok(ptrace::getregs(pid)?.rax.cast_signed())
    };

    let mut taken = None;
    if let Ok(theirs @ 0..) = RawFd::try_from(call(libc::SYS_userfaultfd, USERFAULTFD_FLAGS)?) {
        taken = pidfd.copy_descriptor(theirs).ok();
        call(libc::SYS_close, theirs)?;
    }
    ptrace::write(pid, code, original)?;
    ptrace::setregs(pid, entry)?;
    ptrace::detach(pid, None)?;
    Ok(taken)
}

/// A process that has died is left for the caller to reap, so that its id is not reused before then.
fn await_trap(pid: Pid) -> io::Result<()> {
    match waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT)? {
        WaitStatus::PtraceEvent(_, Signal::SIGTRAP, 0) => Ok(()),
        other => Err(io::Error::other(format!("the VMM did not stop as expected: {other:?}"))),
    }
}
