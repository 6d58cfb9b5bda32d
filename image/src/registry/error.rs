use std::error::Error;
use std::path::PathBuf;

/// No message holds a credential or a URL, whose query may be one.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(
        "that is no image reference: write docker://[HOST[:PORT]/]NAME[:TAG][@DIGEST], with the \
         name in lowercase and no password"
    )]
    Reference,
    #[error("cannot reach {host}: {cause}")]
    Unreachable { host: String, cause: String },
    #[error(
        "{host} wants credentials for {name}, or does not have it: run `docker login`, or set \
         COPPICE_REGISTRY_USERNAME and COPPICE_REGISTRY_PASSWORD"
    )]
    NeedsCredentials { host: String, name: String },
    #[error(
        "{host} refused the credentials for {name}, or does not have it: check the name, or log \
         in again"
    )]
    Refused { host: String, name: String },
    #[error("{host} does not have {what}: check the name and the tag")]
    NotFound { host: String, what: String },
    #[error("{host} answered {status} {message:?}: try again later")]
    Status { host: String, status: u16, message: String },
    #[error("{host} does not act as a registry should: {cause}")]
    Protocol { host: String, cause: &'static str },
    #[error("cannot use the credentials in {0:?} ({1}): mend the file, or log in again")]
    ConfigFile(PathBuf, String),
    #[error("cannot get credentials from {0:?} ({1}): install it, or take it out of config.json")]
    Helper(String, String),
    #[error("set both COPPICE_REGISTRY_USERNAME and COPPICE_REGISTRY_PASSWORD, or neither")]
    HalfLogin,
}

impl RegistryError {
    pub(super) fn unreachable(host: &str, error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let mut cause = causes.last().map(ToString::to_string).unwrap_or_default();
        if cause.contains("certificate") {
            cause += "; name a private authority in SSL_CERT_FILE";
        } else if cause.contains("corrupt message") {
            cause += "; give --plain-http if it has no TLS";
        }
        Self::Unreachable { host: host.to_owned(), cause }
    }
}
