//! ListObjects in both versions, ListObjectVersions and ListMultipartUploads.

use std::borrow::Cow;

use base64_simd::URL_SAFE_NO_PAD;
use coppice_objects::request::{List, ListUploads, ListVersions};
use coppice_objects::{Page, Scope, Summary};

use crate::call::{Bucket, Call};
use crate::error::invalid_argument;
use crate::xml::Xml;
use crate::{Response, Result, checksum, text};

const ENTRIES_MAX: usize = 1000;

/// What the listings share.
struct Listing {
    scope: Scope,
    asked_count: u32,
    is_url_encoded: bool,
}

impl Listing {
    fn new(call: &Call, marker: &str, count_name: &str) -> Result<Self> {
        let asked_count = text::parse_number(count_name, call.parameter(count_name))?
            .unwrap_or(ENTRIES_MAX as u32);
        let [prefix, delimiter] =
            ["prefix", "delimiter"].map(|name| call.parameter(name).unwrap_or_default().to_owned());
        let scope = Scope {
            prefix,
            delimiter,
            marker: marker.to_owned(),
            count: ENTRIES_MAX.min(asked_count as usize),
        };
        match call.parameter("encoding-type") {
            kind @ (None | Some("url")) => {
                Ok(Self { scope, asked_count, is_url_encoded: kind.is_some() })
            }
            Some(_) => Err(invalid_argument("Invalid Encoding Method specified in Request")),
        }
    }

    fn spell<'a>(&self, key: &'a str) -> Cow<'a, str> {
        if self.is_url_encoded { text::url_encoded(key).into() } else { key.into() }
    }

    /// Writes the scope, each entry by `write`, and the common prefixes.
    fn finish<T>(
        &self,
        xml: &mut Xml,
        page: &Page<T>,
        write: impl Fn(&mut Xml, &str, &T),
    ) -> Response {
        let Scope { prefix, delimiter, .. } = &self.scope;
        xml.text("Prefix", self.spell(prefix));
        xml.optional("Delimiter", (!delimiter.is_empty()).then(|| self.spell(delimiter)));
        xml.optional("EncodingType", self.is_url_encoded.then_some("url"));
        xml.value("IsTruncated", page.is_truncated);
        for (key, value) in &page.entries {
            value.iter().for_each(|value| write(xml, &self.spell(key), value));
        }
        for (prefix, _) in page.entries.iter().filter(|(_, value)| value.is_none()) {
            xml.nest("CommonPrefixes", |xml| xml.text("Prefix", self.spell(prefix)));
        }
        xml.respond()
    }
}

/// The entry after which the next page starts.
fn last<T>(page: &Page<T>) -> Option<&(String, Option<T>)> {
    page.entries.last().filter(|_| page.is_truncated)
}

fn write_summary<'a>(xml: &'a mut Xml, summary: &Summary) -> &'a mut Xml {
    xml.text("LastModified", text::modified(summary.modified));
    xml.nest("ETag", |xml| xml.content("\"").content(&summary.etag).content("\""));
    xml.optional(
        "ChecksumAlgorithm",
        summary.checksum.as_ref().map(|it| checksum::name(it.algorithm)),
    );
    checksum::write_type(xml, summary.checksum.as_ref())
        .value("Size", summary.size)
        .text("StorageClass", "STANDARD")
}

