//! The client of a host's API, on one connection.

mod address;
mod remote;
mod streams;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, HeaderValue, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::address::Address;
pub use self::remote::{Remote, RemoteError};
pub use self::streams::{Diff, Export, Piece};
use crate::api::frames::FrameError;
use crate::api::{self, ApiError, Description, ErrorBody, Label, Reference, VolumeName};
use crate::socket;

pub const NO_BODY: Option<&()> = None;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no host answers in {0} ({1}): start one with `coppice serve`, \
         or name its directory with --data or COPPICE_DATA"
    )]
    NoHost(PathBuf, io::Error),
    #[error("only its owner may use the host in {0}: run the command as that user")]
    Forbidden(PathBuf),
    #[error(
        "lost the connection to the host ({0}): see its log, and `coppice list` for the outcome"
    )]
    Connection(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "cannot understand the host's reply ({0}): use the same version of coppice as the host"
    )]
    Reply(String),
    #[error("cannot form the request: {0}")]
    Request(String),
    #[error(transparent)]
    Frames(#[from] FrameError),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl From<hyper::Error> for ClientError {
    fn from(error: hyper::Error) -> Self {
        Self::Connection(error.into())
    }
}

type Result<T> = std::result::Result<T, ClientError>;

pub struct Client {
    sender: SendRequest<Body>,
    /// With the time of the last request.
    remote: Option<(Remote, Instant)>,
}

impl Client {
    /// Connects to the host that serves `directory`.
    pub async fn connect(directory: &Path) -> Result<Self> {
        let open = || {
            let stream = socket::connect(&directory.join(api::SOCKET_NAME))?;
            socket::widen(&stream);
            stream.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(stream)
        };
        let stream = open().map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => ClientError::Forbidden(directory.to_owned()),
            _ => ClientError::NoHost(directory.to_owned(), error),
        })?;
        Ok(Self { sender: speak_http(stream).await?, remote: None })
    }

    pub async fn connect_remote(remote: Remote) -> Result<Self> {
        Ok(Self { sender: remote.dial().await?, remote: Some((remote, Instant::now())) })
    }

    /// Sends any request. A reply with an error status becomes an error.
    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        request.headers_mut().insert(HOST, HeaderValue::from_static("coppice"));
        if let Some((remote, last_used)) = &mut self.remote {
            request.headers_mut().insert(HOST, remote.authority.clone());
            request.headers_mut().insert(AUTHORIZATION, remote.authorization.clone());
            // An import can take longer to prepare than the host keeps an idle connection.
            if self.sender.is_closed() || last_used.elapsed() > api::IDLE_TIME_MAX / 2 {
                self.sender = remote.dial().await?;
            }
            *last_used = Instant::now();
        }
        self.sender.ready().await?;
        let response = self.sender.send_request(request).await?;
        if response.status().is_client_error() || response.status().is_server_error() {
            return Err(read_json::<ErrorBody>(response).await?.error.into());
        }
        Ok(response)
    }

    /// Turns the connection into one for another protocol.
    pub async fn upgrade(mut self, path: &str, protocol: &str) -> Result<Upgraded> {
        let request = Request::get(path).header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        let response = self.send(request.body(Body::empty()).map_err(bad_request)?).await?;
        Ok(hyper::upgrade::on(response).await?)
    }

    /// Sends JSON, or nothing, and receives JSON.
    pub async fn call<Reply: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<Reply> {
        let json = body.map(serde_json::to_vec).transpose().map_err(bad_request)?;
        let request = request(method, path, "application/json", json.unwrap_or_default().into())?;
        read_json(self.send(request).await?).await
    }

    async fn post<Reply: DeserializeOwned>(
        &mut self,
        path: &str,
        body: impl Serialize,
    ) -> Result<Reply> {
        self.call(Method::POST, path, Some(&body)).await
    }

    pub async fn create(&mut self, request: api::CreateRequest) -> Result<Description> {
        self.post("/v1/volumes", request).await
    }

    pub async fn checkpoint(&mut self, volume: &VolumeName, label: Label) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/checkpoints"), api::LabelRequest { label }).await
    }

    pub async fn branch(&mut self, from: &Reference, name: VolumeName) -> Result<Description> {
        self.post(&format!("/v1/volumes/{from}/branches"), api::BranchRequest { name }).await
    }

    /// Describes the checkpoint that keeps the state left behind.
    pub async fn restore(&mut self, volume: &VolumeName, label: Label) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/restore"), api::LabelRequest { label }).await
    }

    pub async fn resize(&mut self, volume: &VolumeName, size_bytes: u64) -> Result<Description> {
        self.post(&format!("/v1/volumes/{volume}/resize"), api::SizeRequest { size_bytes }).await
    }

    pub async fn delete(
        &mut self,
        reference: &Reference,
        request: api::DeleteRequest,
    ) -> Result<api::Deleted> {
        let query = query(request)?;
        self.call(Method::DELETE, &format!("/v1/volumes/{reference}?{query}"), NO_BODY).await
    }

    pub async fn list(&mut self) -> Result<Vec<api::Volume>> {
        self.call(Method::GET, "/v1/volumes", NO_BODY).await
    }

    pub async fn info(&mut self, reference: &Reference) -> Result<api::Info> {
        self.call(Method::GET, &format!("/v1/volumes/{reference}"), NO_BODY).await
    }

    pub async fn attach(
        &mut self,
        reference: &Reference,
        request: api::AttachRequest,
    ) -> Result<api::Attachment> {
        self.post(&format!("/v1/volumes/{reference}/attachments"), request).await
    }

    pub async fn detach(
        &mut self,
        reference: &Reference,
        socket: Option<PathBuf>,
    ) -> Result<Vec<api::Attachment>> {
        let query = query(api::DetachRequest { socket })?;
        let path = format!("/v1/volumes/{reference}/attachments?{query}");
        self.call(Method::DELETE, &path, NO_BODY).await
    }

    pub async fn status(&mut self) -> Result<api::Status> {
        self.call(Method::GET, "/v1/status", NO_BODY).await
    }

    pub async fn set_draining(&mut self, node: String, is_draining: bool) -> Result<api::Draining> {
        self.post("/v1/drain", api::Draining { node, is_draining }).await
    }

    pub async fn gc(&mut self) -> Result<api::GcReport> {
        self.call(Method::POST, "/v1/gc", NO_BODY).await
    }

    pub async fn fsck(&mut self) -> Result<api::FsckReport> {
        self.call(Method::POST, "/v1/fsck", NO_BODY).await
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Its errors reach the request that they concern.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn request(method: Method, path: &str, content_type: &str, body: Body) -> Result<Request<Body>> {
    let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
    request.body(body).map_err(bad_request)
}

fn query(parameters: impl Serialize) -> Result<String> {
    serde_urlencoded::to_string(parameters).map_err(bad_request)
}

fn bad_request(error: impl ToString) -> ClientError {
    ClientError::Request(error.to_string())
}

fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| ClientError::Reply(error.to_string()))
}

async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    parse_json(&response.into_body().collect().await?.to_bytes())
}
