//! Limits on space, counts and rates, for block volumes.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_device::{BlockDevice, DeviceError, Write};
use coppice_engine::quota::Quota;
use coppice_engine::quota::tables::{FOUNDERS, MEMBERS, QUOTAS, TURNS};
use coppice_engine::{BlockVolume, Engine, ErrorKind};
use coppice_sim::Dice;
use coppice_sim::world::Crash;
use tokio::time::{Instant, sleep};

use crate::rig::*;

pub const MIB: u64 = 1 << 20;
const PIECE_BLOCKS: usize = 16;
const MIB_BLOCKS: usize = 256;

pub async fn limit(engine: &Engine, name: &str, change: impl Fn(&mut Quota)) {
    engine.quotas().set_quota(&named(name), change).await.unwrap();
}

/// The engine as that volume's token has it.
pub async fn tenant(engine: &Engine, name: &str) -> Engine {
    engine.confined_to(Some(engine.describe(&named(name)).await.unwrap().volume_id))
}

async fn used_bytes(engine: &Engine, name: &str) -> u64 {
    engine.quotas().standing(&named(name)).await.unwrap().space_bytes.unwrap()
}

/// Writes from the start until there is no room or the disk ends, and returns how many bytes went in.
pub async fn fill_up(device: &BlockVolume) -> u64 {
    let data = &vec![7; PIECE_BLOCKS * BLOCK];
    for offset in (0..device.size_bytes()).step_by(data.len()) {
        match device.write(&[Write { offset, data }]).await {
            Err(DeviceError::NoSpace) => return offset,
            outcome => outcome.unwrap(),
        }
    }
    device.size_bytes()
}

#[track_caller]
pub fn assert_near(bytes: u64, limit_bytes: u64) {
    assert!((limit_bytes - MIB / 8..=limit_bytes + MIB + MIB / 8).contains(&bytes), "{bytes}");
}

#[test]
fn a_full_volume_refuses_writes_alone_until_there_is_room_and_after_a_crash() {
    let world = &world(0);
    let attachment = live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 16 * MIB_BLOCKS).await;
        limit(&engine, "disk", |it| it.space_bytes = Some(4 * MIB)).await;
        assert_near(fill_up(&device).await, 4 * MIB);
        assert_eq!(read(&device, 0..2).await.unwrap(), [7, 7]);
        assert!(matches!(device.write_zeroes(512, 512).await, Err(DeviceError::NoSpace)));
        device.write_zeroes(0, 16 * MIB).await.unwrap();
        assert_near(fill_up(&device).await, 4 * MIB);
        limit(&engine, "disk", |it| it.space_bytes = Some(8 * MIB)).await;
        assert_near(fill_up(&device).await, 8 * MIB);
        device.flush().await.unwrap();
        attachment
    });
    world.restart(Crash::Process);
    live(world, async |engine| {
        let device = engine.reattach(&attachment).await.unwrap();
        assert_eq!(fill_up(&device).await, 0);
        limit(&engine, "disk", |it| it.space_bytes = None).await;
        assert_eq!(fill_up(&device).await, 16 * MIB);
        assert_sound(&engine).await;
    });
}

#[test]
fn overwriting_takes_no_room_unless_something_keeps_the_old_data() {
    live(&world(0), async |engine| {
        let (_, device) = create(&engine, "disk", 4 * MIB_BLOCKS).await;
        limit(&engine, "disk", |it| it.space_bytes = Some(5 * MIB)).await;
        for _ in 0..3 {
            assert_eq!(fill_up(&device).await, 4 * MIB);
        }
        let pinned = engine.pin(&named("disk")).await.unwrap();
        assert_near(fill_up(&device).await, MIB);
        drop(pinned);
        assert_eq!(fill_up(&device).await, 4 * MIB);
        checkpoint(&engine, "disk@kept").await;
        assert_near(fill_up(&device).await, MIB);
        engine.delete(&named("disk@kept"), false).await.unwrap();
        assert_eq!(fill_up(&device).await, 4 * MIB);
    });
}

#[test]
fn a_family_shares_one_quota_which_outlasts_its_founder_and_goes_with_its_last_member() {
    let world = &world(0);
    live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 8 * MIB_BLOCKS).await;
        fill(&device, 4 * MIB_BLOCKS..6 * MIB_BLOCKS, 1).await;
        engine.detach(&attachment).await.unwrap();
        limit(&engine, "disk", |it| it.space_bytes = Some(4 * MIB)).await;
        tenant(&engine, "disk").await.branch(&named("disk"), &named("child")).await.unwrap();
        tenant(&engine, "child").await.branch(&named("child"), &named("heir")).await.unwrap();
        // An admin's branch starts with the same limits, and has them to itself.
        engine.branch(&named("heir"), &named("apart")).await.unwrap();
        engine.delete(&named("disk"), false).await.unwrap();
        engine.gc().await.unwrap();
        for (name, room_bytes) in [("child", 2 * MIB), ("heir", 0), ("apart", 2 * MIB)] {
            let (attachment, device) = attach(&engine, name).await;
            let written_bytes = fill_up(&device).await;
            if room_bytes > 0 {
                assert_near(written_bytes, room_bytes)
            } else {
                assert_eq!(written_bytes, 0)
            }
            engine.detach(&attachment).await.unwrap();
        }
        for name in ["child", "heir", "apart"] {
            engine.delete(&named(name), false).await.unwrap();
        }
        engine.gc().await.unwrap();
        let tables = [FOUNDERS.prefix(), MEMBERS.prefix(), QUOTAS.prefix(), TURNS.prefix()];
        assert!(catalog(world).scan(tables).await.unwrap().iter().all(Vec::is_empty));
    });
}

