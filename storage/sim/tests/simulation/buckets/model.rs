//! Seeded work on a mount and on its bucket, with failing requests and crashes.
//!
//! Files consist of numbered words, and a word may vanish only with a file or object that someone
//! has knowingly removed. While outsiders keep to keys of their own, all must match a model exactly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use coppice_mount::{MountError, Session};
use coppice_posix::{AttributeChange, FileKind, Operation, Outcome, Refusal, RenameMode, Site};
use coppice_sim::Dice;
use coppice_sim::world::Crash;
use tokio::time::sleep;

use super::*;

const WORD_BYTES: usize = 6;
const OUTSIDERS: &str = "theirs/";

struct Story {
    dice: Dice,
    bucket: MemoryBucket,
    /// Whether outsiders change the very keys that the mount does.
    is_contested: bool,
    model: Files,
    word_count: u32,
    alive: BTreeSet<Vec<u8>>,
    /// By inode, for a file that can no longer be read.
    appended: BTreeMap<u64, Vec<u8>>,
    checkpoints: Vec<(String, Files)>,
}

fn own(mut files: Files) -> BTreeMap<String, String> {
    files.retain(|path, _| !path.starts_with(OUTSIDERS));
    text(files)
}

fn text(files: Files) -> BTreeMap<String, String> {
    files.into_iter().map(|(path, bytes)| (path, String::from_utf8(bytes).unwrap())).collect()
}

impl Story {
    fn word(&mut self) -> Vec<u8> {
        self.word_count += 1;
        format!("{:05} ", self.word_count).into_bytes()
    }

    fn excuse(&mut self, bytes: &[u8]) {
        bytes.chunks(WORD_BYTES).for_each(|word| _ = self.alive.remove(word));
    }

    /// Files and directories never share a name, as a bucket could then hide one.
    fn path(&self, is_directory: bool) -> String {
        let depth = self.dice.one_of([0, 0, 1, 1, 1, 2]);
        let above = String::from_iter((0..depth).map(|_| self.dice.one_of(["d/", "e/", "f/"])));
        above + self.dice.one_of(if is_directory { ["d/", "e/", "f/"] } else { ["x", "y", "z"] })
    }

    fn change_outside(&mut self, key: String) {
        let word = (!self.dice.one_in(4)).then(|| self.word());
        let old = match &word {
            Some(word) => self
                .bucket
                .contents()
                .objects
                .insert(key, (word.clone().into(), Default::default())),
            None => self.bucket.contents().objects.remove(&key),
        };
        self.excuse(&old.unwrap_or_default().0);
        self.alive.extend(word);
    }

    async fn site(&self, mount: &Session, path: &str) -> Result<Site, MountError> {
        let bare = path.trim_end_matches('/');
        let (above, name) = bare.rsplit_once('/').unwrap_or(("", bare));
        let directory = find(mount, above).await?.ok_or(MountError::Refused(Refusal::NotFound))?;
        Ok(Site::new(directory.0, name))
    }

    /// The file at a path, which must be as the model has it.
    async fn look(
        &self,
        mount: &Session,
        path: &str,
    ) -> Result<Option<(u64, Vec<u8>)>, MountError> {
        let found = match find(mount, path).await? {
            Some((inode, FileKind::File)) => Some((inode, read(mount, inode).await?)),
            found => found.map(|(inode, _)| (inode, Vec::new())),
        };
        if !self.is_contested {
            assert_eq!(found.as_ref().map(|(_, bytes)| bytes), self.model.get(path), "at {path}");
        }
        Ok(found)
    }

    /// An operation that may take away the file at `path`.
    async fn displace(
        &mut self,
        mount: &Session,
        path: &str,
        operation: Operation,
    ) -> Result<(), MountError> {
        let victim = self.look(mount, path).await?;
        if let Outcome::Orphaned(inode) = mount.operate(operation, Bytes::new()).await? {
            match victim.filter(|(seen, _)| *seen == inode) {
                Some((_, bytes)) => self.excuse(&bytes),
                // A listing has put another there since, and nobody knows what that held.
                None if !path.ends_with('/') => self.alive.clear(),
                None => {}
            }
        }
        Ok(())
    }

