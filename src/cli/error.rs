use std::io;
use std::path::PathBuf;

use coppice_client::{ClientError, RemoteError};

use crate::api::frames::FrameError;
use crate::api::{Code, Reference};
use crate::daemon::ServeError;
use crate::mount::MountCommandError;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error(transparent)]
    Bucket(#[from] coppice_bucket::BucketError),
    #[error(transparent)]
    Credentials(#[from] coppice_buckets::EnvironmentError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Serve(#[from] ServeError),
    #[error(transparent)]
    Config(#[from] crate::config::ConfigError),
    #[error(transparent)]
    Mount(#[from] MountCommandError),
    #[error(transparent)]
    Image(#[from] coppice_image::Error),
    #[error(transparent)]
    Name(#[from] coppice_engine::NameError),
    #[error(transparent)]
    Sandbox(#[from] coppice_vm::Error),
    #[error("the command printed over {0}, so it was killed: run it without --json")]
    CaptureFull(String),
    #[error("there is no directory to keep data in: give --data or set COPPICE_DATA")]
    NoDataDirectory,
    #[error("{0} is a volume: name one of its checkpoints, as {0}@LABEL")]
    NotCheckpoint(Reference),
    #[error("{0} is not a regular file: export to a file, or attach the volume and use nbdcopy")]
    NotRegularFile(PathBuf),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
    #[error(
        "that VMM cannot use this attachment: give --file or --vhost-user, with a path that has no \
         quotes or brackets"
    )]
    NoDrive,
    #[error("interrupted: nothing was written")]
    Interrupted,
    #[error("fsck found {0} problem(s): restore or delete the volumes that it names")]
    Problems(usize),
    #[error(
        "{0} segment(s) are still under a former key: check that every host is up and has the \
         master key, and run this again"
    )]
    OldSegments(u64),
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
    #[error("the system refused a resource that the command needs: {0}")]
    System(io::Error),
}

impl CliError {
    /// For scripts: the API's code, or else `unreachable` or `local`.
    pub fn code(&self) -> &'static str {
        let error = match self {
            Self::Client(error) | Self::Mount(MountCommandError::Client(error)) => error,
            Self::Problems(_) => return Code::Damaged.name(),
            Self::Name(_) | Self::NotCheckpoint(_) => return Code::Invalid.name(),
            _ => return "local",
        };
        match error {
            ClientError::NoHost(..)
            | ClientError::Connection(_)
            | ClientError::Frames(FrameError::Cut(_))
            | ClientError::Remote(RemoteError::NoHost(..) | RemoteError::Tls(..)) => "unreachable",
            ClientError::Forbidden(_) => Code::Forbidden.name(),
            _ => error.code().map_or("local", Code::name),
        }
    }

    pub fn is_closed_output(&self) -> bool {
        matches!(self, Self::Output(error) if error.kind() == io::ErrorKind::BrokenPipe)
    }
}
