//! S3 and the stores that speak it. No request names an encryption, so the bucket's own applies.

mod client;

use std::collections::HashMap;
use std::ops::Range;

use async_trait::async_trait;
use aws_sdk_s3::Client;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, EncodingType};
use bytes::Bytes;
use client::{fault, status};
use coppice_bucket::Settings;
use coppice_bucket::store::{
    Abilities, CONTENT_HEADERS, Destination, Metadata, Object, Page, Part, PartContent, Store,
    StoreError,
};
use coppice_posix::Time;
use tokio::sync::OnceCell;

use crate::rest::{escape, unescape};
use crate::{quote, range_header, refused, unavailable, unquote};

type Result<T> = std::result::Result<T, StoreError>;

const VERSION_PAGES_MAX: usize = 16;

pub(crate) struct S3 {
    client: Client,
    bucket: String,
    needs_equal_parts: bool,
    /// Whether these credentials may list and read old versions.
    reads_versions: OnceCell<bool>,
}

/// The SDK's builders share their setters' names, but no trait.
macro_rules! described {
    ($request:expr, $metadata:expr) => {{
        let Metadata { content, user } = $metadata;
        let [cache, disposition, encoding, language, kind] =
            CONTENT_HEADERS.map(|name| content.get(name).cloned());
        $request
            .set_cache_control(cache)
            .set_content_disposition(disposition)
            .set_content_encoding(encoding)
            .set_content_language(language)
            .set_content_type(kind)
            .set_metadata(Some(HashMap::from_iter(user.clone())))
    }};
}

macro_rules! conditional {
    ($request:expr, $to:expr) => {
        match &$to.replaces {
            Some(tag) => $request.if_match(quote(tag)),
            None => $request.if_none_match("*"),
        }
    };
}

fn time(time: Option<DateTime>) -> Time {
    Time(time.map_or(0, |time| time.as_nanos()))
}

fn tag(tag: Option<&str>) -> Result<String> {
    tag.map(unquote).ok_or_else(|| refused("the store gives no ETag"))
}

fn decode(key: &str, encoding: Option<&EncodingType>) -> String {
    if encoding.is_some() { unescape(&key.replace('+', " ")) } else { key.into() }
}

impl S3 {
    pub fn new(settings: &Settings) -> Result<Self> {
        let is_r2 = |endpoint: &String| endpoint.contains(".r2.cloudflarestorage.com");
        Ok(Self {
            client: client::client(settings)?,
            bucket: settings.location.bucket.clone(),
            needs_equal_parts: settings.endpoint.as_ref().is_some_and(is_r2),
            reads_versions: OnceCell::new(),
        })
    }

    async fn get_version(
        &self,
        key: &str,
        wanted: &str,
        version: Option<String>,
        bytes: &Range<u64>,
    ) -> Result<Bytes> {
        let get = self.client.get_object().bucket(&self.bucket).key(key).set_version_id(version);
        let reply =
            get.if_match(quote(wanted)).range(range_header(bytes)).send().await.map_err(fault)?;
        if tag(reply.e_tag())? != wanted {
            return Err(StoreError::Changed);
        }
        // Piece by piece, so that the connection can reuse its buffer.
        let length = (bytes.end - bytes.start) as usize;
        let (mut pieces, mut body) = (reply.body, Vec::with_capacity(length));
        while body.len() <= length
            && let Some(piece) = pieces.try_next().await.map_err(|error| unavailable(&error))?
        {
            body.extend_from_slice(&piece);
        }
        Ok(body.into())
    }

    async fn find_version(&self, key: &str, wanted: &str) -> Result<Option<String>> {
        let mut after = None;
        for _ in 0..VERSION_PAGES_MAX {
            let list = self.client.list_object_versions().bucket(&self.bucket).prefix(key);
            let list = list
                .set_key_marker(after.as_ref().map(|_| key.into()))
                .set_version_id_marker(after);
            let page = match list.encoding_type(EncodingType::Url).send().await.map_err(fault) {
                Err(StoreError::Refused(_)) => return Ok(None),
                page => page?,
            };
            let is_key = |other: Option<&str>| {
                other.is_some_and(|it| decode(it, page.encoding_type()) == key)
            };
            let mut versions = page.versions().iter().filter(|version| is_key(version.key()));
            if let Some(version) =
                versions.find(|it| it.e_tag().map(unquote).as_deref() == Some(wanted))
            {
                return Ok(version.version_id.clone());
            }
            if !is_key(page.next_key_marker()) {
                break;
            }
            after = page.next_version_id_marker.clone();
        }
        Ok(None)
    }

    async fn may_read_versions(&self, key: &str, tag: &str) -> Result<bool> {
        let Some(version) = self.find_version(key, tag).await? else { return Ok(false) };
        let head = self.client.head_object().bucket(&self.bucket).key(key).version_id(version);
        match head.send().await.map_err(fault) {
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            answer => Ok(answer.is_ok()),
        }
    }
}

#[async_trait]
impl Store for S3 {
    fn abilities(&self) -> Abilities {
        Abilities {
            copies_parts: true,
            needs_equal_parts: self.needs_equal_parts,
            needs_parts_in_order: false,
            lists_in_order: !self.bucket.ends_with("--x-s3"),
        }
    }

