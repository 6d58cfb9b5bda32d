//! The reclaimer, held up or failed at each of its steps while others go on.

use std::time::Duration;

use coppice_device::BlockDevice;
use coppice_engine::{Attachment, BlockVolume, Engine, ErrorKind};
use coppice_log::SegmentState;
use coppice_sim::world::{Crash, Fault, Footprint, Step, World};
use tokio::time::{sleep, timeout};

use crate::rig::*;

const BLOCKS: usize = 24;

/// Leaves `disk` with one block of three, and `copy` with one of six, in the same sparse segments.
async fn make_sparse(engine: &Engine) -> (Attachment, BlockVolume) {
    let (attachment, device) = create(engine, "disk", BLOCKS).await;
    scatter(&device, 0..BLOCKS, 1).await;
    scatter(&device, (0..BLOCKS).filter(|block| block % 3 != 0), 0).await;
    checkpoint(engine, "disk@old").await;
    engine.branch(&named("disk@old"), &named("copy")).await.unwrap();
    let (copy_attachment, copy) = attach(engine, "copy").await;
    scatter(&copy, (3..BLOCKS).step_by(6), 0).await;
    engine.detach(&copy_attachment).await.unwrap();
    (attachment, device)
}

fn one_of_each(period: usize) -> Vec<u8> {
    (0..BLOCKS).map(|block| u8::from(block % period == 0)).collect()
}

fn moves_data(step: Step) -> bool {
    !matches!(step, Step::Get | Step::Read | Step::Revision)
}

/// Calls `scenario` with 0, 1, 2 and so on, until it says that there was no such step.
fn at_every_step(scenario: impl Fn(&World, u64) -> bool) {
    let steps = (0..).take_while(|&step| scenario(&world(step), step)).count();
    assert!(steps >= 20, "only {steps} steps were tried");
}

#[test]
fn a_cleaner_paused_in_mid_move_loses_nothing() {
    at_every_step(|world, step| {
        let is_reached = live(world, async |engine| {
            let (attachment, device) = make_sparse(&engine).await;
            let mut pause = world.weather.pause(moves_data, step);
            let reached = async {
                let is_reached = pause.is_reached().await;
                sleep(Duration::from_millis(100)).await;
                drop(pause);
                is_reached
            };
            let racers = async {
                sleep(Duration::from_millis(1)).await;
                assert_eq!(read(&device, 0..BLOCKS).await.unwrap(), one_of_each(3));
                engine.detach(&attachment).await.unwrap();
                engine.delete(&named("disk"), true).await.unwrap();
                assert_eq!(contents(&engine, "copy").await.unwrap(), one_of_each(6));
                engine.gc().await.unwrap();
            };
            let (is_reached, gc, ()) = tokio::join!(reached, engine.gc(), racers);
            gc.unwrap();
            let is_compacted = |state| matches!(state, SegmentState::Compacted { .. });
            assert!(segments(world).await.iter().any(|segment| is_compacted(segment.state)));
            is_reached
        });
        world.restart(Crash::Power);
        live(world, async |engine| {
            assert_eq!(contents(&engine, "copy").await.unwrap(), one_of_each(6));
            assert_sound(&engine).await;
        });
        is_reached
    });
}

#[test]
fn a_power_cut_in_mid_move_loses_nothing() {
    at_every_step(|world, step| {
        let is_reached = live(world, async |engine| {
            make_sparse(&engine).await;
            let mut pause = world.weather.pause(moves_data, step);
            tokio::select! { biased; _ = engine.gc() => false, _ = pause.is_reached() => true }
        });
        world.restart(Crash::Power);
        live(world, async |engine| {
            engine.gc().await.unwrap();
            assert_eq!(contents(&engine, "disk").await.unwrap(), one_of_each(3));
            assert_eq!(contents(&engine, "copy").await.unwrap(), one_of_each(6));
            assert_sound(&engine).await;
        });
        is_reached
    });
}

