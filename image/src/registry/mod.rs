//! Pulls from a registry, by the OCI distribution protocol.

mod challenge;
mod credentials;
mod download;
mod error;
mod http;
mod login;
mod reference;

use std::cell::{Cell, RefCell};
use std::io::Read;

use reqwest::header::{ACCEPT, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};
use url::Url;

use self::download::Download;
pub use self::error::RegistryError;
use self::http::{Http, is_loopback};
pub use self::reference::Reference;
use crate::Result;
use crate::oci::documents::{self, Manifest};
use crate::oci::{Digest, Store, Stream};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MESSAGE_BYTES_MAX: u64 = 300;

/// One repository.
pub struct Registry {
    http: Http,
    reference: Reference,
    base: Url,
    authorization: RefCell<Option<String>>,
    has_credentials: Cell<bool>,
}

impl Registry {
    pub fn new(reference: Reference, plain_http: bool) -> Result<Self, RegistryError> {
        let at = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/", reference.host))
                .or(Err(RegistryError::Reference))
        };
        let (plain, secure) = (at("http")?, at("https")?);
        let http = Http::new(&secure)?;
        // A registry on this machine may do without TLS. One that has it calls this request bad.
        let answers_plainly = || {
            let probe = http.get(&plain, &HeaderMap::new(), None);
            probe.is_ok_and(|it| {
                it.status() != StatusCode::BAD_REQUEST && it.url().scheme() == "http"
            })
        };
        let base =
            if plain_http || (is_loopback(&plain) && answers_plainly()) { plain } else { secure };
        Ok(Self {
            http,
            reference,
            base,
            authorization: None.into(),
            has_credentials: false.into(),
        })
    }

    /// The manifest or index that the reference names.
    pub fn top(&self) -> Result<Manifest> {
        let Reference { tag, digest, .. } = &self.reference;
        let version = digest.as_ref().map_or_else(|| tag.clone(), Digest::to_string);
        let response = self.get(&format!("manifests/{version}"), 0)?;
        let claimed = response.headers().get("docker-content-digest");
        let claimed = claimed.and_then(|value| value.to_str().ok()?.parse().ok());
        let json = documents::read("manifest", self.http.body(response))?;
        let manifest: Manifest = documents::parse("manifest", &json)?;
        // The first schema's digest leaves out its signature, and that schema is refused later.
        if (manifest.config.is_some() || !manifest.manifests.is_empty())
            && let Some(expected) = digest.clone().or(claimed)
        {
            expected.check(&json)?;
        }
        Ok(manifest)
    }

    /// Asks for what is at `path` in the repository, from `offset` on.
    fn get(&self, path: &str, offset: u64) -> Result<Response, RegistryError> {
        let name = &self.reference.name;
        let url = self.base.join(&format!("{name}/{path}")).or(Err(RegistryError::Reference))?;
        let types = if path.starts_with("manifests/") { MANIFEST_TYPES } else { "*/*" };
        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(types))]);
        let range = HeaderValue::try_from(format!("bytes={offset}-")).ok().filter(|_| offset > 0);
        headers.extend(range.map(|range| (RANGE, range)));
        let send = || self.http.get(&url, &headers, self.authorization.borrow().as_deref());
        let mut response = send()?;
        // A token can expire between two layers. A challenge from a redirect's target is not answered.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            self.authorization.replace(Some(self.log_in(response.headers())?));
            response = send()?;
        }
        self.accept(response, &format!("{name}/{path}"))
    }

    fn accept(&self, response: Response, what: &str) -> Result<Response, RegistryError> {
        let host = response.url().authority().to_owned();
        match response.status().as_u16() {
            200..300 => Ok(response),
            401 | 403 => Err(self.refusal()),
            404 => Err(RegistryError::NotFound { host, what: what.to_owned() }),
            status => {
                let mut message = Vec::new();
                // The status alone will do.
                let _ = self.http.body(response).take(MESSAGE_BYTES_MAX).read_to_end(&mut message);
                let message = String::from_utf8_lossy(&message).trim().to_owned();
                Err(RegistryError::Status { host, status, message })
            }
        }
    }

    fn refusal(&self) -> RegistryError {
        let (host, name) = (self.reference.host.clone(), self.reference.name.clone());
        match self.has_credentials.get() {
            true => RegistryError::Refused { host, name },
            false => RegistryError::NeedsCredentials { host, name },
        }
    }
}

impl Store for Registry {
    fn blob(&self, digest: &Digest) -> Result<Stream<'_>> {
        Ok(Box::new(Download::start(self, format!("blobs/{digest}"))?))
    }

    fn manifest(&self, digest: &Digest) -> Result<Stream<'_>> {
        Ok(Box::new(Download::start(self, format!("manifests/{digest}"))?))
    }
}
