//! Content-MD5 and the `x-amz-checksum-` family.

use coppice_objects::{Algorithm, Checksum, Part};
use crc_fast::{CrcAlgorithm, checksum_combine};
use hyper::HeaderMap;
use s3s::crypto::{Checksum as _, Md5, Sha1, Sha256};

use crate::Result;
use crate::error::{fault, invalid_request, not_implemented};
use crate::text::{self, Headers};
use crate::xml::Xml;

pub const ALGORITHMS: [Algorithm; 5] =
    [Algorithm::Crc32, Algorithm::Crc32c, Algorithm::Crc64Nvme, Algorithm::Sha1, Algorithm::Sha256];
/// What S3 computes if the client asks for none.
pub const DEFAULT: Algorithm = Algorithm::Crc64Nvme;

/// Its name, and its header.
fn names(algorithm: Algorithm) -> (&'static str, &'static str) {
    match algorithm {
        Algorithm::Crc32 => ("CRC32", "x-amz-checksum-crc32"),
        Algorithm::Crc32c => ("CRC32C", "x-amz-checksum-crc32c"),
        Algorithm::Crc64Nvme => ("CRC64NVME", "x-amz-checksum-crc64nvme"),
        Algorithm::Sha1 => ("SHA1", "x-amz-checksum-sha1"),
        Algorithm::Sha256 => ("SHA256", "x-amz-checksum-sha256"),
    }
}

/// With the length of its digest.
pub fn crc(algorithm: Algorithm) -> Option<(CrcAlgorithm, usize)> {
    match algorithm {
        Algorithm::Crc32 => Some((CrcAlgorithm::Crc32IsoHdlc, 4)),
        Algorithm::Crc32c => Some((CrcAlgorithm::Crc32Iscsi, 4)),
        Algorithm::Crc64Nvme => Some((CrcAlgorithm::Crc64Nvme, 8)),
        Algorithm::Sha1 | Algorithm::Sha256 => None,
    }
}

pub fn name(algorithm: Algorithm) -> &'static str {
    names(algorithm).0
}

pub fn type_name(is_composite: bool) -> &'static str {
    if is_composite { "COMPOSITE" } else { "FULL_OBJECT" }
}

pub fn parse_algorithm(text: Option<&str>) -> Result<Option<Algorithm>> {
    let known = |text: &str| ALGORITHMS.into_iter().find(|it| name(*it).eq_ignore_ascii_case(text));
    let unknown =
        || invalid_request("the checksum algorithms are CRC32, CRC32C, CRC64NVME, SHA1 and SHA256");
    text.map(|text| known(text).ok_or_else(unknown)).transpose()
}

/// `parts` is added to a composite one, unless it is zero.
pub fn spell(checksum: &Checksum, parts: u32) -> String {
    let digest = text::base64(&checksum.digest);
    if checksum.is_composite && parts > 0 { format!("{digest}-{parts}") } else { digest }
}

pub fn set_header(headers: &mut HeaderMap, checksum: Option<&Checksum>, parts: u32) {
    checksum.into_iter().for_each(|it| headers.set(names(it.algorithm).1, spell(it, parts)));
}

pub fn write<'a>(xml: &'a mut Xml, checksum: Option<&Checksum>, parts: u32) -> &'a mut Xml {
    checksum
        .into_iter()
        .fold(xml, |xml, it| xml.text(&format!("Checksum{}", name(it.algorithm)), spell(it, parts)))
}

pub fn write_type<'a>(xml: &'a mut Xml, checksum: Option<&Checksum>) -> &'a mut Xml {
    xml.optional("ChecksumType", checksum.map(|it| type_name(it.is_composite)))
}

pub fn mismatch(what: &str) -> s3s::S3Error {
    fault(400, "BadDigest", format!("The {what} you specified did not match what we received."))
}

/// The one checksum in a request's headers or trailers.
pub fn given(headers: &HeaderMap) -> Result<Option<(Algorithm, String)>> {
    let mut found = None;
    for header in headers.keys() {
        let Some(suffix) = header.as_str().strip_prefix("x-amz-checksum-") else { continue };
        if matches!(suffix, "algorithm" | "type" | "mode") {
            continue;
        }
        let algorithm =
            parse_algorithm(Some(suffix)).map_err(|_| not_implemented(header.as_str()))?;
        let value = headers.text(header.as_str()).unwrap_or_default().to_owned();
        if std::mem::replace(&mut found, algorithm.zip(Some(value))).is_some() {
            return Err(invalid_request("Expecting a single x-amz-checksum- header."));
        }
    }
    Ok(found)
}

/// What a request says of its body.
#[derive(Default)]
pub struct Claims {
    md5: Option<Vec<u8>>,
    pub algorithm: Option<Algorithm>,
    digest: Option<String>,
    is_trailing: bool,
}