#[test]
fn counts_bind_a_familys_tokens_together_and_no_admin() {
    live(&world(0), async |engine| {
        engine.create(&named("disk"), MIB).await.unwrap();
        limit(&engine, "disk", |it| (it.branches, it.checkpoints) = (Some(1), Some(2))).await;
        let (disk, label) = (tenant(&engine, "disk").await, named("one"));
        disk.branch(&named("disk"), &named("child")).await.unwrap();
        let child = tenant(&engine, "child").await;
        disk.checkpoint(&named("disk"), &label).await.unwrap();
        assert_eq!(
            disk.checkpoint(&named("disk"), &label).await.unwrap_err().kind(),
            ErrorKind::Exists
        );
        child.checkpoint(&named("child"), &label).await.unwrap();
        for refused in [
            child.branch(&named("child@one"), &named("more")).await,
            child.checkpoint(&named("child"), &named("two")).await,
            disk.restore(&named("disk"), &label).await,
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::LimitExceeded);
        }
        checkpoint(&engine, "child@admins").await;
        child.delete(&named("child"), true).await.unwrap();
        disk.restore(&named("disk"), &label).await.unwrap();
        disk.branch(&named("disk"), &named("more")).await.unwrap();
    });
}

/// Each block of the model is the number of the write that made it.
#[test]
fn a_count_takes_once_what_a_random_family_shares() {
    const BLOCKS: usize = 300;
    for seed in 0..20 {
        let dice = Dice::new(seed);
        live(&world(seed), async |engine| {
            let device = create(&engine, "disk-0", BLOCKS).await.1;
            limit(&engine, "disk-0", |it| it.space_bytes = Some(u64::MAX)).await;
            let (mut heads, mut kept) = (vec![(device, vec![0; BLOCKS])], Vec::new());
            for step in 1..60 {
                let (index, start) = (dice.within(0..heads.len()), dice.within(0..BLOCKS));
                let (name, blocks) =
                    (format!("disk-{index}"), start..BLOCKS.min(start + 1 + dice.within(0..24)));
                let (device, model) = &mut heads[index];
                match dice.within(0..8) {
                    0 => {
                        let (new, model) =
                            (format!("disk-{}", heads.len()), heads[index].1.clone());
                        tenant(&engine, &name)
                            .await
                            .branch(&named(&name), &named(&new))
                            .await
                            .unwrap();
                        heads.push((attach(&engine, &new).await.1, model));
                    }
                    1 => {
                        checkpoint(&engine, &format!("{name}@{step}")).await;
                        kept.push(model.clone());
                    }
                    kind => {
                        let stamp = if kind == 2 { 0 } else { step };
                        fill(device, blocks.clone(), stamp).await;
                        model[blocks].fill(stamp);
                    }
                }
                if step % 6 == 0 {
                    let states = heads.iter().map(|(_, model)| model).chain(&kept);
                    let blocks = states.flat_map(|model| model.iter().enumerate());
                    let data = BTreeSet::from_iter(blocks.filter(|(_, stamp)| **stamp != 0));
                    let (data_bytes, counted) =
                        ((data.len() * BLOCK) as u64, used_bytes(&engine, &name).await);
                    // The rest is nodes, which here take about 50 bytes each.
                    assert!(
                        (data_bytes..data_bytes + 3 * BLOCK as u64).contains(&counted),
                        "seed {seed}: {counted} for {data_bytes}"
                    );
                }
            }
        });
    }
}

#[test]
fn rates_hold_a_family_back_together_and_nobody_else() {
    live(&world(0), async |engine| {
        let (_, disk) = create(&engine, "disk", 4 * MIB_BLOCKS).await;
        let (_, free) = create(&engine, "free", 4 * MIB_BLOCKS).await;
        tenant(&engine, "disk").await.branch(&named("disk"), &named("child")).await.unwrap();
        let (_, child) = attach(&engine, "child").await;
        let seconds = async |device| {
            let began = Instant::now();
            fill_up(device).await;
            began.elapsed().as_secs_f64().round()
        };
        limit(&engine, "child", |it| it.bytes_per_second = Some(MIB)).await;
        // The first second's worth is free.
        assert_eq!(tokio::join!(seconds(&disk), seconds(&child), seconds(&free)), (7.0, 7.0, 0.0));
        limit(&engine, "disk", |it| (it.bytes_per_second, it.ops_per_second) = (None, Some(8)))
            .await;
        let (pinned, began) = (engine.pin(&named("disk")).await.unwrap(), Instant::now());
        for _ in 0..40 {
            read(pinned.device(), 0..1).await.unwrap();
        }
        assert_eq!(began.elapsed().as_secs_f64().round(), 4.0);
        let lifted = async {
            sleep(Duration::from_secs(2)).await;
            limit(&engine, "disk", |it| it.ops_per_second = None).await;
        };
        assert_eq!(tokio::join!(seconds(&disk), lifted).0, 2.0);
    });
}