pub async fn objects(call: &Call, bucket: &Bucket) -> Result<Response> {
    let is_v2 = call.parameter("list-type") == Some("2");
    let token = call.parameter("continuation-token").filter(|_| is_v2);
    let start = call.parameter(if is_v2 { "start-after" } else { "marker" });
    let marker = match token.filter(|token| !token.is_empty()) {
        None => start.unwrap_or_default().to_owned(),
        Some(token) => {
            let marker =
                URL_SAFE_NO_PAD.decode_to_vec(token).ok().and_then(|it| String::from_utf8(it).ok());
            marker
                .ok_or_else(|| invalid_argument("The continuation token provided is incorrect"))?
        }
    };
    let listing = Listing::new(call, &marker, "max-keys")?;
    let page = bucket.ask(List { scope: listing.scope.clone() }).await?;
    let (mut xml, next) = (Xml::new("ListBucketResult"), last(&page).map(|(key, _)| key));
    xml.text("Name", &call.address.bucket).value("MaxKeys", listing.asked_count);
    if is_v2 {
        xml.value("KeyCount", page.entries.len()).optional("ContinuationToken", token);
        xml.optional(
            "NextContinuationToken",
            next.map(|key| URL_SAFE_NO_PAD.encode_to_string(key)),
        );
        xml.optional("StartAfter", start.map(|key| listing.spell(key)));
    } else {
        let next = next.filter(|_| !listing.scope.delimiter.is_empty());
        xml.text("Marker", listing.spell(&marker))
            .optional("NextMarker", next.map(|key| listing.spell(key)));
    }
    let shows_owner =
        !is_v2 || call.parameter("fetch-owner").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    Ok(listing.finish(&mut xml, &page, |xml, key, summary| {
        xml.nest("Contents", |xml| {
            write_summary(xml.text("Key", key), summary);
            if shows_owner { xml.owner("Owner") } else { xml }
        });
    }))
}

pub async fn versions(call: &Call, bucket: &Bucket) -> Result<Response> {
    let [marker, id] =
        ["key-marker", "version-id-marker"].map(|name| call.parameter(name).unwrap_or_default());
    if marker.is_empty() && !id.is_empty() {
        return Err(invalid_argument(
            "A version-id marker cannot be specified without a key marker.",
        ));
    }
    let after = (!id.is_empty()).then(|| text::parse_version(id)).transpose()?;
    let listing = Listing::new(call, marker, "max-keys")?;
    let page = bucket.ask(ListVersions { scope: listing.scope.clone(), after }).await?;
    let mut xml = Xml::new("ListVersionsResult");
    xml.text("Name", &call.address.bucket).value("MaxKeys", listing.asked_count);
    xml.text("KeyMarker", listing.spell(marker)).text("VersionIdMarker", id);
    if let Some((key, version)) = last(&page) {
        xml.text("NextKeyMarker", listing.spell(key));
        xml.optional("NextVersionIdMarker", version.as_ref().map(|it| text::version(it.id)));
    }
    Ok(listing.finish(&mut xml, &page, |xml, key, version| {
        xml.nest(if version.object.is_some() { "Version" } else { "DeleteMarker" }, |xml| {
            xml.text("Key", key).text("VersionId", text::version(version.id));
            xml.value("IsLatest", version.is_latest).owner("Owner");
            match &version.object {
                Some(object) => write_summary(xml, &object.summary),
                None => xml.text("LastModified", text::modified(version.created)),
            }
        });
    }))
}

pub async fn uploads(call: &Call, bucket: &Bucket) -> Result<Response> {
    let [marker, id] =
        ["key-marker", "upload-id-marker"].map(|name| call.parameter(name).unwrap_or_default());
    let after = (!marker.is_empty() && !id.is_empty()).then(|| text::parse_upload(id));
    let after = after.transpose().map_err(|_| invalid_argument("Invalid uploadId marker"))?;
    let listing = Listing::new(call, marker, "max-uploads")?;
    let page = bucket.ask(ListUploads { scope: listing.scope.clone(), after }).await?;
    let mut xml = Xml::new("ListMultipartUploadsResult");
    xml.text("Bucket", &call.address.bucket).value("MaxUploads", listing.scope.count);
    xml.text("KeyMarker", listing.spell(marker)).text("UploadIdMarker", id);
    if let Some((key, upload)) = page.entries.last() {
        xml.text("NextKeyMarker", listing.spell(key));
        xml.optional("NextUploadIdMarker", upload.as_ref().map(|it| text::upload(it.id)));
    }
    Ok(listing.finish(&mut xml, &page, |xml, key, upload| {
        xml.nest("Upload", |xml| {
            xml.text("Key", key).text("UploadId", text::upload(upload.id));
            super::multipart::write_upload(xml, upload)
                .text("Initiated", text::modified(upload.initiated))
        });
    }))
}
