//! Accepts one front end after another.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_runtime::Budget;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use vhost::vhost_user::{BackendReqHandler, Error};

use crate::execute::Disk;
use crate::session::Session;

/// Accepting fails when descriptors or threads run out, and trying again at once would spin.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Serves one device on one socket. Dropping it stops it too, without waiting.
pub struct Server {
    /// Never sends: the task watches for it to be dropped.
    running: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    /// Call inside a tokio runtime. The guest sees the first 20 bytes of `name` as the disk's
    /// serial number. A second front end waits until the first has gone.
    pub fn start<D: BlockDevice>(
        listener: UnixListener,
        name: &str,
        device: Arc<D>,
        buffers: Budget,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let disk = Arc::new(Disk { name: name.to_owned(), device, budget: buffers });
        let (running, stopped) = watch::channel(());
        Ok(Self { running, task: tokio::spawn(accept_all(listener, disk, stopped)) })
    }

    /// Completes the running requests, ends the connection and drops the device. Requests that
    /// are still on a ring stay there for the next server.
    pub async fn stop(self) {
        drop(self.running);
        // If the task panicked, the panic hook has reported it.
        let _ = self.task.await;
    }
}

async fn accept_all<D: BlockDevice>(
    listener: tokio::net::UnixListener,
    disk: Arc<Disk<D>>,
    mut stopped: watch::Receiver<()>,
) {
    loop {
        let accepted = tokio::select! {
            biased;
            _ = stopped.changed() => return,
            accepted = listener.accept() => accepted,
        };
        let served = async { serve(accepted?.0.into_std()?, &disk, &mut stopped).await };
        if let Err(error) = served.await {
            tracing::warn!(disk = disk.name, "cannot serve a vhost-user front end: {error}");
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Returns when the connection's threads have all ended.
async fn serve<D: BlockDevice>(
    socket: UnixStream,
    disk: &Arc<Disk<D>>,
    stopped: &mut watch::Receiver<()>,
) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    let shared_socket = Arc::new(socket.try_clone()?);
    let session = Arc::new(Mutex::new(Session::new(disk.clone(), shared_socket.clone())));
    let mut handler = BackendReqHandler::from_stream(socket, session.clone());

    // The `vhost` crate blocks, and the blocking pool is too small to lend a thread to every guest.
    let (report_end, ended) = oneshot::channel();
    let runtime = Handle::current();
    let thread = std::thread::Builder::new().name("vhost-user".into()).spawn(move || {
        let _runtime = runtime.enter();
        let error = loop {
            if let Err(error) = handler.handle_request() {
                break error;
            }
        };
        let _ = report_end.send(error);
    })?;
    tokio::select! {
        _ = stopped.changed() => {}
        end = ended => match end {
            Ok(Error::Disconnected | Error::SocketBroken(_)) | Err(_) => {}
            Ok(error) => {
                tracing::warn!(disk = disk.name, "ending a vhost-user connection: {error}");
            }
        },
    }
    let close = move || {
        // The rings stop first: a VMM that sees the socket close may reuse the guest's buffers.
        session.lock().unwrap_or_else(PoisonError::into_inner).close();
        let _ = shared_socket.shutdown(Shutdown::Both);
        let _ = thread.join();
    };
    Ok(spawn_blocking(close).await?)
}
