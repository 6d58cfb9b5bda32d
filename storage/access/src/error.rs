use coppice_catalog::CatalogError;
use coppice_volume::{VolumeError, VolumeName};

use crate::TokenId;

/// No message repeats a secret, or depends on whether another volume exists.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AccessError {
    #[error(
        "the token is wrong or revoked, or its volume is deleted: get another with \
         `coppice token create`"
    )]
    Unauthenticated,
    #[error("this needs an admin token: get one with `coppice token create --admin`")]
    NeedsAdmin,
    #[error("the token reaches only `{0}` and its checkpoints: use another token")]
    OtherVolume(VolumeName),
    #[error("the token is read-only: use one that was made without --read-only")]
    ReadOnly,
    #[error("a token's id is 16 hexadecimal digits: `coppice token list` shows them")]
    MalformedId,
    #[error("there is no token {0}: `coppice token list` shows what exists")]
    NoSuchToken(TokenId),
    #[error(transparent)]
    Volume(#[from] VolumeError),
}

impl From<CatalogError> for AccessError {
    fn from(error: CatalogError) -> Self {
        Self::Volume(error.into())
    }
}
