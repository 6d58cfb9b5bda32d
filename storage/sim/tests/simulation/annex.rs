//! A seal is only ever found over the disk that it was written over.

use coppice_device::{BlockDevice, Write};
use coppice_engine::BlockVolume;
use coppice_sim::world::Crash;

use crate::rig::*;

async fn seal(device: &BlockVolume, byte: u8) {
    device.annex().write(&[Write { offset: 0, data: &[byte; 2 * BLOCK] }]).await.unwrap();
}

/// The first bytes of the seal, of the block after it, and of the disk.
async fn state(device: &BlockVolume) -> [u8; 3] {
    let (mut annex, mut disk) = (vec![0; 2 * BLOCK], vec![0; BLOCK]);
    device.annex().read(0, &mut annex).await.unwrap();
    device.read(0, &mut disk).await.unwrap();
    [annex[0], annex[BLOCK], disk[0]]
}

#[test]
fn every_kind_of_change_clears_the_seal_of_that_volume_alone() {
    live(&world(0), async |engine| {
        let (attachment, device) = create(&engine, "disk", 2).await;
        fill(&device, 0..2, 1).await;
        checkpoint(&engine, "disk@bare").await;
        seal(&device, 7).await;
        checkpoint(&engine, "disk@sealed").await;
        fill(&device, 0..1, 2).await;
        assert_eq!(state(&device).await, [0, 7, 2]);

        for (name, first_byte) in [("sector", 3), ("trim", 0)] {
            engine.branch(&named("disk@sealed"), &named(name)).await.unwrap();
            let (_, branch) = attach(&engine, name).await;
            assert_eq!(state(&branch).await, [7, 7, 1]);
            match first_byte {
                0 => branch.write_zeroes(0, BLOCK as u64).await.unwrap(),
                _ => branch.write(&[Write { offset: 0, data: &[3; 512] }]).await.unwrap(),
            }
            assert_eq!(state(&branch).await, [0, 7, first_byte]);
        }

        engine.detach(&attachment).await.unwrap();
        engine.restore(&named("disk"), &named("sealed")).await.unwrap();
        engine.gc().await.unwrap();
        let sealed = engine.pin(&named("disk")).await.unwrap();
        assert_eq!(state(sealed.device()).await, [7, 7, 1]);
        let bare = engine.pin(&named("disk@bare")).await.unwrap();
        assert_eq!(bare.changes_to(&sealed).next().await.unwrap(), None);
        assert!(engine.fsck().await.unwrap().problems.is_empty());
    });
}

#[test]
fn no_power_cut_leaves_a_seal_over_another_disk() {
    let mut seals_found = 0;
    for seed in 0..60 {
        let world = &world(seed);
        live(world, async |engine| {
            let (_, device) = create(&engine, "disk", 1).await;
            for byte in 1..=8 {
                fill(&device, 0..1, byte).await;
                seal(&device, byte).await;
                if u64::from(byte) == seed % 8 {
                    device.flush().await.unwrap();
                }
            }
        });
        world.restart(Crash::Power);
        live(world, async |engine| {
            let pinned = engine.pin(&named("disk")).await.unwrap();
            let [seal, _, disk] = state(pinned.device()).await;
            assert!(seal == 0 || seal == disk, "seed {seed}: seal {seal} over disk {disk}");
            seals_found += usize::from(seal != 0);
        });
    }
    assert!(seals_found > 0);
}
