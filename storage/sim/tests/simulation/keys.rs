//! Rotating the master key on one host, with a crash at every step.

use std::cell::Cell;
use std::sync::Arc;

use coppice_device::BlockDevice;
use coppice_engine::Engine;
use coppice_log::store::DiskStore;
use coppice_log::{Keyring, SegmentLimits, Segments, Stores};
use coppice_runtime::Runtime;
use coppice_sim::world::{Crash, SimulatedKeys, World};

use crate::rig::*;

const OLD: u8 = SimulatedKeys::FIRST;
const NEW: u8 = 8;

async fn counts_by_key(world: &World, keys: [u8; 2]) -> [usize; 2] {
    let segments = segments(world).await;
    let ids = keys.map(|key| SimulatedKeys::key(key).id());
    ids.map(|id| segments.iter().filter(|segment| segment.master_key == id).count())
}

async fn assert_whole(engine: &Engine, is_rewritten: bool) {
    assert_eq!(contents(engine, "disk@early").await.unwrap(), [1; 12]);
    let head = contents(engine, "disk").await.unwrap();
    assert_eq!(head[1..], [[2; 9].as_slice(), &[1; 2]].concat());
    assert!(head[0] == 3 || head[0] == 2 && !is_rewritten, "{head:?}");
}

#[test]
fn a_crash_at_any_step_of_a_rotation_loses_nothing() {
    let mut outcomes = [0; 2];
    for (points, crash) in (0..).zip([Crash::Power, Crash::Process].into_iter().cycle()) {
        let (world, is_rewritten) = (&world(points), Cell::new(false));
        let life = world.live(async {
            let engine = world.open_engine().await.unwrap();
            let (_, device) = create(&engine, "disk", 12).await;
            fill(&device, 0..12, 1).await;
            checkpoint(&engine, "disk@early").await;
            engine.gc().await.unwrap();
            // This leaves a segment open, and another opened ahead of need.
            scatter(&device, 0..10, 2).await;
            device.flush().await.unwrap();
            world.keys.set(OLD, Some(NEW));
            world.weather.crash_after(points);
            engine.rotate_key().await.unwrap();
            fill(&device, 0..1, 3).await;
            device.flush().await.unwrap();
            is_rewritten.set(true);
            engine.reencrypt().await.unwrap();
        });
        world.restart(crash);
        live(world, async |engine| {
            assert_whole(&engine, is_rewritten.get()).await;
            let is_rotated = engine.key_status().await.unwrap().rotated_unix_ms.is_some();
            outcomes[usize::from(is_rotated)] += 1;
            if !is_rotated {
                engine.rotate_key().await.unwrap();
            }
            assert_eq!(engine.reencrypt().await.unwrap().old_segments, 0);
            assert_eq!(counts_by_key(world, [OLD, NEW]).await[0], 0);
        });
        world.restart(Crash::Power);
        assert_eq!(world.keys.get(), (NEW, None));
        live(world, async |engine| {
            assert_whole(&engine, is_rewritten.get()).await;
            assert_sound(&engine).await;
        });
        if life.is_some() {
            break;
        }
    }
    assert!(outcomes[0] > 2 && outcomes[1] > 50, "{outcomes:?}");
}

#[test]
fn no_write_after_a_rotation_goes_to_a_segment_of_the_old_key() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 12).await;
        scatter(&device, 0..10, 1).await;
        device.flush().await.unwrap();
        let old = segments(world).await;
        let lengths =
            || Vec::from_iter(old.iter().map(|it| world.disk.synced_bytes(it.placement[0].file)));
        let before = lengths();
        world.keys.set(OLD, Some(NEW));
        engine.rotate_key().await.unwrap();
        fill(&device, 0..1, 2).await;
        device.flush().await.unwrap();
        assert_eq!((lengths(), counts_by_key(world, [OLD, NEW]).await), (before, [2, 1]));
    });
}

#[test]
fn only_the_newest_of_several_keys_opens_and_none_comes_back() {
    let world = &world(0);
    for (block, key) in (OLD..OLD + 3).enumerate() {
        live(world, async |engine| {
            let (_, device) = create(&engine, &format!("disk{block}"), 1).await;
            fill(&device, 0..1, key).await;
            device.flush().await.unwrap();
            world.keys.set(key, Some(OLD));
            let refusal = engine.rotate_key().await.unwrap_err().to_string();
            assert!(refusal.contains("has been the master key before"), "{refusal}");
            world.keys.set(key, Some(key + 1));
            engine.rotate_key().await.unwrap();
        });
        world.restart(Crash::Power);
    }
    for (key, cause) in [(OLD, "was replaced by"), (OLD + 2, "was replaced by"), (0, "another")] {
        world.keys.set(key, None);
        let refusal = world.live(world.open_engine()).unwrap().err().unwrap().to_string();
        assert!(refusal.starts_with("wrong master key") && refusal.contains(cause), "{refusal}");
    }
    world.keys.set(OLD + 3, None);
    live(world, async |engine| {
        for (block, key) in (OLD..OLD + 3).enumerate() {
            assert_eq!(contents(&engine, &format!("disk{block}")).await.unwrap(), [key]);
        }
    });
}

#[test]
fn reencryption_gets_through_beside_a_writer_on_a_slow_disk() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, old) = create(&engine, "old", 512).await;
        scatter(&old, 0..512, 1).await;
        engine.gc().await.unwrap();
        world.keys.set(OLD, Some(NEW));
        engine.rotate_key().await.unwrap();
        let (_, busy) = create(&engine, "busy", 512).await;
        // Each segment keeps a block or two.
        let mut blocks = (0..).map(|index| if index % 8 == 0 { index / 8 % 512 } else { 0 });
        scatter(&busy, blocks.by_ref().take(256), 2).await;
        world.weather.climate(|climate| climate.latency_ms_max = 200);
        tokio::select! {
            biased;
            status = engine.reencrypt() => assert_eq!(status.unwrap().old_segments, 0),
            () = scatter(&busy, blocks, 2) => {}
        }
    });
}

#[test]
fn a_cached_page_of_a_bucket_is_forgotten_with_its_key() {
    let world = &world(0);
    let scenario = async {
        let runtime = Runtime::seeded(0);
        let (disk, catalog) = (Arc::new(world.disk.clone()), catalog(world));
        let keys = Keyring::new(catalog.clone(), SimulatedKeys::key(OLD));
        let hot = Arc::new(DiskStore::local(disk.clone()));
        let stores = Stores { hot, cold: None, cache: Some(disk) };
        let limits = SegmentLimits { cache_bytes: 4 << 20, ..limits().segments };
        let segments =
            Segments::new(runtime.clone(), stores, catalog.clone(), keys.clone(), limits);
        let name = [1; 32];
        for next in [NEW, NEW + 1].map(SimulatedKeys::key) {
            segments.cache_foreign(name, b"page").await;
            assert!(segments.has_foreign(name));
            assert_eq!(segments.cached_foreign(name, 4).await.unwrap(), b"page");
            assert!(catalog.commit(keys.rotate_to(&next, &runtime).unwrap()).await.unwrap());
            keys.offer(next);
            keys.refresh().await.unwrap();
            assert!(!segments.has_foreign(name));
        }
    };
    world.live(scenario).unwrap();
}
