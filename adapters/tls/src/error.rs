use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum SecretsError {
    #[error("{0} already exists, and secrets are never overwritten: choose an empty directory")]
    Exists(PathBuf),
    #[error("{0} is missing: copy it from the directory that `coppice cluster init` made")]
    Missing(PathBuf),
    #[error("{0} is damaged or not a PEM file of the right kind: copy it again")]
    Malformed(PathBuf),
    #[error("{0} was not issued by the ca.crt beside it: copy both from the same cluster")]
    Foreign(PathBuf),
    #[error("{0} is not a certificate for this role: copy the file of that name again")]
    WrongRole(PathBuf),
    #[error("{0} is not the key of the certificate beside it: copy both from the same cluster")]
    WrongKey(PathBuf),
    #[error("{0} has expired or is not valid yet: check this machine's clock, or replace it")]
    Expired(PathBuf),
    #[error("{0:?} cannot name a host: give a DNS name or an IP address, without a port")]
    InvalidName(String),
    #[error("cannot use {path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}