impl Claims {
    pub fn of_md5(headers: &HeaderMap) -> Result<Self> {
        let invalid = || fault(400, "InvalidDigest", "The Content-MD5 you specified was invalid.");
        let parse =
            |text| text::parse_base64(text).filter(|md5| md5.len() == 16).ok_or_else(invalid);
        Ok(Self { md5: headers.text("content-md5").map(parse).transpose()?, ..Self::default() })
    }

    pub fn of(headers: &HeaderMap) -> Result<Self> {
        let trailer = headers.text("x-amz-trailer").map(|name| name.trim().to_ascii_lowercase());
        let trailing =
            parse_algorithm(trailer.as_deref().map(|it| it.trim_start_matches("x-amz-checksum-")))?;
        let (algorithm, digest) = given(headers)?.unzip();
        let named = ["x-amz-sdk-checksum-algorithm", "x-amz-checksum-algorithm"];
        let named = parse_algorithm(named.into_iter().find_map(|name| headers.text(name)))?;
        if algorithm.is_some() && trailing.is_some() {
            return Err(invalid_request("Expecting a single x-amz-checksum- header."));
        }
        let algorithm = algorithm.or(trailing).or(named);
        Ok(Self { algorithm, digest, is_trailing: trailing.is_some(), ..Self::of_md5(headers)? })
    }

    pub fn verify(self, digests: &Digests, trailers: Option<HeaderMap>) -> Result<()> {
        if self.md5.is_some_and(|md5| md5 != digests.md5) {
            return Err(mismatch("Content-MD5"));
        }
        let trailing = given(&trailers.unwrap_or_default())?;
        if trailing.as_ref().map(|it| it.0) != self.algorithm.filter(|_| self.is_trailing) {
            return Err(fault(
                400,
                "MalformedTrailerError",
                "the trailer is not the one that x-amz-trailer names",
            ));
        }
        match self.digest.or(trailing.map(|(_, digest)| digest)) {
            Some(digest) if digest != spell(&digests.checksum, 0) => {
                Err(mismatch(name(digests.checksum.algorithm)))
            }
            _ => Ok(()),
        }
    }
}

pub struct Digests {
    pub md5: [u8; 16],
    pub checksum: Checksum,
}

enum Sum {
    Crc(Box<crc_fast::Digest>, usize),
    Sha1(Sha1),
    Sha256(Sha256),
}

pub struct Hasher {
    md5: Md5,
    algorithm: Algorithm,
    sum: Sum,
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        let sum = match crc(algorithm) {
            Some((crc, length)) => Sum::Crc(Box::new(crc_fast::Digest::new(crc)), length),
            None if algorithm == Algorithm::Sha1 => Sum::Sha1(Sha1::new()),
            None => Sum::Sha256(Sha256::new()),
        };
        Self { md5: Md5::new(), algorithm, sum }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.md5.update(bytes);
        match &mut self.sum {
            Sum::Crc(sum, _) => sum.update(bytes),
            Sum::Sha1(sum) => sum.update(bytes),
            Sum::Sha256(sum) => sum.update(bytes),
        }
    }

    pub fn finish(self) -> Digests {
        let digest = match self.sum {
            Sum::Crc(sum, length) => sum.finalize().to_be_bytes()[8 - length..].to_vec(),
            Sum::Sha1(sum) => sum.finalize().to_vec(),
            Sum::Sha256(sum) => sum.finalize().to_vec(),
        };
        let checksum = Checksum { algorithm: self.algorithm, digest, is_composite: false };
        Digests { md5: self.md5.finalize(), checksum }
    }
}

pub fn etag_of_parts(parts: &[Part]) -> String {
    let md5 = Md5::checksum(&Vec::from_iter(parts.iter().flat_map(|part| part.md5)));
    format!("{}-{}", hex::encode(md5), parts.len())
}

/// `None` unless every part has a checksum of this algorithm.
pub fn of_parts(parts: &[Part], algorithm: Algorithm, is_composite: bool) -> Option<Checksum> {
    let digests =
        parts.iter().map(|part| part.checksum.as_ref().filter(|it| it.algorithm == algorithm));
    let digests: Vec<&[u8]> = digests.map(|it| Some(&it?.digest[..])).collect::<Option<_>>()?;
    if is_composite {
        let mut hasher = Hasher::new(algorithm);
        hasher.update(&digests.concat());
        return Some(Checksum { is_composite, ..hasher.finish().checksum });
    }
    let (crc, length) = crc(algorithm)?;
    let number =
        |digest: &[u8]| digest.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
    let sums = digests.into_iter().map(number).zip(parts.iter().map(|part| part.size));
    let (whole, _) =
        sums.reduce(|(whole, _), (sum, size)| (checksum_combine(crc, whole, sum, size), 0))?;
    Some(Checksum { algorithm, digest: whole.to_be_bytes()[8 - length..].to_vec(), is_composite })
}
