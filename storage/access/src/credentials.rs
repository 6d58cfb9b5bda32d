//! How a token and its keys are spelled.

use std::fmt;
use std::str::FromStr;

use coppice_catalog::Key;
use hex::FromHex;
use serde::{Deserialize, Serialize};

use crate::AccessError;

const TOKEN_PREFIX: &str = "coppice_";
const ACCESS_KEY_PREFIX: &str = "COPP";

/// Names a token, and is no secret. It is random, so that it says nothing of other tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TokenId(pub(crate) u64);

impl fmt::Display for TokenId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for TokenId {
    type Err = AccessError;

    fn from_str(text: &str) -> Result<Self, AccessError> {
        let bytes = FromHex::from_hex(text.trim()).map_err(|_| AccessError::MalformedId)?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

impl TryFrom<String> for TokenId {
    type Error = AccessError;

    fn try_from(text: String) -> Result<Self, AccessError> {
        text.parse()
    }
}

impl From<TokenId> for String {
    fn from(id: TokenId) -> Self {
        id.to_string()
    }
}

impl Key for TokenId {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        u64::read(bytes).map(Self)
    }
}

/// Text that cannot reach a log by accident.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

/// What a token's holder presents: `token` as a bearer token, or the two keys to sign S3 requests.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    pub token: Secret,
    pub access_key_id: String,
    pub secret_access_key: Secret,
}

/// A token's two secrets. Neither gives the other away, and they compare in constant time.
pub(crate) struct Proofs {
    pub bearer: blake3::Hash,
    pub signing: blake3::Hash,
}

impl Credentials {
    pub(crate) fn new(id: TokenId, proofs: &Proofs) -> Self {
        Self {
            token: Secret(format!("{TOKEN_PREFIX}{id}_{}", proofs.bearer)),
            access_key_id: format!("{ACCESS_KEY_PREFIX}{id}").to_ascii_uppercase(),
            // The length of the keys that S3 clients are used to.
            secret_access_key: Secret(hex::encode(&proofs.signing.as_bytes()[..20])),
        }
    }
}

pub(crate) fn parse_token(token: &str) -> Option<(TokenId, blake3::Hash)> {
    let (id, bearer) = token.trim().strip_prefix(TOKEN_PREFIX)?.split_once('_')?;
    Some((id.parse().ok()?, bearer.parse().ok()?))
}

pub(crate) fn parse_access_key_id(access_key_id: &str) -> Option<TokenId> {
    access_key_id.strip_prefix(ACCESS_KEY_PREFIX)?.parse().ok()
}
