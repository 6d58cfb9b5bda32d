//! Locks, lifecycle rules, branches and transfers that are cut off.

use coppice_engine::Error;
use coppice_objects::request::{
    Amend, Amendment, Content, CreateUpload, Get, GetSettings, ListUploads, ListVersions, Put,
    PutPart, Read, Selection, Setting, Stage, Write,
};
use coppice_objects::{
    DefaultRetention, Details, Expiry, Lock, Mode, ObjectError, Part, Period, Retention, Rule,
    Scope, Time, Upload, Versioning,
};
use coppice_posix::{AttributeChange, Operation, ROOT, Refusal, Site};
use coppice_sim::world::{Climate, Crash, World};

use super::{Bucket, name, summary_of};
use crate::rig::{self, checkpoint, live, named};

pub fn day(number: i128) -> Time {
    Time(number * 86_400 * 1_000_000_000)
}

fn everything() -> Scope {
    Scope { count: 1000, ..Scope::default() }
}

pub fn retained(until: Time) -> Details {
    Details {
        lock: Lock::new(Some(Retention { mode: Mode::Compliance, until }), None),
        ..Details::default()
    }
}

impl Bucket {
    pub async fn enable_lock(&self) {
        self.configure(Setting::Versioning(Versioning::Enabled)).await;
        self.configure(Setting::Lock(None)).await;
    }

    async fn begin_upload(&self, key: &str) {
        let upload = self
            .ask(CreateUpload { key: key.to_owned(), upload: Upload::default() })
            .await
            .unwrap()
            .id;
        let part = PutPart {
            key: key.to_owned(),
            upload,
            content: Content::Attached,
            part: Part::new(1, 4, [0; 16], None),
        };
        self.send(part, b"part").await.unwrap();
    }

    async fn upload_count(&self) -> usize {
        self.ask(ListUploads { scope: everything(), after: None }).await.unwrap().entries.len()
    }

    pub async fn delete_every_version(&self) {
        let page = self.ask(ListVersions { scope: everything(), after: None }).await.unwrap();
        for (key, version) in page.entries {
            self.delete(&key, version.map(|it| it.id)).await.unwrap();
        }
    }

    /// A delete marker is shown by a minus.
    async fn versions(&self) -> String {
        let entries =
            self.ask(ListVersions { scope: everything(), after: None }).await.unwrap().entries;
        let spell = |(key, version): (String, Option<coppice_objects::Version>)| {
            key + version.unwrap().object.map_or("-", |_| "")
        };
        Vec::from_iter(entries.into_iter().map(spell)).join(" ")
    }
}

#[test]
fn a_locked_version_outlasts_a_mount_that_lies_about_the_time() {
    live(&rig::world(1), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.enable_lock().await;
        checkpoint(&engine, "bucket@before").await;
        let sandbox = engine.confined_to(Some(bucket.target.volume_id));
        let restored = sandbox.restore(&named("bucket"), &named("before")).await;
        assert!(matches!(restored, Err(Error::RestoreNeedsAdmin(_))));
        let id = bucket.put_with("file", b"kept", retained(day(9))).await.unwrap();
        let (inode, unlink) = (
            bucket.inode("file").await,
            Operation::Unlink { site: Site::new(ROOT, "file"), is_directory: false },
        );
        assert_eq!(bucket.append(inode, b"x").await, Err(Refusal::NotPermitted));
        assert_eq!(bucket.operate(unlink.clone(), &[], day(8)).await, Err(Refusal::NotPermitted));

        bucket.operate(unlink, &[], day(10)).await.unwrap();
        for guess in ROOT + 1..inode + 5 {
            let truncate = Operation::SetAttributes {
                inode: guess,
                change: AttributeChange { size: Some(0), ..Default::default() },
            };
            _ = bucket.operate(truncate, &[], day(10)).await;
        }
        assert_eq!(bucket.get("file", id).await.unwrap(), b"kept");
        assert_eq!(bucket.delete("file", id).await, Err(ObjectError::Locked));
        assert!(matches!(
            engine.restore(&named("bucket"), &named("before")).await,
            Err(Error::Locked(_))
        ));
        assert!(matches!(engine.delete(&named("bucket"), true).await, Err(Error::Locked(_))));
    });
}

#[test]
fn a_locked_file_stays_guarded_when_its_other_name_is_tagged_or_deleted() {
    live(&rig::world(1), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.enable_lock().await;
        bucket.put("file", b"kept").await.unwrap();
        let inode = bucket.inode("file").await;
        let link = Operation::Link { inode, site: Site::new(ROOT, "alias") };
        bucket.operate(link, &[], day(0)).await.unwrap();
        let tags = Amendment::Tags(vec![("a".into(), "b".into())]);
        for (key, amendment) in [("file", Amendment::LegalHold(true)), ("alias", tags)] {
            bucket.ask(Amend { name: name(key, None), amendment }).await.unwrap();
        }
        bucket.delete("alias", None).await.unwrap();
        assert_eq!(bucket.append(inode, b"x").await, Err(Refusal::NotPermitted));
    });
}

