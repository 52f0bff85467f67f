//! Blocking work that stops when nobody waits for it any more.
//!
//! A call on the tree can wait for as long as a guest likes, and only a signal ends the wait. So a
//! [`Task`] that is dropped signals its thread until the work has unwound.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::pthread::{Pthread, pthread_kill, pthread_self};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::error::{Errno, Result, error};

const INTERRUPT: Signal = Signal::SIGUSR2;
/// A signal that lands just before a call does not end it, so it is sent again.
const INSISTENCE: Duration = Duration::from_millis(50);
/// Each request in progress takes a thread. There are enough that none queues behind those that wait.
const MOST_THREADS: usize = 4096;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Worker>>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Worker {
    abandoned: AtomicBool,
    /// Set only while the work runs, so that no other work is signalled.
    thread: Mutex<Option<Pthread>>,
}

/// The runtime that tasks need.
pub(crate) fn runtime() -> io::Result<Runtime> {
    extern "C" fn ignore(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(INTERRUPT, &action) }?;
    SigSet::from(INTERRUPT).thread_unblock()?;
    Builder::new_multi_thread().max_blocking_threads(MOST_THREADS).enable_all().build()
}

/// Work on a thread of its own. It starts at once.
pub(crate) struct Task<T> {
    worker: Arc<Worker>,
    outcome: JoinHandle<Result<T>>,
}

pub(crate) fn spawn<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Task<T> {
    struct Leaving(Arc<Worker>);
    impl Drop for Leaving {
        fn drop(&mut self) {
            *self.0.thread.lock() = None;
            CURRENT.set(None);
        }
    }

    let worker = Arc::new(Worker::default());
    let own = worker.clone();
    let outcome = tokio::task::spawn_blocking(move || {
        *own.thread.lock() = Some(pthread_self());
        CURRENT.set(Some(own.clone()));
        let _leaving = Leaving(own);
        work()
    });
    Task { worker, outcome }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.outcome).poll(context).map(|joined| {
            joined.unwrap_or_else(|cause| Err(error(Errno::EFAULT, format_args!("internal error: {cause}"))))
        })
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.worker.abandoned.store(true, Ordering::SeqCst);
        if self.worker.thread.lock().is_none() {
            return;
        }
        let worker = self.worker.clone();
        // Not on the runtime, which may be shutting down.
        let _ = std::thread::Builder::new().spawn(move || {
            while worker.thread.lock().is_some_and(|thread| pthread_kill(thread, INTERRUPT).is_ok()) {
                std::thread::sleep(INSISTENCE);
            }
        });
    }
}

/// Makes a system call, again if a stray signal ends it. In an abandoned task it gives `EINTR`.
pub(crate) fn call<T>(mut system_call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    let abandoned = |worker: &Arc<Worker>| worker.abandoned.load(Ordering::SeqCst);
    while !CURRENT.with_borrow(|worker| worker.as_ref().is_some_and(abandoned)) {
        match system_call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
    Err(Errno::EINTR)
}

/// Runs `work` to its end even if the task is abandoned. Its waits must have a limit of their own.
pub(crate) fn shielded<T>(work: impl FnOnce() -> T) -> T {
    let (worker, signals) = (CURRENT.take(), SigSet::from(INTERRUPT));
    let _ = signals.thread_block();
    let result = work();
    let _ = signals.thread_unblock();
    CURRENT.set(worker);
    result
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn dropping_a_task_ends_its_wait_but_not_its_shielded_work() {
        let runtime = runtime().unwrap();
        let _context = runtime.enter();
        let ((silent, _writer), (report, reports)) = (io::pipe().unwrap(), mpsc::channel());
        let task = spawn(move || {
            report.send(Ok(0)).unwrap();
            report.send(call(|| nix::unistd::read(&silent, &mut [0]))).unwrap();
            report.send(shielded(|| call(|| Ok(7)))).unwrap();
            Ok(())
        });
        assert_eq!(reports.recv().unwrap(), Ok(0));
        drop(task);
        assert_eq!(reports.iter().collect::<Vec<_>>(), [Err(Errno::EINTR), Ok(7)]);
    }
}