/// Has `fault` strike at or after the given step of a `gc`. False if there is no such step.
async fn fail_gc(world: &World, engine: &Engine, fault: Fault, step: u64) -> bool {
    let mut pause = world.weather.pause(|step| step != Step::Revision, step);
    let mut gc = std::pin::pin!(engine.gc());
    tokio::select! { biased; _ = &mut gc => return false, _ = pause.is_reached() => {} }
    world.weather.force(fault);
    drop(pause);
    _ = gc.await;
    sleep(Duration::from_secs(2)).await;
    world.weather.calm();
    true
}

#[test]
fn a_fault_at_any_step_of_gc_deletes_nothing_alive_and_leaks_nothing() {
    for fault in [Fault::Read, Fault::Outage, Fault::CommitUnanswered] {
        at_every_step(|world, step| {
            live(world, async |engine| {
                let (attachment, _) = make_sparse(&engine).await;
                if !fail_gc(world, &engine, fault, step).await {
                    return false;
                }
                // With no fold after the fault, which would cover up for it.
                engine.detach(&attachment).await.unwrap();
                assert_eq!(contents(&engine, "disk@old").await.unwrap(), one_of_each(3));
                assert_eq!(contents(&engine, "copy").await.unwrap(), one_of_each(6));
                engine.delete(&named("disk"), true).await.unwrap();
                engine.delete(&named("copy"), true).await.unwrap();
                engine.gc().await.unwrap();
                world.assert_empty().await;
                true
            })
        });
    }
}

/// Runs `race` while a read of block 0 is held up at the given one of its steps. `None` if it has
/// fewer.
async fn read_around(
    world: &World,
    device: &BlockVolume,
    step: u64,
    race: impl Future,
) -> Option<Vec<u8>> {
    let mut pause = world.weather.pause(|step| step != Step::Revision, step);
    let mut read = std::pin::pin!(read(device, 0..1));
    tokio::select! { biased; _ = &mut read => return None, _ = pause.is_reached() => {} }
    race.await;
    drop(pause);
    Some(read.await.unwrap())
}

/// For each step of a read, in a volume that holds block 0 and a checkpoint that holds the rest of
/// its segment.
fn race_each_step_of_a_read(race: impl AsyncFn(&BlockVolume), expected: &[u8]) {
    let is_raced = |step: &u64| {
        let world = &world(0);
        let attachment = live(world, async |engine| {
            let (attachment, device) = create(&engine, "disk", 8).await;
            fill(&device, 0..8, 1).await;
            checkpoint(&engine, "disk@full").await;
            fill(&device, 1..8, 0).await;
            engine.gc().await.unwrap();
            attachment
        });
        world.restart(Crash::Process);
        let shown = live(world, async |engine| {
            let device = engine.reattach(&attachment).await.unwrap();
            sleep(Duration::from_millis(1)).await;
            let race = async {
                engine.delete(&named("disk@full"), false).await.unwrap();
                race(&device).await;
                // It may have to wait for a segment that the read is opening.
                _ = timeout(Duration::from_secs(1), engine.gc()).await;
            };
            read_around(world, &device, *step, race).await
        });
        shown.inspect(|shown| assert!(expected.contains(&shown[0]), "{shown:?}")).is_some()
    };
    assert!((0..).take_while(is_raced).count() >= 6);
}

#[test]
fn a_read_that_loses_to_an_overwrite_and_the_cleaner_looks_again() {
    race_each_step_of_a_read(async |device| fill(device, 0..1, 2).await, &[1, 2]);
}

#[test]
fn a_read_whose_segment_moves_follows_it() {
    race_each_step_of_a_read(async |_| {}, &[1]);
}

#[test]
fn a_pin_keeps_the_data_of_a_deleted_volume() {
    live(&world(0), async |engine| {
        let (attachment, _) = make_sparse(&engine).await;
        let pinned = engine.pin(&named("disk")).await.unwrap();
        engine.detach(&attachment).await.unwrap();
        engine.delete(&named("disk"), true).await.unwrap();
        engine.gc().await.unwrap();
        assert_eq!(read(pinned.device(), 0..BLOCKS).await.unwrap(), one_of_each(3));
    });
}

