use std::io;

use super::Digest;

/// Text from an image is shown quoted, so that it cannot drive a terminal.
#[derive(Debug, thiserror::Error)]
pub enum ContainerError {
    #[error(
        "wrong digest: what should be {expected} is {found}, so the image is damaged or was \
         tampered with; fetch or build it again"
    )]
    WrongDigest { expected: Digest, found: Digest },
    #[error(
        "wrong size: what has the digest {digest} should be {size_bytes} bytes, so the image is \
         damaged or was tampered with; fetch or build it again"
    )]
    WrongSize { digest: Digest, size_bytes: u64 },
    #[error("{0:?} is no digest: it must be sha256: or sha512: and lowercase hexadecimal digits")]
    NoDigest(String),
    #[error("cannot read the image's {0}: {1}")]
    Read(String, #[source] io::Error),
    #[error("the image's {what} is malformed ({cause}): fetch or build it again")]
    Malformed { what: String, cause: String },
    #[error(
        "this is no image with a root file system, but an artifact or an image in Docker's retired \
         first schema: name another, or push it again with a current tool"
    )]
    NoRoot,
    #[error("the source holds several images: write SOURCE:TAG, with one of {0:?}")]
    SeveralImages(Vec<String>),
    #[error("the source has no image {wanted:?}: its tags are {tags:?}")]
    NoSuchTag { wanted: String, tags: Vec<String> },
    #[error("the source holds no image: save or copy one into it first")]
    NoImage,
    #[error("the image is not for {wanted}: give --platform with one of {offered:?}")]
    OtherPlatform { wanted: String, offered: Vec<String> },
    #[error("{0:?} is no platform: write it as linux/amd64 or linux/arm/v7")]
    NoPlatform(String),
}

impl ContainerError {
    pub(super) fn malformed(what: &str, cause: impl ToString) -> Self {
        Self::Malformed { what: what.to_owned(), cause: cause.to_string() }
    }
}
