//! A node's listener. Each host's connection gets a thread, which reads a request, syncs the disk
//! and replies with no hand-off.

use std::future::pending;
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use coppice_network::Service;
use coppice_runtime::blocking::permit_inline;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::socket::Socket;
use crate::{SOCKET_BUFFER_BYTES, Secrets, is_call_from_host, serve_calls};

const THREADS_MAX: usize = 4096;
/// Further connections wait in the listener's backlog.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);
/// Accepting fails when descriptors run out, which takes a while to pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it stops it too, without waiting.
pub struct NodeServer {
    running: watch::Sender<()>,
    task: JoinHandle<()>,
}

struct Shared {
    acceptor: TlsAcceptor,
    service: Arc<dyn Service>,
    threads: Semaphore,
    running: watch::Receiver<()>,
}

impl NodeServer {
    /// Call it inside the process's tokio runtime.
    pub fn start(listener: TcpListener, secrets: &Secrets, service: Arc<dyn Service>) -> Self {
        let running = watch::Sender::new(());
        let shared = Shared {
            acceptor: secrets.server_config().into(),
            service,
            threads: Semaphore::new(THREADS_MAX),
            running: running.subscribe(),
        };
        Self { running, task: tokio::spawn(Arc::new(shared).listen(listener)) }
    }

    /// Ends all connections, and returns when no request is running and the service is dropped.
    pub async fn stop(self) {
        drop(self.running);
        if let Err(error) = self.task.await {
            tracing::error!(%error, "the node's listener failed");
        }
    }
}

impl Shared {
    async fn stopped(&self) {
        // Nothing is ever sent, so this ends when the sender is dropped.
        self.running.clone().changed().await.ok();
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        let (handshakes, mut connections) =
            (Arc::new(Semaphore::new(HANDSHAKES_MAX)), JoinSet::new());
        let accepting = async {
            while let Ok(turn) = handshakes.clone().acquire_owned().await {
                match listener.accept().await {
                    Ok((socket, peer)) => {
                        let shared = self.clone();
                        connections.spawn(async move {
                            if let Err(error) = shared.serve(socket, turn).await {
                                tracing::warn!(%peer, %error, "closed a connection");
                            }
                        });
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
                while connections.try_join_next().is_some() {}
            }
        };
        tokio::select! {
            () = accepting => {}
            () = self.stopped() => {}
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }

    async fn serve(&self, socket: TcpStream, turn: OwnedSemaphorePermit) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let socket = BufReader::with_capacity(SOCKET_BUFFER_BYTES, Socket::Polled(socket));
        let mut stream = tokio::select! {
            stream = timeout(HANDSHAKE_TIME_MAX, self.acceptor.accept(socket)) => stream??,
            () = self.stopped() => return Ok(()),
        };
        drop(turn);
        if !is_call_from_host(stream.get_ref().1) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let _thread = self.threads.try_acquire().map_err(|_| {
            io::Error::other(format!("a node serves at most {THREADS_MAX} connections"))
        })?;
        let socket = stream.get_mut().0.get_mut().make_blocking()?;
        let (service, runtime) = (self.service.clone(), Handle::current());
        let (report, mut ended) = oneshot::channel();
        std::thread::Builder::new().name("node-peer".into()).spawn(move || {
            permit_inline(true);
            let outcome = runtime.block_on(serve_calls(stream, &*service, pending()));
            drop(service);
            report.send(outcome).ok();
        })?;
        let outcome = tokio::select! {
            outcome = &mut ended => outcome,
            () = self.stopped() => {
                // It fails only if the peer has already gone.
                socket.shutdown(Shutdown::Both).ok();
                ended.await
            }
        };
        outcome.map_err(|_| io::Error::other("the service panicked"))?
    }
}
