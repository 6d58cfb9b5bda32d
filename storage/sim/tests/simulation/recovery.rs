//! Where recovery ends a log, and what it tells an attachment.

use std::time::Duration;

use coppice_device::{BlockDevice, Write};
use coppice_engine::{Attachment, Error, ErrorKind, VolumeError};
use coppice_sim::world::{Crash, Fault, Step, World};
use tokio::time::sleep;

use crate::rig::*;

/// Where the given record starts, in a segment whose records each write one block.
fn record(index: usize) -> usize {
    64 + index * (28 + 20 + SEALED_BLOCK)
}

const DESCRIPTION: usize = 28;
const PAYLOAD: usize = 1000;

/// Writes three blocks, flushes after those that are listed, damages a byte and kills the process.
fn crash_with_damage(world: &World, flushes: &[usize], offset: usize) -> Attachment {
    let attachment = live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 3).await;
        for block in 0..3 {
            fill(&device, block..block + 1, 1).await;
            if flushes.contains(&block) {
                device.flush().await.unwrap();
            }
        }
        flip(world, &segments(world).await[0], offset);
        attachment
    });
    world.restart(Crash::Process);
    attachment
}

fn is_loss<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Volume(VolumeError::WritesLost(_))))
}

#[test]
fn a_damaged_record_below_a_known_durable_position_is_reported_and_never_cut() {
    for offset in [0, record(0) + 4, record(1), record(1) + DESCRIPTION] {
        let world = &world(0);
        let attachment = crash_with_damage(world, &[1, 2], offset);
        let before = world.disk.footprint();
        live(world, async |engine| {
            assert_eq!(
                engine.reattach(&attachment).await.err().unwrap().kind(),
                ErrorKind::Damaged
            );
            assert_eq!(engine.fsck().await.unwrap().problems[0].holders, [named("disk")]);
            engine.gc().await.unwrap();
            assert_eq!(world.disk.footprint(), before);
            flip(world, &segments(world).await[0], offset);
            assert_eq!(contents(&engine, "disk").await.unwrap(), [1, 1, 1]);
        });
    }
}

#[test]
fn a_last_record_that_fails_a_checksum_is_cut_whole() {
    for offset in [record(2) + DESCRIPTION, record(2) + PAYLOAD] {
        let world = &world(0);
        crash_with_damage(world, &[2], offset);
        live(world, async |engine| assert_eq!(contents(&engine, "disk").await.unwrap(), [1, 1, 0]));
    }
}

#[test]
fn a_cut_that_a_kill_cannot_explain_fails_the_attachment() {
    for offset in [record(1) + DESCRIPTION, record(1) + PAYLOAD] {
        let world = &world(0);
        let attachment = crash_with_damage(world, &[2], offset);
        live(world, async |engine| {
            assert!(is_loss(&engine.reattach(&attachment).await));
            assert_eq!(contents(&engine, "disk").await.unwrap(), [1, 0, 0]);
        });
    }
}

/// Completes a write of four blocks, and kills the process. It may first meet a failed sync.
fn crash_unflushed(world: &World, fails_sync: bool) -> Attachment {
    let attachment = live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 4).await;
        fill(&device, 0..4, 1).await;
        if fails_sync {
            world.weather.force(Fault::Sync);
            device.flush().await.unwrap_err();
            device.flush().await.expect_err("a failed sync is not tried again");
            read(&device, 0..4).await.expect_err("what may be lost is not shown");
        }
        attachment
    });
    world.restart(Crash::Process);
    attachment
}

#[test]
fn a_loss_is_still_known_after_a_crash_in_the_recovery_that_found_it() {
    let mut losses = 0;
    for (seed, commits) in (0..40).zip((0..8).cycle()) {
        let world = &world(seed);
        let attachment = crash_unflushed(world, true);
        live(world, async |_engine| {
            world.weather.pause(|step| step == Step::Commit, commits).is_reached().await;
        });
        world.restart(Crash::Process);
        live(world, async |engine| {
            let outcome = engine.reattach(&attachment).await;
            let is_whole = contents(&engine, "disk").await.unwrap() == [1; 4];
            assert!(is_whole || is_loss(&outcome), "seed {seed} runs on over lost writes");
            losses += usize::from(!is_whole);
        });
    }
    assert!(losses >= 10);
}

