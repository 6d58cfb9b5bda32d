//! One role's certificate and key, checked and turned into TLS settings.

use std::io;
use std::path::Path;
use std::sync::Arc;

use coppice_network::Role;
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use crate::{CA_FILE, PEER_PROTOCOL, SecretsError};

/// The name in a certificate that proves the role.
pub(crate) fn role_name(role: Role) -> &'static str {
    match role {
        Role::Host => "host.coppice.invalid",
        Role::Node => "node.coppice.invalid",
    }
}

/// Of the certificate and of the key.
pub(crate) fn file_names(role: Role) -> (&'static str, &'static str) {
    match role {
        Role::Host => ("host.crt", "host.key"),
        Role::Node => ("node.crt", "node.key"),
    }
}

pub(crate) fn names_role(certificate: &CertificateDer, role: Role) -> bool {
    match (ParsedCertificate::try_from(certificate), ServerName::try_from(role_name(role))) {
        (Ok(certificate), Ok(name)) => verify_server_name(&certificate, &name).is_ok(),
        _ => false,
    }
}

/// What a process needs to prove its role and to check its peers'.
#[derive(Clone)]
pub struct Secrets {
    server: Arc<ServerConfig>,
    pub(crate) client: Arc<ClientConfig>,
}

impl Secrets {
    /// Reads `ca.crt` and the role's own certificate and key, and no other file.
    pub fn load(directory: &Path, role: Role) -> Result<Self, SecretsError> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let (certificate_file, key_file) = file_names(role);
        let [ca_path, path, key_path] =
            [CA_FILE, certificate_file, key_file].map(|name| directory.join(name));

        let mut roots = RootCertStore::empty();
        roots.add(read_pem(&ca_path)?).map_err(|_| SecretsError::Malformed(ca_path.clone()))?;
        let certificate: CertificateDer = read_pem(&path)?;
        let algorithms = provider.signature_verification_algorithms.all;
        let verified = ParsedCertificate::try_from(&certificate).and_then(|parsed| {
            let now = UnixTime::now();
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], now, algorithms)
        });
        verified.map_err(|error| explain(&error, &path))?;
        if !names_role(&certificate, role) {
            return Err(SecretsError::WrongRole(path));
        }
        let key: PrivateKeyDer = read_pem(&key_path)?;
        let identity = CertifiedKey::from_der(vec![certificate], key, &provider)
            .map_err(|error| explain(&error, &key_path))?;
        let identity = Arc::new(SingleCertAndKey::from(identity));

        let roots = Arc::new(roots);
        let callers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let (callers, protocols) = match role {
            Role::Host => (callers.allow_unauthenticated(), &[PEER_PROTOCOL, b"http/1.1"][..]),
            Role::Node => (callers, &[PEER_PROTOCOL][..]),
        };
        let callers = callers.build().map_err(|_| SecretsError::Malformed(ca_path))?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(callers)
            .with_cert_resolver(identity.clone());
        server.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        server.send_tls13_tickets = 0;

        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_cert_resolver(identity);
        client.alpn_protocols = vec![PEER_PROTOCOL.to_vec()];
        client.resumption = Resumption::disabled();
        Ok(Self { server: Arc::new(server), client: Arc::new(client) })
    }

    /// A host's settings also admit users, who bring no certificate and ask for HTTP/1.1 or for no
    /// protocol at all. [`is_call_from_host`](crate::is_call_from_host) tells the two apart.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }
}

fn read_pem<T: PemObject>(path: &Path) -> Result<T, SecretsError> {
    let bytes = std::fs::read(path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => SecretsError::Missing(path.to_owned()),
        _ => SecretsError::File { path: path.to_owned(), cause },
    })?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    T::from_pem_slice(text).map_err(|_| SecretsError::Malformed(path.to_owned()))
}

fn explain(error: &rustls::Error, path: &Path) -> SecretsError {
    use CertificateError::{BadSignature, ExpiredContext, NotValidYetContext, UnknownIssuer};
    use rustls::Error::{InconsistentKeys, InvalidCertificate};
    let path = path.to_owned();
    match error {
        InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. }) => {
            SecretsError::Expired(path)
        }
        InvalidCertificate(UnknownIssuer | BadSignature) => SecretsError::Foreign(path),
        InconsistentKeys(_) => SecretsError::WrongKey(path),
        _ => SecretsError::Malformed(path),
    }
}
