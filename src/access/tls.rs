//! Which certificate a host shows. Doc comments on options are help text.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use coppice_network::Role;
use coppice_tls::{PEER_PROTOCOL, Secrets};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::ClientHello;

use super::pem;
use crate::daemon::ServeError;

#[derive(Args)]
pub struct TlsOptions {
    /// The certificate chain to show to users and scrapers [default: host.crt or node.crt in the secrets]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Certificates {
    for_hosts: Option<Arc<ServerConfig>>,
    pub for_users: Option<Arc<ServerConfig>>,
}

impl Certificates {
    pub fn load(options: &TlsOptions, secrets: Option<&Path>) -> Result<Self, ServeError> {
        let secrets = secrets.map(|directory| Secrets::load(directory, Role::Host)).transpose()?;
        let for_hosts = secrets.map(|secrets| secrets.server_config());
        let for_users = match options.tls_cert.as_deref().zip(options.tls_key.as_deref()) {
            Some((chain, key)) => Some(load_own(chain, key)?),
            None => for_hosts.clone(),
        };
        Ok(Self { for_hosts, for_users })
    }

    /// For a node's `--monitor`, whose callers bring no certificate.
    pub fn of_node(options: &TlsOptions, secrets: &Path) -> Result<Self, ServeError> {
        let given = options.tls_cert.clone().zip(options.tls_key.clone());
        let (chain, key) = given.unwrap_or((secrets.join("node.crt"), secrets.join("node.key")));
        Ok(Self { for_hosts: None, for_users: Some(load_own(&chain, &key)?) })
    }

    pub fn choose(&self, hello: &ClientHello<'_>) -> Option<Arc<ServerConfig>> {
        let is_host = hello.alpn().into_iter().flatten().any(|name| name == PEER_PROTOCOL);
        if is_host { &self.for_hosts } else { &self.for_users }.clone()
    }
}

fn load_own(chain: &Path, key: &Path) -> Result<Arc<ServerConfig>, ServeError> {
    let unusable = |error| ServeError::Certificate(chain.to_owned(), error);
    let (chain, mut keys) = (pem::read(chain, "certificate")?, pem::read(key, "private key")?);
    let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(unusable)?;
    let config = builder.with_no_client_auth().with_single_cert(chain, keys.remove(0));
    Ok(Arc::new(config.map_err(unusable)?))
}

/// Whether a token may travel to this address in plain text.
pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
