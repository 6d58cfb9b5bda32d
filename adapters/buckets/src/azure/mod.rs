//! Azure Blob Storage. Large files go as blocks, which nobody sees until their list is committed.

mod listing;

use std::ops::Range;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use coppice_bucket::Settings;
use coppice_bucket::store::{
    Abilities, Destination, Object, Page, Part, PartContent, Store, StoreError,
};
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider, MicrosoftAzureBuilder};
use object_store::client::HttpClient;

use crate::environment::{AZURE, AZURE_ACCOUNT};
use crate::rest::{self, Reply, escape, query};
use crate::{by_status, quote, range_header, refused, unavailable, unquote};

type Result<T> = std::result::Result<T, StoreError>;
type Headers = Vec<(String, String)>;

const USER_PREFIX: &str = "x-ms-meta-";

pub(crate) struct Azure {
    client: HttpClient,
    credentials: AzureCredentialProvider,
    account: String,
    container_url: String,
}

fn header(name: &str, value: impl Into<String>) -> (String, String) {
    (name.into(), value.into())
}

fn creation_headers(to: &Destination) -> Headers {
    let content =
        to.metadata.content.iter().map(|(name, value)| header(&format!("x-ms-blob-{name}"), value));
    let user =
        to.metadata.user.iter().map(|(name, value)| header(&format!("{USER_PREFIX}{name}"), value));
    let condition = match &to.replaces {
        Some(tag) => header("if-match", quote(tag)),
        None => header("if-none-match", "*"),
    };
    content.chain(user).chain([condition]).collect()
}

fn tag(reply: Reply) -> Result<String> {
    reply.header("etag").map(unquote).ok_or_else(|| refused("the store gives no ETag"))
}

impl Azure {
    pub fn new(settings: &Settings) -> Result<Self> {
        let (variables, container) = (&settings.credentials.variables, &settings.location.bucket);
        let has = |name: &str| variables.contains_key(&format!("AZURE_{name}"));
        let has_secret = has("STORAGE_ACCOUNT_KEY")
            || has("STORAGE_SAS_TOKEN")
            || has("CLIENT_ID") && has("CLIENT_SECRET") && has("TENANT_ID");
        // Without one, object_store would ask the metadata service.
        let account = variables
            .get(AZURE_ACCOUNT)
            .filter(|_| has_secret || settings.credentials.uses_host_role);
        let account = account.ok_or_else(|| {
            refused(format!(
                "set {AZURE_ACCOUNT}, and set AZURE_STORAGE_ACCOUNT_KEY or add --host-role"
            ))
        })?;
        if !account.chars().all(|letter| letter.is_ascii_alphanumeric()) {
            return Err(refused(format!("{AZURE_ACCOUNT} may hold only letters and digits")));
        }
        let mut builder = match settings.credentials.uses_host_role {
            true => MicrosoftAzureBuilder::from_env(),
            false => MicrosoftAzureBuilder::new(),
        };
        for (name, _) in AZURE {
            if let (Ok(key), Some(value)) =
                (name.to_ascii_lowercase().parse(), variables.get(*name))
            {
                builder = builder.with_config(key, value);
            }
        }
        let store = builder
            .with_container_name(container)
            .with_retry(rest::no_retries())
            .build()
            .map_err(refused)?;
        let usual = format!("https://{account}.blob.core.windows.net");
        let endpoint = settings.endpoint.as_ref().unwrap_or(&usual).trim_end_matches('/');
        Ok(Self {
            client: rest::client()?,
            credentials: store.credentials().clone(),
            account: account.clone(),
            container_url: format!("{endpoint}/{container}"),
        })
    }

    fn url(&self, key: &str) -> String {
        format!("{}/{}", self.container_url, escape(key).replace("%2F", "/"))
    }