    async fn rename(
        &mut self,
        mount: &Session,
        from: String,
        to: String,
    ) -> Result<(), MountError> {
        let mode =
            self.dice.one_of([RenameMode::Replace, RenameMode::Replace, RenameMode::Exchange]);
        let rename = Operation::Rename {
            from: self.site(mount, &from).await?,
            to: self.site(mount, &to).await?,
            mode,
        };
        self.displace(mount, &to, rename).await?;
        let rest = |path: &str, root: &str| {
            path.strip_prefix(root)
                .filter(|rest| rest.is_empty() || root.ends_with('/'))
                .map(str::to_owned)
        };
        let place = |(path, bytes): (String, _)| match (rest(&path, &from), rest(&path, &to)) {
            (Some(rest), _) => Some((to.clone() + &rest, bytes)),
            (_, Some(rest)) => {
                (mode == RenameMode::Exchange).then(|| (from.clone() + &rest, bytes))
            }
            _ => Some((path, bytes)),
        };
        self.model = std::mem::take(&mut self.model).into_iter().filter_map(place).collect();
        Ok(())
    }

    async fn step(&mut self, mount: &Session) -> Result<(), MountError> {
        let (file, directory) = (self.path(false), self.path(true));
        match self.dice.within(0..16) {
            0..5 => {
                let inode = match self.look(mount, &file).await? {
                    Some((inode, _)) => inode,
                    None => {
                        let create =
                            creation(self.site(mount, &file).await?, FileKind::File, 0o644);
                        let Outcome::Created(inode) = mount.operate(create, Bytes::new()).await?
                        else {
                            panic!()
                        };
                        self.model.insert(file.clone(), Vec::new());
                        inode
                    }
                };
                let word = self.word();
                append(mount, inode, &word).await?;
                self.model.entry(file).or_default().extend(&word);
                self.appended.entry(inode).or_default().extend(&word);
                // It may have been replaced since it was found, like any open file.
                if query::inode(mount, inode).await.is_ok_and(|file| file.links > 0) {
                    self.alive.insert(word);
                }
            }
            5 => {
                let Some((inode, bytes)) = self.look(mount, &file).await? else { return Ok(()) };
                let size = self.dice.within(0..=bytes.len() / WORD_BYTES) * WORD_BYTES;
                let change = AttributeChange { size: Some(size as u64), ..Default::default() };
                mount.operate(Operation::SetAttributes { inode, change }, Bytes::new()).await?;
                self.excuse(&bytes[size..]);
                self.model.insert(file, bytes[..size].to_vec());
            }
            6 => {
                let Some((inode, _)) = self.look(mount, &file).await? else { return Ok(()) };
                let change = AttributeChange {
                    permissions: Some(self.dice.one_of([0o600, 0o755])),
                    ..Default::default()
                };
                mount.operate(Operation::SetAttributes { inode, change }, Bytes::new()).await?;
            }
            7..9 => {
                let create =
                    creation(self.site(mount, &directory).await?, FileKind::Directory, 0o755);
                mount.operate(create, Bytes::new()).await?;
                self.model.insert(directory, Vec::new());
            }
            choice @ 9..12 => {
                let (path, is_directory) =
                    if choice == 9 { (directory, true) } else { (file, false) };
                let unlink =
                    Operation::Unlink { site: self.site(mount, &path).await?, is_directory };
                self.displace(mount, &path, unlink).await?;
                self.model.remove(&path);
            }
            12..14 => self.rename(mount, file, self.path(false)).await?,
            _ => self.rename(mount, directory, self.path(true)).await?,
        }
        Ok(())
    }

