//! Where the record of a boot is kept, and for how long.

use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_engine::{BootDisk, Engine};
use coppice_sim::world::World;
use coppice_volume::tables::BOOTS;

use crate::rig::*;

const MIB: u64 = 1 << 20;

async fn branch(engine: &Engine, from: &str, name: &str) -> u64 {
    engine.branch(&named(from), &named(name)).await.unwrap().volume_id
}

/// Reads at each of these mebibytes, so many seconds apart.
async fn boot(engine: &Engine, name: &str, places: &[u64], seconds: u64) {
    let (attachment, volume) = attach(engine, name).await;
    let disk = BootDisk::new(volume);
    disk.begin_boot(engine.describe(&named(name)).await.unwrap().volume_id);
    for place in places {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        disk.read(place * MIB, &mut [0; BLOCK]).await.unwrap();
    }
    disk.end_boot().await;
    engine.detach(&attachment).await.unwrap();
}

async fn records(world: &World) -> Vec<(u64, Vec<u64>)> {
    let rows = catalog(world).list(&BOOTS).await.unwrap().into_iter();
    rows.map(|(id, record)| (id.0, record.ranges().map(|it| it.start / MIB).collect())).collect()
}

#[test]
fn branches_share_a_record_until_they_differ_and_it_goes_with_the_last() {
    let world = &world(0);
    live(world, async |engine| {
        let base = engine.create(&named("base"), 64 * MIB).await.unwrap().volume_id;
        branch(&engine, "base", "first").await;
        let second = branch(&engine, "base", "second").await;
        boot(&engine, "first", &[5, 1, 9], 1).await;
        branch(&engine, "second", "grandchild").await;
        engine.delete(&named("base"), false).await.unwrap();
        engine.gc().await.unwrap();
        boot(&engine, "grandchild", &[1, 5], 1).await;
        assert_eq!(records(world).await, [(base, vec![5, 1, 9])]);

        // The third read comes after the boot is over.
        boot(&engine, "second", &[2, 3, 4], 20).await;
        assert_eq!(records(world).await, [(base, vec![5, 1, 9]), (second, vec![2, 3])]);
        for name in ["first", "second", "grandchild"] {
            engine.delete(&named(name), false).await.unwrap();
        }
        engine.gc().await.unwrap();
        world.assert_empty().await;
    });
}
