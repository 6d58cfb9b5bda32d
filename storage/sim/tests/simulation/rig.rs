//! For scenarios in a world that does only what a test tells it to.

use std::ops::Range;

use coppice_catalog::Catalog;
use coppice_device::{BlockDevice, DeviceError, Write};
use coppice_engine::{Attachment, BlockVolume, Engine, Limits, Reference};
use coppice_log::{SEGMENTS, SegmentLimits, SegmentRecord};
use coppice_sim::world::{Climate, World};
use coppice_volume::VolumeLimits;

pub const BLOCK: usize = 4096;
/// A block with its tag.
pub const SEALED_BLOCK: usize = BLOCK + 16;

/// No node is cached, and a tail is folded only when asked or old.
pub fn limits() -> Limits {
    Limits {
        segments: SegmentLimits {
            segment_bytes: 64 << 10,
            reserve_bytes: 256 << 10,
            queue_bytes: 64 << 10,
            cache_bytes: 0,
            open_bytes: 64 << 20,
        },
        volumes: VolumeLimits {
            node_cache_bytes: 0,
            fanout: 4,
            tail_bytes: 64 << 20..=64 << 20,
            backlog_bytes_max: 256 << 20,
            pending_depth_max: 4,
            outage_max: std::time::Duration::ZERO,
        },
        buffer_bytes: 1 << 20,
    }
}

pub fn world(seed: u64) -> World {
    World::new(seed, limits(), Climate::default())
}

/// One life of the process, which must not crash.
pub fn live<T>(world: &World, scenario: impl AsyncFnOnce(Engine) -> T) -> T {
    world.live(async { scenario(world.open_engine().await.unwrap()).await }).unwrap()
}

pub fn named<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub async fn attach(engine: &Engine, reference: &str) -> (Attachment, BlockVolume) {
    engine.attach(&named(reference), reference, false).await.unwrap()
}

pub async fn create(engine: &Engine, name: &str, blocks: usize) -> (Attachment, BlockVolume) {
    engine.create(&named(name), (blocks * BLOCK) as u64).await.unwrap();
    attach(engine, name).await
}

pub async fn checkpoint(engine: &Engine, reference: &str) {
    let Reference { volume, label } = named(reference);
    engine.checkpoint(&volume, &label.unwrap()).await.unwrap();
}

/// Fills `blocks` with `byte` in one write. Zero makes a hole.
pub async fn fill(device: &BlockVolume, blocks: Range<usize>, byte: u8) {
    let (offset, data) = ((blocks.start * BLOCK) as u64, &vec![byte; blocks.len() * BLOCK]);
    device.write(&[Write { offset, data }]).await.unwrap();
}

/// Gives each block a record, and so a tree entry, of its own.
pub async fn scatter(device: &BlockVolume, blocks: impl Iterator<Item = usize>, byte: u8) {
    for block in blocks {
        fill(device, block..block + 1, byte).await;
    }
}

/// The byte that fills each of `blocks`.
pub async fn read(device: &BlockVolume, blocks: Range<usize>) -> Result<Vec<u8>, DeviceError> {
    let mut data = vec![0xee; blocks.len() * BLOCK];
    device.read((blocks.start * BLOCK) as u64, &mut data).await?;
    assert!(data.chunks(BLOCK).all(|block| block == [block[0]; BLOCK]), "a block is mixed");
    Ok(data.into_iter().step_by(BLOCK).collect())
}

pub async fn contents(engine: &Engine, reference: &str) -> Result<Vec<u8>, DeviceError> {
    let pinned = engine.pin(&named(reference)).await.unwrap();
    read(pinned.device(), 0..pinned.device().size_bytes() as usize / BLOCK).await
}

/// The catalog, reached without a step.
pub fn catalog(world: &World) -> Catalog {
    Catalog::new(world.catalog.rows())
}

/// Oldest first.
pub async fn segments(world: &World) -> Vec<SegmentRecord> {
    catalog(world).list(&SEGMENTS).await.unwrap().into_iter().map(|(_, record)| record).collect()
}

pub fn flip(world: &World, segment: &SegmentRecord, offset: usize) {
    world.disk.damage(segment.placement[0].file, offset..offset + 1, |bytes| bytes[0] ^= 1);
}

pub async fn assert_sound(engine: &Engine) {
    assert_eq!(engine.fsck().await.unwrap().problems, []);
}
