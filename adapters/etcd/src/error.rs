use std::error::Error;
use std::io;
use std::path::PathBuf;

use coppice_catalog::CatalogError;
use tonic::Code;

/// No variant holds a secret, or an endpoint as it was typed, which might contain one.
#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("each etcd endpoint must look like https://HOST:2379, with no user, password or path")]
    InvalidEndpoint,
    #[error("{0} is not encrypted: use https, or an address on loopback")]
    Unencrypted(String),
    #[error("{0} is plain http, but certificates for etcd were given: use https")]
    UnusedCertificates(String),
    #[error("cannot read {path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("etcd at {0} did not answer in time: check that most of its members are running")]
    TimedOut(String),
    #[error("cannot connect to etcd at {endpoint}: {cause}")]
    NotConnected { endpoint: String, cause: String },
    #[error("a request to etcd at {endpoint} failed: {cause}")]
    Failed { endpoint: String, cause: String },
    #[error(
        "etcd is full: compact and defragment it or raise its --quota-backend-bytes, then run \
         `etcdctl alarm disarm`"
    )]
    Full,
    #[error("etcd discarded its history during a scan: compact it less often")]
    Compacted,
}

impl EtcdError {
    pub(crate) fn from_client(error: &etcd_client::Error, endpoint: &str) -> Self {
        let endpoint = endpoint.to_owned();
        let etcd_client::Error::GRpcStatus(status) = error else {
            let cause = match error {
                etcd_client::Error::TransportError(error) => root_cause(error),
                other => other.to_string(),
            };
            return Self::Failed { endpoint, cause };
        };
        let cause = status.source().map_or_else(|| status.message().to_owned(), root_cause);
        match status.code() {
            Code::ResourceExhausted if cause.contains("database space exceeded") => Self::Full,
            Code::OutOfRange if cause.contains("has been compacted") => Self::Compacted,
            _ if causes(status).any(<dyn Error>::is::<tonic::ConnectError>) => {
                Self::NotConnected { endpoint, cause }
            }
            _ => Self::Failed { endpoint, cause },
        }
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl From<EtcdError> for CatalogError {
    /// Even a full etcd is `Unavailable`: it may apply the transaction that fills it, and then
    /// report the error.
    fn from(error: EtcdError) -> Self {
        Self::unavailable(error)
    }
}
