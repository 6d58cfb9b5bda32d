//! Stored bytes that change.

use coppice_catalog::{Store, Transaction};
use coppice_device::BlockDevice;
use coppice_engine::{BlockVolume, Engine, Reference};
use coppice_log::SegmentState;
use coppice_sim::world::Crash;
use coppice_volume::Edit;
use coppice_volume::tables::SNAPSHOTS;

use crate::rig::*;

/// Inside the given block of a segment's first record.
fn inside(block: usize) -> usize {
    block * SEALED_BLOCK + 1000
}

async fn unreadable_blocks(device: &BlockVolume, expected: &[u8]) -> Vec<usize> {
    let mut unreadable = Vec::new();
    for (block, byte) in expected.iter().enumerate() {
        match read(device, block..block + 1).await {
            Ok(shown) => assert_eq!(shown, [*byte], "block {block}"),
            Err(error) => {
                assert!(error.to_string().contains("is damaged"), "{error}");
                unreadable.push(block);
            }
        }
    }
    unreadable
}

async fn blamed(engine: &Engine) -> Vec<String> {
    let problems = engine.fsck().await.unwrap().problems;
    problems.iter().flat_map(|problem| &problem.holders).map(Reference::to_string).collect()
}

#[test]
fn a_damaged_block_of_an_unfolded_tail_fails_alone() {
    let world = &world(0);
    let expected = [1, 1, 1, 1, 1, 1, 1, 2];
    let attachment = live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 8).await;
        for (blocks, byte) in [(0..7, 1), (7..8, 2)] {
            fill(&device, blocks, byte).await;
            device.flush().await.unwrap();
        }
        flip(world, &segments(world).await[0], inside(3));
        assert_eq!(unreadable_blocks(&device, &expected).await, [3]);
        attachment
    });
    world.restart(Crash::Process);
    live(world, async |engine| {
        let device = engine.reattach(&attachment).await.unwrap();
        assert_eq!(unreadable_blocks(&device, &expected).await, [3]);
        assert_eq!(blamed(&engine).await, ["disk"]);
        fill(&device, 3..4, 1).await;
        assert_eq!(read(&device, 0..8).await.unwrap(), expected);
        assert_sound(&engine).await;
    });
}

#[test]
fn a_damaged_block_of_a_compacted_segment_fails_alone() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 8).await;
        fill(&device, 0..8, 1).await;
        fill(&device, 0..4, 0).await;
        engine.gc().await.unwrap();
    });
    world.restart(Crash::Process);
    live(world, async |engine| {
        let segment = &segments(world).await[0];
        assert!(matches!(segment.state, SegmentState::Compacted { .. }));
        flip(world, segment, inside(1));
        // The first copy of the relocation table too.
        flip(world, segment, 20);
        let pinned = engine.pin(&named("disk")).await.unwrap();
        assert_eq!(unreadable_blocks(pinned.device(), &[0, 0, 0, 0, 1, 1, 1, 1]).await, [5]);
        assert_eq!(blamed(&engine).await, ["disk"]);
    });
}

#[test]
fn fsck_blames_only_what_holds_the_damaged_block() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 8).await;
        checkpoint(&engine, "disk@blank").await;
        fill(&device, 0..8, 1).await;
        checkpoint(&engine, "disk@full").await;
        engine.branch(&named("disk"), &named("copy")).await.unwrap();
        fill(&device, 2..3, 2).await;
        flip(world, &segments(world).await[0], inside(2));
        assert_eq!(blamed(&engine).await, ["disk@full", "copy"]);
    });
}

#[test]
fn counts_that_a_damaged_node_leaves_incomplete_delete_nothing() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 64).await;
        scatter(&device, 0..64, 1).await;
        engine.shutdown().await.unwrap();
    });
    world.restart(Crash::Process);
    world.counts.wipe();
    live(world, async |engine| {
        // The first leaf, past the headers of its segment and its record.
        let (nodes, offset) = (segments(world).await.pop().unwrap(), 64 + 28 + 4);
        flip(world, &nodes, offset);
        let before = world.disk.footprint();
        engine.gc().await.unwrap_err();
        assert_eq!(blamed(&engine).await, ["disk"]);
        assert_eq!(world.disk.footprint(), before);
        flip(world, &nodes, offset);
        assert_eq!(contents(&engine, "disk").await.unwrap(), [1; 64]);
    });
}

#[test]
fn a_record_can_name_only_its_own_payload() {
    let description = Edit::encode(&[Edit::Write { first_block: 0, blocks: 2 }]);
    let accepted = (0..4).filter(|blocks| Edit::decode(&description, blocks * 4096).is_some());
    assert_eq!(Vec::from_iter(accepted), [2]);
}

#[test]
fn a_snapshot_that_the_catalog_has_lost_stops_all_deleting() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 8).await;
        fill(&device, 0..8, 1).await;
        engine.gc().await.unwrap();
        let (catalog, before) = (catalog(world), world.disk.footprint());
        let (id, record) = catalog.list(&SNAPSHOTS).await.unwrap().remove(0);
        catalog.commit(SNAPSHOTS.delete(&id)).await.unwrap();
        engine.gc().await.unwrap_err();
        assert_eq!(blamed(&engine).await, ["disk"]);
        assert_eq!(world.disk.footprint(), before);
        catalog.commit(SNAPSHOTS.put(&id, &record)).await.unwrap();
        assert_eq!(contents(&engine, "disk").await.unwrap(), [1; 8]);
    });
}

#[test]
fn stored_counts_that_are_not_marked_complete_delete_nothing() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 8).await;
        fill(&device, 0..8, 1).await;
        engine.gc().await.unwrap();
        // As an update that is too large for one transaction may leave them.
        let counts = world.counts.rows();
        let rows = counts.scan(vec!["whole/".into(), "summary/".into()]).await.unwrap().concat();
        let changes = rows.into_iter().map(|(key, _)| (key, None)).collect();
        counts.commit(Transaction { conditions: Vec::new(), changes }).await.unwrap();
    });
    world.restart(Crash::Process);
    live(world, async |engine| {
        assert_eq!(engine.gc().await.unwrap().freed_bytes, 0);
        assert_eq!(contents(&engine, "disk").await.unwrap(), [1; 8]);
    });
}