#[test]
fn a_branch_whose_checkpoint_is_reclaimed_under_it_is_refused() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 1).await;
        fill(&device, 0..1, 1).await;
        checkpoint(&engine, "disk@old").await;
        fill(&device, 0..1, 2).await;
        engine.gc().await.unwrap();
        let (source, name) = (named("disk@old"), named("late"));
        let mut pause = world.weather.pause(|step| step == Step::Commit, 0);
        let reclaim = async {
            assert!(pause.is_reached().await);
            engine.delete(&source, false).await.unwrap();
            engine.gc().await.unwrap();
            drop(pause);
        };
        let (branch, ()) = tokio::join!(engine.branch(&source, &name), reclaim);
        assert_eq!(branch.unwrap_err().kind(), ErrorKind::NotFound);
        assert_sound(&engine).await;
    });
}

#[test]
fn a_deletion_whose_answer_was_lost_is_no_problem_to_fsck() {
    let world = &world(0);
    live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", 1).await;
        fill(&device, 0..1, 1).await;
        engine.detach(&attachment).await.unwrap();
        world.weather.force(Fault::CommitUnanswered);
        engine.delete(&named("disk"), true).await.unwrap_err();
        assert_sound(&engine).await;
        device.flush().await.expect_err("a head that has met its fence completes no barrier");
    });
}

#[test]
fn a_dead_snapshot_that_is_half_reclaimed_is_no_problem_to_fsck() {
    for commits in 0..4 {
        let world = &world(commits);
        live(world, async |engine| {
            let (attachment, device) = create(&engine, "disk", 1).await;
            fill(&device, 0..1, 1).await;
            // Its fold fails, so the snapshot stays pending.
            world.weather.force(Fault::Append);
            engine.detach(&attachment).await.unwrap();
            engine.delete(&named("disk"), true).await.unwrap();
        });
        world.restart(Crash::Process);
        live(world, async |engine| {
            // The reclaimer stops half way.
            sleep(Duration::from_millis(100)).await;
            let mut pause = world.weather.pause(|step| step == Step::Commit, commits);
            if pause.is_reached().await {
                world.weather.force(Fault::CommitRefused);
            }
            drop(pause);
            sleep(Duration::from_millis(1)).await;
            world.weather.calm();
            assert_sound(&engine).await;
        });
    }
}

#[test]
fn space_comes_back_unasked() {
    let world = &world(0);
    live(world, async |engine| {
        let (_, device) = create(&engine, "disk", 256).await;
        for byte in 1..=4 {
            scatter(&device, (0..256).step_by(byte.into()), byte).await;
        }
        sleep(Duration::from_secs(400)).await;
        let Footprint { files, bytes } = world.disk.footprint();
        assert!(bytes <= 256 * BLOCK as u64 * 6 / 5, "{files} files take {bytes} bytes");
    });
}

#[test]
fn gc_does_not_take_an_import_from_under_its_commit() {
    let is_raced = |commits: &u64| {
        let world = &world(0);
        live(world, async |engine| {
            let staged = engine.stage(&named("disk"), BLOCK as u64).await.unwrap();
            fill(staged.device(), 0..1, 1).await;
            // The gc has seen the import's log, and not yet its head.
            let mut gc_pause = world.weather.pause(|step| step == Step::Get, 0);
            let race = async {
                assert!(gc_pause.is_reached().await);
                let mut pause = world.weather.pause(|step| step == Step::Commit, *commits);
                let resume = async {
                    let is_reached = pause.is_reached().await;
                    drop(gc_pause);
                    sleep(Duration::from_millis(1)).await;
                    drop(pause);
                    is_reached
                };
                tokio::join!(staged.commit(), resume)
            };
            let (gc, (commit, is_reached)) = tokio::join!(engine.gc(), race);
            gc.and(commit.map_err(Into::into)).unwrap();
            assert_eq!(contents(&engine, "disk").await.unwrap(), [1]);
            is_reached
        })
    };
    assert!((0..).take_while(is_raced).count() >= 3);
}
