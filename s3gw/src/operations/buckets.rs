//! Making, finding and deleting buckets.

use coppice_engine::{ErrorKind, Kind};
use coppice_objects::request::{Configure, GetDocument, Setting};
use coppice_objects::{Document, Time, Versioning};
use hyper::StatusCode;
use s3s::S3ErrorCode;
use s3s::dto::Tagging;
use s3s::xml::{DeError, DeResult, Deserialize, Deserializer};

use super::tags;
use crate::call::{Bucket, Call, Right, empty};
use crate::error::{fault, invalid_argument, not_implemented, of_engine};
use crate::text::{self, Headers};
use crate::xml::{self, Xml};
use crate::{Response, Result, address, upload};

const DEFAULT_REGION: &str = "us-east-1";
const BUCKETS_MAX: usize = 10_000;

/// `None` for the default.
async fn region_of(bucket: &Bucket) -> Result<Option<String>> {
    bucket.ask(GetDocument { document: Document::Region }).await
}

/// True if no region is asked for, which saves opening the bucket.
async fn lies_in(call: &Call, name: &str, region: Option<&str>) -> Result<bool> {
    let Some(region) = region else { return Ok(true) };
    match async { region_of(&call.open(name, Right::Read).await?).await }.await {
        Err(error) if *error.code() == S3ErrorCode::NoSuchBucket => Ok(false),
        own => Ok(own?.as_deref().unwrap_or(DEFAULT_REGION) == region),
    }
}

pub async fn list(call: &Call) -> Result<Response> {
    let count = text::parse_number("max-buckets", call.parameter("max-buckets"))?;
    if count.is_some_and(|count| !(1..=BUCKETS_MAX).contains(&count)) {
        return Err(invalid_argument("max-buckets must be from 1 to 10000"));
    }
    let [prefix, after, region] =
        ["prefix", "continuation-token", "bucket-region"].map(|name| call.parameter(name));
    let mut buckets = Vec::new();
    let engine = &call.context.engine;
    let volumes = match call.grant.volume_id() {
        None => engine.list().await,
        // A volume comes before its checkpoints.
        own => engine.list_page(own, Default::default(), 1).await.map(|(page, _)| page),
    };
    for volume in volumes.map_err(of_engine)? {
        let name = volume.reference.to_string();
        let is_bucket = volume.kind == Kind::Files && volume.reference.label.is_none();
        let is_asked = name.starts_with(prefix.unwrap_or_default()) && Some(name.as_str()) > after;
        if is_bucket && is_asked && lies_in(call, &name, region).await? {
            buckets.push((name, Time(i128::from(volume.created_unix_ms) * 1_000_000)));
        }
        if count.is_some_and(|count| buckets.len() > count) {
            break;
        }
    }
    let (page, rest) = buckets.split_at(buckets.len().min(count.unwrap_or(usize::MAX)));
    let mut xml = Xml::new("ListAllMyBucketsResult");
    xml.owner("Owner").optional("Prefix", prefix).nest("Buckets", |xml| {
        page.iter().fold(xml, |xml, (name, created)| {
            xml.nest("Bucket", |xml| {
                xml.text("Name", name).text("CreationDate", text::iso_date(*created));
                xml.optional("BucketRegion", region)
            })
        })
    });
    let next = page.last().filter(|_| !rest.is_empty()).map(|(name, _)| name);
    Ok(xml.optional("ContinuationToken", next).respond())
}

/// CreateBucketConfiguration, whose tags s3s would skip.
#[derive(Default)]
struct Configuration {
    region: String,
    tags: Tagging,
    is_directory_bucket: bool,
}

