use bytes::Bytes;
use coppice_log::Extent;
use tokio::sync::RwLockReadGuard;

use super::{Content, Found, Item, KeyedVolume, Lookup, Place, RUN_BYTES_MAX, Source};
use crate::VolumeError;
use crate::forest::Planted;
use crate::tables::SnapshotId;

/// The shortest run still takes whole chunks to load.
const RUNS_AT_ONCE_MAX: usize = 512;

static ZEROES: [u8; RUN_BYTES_MAX] = [0; RUN_BYTES_MAX];

/// What a hole of `length` bytes reads as.
pub fn zeroes(length: u64) -> impl Iterator<Item = Bytes> {
    let part =
        move |start| Bytes::from_static(&ZEROES[..RUN_BYTES_MAX.min((length - start) as usize)]);
    (0..length).step_by(RUN_BYTES_MAX).map(part)
}

/// A state that holds still. Writers wait for it, so drop it before loading runs.
pub struct View<'a> {
    volume: &'a KeyedVolume,
    mark: Mark,
    _still: RwLockReadGuard<'a, ()>,
}

/// Says how old the runs of a view are.
#[derive(Clone, Copy)]
pub struct Mark(SnapshotId);

impl View<'_> {
    pub fn mark(&self) -> Mark {
        self.mark
    }
}

impl Source for View<'_> {
    type Error = VolumeError;

    fn resolve(&self, lookup: Lookup) -> impl Future<Output = Result<Found, VolumeError>> + Send {
        self.volume.resolve(lookup)
    }
}

impl KeyedVolume {
    pub async fn view(&self) -> View<'_> {
        let _still = self.stillness.read().await;
        View { volume: self, mark: self.mark(), _still }
    }

    pub(super) fn mark(&self) -> Mark {
        Mark(self.backing.snapshot().stack().floor)
    }

    pub(super) async fn resolve(&self, upper: Lookup) -> Result<Found, VolumeError> {
        while upper.first_open().is_some() {
            let mut lookup = upper.clone();
            let stack = self.backing.consult(&mut lookup)?;
            let found = lookup.finish(&self.context.forest.items, Item::root(&stack.root)).await;
            if found.is_ok() || !Box::pin(self.backing.has_left(&self.context, stack.floor)).await?
            {
                return Ok(found?);
            }
        }
        Ok(upper.into_found())
    }

    /// The bytes of each run. `None` if some were overwritten and reclaimed since `mark`: look them
    /// up again. It cannot read runs that are in a bucket.
    pub async fn load(&self, runs: &[Item], mark: Mark) -> Result<Option<Vec<Bytes>>, VolumeError> {
        if runs.len() <= RUNS_AT_ONCE_MAX {
            return self.load_few(runs, mark).await;
        }
        let mut loaded = Vec::with_capacity(runs.len());
        for few in runs.chunks(RUNS_AT_ONCE_MAX) {
            let Some(parts) = self.load_few(few, mark).await? else { return Ok(None) };
            loaded.extend(parts.iter().map(|part| Bytes::copy_from_slice(part)));
        }
        Ok(Some(loaded))
    }

    async fn load_few(&self, runs: &[Item], mark: Mark) -> Result<Option<Vec<Bytes>>, VolumeError> {
        if let Some(run) = runs.iter().find(|run| run.is_in_bucket()) {
            return Err(VolumeError::MalformedItem(run.key.object));
        }
        let segments = &self.context.segments;
        let extents = runs.iter().map(coppice_tree::Entry::extent);
        let buffer = |extent: Option<Extent>| vec![0; extent.map_or(0, |it| it.length as usize)];
        let mut buffers = Vec::from_iter(extents.map(|extent| (extent, buffer(extent))));
        let missed = Vec::from_iter(buffers.iter_mut().filter_map(|(extent, plain)| {
            extent
                .filter(|extent| !segments.read_now(*extent, plain))
                .map(|extent| (extent, &mut plain[..]))
        }));
        if let Err(error) = Box::pin(segments.read_missed(missed)).await {
            let is_late = Box::pin(self.backing.has_left(&self.context, mark.0)).await?;
            return if is_late { Ok(None) } else { Err(error.into()) };
        }
        let cut = |(run, (_, plain)): (&Item, (_, Vec<u8>))| match &run.content {
            Content::Run { length, place: Place::Stored { skip, .. } } => {
                Bytes::from(plain).slice(usize::from(*skip)..usize::from(*skip) + *length as usize)
            }
            Content::Run { place: Place::Memory(bytes), .. } => bytes.clone(),
            _ => Bytes::new(),
        };
        Ok(Some(runs.iter().zip(buffers).map(cut).collect()))
    }

    /// Starts to bring runs into the cache. The read that follows reports any fault.
    pub async fn prefetch(&self, runs: &[Item]) {
        for extent in runs.iter().filter_map(coppice_tree::Entry::extent) {
            _ = self.context.segments.prefetch(extent).await;
        }
    }
}
