use coppice_posix::Refusal;
use tokio::time::Instant;

use super::*;
use crate::quotas::{MIB, assert_near, limit};

const PIECE_BYTES: u64 = 128 << 10;

/// Appends until there is no room, and returns how much was acknowledged.
async fn fill_up(session: &Session, inode: u64) -> u64 {
    for written_bytes in (0..).step_by(PIECE_BYTES as usize) {
        match append(session.clone(), inode, vec![7; PIECE_BYTES as usize]).await {
            Err(MountError::Refused(Refusal::NoSpace)) => return written_bytes,
            outcome => drop(outcome.unwrap()),
        }
    }
    unreachable!()
}

async fn assert_has(host: &Host, inode: u64, length: u64) {
    let (other, _) = host.mount().await;
    assert_eq!(other.read(inode, length - 1..length + 1).await.unwrap().concat(), [7]);
}

#[test]
fn a_mount_stops_running_ahead_before_the_limit_and_goes_on_after_a_removal() {
    serve(&world(0), async |host| {
        limit(&host.engine, "files", |it| it.space_bytes = Some(80 * MIB)).await;
        let (session, _) = host.mount().await;
        let inode = make_file(&session, "large").await;
        let written_bytes = fill_up(&session, inode).await;
        assert_near(written_bytes, 80 * MIB);
        session.sync().await.unwrap();
        assert_has(&host, inode, written_bytes).await;
        let site = Site::new(ROOT, "large");
        operate(&session, Operation::Unlink { site, is_directory: false }).await.unwrap();
        sleep(Duration::from_secs(3)).await;
        make_file(&session, "next").await;
    });
}

#[test]
fn what_a_mount_has_answered_is_kept_when_the_limit_drops_below_it() {
    serve(&world(0), async |host| {
        let (session, valves) = host.mount().await;
        let inode = make_file(&session, "large").await;
        let held = valves.work.write().await;
        for _ in 0..24 {
            append(session.clone(), inode, vec![7; PIECE_BYTES as usize]).await.unwrap();
        }
        limit(&host.engine, "files", |it| it.space_bytes = Some(MIB)).await;
        drop(held);
        let written_bytes = 24 * PIECE_BYTES + fill_up(&session, inode).await;
        assert!(written_bytes <= 32 * MIB, "{written_bytes}");
        session.sync().await.unwrap();
        assert_has(&host, inode, written_bytes).await;
    });
}

#[test]
fn attributes_take_room_as_data_does() {
    serve(&world(0), async |host| {
        limit(&host.engine, "files", |it| it.space_bytes = Some(MIB)).await;
        let (session, _) = host.mount().await;
        let inode = make_file(&session, "file").await;
        for index in 0..50 {
            let (name, value) =
                (format!("user.{index}").as_str().into(), Some([7; 50_000][..].into()));
            match operate(
                &session,
                Operation::SetXattr { inode, name, value, mode: XattrMode::Any },
            )
            .await
            {
                Err(MountError::Refused(Refusal::NoSpace)) => return,
                outcome => drop(outcome.unwrap()),
            }
        }
        panic!("there was room for all");
    });
}

#[test]
fn a_rate_slows_a_mount_and_not_a_checkpoint() {
    serve(&world(0), async |host| {
        let (session, _) = host.mount().await;
        let inode = make_file(&session, "file").await;
        limit(&host.engine, "files", |it| it.bytes_per_second = Some(MIB)).await;
        sleep(Duration::from_secs(2)).await;
        let began = Instant::now();
        for _ in 0..48 {
            append(session.clone(), inode, vec![7; PIECE_BYTES as usize]).await.unwrap();
        }
        checkpoint(&host.engine, "files@now").await;
        assert_eq!(began.elapsed().as_secs_f64().round(), 5.0);
    });
}