    async fn list(
        &self,
        prefix: &str,
        is_shallow: bool,
        count_max: usize,
        next: Option<&str>,
    ) -> Result<Page> {
        let list = self.client.list_objects_v2().bucket(&self.bucket).prefix(prefix);
        let list = list.set_delimiter(is_shallow.then(|| "/".into())).max_keys(count_max as i32);
        // XML cannot hold control characters.
        let list =
            list.encoding_type(EncodingType::Url).set_continuation_token(next.map(Into::into));
        let reply = list.send().await.map_err(fault)?;
        let key = |key: Option<&str>| decode(key.unwrap_or_default(), reply.encoding_type());
        let object = |listed: &aws_sdk_s3::types::Object| {
            let object = Object {
                tag: listed.e_tag().map(unquote).unwrap_or_default(),
                size_bytes: listed.size.unwrap_or(0) as u64,
                modified: time(listed.last_modified),
                metadata: None,
                is_versioned: false,
            };
            (key(listed.key()), object)
        };
        let next = reply.next_continuation_token.clone().filter(|next| !next.is_empty());
        if next.is_none() && reply.is_truncated == Some(true) {
            return Err(refused("its listing breaks off"));
        }
        Ok(Page {
            objects: reply.contents().iter().map(object).collect(),
            prefixes: reply.common_prefixes().iter().map(|it| key(it.prefix())).collect(),
            next,
        })
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        let reply = match self.client.head_object().bucket(&self.bucket).key(key).send().await {
            Err(error) if status(&error) == Some(404) => return Ok(None),
            reply => reply.map_err(fault)?,
        };
        let tag = tag(reply.e_tag())?;
        let is_versioned = reply.version_id().is_some_and(|version| version != "null")
            && *self.reads_versions.get_or_try_init(|| self.may_read_versions(key, &tag)).await?;
        let values = [
            reply.cache_control,
            reply.content_disposition,
            reply.content_encoding,
            reply.content_language,
            reply.content_type,
        ];
        let content = CONTENT_HEADERS
            .into_iter()
            .zip(values)
            .filter_map(|(name, value)| Some((name.into(), value?)));
        let user = reply.metadata.into_iter().flatten().collect();
        Ok(Some(Object {
            tag,
            size_bytes: reply.content_length.unwrap_or(0) as u64,
            modified: time(reply.last_modified),
            metadata: Some(Metadata { content: content.collect(), user }),
            is_versioned,
        }))
    }

    async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes> {
        match self.get_version(key, tag, None, &bytes).await {
            Err(StoreError::Changed) => {
                let version = self.find_version(key, tag).await?.ok_or(StoreError::Changed)?;
                self.get_version(key, tag, Some(version), &bytes).await
            }
            read => read,
        }
    }

    async fn put(&self, to: &Destination, body: Bytes) -> Result<String> {
        let put =
            described!(self.client.put_object().bucket(&self.bucket).key(&to.key), &to.metadata);
        tag(conditional!(put, to).body(body.into()).send().await.map_err(fault)?.e_tag())
    }

    async fn begin_upload(&self, to: &Destination) -> Result<String> {
        let begin = self.client.create_multipart_upload().bucket(&self.bucket).key(&to.key);
        let reply = described!(begin, &to.metadata).send().await.map_err(fault)?;
        reply.upload_id.ok_or_else(|| refused("the store gives no upload id"))
    }

    async fn add_part(&self, to: &Destination, upload: &str, part: &Part) -> Result<String> {
        let number = part.index as i32 + 1;
        match &part.content {
            PartContent::Bytes(body) => {
                let add =
                    self.client.upload_part().bucket(&self.bucket).key(&to.key).upload_id(upload);
                tag(add
                    .part_number(number)
                    .body(body.clone().into())
                    .send()
                    .await
                    .map_err(fault)?
                    .e_tag())
            }
            PartContent::Copy { key, tag: wanted } => {
                let copy = self
                    .client
                    .upload_part_copy()
                    .bucket(&self.bucket)
                    .key(&to.key)
                    .upload_id(upload);
                let source = format!("{}/{}", self.bucket, escape(key).replace("%2F", "/"));
                let copy = copy.copy_source(source).copy_source_if_match(quote(wanted));
                let copy = copy.copy_source_range(range_header(&part.bytes)).part_number(number);
                tag(copy.send().await.map_err(fault)?.copy_part_result().and_then(|it| it.e_tag()))
            }
        }
    }

    async fn finish_upload(
        &self,
        to: &Destination,
        upload: &str,
        receipts: &[String],
        last: &Part,
    ) -> Result<String> {
        let last = self.add_part(to, upload, last).await?;
        let part = |(tag, number): (&String, _)| {
            CompletedPart::builder().e_tag(quote(tag)).part_number(number).build()
        };
        let parts = receipts.iter().chain([&last]).zip(1..).map(part).collect();
        let finish = self
            .client
            .complete_multipart_upload()
            .bucket(&self.bucket)
            .key(&to.key)
            .upload_id(upload);
        let finish = finish
            .multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(parts)).build());
        tag(conditional!(finish, to).send().await.map_err(fault)?.e_tag())
    }

    async fn abort_upload(&self, key: &str, upload: &str) -> Result<()> {
        let abort =
            self.client.abort_multipart_upload().bucket(&self.bucket).key(key).upload_id(upload);
        abort.send().await.map(drop).map_err(fault)
    }

    async fn delete(&self, key: &str, tag: &str) -> Result<()> {
        let delete = self.client.delete_object().bucket(&self.bucket).key(key);
        match delete.clone().if_match(quote(tag)).send().await {
            // The store has no conditional deletion. The caller has just looked at the object.
            Err(error) if status(&error) == Some(501) => {
                delete.send().await.map(drop).map_err(fault)
            }
            deleted => deleted.map(drop).map_err(fault),
        }
    }
}
