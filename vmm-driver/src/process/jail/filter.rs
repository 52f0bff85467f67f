//! The jail's seccomp filters. Each VMM adds a filter of its own, made for its version.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use nix::errno::Errno;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::memory::USERFAULTFD_FLAGS;
use crate::process::spawn::Script;

/// What either VMM, its C library or its loader may call.
#[rustfmt::skip]
const ALLOWED: &[libc::c_long] = {
    use libc::*;
    &[
        // Memory
        SYS_brk, SYS_mmap, SYS_mprotect, SYS_munmap, SYS_mremap, SYS_madvise, SYS_msync, SYS_mincore,
        SYS_membarrier, SYS_memfd_create,
        // Files
        SYS_open, SYS_openat, SYS_close, SYS_close_range, SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64,
        SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_fsync, SYS_fdatasync,
        SYS_ftruncate, SYS_fallocate, SYS_fadvise64, SYS_fcntl, SYS_ioctl, SYS_dup, SYS_dup2, SYS_dup3, SYS_pipe,
        SYS_pipe2, SYS_stat, SYS_fstat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_access,
        SYS_faccessat, SYS_faccessat2, SYS_readlink, SYS_readlinkat, SYS_getcwd, SYS_getdents64, SYS_unlink,
        SYS_unlinkat, SYS_umask,
        // Sockets
        SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername,
        SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg,
        // Waiting and time
        SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6, SYS_epoll_create, SYS_epoll_create1, SYS_epoll_ctl,
        SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_timerfd_create, SYS_timerfd_settime,
        SYS_timerfd_gettime, SYS_futex, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres,
        SYS_gettimeofday, SYS_time, SYS_restart_syscall,
        // Signals, which reach no further than the PID namespace
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_rt_sigpending,
        SYS_sigaltstack, SYS_signalfd4, SYS_tkill, SYS_tgkill,
        // The process itself
        SYS_execve, SYS_exit, SYS_exit_group, SYS_arch_prctl, SYS_seccomp, SYS_set_tid_address,
        SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_getcpu, SYS_getpid, SYS_gettid,
        SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getrlimit,
        SYS_prlimit64, SYS_getrusage, SYS_getrandom, SYS_uname, SYS_sysinfo,
    ]
};

type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

/// Holds where the low half of an argument compares so with `value`.
fn when(argument: u8, comparison: SeccompCmpOp, value: libc::c_int) -> Vec<SeccompRule> {
    let condition =
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.cast_unsigned().into());
    vec![condition.and_then(|condition| SeccompRule::new(vec![condition])).expect("the rule is valid")]
}

fn compile(rules: Rules, otherwise: SeccompAction, matched: SeccompAction) -> BpfProgram {
    SeccompFilter::new(rules, otherwise, matched, TargetArch::x86_64)
        .and_then(TryInto::try_into)
        .expect("the filter is valid")
}

/// Any other call seems not to exist, so that libraries fall back as they would on an old kernel.
static CONFINING: LazyLock<BpfProgram> = LazyLock::new(|| {
    let mut rules: Rules = ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
    let kind = libc::CLONE_THREAD | libc::CLONE_NEWNS | libc::CLONE_NEWUSER | libc::CLONE_NEWNET;
    rules.extend([
        (libc::SYS_clone, when(0, SeccompCmpOp::MaskedEq(kind.cast_unsigned().into()), libc::CLONE_THREAD)),
        // It may not choose to outlive its parent.
        (libc::SYS_prctl, when(0, SeccompCmpOp::Ne, libc::PR_SET_PDEATHSIG)),
        (libc::SYS_socket, when(0, SeccompCmpOp::Eq, libc::AF_UNIX)),
        (libc::SYS_socketpair, when(0, SeccompCmpOp::Eq, libc::AF_UNIX)),
        // The parent has it make this call. With these flags it cannot stall the kernel.
        (libc::SYS_userfaultfd, when(0, SeccompCmpOp::Eq, USERFAULTFD_FLAGS)),
    ]);
    compile(rules, SeccompAction::Errno(libc::ENOSYS as u32), SeccompAction::Allow)
});

/// QEMU opens its memory file for writing even to map it privately, and such a descriptor could
/// change the pages that siblings share. It opens nothing else with these exact flags. So the call
/// is made to return 0 without running, and descriptor 0 is that file, opened as it should be.
static MEMORY_IS_STDIN: LazyLock<BpfProgram> = LazyLock::new(|| {
    let rules = [(libc::SYS_openat, when(2, SeccompCmpOp::Eq, libc::O_RDWR))];
    compile(rules.into(), SeccompAction::Allow, SeccompAction::Errno(0))
});

pub(super) fn install(script: &mut Script, memory_is_stdin: bool) {
    for filter in [&*CONFINING].into_iter().chain(memory_is_stdin.then(|| &*MEMORY_IS_STDIN)) {
        // This also sets `no_new_privs`.
        script.step("install a seccomp filter", move || {
            seccompiler::apply_filter(filter).map_err(|_| Errno::last())
        });
    }
}
