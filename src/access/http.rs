//! The API on a user's TCP connection.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;

use axum::Router;
use coppice_access::Visitor;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::Door;
use crate::api::{self, ApiError, Code};
use crate::host::{Host, REPLY_TIME_MAX};

const HEADER_BYTES_MAX: usize = 256 << 10;

#[derive(Clone)]
pub struct Api {
    host: Host,
    router: Router,
}

impl Api {
    pub fn new(host: Host) -> Self {
        let router = crate::server::router(host.clone(), Door::Tcp);
        Self { host, router }
    }

    /// The guard finds `visitor` among the extensions, and seats it.
    pub async fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        visitor: Arc<Visitor>,
    ) -> io::Result<()> {
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(visitor.clone());
            router.call(request)
        });
        let connection = builder().serve_connection(TokioIo::new(stream), service);
        drive(&self.host, connection.with_upgrades(), |it| it.graceful_shutdown()).await
    }

    /// Answers one request in plain text, without a look at it.
    pub async fn refuse_plain(stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let message = "this address needs TLS: use https://, and revoke a token that was just sent";
        let refusal = Router::new().fallback(async move || ApiError::new(Code::Invalid, message));
        let service = TowerToHyperService::new(refusal);
        let connection =
            builder().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connection.await.map_err(io::Error::other)
    }
}

/// Runs a connection. When the host stops, `wind_down` lets it finish its reply.
pub(super) async fn drive<C: Future<Output = hyper::Result<()>>>(
    host: &Host,
    connection: C,
    wind_down: impl FnOnce(Pin<&mut C>),
) -> io::Result<()> {
    let mut connection = pin!(connection);
    let outcome = match host.stopping().run_until_cancelled(connection.as_mut()).await {
        Some(outcome) => outcome,
        None => {
            wind_down(connection.as_mut());
            timeout(REPLY_TIME_MAX, connection).await?
        }
    };
    outcome.map_err(io::Error::other)
}

pub(super) fn builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(api::IDLE_TIME_MAX);
    builder.max_buf_size(HEADER_BYTES_MAX).max_header_size(HEADER_BYTES_MAX);
    builder
}