    async fn work(&mut self, host: &Host) {
        let mount = host.mount("data").await;
        for _ in 0..self.dice.within(1..30) {
            self.bucket.contents().failure_odds = self.dice.one_of([0, 0, 10, 3, 2]);
            match self.step(&mount).await {
                Ok(()) => {}
                Err(MountError::Refused(Refusal::ObjectChanged | Refusal::Stale))
                    if self.is_contested => {}
                Err(MountError::Refused(
                    Refusal::Damaged | Refusal::ObjectChanged | Refusal::Stale,
                )) => {
                    panic!("a file cannot be read")
                }
                Err(MountError::Refused(_)) => {}
                Err(error) => panic!("{error}"),
            }
            mount.sync().await.unwrap();
            if self.dice.one_in(3) {
                let place = if self.is_contested { "" } else { OUTSIDERS };
                self.change_outside(place.to_owned() + &self.path(false));
            }
            if self.dice.one_in(25) && !self.is_contested {
                let label = format!("c{}", self.word_count);
                if host.engine.checkpoint(&named("data"), &named(&label)).await.is_ok() {
                    self.checkpoints.push((format!("data@{label}"), self.model.clone()));
                }
            }
            if self.dice.one_in(20)
                && !self.is_contested
                && host.engine.sync_bucket(&named("data")).await.is_ok()
            {
                assert_eq!(own(objects(&self.bucket)), own(self.model.clone()), "after a sync");
            }
            sleep(Duration::from_millis(self.dice.one_of([0, 0, 20, 300, 1000, 2500]))).await;
        }
    }

    async fn audit(&mut self, host: &Host) {
        self.bucket.contents().failure_odds = 0;
        let mount = host.mount("data").await;
        if let Err(error) = host.engine.sync_bucket(&named("data")).await {
            // A file was written while its object could not be fetched, and that is gone now.
            assert!(
                self.is_contested && error.to_string().contains("changed here in part"),
                "{error}"
            );
            for (path, site, inode) in entries(&mount).await.unwrap() {
                if !path.ends_with('/') && read(&mount, inode).await.is_err() {
                    let appended = self.appended.remove(&inode).unwrap_or_default();
                    self.excuse(&appended);
                    _ = mount
                        .operate(Operation::Unlink { site, is_directory: false }, Bytes::new())
                        .await;
                }
            }
            host.sync().await;
        }
        let status = host.engine.refresh_bucket(&named("data")).await.unwrap();
        assert_eq!((status.pending_files, status.pending_bytes), (0, 0));
        let stored = objects(&self.bucket);
        assert_eq!(
            text(files(&mount).await),
            text(stored.clone()),
            "the mount and the bucket differ"
        );
        stored.values().for_each(|bytes| self.excuse(bytes));
        assert_eq!(
            Vec::from_iter(self.alive.iter().map(|it| it.escape_ascii().to_string())),
            [""; 0],
            "lost"
        );
        if !self.is_contested {
            assert_eq!((own(stored), status.conflicts), (own(self.model.clone()), vec![]));
        }
        for (reference, model) in &self.checkpoints {
            let (mount, mut shown) = (host.mount(reference).await, Files::new());
            for (path, _, inode) in entries(&mount).await.unwrap() {
                let is_read = !path.ends_with('/') && !path.starts_with(OUTSIDERS);
                shown.insert(
                    path,
                    if is_read { read(&mount, inode).await.unwrap() } else { vec![] },
                );
            }
            assert_eq!(own(shown), own(model.clone()), "in {reference}");
        }
        rig::assert_sound(&host.engine).await;
    }
}

fn run(is_contested: bool) {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let first = number("COPPICE_FIRST_SEED", 0);
    for seed in first..first + number("COPPICE_SEEDS", 60) {
        eprintln!("seed {seed}");
        let (world, dice) = (world(seed), Dice::new(seed));
        let (bucket, model, alive, appended, checkpoints) = (
            MemoryBucket::new(Dice::new(!seed)),
            Files::new(),
            BTreeSet::new(),
            BTreeMap::new(),
            vec![],
        );
        let mut story = Story {
            dice,
            bucket,
            is_contested,
            model,
            word_count: 0,
            alive,
            appended,
            checkpoints,
        };
        (0..20).for_each(|_| story.change_outside(story.path(false)));
        story.model = objects(&story.bucket);
        let bucket = story.bucket.clone();
        for _ in 0..4 {
            let crash = story.dice.one_of([Crash::Process, Crash::Power]);
            live(&world, &bucket, crash, async |host| story.work(&host).await);
        }
        live(&world, &bucket, Crash::Process, async |host| story.audit(&host).await);
    }
}

#[test]
fn the_bucket_and_every_checkpoint_match_a_model() {
    run(false);
}

#[test]
fn nobody_loses_a_write_when_outsiders_change_the_same_keys() {
    run(true);
}
