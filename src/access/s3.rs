//! S3 on a user's TCP connection.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use coppice_access::Visitor;
use coppice_s3gw::{Body, Gateway, Options};
use hyper::Request;
use hyper::body::Incoming;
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
                let response = gateway.answer(request.map(Body::from), visitor).await;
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
