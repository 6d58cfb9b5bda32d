use coppice_posix::{PathChange, PathChanges, query};
use coppice_sim::world::{Fault, Step};
use coppice_volume::keyed::{Key, Lookup, Priority, Source};

use super::*;

#[test]
fn an_append_shows_the_append_before_it() {
    serve(&world(0), async |host| {
        let ((first, _), (second, valves)) = (host.mount().await, host.mount().await);
        let file = make_file(&second, "log").await;
        let _deaf = valves.lease.write().await;
        tokio::spawn(append(first, file, "one"));
        moment().await;
        append(second.clone(), file, "two").await.unwrap();
        assert_eq!(second.read(file, 0..3).await.unwrap().concat(), b"one");
    });
}

#[test]
fn an_append_shows_an_earlier_one_whose_reply_is_late() {
    serve(&world(0), async |host| {
        let (_other, (mount, valves)) = (host.mount().await, host.mount().await);
        let file = make_file(&mount, "log").await;
        *valves.delay.lock() = Duration::from_secs(1);
        tokio::spawn(append(mount.clone(), file, "one"));
        moment().await;
        append(mount.clone(), file, "two").await.unwrap();
        assert_eq!(mount.read(file, 0..3).await.unwrap().concat(), b"one");
    });
}

#[test]
fn a_diff_names_a_directory_that_is_made_anew_without_its_attributes() {
    serve(&world(0), async |host| {
        let (mount, _) = host.mount().await;
        let old = make(&mount, ROOT, "a", FileKind::Directory).await;
        set_xattr(&mount, old, "user.a", b"").await;
        let before = host.engine.pin(&named("files")).await.unwrap();
        let remove = Operation::Unlink { site: Site::new(ROOT, "a"), is_directory: true };
        operate(&mount, remove).await.unwrap();
        make(&mount, ROOT, "a", FileKind::Directory).await;
        let after = host.engine.pin(&named("files")).await.unwrap();
        let mut changes = PathChanges::new(before, after).await.unwrap();
        assert_eq!(changes.next().await.unwrap(), Some(PathChange::Modified(b"/a/".into())));
    });
}

#[test]
fn a_new_size_is_not_laid_over_old_contents() {
    serve(&world(0), async |host| {
        let (writer, _) = host.mount().await;
        let file = make_file(&writer, "log").await;
        // They end the page that has the size before it reaches the contents.
        for index in 0..200 {
            set_xattr(&writer, file, &format!("user.{index}"), b"").await;
        }
        let (reader, valves) = host.mount().await;
        reader.resolve(Lookup::new(Key::of_bytes(file, 0..9))).await.unwrap();
        let _deaf = valves.lease.write().await;
        tokio::spawn(append(writer, file, "one"));
        moment().await;
        assert_eq!(text(&reader, file).await, b"one");
    });
}

#[test]
fn an_unnamed_file_waits_for_its_maker_to_hear_of_it() {
    serve(&world(0), async |host| {
        let (_other, (maker, valves)) = (host.mount().await, host.mount().await);
        let deaf = valves.work.write().await;
        let create = Operation::CreateUnnamed { directory: ROOT, new: new(FileKind::File) };
        let wait = async {
            sleep(Duration::from_secs(3)).await;
            drop(deaf);
        };
        let (Ok(Outcome::Created(inode)), ()) = tokio::join!(operate(&maker, create), wait) else {
            panic!()
        };
        append(maker.clone(), inode, "kept").await.unwrap();
        sleep(Duration::from_secs(3)).await;
        assert!(append(maker, inode, "nobody has it open").await.is_err());
    });
}

#[test]
fn a_mount_is_not_fenced_for_the_faults_of_its_host() {
    let world = &world(0);
    serve(world, async |host| {
        let (mount, _) = host.mount().await;
        world.weather.climate(|climate| climate.faults_one_in.insert(Fault::Append, 1));
        let file = make_file(&mount, "late").await;
        append(mount.clone(), file, "kept").await.unwrap();
        host.engine.checkpoint(&named("files"), &named("short")).await.unwrap_err();
        world.weather.calm();
        mount.sync().await.unwrap();
        assert_eq!(text(&host.mount().await.0, file).await, b"kept");
    });
}

#[test]
fn a_mount_is_not_fenced_while_its_host_renews_no_lease() {
    let world = &world(0);
    serve(world, async |host| {
        let exclusive = Options { is_exclusive: true, ..options() };
        let (mount, _) = host.join("files", exclusive).await.unwrap();
        let owner = host.engine.open_files(&host.target).await.unwrap();
        world.weather.climate(|climate| climate.faults_one_in.insert(Fault::Outage, 1));
        sleep(Duration::from_secs(3)).await;
        assert!(owner.begin(Priority::Data).await.is_err());
        world.weather.calm();
        make_file(&mount, "file").await;
    });
}

#[test]
fn a_mount_whose_lease_is_over_does_not_believe_its_cache() {
    serve(&world(0), async |host| {
        let ((writer, _), (reader, valves)) = (host.mount().await, host.mount().await);
        let file = make_file(&writer, "file").await;
        assert_eq!(text(&reader, file).await, b"");
        let deaf = valves.lease.write().await;
        append(writer, file, "new").await.unwrap();
        let (seen, ()) = tokio::join!(biased; text(&reader, file), async { drop(deaf) });
        assert_eq!(seen, b"new");
    });
}

#[test]
fn a_sync_that_fails_during_a_checkpoint_leaves_no_short_one() {
    for (seed, gets_to_pass) in (0..4).flat_map(|seed| (0..10).map(move |gets| (seed, gets))) {
        let world = &world(seed);
        serve(world, async |host| {
            let (mount, valves) = host.mount().await;
            let file = make_file(&mount, "file").await;
            append(mount.clone(), file, vec![1; 20_000]).await.unwrap();
            let mut pause = world.weather.pause(|step| step == Step::Get, gets_to_pass);
            let engine = host.engine.clone();
            let made =
                tokio::spawn(
                    async move { engine.checkpoint(&named("files"), &named("now")).await },
                );
            pause.is_reached().await;
            world.weather.force(Fault::Sync);
            let deaf = valves.lease.write().await;
            sleep(Duration::from_secs(4)).await;
            drop(pause);
            moment().await;
            drop(deaf);
            if made.await.unwrap().is_ok() {
                let (reader, _) = host.join("files@now", options()).await.unwrap();
                assert_eq!(query::inode(&reader, file).await.unwrap().size, 20_000);
            }
        });
    }
}

#[test]
fn an_exclusive_mount_keeps_writers_out_until_it_is_silent() {
    serve(&world(0), async |host| {
        let exclusive = Options { is_exclusive: true, ..options() };
        let (holder, valves) = host.join("files", exclusive).await.unwrap();
        let refusal = host.join("files", options()).await.err().unwrap();
        assert!(refusal.to_string().contains("checked out"), "{refusal}");
        let deaf = valves.lease.write().await;
        make_file(&host.mount().await.0, "taken").await;
        drop(deaf);
        moment().await;
        assert!(holder.failure().unwrap().to_string().contains("its checkout"));
    });
}
