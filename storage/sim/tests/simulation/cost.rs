//! R5, counted in steps and not in time.

use std::collections::BTreeMap;
use std::time::Duration;

use coppice_engine::Engine;
use coppice_sim::world::{Crash, Step, World};
use tokio::time::sleep;

use crate::rig::*;

type Steps = BTreeMap<Step, u64>;

async fn steps_of(world: &World, work: impl Future) -> Steps {
    world.weather.take_steps();
    work.await;
    world.weather.take_steps()
}

/// Runs `scenario` in a new process, on a volume `disk` with an extent for each of its blocks.
fn on_fragmented<T>(blocks: usize, scenario: impl AsyncFnOnce(&World, Engine) -> T) -> T {
    let world = &world(0);
    live(world, async |engine| {
        let (attachment, device) = create(&engine, "disk", blocks).await;
        scatter(&device, 0..blocks, 1).await;
        engine.detach(&attachment).await.unwrap();
        engine.gc().await.unwrap();
    });
    world.restart(Crash::Process);
    live(world, async |engine| {
        sleep(Duration::from_millis(1)).await;
        scenario(world, engine).await
    })
}

#[test]
fn checkpoint_branch_restore_and_delete_take_the_same_steps_at_any_size() {
    let commands = async |world: &World, engine: Engine| {
        let (attachment, device) = attach(&engine, "disk").await;
        fill(&device, 0..1, 2).await;
        let (name, label, copy) = (named("disk"), named("now"), named("copy"));
        let checkpoint = steps_of(world, checkpoint(&engine, "disk@now")).await;
        let branch = async { engine.branch(&named("disk@now"), &copy).await.unwrap() };
        let branch = steps_of(world, branch).await;
        engine.detach(&attachment).await.unwrap();
        let restore = steps_of(world, async { engine.restore(&name, &label).await.unwrap() }).await;
        let delete = async { engine.delete(&named("disk"), true).await.unwrap() };
        [checkpoint, branch, restore, steps_of(world, delete).await]
    };
    let small = on_fragmented(4, commands);
    assert_eq!(small, on_fragmented(2000, commands));
    for steps in small {
        assert_eq!((steps[&Step::Commit], steps.get(&Step::Read)), (1, None));
    }
}

#[test]
fn deleting_a_branch_reads_nodes_in_proportion_to_what_it_changed() {
    const BLOCKS: usize = 2000;
    /// Of a tree with that many entries, three to a node.
    const LEVELS: u64 = 7;
    for changed in [1, 4, 16] {
        let reads = on_fragmented(BLOCKS, async |world, engine| {
            engine.branch(&named("disk"), &named("copy")).await.unwrap();
            let (attachment, device) = attach(&engine, "copy").await;
            scatter(&device, (0..BLOCKS).step_by(BLOCKS / changed), 2).await;
            engine.detach(&attachment).await.unwrap();
            engine.gc().await.unwrap();
            engine.delete(&named("copy"), false).await.unwrap();
            let reclaim = async { assert!(engine.gc().await.unwrap().freed_bytes > 0) };
            steps_of(world, reclaim).await[&Step::Read]
        });
        assert!(reads <= 2 * LEVELS * changed as u64, "{reads} reads for {changed} blocks");
    }
}

#[test]
fn a_read_at_branch_depth_1000_takes_the_steps_of_one_at_depth_1() {
    let read_at_depth = |depth: usize| {
        let world = &world(0);
        let name = |depth| format!("depth-{depth}");
        live(world, async |engine| {
            let (_, device) = create(&engine, &name(0), 64).await;
            scatter(&device, 0..64, 1).await;
            for depth in 1..=depth {
                engine.branch(&named(&name(depth - 1)), &named(&name(depth))).await.unwrap();
                let (attachment, device) = attach(&engine, &name(depth)).await;
                fill(&device, 1..2, 2).await;
                engine.detach(&attachment).await.unwrap();
            }
            engine.shutdown().await.unwrap();
        });
        world.restart(Crash::Process);
        live(world, async |engine| {
            sleep(Duration::from_millis(1)).await;
            let attach_and_read = async {
                let (_, device) = attach(&engine, &name(depth)).await;
                assert_eq!(read(&device, 0..2).await.unwrap(), [1, 2]);
            };
            steps_of(world, attach_and_read).await
        })
    };
    assert_eq!(read_at_depth(1), read_at_depth(1000));
}
