//! The `--monitor` port. Doc comments on options are help text.

use std::io;
use std::path::PathBuf;

use axum::Router;
use axum::extract::State;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use clap::Args;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Monitor;
use crate::access::Certificates;
use crate::daemon::{self, ServeError};
use crate::host::{Listener, Opened};

const TOKEN_BYTES_MIN: usize = 16;
const HEADER_BYTES_MAX: usize = 16 << 10;

#[derive(Args)]
pub struct MonitorOptions {
    /// Serve /metrics, /healthz and /readyz on this TCP address
    #[arg(long, value_name = "ADDR", requires = "monitor_token_file")]
    monitor: Option<String>,
    /// Holds the bearer token for /metrics, which opens nothing else. `openssl rand -hex 32` makes one
    #[arg(long, value_name = "FILE", requires = "monitor")]
    monitor_token_file: Option<PathBuf>,
}

#[derive(Clone)]
struct Port {
    monitor: Monitor,
    /// Hashes are compared in constant time.
    token: blake3::Hash,
}

impl MonitorOptions {
    pub async fn start(&self, certificates: &Certificates) -> Result<Monitor, ServeError> {
        let listener = Listener::bind(self.monitor.as_deref(), certificates).await?;
        let monitor =
            Monitor { address: listener.as_ref().map(Listener::address), ..Monitor::default() };
        let Some((listener, path)) = listener.zip(self.monitor_token_file.as_ref()) else {
            return Ok(monitor);
        };
        let token = daemon::read_secret(path)?.trim().to_owned();
        if token.len() < TOKEN_BYTES_MIN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ServeError::MonitorToken(path.clone(), TOKEN_BYTES_MIN));
        }
        let router = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get(liveness))
            .route("/readyz", get(readiness))
            .fallback(async || (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n"))
            .with_state(Port { monitor: monitor.clone(), token: blake3::hash(token.as_bytes()) });
        tokio::spawn(listener.serve_briefly(move |opened| serve(opened, router.clone())));
        Ok(monitor)
    }
}

async fn serve(opened: Opened, router: Router) -> io::Result<()> {
    match opened {
        Opened::Tls(stream) => exchange(*stream, router).await,
        Opened::Plain(socket) => exchange(socket, router).await,
        Opened::Refused(socket) => {
            let refusal = (StatusCode::BAD_REQUEST, "this address needs TLS: use https://\n");
            exchange(socket, Router::new().fallback(async move || refusal)).await
        }
    }
}

async fn exchange(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> io::Result<()> {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(HEADER_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    connection.await.map_err(io::Error::other)
}

impl Port {
    fn admits(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer")
                && blake3::hash(token.trim().as_bytes()) == self.token
        })
    }

    /// Without the token, a caller learns one bit.
    fn verdict(&self, headers: &HeaderMap, trouble: Option<&str>) -> (StatusCode, String) {
        let Some(trouble) = trouble else { return (StatusCode::OK, "ok\n".into()) };
        let cause = if self.admits(headers) { format!(": {trouble}") } else { String::new() };
        (StatusCode::SERVICE_UNAVAILABLE, format!("not ok{cause}\n"))
    }
}

async fn liveness(State(port): State<Port>, headers: HeaderMap) -> impl IntoResponse {
    port.verdict(&headers, port.monitor.fault())
}

async fn readiness(State(port): State<Port>, headers: HeaderMap) -> impl IntoResponse {
    port.verdict(&headers, port.monitor.hindrance())
}

async fn metrics(State(port): State<Port>, headers: HeaderMap) -> Response {
    if !port.admits(&headers) {
        let advice = "send `Authorization: Bearer TOKEN`, with the token in --monitor-token-file\n";
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], advice).into_response();
    }
    match port.monitor.metrics().await.into_text() {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