#[test]
fn default_retention_leaves_what_a_mount_writes_to_be_locked_by_request() {
    live(&rig::world(1), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.enable_lock().await;
        bucket.put("file", b"a").await.unwrap();
        let default = DefaultRetention { mode: Mode::Compliance, period: Period::Days(1) };
        bucket.configure(Setting::Lock(Some(default))).await;
        let inode = bucket.inode("file").await;
        for byte in [b"b", b"c"] {
            bucket.append(inode, byte).await.unwrap();
        }
        let retention = retained(day(9)).lock.retention;
        let amendment = Amendment::Retention { retention, bypasses_governance: false };
        let id = bucket.ask(Amend { name: name("file", None), amendment }).await.unwrap();
        assert_eq!(bucket.append(inode, b"d").await, Err(Refusal::NotPermitted));
        assert_eq!(bucket.delete("file", id).await, Err(ObjectError::Locked));
        assert_eq!(bucket.get("file", id).await.unwrap(), b"abc");
    });
}

#[test]
fn a_branch_has_the_versions_but_no_locks_rules_or_uploads() {
    live(&rig::world(1), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.enable_lock().await;
        let rule = Rule { expiry: Some(Expiry::Days(1)), ..Rule::default() };
        bucket.configure(Setting::Lifecycle(vec![rule], None)).await;
        let id = bucket.put("file", b"held").await.unwrap();
        let hold = |is_on| Amend { name: name("file", id), amendment: Amendment::LegalHold(is_on) };
        bucket.ask(hold(true)).await.unwrap();
        bucket.begin_upload("big").await;

        engine.branch(&named("bucket"), &named("branch")).await.unwrap();
        let branch = Bucket::open(&engine, "branch").await;
        engine.objects().expire_all(day(5)).await;
        assert_eq!(
            (bucket.versions().await, branch.versions().await),
            ("file- file".into(), "file".into())
        );
        assert_eq!((bucket.upload_count().await, branch.upload_count().await), (1, 0));
        assert_eq!(branch.ask(GetSettings {}).await.unwrap().lock, None);
        let unlink = Operation::Unlink { site: Site::new(ROOT, "file"), is_directory: false };
        branch.operate(unlink, &[], day(0)).await.unwrap();
        branch.delete("file", id).await.unwrap();
        branch.assert_no_garbage().await;
        engine.delete(&named("branch"), false).await.unwrap();

        assert!(matches!(engine.delete(&named("bucket"), false).await, Err(Error::Locked(_))));
        bucket.ask(hold(false)).await.unwrap();
        engine.delete(&named("bucket"), false).await.unwrap();
    });
}

#[test]
fn lifecycle_rules_run_on_a_volume_that_nobody_has_open() {
    let world = rig::world(1);
    live(&world, async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.enable_lock().await;
        let logs = Rule {
            prefix: "logs/".into(),
            expiry: Some(Expiry::Days(2)),
            noncurrent_days: Some(3),
            ..Rule::default()
        };
        let rest = Rule {
            noncurrent_days: Some(1),
            noncurrent_kept: 1,
            upload_days: Some(7),
            ..Rule::default()
        };
        bucket.configure(Setting::Lifecycle(vec![logs, rest], None)).await;
        for key in ["logs/a", "many", "many", "many"] {
            bucket.put(key, b"x").await.unwrap();
        }
        bucket.put_with("logs/locked", b"x", retained(day(20))).await.unwrap();
        bucket.begin_upload("big").await;
        engine.shutdown().await.unwrap();
    });
    let expectations = [
        (1, "logs/a logs/locked many many many", 1),
        (2, "logs/a logs/locked many many", 1),
        (3, "logs/a- logs/a logs/locked- logs/locked many many", 1),
        (6, "logs/a- logs/a logs/locked- logs/locked many many", 1),
        (8, "logs/locked- logs/locked many many", 0),
        (21, "many many", 0),
    ];
    for (today, versions, uploads) in expectations {
        world.restart(Crash::Process);
        live(&world, async |engine| {
            engine.objects().expire_all(day(today)).await;
            let bucket = Bucket::open(&engine, "bucket").await;
            assert_eq!(
                (bucket.versions().await.as_str(), bucket.upload_count().await),
                (versions, uploads),
                "day {today}"
            );
            // Long enough for the volume to be closed.
            tokio::time::sleep(std::time::Duration::from_secs(60)).await;
        });
    }
}

