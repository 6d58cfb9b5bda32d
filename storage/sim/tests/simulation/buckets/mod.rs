//! Volumes on a bucket.

mod model;
mod scenarios;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_bucket::Settings;
use coppice_engine::Engine;
use coppice_mount::{MountError, Options, Session};
use coppice_posix::{FileKind, NewInode, Operation, Outcome, ROOT, Site, query};
use coppice_runtime::Runtime;
use coppice_sim::SimulatedKernel;
use coppice_sim::world::{Climate, Crash, Reach, World};
use store::MemoryBucket;

use crate::rig::{self, named};

/// By path. That of a directory ends in a slash.
type Files = BTreeMap<String, Vec<u8>>;

/// One life of a host with the volume `data`.
struct Host {
    engine: Engine,
    reach: Arc<Reach>,
    dice: coppice_sim::Dice,
}

fn world(seed: u64) -> World {
    let mut limits = rig::limits();
    (limits.segments.segment_bytes, limits.segments.queue_bytes) = (4 << 20, 4 << 20);
    (limits.volumes.fanout, limits.volumes.node_cache_bytes) = (16, 8 << 20);
    limits.buffer_bytes = 1 << 20;
    World::new(seed, limits, Climate::default())
}

/// It ends in a crash, wherever write-back has got to.
fn live(world: &World, bucket: &MemoryBucket, crash: Crash, scenario: impl AsyncFnOnce(Host)) {
    let life = async {
        let (process, engine) = world.start_process().await;
        engine.connect_buckets(Arc::new(bucket.clone()));
        if engine.list().await.unwrap().is_empty() {
            let settings = Settings {
                location: "s3://bucket".parse().unwrap(),
                endpoint: None,
                credentials: Default::default(),
                read_only: false,
                refresh_interval: Duration::from_secs(3),
                backlog_bytes_max: 1 << 20,
            };
            engine.create_on_bucket(&named("data"), settings).await.unwrap();
        }
        let reach = Reach::new(world.weather.clone(), vec![(process.clone(), engine.clone())]);
        scenario(Host { engine, reach, dice: bucket.dice() }).await;
        world.crash_process(&process, crash);
    };
    world.live(Box::pin(life)).unwrap();
}

impl Host {
    async fn mount(&self, reference: &str) -> Session {
        let link = self.reach.link(self.engine.target(&named(reference)).await.unwrap());
        let options = Options {
            read_only: reference.contains('@'),
            is_exclusive: false,
            place: "here".into(),
            memory_bytes: 64 << 20,
            outage_max: Duration::from_secs(600),
        };
        let kernel = Arc::new(SimulatedKernel::new(self.dice.clone(), options.read_only));
        let session =
            Session::join(Runtime::seeded(self.dice.seed()), link, options).await.unwrap();
        session.start(kernel);
        session
    }

    async fn sync(&self) {
        self.engine.sync_bucket(&named("data")).await.unwrap();
    }
}

async fn find(mount: &Session, path: &str) -> Result<Option<(u64, FileKind)>, MountError> {
    Ok(query::walk(mount, ROOT, path.as_bytes()).await?)
}

async fn read(mount: &Session, inode: u64) -> Result<Vec<u8>, MountError> {
    let mut all = Vec::new();
    loop {
        let part = mount.read(inode, all.len() as u64..u64::MAX).await?.concat();
        if part.is_empty() {
            return Ok(all);
        }
        all.extend(part);
    }
}

async fn append(mount: &Session, inode: u64, data: &[u8]) -> Result<Outcome, MountError> {
    let write =
        Operation::Write { inode, offset: None, length: data.len() as u32, clears_set_id: false };
    mount.operate(write, Bytes::copy_from_slice(data)).await
}

fn creation(site: Site, kind: FileKind, permissions: u16) -> Operation {
    let new = NewInode { kind, permissions, uid: 0, gid: 0, device: 0, target: Default::default() };
    Operation::Create { site, new }
}

/// Every entry with its path.
async fn entries(mount: &Session) -> Result<Vec<(String, Site, u64)>, MountError> {
    let (mut all, mut directories) = (Vec::new(), vec![(String::new(), ROOT)]);
    while let Some((prefix, directory)) = directories.pop() {
        for (_, listed) in query::entries(mount, directory, 0, usize::MAX).await? {
            let mut path = [&prefix, str::from_utf8(&listed.name).unwrap()].concat();
            if listed.kind == FileKind::Directory {
                path += "/";
                directories.push((path.clone(), listed.inode));
            }
            all.push((path, Site::new(directory, listed.name), listed.inode));
        }
    }
    Ok(all)
}

async fn files(mount: &Session) -> Files {
    let mut files = Files::new();
    for (path, _, inode) in entries(mount).await.unwrap() {
        let bytes = if path.ends_with('/') { Ok(Vec::new()) } else { read(mount, inode).await };
        let bytes = bytes.unwrap_or_else(|error| panic!("cannot read {path}: {error}"));
        files.insert(path, bytes);
    }
    files
}

/// With the directories that its keys imply.
fn objects(bucket: &MemoryBucket) -> Files {
    let mut files = Files::new();
    for (key, (bytes, _)) in &bucket.contents().objects {
        files.extend(key.match_indices('/').map(|(slash, _)| (key[..=slash].into(), Vec::new())));
        files.insert(key.clone(), bytes.to_vec());
    }
    files
}
