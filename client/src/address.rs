use std::io;
use std::path::{Path, PathBuf};

use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::client::Body;
use crate::error::Result;
use crate::{Client, ClientError, Remote, api, socket};

pub(crate) type Sender = http1::SendRequest<Body>;

/// Where a host is.
#[derive(Clone)]
pub enum Address {
    /// Its data directory, on this machine.
    Directory(PathBuf),
    Remote(Remote),
}

impl Address {
    pub async fn connect(&self) -> Result<Client> {
        Client::open(self.clone()).await
    }

    pub(crate) async fn dial(&self) -> Result<Sender> {
        match self {
            Self::Directory(directory) => dial_socket(directory).await,
            Self::Remote(remote) => remote.dial().await,
        }
    }
}

async fn dial_socket(directory: &Path) -> Result<Sender> {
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
    speak_http(stream).await
}

pub(crate) async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Sender> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Its errors reach the request that they concern.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
