//! Blocking requests that follow redirects and outlast passing faults.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, Bytes};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, redirect};
use tokio::runtime::Runtime;
use url::{Host, Url};

use super::RegistryError;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(30);
const SILENCE_MAX: Duration = Duration::from_secs(120);
const REDIRECTS_MAX: usize = 10;
const RETRIES_MAX: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(15);

pub struct Http {
    client: Client,
    runtime: Runtime,
}

pub fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    })
}

impl Http {
    pub fn new(registry: &Url) -> Result<Self, RegistryError> {
        let host = registry.authority();
        // Its one thread keeps connections going while the caller unpacks.
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(|error| RegistryError::Unreachable {
            host: host.to_owned(),
            cause: error.to_string(),
        })?;
        let builder = Client::builder()
            .user_agent(concat!("coppice/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIME_MAX)
            .read_timeout(SILENCE_MAX);
        let builder = if is_loopback(registry) { builder.no_proxy() } else { builder };
        let client = builder.build().map_err(|error| RegistryError::unreachable(host, error))?;
        Ok(Self { client, runtime })
    }

    /// `authorization` goes to the scheme, host and port of `first` alone, wherever that redirects.
    pub fn get(
        &self,
        first: &Url,
        headers: &HeaderMap,
        authorization: Option<&str>,
    ) -> Result<Response, RegistryError> {
        let broken = |cause| RegistryError::Protocol { host: first.authority().into(), cause };
        let authorization = authorization.map(HeaderValue::from_str).transpose();
        let authorization = authorization.map_err(|_| broken("its token is not text"))?;
        let mut url = first.clone();
        for _ in 0..=REDIRECTS_MAX {
            let mut headers = headers.clone();
            if let Some(mut value) =
                authorization.clone().filter(|_| url.origin() == first.origin())
            {
                value.set_sensitive(true);
                headers.insert(AUTHORIZATION, value);
            }
            let response =
                self.send(&url, || self.client.get(url.clone()).headers(headers.clone()))?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
            let next = location.and_then(|location| url.join(location).ok());
            let next = next.ok_or_else(|| broken("it redirects to nowhere"))?;
            if url.scheme() == "https" && next.scheme() != "https" {
                return Err(broken("it redirects from TLS to plain HTTP"));
            }
            url = next;
        }
        Err(broken("it redirects without end"))
    }

    /// Follows no redirect, since the form holds a secret.
    pub fn post_form(&self, url: &Url, form: &str) -> Result<Response, RegistryError> {
        self.send(url, || {
            let request = self.client.post(url.clone()).body(form.to_owned());
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        })
    }

    pub fn body(&self, response: Response) -> Body<'_> {
        Body { runtime: &self.runtime, response, chunk: Bytes::new() }
    }

    fn send(
        &self,
        url: &Url,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<Response, RegistryError> {
        let mut retries = 0;
        loop {
            let outcome = self.runtime.block_on(async { request().send().await });
            let may_pass = match &outcome {
                Ok(response) => matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504),
                Err(error) => !error.is_connect() && !error.is_timeout() && !error.is_builder(),
            };
            if !may_pass || retries == RETRIES_MAX {
                return outcome.map_err(|error| RegistryError::unreachable(url.authority(), error));
            }
            let asked = outcome.ok().and_then(|response| {
                response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok()
            });
            let pause = asked.map_or(FIRST_PAUSE * (1 << retries), Duration::from_secs);
            std::thread::sleep(pause.min(PAUSE_MAX));
            retries += 1;
        }
    }
}

pub struct Body<'a> {
    runtime: &'a Runtime,
    response: Response,
    chunk: Bytes,
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self.runtime.block_on(self.response.chunk()) {
                Ok(Some(chunk)) => self.chunk = chunk,
                Ok(None) => return Ok(0),
                Err(error) => {
                    let host = self.response.url().authority();
                    return Err(io::Error::other(RegistryError::unreachable(host, error)));
                }
            }
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
