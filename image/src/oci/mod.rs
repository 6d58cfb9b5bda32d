//! Container images: from an index to one image, and from its layers to a root.
//!
//! Each byte is checked against a digest that leads back to the first document read, and each layer
//! also against the configuration. So the configuration's digest names the root's whole content.

mod digest;
pub mod documents;
mod error;
mod local;
mod platform;

use std::io::{self, Read};
use std::path::Path;

use self::digest::Checked;
pub use self::digest::Digest;
use self::documents::{Config, Descriptor, Manifest};
pub use self::error::ContainerError;
pub use self::local::Local;
pub use self::platform::Platform;
use crate::archive::Unpacker;
use crate::root::Root;
use crate::{Error, Result, Step, format};

const INDEX_DEPTH_MAX: usize = 8;

pub type Stream<'a> = Box<dyn Read + 'a>;

/// Holds content under its digest, and is not trusted to.
pub trait Store {
    fn blob(&self, digest: &Digest) -> Result<Stream<'_>>;

    fn manifest(&self, digest: &Digest) -> Result<Stream<'_>> {
        self.blob(digest)
    }
}

/// One image, whose layers are still to be read.
pub struct Plan<'a> {
    config: Vec<u8>,
    layers: Vec<Layer<'a>>,
}

struct Layer<'a> {
    /// Absent in the old form of `docker save`, where only the configuration has digests.
    descriptor: Option<Descriptor>,
    size_bytes: u64,
    open: Box<dyn FnOnce() -> Result<Stream<'a>> + 'a>,
}

impl<'a> Plan<'a> {
    pub fn of_manifest(
        store: &'a dyn Store,
        mut manifest: Manifest,
        platform: &Platform,
    ) -> Result<Self> {
        for _ in 0..INDEX_DEPTH_MAX {
            if let Some(config) = manifest.config {
                let config = config.read("configuration", store.blob(&config.digest)?)?;
                let layer = |descriptor: Descriptor| Layer {
                    size_bytes: descriptor.size,
                    descriptor: Some(descriptor.clone()),
                    open: Box::new(move || store.blob(&descriptor.digest)),
                };
                return Ok(Self {
                    config,
                    layers: manifest.layers.into_iter().map(layer).collect(),
                });
            }
            let next = choose(&manifest.manifests, platform)?;
            let json = next.read("manifest", store.manifest(&next.digest)?)?;
            manifest = documents::parse("manifest", &json)?;
        }
        Err(ContainerError::malformed("index", "it is nested too deeply").into())
    }

    /// The root, and the image's id.
    pub fn unpack(self, platform: &Platform, on_step: &dyn Fn(Step)) -> Result<(Root, String)> {
        let config: Config = documents::parse("configuration", &self.config)?;
        let diff_ids = config.rootfs.ok_or(ContainerError::NoRoot)?.diff_ids;
        if !config.platform.fits(platform) {
            return Err(platform.missing_among([&config.platform].into_iter()).into());
        }
        let count = self.layers.len();
        if diff_ids.len() != count {
            let cause = format!("it has digests for {} of {count} layers", diff_ids.len());
            return Err(ContainerError::malformed("configuration", cause).into());
        }
        let mut unpacker = Unpacker::new()?;
        for ((layer, diff_id), number) in self.layers.into_iter().zip(&diff_ids).zip(1..) {
            on_step(Step::Layer { number, count, size_bytes: layer.size_bytes });
            layer.apply(diff_id, &mut unpacker, on_step)?;
        }
        let mut process = config.config;
        process.working_dir = format!("/{}", process.working_dir.trim_start_matches('/'));
        let json = serde_json::to_vec(&process);
        let json = json.map_err(|error| ContainerError::malformed("configuration", error))?;
        unpacker.add_file(".coppice", "image.json", &json)?;
        let mut root = unpacker.finish()?;
        // A container runtime makes it, so an image need not.
        let directory = process.working_dir.as_bytes();
        root.make_directories(directory).map_err(Error::entry(directory))?;
        Ok((root, Digest::of(&self.config).hex))
    }
}

fn choose<'a>(all: &'a [Descriptor], wanted: &Platform) -> Result<&'a Descriptor, ContainerError> {
    let fitting = all.iter().filter(|each| each.platform.as_ref().is_none_or(|it| it.fits(wanted)));
    let rank = |each: &&Descriptor| {
        (each.platform.is_none(), each.platform.as_ref().map(|it| it.rank(wanted)))
    };
    fitting.min_by_key(rank).ok_or_else(|| match all {
        [] => ContainerError::NoRoot,
        _ => wanted.missing_among(all.iter().filter_map(|each| each.platform.as_ref())),
    })
}

impl Layer<'_> {
    fn apply(
        self,
        diff_id: &Digest,
        unpacker: &mut Unpacker,
        on_step: &dyn Fn(Step),
    ) -> Result<()> {
        // One byte more shows a blob that is too long, and an endless one ends.
        let stream = (self.open)()?.take(self.size_bytes.saturating_add(1));
        let stream = Reported { stream, on_step };
        let Some(descriptor) = self.descriptor else { return unpack(stream, diff_id, unpacker) };
        let mut stored = Checked::new(stream, &descriptor.digest);
        let unpacked = unpack(&mut stored, diff_id, unpacker);
        if !matches!(unpacked, Err(Error::Spool(..))) {
            // First, because a wrong blob is the cause of whatever else is wrong with it.
            descriptor.check_size(stored.finish()?)?;
        }
        unpacked
    }
}

fn unpack(stream: impl Read, diff_id: &Digest, unpacker: &mut Unpacker) -> Result<()> {
    let name = format!("layer {diff_id}");
    let name = Path::new(&name);
    let mut tar = Checked::new(format::open_tar(stream).map_err(Error::damaged(name))?, diff_id);
    let added = unpacker.add_layer(name, &mut tar);
    if !matches!(added, Err(Error::Spool(..))) {
        tar.finish()?;
    }
    added
}

struct Reported<'a, R> {
    stream: R,
    on_step: &'a dyn Fn(Step),
}

impl<R: Read> Read for Reported<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).inspect(|&length| (self.on_step)(Step::Read(length as u64)))
    }
}
