//! Starts a future as a task only once it has something to do.
//!
//! A task that is spawned just to wait wakes a worker thread for nothing, and most calls that wait do so once.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;
use tokio::runtime::Handle;

enum Place {
    BeingPolled,
    Parked(Pin<Box<dyn Future<Output = ()> + Send>>),
    Woken,
}

struct Spot {
    executor: Handle,
    place: Mutex<Place>,
}

impl Wake for Spot {
    fn wake(self: Arc<Self>) {
        let place = std::mem::replace(&mut *self.place.lock(), Place::Woken);
        if let Place::Parked(future) = place {
            self.executor.spawn(future);
        }
    }
}

/// Polls `future` here, and spawns it on `executor` when it is first woken.
///
/// The executor must never shut down. It would then drop the future in the waker, under the waker's locks.
pub(super) fn park(executor: &Handle, future: impl Future<Output = ()> + Send + 'static) {
    let spot = Arc::new(Spot { executor: executor.clone(), place: Mutex::new(Place::BeingPolled) });
    let (mut future, waker) = (Box::pin(future), Waker::from(spot.clone()));
    if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        let before = std::mem::replace(&mut *spot.place.lock(), Place::Parked(future));
        if let Place::Woken = before {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn no_task_exists_until_the_wait_is_over() {
        let (executor, (ask, asked), (answer, answered)) =
            (Handle::current(), oneshot::channel(), oneshot::channel());
        park(&executor, async move { answer.send(asked.await).unwrap() });
        assert_eq!(executor.metrics().num_alive_tasks(), 0);
        ask.send(7).unwrap();
        assert_eq!(answered.await, Ok(Ok(7)));
    }

    #[tokio::test]
    async fn a_wake_during_the_first_poll_is_not_lost() {
        let ((answer, answered), mut polled) = (oneshot::channel(), false);
        let wake_once = std::future::poll_fn(move |context| {
            context.waker().wake_by_ref();
            if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending }
        });
        park(&Handle::current(), async move {
            wake_once.await;
            answer.send(7).unwrap();
        });
        assert_eq!(answered.await, Ok(7));
    }
}
