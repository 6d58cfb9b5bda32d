use std::io;
use std::path::PathBuf;

use crate::RemoteError;
use crate::api::frames::FrameError;
use crate::api::{Code, Failure};

/// Why a call failed. After [`Self::Connection`] a change may still have been made.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no host answers in {0} ({1}): start one with `coppice serve`, \
         or name its directory with --data or COPPICE_DATA"
    )]
    NoHost(PathBuf, io::Error),
    #[error("only its owner may use the host in {0}: run the command as that user")]
    Forbidden(PathBuf),
    #[error(
        "lost the connection to the host ({0}): see its log, and `coppice list` for the outcome"
    )]
    Connection(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "cannot understand the host's reply ({0}): use the same version of coppice as the host"
    )]
    Reply(String),
    #[error("cannot form the request: {0}")]
    Request(String),
    #[error(transparent)]
    Frames(#[from] FrameError),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    /// The host's own answer.
    #[error(transparent)]
    Api(#[from] Failure),
}

impl ClientError {
    /// The stable code, if the host answered.
    pub fn code(&self) -> Option<Code> {
        self.failure().map(|failure| failure.code)
    }

    /// What the host said, if it answered.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Api(failure) | Self::Frames(FrameError::Sender(failure)) => Some(failure),
            _ => None,
        }
    }
}

impl From<hyper::Error> for ClientError {
    fn from(error: hyper::Error) -> Self {
        Self::Connection(error.into())
    }
}

pub(crate) type Result<T> = std::result::Result<T, ClientError>;
