//! One connection, and the forms of request that the calls are made of.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Instant;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, LINK, UPGRADE};
use hyper::http::request::Builder;
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::address::Sender;
use crate::api::{self, ErrorBody, PAGE_ITEMS_MAX, Page, Paging};
use crate::error::Result;
use crate::{Address, ClientError, Remote};

pub(crate) type Body = UnsyncBoxBody<Bytes, Infallible>;

/// One connection to a host, which is made again if it has ended between two calls. It needs a
/// Tokio runtime. For calls at the same time, connect several from one [`Address`].
pub struct Client {
    address: Address,
    sender: Sender,
    last_used: Instant,
    key: Option<String>,
}

impl Client {
    /// Connects to the host that serves `directory`, as an admin.
    pub async fn connect(directory: impl Into<PathBuf>) -> Result<Self> {
        Self::open(Address::Directory(directory.into())).await
    }

    pub async fn connect_remote(remote: Remote) -> Result<Self> {
        Self::open(Address::Remote(remote)).await
    }

    pub(crate) async fn open(address: Address) -> Result<Self> {
        Ok(Self { sender: address.dial().await?, address, last_used: Instant::now(), key: None })
    }

    /// Gives the next call that is not a plain read an idempotency key. Repeating that call with the
    /// same key gives the first reply, and has no second effect.
    pub fn with_key(&mut self, key: impl Into<String>) -> &mut Self {
        self.key = Some(key.into());
        self
    }

    /// A reply with an error status becomes an error.
    pub(crate) async fn send(
        &mut self,
        mut head: Builder,
        body: Body,
    ) -> Result<Response<Incoming>> {
        if let Some(key) = self.key.take_if(|_| head.method_ref() != Some(&Method::GET)) {
            head = head.header(api::KEY_HEADER, key);
        }
        let (head, is_stale) = match &self.address {
            Address::Directory(_) => (head.header(HOST, "coppice"), false),
            Address::Remote(remote) => (
                head.header(HOST, &remote.authority).header(AUTHORIZATION, &remote.authorization),
                // The host may be closing an idle connection just now.
                self.last_used.elapsed() > api::IDLE_TIME_MAX / 2,
            ),
        };
        let request = head.body(body).map_err(bad_request)?;
        if is_stale || self.sender.ready().await.is_err() {
            self.sender = self.address.dial().await?;
            self.sender.ready().await?;
        }
        self.last_used = Instant::now();
        let response = self.sender.send_request(request).await?;
        if response.status().is_client_error() || response.status().is_server_error() {
            return Err(read_json::<ErrorBody>(response).await?.error.into());
        }
        Ok(response)
    }

    /// Turns the connection into one for another protocol.
    pub(crate) async fn upgrade(&mut self, head: Builder, protocol: &str) -> Result<Upgraded> {
        let head = head.header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        Ok(hyper::upgrade::on(self.send(head, Body::default()).await?).await?)
    }

    /// Sends nothing, and receives JSON.
    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
    ) -> Result<T> {
        read_json(self.send(Request::builder().method(method).uri(path), Body::default()).await?)
            .await
    }

    /// Sends JSON, and receives JSON.
    pub(crate) async fn call_with<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        body: impl Serialize,
    ) -> Result<T> {
        let head =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, "application/json");
        let json = serde_json::to_vec(&body).map_err(bad_request)?;
        read_json(self.send(head, Full::from(json).boxed_unsync()).await?).await
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &mut self,
        path: &str,
        body: impl Serialize,
    ) -> Result<T> {
        self.call_with(Method::POST, path, body).await
    }

    /// `start` ends in `?` or `&`.
    pub(crate) async fn page<T: DeserializeOwned>(
        &mut self,
        start: &str,
        paging: &Paging,
    ) -> Result<Page<T>> {
        let head = Request::get(format!("{start}{}", query(paging)?));
        let response = self.send(head, Body::default()).await?;
        let next = response.headers().get(LINK).map(|link| {
            let cursor = link.to_str().ok().and_then(cursor_of);
            cursor.ok_or_else(|| ClientError::Reply("its link has no cursor".into()))
        });
        Ok(Page { next: next.transpose()?, items: read_json(response).await? })
    }

    pub(crate) async fn all_pages<T: DeserializeOwned>(&mut self, start: &str) -> Result<Vec<T>> {
        let (mut all, mut paging) =
            (Vec::new(), Paging { limit: Some(PAGE_ITEMS_MAX), cursor: None });
        loop {
            let Page { items, next } = self.page::<T>(start, &paging).await?;
            all.extend(items);
            if next.is_none() {
                return Ok(all);
            }
            paging.cursor = next;
        }
    }
}

fn cursor_of(link: &str) -> Option<String> {
    let query = link.split_once('?')?.1.split_once('>')?.0;
    let mut pairs = url::form_urlencoded::parse(query.as_bytes());
    Some(pairs.find(|(name, _)| name == "cursor")?.1.into_owned())
}

pub(crate) fn query(parameters: impl Serialize) -> Result<String> {
    serde_urlencoded::to_string(parameters).map_err(bad_request)
}

fn bad_request(error: impl ToString) -> ClientError {
    ClientError::Request(error.to_string())
}

pub(crate) fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| ClientError::Reply(error.to_string()))
}

pub(crate) async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    parse_json(&response.into_body().collect().await?.to_bytes())
}
