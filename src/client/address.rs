use std::path::PathBuf;

use super::{Client, ClientError, Remote};

/// Where a host is.
#[derive(Clone)]
pub enum Address {
    Directory(PathBuf),
    Remote(Remote),
}

impl Address {
    pub async fn connect(&self) -> Result<Client, ClientError> {
        match self {
            Self::Directory(directory) => Client::connect(directory).await,
            Self::Remote(remote) => Client::connect_remote(remote.clone()).await,
        }
    }
}
