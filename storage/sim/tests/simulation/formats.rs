//! What a newer version has stored is refused by name, and left as it is.

use std::error::Error;
use std::ops::Range;

use coppice_catalog::{Store, Transaction};
use coppice_device::BlockDevice;
use coppice_log::{Extent, SegmentId, SegmentRecord, SegmentState};
use coppice_sim::world::{Crash, Fault, SimulatedStore, World};
use coppice_tree::Node;
use coppice_volume::keyed::{self, Content, Item, Key};
use coppice_volume::{BlockRun, Edit};

use crate::rig::*;

/// Has one of everything: a compacted segment, an open log, a pending snapshot, a pin, an import.
fn populated() -> World {
    let world = world(0);
    live(&world, async |engine| {
        let (_, device) = create(&engine, "disk", 8).await;
        fill(&device, 0..8, 1).await;
        fill(&device, 0..4, 0).await;
        engine.gc().await.unwrap();
        let (attachment, left) = create(&engine, "left", 1).await;
        fill(&left, 0..1, 3).await;
        // Its fold fails, so the snapshot stays pending.
        world.weather.force(Fault::Append);
        engine.detach(&attachment).await.unwrap();
        let (_, other) = create(&engine, "other", 1).await;
        fill(&other, 0..1, 4).await;
        checkpoint(&engine, "other@now").await;
        engine.usage(&named("other")).await.unwrap();
        let pinned = engine.pin(&named("disk")).await.unwrap();
        let staged = engine.stage(&named("new"), 1).await.unwrap();
        fill(&device, 0..1, 2).await;
        device.flush().await.unwrap();
        // They outlive the process, so their rows stay.
        (pinned, staged)
    });
    world.restart(Crash::Process);
    world
}

fn use_everything(world: &World) -> Result<(), Box<dyn Error>> {
    let life = async {
        let engine = world.open_engine().await?;
        engine.list().await?;
        for attachment in engine.attachments().await? {
            let device = engine.reattach(&attachment).await?;
            read(&device, 0..device.size_bytes() as usize / BLOCK).await?;
        }
        engine.gc().await?;
        let report = engine.fsck().await?;
        report.problems.first().map_or(Ok(()), |problem| Err(problem.what.clone().into()))
    };
    world.live(life).unwrap()
}

fn assert_refused(world: &World, what: &str) {
    let message = use_everything(world).expect_err(what).to_string();
    assert!(message.contains("a newer Coppice wrote: upgrade"), "{what}: {message}");
    world.restart(Crash::Process);
}

/// Sets one byte of the value of each row of a table.
fn set_byte(store: &SimulatedStore, table: &str, index: usize, byte: u8) {
    let change = async {
        let rows = store.rows().scan(vec![format!("{table}/").into()]).await.unwrap().concat();
        assert!(!rows.is_empty(), "the scenario leaves no row in {table}");
        let changes = rows.into_iter().map(|(key, mut value)| {
            value[index] = byte;
            (key, Some(value))
        });
        let transaction = Transaction { conditions: Vec::new(), changes: changes.collect() };
        store.rows().commit(transaction).await.unwrap();
    };
    futures::FutureExt::now_or_never(change).unwrap();
}

#[test]
fn a_newer_row_in_any_table_is_refused() {
    let catalog = "installation next-id segment log name volume claim staged checkpoint pin \
                   snapshot unfolded node-log attachment";
    for table in catalog.split_whitespace() {
        let world = &populated();
        set_byte(&world.catalog, table, 0, 2);
        assert_refused(world, table);
        set_byte(&world.catalog, table, 0, 1);
        use_everything(world).unwrap();
    }
    for table in ["whole", "tree", "summary", "ranges"] {
        let world = &populated();
        set_byte(&world.counts, table, 0, 2);
        assert_refused(world, table);
    }
}

#[test]
fn a_newer_installation_is_refused() {
    let world = &populated();
    set_byte(&world.catalog, "installation", 1, 3);
    assert_refused(world, "installation");
}

/// For a header that starts with its checksum, its magic number and its version.
fn set_version(world: &World, segment: &SegmentRecord, header: Range<u32>, version: u8) {
    world.disk.damage(
        segment.placement[0].file,
        header.start as usize..header.end as usize,
        |bytes| {
            bytes[12] = version;
            let checksum = crc32fast::hash(&[&segment.salt, &bytes[4..]].concat());
            bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        },
    );
}

#[test]
fn a_newer_segment_is_refused_and_not_cut() {
    let world = &populated();
    let newest = world.live(segments(world)).unwrap().pop().unwrap();
    set_version(world, &newest, 0..64, 2);
    assert_refused(world, "segment header");
    set_version(world, &newest, 0..64, 1);
    live(world, async |engine| {
        assert_eq!(contents(&engine, "disk").await.unwrap(), [2, 0, 0, 0, 1, 1, 1, 1]);
    });
}

#[test]
fn a_newer_relocation_table_is_refused() {
    let world = &populated();
    let oldest = &world.live(segments(world)).unwrap()[0];
    let SegmentState::Compacted { table_bytes, kept_bytes } = oldest.state else { panic!() };
    for start in [0, table_bytes + kept_bytes] {
        set_version(world, oldest, start..start + table_bytes, 2);
    }
    assert_refused(world, "relocation table");
}

#[test]
fn a_newer_tree_node_is_refused() {
    let extent = Extent { segment: SegmentId(1), offset: 0, length: BLOCK as u32 };
    let mut bytes = Node::Leaf(vec![BlockRun { first_block: 0, extent }]).encode();
    bytes[0] += 1;
    let message = Node::<BlockRun>::decode(&bytes, extent).unwrap_err().to_string();
    assert!(message.contains("a newer Coppice wrote: upgrade"), "{message}");
}

#[test]
fn a_newer_node_of_a_file_volume_is_refused() {
    let extent = Extent { segment: SegmentId(1), offset: 0, length: BLOCK as u32 };
    let item = Item { key: Key::new(1, 0, 0), content: Content::Value("value".into()) };
    let mut bytes = Node::Leaf(vec![item]).encode();
    assert!(Node::<Item>::decode(&bytes, extent).is_ok());
    assert!(Node::<BlockRun>::decode(&bytes, extent).is_err());
    bytes[0] += 1;
    let message = Node::<Item>::decode(&bytes, extent).unwrap_err().to_string();
    assert!(message.contains("a newer Coppice wrote: upgrade"), "{message}");
}

#[test]
fn a_newer_record_of_a_file_volume_is_taken_for_neither_kind() {
    let mut bytes = keyed::Edit::encode(&[keyed::Edit::Clear(Key::of_object(1))]);
    assert!(keyed::Edit::decode(&bytes, 0).is_some());
    bytes[1] += 1;
    assert_eq!((keyed::Edit::decode(&bytes, 0), Edit::decode(&bytes, 0)), (None, None));
}
