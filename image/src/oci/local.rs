//! OCI layouts and what `docker save` writes, as a directory or a tar file.

use std::fs::File;
use std::io;
use std::path::{Component, Path};

use serde::de::DeserializeOwned;

use super::documents::{self, Descriptor, Manifest, Saved};
use super::{ContainerError, Digest, Layer, Plan, Platform, Store, Stream};
use crate::root::Root;
use crate::{Error, Result};

/// The fuller name comes first.
const NAME_ANNOTATIONS: [&str; 2] =
    ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub enum Local<'a> {
    Directory(&'a Path),
    Archive(&'a Path, &'a Root),
}

impl Local<'_> {
    pub fn holds_images(&self) -> bool {
        let is_saved = || {
            self.has("repositories")
                || self.document::<Vec<Saved>>("manifest.json").is_ok_and(|all| !all.is_empty())
        };
        self.is_layout() || (self.has("manifest.json") && is_saved())
    }

    pub fn plan(&self, tag: Option<&str>, platform: &Platform) -> Result<Plan<'_>> {
        if self.is_layout() {
            let mut index: Manifest = self.document("index.json")?;
            // Docker leaves the index empty when it saves an image by its id.
            if !index.manifests.is_empty() || !self.has("manifest.json") {
                index.manifests = select_from_index(index.manifests, tag)?;
                return Plan::of_manifest(self, index, platform);
            }
        }
        let all: Vec<Saved> = self.document("manifest.json")?;
        let tags = || all.iter().flat_map(|saved| saved.repo_tags.clone()).collect();
        match select(&all, tag, |saved| saved.repo_tags.clone())?[..] {
            [saved] => self.plan_saved(saved),
            _ => Err(ContainerError::SeveralImages(tags()).into()),
        }
    }

    fn plan_saved(&self, saved: &Saved) -> Result<Plan<'_>> {
        let config = documents::read("configuration", self.open(&saved.config)?.0)?;
        // `HEX.json`, `blobs/sha256/HEX` or `sha256:HEX`, depending on who saved it.
        let hex = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next();
        if let Ok(digest) = format!("sha256:{}", hex.unwrap_or_default()).parse::<Digest>() {
            digest.check(&config)?;
        }
        let layer = |name: &String| {
            let (size_bytes, name) = (self.open(name)?.1, name.clone());
            let open = Box::new(move || Ok(self.open(&name)?.0));
            Ok(Layer { descriptor: None, size_bytes, open })
        };
        Ok(Plan { config, layers: saved.layers.iter().map(layer).collect::<Result<_>>()? })
    }

    fn is_layout(&self) -> bool {
        self.has("oci-layout") && self.has("index.json")
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Directory(top) => top.join(name).exists(),
            Self::Archive(_, root) => root.has(name),
        }
    }

    fn document<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        Ok(documents::parse(name, &documents::read(name, self.open(name)?.0)?)?)
    }

    /// A regular file, and its size.
    fn open(&self, name: &str) -> Result<(Stream<'_>, u64)> {
        let (Self::Directory(top) | Self::Archive(top, _)) = self;
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(is_inside) {
            let cause = format!("{name:?} leads out of it");
            return Err(ContainerError::malformed("manifest.json", cause).into());
        }
        let path = top.join(name);
        let absent = || Error::Read(path.clone(), io::Error::other("the image lacks this file"));
        match self {
            Self::Archive(_, root) => {
                let data = root.file(name.as_bytes()).ok_or_else(absent)?;
                Ok((Box::new(data.reader()), data.size_bytes))
            }
            Self::Directory(_) => {
                let metadata = path.metadata().map_err(Error::reading(&path))?;
                if !metadata.is_file() {
                    return Err(absent());
                }
                Ok((Box::new(File::open(&path).map_err(Error::reading(&path))?), metadata.len()))
            }
        }
    }
}

impl Store for Local<'_> {
    fn blob(&self, digest: &Digest) -> Result<Stream<'_>> {
        Ok(self.open(&digest.path())?.0)
    }
}

/// The entries of one image, which may be one for each platform.
fn select_from_index(all: Vec<Descriptor>, tag: Option<&str>) -> Result<Vec<Descriptor>> {
    let names = |each: &Descriptor| -> Vec<String> {
        let annotated = NAME_ANNOTATIONS.iter().filter_map(|key| each.annotations.get(*key));
        annotated.cloned().chain([each.digest.to_string()]).collect()
    };
    let chosen = select(&all, tag, names)?;
    let differ = |one: &Descriptor, other: &Descriptor| {
        let are_platforms = one.platform != other.platform && one.annotations == other.annotations;
        let is_attestation =
            |it: &Descriptor| it.annotations.contains_key("vnd.docker.reference.type");
        one.digest != other.digest
            && !are_platforms
            && !is_attestation(one)
            && !is_attestation(other)
    };
    if chosen.iter().any(|each| differ(each, chosen[0])) {
        let tags = chosen.into_iter().flat_map(|each| names(each).into_iter().next());
        return Err(ContainerError::SeveralImages(tags.collect()).into());
    }
    Ok(chosen.into_iter().cloned().collect())
}

/// At least one of `all`: those that have the name, or else whose name is a longer form of it.
fn select<'a, T>(
    all: &'a [T],
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<&'a T>, ContainerError> {
    let Some(wanted) = tag else {
        return if all.is_empty() {
            Err(ContainerError::NoImage)
        } else {
            Ok(all.iter().collect())
        };
    };
    let latest = format!("{wanted}:latest");
    let is_short_for = |name: &str, short: &str| {
        name.strip_suffix(short).is_some_and(|rest| rest.is_empty() || rest.ends_with(['/', ':']))
    };
    let tests: [&dyn Fn(&String) -> bool; 2] =
        [&|name| name == wanted, &|name| is_short_for(name, wanted) || is_short_for(name, &latest)];
    let passing = |test| Vec::from_iter(all.iter().filter(|each| names(each).iter().any(test)));
    tests.into_iter().map(passing).find(|found| !found.is_empty()).ok_or_else(|| {
        let tags = all.iter().filter_map(|each| names(each).into_iter().next()).collect();
        ContainerError::NoSuchTag { wanted: wanted.to_owned(), tags }
    })
}
