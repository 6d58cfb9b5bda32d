//! File volumes, in scenarios that seeds rarely or never meet.

mod coherence;
mod distrust;
mod limits;
mod quotas;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_engine::{Engine, Target};
use coppice_mount::{Lane, Link, MountError, Options, Session};
use coppice_network::Message;
use coppice_posix::{FileKind, NewInode, Operation, Outcome, ROOT, Site, XattrMode};
use coppice_runtime::Runtime;
use coppice_sim::world::{Reach, SimulatedLink, World};
use coppice_sim::{Dice, SimulatedKernel};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::sleep;

use crate::rig::*;

/// A host with the volume `files`.
struct Host {
    engine: Engine,
    target: Target,
    reach: Arc<Reach>,
    dice: Dice,
}

/// A link that holds a lane's replies back while its lock is taken for writing.
struct Valves {
    link: Arc<SimulatedLink>,
    lease: RwLock<()>,
    work: RwLock<()>,
    /// Of the next reply on the work lane alone.
    delay: Mutex<Duration>,
}

#[async_trait]
impl Link for Valves {
    async fn call(&self, lane: Lane, call: Message) -> io::Result<Message> {
        let reply = self.link.call(lane, call).await;
        if lane == Lane::Work {
            let delay = std::mem::take(&mut *self.delay.lock());
            sleep(delay).await;
        }
        drop(if lane == Lane::Lease { &self.lease } else { &self.work }.read().await);
        reply
    }
}

fn options() -> Options {
    let (place, outage_max) = ("here".into(), Duration::from_secs(600));
    Options { read_only: false, is_exclusive: false, place, memory_bytes: 64 << 20, outage_max }
}

fn serve(world: &World, scenario: impl AsyncFnOnce(Host)) {
    let life = async {
        let (process, engine) = world.start_process().await;
        engine.create_files(&named("files")).await.unwrap();
        let target = engine.target(&named("files")).await.unwrap();
        let reach = Reach::new(world.weather.clone(), vec![(process, engine.clone())]);
        scenario(Host { engine, target, reach, dice: Dice::new(0) }).await;
    };
    world.live(Box::pin(life)).unwrap();
}

impl Host {
    async fn join(
        &self,
        reference: &str,
        options: Options,
    ) -> Result<(Session, Arc<Valves>), MountError> {
        let link = self.reach.link(self.engine.target(&named(reference)).await.unwrap());
        let valves = Arc::new(Valves {
            link,
            lease: RwLock::default(),
            work: RwLock::default(),
            delay: Mutex::default(),
        });
        let kernel = Arc::new(SimulatedKernel::new(self.dice.clone(), options.read_only));
        let session =
            Session::join(Runtime::seeded(self.dice.seed()), valves.clone(), options).await?;
        session.start(kernel);
        moment().await;
        Ok((session, valves))
    }

    async fn mount(&self) -> (Session, Arc<Valves>) {
        self.join("files", options()).await.unwrap()
    }
}

/// Long enough for all that is not held up.
async fn moment() {
    sleep(Duration::from_millis(100)).await;
}

async fn operate(session: &Session, operation: Operation) -> Result<Outcome, MountError> {
    session.operate(operation, Bytes::new()).await
}

fn new(kind: FileKind) -> NewInode {
    NewInode { kind, permissions: 0o644, uid: 1, gid: 1, device: 0, target: Default::default() }
}

async fn make(session: &Session, directory: u64, name: &str, kind: FileKind) -> u64 {
    let create = Operation::Create { site: Site::new(directory, name), new: new(kind) };
    let Outcome::Created(inode) = operate(session, create).await.unwrap() else { panic!() };
    inode
}

async fn make_file(session: &Session, name: &str) -> u64 {
    make(session, ROOT, name, FileKind::File).await
}

async fn set_xattr(session: &Session, inode: u64, name: &str, value: &[u8]) {
    let (name, value, mode) = (name.into(), Some(value.into()), XattrMode::Any);
    operate(session, Operation::SetXattr { inode, name, value, mode }).await.unwrap();
}

async fn append(
    session: Session,
    inode: u64,
    data: impl Into<Bytes>,
) -> Result<Outcome, MountError> {
    let data = data.into();
    let (offset, length, clears_set_id) = (None, data.len() as u32, false);
    session.operate(Operation::Write { inode, offset, length, clears_set_id }, data).await
}

async fn text(session: &Session, inode: u64) -> Vec<u8> {
    session.read(inode, 0..1 << 20).await.unwrap().concat()
}
