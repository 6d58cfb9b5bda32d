//! S3 on a user's TCP connection.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use coppice_access::Visitor;
use coppice_s3gw::{Body, Gateway, Options};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy, sink};
use tokio::time::timeout;

use super::http::{builder, drive};
use crate::host::Host;

/// Closing on a client that is still sending a refused body would keep it from reading why.
const LINGER_TIME_MAX: Duration = Duration::from_secs(5);
/// Each item of user metadata is one.
const HEADERS_MAX: usize = 256;

/// A body of unknown length never counts as read.
fn count_unread(request: Request<Incoming>) -> (Request<Body>, impl Fn() -> u64) {
    let unread = Arc::new(AtomicU64::new(request.body().size_hint().exact().unwrap_or(u64::MAX)));
    let counter = unread.clone();
    let count = move |frame: &Frame<Bytes>| {
        counter.fetch_sub(frame.data_ref().map_or(0, Bytes::len) as u64, Ordering::Relaxed);
    };
    let request = request.map(|body| Body::http_body(body.inspect_frame(count)));
    (request, move || unread.load(Ordering::Relaxed))
}

#[derive(Clone)]
pub struct S3 {
    host: Host,
    gateway: Arc<Gateway>,
}

impl S3 {
    pub fn new(host: Host, options: &Options) -> Self {
        let gateway = Gateway::new(host.engine().clone(), host.tokens().clone(), options).into();
        Self { host, gateway }
    }

    pub async fn serve(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send,
        visitor: Arc<Visitor>,
    ) -> io::Result<()> {
        let service = service_fn(|request: Request<Incoming>| {
            let (gateway, visitor) = (self.gateway.clone(), visitor.clone());
            async move {
                let end = crate::monitor::measure_s3(&request);
                let (request, unread_bytes) = count_unread(request);
                let mut response = gateway.answer(request, visitor).await;
                if !response.status().is_success() && unread_bytes() > 0 {
                    // hyper is about to close it unannounced, under the client's next request.
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                end(&response);
                Ok::<_, Infallible>(response)
            }
        });
        let connection =
            builder().max_headers(HEADERS_MAX).serve_connection(TokioIo::new(&mut stream), service);
        drive(&self.host, connection, |it| it.graceful_shutdown()).await?;
        let mut nowhere = sink();
        let lingering = timeout(LINGER_TIME_MAX, copy(&mut stream, &mut nowhere));
        self.host.stopping().run_until_cancelled(lingering).await;
        Ok(())
    }

    /// Answers one request in plain text, without a look at it.
    pub async fn refuse_plain(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let service = service_fn(|_| async { Ok::<_, Infallible>(Gateway::refuse_plain()) });
        let connection =
            builder().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connection.await.map_err(io::Error::other)
    }
}
