use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use futures::FutureExt;
use tokio::sync::oneshot;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls `future` on a plain thread that knows nothing of tokio, as a front end may.
pub async fn outside_runtime<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, outcome) = oneshot::channel();
    let task = async { drop(sender.send(AssertUnwindSafe(future).catch_unwind().await)) };
    thread::spawn(move || {
        let (mut task, waker) = (pin!(task), Waker::from(Arc::new(Unpark(thread::current()))));
        while task.as_mut().poll(&mut Context::from_waker(&waker)) == Poll::Pending {
            thread::park();
        }
    });
    match outcome.await {
        Ok(Ok(value)) => value,
        Ok(Err(panic)) => resume_unwind(panic),
        Err(cancelled) => resume_unwind(Box::new(cancelled)),
    }
}
