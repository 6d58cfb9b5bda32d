use coppice_catalog::CatalogError;
use coppice_volume::{VolumeError, VolumeName};

use crate::TokenId;

/// No message repeats a secret, or depends on whether another volume exists.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AccessError {
    #[error(
        "the token is wrong or revoked, has expired, or its volume is deleted: get another with \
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
    #[error(
        "this token descends from {} others, so it can make no more: have an admin make a new one \
         with `coppice token create`",
        crate::tokens::MAKERS_MAX
    )]
    TooManyMakers,
    #[error("the host has too many connections on this port: try again, or use another host")]
    PortFull,
    #[error(transparent)]
    Volume(#[from] VolumeError),
}

impl From<CatalogError> for AccessError {
    fn from(error: CatalogError) -> Self {
        Self::Volume(error.into())
    }
}
