//! PutObject and UploadPart.

use coppice_objects::request::{Conditions, ListParts, Put, PutPart, Stored};
use coppice_objects::{Algorithm, Details, Part, Summary, Time, UploadId};
use hyper::{HeaderMap, StatusCode};

use super::get::part_number;
use crate::call::{Bucket, Call, empty};
use crate::checksum::{self, Claims};
use crate::error::{invalid_argument, invalid_request};
use crate::text::{self, Headers};
use crate::upload::{self, Received};
use crate::{Response, Result, details};

pub fn set_stored(headers: &mut HeaderMap, stored: &Stored) {
    headers.set_version(stored.version);
    headers.set_expiry(stored.expiry.as_ref());
    headers.set_encrypted();
}

pub async fn store(
    bucket: &Bucket,
    key: String,
    received: &mut Received,
    details: Details,
    conditions: Conditions,
) -> Result<Stored> {
    let (etag, checksum) =
        (hex::encode(received.digests.md5), Some(received.digests.checksum.clone()));
    let summary = Summary { size: received.size, etag, checksum, ..Summary::default() };
    let put = Put { conditions, ..Put::new(key, received.content.clone(), summary, details) };
    received.place(bucket, put).await
}

pub fn acknowledge(received: &Received, stored: Option<&Stored>, shows_checksum: bool) -> Response {
    let mut response = empty(StatusCode::OK);
    let headers = response.headers_mut();
    headers.set("etag", text::quoted(&hex::encode(received.digests.md5)));
    headers.set_encrypted();
    checksum::set_header(headers, shows_checksum.then_some(&received.digests.checksum), 0);
    if let Some(stored) = stored {
        set_stored(headers, stored);
        headers.set("x-amz-checksum-type", checksum::type_name(false));
    }
    response
}

pub async fn object(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    if call.parameter("versionId").is_some() {
        return Err(invalid_argument("This operation does not accept a version-id."));
    }
    let (details, claims) =
        (details::details(&call.headers, call.context.now())?, Claims::of(&call.headers)?);
    let algorithm = claims.algorithm.unwrap_or(checksum::DEFAULT);
    let mut received = upload::receive(call, bucket, claims, algorithm).await?;
    let stored =
        store(bucket, call.key(), &mut received, details, details::conditions(&call.headers))
            .await?;
    Ok(acknowledge(&received, Some(&stored), true))
}

pub fn upload_id(call: &Call) -> Result<UploadId> {
    text::parse_upload(call.parameter("uploadId").unwrap_or_default())
}

/// Where a part will go.
pub struct Slot {
    upload: UploadId,
    number: u32,
    pub algorithm: Option<Algorithm>,
}

impl Slot {
    pub async fn find(call: &Call, bucket: &Bucket) -> Result<Self> {
        let number =
            part_number(call)?.ok_or_else(|| invalid_argument("a part needs a partNumber"))?;
        let (upload, _) = bucket
            .ask(ListParts { key: call.key(), upload: upload_id(call)?, after: 0, count: 0 })
            .await?;
        Ok(Self {
            upload: upload.id,
            number,
            algorithm: upload.algorithm.map(|(algorithm, _)| algorithm),
        })
    }

    pub async fn fill(
        &self,
        call: &Call,
        bucket: &Bucket,
        received: &mut Received,
    ) -> Result<Time> {
        let digests = &received.digests;
        let part =
            Part::new(self.number, received.size, digests.md5, Some(digests.checksum.clone()));
        let put = PutPart {
            key: call.key(),
            upload: self.upload,
            content: received.content.clone(),
            part,
        };
        received.place(bucket, put).await
    }
}

pub async fn part(call: &mut Call, bucket: &Bucket) -> Result<Response> {
    let (slot, claims) = (Slot::find(call, bucket).await?, Claims::of(&call.headers)?);
    if let Some((own, other)) =
        slot.algorithm.zip(claims.algorithm).filter(|(own, other)| own != other)
    {
        let (own, other) = (checksum::name(own), checksum::name(other));
        return Err(invalid_request(format!(
            "the upload's checksum is {own}, and this part's is {other}"
        )));
    }
    let algorithm = slot.algorithm.or(claims.algorithm);
    let mut received =
        upload::receive(call, bucket, claims, algorithm.unwrap_or(checksum::DEFAULT)).await?;
    slot.fill(call, bucket, &mut received).await?;
    Ok(acknowledge(&received, None, algorithm.is_some()))
}
