use std::str::FromStr;

use url::Url;

use super::RegistryError;
use crate::oci::Digest;

/// Where a reference without a host points, and the other names of that registry.
const DEFAULT_HOST: &str = "registry-1.docker.io";
const DEFAULT_HOST_ALIASES: [&str; 2] = ["docker.io", "index.docker.io"];
/// The name under which `docker login` keeps its credentials.
const DEFAULT_HOST_LOGIN: &str = "https://index.docker.io/v1/";
const TAG_BYTES_MAX: usize = 128;

/// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`. Its parts are safe in a URL.
#[derive(Debug, PartialEq, Eq)]
pub struct Reference {
    pub host: String,
    pub name: String,
    pub tag: String,
    /// Outranks the tag.
    pub digest: Option<Digest>,
}

impl Reference {
    pub fn login_name(&self) -> &str {
        if self.host == DEFAULT_HOST { DEFAULT_HOST_LOGIN } else { &self.host }
    }

    /// Whether a key of `config.json` means this registry. Some are whole URLs.
    pub fn is_at(&self, key: &str) -> bool {
        let bare = key.split_once("://").map_or(key, |(_, rest)| rest);
        bare.split('/').next().is_some_and(|host| canonical(host) == self.host)
    }
}

fn canonical(host: &str) -> String {
    let host = host.to_lowercase();
    if DEFAULT_HOST_ALIASES.contains(&host.as_str()) { DEFAULT_HOST.to_owned() } else { host }
}

impl FromStr for Reference {
    type Err = RegistryError;

    fn from_str(text: &str) -> Result<Self, RegistryError> {
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(digest.parse().or(Err(RegistryError::Reference))?)),
            None => (text, None),
        };
        let is_host = |first: &str| first == "localhost" || first.contains(['.', ':']);
        let (host, rest) = text
            .split_once('/')
            .filter(|(first, _)| is_host(first))
            .unwrap_or((DEFAULT_HOST, text));
        let (host, (name, tag)) =
            (canonical(host), rest.split_once(':').unwrap_or((rest, "latest")));
        let is_made_of = |text: &str, others: &str| {
            text.starts_with(|first: char| first.is_ascii_alphanumeric() || "_[".contains(first))
                && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
        };
        let is_valid = is_made_of(&host, ".-:[]")
            && Url::parse(&format!("https://{host}")).is_ok()
            && name.split('/').all(|part| is_made_of(part, "._-") && part == part.to_lowercase())
            && is_made_of(tag, "._-")
            && tag.len() <= TAG_BYTES_MAX;
        if !is_valid {
            return Err(RegistryError::Reference);
        }
        let prefix = if host == DEFAULT_HOST && !name.contains('/') { "library/" } else { "" };
        Ok(Self { host, name: format!("{prefix}{name}"), tag: tag.to_owned(), digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_docker_reads_them() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, host, name, tag) in [
            ("python", DEFAULT_HOST, "library/python", "latest"),
            ("docker.io/python:3.12", DEFAULT_HOST, "library/python", "3.12"),
            ("team/app:V_1", DEFAULT_HOST, "team/app", "V_1"),
            ("localhost/app", "localhost", "app", "latest"),
            (&format!("A.test:5000/a/b-c:1@{digest}"), "a.test:5000", "a/b-c", "1"),
        ] {
            let parsed: Reference = text.parse().unwrap();
            assert_eq!((&*parsed.host, &*parsed.name, &*parsed.tag), (host, name, tag));
            assert_eq!(parsed.digest.is_some(), text.contains('@'));
            assert!(parsed.is_at(parsed.login_name()) && !parsed.is_at("https://b.test/v1/"));
        }
    }

    #[test]
    fn nothing_that_could_change_a_url_is_taken() {
        let bad =
            "|App|a:|a.test/|a.test/../b|a/b?c|a#b|a:b/../c|me:pw@a.test/b|a@sha256:00|a.test:x/b";
        for text in bad.split('|') {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
