use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_runtime::Budget;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::task::JoinHandle;

use crate::connection::serve;
use crate::error::ConnectionError;
use crate::link::Link;
use crate::protocol::Export;

/// Connections to one server. Further ones are closed at once.
pub const CONNECTIONS_MAX: usize = 64;

/// Lets the next large read run while the client takes the last one.
const SEND_BUFFER_BYTES: usize = 2 << 20;
/// The pause after `accept` fails, as it does while the process is out of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// How long a client may keep the server waiting.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For the whole handshake.
    pub handshake: Duration,
    /// To send one write or take one reply. It applies only while the buffer budget is used up.
    pub stall: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { handshake: Duration::from_secs(30), stall: Duration::from_secs(10) }
    }
}

/// What the connections of one server share.
pub(crate) struct Service<D> {
    pub name: String,
    pub device: Arc<D>,
    pub buffers: Budget,
    pub timeouts: Timeouts,
}

impl<D: BlockDevice> Service<D> {
    pub fn export(&self) -> Export<'_> {
        let (size_bytes, is_read_only) = (self.device.size_bytes(), self.device.is_read_only());
        Export { name: &self.name, size_bytes, is_read_only }
    }
}

/// Serves one device on a Unix socket. It has no thread while it has no client.
pub struct Server {
    stop: oneshot::Sender<()>,
    acceptor: JoinHandle<()>,
}

impl Server {
    /// Serves `device` as the default export and as `name`. Call it inside a tokio runtime.
    pub fn start<D: BlockDevice>(
        listener: UnixListener,
        name: &str,
        device: Arc<D>,
        buffers: Budget,
    ) -> io::Result<Self> {
        Self::start_with_timeouts(listener, name, device, buffers, Timeouts::default())
    }

    pub fn start_with_timeouts<D: BlockDevice>(
        listener: UnixListener,
        name: &str,
        device: Arc<D>,
        buffers: Budget,
        timeouts: Timeouts,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let service = Arc::new(Service { name: name.to_owned(), device, buffers, timeouts });
        let (stop, stopped) = oneshot::channel();
        Ok(Self { stop, acceptor: tokio::spawn(accept_until(stopped, listener, service)) })
    }

    /// Ends all connections, and returns once the device is dropped. Requests that have not been
    /// answered may or may not take effect.
    pub async fn stop(self) {
        drop(self.stop);
        if let Err(error) = self.acceptor.await {
            tracing::error!("the NBD listener failed: {error}");
        }
    }
}

async fn accept_until<D: BlockDevice>(
    mut stopped: oneshot::Receiver<()>,
    listener: tokio::net::UnixListener,
    service: Arc<Service<D>>,
) {
    let mut workers: Vec<Worker> = Vec::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stopped => break,
        };
        workers.retain_mut(Worker::is_running);
        if workers.len() >= CONNECTIONS_MAX {
            let volume = &service.name;
            tracing::warn!(volume, "refused an NBD client: {CONNECTIONS_MAX} are connected");
            continue;
        }
        match accepted.and_then(|(stream, _)| Worker::spawn(stream, service.clone())) {
            Ok(worker) => workers.push(worker),
            Err(error) => {
                tracing::warn!(volume = service.name, "cannot accept an NBD client: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    drop(listener);
    workers.iter().for_each(Worker::ask_to_stop);
    for worker in &mut workers {
        // Nothing is ever sent: the channel closes when the thread is done.
        let _ = (&mut worker.ended).await;
    }
}

/// A connection's thread.
struct Worker {
    stopping: Arc<AtomicBool>,
    waker: Waker,
    ended: oneshot::Receiver<()>,
}

impl Worker {
    fn spawn<D: BlockDevice>(
        stream: tokio::net::UnixStream,
        service: Arc<Service<D>>,
    ) -> io::Result<Self> {
        rustix::net::sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER_BYTES)?;
        let stopping = Arc::new(AtomicBool::new(false));
        let link = Link::new(stream.into_std()?, stopping.clone())?;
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

    fn is_running(&mut self) -> bool {
        self.ended.try_recv() == Err(TryRecvError::Empty)
    }

    fn ask_to_stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }
}

impl Drop for Worker {
    /// No thread outlives a runtime that shuts down.
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}
