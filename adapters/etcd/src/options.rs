//! Where etcd is, and how to prove who we are.

use std::path::{Path, PathBuf};

use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use url::{Host, Url};

use crate::EtcdError;

/// Has no `Debug`, because of the password.
#[derive(Clone)]
pub struct EtcdOptions {
    /// Members of one cluster. Without a scheme an endpoint is https, except on loopback when no
    /// certificate is given.
    pub endpoints: Vec<String>,
    /// Every key begins with it.
    pub key_prefix: String,
    /// A PEM file. Without it the system's authorities are trusted.
    pub ca: Option<PathBuf>,
    /// PEM files.
    pub certificate_and_key: Option<(PathBuf, PathBuf)>,
    pub user_and_password: Option<(String, String)>,
}

pub(crate) struct Member {
    pub(crate) endpoint: String,
    pub(crate) options: ConnectOptions,
}

impl EtcdOptions {
    pub fn new(endpoints: Vec<String>) -> Self {
        let key_prefix = "/coppice/".to_owned();
        Self { endpoints, key_prefix, ca: None, certificate_and_key: None, user_and_password: None }
    }

    /// At least one.
    pub(crate) fn members(&self) -> Result<Vec<Member>, EtcdError> {
        let mut plain = ConnectOptions::new().with_auto_token_refresh(true);
        if let Some((user, password)) = &self.user_and_password {
            plain = plain.with_user(user, password);
        }
        let secure = plain.clone().with_tls(self.tls()?);
        let mut members = Vec::new();
        for typed in self.endpoints.iter().map(|text| text.trim()).filter(|text| !text.is_empty()) {
            let endpoint = self.checked_endpoint(typed)?;
            let options = if endpoint.starts_with("https:") { &secure } else { &plain }.clone();
            members.push(Member { endpoint, options });
        }
        if members.is_empty() { Err(EtcdError::InvalidEndpoint) } else { Ok(members) }
    }

    fn tls(&self) -> Result<TlsOptions, EtcdError> {
        let tls = match &self.ca {
            Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        Ok(match &self.certificate_and_key {
            Some((certificate, key)) => {
                tls.identity(Identity::from_pem(read(certificate)?, read(key)?))
            }
            None => tls,
        })
    }

    fn checked_endpoint(&self, typed: &str) -> Result<String, EtcdError> {
        let has_scheme = typed.contains("://");
        let url = Url::parse(&format!("{}{typed}", if has_scheme { "" } else { "https://" }));
        let url = url.map_err(|_| EtcdError::InvalidEndpoint)?;
        let origin = url.origin().ascii_serialization();
        if !matches!(url.scheme(), "http" | "https") || url.as_str() != format!("{origin}/") {
            return Err(EtcdError::InvalidEndpoint);
        }
        let on_loopback = url.host().is_some_and(|host| match host {
            Host::Domain(name) => name == "localhost",
            Host::Ipv4(ip) => ip.is_loopback(),
            Host::Ipv6(ip) => ip.is_loopback(),
        });
        let has_certificates = self.ca.is_some() || self.certificate_and_key.is_some();
        match url.scheme() {
            "http" if !on_loopback => Err(EtcdError::Unencrypted(origin)),
            "http" if has_certificates => Err(EtcdError::UnusedCertificates(origin)),
            _ if !has_scheme && on_loopback && !has_certificates => {
                Ok(origin.replacen("https", "http", 1))
            }
            _ => Ok(origin),
        }
    }
}

fn read(path: &Path) -> Result<String, EtcdError> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| EtcdError::File { path: path.to_owned(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(typed: &str) -> Result<String, EtcdError> {
        Ok(EtcdOptions::new(vec![typed.into()]).members()?.remove(0).endpoint)
    }

    #[test]
    fn plain_http_is_for_loopback_only() {
        assert_eq!(endpoint(" localhost:2379 ").unwrap(), "http://localhost:2379");
        assert_eq!(endpoint("HTTP://[::1]:2379/").unwrap(), "http://[::1]:2379");
        assert_eq!(endpoint("etcd.example:2379").unwrap(), "https://etcd.example:2379");
        for typed in ["http://192.0.2.1:2379", "http://localhost.example"] {
            assert!(matches!(endpoint(typed), Err(EtcdError::Unencrypted(_))), "{typed}");
        }
        for typed in ["", "https://me:secret@localhost", "unix://a", "https://a/b", "a:b"] {
            assert!(matches!(endpoint(typed), Err(EtcdError::InvalidEndpoint)), "{typed}");
        }
    }
}
