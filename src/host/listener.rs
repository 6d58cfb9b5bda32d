//! The TCP ports: `--listen`, which other hosts and users share, `--nbd` and `--s3`.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coppice_access::{Lobby, Visitor};
use coppice_nbd::Tls;
use coppice_tls::{is_call_from_host, serve_calls};
use rustix::net::sockopt;
use rustls::server::Acceptor;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::Host;
use crate::access::{self, Api, Certificates, S3, is_loopback};
use crate::cluster;
use crate::daemon::ServeError;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);
const BRIEF_CONNECTIONS_MAX: usize = 256;
/// Accepting fails while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A peer that has vanished is dropped after this much silence and as many probes, this far apart.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;
/// A client that takes none of its download for this long gives up its buffers.
const S3_STALL_MILLIS_MAX: u32 = 120_000;
/// The first byte of TLS. No HTTP request begins with it.
const TLS_HANDSHAKE_RECORD: u8 = 22;

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    certificates: Certificates,
}

impl Listener {
    pub async fn bind(
        typed: Option<&str>,
        certificates: &Certificates,
    ) -> Result<Option<Self>, ServeError> {
        let Some(typed) = typed else { return Ok(None) };
        let socket = cluster::bind(typed).await?;
        let address = socket.local_addr()?;
        if certificates.for_users.is_none() && !is_loopback(address) {
            return Err(ServeError::NeedsCertificate(typed.to_owned()));
        }
        Ok(Some(Self { socket, address, certificates: certificates.clone() }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns when the host is told to stop.
    pub async fn serve_api(self, host: Host) {
        let (api, served) = (Api::new(host.clone()), host.clone());
        let serve = move |opened, visitor: Arc<Visitor>| {
            let (host, api) = (served.clone(), api.clone());
            async move {
                match opened {
                    Opened::Tls(stream) if is_call_from_host(stream.get_ref().1) => {
                        visitor.welcome_peer();
                        serve_calls(*stream, host.engine(), host.stopping().cancelled()).await
                    }
                    Opened::Tls(stream) => api.serve(*stream, visitor).await,
                    Opened::Plain(socket) => api.serve(socket, visitor).await,
                    Opened::Refused(socket) => Api::refuse_plain(socket).await,
                }
            }
        };
        self.serve_http(&host, serve).await;
    }

    /// Returns when the host is told to stop.
    pub async fn serve_s3(self, host: Host, options: coppice_s3gw::Options) {
        let s3 = S3::new(host.clone(), &options);
        let serve = move |opened, visitor: Arc<Visitor>| {
            let s3 = s3.clone();
            async move {
                let limit =
                    |socket: &TcpStream| sockopt::set_tcp_user_timeout(socket, S3_STALL_MILLIS_MAX);
                match opened {
                    Opened::Tls(stream) => {
                        limit(stream.get_ref().0.get_ref())?;
                        s3.serve(*stream, visitor).await
                    }
                    Opened::Plain(socket) => {
                        limit(&socket)?;
                        s3.serve(socket, visitor).await
                    }
                    Opened::Refused(socket) => s3.refuse_plain(socket).await,
                }
            }
        };
        self.serve_http(&host, serve).await;
    }

    async fn serve_http<F: Future<Output = io::Result<()>> + Send>(
        &self,
        host: &Host,
        serve: impl Fn(Opened, Arc<Visitor>) -> F + Clone + Send + 'static,
    ) {
        let allows_plain = is_loopback(self.address);
        let handshake = move |socket, visitor: Visitor| {
            let (host, serve, certificates, visitor) =
                (host.clone(), serve.clone(), self.certificates.clone(), Arc::new(visitor));
            let served = visitor.clone();
            let visit = async move {
                let opening = timeout(HANDSHAKE_TIME_MAX, open(socket, certificates, allows_plain));
                let Some(opened) = host.stopping().run_until_cancelled(opening).await else {
                    return Ok(());
                };
                match opened?? {
                    refused @ Opened::Refused(_) => {
                        timeout(HANDSHAKE_TIME_MAX, serve(refused, served)).await?
                    }
                    opened => serve(opened, served).await,
                }
            };
            async move {
                tokio::select! {
                    biased;
                    outcome = visit => outcome,
                    () = visitor.dismissed() => Err(io::Error::other("it has no valid token")),
                }
            }
        };
        host.stopping().run_until_cancelled(self.keep_accepting(host, handshake)).await;
    }

    /// Returns when the host is told to stop.
    pub async fn serve_nbd(self, host: Host) {
        let tls = match self.certificates.for_users.clone() {
            None => Tls::Unavailable,
            Some(config) if is_loopback(self.address) => Tls::Offered(config),
            Some(config) => Tls::Required(config),
        };
        let serve = |socket, visitor| access::serve_nbd(host.clone(), socket, tls.clone(), visitor);
        host.stopping().run_until_cancelled(self.keep_accepting(&host, serve)).await;
    }

    /// For connections that need no longer than a handshake. The oldest makes room for a new one, so
    /// that idle clients cannot keep a probe out.
    pub async fn serve_briefly<F: Future<Output = io::Result<()>> + Send>(
        self,
        serve: impl Fn(Opened) -> F + Clone + Send + 'static,
    ) {
        let (allows_plain, mut visits) = (is_loopback(self.address), VecDeque::new());
        loop {
            let (socket, _) = self.accept().await;
            visits.retain(|visit: &JoinHandle<_>| !visit.is_finished());
            if visits.len() >= BRIEF_CONNECTIONS_MAX {
                visits.pop_front().inspect(|oldest| oldest.abort());
            }
            let (serve, certificates) = (serve.clone(), self.certificates.clone());
            let visit = async move {
                let opened = open(socket, certificates, allows_plain).await?;
                serve(opened).await
            };
            visits.push_back(tokio::spawn(timeout(HANDSHAKE_TIME_MAX, visit)));
        }
    }

    async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(ACCEPT_PAUSE).await;
        }
    }

    async fn keep_accepting<F: Future<Output = io::Result<()>> + Send + 'static>(
        &self,
        host: &Host,
        serve: impl Fn(TcpStream, Visitor) -> F,
    ) {
        let lobby = Lobby::new(host.tokens().clone(), host.engine().quotas());
        loop {
            let (socket, peer) = self.accept().await;
            let visitor = lobby.enter(peer.ip()).await;
            let served = tune(&socket).map(|()| serve(socket, visitor));
            host.tasks().spawn(async move {
                if let Err(error) = async { served?.await }.await {
                    tracing::debug!(%peer, %error, "a connection failed");
                }
            });
        }
    }
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(socket, KEEPALIVE_PROBES)?;
    socket.set_nodelay(true)
}

pub enum Opened {
    Tls(Box<TlsStream<BufReader<TcpStream>>>),
    Plain(TcpStream),
    /// In plain text, where that is not allowed.
    Refused(TcpStream),
}

async fn open(
    socket: TcpStream,
    certificates: Certificates,
    allows_plain: bool,
) -> io::Result<Opened> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    match first {
        [TLS_HANDSHAKE_RECORD] => {
            let start =
                LazyConfigAcceptor::new(Acceptor::default(), BufReader::new(socket)).await?;
            let config = certificates.choose(&start.client_hello());
            let config = config.ok_or_else(|| io::Error::other("this host has no certificate"))?;
            Ok(Opened::Tls(Box::new(start.into_stream(config).await?)))
        }
        _ if allows_plain => Ok(Opened::Plain(socket)),
        _ => Ok(Opened::Refused(socket)),
    }
}