    async fn send(&self, method: &str, url: &str, headers: Headers, body: Bytes) -> Result<Reply> {
        let credential =
            self.credentials.get_credential().await.map_err(|error| unavailable(&error))?;
        let mut request = rest::request(method, url, &headers, body)?;
        AzureAuthorizer::new(&credential, &self.account)
            .try_authorize(&mut request)
            .map_err(refused)?;
        let reply = rest::send(&self.client, request).await?;
        match (reply.status(), reply.header("x-ms-error-code").unwrap_or_default()) {
            (200..300, _) => Ok(reply),
            (_, "BlobNotFound" | "BlobAlreadyExists" | "InvalidBlockList") => {
                Err(StoreError::Changed)
            }
            (409 | 412, code) if code != "ConditionNotMet" => Err(refused(code)),
            (status, code) => Err(by_status(status, code)),
        }
    }
}

#[async_trait]
impl Store for Azure {
    fn abilities(&self) -> Abilities {
        Abilities {
            copies_parts: false,
            needs_equal_parts: false,
            needs_parts_in_order: false,
            lists_in_order: false,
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
            ("prefix", Some(prefix).filter(|prefix| !prefix.is_empty())),
            ("delimiter", is_shallow.then_some("/")),
            ("maxresults", Some(&count_max.to_string())),
            ("marker", next),
        ]);
        let url =
            format!("{}?restype=container&comp=list&include=metadata&{query}", self.container_url);
        listing::page(&self.send("GET", &url, vec![], Bytes::new()).await?.body)
    }

    async fn head(&self, key: &str) -> Result<Option<Object>> {
        let reply = match self.send("HEAD", &self.url(key), vec![], Bytes::new()).await {
            Err(StoreError::Changed) => return Ok(None),
            reply => reply?,
        };
        let text =
            |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let headers = Vec::from_iter(
            reply.head.headers.iter().map(|(name, value)| header(name.as_str(), text(value))),
        );
        let user = headers
            .iter()
            .filter_map(|(name, value)| Some(header(name.strip_prefix(USER_PREFIX)?, value)));
        let user = user.collect();
        listing::object(headers, user).map(Some)
    }

    async fn get(&self, key: &str, tag: &str, bytes: Range<u64>) -> Result<Bytes> {
        let headers = vec![header("range", range_header(&bytes)), header("if-match", quote(tag))];
        Ok(self.send("GET", &self.url(key), headers, Bytes::new()).await?.body)
    }

    async fn put(&self, to: &Destination, body: Bytes) -> Result<String> {
        let headers = [creation_headers(to), vec![header("x-ms-blob-type", "BlockBlob")]].concat();
        tag(self.send("PUT", &self.url(&to.key), headers, body).await?)
    }

    /// The id keeps its blocks apart from anyone else's.
    async fn begin_upload(&self, _: &Destination) -> Result<String> {
        Ok(format!("{:024x}", rand::random::<u128>() >> 32))
    }

    async fn add_part(&self, to: &Destination, upload: &str, part: &Part) -> Result<String> {
        let PartContent::Bytes(body) = &part.content else {
            return Err(refused("Azure copies no parts"));
        };
        let block = BASE64_STANDARD.encode(format!("{upload}{:06}", part.index));
        let url = format!("{}?comp=block&blockid={}", self.url(&to.key), escape(&block));
        self.send("PUT", &url, vec![], body.clone()).await.map(|_| block)
    }

    async fn finish_upload(
        &self,
        to: &Destination,
        upload: &str,
        blocks: &[String],
        last: &Part,
    ) -> Result<String> {
        let last = self.add_part(to, upload, last).await?;
        let blocks = String::from_iter(
            blocks.iter().chain([&last]).map(|block| format!("<Latest>{block}</Latest>")),
        );
        let list =
            format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>");
        let url = format!("{}?comp=blocklist", self.url(&to.key));
        tag(self.send("PUT", &url, creation_headers(to), list.into()).await?)
    }

    /// Azure drops blocks that were never committed after a week.
    async fn abort_upload(&self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, key: &str, tag: &str) -> Result<()> {
        self.send("DELETE", &self.url(key), vec![header("if-match", quote(tag))], Bytes::new())
            .await
            .map(drop)
    }
}
