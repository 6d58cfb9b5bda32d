use std::io;
use std::path::PathBuf;

use coppice_client::ClientError;

#[derive(Debug, thiserror::Error)]
pub enum MountCommandError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Volume(#[from] coppice_mount::MountError),
    #[error(transparent)]
    Fuse(#[from] coppice_fuse::Error),
    /// What the process that was to serve the mount has said.
    #[error("{0}")]
    Process(String),
    #[error("no volume is mounted on {0}: `findmnt -t fuse.coppice` lists those that are")]
    NotMounted(PathBuf),
    #[error("cannot look at {0}: {1}")]
    Place(PathBuf, io::Error),
    #[error(
        "{0} stays mounted, as its changes cannot be made durable ({1}): try again when the host is \
         back, or add --force to give them up"
    )]
    NotDurable(PathBuf, String),
    #[error("{0} is unmounted, but changes that were not synced may be lost: {1}")]
    Lost(PathBuf, String),
    #[error("{0} has just been replaced by another volume: try again")]
    Replaced(crate::api::Reference),
    #[error("cannot serve a mount: {0}")]
    System(#[from] io::Error),
}
