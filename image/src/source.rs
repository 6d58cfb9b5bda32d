//! Tells a path from a registry reference. Only a form that no mistyped path has reaches the network.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::registry::Reference;
use crate::{Error, Result};

const REGISTRY_PREFIX: &str = "docker://";
/// How skopeo and podman name local images. The content tells which it is all the same.
const LOCAL_PREFIXES: [&[u8]; 3] = [b"oci:", b"oci-archive:", b"docker-archive:"];

#[derive(Debug, PartialEq, Eq)]
pub enum Source {
    Local { path: PathBuf, tag: Option<String> },
    Registry(Reference),
}

impl Source {
    pub fn parse(typed: &Path) -> Result<Self> {
        let text = typed.to_str().unwrap_or_default().trim();
        if let Some(reference) = text.strip_prefix(REGISTRY_PREFIX) {
            return Ok(Self::Registry(reference.parse()?));
        }
        let bytes = typed.as_os_str().as_bytes();
        let bare = LOCAL_PREFIXES.iter().find_map(|prefix| bytes.strip_prefix(*prefix));
        if let Some(local) = Self::find(bytes).or_else(|| Self::find(bare?)) {
            return Ok(local);
        }
        match text.split_once('/') {
            Some((host, _)) if is_host_and_port(host) && !Path::new(host).exists() => {
                Ok(Self::Registry(text.parse()?))
            }
            _ => Err(Error::Absent(typed.to_owned())),
        }
    }

    /// The longest part of `PATH[:TAG]` that exists is the path. Either may have colons.
    fn find(typed: &[u8]) -> Option<Self> {
        let colons = (0..typed.len()).rev().filter(|&index| typed[index] == b':');
        std::iter::once(typed.len()).chain(colons).find_map(|end| {
            let path = Path::new(OsStr::from_bytes(&typed[..end]));
            let tag = typed.get(end + 1..).map(|tag| String::from_utf8_lossy(tag).into_owned());
            // Any other failure is for whoever opens it to report.
            let is_absent =
                path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
            (!is_absent).then(|| Self::Local { path: path.to_owned(), tag })
        })
    }
}

fn is_host_and_port(text: &str) -> bool {
    text.rsplit_once(':').is_some_and(|(host, port)| {
        let is_host = host == "localhost" || host.contains('.') || host.starts_with('[');
        is_host && port.parse::<u16>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_be_a_mistyped_path_is_never_a_reference() {
        let paths =
            "python python:3.12 roots/app images.d/app:v1 backup:2024/root ./a.b:1/c oci:gone:v1";
        for typed in paths.split(' ') {
            assert!(matches!(Source::parse(typed.as_ref()), Err(Error::Absent(_))), "{typed}");
        }
        for typed in ["docker://python", "localhost:5000/app", "[::1]:5000/app", "a.test:443/b:c"] {
            assert!(matches!(Source::parse(typed.as_ref()), Ok(Source::Registry(_))), "{typed}");
        }
    }

    #[test]
    fn a_tag_follows_the_longest_path_that_exists() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a:b");
        std::fs::create_dir(&path).unwrap();
        for (before, after, tag) in [("", "", None), ("oci:", ":app:v1", Some("app:v1"))] {
            let source = Source::parse(format!("{before}{}{after}", path.display()).as_ref());
            let expected = Source::Local { path: path.clone(), tag: tag.map(String::from) };
            assert_eq!(source.unwrap(), expected);
        }
    }
}
