//! The JSON of an image, as far as a root needs it. OCI's and Docker's second schema agree on that.

use std::collections::BTreeMap;
use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::{ContainerError, Digest, Platform};

const DOCUMENT_BYTES_MAX: u64 = 16 << 20;

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    pub annotations: BTreeMap<String, String>,
}

/// An index has `manifests`, and an image the other two. Media types are often left out.
#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default, deserialize_with = "or_default")]
    pub manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    pub config: Process,
    pub rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
pub struct RootFs {
    /// The digest of each layer, decompressed.
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

/// How the image's commands expect to be run. Written out, this is what the guest agent reads.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all(deserialize = "PascalCase"))]
pub struct Process {
    #[serde(deserialize_with = "or_default")]
    env: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default")]
    user: String,
}

/// An item of the `manifest.json` that `docker save` writes. It names files of the archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    #[serde(default, deserialize_with = "or_default")]
    pub repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<String>,
}

/// Go writes `null` for what is empty.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

pub fn read(what: &str, stream: impl Read) -> Result<Vec<u8>, ContainerError> {
    let mut bytes = Vec::new();
    let length = stream.take(DOCUMENT_BYTES_MAX + 1).read_to_end(&mut bytes);
    if length.map_err(|error| ContainerError::Read(what.into(), error))? as u64 > DOCUMENT_BYTES_MAX
    {
        return Err(ContainerError::malformed(what, "it is over 16 MiB"));
    }
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, ContainerError> {
    from_json(json).map_err(|error| ContainerError::malformed(what, error))
}

/// Some editors begin a file with a byte order mark.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))
}

impl Descriptor {
    pub fn read(&self, what: &str, stream: impl Read) -> Result<Vec<u8>, ContainerError> {
        let bytes = read(what, stream)?;
        self.digest.check(&bytes)?;
        self.check_size(bytes.len() as u64).map(|()| bytes)
    }

    pub fn check_size(&self, length: u64) -> Result<(), ContainerError> {
        let wrong =
            ContainerError::WrongSize { digest: self.digest.clone(), size_bytes: self.size };
        if length == self.size { Ok(()) } else { Err(wrong) }
    }
}
