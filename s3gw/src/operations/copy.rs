//! CopyObject and UploadPartCopy. Within a volume they share extents, and read only to hash.

use coppice_objects::request::{Content, Got, Name, Selection};
use coppice_objects::{Algorithm, Details, ObjectError};
use s3s::dto::Range;

use super::get;
use super::put::{self, Slot};
use crate::call::{Bucket, Call, Right, require_owner};
use crate::checksum::{self, Digests, Hasher};
use crate::details::REDIRECT;
use crate::error::{invalid_argument, invalid_request, of_object};
use crate::text::{self, Headers};
use crate::upload::{BODY_BYTES_MAX, Received, Sink};
use crate::xml::Xml;
use crate::{Response, Result, details};

struct Source {
    bucket: Bucket,
    name: Name,
    got: Got,
}

impl Source {
    async fn find(call: &Call) -> Result<Self> {
        let malformed =
            || invalid_argument("x-amz-copy-source must be BUCKET/KEY, encoded as in a URL");
        let header = call.headers.text("x-amz-copy-source").unwrap_or_default();
        let (path, version) =
            header.split_once("?versionId=").map_or((header, None), |(path, id)| (path, Some(id)));
        let path = urlencoding::decode(path).map_err(|_| malformed())?;
        let parts = path.strip_prefix('/').unwrap_or(&path).split_once('/');
        let (bucket, key) = parts.filter(|(_, key)| !key.is_empty()).ok_or_else(malformed)?;
        let name =
            Name { key: key.to_owned(), version: version.map(text::parse_version).transpose()? };
        let bucket = call.open(bucket, Right::Read).await?;
        require_owner(call.headers.text("x-amz-source-expected-bucket-owner"))?;
        let got =
            get::describe(&bucket, name.clone()).await.map_err(|error| match error.code() {
                s3s::S3ErrorCode::MethodNotAllowed => {
                    invalid_request("the source of a copy cannot be a delete marker")
                }
                _ => error,
            })?;
        if !get::is_wanted(&call.headers, "x-amz-copy-source-", &got.object.summary)? {
            return Err(of_object(ObjectError::PreconditionFailed));
        }
        Ok(Self { bucket, name, got })
    }

    /// Those of the whole object, if they need not be computed.
    fn known_digests(&self, algorithm: Algorithm) -> Option<Digests> {
        let (summary, mut md5) = (&self.got.object.summary, [0; 16]);
        hex::decode_to_slice(&summary.etag, &mut md5).ok()?;
        Some(Digests {
            md5,
            checksum: summary.checksum.clone().filter(|it| it.algorithm == algorithm)?,
        })
    }

    async fn copy(
        &self,
        call: &Call,
        to: &Bucket,
        bytes: std::ops::Range<u64>,
        algorithm: Algorithm,
    ) -> Result<Received> {
        let (summary, size) = (&self.got.object.summary, bytes.end - bytes.start);
        if size > BODY_BYTES_MAX {
            return Err(invalid_request("one request may copy 5 GiB: copy in parts"));
        }
        let shared = Content::Shared {
            name: self.name.clone(),
            etag: summary.etag.clone(),
            offset: bytes.start,
        };
        let (can_share, is_whole) = (self.bucket.target == to.target, size == summary.size);
        if let Some(digests) = self.known_digests(algorithm).filter(|_| can_share && is_whole) {
            return Ok(Received::shared(shared, digests, size));
        }
        let sink =
            if can_share { None } else { Some(Sink::new(to, call.key(), algorithm, size).await?) };
        let selection = if is_whole { Selection::All } else { Selection::Bytes(bytes) };
        let (got, mut download) =
            get::open(&self.bucket, self.name.clone(), selection, true).await?;
        if got.object.summary.etag != summary.etag {
            return Err(of_object(ObjectError::Changed));
        }
        if let Some(mut sink) = sink {
            while let Some(piece) = download.next().await? {
                sink.push(&piece).await?;
            }
            return sink.finish().await;
        }
        let mut hasher = Hasher::new(algorithm);
        while let Some(piece) = download.next().await? {
            hasher.update(&piece);
        }
        Ok(Received::shared(shared, hasher.finish(), size))
    }

