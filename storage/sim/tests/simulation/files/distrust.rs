//! Mounts that say what no honest one would.

use coppice_files::protocol::{self, Ask, Call, Failure, Fetch, Join, Orders, Step, Ticket, Watch};
use coppice_posix::layout::{VOLUME, volume};
use coppice_posix::{Lock, LockFamily, LockKind, Refusal};
use coppice_volume::keyed::Key;
use serde::de::DeserializeOwned;

use super::*;

const TICKET: Ticket = Ticket { session: 7, secret: [7; 16] };

/// With a token that may only read.
struct Reader<'a> {
    host: &'a Host,
    orders: Orders,
}

fn join(read_only: bool) -> Ask {
    Ask::Join(Join { read_only, is_exclusive: false, place: String::new(), resumes: None })
}

fn lock(kind: LockKind) -> Operation {
    let (session, family) = (TICKET.session, LockFamily::Flock);
    Operation::Lock {
        inode: ROOT,
        lock: Lock { session, holder: 1, process: 1, family, kind, bytes: 0..1 },
    }
}

fn step(operation: Operation) -> Step {
    Step { operation, time: Default::default() }
}

impl<'a> Reader<'a> {
    /// It may be caching everything.
    async fn new(host: &'a Host) -> Self {
        let mut reader = Self { host, orders: Orders::default() };
        reader.call::<()>(0, join(true)).await.unwrap();
        reader.watch(0, 0).await.unwrap();
        reader.call::<()>(0, fetch(Key::new(ROOT, 0, 0))).await.unwrap();
        reader
    }

    async fn call<T: DeserializeOwned>(&self, after: u64, ask: Ask) -> Result<T, Failure> {
        let call = Call { ticket: TICKET, tenure: self.orders.tenure, after, ask };
        let reply = self.host.engine.call_files(&self.host.target, false, call, Bytes::new()).await;
        protocol::open(reply).unwrap().0
    }

    async fn watch(&mut self, obeyed: u64, answered: u64) -> Result<(), Failure> {
        self.orders =
            self.call(0, Ask::Watch(Watch { obeyed, answered, held: Vec::new() })).await?;
        moment().await;
        Ok(())
    }
}

fn fetch(from: Key) -> Ask {
    Ask::Fetch(Fetch { from, count: 100, data_bytes: 0 })
}

/// A writer that is held up for good would end in a hang.
async fn write_beside(host: &Host, rogue: impl Future<Output = ()>) {
    tokio::join!(rogue, async { make_file(&host.mount().await.0, "file").await });
}

#[test]
fn a_mount_cannot_renew_its_lease_without_obeying() {
    serve(&world(0), async |host| {
        let mut rogue = Reader::new(&host).await;
        write_beside(&host, async { while rogue.watch(u64::MAX, 0).await.is_ok() {} }).await;
    });
}

#[test]
fn nobody_waits_for_the_operations_of_a_reader() {
    serve(&world(0), async |host| {
        let mut rogue = Reader::new(&host).await;
        let trickle = async {
            for after in 0.. {
                rogue.watch(rogue.orders.serial, u64::MAX).await.unwrap();
                rogue.call::<()>(after, Ask::Perform(step(lock(LockKind::Shared)))).await.unwrap();
            }
        };
        tokio::select! {
            biased;
            () = trickle => {}
            () = write_beside(&host, async {}) => {}
        }
    });
}

#[test]
fn a_token_that_only_reads_changes_nothing_and_learns_no_secret() {
    serve(&world(0), async |host| {
        let rogue = Reader::new(&host).await;
        let create =
            || step(Operation::Create { site: Site::new(ROOT, "a"), new: new(FileKind::File) });
        let stream = |step, outcome| Ask::Stream { steps: vec![(step, outcome)], syncs: true };
        for ask in [
            join(false),
            Ask::Perform(create()),
            stream(create(), Outcome::Created(2)),
            stream(step(lock(LockKind::Shared)), Outcome::Done),
            fetch(Key::new(VOLUME, volume::SESSIONS, 0)),
        ] {
            let reply = rogue.call::<()>(0, ask.clone()).await;
            assert!(matches!(reply, Err(Failure::Denied(_))), "{ask:?}: {reply:?}");
        }
        let facts: protocol::Facts = rogue.call(0, fetch(Key::default())).await.unwrap();
        assert_eq!(facts.into_changes(Bytes::new()).unwrap().len(), 1);
    });
}

#[test]
fn a_late_join_does_not_bring_a_session_back() {
    serve(&world(0), async |host| {
        let gone = Reader::new(&host).await;
        gone.call::<()>(0, Ask::Leave).await.unwrap();
        assert!(matches!(gone.call::<()>(0, join(true)).await, Err(Failure::Fenced)));
    });
}

#[test]
fn a_lock_on_a_checkpoint_is_refused_and_its_mount_goes_on() {
    serve(&world(0), async |host| {
        checkpoint(&host.engine, "files@now").await;
        let (mount, _) = host.join("files@now", options()).await.unwrap();
        for _ in 0..2 {
            let answer = operate(&mount, lock(LockKind::Shared)).await;
            assert!(matches!(answer, Err(MountError::Refused(Refusal::Unsupported))), "{answer:?}");
        }
    });
}
