//! S3's objects on a file volume.

mod model;
mod races;
mod scenarios;
mod seeded;

use bytes::Bytes;
use coppice_engine::{Engine, Target};
use coppice_objects::request::{
    Conditions, Configure, Content, Delete, Get, Name, Put, Read, Release, Removal, Removed,
    Selection, Setting,
};
use coppice_objects::{Ask, Details, ObjectError, Summary, Time, VersionId};
use coppice_posix::{Operation, Outcome, ROOT, Refusal, Stop, apply, query};
use coppice_volume::keyed::{Draft, Key, Priority, Source};

use crate::rig::named;

type Result<T> = std::result::Result<T, ObjectError>;

pub struct Bucket {
    engine: Engine,
    target: Target,
}

fn name(key: &str, version: Option<VersionId>) -> Name {
    Name { key: key.to_owned(), version }
}

fn summary_of(bytes: &[u8]) -> Summary {
    let etag = format!("{:08x}", crc32fast::hash(bytes));
    Summary { size: bytes.len() as u64, etag, ..Summary::default() }
}

impl Bucket {
    pub async fn open(engine: &Engine, reference: &str) -> Self {
        Self { engine: engine.clone(), target: engine.target(&named(reference)).await.unwrap() }
    }

    pub async fn create(engine: &Engine, name: &str) -> Self {
        engine.create_files(&named(name)).await.unwrap();
        Self::open(engine, name).await
    }

    async fn send<A: Ask>(&self, ask: A, bytes: &[u8]) -> Result<(A::Reply, Vec<Bytes>)> {
        Box::pin(self.engine.ask_bucket(&self.target, ask, Bytes::copy_from_slice(bytes))).await
    }

    async fn ask<A: Ask>(&self, ask: A) -> Result<A::Reply> {
        Ok(self.send(ask, &[]).await?.0)
    }

    async fn configure(&self, setting: Setting) {
        self.ask(Configure { setting }).await.unwrap();
    }

    async fn put_with(
        &self,
        key: &str,
        bytes: &[u8],
        details: Details,
    ) -> Result<Option<VersionId>> {
        let put = Put::new(key.to_owned(), Content::Attached, summary_of(bytes), details);
        Ok(self.send(put, bytes).await?.0.version)
    }

    async fn put(&self, key: &str, bytes: &[u8]) -> Result<Option<VersionId>> {
        self.put_with(key, bytes, Details::default()).await
    }

    async fn get(&self, key: &str, version: Option<VersionId>) -> Result<Vec<u8>> {
        let get = Get { name: name(key, version), selection: Selection::All, reads: true };
        let (got, first) = self.send(get, &[]).await?;
        let mut bytes = first.concat();
        if let Some(handle) = got.rest {
            while (bytes.len() as u64) < got.object.summary.size {
                bytes.extend(
                    self.send(Read { handle, offset: bytes.len() as u64 }, &[]).await?.1.concat(),
                );
            }
            self.ask(Release { handle }).await?;
        }
        Ok(bytes)
    }

    async fn delete(&self, key: &str, version: Option<VersionId>) -> Result<Removed> {
        let removals =
            vec![Removal { name: name(key, version), conditions: Conditions::default() }];
        self.ask(Delete { removals, bypasses_governance: false }).await?.remove(0)
    }

    async fn inode(&self, path: &str) -> u64 {
        let owner = self.engine.open_files(&self.target).await.unwrap();
        let view = owner.view().await.unwrap();
        query::walk(&view, ROOT, path.as_bytes()).await.unwrap().unwrap().0
    }

    /// What a mount would do.
    async fn operate(
        &self,
        operation: Operation,
        data: &[u8],
        now: Time,
    ) -> std::result::Result<Outcome, Refusal> {
        let owner = self.engine.open_files(&self.target).await.unwrap();
        let mut tree = owner.begin(Priority::Data).await.unwrap();
        let mut draft = Draft::new(&tree);
        let outcome = match apply(&mut draft, &operation, Bytes::copy_from_slice(data), now).await {
            Err(Stop::Refused(refusal)) => return Err(refusal),
            outcome => outcome.unwrap(),
        };
        tree.stage(draft.into_changes()).await.unwrap();
        tree.commit().await.unwrap();
        owner.volume().barrier().await.unwrap();
        Ok(outcome)
    }

    async fn append(&self, inode: u64, data: &[u8]) -> std::result::Result<Outcome, Refusal> {
        let write = Operation::Write {
            inode,
            offset: None,
            length: data.len() as u32,
            clears_set_id: false,
        };
        self.operate(write, data, Time(0)).await
    }

    /// Checks that nothing is stored beyond the root, once orphans are swept.
    async fn assert_no_garbage(&self) {
        // A second round takes the parts of an upload that the first has dropped.
        for _ in 0..2 {
            self.engine.gc().await.unwrap();
        }
        let owner = self.engine.open_files(&self.target).await.unwrap();
        let left =
            owner.view().await.unwrap().take(&mut (Key::new(ROOT + 1, 0, 0)..Key::end()), 5).await;
        assert_eq!(left.unwrap(), []);
    }
}
