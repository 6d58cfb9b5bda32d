//! Names of content, and the check that content has its name.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use super::ContainerError;

/// Only ever well formed, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest {
    kind: Kind,
    pub hex: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Sha256,
    Sha512,
}

impl Kind {
    fn name(self) -> &'static str {
        if self == Self::Sha256 { "sha256" } else { "sha512" }
    }

    fn algorithm(self) -> &'static Algorithm {
        if self == Self::Sha256 { &SHA256 } else { &SHA512 }
    }

    fn digest_of(self, bytes: &[u8]) -> Digest {
        Digest { kind: self, hex: hex::encode(aws_lc_rs::digest::digest(self.algorithm(), bytes)) }
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Kind::Sha256.digest_of(bytes)
    }

    /// Where an OCI layout keeps it.
    pub fn path(&self) -> String {
        format!("blobs/{}/{}", self.kind.name(), self.hex)
    }

    pub fn check(&self, bytes: &[u8]) -> Result<(), ContainerError> {
        self.must_be(self.kind.digest_of(bytes))
    }

    fn must_be(&self, found: Self) -> Result<(), ContainerError> {
        let expected = self.clone();
        if found == expected {
            Ok(())
        } else {
            Err(ContainerError::WrongDigest { expected, found })
        }
    }
}

impl FromStr for Digest {
    type Err = ContainerError;

    fn from_str(text: &str) -> Result<Self, ContainerError> {
        let parse = |kind: Kind| {
            let hex = text.strip_prefix(kind.name())?.strip_prefix(':')?;
            let is_hex = hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            (is_hex && hex.len() == 2 * kind.algorithm().output_len())
                .then(|| Self { kind, hex: hex.to_owned() })
        };
        let digest = parse(Kind::Sha256).or_else(|| parse(Kind::Sha512));
        digest.ok_or_else(|| ContainerError::NoDigest(text.to_owned()))
    }
}

impl TryFrom<String> for Digest {
    type Error = ContainerError;

    fn try_from(text: String) -> Result<Self, ContainerError> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.kind.name(), self.hex)
    }
}

/// A stream that should have a digest. Nothing read from it counts until [`Self::finish`] succeeds.
pub struct Checked<'a, R> {
    stream: R,
    expected: &'a Digest,
    context: Context,
    length: u64,
}

impl<'a, R: Read> Checked<'a, R> {
    pub fn new(stream: R, expected: &'a Digest) -> Self {
        Self { stream, expected, context: Context::new(expected.kind.algorithm()), length: 0 }
    }

    /// Reads what is left, and returns the whole length.
    pub fn finish(mut self) -> Result<u64, ContainerError> {
        let drained = io::copy(&mut self, &mut io::sink());
        drained.map_err(|error| ContainerError::Read(format!("layer {}", self.expected), error))?;
        let found = Digest { kind: self.expected.kind, hex: hex::encode(self.context.finish()) };
        self.expected.must_be(found).map(|()| self.length)
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.context.update(&buffer[..length]);
        self.length += length as u64;
        Ok(length)
    }
}
