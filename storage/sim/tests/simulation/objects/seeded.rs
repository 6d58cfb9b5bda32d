//! Random requests, changes by a mount and power cuts, compared with the model after each step.

use coppice_objects::request::{
    CompleteUpload, Conditions, Content, CreateUpload, List, ListVersions, Put, PutPart, Setting,
};
use coppice_objects::{Details, ObjectError, Part, Scope, Time, Upload, VersionId, Versioning};
use coppice_posix::{Operation, ROOT, Site};
use coppice_sim::world::Crash;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use super::model::Model;
use super::{Bucket, Result, name, summary_of};
use crate::rig::{self, assert_sound, live};

/// Some sort before a slash and some after, and each is the start of another.
const NAMES: [&str; 7] = ["a", "a-", "a.b", "a0", "ab", "b", "é"];

struct Trial {
    random: StdRng,
    model: Model,
}

impl Trial {
    fn new_key(&mut self) -> String {
        let depth = *[1, 1, 2, 2, 3].choose(&mut self.random).unwrap();
        let names = Vec::from_iter((0..depth).map(|_| *NAMES.choose(&mut self.random).unwrap()));
        names.join("/") + if self.random.random_ratio(1, 6) { "/" } else { "" }
    }

    fn key(&mut self) -> String {
        let known = self.model.keys.keys().choose(&mut self.random).cloned();
        known.filter(|_| self.random.random_ratio(2, 3)).unwrap_or_else(|| self.new_key())
    }