impl<'xml> Deserialize<'xml> for Configuration {
    fn deserialize(reader: &mut Deserializer<'xml>) -> DeResult<Self> {
        let mut found = Self::default();
        reader.named_element("CreateBucketConfiguration", |reader| {
            reader.for_each_element(|reader, name| {
                match name {
                    b"LocationConstraint" => found.region = reader.content()?,
                    b"Tags" => found.tags.tag_set = reader.list_content("Tag")?,
                    b"Bucket" | b"Location" => {
                        found.is_directory_bucket = true;
                        reader.for_each_element(|reader, _| reader.content::<String>().map(drop))?
                    }
                    _ => return Err(DeError::UnexpectedTagName),
                }
                Ok(())
            })
        })?;
        Ok(found)
    }
}

/// What a request asks of its new bucket.
async fn first_settings(call: &mut Call) -> Result<Vec<Setting>> {
    let (body, mut settings) = (upload::whole_body(call, true).await?, Vec::new());
    let Configuration { region, tags, is_directory_bucket } =
        if body.is_empty() { Default::default() } else { xml::parse(&body)? };
    if is_directory_bucket {
        return Err(not_implemented("directory buckets"));
    }
    if !region.is_empty() && region != DEFAULT_REGION {
        settings.push(Setting::Document(Document::Region, Some(region)));
    }
    if !tags.tag_set.is_empty() {
        settings.push(tags::of_bucket(tags)?);
    }
    if call.headers.is_true("x-amz-bucket-object-lock-enabled") {
        settings.extend([Setting::Versioning(Versioning::Enabled), Setting::Lock(None)]);
    }
    Ok(settings)
}

pub async fn create(call: &mut Call) -> Result<Response> {
    let name = call.address.bucket.clone();
    let exists = || fault(409, "BucketAlreadyOwnedByYou", "the bucket exists, and is yours");
    let reference = address::reference(&name)?;
    if let Err(refusal) = call.require_admin() {
        // Some clients make sure of their bucket before each upload.
        return Err(if call.open(&name, Right::Change).await.is_ok() { exists() } else { refusal });
    }
    if reference.label.is_some() {
        return Err(fault(
            400,
            "InvalidBucketName",
            "a name with -- is that of a checkpoint: choose another",
        ));
    }
    let settings = first_settings(call).await?;
    match call.context.engine.create_files(&reference.volume).await {
        Err(error) if error.kind() == ErrorKind::Exists => {
            if call.context.engine.target(&reference).await.is_err() {
                return Err(fault(409, "BucketAlreadyExists", error.to_string()));
            }
            // S3 lets a bucket in its default region be created again. That must set nothing.
            if !settings.is_empty() || !lies_in(call, &name, Some(DEFAULT_REGION)).await? {
                return Err(exists());
            }
        }
        created => drop(created.map_err(of_engine)?),
    }
    let bucket = call.open(&name, Right::Change).await?;
    for setting in settings {
        if let Err(error) = bucket.ask(Configure { setting }).await {
            // A bucket that lacks its Object Lock must not pass for made when the client tries again.
            _ = delete(&bucket).await;
            return Err(error);
        }
    }
    let mut response = empty(StatusCode::OK);
    response.headers_mut().set("location", format!("/{name}"));
    Ok(response)
}

pub async fn head(bucket: &Bucket) -> Result<Response> {
    let region = region_of(bucket).await?;
    let mut response = empty(StatusCode::OK);
    response.headers_mut().set("x-amz-bucket-region", region.as_deref().unwrap_or(DEFAULT_REGION));
    Ok(response)
}

pub async fn location(bucket: &Bucket) -> Result<Response> {
    let region = region_of(bucket).await?;
    Ok(Xml::new("LocationConstraint").content(&region.unwrap_or_default()).respond())
}

pub async fn delete(bucket: &Bucket) -> Result<Response> {
    let engine = bucket.context.engine.confined_to(Some(bucket.target.volume_id));
    match engine.delete_if_empty(&bucket.target.reference.volume).await {
        Ok(()) => Ok(empty(StatusCode::NO_CONTENT)),
        // It has keys, checkpoints or mounts.
        Err(error) if error.kind() == ErrorKind::InUse => {
            Err(fault(409, "BucketNotEmpty", error.to_string()))
        }
        Err(error) => Err(of_engine(error)),
    }
}
