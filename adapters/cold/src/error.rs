use std::error::Error;
use std::io::{self, ErrorKind};

use object_store::client::{HttpError, HttpErrorKind};

use crate::MACHINE_ROLE_SWITCH;

#[derive(Debug, thiserror::Error)]
pub enum ColdError {
    /// The URL is not repeated, as it may hold a secret.
    #[error(
        "a cold store looks like s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or \
         file:///DIRECTORY, with its credentials and endpoint in the environment"
    )]
    InvalidUrl,
    #[error(
        "no credentials for the cold store: set {0}, or set {MACHINE_ROLE_SWITCH}=1 to use this \
         machine's role"
    )]
    NoCredentials(&'static str),
    #[error("the cold store {0} is not a directory: make it or mount it first")]
    NoDirectory(std::path::PathBuf),
    #[error("cannot set up the cold store: {0}")]
    Settings(#[from] object_store::Error),
    #[error(
        "cannot write, read, list and delete in the cold store {url}: check that it exists, and \
         the credentials, region and endpoint ({cause})"
    )]
    NoAccess { url: String, cause: io::Error },
}

/// `TimedOut` for a stall, and `ConnectionAborted` for a failed connection or a server's error.
pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionAborted)
}

pub(crate) fn to_io(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let kind = match (&error, cause::<HttpError>(&error), cause::<io::Error>(&error)) {
        (NotFound { .. }, ..) => ErrorKind::NotFound,
        (PermissionDenied { .. } | Unauthenticated { .. }, ..) => ErrorKind::PermissionDenied,
        (_, Some(http), _) if http.kind() == HttpErrorKind::Timeout => ErrorKind::TimedOut,
        (_, None, Some(local)) => local.kind(),
        _ => ErrorKind::ConnectionAborted,
    };
    io::Error::new(kind, error)
}

pub(crate) fn cause<T: Error + 'static>(error: &object_store::Error) -> Option<&T> {
    std::iter::successors(error.source(), |error| (*error).source())
        .find_map(<dyn Error>::downcast_ref)
}
