//! The `--listen` port, which other hosts and users share.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coppice_network::Role;
use coppice_tls::{Secrets, is_call_from_host, serve_calls};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::{Host, ServeOptions};
use crate::cluster;
use crate::daemon::ServeError;

/// Further connections wait in the kernel's queue.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);
/// Accepting fails while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: TlsAcceptor,
}

impl Listener {
    pub async fn bind(options: &ServeOptions) -> Result<Option<Self>, ServeError> {
        let (Some(listen), Some(secrets)) = (&options.listen, &options.secrets) else {
            return Ok(None);
        };
        let tls = Secrets::load(secrets, Role::Host)?.server_config().into();
        let socket = cluster::bind(listen).await?;
        Ok(Some(Self { address: socket.local_addr()?, socket, tls }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns when the host is told to stop.
    pub async fn serve(self, host: Host) {
        host.stopping().run_until_cancelled(self.keep_accepting(&host)).await;
    }

    async fn keep_accepting(&self, host: &Host) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
        while let Ok(turn) = handshakes.clone().acquire_owned().await {
            match self.socket.accept().await {
                Ok((socket, peer)) => {
                    let served = serve_connection(host.clone(), self.tls.clone(), socket, turn);
                    host.tasks().spawn(async move {
                        if let Err(error) = served.await {
                            tracing::debug!(%peer, %error, "a connection failed");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

async fn serve_connection(
    host: Host,
    tls: TlsAcceptor,
    socket: TcpStream,
    turn: OwnedSemaphorePermit,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let handshake = timeout(HANDSHAKE_TIME_MAX, tls.accept(BufReader::new(socket)));
    let Some(stream) = host.stopping().run_until_cancelled(handshake).await else { return Ok(()) };
    let stream = stream??;
    drop(turn);
    if is_call_from_host(stream.get_ref().1) {
        serve_calls(stream, host.engine(), host.stopping().cancelled()).await
    } else {
        serve_user(host, stream).await
    }
}

/// Takes every connection that is not another host's.
async fn serve_user(_: Host, _: TlsStream<BufReader<TcpStream>>) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::PermissionDenied, "only a host may connect"))
}
