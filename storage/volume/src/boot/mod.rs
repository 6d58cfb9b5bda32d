//! Records what a boot reads, and fetches that side by side ahead of the next.
//!
//! A guest reads one thing after another, so on a cold host each costs it a round trip. A record
//! holds only offsets, and fetching only fills the cache: no failure here reaches the guest.

mod device;
mod trace;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use coppice_catalog::{Catalog, CatalogError};
pub use device::BootDisk;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};
pub use trace::BootRecord;

use self::device::Recorder;
use crate::BlockVolume;
use crate::tables::{BOOTS, VOLUMES, VolumeId};

/// After the first read. Early saves serve those who branch at once, and the last ends the boot.
const SAVE_SECONDS: [u64; 3] = [3, 10, 30];
const LAST_SAVE_TIME_MAX: Duration = Duration::from_secs(2);
const ANCESTORS_MAX: usize = 8;
const FETCHES_MAX: usize = 32;

/// The record that a boot starts from, and where a better one goes.
struct Known {
    record: BootRecord,
    home: VolumeId,
}

impl Known {
    /// The volume's own record, or else that of its nearest ancestor.
    async fn find(catalog: &Catalog, volume: VolumeId) -> Result<Self, CatalogError> {
        let (mut id, mut parent) = (volume, None);
        for _ in 0..=ANCESTORS_MAX {
            if let Some(record) = catalog.get(&BOOTS, &id).await? {
                return Ok(Self { record, home: volume });
            }
            let origin = catalog.get(&VOLUMES, &id).await?.and_then(|volume| volume.origin);
            let Some(origin) = origin else { break };
            id = VolumeId(origin.volume_id);
            parent.get_or_insert(id);
        }
        // A base is often never booted itself, so its first branch records for the others.
        Ok(Self { record: BootRecord::default(), home: parent.unwrap_or(volume) })
    }

    async fn save(&mut self, catalog: &Catalog, recorder: &Recorder) {
        let Some(better) = recorder.trace.lock().improve_on(&self.record) else { return };
        match catalog.commit(BOOTS.put(&self.home, &better)).await {
            Ok(_) => self.record = better,
            Err(error) => tracing::debug!(%error, "cannot record a boot"),
        }
    }
}

async fn attend(
    volume: BlockVolume,
    id: VolumeId,
    recorder: Arc<Recorder>,
    ended: oneshot::Receiver<()>,
) {
    let (catalog, mut known) = (volume.context().catalog(), None);
    let boot = async {
        let known = match Known::find(catalog, id).await {
            Ok(found) => known.insert(found),
            Err(error) => return tracing::warn!(%error, "cannot read the record of a boot"),
        };
        let ranges = stream::iter(known.record.ranges()).map(Ok);
        let fetching = async {
            let fetched = ranges.try_for_each_concurrent(FETCHES_MAX, |bytes| volume.fetch(bytes));
            if let Err(error) = fetched.await {
                tracing::debug!(%error, "gave up fetching ahead of a boot");
            }
        };
        let recording = async {
            recorder.was_read.notified().await;
            let start = Instant::now();
            for seconds in SAVE_SECONDS {
                sleep_until(start + Duration::from_secs(seconds)).await;
                known.save(catalog, &recorder).await;
            }
            recorder.is_on.store(false, Ordering::Relaxed);
        };
        tokio::join!(biased; fetching, recording);
    };
    tokio::select! { biased; _ = ended => {} () = boot => {} }
    recorder.is_on.store(false, Ordering::Relaxed);
    if let Some(mut known) = known {
        _ = timeout(LAST_SAVE_TIME_MAX, known.save(catalog, &recorder)).await;
    }
    *recorder.trace.lock() = Default::default();
}
