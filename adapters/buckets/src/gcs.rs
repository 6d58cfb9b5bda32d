//! Google Cloud Storage, through its JSON API. An object's tag is its generation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_bucket::Settings;
use coppice_bucket::store::{
    Abilities, CONTENT_HEADERS, Destination, Metadata, Object, Page, Part, PartContent, Store,
    StoreError,
};
use object_store::StaticCredentialProvider;
use object_store::client::HttpClient;
use object_store::gcp::{GcpCredential, GcpCredentialProvider, GoogleCloudStorageBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::environment::{GCS_KEY, GCS_TOKEN};
use crate::rest::{self, Reply, escape, query};
use crate::{by_status, range_header, refused, unavailable};

type Result<T> = std::result::Result<T, StoreError>;

/// In the order of [`CONTENT_HEADERS`].
const CONTENT_FIELDS: [&str; 5] =
    ["cacheControl", "contentDisposition", "contentEncoding", "contentLanguage", "contentType"];
const UNTYPED: &str = "application/octet-stream";
/// The answer to a chunk that is not the last.
const RESUME_INCOMPLETE: u16 = 308;

pub(crate) struct Gcs {
    client: HttpClient,
    credentials: GcpCredentialProvider,
    endpoint: String,
    bucket: String,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    generation: String,
    size: Value,
    #[serde(default)]
    updated: String,
    metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listing {
    items: Vec<Resource>,
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

impl Resource {
    fn into_object(self) -> Result<(String, Object)> {
        let field = |(header, field): (&str, &str)| {
            Some((header.into(), self.others.get(field)?.as_str()?.into()))
        };
        let content = CONTENT_HEADERS.into_iter().zip(CONTENT_FIELDS).filter_map(field).collect();
        let size_bytes = self.size.as_u64().or_else(|| self.size.as_str()?.parse().ok());
        let object = Object {
            tag: self.generation,
            size_bytes: size_bytes.ok_or_else(|| refused("an object has no size"))?,
            modified: rest::time(&self.updated),
            metadata: Some(Metadata { content, user: self.metadata.unwrap_or_default() }),
            is_versioned: false,
        };
        Ok((self.name, object))
    }
}

fn succeeded(reply: Reply) -> Result<Reply> {
    if reply.head.status.is_success() {
        return Ok(reply);
    }
    let error: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    Err(by_status(reply.status(), error["error"]["message"].as_str().unwrap_or_default()))
}

/// For a request that names one version.
fn unchanged(reply: Reply) -> Result<Reply> {
    if reply.status() == 404 { Err(StoreError::Changed) } else { succeeded(reply) }
}

fn parse<T: DeserializeOwned>(reply: Reply) -> Result<T> {
    serde_json::from_slice(&succeeded(reply)?.body).map_err(|error| unavailable(&error))
}

fn content_type(to: &Destination) -> String {
    to.metadata.content.get("content-type").map_or(UNTYPED, String::as_str).into()
}

fn description(to: &Destination) -> String {
    let mut resource = json!({ "name": to.key, "metadata": to.metadata.user });
    for (header, field) in CONTENT_HEADERS.into_iter().zip(CONTENT_FIELDS) {
        to.metadata.content.get(header).inspect(|value| resource[field] = json!(value));
    }
    resource.to_string()
}

impl Gcs {
    pub fn new(settings: &Settings) -> Result<Self> {
        let (variable, bucket) =
            (|name| settings.credentials.variables.get(name), &settings.location.bucket);
        let build = |builder: GoogleCloudStorageBuilder| {
            let store = builder.with_bucket_name(bucket).with_retry(rest::no_retries()).build();
            store.map(|store| store.credentials().clone()).map_err(refused)
        };
        let credentials = match (variable(GCS_KEY), variable(GCS_TOKEN).cloned()) {
            _ if settings.credentials.uses_host_role => {
                build(GoogleCloudStorageBuilder::from_env())?
            }
            (Some(key), _) => {
                build(GoogleCloudStorageBuilder::new().with_service_account_key(key))?
            }
            (_, Some(bearer)) => Arc::new(StaticCredentialProvider::new(GcpCredential { bearer })),
            _ => {
                return Err(refused(
                    "set GOOGLE_APPLICATION_CREDENTIALS to a service account's key, or add --host-role",
                ));
            }
        };
        let endpoint = settings.endpoint.as_deref().unwrap_or("https://storage.googleapis.com");
        let endpoint = endpoint.trim_end_matches('/').into();
        Ok(Self { client: rest::client()?, credentials, endpoint, bucket: bucket.clone() })
    }

    async fn send(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, String)],
        body: Bytes,
    ) -> Result<Reply> {
        let credential =
            self.credentials.get_credential().await.map_err(|error| unavailable(&error))?;
        let headers =
            [headers, &[("authorization", format!("Bearer {}", credential.bearer))]].concat();
        rest::send(&self.client, rest::request(method, url, &headers, body)?).await
    }

    fn object_url(&self, api: &str, key: &str) -> String {
        format!("{}/{api}/v1/b/{}/o/{}", self.endpoint, self.bucket, escape(key))
    }

    fn upload_url(&self, kind: &str, to: &Destination) -> String {
        let generation = to.replaces.as_deref().unwrap_or("0");
        let query = query(&[("uploadType", Some(kind)), ("ifGenerationMatch", Some(generation))]);
        format!("{}/upload/storage/v1/b/{}/o?{query}", self.endpoint, self.bucket)
    }

    async fn send_chunk(&self, to: &Destination, session: &str, part: &Part) -> Result<Reply> {
        let PartContent::Bytes(body) = &part.content else {
            return Err(refused("GCS copies no parts"));
        };
        let range = format!("bytes {}-{}/{}", part.bytes.start, part.bytes.end - 1, to.size_bytes);
        self.send("PUT", session, &[("content-range", range)], body.clone()).await
    }
}

#[async_trait]
impl Store for Gcs {
    fn abilities(&self) -> Abilities {
        Abilities {
            copies_parts: false,
            needs_equal_parts: true,
            needs_parts_in_order: true,
            lists_in_order: true,
        }
    }

    async fn list(
        &self,
        prefix: &str,
        is_shallow: bool,
        count_max: usize,
        next: Option<&str>,
    ) -> Result<Page> {
        let query = query(&[
            ("prefix", Some(prefix)),
            ("delimiter", is_shallow.then_some("/")),
            ("maxResults", Some(&count_max.to_string())),
            ("pageToken", next),
        ]);
        let url = format!("{}/storage/v1/b/{}/o?{query}", self.endpoint, self.bucket);
        let Listing { items, prefixes, next_page_token } =
            parse(self.send("GET", &url, &[], Bytes::new()).await?)?;
        let objects = items.into_iter().map(Resource::into_object).collect::<Result<_>>()?;
        Ok(Page { objects, prefixes, next: next_page_token.filter(|next| !next.is_empty()) })
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        let reply = self.send("GET", &self.object_url("storage", key), &[], Bytes::new()).await?;
        if reply.status() == 404 {
            return Ok(None);
        }
        Ok(Some(parse::<Resource>(reply)?.into_object()?.1))
    }

    async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes> {
        let url = format!(
            "{}?alt=media&generation={}",
            self.object_url("download/storage", key),
            escape(tag)
        );
        // Or an object that is stored compressed would be expanded, and the range ignored.
        let headers = [("range", range_header(&bytes)), ("accept-encoding", "gzip".into())];
        Ok(unchanged(self.send("GET", &url, &headers, Bytes::new()).await?)?.body)
    }

    async fn put(&self, to: &Destination, body: Bytes) -> Result<String> {
        let boundary = format!("{:032x}", rand::random::<u128>());
        let before = format!(
            "--{boundary}\r\nContent-Type: application/json\r\n\r\n{}\r\n--{boundary}\r\nContent-Type: {}\r\n\r\n",
            description(to),
            content_type(to).replace(['\r', '\n'], " "),
        );
        let body = [before.as_bytes(), &body, format!("\r\n--{boundary}--").as_bytes()].concat();
        let headers = [("content-type", format!("multipart/related; boundary={boundary}"))];
        let reply =
            self.send("POST", &self.upload_url("multipart", to), &headers, body.into()).await?;
        Ok(parse::<Resource>(reply)?.generation)
    }

    async fn begin_upload(&self, to: &Destination) -> Result<String> {
        let headers = [
            ("content-type", "application/json".into()),
            ("x-upload-content-type", content_type(to)),
            ("x-upload-content-length", to.size_bytes.to_string()),
        ];
        let reply = self
            .send("POST", &self.upload_url("resumable", to), &headers, description(to).into())
            .await?;
        succeeded(reply)?
            .header("location")
            .map(Into::into)
            .ok_or_else(|| refused("it opens no upload"))
    }

    async fn add_part(&self, to: &Destination, session: &str, part: &Part) -> Result<String> {
        let reply = self.send_chunk(to, session, part).await?;
        match reply.status() {
            RESUME_INCOMPLETE
                if reply.header("range") == Some(&range_header(&(0..part.bytes.end))) =>
            {
                Ok(String::new())
            }
            RESUME_INCOMPLETE => {
                Err(StoreError::Unavailable("it has kept only some of a part".into()))
            }
            _ => unchanged(reply).and(Err(refused("it has ended an upload early"))),
        }
    }

    async fn finish_upload(
        &self,
        to: &Destination,
        session: &str,
        _: &[String],
        last: &Part,
    ) -> Result<String> {
        let reply = self.send_chunk(to, session, last).await?;
        if reply.status() == RESUME_INCOMPLETE {
            return Err(StoreError::Unavailable("it has kept only some of a part".into()));
        }
        Ok(parse::<Resource>(unchanged(reply)?)?.generation)
    }

    async fn abort_upload(&self, _: &str, session: &str) -> Result<()> {
        self.send("DELETE", session, &[], Bytes::new()).await.map(drop)
    }

    async fn delete(&self, key: &str, tag: &str) -> Result<()> {
        let url = format!("{}?ifGenerationMatch={}", self.object_url("storage", key), escape(tag));
        unchanged(self.send("DELETE", &url, &[], Bytes::new()).await?).map(drop)
    }
}
