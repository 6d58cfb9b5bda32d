//! The bucket, key and parameters in a request's URL.

use std::sync::Arc;

use coppice_engine::Reference;
use coppice_objects::{KEY_BYTES_MAX, ObjectError};
use hyper::http::request::Parts;
use s3s::host::{S3Host, VirtualHost};

use crate::Result;
use crate::error::{fault, invalid_argument, of_object};
use crate::text::Headers;

/// The names under which a bucket is a subdomain.
#[derive(Clone)]
pub struct Domains(Arc<[String]>);

impl Domains {
    pub fn new(names: &[String]) -> Self {
        let bare = |name: &str| without_port(name).trim_matches('.').to_ascii_lowercase();
        Self(names.iter().map(String::as_str).chain(["localhost"]).map(bare).collect())
    }

    fn bucket_in(&self, host: &str) -> Option<String> {
        let host = without_port(host).to_ascii_lowercase();
        let bucket = |domain: &String| host.strip_suffix(domain)?.strip_suffix('.');
        let shortest = self.0.iter().filter_map(bucket).min_by_key(|bucket| bucket.len());
        shortest.filter(|_| !self.0.contains(&host)).map(str::to_owned)
    }
}

fn without_port(host: &str) -> &str {
    host.split(':').next().unwrap_or(host)
}

impl S3Host for Domains {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> Result<VirtualHost<'a>> {
        Ok(self.bucket_in(host).into_iter().fold(VirtualHost::new(host), VirtualHost::with_bucket))
    }
}

/// A bucket or key is empty if the URL has none.
#[derive(Clone)]
pub struct Address {
    pub bucket: String,
    pub key: String,
    pub parameters: Vec<(String, String)>,
}

impl Address {
    pub fn parse(request: &Parts, domains: &Domains) -> Result<Self> {
        let unreadable = || fault(400, "InvalidURI", "Couldn't parse the specified URI.");
        let path = urlencoding::decode(request.uri.path()).map_err(|_| unreadable())?;
        let path = path.strip_prefix('/').ok_or_else(unreadable)?;
        let (bucket, key) = match request.headers.text("host").and_then(|it| domains.bucket_in(it))
        {
            Some(bucket) => (bucket, path),
            None => {
                let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
                (bucket.to_owned(), key)
            }
        };
        if key.len() > KEY_BYTES_MAX {
            return Err(of_object(ObjectError::KeyTooLong));
        }
        let query = request.uri.query().unwrap_or_default();
        let mut parameters: Vec<(String, String)> =
            serde_urlencoded::from_str(query).map_err(|_| unreadable())?;
        parameters.sort();
        // Those who check the signature and those who act must not be able to choose differently.
        if let Some(twice) = parameters.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(invalid_argument(format!("the parameter {} is given twice", twice[0].0)));
        }
        if bucket.is_empty() && !path.is_empty() {
            return Err(unreadable());
        }
        Ok(Self { bucket, key: key.to_owned(), parameters })
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }
}

/// `VOL`, or `VOL--LABEL` for a checkpoint.
pub fn reference(bucket: &str) -> Result<Reference> {
    let parsed = match bucket.split_once("--") {
        Some((volume, label)) => {
            volume.parse().and_then(|volume| Ok(Reference { volume, label: Some(label.parse()?) }))
        }
        None => bucket.parse().map(|volume| Reference { volume, label: None }),
    };
    parsed.map_err(|error| fault(400, "InvalidBucketName", error.to_string()))
}
