use coppice_posix::layout::{encode, inode};
use coppice_posix::{Refusal, RenameMode, XATTR_BYTES_MAX, query};
use coppice_sim::world::Climate;
use coppice_volume::keyed::{Draft, Key, Priority};

use super::*;

#[test]
fn a_stream_of_long_names_fits_its_records() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let file = make_file(&mount, "file").await;
        for index in 0..250 {
            set_xattr(&mount, file, &format!("user.{index:0250}"), b"").await;
        }
        set_xattr(&mount, file, "user.large", &[1; XATTR_BYTES_MAX]).await;
        mount.leave().await.unwrap();
        assert_eq!(query::xattr_names(&host.mount().await.0, file).await.unwrap().len(), 251);
        assert_sound(&host.engine).await;
    });
}

#[test]
fn a_file_of_many_slivers_is_read_and_copied() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let (from, to) = (make_file(&mount, "from").await, make_file(&mount, "to").await);
        append(mount.clone(), from, vec![1; 1200]).await.unwrap();
        for start in (1..1200).step_by(2) {
            let (bytes, punches, grows) = (start..start + 1, true, false);
            let punch =
                Operation::Allocate { inode: from, bytes, punches, grows, clears_set_id: false };
            operate(&mount, punch).await.unwrap();
        }
        for (offset, copied) in [(0, 1000), (1000, 200)] {
            let copy =
                Operation::Copy { from, bytes: offset..1200, to, offset, clears_set_id: false };
            assert_eq!(operate(&mount, copy).await.unwrap(), Outcome::CopiedBytes(copied));
        }
        let owner = host.engine.open_files(&host.target).await.unwrap();
        assert_eq!(owner.read(to, 0..1200).await.unwrap().concat(), [1, 0].repeat(600));
    });
}

#[test]
fn a_copy_of_nothing_keeps_the_count_of_attributes_true() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let file = make_file(&mount, "file").await;
        set_xattr(&mount, file, "security.capability", b"all").await;
        let copy =
            Operation::Copy { from: file, bytes: 0..9, to: file, offset: 9, clears_set_id: false };
        operate(&mount, copy).await.unwrap();
        let count = query::inode(&mount, file).await.unwrap().xattr_count;
        assert_eq!(query::xattr_names(&mount, file).await.unwrap().len(), usize::from(count));
    });
}

#[test]
fn a_directory_does_not_replace_its_parent() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let parent = make(&mount, ROOT, "parent", FileKind::Directory).await;
        make(&mount, parent, "child", FileKind::Directory).await;
        let (from, to) = (Site::new(parent, "child"), Site::new(ROOT, "parent"));
        let answer =
            operate(&mount, Operation::Rename { from, to, mode: RenameMode::Replace }).await;
        assert!(matches!(answer, Err(MountError::Refused(Refusal::NotEmpty))), "{answer:?}");
    });
}

#[test]
fn a_full_disk_refuses_writes_until_a_file_is_deleted() {
    let mut limits = limits();
    // All but half a mebibyte of the simulated disk.
    limits.segments.reserve_bytes = (1 << 30) - (512 << 10);
    serve(&World::new(0, limits, Climate::default()), async |host| {
        let (mount, _) = host.mount().await;
        let (large, next) = (make_file(&mount, "large").await, make_file(&mount, "next").await);
        let refusal = loop {
            let Ok(_) = append(mount.clone(), large, vec![1; 30_000]).await else {
                break append(mount.clone(), next, vec![1; 200_000]).await;
            };
        };
        assert!(matches!(refusal, Err(MountError::Refused(Refusal::NoSpace))), "{refusal:?}");
        let unlink = Operation::Unlink { site: Site::new(ROOT, "large"), is_directory: false };
        operate(&mount, unlink).await.unwrap();
        sleep(Duration::from_secs(60)).await;
        append(mount, next, vec![1; 200_000]).await.unwrap();
    });
}

#[test]
fn a_newer_value_is_refused_and_not_written_over() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let file = make_file(&mount, "file").await;
        let mut newer = encode(&query::inode(&mount, file).await.unwrap()).to_vec();
        newer[0] += 1;
        let owner = host.engine.open_files(&host.target).await.unwrap();
        let mut transaction = owner.begin(Priority::Data).await.unwrap();
        let mut draft = Draft::new(&transaction);
        draft.put(Key::new(file, inode::INODE, 0), newer[..].into());
        transaction.stage(draft.into_changes()).await.unwrap();
        transaction.commit().await.unwrap();
        let answer = append(mount, file, "more").await;
        assert!(matches!(answer, Err(MountError::Refused(Refusal::Damaged))), "{answer:?}");
        let message = owner.read(file, 0..1).await.unwrap_err().to_string();
        assert!(message.contains("a newer Coppice wrote it"), "{message}");
    });
}