    fn start_of_key(&mut self) -> String {
        self.key().chars().take(self.random.random_range(0..6)).collect()
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..self.random.random_range(0..40)).map(|_| self.random.random()).collect()
    }

    fn record(&mut self, key: &str, bytes: Vec<u8>, outcome: Result<Option<VersionId>>) {
        match outcome {
            Err(ObjectError::KeyConflict(_)) if self.model.conflicts(key) => {}
            outcome => {
                assert!(!self.model.conflicts(key), "{key} was written beside its rival");
                self.model.write(key, outcome.unwrap(), Some(bytes));
            }
        }
    }

    async fn upload(bucket: &Bucket, key: &str, bytes: &[u8]) -> Result<Option<VersionId>> {
        let upload =
            bucket.ask(CreateUpload { key: key.to_owned(), upload: Upload::default() }).await?.id;
        let mut parts = Vec::new();
        for (number, bytes) in (1..).zip(<[_; 2]>::from(bytes.split_at(bytes.len() / 2))) {
            let part = Part::new(number, bytes.len() as u64, [0; 16], None);
            parts.push(part.clone());
            bucket
                .send(
                    PutPart { key: key.to_owned(), upload, content: Content::Attached, part },
                    bytes,
                )
                .await?;
        }
        let (key, etag, conditions) =
            (key.to_owned(), summary_of(bytes).etag, Conditions::default());
        Ok(bucket
            .ask(CompleteUpload { key, upload, parts, etag, checksum: None, conditions })
            .await?
            .version)
    }

    async fn delete_version(&mut self, bucket: &Bucket, key: &str) {
        let versions = self.model.keys.get(key).cloned().unwrap_or_default();
        let Some(index) = (0..versions.len()).choose(&mut self.random) else { return };
        let revives =
            index > 0 && index == versions.len() - 1 && versions[index - 1].bytes.is_some();
        let (outcome, conflicts) =
            (bucket.delete(key, versions[index].id).await, self.model.conflicts(key));
        if revives && conflicts {
            assert!(matches!(outcome, Err(ObjectError::KeyConflict(_))), "{outcome:?}");
            // Whether a refused request has recorded a mount's deletion shows in nothing that follows.
        } else {
            assert_eq!(outcome.unwrap().marker.is_some(), versions[index].bytes.is_none());
            self.model.touch(key).remove(index);
        }
    }

    async fn step(&mut self, bucket: &Bucket) {
        let (key, bytes) = (self.key(), self.bytes());
        let in_root = self.model.current(&key).filter(|_| !key.contains('/')).cloned();
        match (self.random.random_range(0..40), in_root) {
            (..12, _) => self.record(&key, bytes.clone(), bucket.put(&key, &bytes).await),
            (12..14, _) if !key.ends_with('/') => {
                self.record(&key, bytes.clone(), Self::upload(bucket, &key, &bytes).await)
            }
            (14..17, _) => {
                let (Some(bytes), to) = (self.model.current(&key).cloned(), self.key()) else {
                    return;
                };
                let source = super::Get {
                    name: name(&key, None),
                    selection: super::Selection::All,
                    reads: false,
                };
                let etag = bucket.ask(source).await.unwrap().object.summary.etag;
                let content = Content::Shared { name: name(&key, None), etag, offset: 0 };
                let copied = bucket
                    .ask(Put::new(to.clone(), content, summary_of(&bytes), Details::default()))
                    .await;
                self.record(&to, bytes, copied.map(|stored| stored.version));
            }
            (17..23, _) => {
                self.model.write(&key, bucket.delete(&key, None).await.unwrap().marker, None)
            }
            (23..31, _) => self.delete_version(bucket, &key).await,
            (31..37, Some(old)) => {
                bucket.append(bucket.inode(&key).await, b"more").await.unwrap();
                self.model.write_by_mount(&key, Some([&old, &b"more"[..]].concat()));
            }
            (37..39, Some(_)) => {
                let unlink =
                    Operation::Unlink { site: Site::new(ROOT, key.as_str()), is_directory: false };
                bucket.operate(unlink, &[], Time(0)).await.unwrap();
                self.model.write_by_mount(&key, None);
            }
            (39, _) => {
                let is_enabled = self.model.versioning == Some(Versioning::Enabled);
                let versioning =
                    if is_enabled { Versioning::Suspended } else { Versioning::Enabled };
                bucket.configure(Setting::Versioning(versioning)).await;
                self.model.versioning = Some(versioning);
                let by_mount =
                    self.model.keys.values_mut().flatten().filter(|version| !version.is_kept);
                by_mount.for_each(|version| version.id = None);
            }
            _ => {}
        }
    }

    /// Learns the ids of what a mount has made, and reads each version of one key.
    async fn check_contents(&mut self, bucket: &Bucket) {
        for (key, versions) in &mut self.model.keys {
            if let Some(last) = versions.last_mut().filter(|last| last.id.is_none()) {
                let scope = Scope { prefix: key.clone(), count: 1, ..Scope::default() };
                let page = bucket.ask(ListVersions { scope, after: None }).await.unwrap();
                last.id = page.entries[0].1.as_ref().map(|version| version.id);
            }
        }
        let key = self.key();
        assert_eq!(bucket.get(&key, None).await.ok().as_ref(), self.model.current(&key), "{key}");
        for version in self.model.keys.get(&key).into_iter().flatten() {
            assert_eq!(bucket.get(&key, version.id).await.ok(), version.bytes, "{key} {version:?}");
        }
    }

    async fn check_listings(&mut self, bucket: &Bucket) {
        let mut maybe = |odds| {
            if self.random.random_ratio(1, odds) { self.start_of_key() } else { String::new() }
        };
        let (prefix, marker) = (maybe(2), maybe(3));
        let delimiter =
            (*["", "/", "/", "a", "b/", "/a", "é"].choose(&mut self.random).unwrap()).to_owned();
        let scope = Scope { prefix, delimiter, marker, count: self.random.random_range(1..9) };

        let (mut next, mut listed) = (Some(scope.clone()), Vec::new());
        while let Some(scope) = next.take() {
            let page = bucket.ask(List { scope: scope.clone() }).await.unwrap();
            assert!(page.entries.len() == scope.count || !page.is_truncated);
            assert!(!page.entries.is_empty() || listed.is_empty(), "a page promised more in vain");
            next = page
                .is_truncated
                .then(|| Scope { marker: page.entries.last().unwrap().0.clone(), ..scope });
            listed.extend(
                page.entries.into_iter().map(|(key, it)| (key, it.map(|it| it.size as usize))),
            );
        }
        let size = |versions: &[super::model::Version]| {
            Vec::from_iter(versions.last().and_then(|it| Some(it.bytes.as_ref()?.len())))
        };
        assert_eq!(listed, self.model.list(&scope, size), "{scope:?}");

        let (mut next, mut listed) = (Some((scope.clone(), None)), Vec::new());
        while let Some((scope, after)) = next.take() {
            let page = bucket.ask(ListVersions { scope: scope.clone(), after }).await.unwrap();
            if let Some((marker, version)) = page.entries.last().filter(|_| page.is_truncated) {
                next = Some((
                    Scope { marker: marker.clone(), ..scope },
                    version.as_ref().map(|it| it.id),
                ));
            }
            let facts = |it: coppice_objects::Version| {
                (Some(it.id), it.is_latest, it.object.map(|it| it.summary.size as usize))
            };
            listed.extend(page.entries.into_iter().map(|(key, version)| (key, version.map(facts))));
        }
        let expected = self.model.list(&scope, |versions| {
            let newest_first = versions.iter().rev().enumerate();
            newest_first
                .map(|(age, it)| (it.id, age == 0, it.bytes.as_ref().map(Vec::len)))
                .collect()
        });
        assert_eq!(listed, expected, "{scope:?}");
    }
}

fn run(seed: u64) {
    let (world, mut trial) =
        (rig::world(seed), Trial { random: StdRng::seed_from_u64(seed), model: Model::default() });
    live(&world, async |engine| drop(Bucket::create(&engine, "bucket").await));
    for _ in 0..4 {
        world.restart(Crash::Power);
        live(&world, async |engine| {
            let bucket = Bucket::open(&engine, "bucket").await;
            for _ in 0..50 {
                trial.check_contents(&bucket).await;
                trial.check_listings(&bucket).await;
                trial.step(&bucket).await;
            }
        });
    }
    world.restart(Crash::Power);
    live(&world, async |engine| {
        let bucket = Bucket::open(&engine, "bucket").await;
        trial.check_contents(&bucket).await;
        for (key, versions) in &trial.model.keys {
            for version in versions {
                bucket.delete(key, version.id).await.unwrap();
            }
        }
        bucket.assert_no_garbage().await;
        assert_sound(&engine).await;
        engine.delete_if_empty(&rig::named("bucket")).await.unwrap();
    });
}

/// `COPPICE_OBJECT_SEEDS` says how many.
#[test]
fn listings_and_versions_follow_the_model() {
    for seed in 0..std::env::var("COPPICE_OBJECT_SEEDS").map_or(12, |count| count.parse().unwrap())
    {
        eprintln!("seed {seed}");
        run(seed);
    }
}
