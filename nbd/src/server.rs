use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_runtime::Budget;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::connection::serve;
use crate::protocol::Export;
use crate::worker::Worker;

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
        match accepted.and_then(|(stream, _)| start_worker(stream, service.clone())) {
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
        worker.ended().await;
    }
}

fn start_worker<D: BlockDevice>(
    stream: tokio::net::UnixStream,
    service: Arc<Service<D>>,
) -> io::Result<Worker> {
    rustix::net::sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER_BYTES)?;
    Worker::spawn(stream.into_std()?, service, serve)
}