    fn respond(&self, xml: &mut Xml, received: &Received) -> Response {
        let mut response =
            xml.text("ETag", text::quoted(&hex::encode(received.digests.md5))).respond();
        response.headers_mut().set_encrypted();
        if let Some(id) = self.got.version {
            response.headers_mut().set("x-amz-copy-source-version-id", text::version(id));
        }
        response
    }
}

fn replaces(call: &Call, directive: &str) -> Result<bool> {
    match call.headers.text(directive) {
        None | Some("COPY") => Ok(false),
        Some("REPLACE") => Ok(true),
        Some(_) => Err(invalid_argument(format!("{directive} must be COPY or REPLACE"))),
    }
}

pub async fn object(call: &Call, bucket: &Bucket) -> Result<Response> {
    let new_headers = replaces(call, "x-amz-metadata-directive")?;
    let new_tags = replaces(call, "x-amz-tagging-directive")?;
    let asked = details::details(&call.headers, call.context.now())?;
    let algorithm = checksum::parse_algorithm(call.headers.text("x-amz-checksum-algorithm"))?;
    let source = Source::find(call).await?;
    let is_itself = source.bucket.target == bucket.target
        && source.name == Name { key: call.key(), version: None };
    let changes = [
        "x-amz-storage-class",
        "x-amz-server-side-encryption",
        "x-amz-checksum-algorithm",
        REDIRECT,
    ];
    if is_itself && !new_headers && !changes.iter().any(|name| call.headers.contains_key(*name)) {
        return Err(invalid_request(
            "an object can be copied to itself only to change its metadata",
        ));
    }
    let (old, summary) = (&source.got.object.details, &source.got.object.summary);
    // A redirect is never copied, and always taken from the request.
    let kept = old.headers.iter().filter(|(name, _)| !new_headers && name != REDIRECT).cloned();
    let given = asked.headers.into_iter().filter(|(name, _)| new_headers || name == REDIRECT);
    let details = Details {
        headers: kept.chain(given).collect(),
        tags: if new_tags { asked.tags } else { old.tags.clone() },
        lock: asked.lock,
    };
    let algorithm = algorithm.or(summary.checksum.as_ref().map(|it| it.algorithm));
    let mut received =
        source.copy(call, bucket, 0..summary.size, algorithm.unwrap_or(checksum::DEFAULT)).await?;
    let stored =
        put::store(bucket, call.key(), &mut received, details, details::conditions(&call.headers))
            .await?;
    let (mut xml, sum) = (Xml::new("CopyObjectResult"), Some(&received.digests.checksum));
    checksum::write_type(
        checksum::write(xml.text("LastModified", text::modified(stored.modified)), sum, 0),
        sum,
    );
    let mut response = source.respond(&mut xml, &received);
    put::set_stored(response.headers_mut(), &stored);
    Ok(response)
}

pub async fn part(call: &Call, bucket: &Bucket) -> Result<Response> {
    let (slot, source) = (Slot::find(call, bucket).await?, Source::find(call).await?);
    let size = source.got.object.summary.size;
    let bytes = match call.headers.text("x-amz-copy-source-range").map(Range::parse) {
        None => 0..size,
        Some(Ok(Range::Int { first, last: Some(last) })) if last < size => first..last + 1,
        Some(Ok(Range::Int { last: Some(_), .. })) => {
            return Err(crate::error::fault(
                400,
                "InvalidRange",
                format!("the source has only {size} bytes"),
            ));
        }
        Some(_) => {
            return Err(invalid_argument("x-amz-copy-source-range must be bytes=FIRST-LAST"));
        }
    };
    let mut received =
        source.copy(call, bucket, bytes, slot.algorithm.unwrap_or(checksum::DEFAULT)).await?;
    let modified = slot.fill(call, bucket, &mut received).await?;
    let (mut xml, sum) =
        (Xml::new("CopyPartResult"), slot.algorithm.map(|_| &received.digests.checksum));
    checksum::write(xml.text("LastModified", text::modified(modified)), sum, 0);
    Ok(source.respond(&mut xml, &received))
}
