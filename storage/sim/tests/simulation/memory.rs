//! R6, when the disk is far slower than the writers.

use std::cell::Cell;

use coppice_sim::world::{Climate, World};
use coppice_volume::tables::{SNAPSHOTS, SnapshotRecord, VOLUMES};
use futures::future::join_all;

use crate::rig::*;

const VOLUME_COUNT: usize = 4;
const WRITERS_PER_VOLUME: usize = 8;
const BLOCKS: usize = 512;

/// The data of all volumes that is in their trees.
async fn folded_bytes(world: &World) -> u64 {
    let (catalog, mut bytes) = (catalog(world), 0);
    for (_, volume) in catalog.list(&VOLUMES).await.unwrap() {
        let mut snapshot = catalog.get(&SNAPSHOTS, &volume.base.snapshot).await.unwrap();
        while let Some(SnapshotRecord::Pending { base, .. }) = snapshot {
            snapshot = catalog.get(&SNAPSHOTS, &base).await.unwrap();
        }
        if let Some(SnapshotRecord::Blocks(Some(root))) = snapshot {
            bytes += root.data_bytes;
        }
    }
    bytes
}

#[test]
fn queued_records_and_unfolded_log_stay_in_budget() {
    let mut limits = limits();
    limits.segments.queue_bytes = 16 << 10;
    limits.volumes.tail_bytes = 256 << 10..=256 << 10;
    limits.volumes.backlog_bytes_max = 512 << 10;
    let climate = Climate { latency_ms_max: 100, ..Climate::default() };
    let world = &World::new(0, limits.clone(), climate);
    let (written_bytes, unfolded_bytes_peak) = (Cell::new(0_u64), Cell::new(0));
    live(world, async |engine| {
        let volume = async |index| {
            let (_, device) = create(&engine, &format!("disk-{index}"), BLOCKS).await;
            let writer = async |first| {
                for block in (first..BLOCKS).step_by(WRITERS_PER_VOLUME) {
                    fill(&device, block..block + 1, 1).await;
                    written_bytes.update(|bytes| bytes + BLOCK as u64);
                    let unfolded_bytes =
                        written_bytes.get().saturating_sub(folded_bytes(world).await);
                    unfolded_bytes_peak.update(|peak| unfolded_bytes.max(peak));
                }
            };
            join_all((0..WRITERS_PER_VOLUME).map(writer)).await;
        };
        join_all((0..VOLUME_COUNT).map(volume)).await;
    });
    let (queue_bytes, peak) = (limits.segments.queue_bytes, world.disk.queued_bytes_peak());
    // A segment's header rides along with its first record.
    assert!((queue_bytes / 2..=queue_bytes + 1024).contains(&peak), "{peak} bytes were queued");
    // Each writer may have been admitted just before the bound was reached.
    let admitted_bytes = (VOLUME_COUNT * WRITERS_PER_VOLUME * BLOCK) as u64;
    let (backlog_bytes, peak) = (limits.volumes.backlog_bytes_max, unfolded_bytes_peak.get());
    assert!((backlog_bytes..=backlog_bytes + admitted_bytes).contains(&peak), "{peak} unfolded");
}
