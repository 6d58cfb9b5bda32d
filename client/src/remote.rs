//! A host on TCP.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderValue;
use rustix::net::sockopt;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Host, Url};

use crate::ClientError;
use crate::address::{Sender, speak_http};
use crate::pem::{self, PemError};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(15);

/// No message repeats a variable that may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("COPPICE_URL must be https://HOST:PORT, with nothing after it and no password in it")]
    Url,
    #[error("COPPICE_URL needs COPPICE_TOKEN: set it to the token from `coppice token create`")]
    Token,
    #[error(
        "{0} is not on loopback, so the token would cross a network in plain text: use https://"
    )]
    Unencrypted(String),
    #[error("COPPICE_CA: {0}")]
    Authority(#[from] PemError),
    #[error("no host answers at {0} ({1}): check COPPICE_URL, and the host's --listen")]
    NoHost(String, io::Error),
    #[error(
        "TLS with {0} failed ({1}): check that the host has a certificate for that name, and name \
         its authority with COPPICE_CA"
    )]
    Tls(String, io::Error),
}

/// A host on TCP, and the token to show it.
#[derive(Clone)]
pub struct Remote {
    /// Without brackets.
    name: String,
    port: u16,
    tls: Option<TlsConnector>,
    silence_max: Option<Duration>,
    pub(crate) authority: HeaderValue,
    pub(crate) authorization: HeaderValue,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    let value = value.to_string_lossy().trim_start_matches('\u{feff}').trim().to_owned();
    (!value.is_empty()).then_some(value)
}

impl Remote {
    /// From COPPICE_URL, COPPICE_TOKEN and COPPICE_CA. `None` without the first.
    pub fn from_environment() -> Result<Option<Self>, RemoteError> {
        let Some(url) = variable("COPPICE_URL") else { return Ok(None) };
        let token = variable("COPPICE_TOKEN").unwrap_or_default();
        Self::new(&url, &token, variable("COPPICE_CA").as_deref().map(Path::new)).map(Some)
    }

    /// `url` is `https://HOST:PORT`, or `http://` on loopback. `authorities` is a PEM file of those
    /// to trust, in place of the system's.
    pub fn new(url: &str, token: &str, authorities: Option<&Path>) -> Result<Self, RemoteError> {
        let (url, is_secure) = parse(url)?;
        let host = url.host_str().ok_or(RemoteError::Url)?;
        let port = url.port_or_known_default().ok_or(RemoteError::Url)?;
        let token =
            Some(token.trim()).filter(|token| !token.is_empty()).ok_or(RemoteError::Token)?;
        let authorization = HeaderValue::try_from(format!("Bearer {token}"));
        let mut authorization = authorization.map_err(|_| RemoteError::Token)?;
        authorization.set_sensitive(true);
        Ok(Self {
            name: host.trim_matches(['[', ']']).to_owned(),
            port,
            silence_max: None,
            tls: is_secure.then(|| connector(authorities)).transpose()?,
            authority: format!("{host}:{port}").try_into().map_err(|_| RemoteError::Url)?,
            authorization,
        })
    }

    /// Its connections end when the network has acknowledged nothing for this long.
    pub fn with_silence_max(self, silence_max: Duration) -> Self {
        Self { silence_max: Some(silence_max), ..self }
    }

    /// Another host of the same cluster, at `HOST:PORT`. Plain text still stays on loopback.
    pub fn sibling(&self, address: &str) -> Option<Self> {
        let (host, port) = address.rsplit_once(':')?;
        let (name, port) = (host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?);
        Some(Self { name, port, authority: address.try_into().ok()?, ..self.clone() })
    }

    pub(crate) async fn dial(&self) -> Result<Sender, ClientError> {
        let dialled = tokio::time::timeout(CONNECT_TIME_MAX, self.dial_patiently()).await;
        dialled.map_err(|late| RemoteError::NoHost(self.place(), late.into()))?
    }

    async fn dial_patiently(&self) -> Result<Sender, ClientError> {
        let no_host = |error| RemoteError::NoHost(self.place(), error);
        let socket = TcpStream::connect((&*self.name, self.port)).await.map_err(no_host)?;
        socket.set_nodelay(true).map_err(no_host)?;
        if let Some(silence_max) = self.silence_max {
            let watch = || {
                sockopt::set_socket_keepalive(&socket, true)?;
                sockopt::set_tcp_keepidle(&socket, silence_max / 2)?;
                sockopt::set_tcp_keepintvl(&socket, silence_max / 4)?;
                sockopt::set_tcp_user_timeout(&socket, silence_max.as_millis() as u32)
            };
            watch().map_err(|errno| no_host(errno.into()))?;
        }
        match &self.tls {
            Some(tls) => {
                let name = ServerName::try_from(self.name.clone()).map_err(|_| RemoteError::Url)?;
                let stream = tls.connect(name, BufReader::new(socket)).await;
                speak_http(stream.map_err(|error| RemoteError::Tls(self.place(), error))?).await
            }
            None if is_loopback(socket.peer_addr().map_err(no_host)?.ip()) => {
                speak_http(socket).await
            }
            // A resolver may send even `localhost` elsewhere.
            None => Err(RemoteError::Unencrypted(self.place()).into()),
        }
    }

    fn place(&self) -> String {
        String::from_utf8_lossy(self.authority.as_bytes()).into_owned()
    }
}

/// The URL, and whether to use TLS. Without a scheme that is everywhere but on loopback.
fn parse(typed: &str) -> Result<(Url, bool), RemoteError> {
    let has_scheme = typed.contains("://");
    let url = Url::parse(&format!("{}{typed}", if has_scheme { "" } else { "https://" }));
    let url = url.map_err(|_| RemoteError::Url)?;
    let origin = url.origin().ascii_serialization();
    let is_local = match url.host().ok_or(RemoteError::Url)? {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(ip) => is_loopback(ip.into()),
        Host::Ipv6(ip) => is_loopback(ip.into()),
    };
    match url.scheme() {
        _ if url.as_str() != format!("{origin}/") => Err(RemoteError::Url),
        "https" => Ok((url, has_scheme || !is_local)),
        "http" if is_local => Ok((url, false)),
        "http" => Err(RemoteError::Unencrypted(origin)),
        _ => Err(RemoteError::Url),
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn connector(authorities: Option<&Path>) -> Result<TlsConnector, RemoteError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(path) => pem::read(path, "certificate")?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|why| RemoteError::Tls("any host".into(), io::Error::other(why)))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_is_for_loopback_only() {
        let is_secure = |typed| parse(typed).map(|(_, is_secure)| is_secure);
        for typed in ["127.0.0.1:7", "HTTP://localhost:7/", "http://[::1]:7"] {
            assert!(!is_secure(typed).unwrap(), "{typed}");
        }
        for typed in ["host.example:7", "https://localhost:7", "192.0.2.1"] {
            assert!(is_secure(typed).unwrap(), "{typed}");
        }
        for typed in ["http://192.0.2.1:7", "http://localhost.example", "http://0.0.0.0:7"] {
            assert!(matches!(is_secure(typed), Err(RemoteError::Unencrypted(_))), "{typed}");
        }
        for typed in ["http://localhost@a.example", "https://a/b", "ftp://a", "a:b", "https://"] {
            assert!(matches!(is_secure(typed), Err(RemoteError::Url)), "{typed}");
        }
    }
}