#[test]
fn a_sync_that_fails_in_recovery_fails_the_attachment() {
    for seed in 0..20 {
        let world = &world(seed);
        let attachment = crash_unflushed(world, false);
        world.weather.force(Fault::Sync);
        live(world, async |engine| {
            sleep(Duration::from_secs(1)).await;
            assert!(is_loss(&engine.reattach(&attachment).await), "seed {seed}");
        });
    }
}

#[test]
fn an_attachment_carries_on_through_a_clean_stop_and_a_power_cut() {
    let world = &world(0);
    let attachment = live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 4).await;
        fill(&device, 0..4, 1).await;
        engine.shutdown().await.unwrap();
        attachment
    });
    world.restart(Crash::Power);
    live(world, async |engine| {
        assert_eq!(read(&engine.reattach(&attachment).await.unwrap(), 0..4).await.unwrap(), [1; 4]);
    });
}

#[test]
fn a_write_of_many_records_is_replayed_whole() {
    let expected = Vec::from_iter((0..3000).map(|block| u8::from(block < 600 || block % 2 == 0)));
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", expected.len()).await;
        let data = Vec::from_iter(expected.iter().flat_map(|byte| [*byte; BLOCK]));
        device.write(&[Write { offset: 0, data: &data }]).await.unwrap();
    });
    world.restart(Crash::Process);
    live(world, async |engine| assert_eq!(contents(&engine, "disk").await.unwrap(), expected));
}

#[test]
fn writes_that_nobody_flushes_survive_a_power_cut_a_few_seconds_later() {
    for seed in 0..10 {
        let world = &world(seed);
        live(world, async |engine| {
            let (_, device) = create(&engine, "disk", 4).await;
            fill(&device, 0..4, 1).await;
            sleep(Duration::from_secs(3)).await;
        });
        world.restart(Crash::Power);
        live(world, async |engine| assert_eq!(contents(&engine, "disk").await.unwrap(), [1; 4]));
    }
}

#[test]
fn no_checkpoint_is_quietly_short_of_writes_that_a_failed_sync_lost() {
    let world = &world(0);
    live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 4).await;
        fill(&device, 0..4, 1).await;
        world.weather.force(Fault::Sync);
        // The second try comes after upkeep has recovered the volume.
        for pause in [2, 60] {
            sleep(Duration::from_secs(pause)).await;
            engine.checkpoint(&named("disk"), &named("late")).await.unwrap_err();
            engine.branch(&named("disk"), &named("copy")).await.unwrap_err();
        }
        engine.detach(&attachment).await.unwrap();
        checkpoint(&engine, "disk@late").await;
    });
}

#[test]
fn commands_confined_to_a_deleted_volume_miss_the_one_that_took_its_name() {
    live(&world(0), async |engine| {
        let (name, label) = (named::<coppice_engine::VolumeName>("disk"), named("kept"));
        let confined = engine.confined_to(Some(engine.create(&name, 1).await.unwrap().volume_id));
        confined.checkpoint(&name, &label).await.unwrap();
        confined.delete(&name.head(), true).await.unwrap();
        engine.create(&name, 1).await.unwrap();
        engine.checkpoint(&name, &label).await.unwrap();
        let errors = [
            confined.checkpoint(&name, &named("other")).await.unwrap_err(),
            confined.restore(&name, &label).await.unwrap_err(),
            confined.resize(&name, 1 << 20).await.unwrap_err(),
            confined.delete(&name.at(&label), false).await.unwrap_err(),
            confined.delete(&name.head(), true).await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::NotFound));
    });
}
