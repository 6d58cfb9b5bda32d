//! What happens between the steps of a command or of a completion.

use std::pin::pin;
use std::time::Duration;

use coppice_objects::request::{
    AbortUpload, CompleteUpload, Conditions, Configure, Content, CreateUpload, Get, PutPart,
    Selection, Setting, Stage, Write,
};
use coppice_objects::{ObjectError, Part, Upload, VersionId, Versioning};
use coppice_sim::world::Climate;
use coppice_sim::world::cluster::{Cluster, Layout, Traffic};
use futures::future::join;
use tokio::task::yield_now;
use tokio::time::timeout;

use super::scenarios::{day, retained, roomy_world};
use super::{Bucket, Result, name};
use crate::rig::{self, checkpoint, live, named};

/// Stops one host's command after `millis`, and meanwhile has another host lock a version and close
/// the volume. False if the command had ended by then.
async fn lock_during(cluster: &Cluster, restores: bool, had_lock: bool, millis: u64) -> bool {
    let (writer, commander) = (cluster.host(0), cluster.host(1));
    let volume = format!("bucket-{restores}-{had_lock}-{millis}");
    let bucket = Bucket::create(&writer.engine, &volume).await;
    if had_lock {
        bucket.enable_lock().await;
    }
    checkpoint(&writer.engine, &format!("{volume}@start")).await;
    let (volume, head, start) = (named(&volume), named(&volume), named("start"));
    // Even one that is refused closes the volume.
    let close = async || drop(writer.engine.delete(&head, false).await.unwrap_err());
    close().await;
    let mut command = pin!(async {
        match restores {
            true => commander.engine.restore(&volume, &start).await.map(drop),
            false => commander.engine.delete(&head, true).await,
        }
    });
    if let Ok(outcome) = timeout(Duration::from_millis(millis), &mut command).await {
        outcome.unwrap();
        return false;
    }
    commander.process.set_frozen(true);
    let locked = bucket.put_locked().await;
    close().await;
    commander.process.set_frozen(false);
    _ = command.await;
    if let Ok(id) = locked {
        assert_eq!(bucket.get("file", id).await, Ok(b"kept".to_vec()), "{volume}");
    }
    true
}

impl Bucket {
    async fn put_locked(&self) -> Result<Option<VersionId>> {
        for setting in [Setting::Versioning(Versioning::Enabled), Setting::Lock(None)] {
            self.ask(Configure { setting }).await?;
        }
        self.put_with("file", b"kept", retained(day(9))).await
    }

    /// Uploads parts of so many runs. Returns the request that completes them, and their bytes.
    async fn upload_runs(&self, runs: &[u64]) -> (CompleteUpload, Vec<u8>) {
        let (key, mut parts, mut whole) = ("big".to_owned(), Vec::new(), Vec::new());
        let create = CreateUpload { key: key.clone(), upload: Upload::default() };
        let upload = self.ask(create).await.unwrap().id;
        for (number, count) in (1..).zip(runs) {
            let handle = self.ask(Stage { key: key.clone() }).await.unwrap();
            for index in 0..*count {
                let run = [(number + index) as u8; 4096];
                self.send(Write { handle, offset: index * 4096 }, &run).await.unwrap();
                whole.extend(run);
            }
            let part = Part::new(number as u32, count * 4096, [0; 16], None);
            parts.push(part.clone());
            let content = Content::Staged(handle);
            self.ask(PutPart { key: key.clone(), upload, content, part }).await.unwrap();
        }
        let (etag, conditions) = (String::new(), Conditions::default());
        (CompleteUpload { key, upload, parts, etag, checksum: None, conditions }, whole)
    }

    /// Steps take no simulated time, so `other` begins after a few turns of the scheduler.
    async fn complete_around(
        &self,
        ask: CompleteUpload,
        other: impl Future<Output = ()>,
    ) -> Result<Option<VersionId>> {
        let other = async {
            for _ in 0..3 {
                yield_now().await;
            }
            other.await;
        };
        Ok(join(self.ask(ask), other).await.0?.version)
    }
}

#[test]
fn a_version_that_is_locked_during_another_hosts_delete_or_restore_stays() {
    let (limits, climate) = (rig::limits(), Climate::default());
    let layout = Layout {
        host_count: 2,
        node_count: 3,
        zone_count: 3,
        has_cold_store: false,
        limits,
        climate,
    };
    let cluster = Cluster::new(1, layout);
    cluster.live(async {
        cluster.network.set_traffic(Traffic { latency_ms: 1, ..Traffic::default() });
        cluster.weather.climate(|climate| climate.latency_ms_max = 2);
        for (restores, had_lock) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut millis = 0;
            while Box::pin(lock_during(&cluster, restores, had_lock, millis)).await {
                millis += 1;
            }
            assert!(millis > 4, "the command was never stopped midway");
        }
    });
}

#[test]
fn others_write_while_an_upload_is_completed() {
    let world = roomy_world();
    live(&world, async |engine| {
        let bucket = Bucket::create(&engine, "bucket").await;
        let runs = [&[1; 15][..], &[900, 0], &[1; 150]].concat();
        let (ask, whole) = bucket.upload_runs(&runs).await;

        let conditions =
            Conditions { matches_none: Some(vec!["*".into()]), ..Conditions::default() };
        let rival = async { _ = bucket.put("big", b"first").await.unwrap() };
        let outrun = bucket.complete_around(CompleteUpload { conditions, ..ask.clone() }, rival);
        assert_eq!(outrun.await, Err(ObjectError::PreconditionFailed));

        // The first time versioning begins midway, and the second time it has begun.
        let enable = bucket.configure(Setting::Versioning(Versioning::Enabled));
        let first = bucket.complete_around(ask, enable).await.unwrap();
        assert!(first.is_some());
        let (ask, _) = bucket.upload_runs(&runs).await;
        let sweep = async {
            engine.open_files(&bucket.target).await.unwrap().drop_orphans().await.unwrap();
        };
        let second = bucket.complete_around(ask, sweep).await.unwrap();
        for id in [first, second] {
            assert!(bucket.get("big", id).await.unwrap() == whole);
            let get = Get { name: name("big", id), selection: Selection::Part(16), reads: false };
            assert_eq!(
                bucket.ask(get).await.unwrap().selected.unwrap().bytes,
                15 * 4096..915 * 4096
            );
        }
        bucket.append(bucket.inode("big").await, b"x").await.unwrap();
        assert!(bucket.get("big", None).await.unwrap() == [&whole[..], b"x"].concat());

        let (ask, _) = bucket.upload_runs(&runs).await;
        let (key, part) = (ask.key.clone(), Part::new(1, 3, [1; 16], None));
        let other = PutPart { key, upload: ask.upload, content: Content::Attached, part };
        let replace = async { _ = bucket.send(other, b"new").await.unwrap() };
        assert_eq!(bucket.complete_around(ask.clone(), replace).await, Err(ObjectError::BadPart));
        let abort = async |CompleteUpload { key, upload, .. }| {
            bucket.ask(AbortUpload { key, upload, initiated: None }).await.unwrap()
        };
        abort(ask).await;
        let (ask, _) = bucket.upload_runs(&runs).await;
        let aborted = bucket.complete_around(ask.clone(), abort(ask));
        assert_eq!(aborted.await, Err(ObjectError::NoSuchUpload));
        bucket.delete_every_version().await;
        bucket.assert_no_garbage().await;
    });
}
