//! The answering end of one connection.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

use coppice_network::{Role, Service};
use rustls::ServerConnection;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use crate::PEER_PROTOCOL;
use crate::frame::{self, Frame};
use crate::secrets::names_role;

/// Frees the connection of a caller that vanished. A live one closes its idle connections sooner.
pub(crate) const SILENCE_MAX: Duration = Duration::from_secs(120);

/// Whether the other end has proved to be a host, and has asked for the peer protocol.
pub fn is_call_from_host(connection: &ServerConnection) -> bool {
    let certificate = connection.peer_certificates().and_then(<[_]>::first);
    !connection.is_handshaking()
        && connection.alpn_protocol() == Some(PEER_PROTOCOL)
        && certificate.is_some_and(|certificate| names_role(certificate, Role::Host))
}

/// Answers a host's calls until it leaves or `stop` is ready, and refuses anyone else.
///
/// Await it to its end: `stop` never interrupts the service, but dropping this future would.
pub async fn serve_calls(
    mut stream: TlsStream<impl AsyncRead + AsyncWrite + Unpin>,
    service: &dyn Service,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    if !is_call_from_host(stream.get_ref().1) {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "only a host may make calls"));
    }
    let mut stop = pin!(stop);
    while let Some(request) = while_connected(frame::read(&mut stream), &mut stop).await? {
        let reply = service.handle(request).await;
        if while_connected(Frame::new(&reply)?.write(&mut stream), &mut stop).await?.is_none() {
            break;
        }
    }
    Ok(())
}

/// Gives `None` if the connection ends in one of the ordinary ways.
async fn while_connected<T>(
    transfer: impl Future<Output = io::Result<T>>,
    stop: impl Future<Output = ()>,
) -> io::Result<Option<T>> {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    tokio::select! {
        biased;
        outcome = timeout(SILENCE_MAX, transfer) => match outcome? {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
                Ok(None)
            }
            outcome => outcome.map(Some),
        },
        () = stop => Ok(None),
    }
}
