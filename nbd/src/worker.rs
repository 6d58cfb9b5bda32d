use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use coppice_device::BlockDevice;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use crate::error::ConnectionError;
use crate::link::{Link, Stream};
use crate::server::Service;

/// A connection's thread.
pub(crate) struct Worker {
    stopping: Arc<AtomicBool>,
    waker: Waker,
    ended: oneshot::Receiver<()>,
}

impl Worker {
    pub fn spawn<S: Stream + Send + 'static, D: BlockDevice>(
        stream: S,
        service: Arc<Service<D>>,
        serve: impl FnOnce(Link<S>, &Service<D>) -> Result<(), ConnectionError> + Send + 'static,
    ) -> io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let link = Link::new(stream, stopping.clone())?;
        let waker = link.waker();
        let (end, ended) = oneshot::channel();
        let runtime = Handle::current();
        std::thread::Builder::new().name("nbd".into()).spawn(move || {
            // Dropped in reverse order, even in a panic: the device goes before the end is told.
            let (_end, _context) = (end, runtime.enter());
            let service = service;
            match serve(link, &service) {
                Ok(()) | Err(ConnectionError::Stopping | ConnectionError::HungUp) => {}
                Err(why) => tracing::warn!(volume = service.name, "ended an NBD connection: {why}"),
            }
        })?;
        Ok(Self { stopping, waker, ended })
    }

    pub fn is_running(&mut self) -> bool {
        self.ended.try_recv() == Err(TryRecvError::Empty)
    }

    pub fn ask_to_stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    pub async fn ended(&mut self) {
        // Nothing is ever sent: the channel closes when the thread is done.
        if self.is_running() {
            let _ = (&mut self.ended).await;
        }
    }
}

impl Drop for Worker {
    /// No thread outlives a runtime that shuts down.
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}
