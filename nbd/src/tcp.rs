//! Clients on TCP. The handshake runs on the caller's task, so a stranger costs no thread.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;

use coppice_device::BlockDevice;
use coppice_runtime::Budget;
use rustls::{ServerConfig, ServerConnection};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::Timeouts;
use crate::connection::transmit;
use crate::error::ConnectionError;
use crate::protocol::{
    Export, Features, GREETING, GuardedNegotiation, Next, OPTION_HEADER_BYTES, OptionHeader,
    Screened, TlsState,
};
use crate::server::Service;
use crate::tls::TlsStream;
use crate::worker::Worker;

/// Stock clients send under ten, and each may cost a look at the catalog.
const OPTIONS_MAX: usize = 32;

#[derive(Clone)]
pub enum Tls {
    Unavailable,
    Offered(Arc<ServerConfig>),
    Required(Arc<ServerConfig>),
}

/// An export that one client may use.
pub struct Offer {
    /// For the client and the log, so without any credential.
    pub name: String,
    pub size_bytes: u64,
    pub is_read_only: bool,
    /// Whether other connections under the same export name see the same data.
    pub is_shared: bool,
}

/// Decides what one client gets.
pub trait Exports: Send {
    /// `will_use` is false if the client only asks about the export. The client is told the error.
    /// The future is always run to its end, and after a success with `will_use` no call follows.
    fn find(
        &mut self,
        name: &str,
        will_use: bool,
    ) -> impl Future<Output = Result<Offer, String>> + Send;
}

/// A client that has chosen the export that was last found with `will_use`.
pub struct Ready {
    socket: TcpStream,
    session: Option<ServerConnection>,
    features: Features,
}

/// Takes a client through the handshake. `None` if it leaves, fails or is too slow, or if `stop`
/// is ready while the client is waited for.
pub async fn greet(
    socket: TcpStream,
    tls: &Tls,
    exports: &mut impl Exports,
    stop: impl Future<Output = ()> + Send,
) -> Option<Ready> {
    let at = Instant::now() + Timeouts::default().handshake;
    let outcome = shake_hands(socket, tls, exports, &mut Deadline { at, stop: pin!(stop) }).await;
    outcome.inspect_err(|why| tracing::debug!("an NBD handshake failed: {why}")).ok()?
}

async fn shake_hands(
    mut socket: TcpStream,
    tls: &Tls,
    exports: &mut impl Exports,
    deadline: &mut Deadline<'_>,
) -> Result<Option<Ready>, ConnectionError> {
    let (state, config) = match tls {
        Tls::Unavailable => (TlsState::Unavailable, None),
        Tls::Offered(config) => (TlsState::Offered, Some(config.clone())),
        Tls::Required(config) => (TlsState::Required, Some(config.clone())),
    };
    deadline.send(&mut socket, GREETING).await?;
    let flags = deadline.bound(socket.read_u32()).await?.to_be_bytes();
    let mut negotiation = GuardedNegotiation::new(flags, state)?;
    let config = match (haggle(&mut socket, &mut negotiation, exports, deadline).await?, config) {
        (Ending::Agreed(features), _) => {
            return Ok(Some(Ready { socket, session: None, features }));
        }
        (Ending::StartTls, Some(config)) => config,
        _ => return Ok(None),
    };
    let mut stream = deadline.bound(TlsAcceptor::from(config).accept(socket)).await?;
    let ending = haggle(&mut stream, &mut negotiation, exports, deadline).await?;
    let Ending::Agreed(features) = ending else {
        return deadline.bound(stream.shutdown()).await.map(|()| None);
    };
    let (socket, session) = stream.into_inner();
    Ok(Some(Ready { socket, session: Some(session), features }))
}

enum Ending {
    Agreed(Features),
    StartTls,
    Close,
}

/// Reads no byte beyond the last option, so nothing sent in plain text is taken as sent under TLS.
async fn haggle(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    negotiation: &mut GuardedNegotiation,
    exports: &mut impl Exports,
    deadline: &mut Deadline<'_>,
) -> Result<Ending, ConnectionError> {
    for _ in 0..OPTIONS_MAX {
        let mut header = [0; OPTION_HEADER_BYTES];
        deadline.bound(stream.read_exact(&mut header)).await?;
        let OptionHeader { option, data_bytes } = OptionHeader::parse(&header)?;
        let mut data = vec![0; data_bytes as usize];
        deadline.bound(stream.read_exact(&mut data)).await?;
        let (answer, next) = match negotiation.screen(option, &data)? {
            Screened::Answer(answer, next) => (answer, next),
            Screened::StartTls(answer) => {
                return deadline.send(stream, &answer).await.map(|()| Ending::StartTls);
            }
            Screened::Find { name, will_use } => {
                match exports.find(&String::from_utf8_lossy(name), will_use).await {
                    Ok(Offer { name, size_bytes, is_read_only, is_shared }) => {
                        let export = Export { name: &name, size_bytes, is_read_only };
                        negotiation.grant(option, &data, export, is_shared)?
                    }
                    Err(why) => negotiation.refuse(option, why),
                }
            }
        };
        deadline.send(stream, &answer).await?;
        match next {
            Next::Option => {}
            Next::Transmission(features) => return Ok(Ending::Agreed(features)),
            Next::Close => break,
        }
    }
    Ok(Ending::Close)
}

/// Bounds only the waits for the client. Do not use it again after an error.
struct Deadline<'a> {
    at: Instant,
    stop: Pin<&'a mut (dyn Future<Output = ()> + Send)>,
}

impl Deadline<'_> {
    async fn bound<T>(
        &mut self,
        transfer: impl Future<Output = io::Result<T>>,
    ) -> Result<T, ConnectionError> {
        tokio::select! {
            done = timeout_at(self.at, transfer) => {
                Ok(done.map_err(|_| ConnectionError::SlowHandshake)??)
            }
            () = &mut self.stop => Err(ConnectionError::Stopping),
        }
    }

    async fn send(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        bytes: &[u8],
    ) -> Result<(), ConnectionError> {
        self.bound(stream.write_all(bytes)).await?;
        self.bound(stream.flush()).await
    }
}

impl Ready {
    /// Serves `device` on a thread until the client leaves or `stop` is ready. Returns when no
    /// request is running and the device is dropped.
    pub async fn serve<D: BlockDevice>(
        self,
        name: &str,
        device: Arc<D>,
        buffers: Budget,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let (name, timeouts) = (name.to_owned(), Timeouts::default());
        let service = Arc::new(Service { name, device, buffers, timeouts });
        let (socket, features) = (self.socket.into_std()?, self.features);
        let mut worker = match self.session {
            None => Worker::spawn(socket, service, move |link, it| transmit(link, it, features)),
            Some(session) => {
                let stream = TlsStream::new(socket, session);
                Worker::spawn(stream, service, move |link, it| transmit(link, it, features))
            }
        }?;
        tokio::select! {
            () = worker.ended() => return Ok(()),
            () = stop => worker.ask_to_stop(),
        }
        worker.ended().await;
        Ok(())
    }
}
