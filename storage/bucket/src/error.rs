use coppice_catalog::CatalogError;
use coppice_files::FilesError;
use coppice_posix::{Refusal, Stop};
use coppice_volume::{Reference, VolumeError, VolumeName};

use crate::store::StoreError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BucketError {
    #[error(transparent)]
    Files(#[from] FilesError),
    /// The URL is not repeated, as it may hold a secret.
    #[error("a bucket looks like s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX")]
    InvalidUrl,
    #[error("{0}")]
    Settings(StoreError),
    #[error("cannot {action} {url}: {cause} (check the network and the endpoint)")]
    Unavailable { action: &'static str, url: String, cause: String },
    #[error(
        "cannot {action} {url}: {cause} (check that the bucket exists, and the credentials, which \
         `coppice credentials` replaces)"
    )]
    Refused { action: &'static str, url: String, cause: String },
    #[error("{0} was changed or deleted by someone else, and the bucket keeps no old versions")]
    Changed(String),
    #[error(
        "{0} was changed here in part, and the object that held the rest has been replaced by \
         someone else: copy out what was written, then delete the file"
    )]
    Stranded(String),
    #[error("{0} is too long for a key, which has at most 1,024 bytes: rename it")]
    KeyTooLong(String),
    #[error("a file or object under {0} keeps changing while it is written back: try again")]
    Restless(String),
    #[error("{0} is not a volume that was made with --bucket")]
    NoBucket(Reference),
    #[error("{0} is a branch, which never writes to the bucket nor follows it")]
    Branch(Reference),
    #[error(
        "the bucket lacks {files} changes of {name}: run `coppice sync {name}` first, or lose \
         them with --discard-pending"
    )]
    Behind { name: VolumeName, files: u64 },
    #[error("{0} follows its bucket, so it cannot be restored: branch the checkpoint instead")]
    Restore(VolumeName),
    #[error("{0} holds old objects that branches still read, and goes with the last of them")]
    Keeper(VolumeName),
    #[error("{0} comes from a bucket, so only `coppice delete` deletes it")]
    ThroughGateway(VolumeName),
    #[error("the settings of this volume's bucket are missing or damaged")]
    NoSettings,
}

impl From<VolumeError> for BucketError {
    fn from(error: VolumeError) -> Self {
        Self::Files(error.into())
    }
}

impl From<CatalogError> for BucketError {
    fn from(error: CatalogError) -> Self {
        VolumeError::from(error).into()
    }
}

impl From<Stop<VolumeError>> for BucketError {
    fn from(stop: Stop<VolumeError>) -> Self {
        Self::Files(stop.into())
    }
}

impl From<BucketError> for FilesError {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Files(error) => error,
            BucketError::Changed(_) => Self::Refused(Refusal::ObjectChanged),
            _ => Self::Refused(Refusal::BucketFailed),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, BucketError>;