#[test]
fn a_version_that_a_moved_directory_displaces_has_its_own_id_and_ages_from_then() {
    live(&rig::world(1), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        bucket.configure(Setting::Versioning(Versioning::Enabled)).await;
        bucket.put("d/f", b"x").await.unwrap();
        bucket.append(bucket.inode("d/f").await, b"y").await.unwrap();
        bucket
            .ask(Amend { name: name("d/f", None), amendment: Amendment::Tags(Vec::new()) })
            .await
            .unwrap();
        let rename = |from: &str, to: &str| {
            let (from, to) = (Site::new(ROOT, from), Site::new(ROOT, to));
            Operation::Rename { from, to, mode: coppice_posix::RenameMode::Replace }
        };
        bucket.operate(rename("d", "e"), &[], day(0)).await.unwrap();
        bucket.delete("d/f", None).await.unwrap();
        bucket.operate(rename("e", "d"), &[], day(0)).await.unwrap();
        let page = bucket.ask(ListVersions { scope: everything(), after: None }).await.unwrap();
        let ids = page.entries.iter().map(|(_, version)| version.as_ref().unwrap().id);
        assert_eq!(std::collections::BTreeSet::from_iter(ids).len(), 5);

        let rule = Rule { noncurrent_days: Some(30), ..Rule::default() };
        bucket.put("g", b"x").await.unwrap();
        bucket.append(bucket.inode("g").await, b"y").await.unwrap();
        bucket.configure(Setting::Lifecycle(vec![rule], None)).await;
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        bucket.put("h", b"x").await.unwrap();
        bucket.append(bucket.inode("h").await, b"y").await.unwrap();
        engine.objects().expire_all(day(60)).await;
        assert_eq!(bucket.versions().await, "d/f g h h");
    });
}

pub fn roomy_world() -> World {
    let mut limits = rig::limits();
    (limits.segments.segment_bytes, limits.segments.queue_bytes) = (4 << 20, 4 << 20);
    World::new(1, limits, Climate::default())
}

#[test]
fn an_upload_that_a_power_cut_ends_leaves_the_old_object_and_no_garbage() {
    let world = roomy_world();
    live(&world, async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        let handle = bucket.ask(Stage { key: "file".into() }).await.unwrap();
        bucket.send(Write { handle, offset: 0 }, &[1; 9000]).await.unwrap();
        bucket.put("file", b"old").await.unwrap();
    });
    world.restart(Crash::Power);
    live(&world, async |engine| {
        let bucket = Bucket::open(&engine, "bucket").await;
        assert_eq!(bucket.get("file", None).await.unwrap(), b"old");
        bucket.delete("file", None).await.unwrap();
        bucket.assert_no_garbage().await;
    });
}

#[test]
fn a_write_that_is_repeated_or_late_changes_nothing() {
    live(&roomy_world(), async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        let handle = bucket.ask(Stage { key: "file".into() }).await.unwrap();
        for (offset, bytes) in [(0, b"ab"), (2, b"cd"), (0, b"ab")] {
            bucket.send(Write { handle, offset }, bytes).await.unwrap();
        }
        assert!(bucket.send(Write { handle, offset: 5 }, b"hole").await.is_err());
        bucket
            .ask(Put::new(
                "file".into(),
                Content::Staged(handle),
                summary_of(b"abcd"),
                Details::default(),
            ))
            .await
            .unwrap();
        assert!(bucket.send(Write { handle, offset: 4 }, b"late").await.is_err());
        assert_eq!(bucket.get("file", None).await.unwrap(), b"abcd");
    });
}

#[test]
fn a_download_never_mixes_two_states_of_a_file() {
    live(&roomy_world(), async |engine| {
        let (bucket, chunk) = (Bucket::create(&engine, "bucket").await, vec![1; 1 << 20]);
        bucket.put("file", &chunk).await.unwrap();
        let inode = bucket.inode("file").await;
        bucket.append(inode, &chunk).await.unwrap();
        let get = Get { name: name("file", None), selection: Selection::All, reads: true };
        let read = Read { handle: bucket.ask(get).await.unwrap().rest.unwrap(), offset: 1 << 20 };

        let overwrite = Operation::Write {
            inode,
            offset: Some(1 << 20),
            length: 1 << 20,
            clears_set_id: false,
        };
        bucket.operate(overwrite, &vec![2; 1 << 20], day(0)).await.unwrap();
        assert!(bucket.send(read.clone(), &[]).await.unwrap().1.concat() == chunk);
        engine.gc().await.unwrap();
        match bucket.send(read, &[]).await {
            Ok((_, bytes)) => assert!(bytes.concat() == chunk),
            Err(error) => assert_eq!(error, ObjectError::Changed),
        }
    });
}

#[test]
fn the_deepest_key_comes_and_goes_with_its_directories() {
    live(&roomy_world(), async |engine| {
        let (bucket, key) = (Bucket::create(&engine, "bucket").await, "d/".repeat(511) + "ff");
        bucket.put(&key, b"deep").await.unwrap();
        assert_eq!(bucket.versions().await, key);
        bucket.delete(&key, None).await.unwrap();
        bucket.assert_no_garbage().await;
    });
}
