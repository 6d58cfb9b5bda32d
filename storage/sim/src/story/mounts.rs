//! Mounts coming and going, and finding out what is true after a doubt.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_engine::{ErrorKind, Reference};
use coppice_files::protocol::Failure;
use coppice_mount::{MountError, Options, Session};
use coppice_posix::{Operation, ROOT};
use tokio::time::Instant;

use super::{PATIENCE, SimulatedKernel, Stage, Story, parse};
use crate::world::SimulatedLink;
use crate::world::cluster::Process;

pub(super) struct Mount {
    pub serial: usize,
    pub read_only: bool,
    pub process: Process,
    pub link: Arc<SimulatedLink>,
    pub session: Session,
    pub kernel: Arc<SimulatedKernel>,
    /// The session through which it last saw the truth. While that lasts, nobody else runs ahead.
    pub checked_session: Cell<Option<u64>>,
}

impl Mount {
    pub fn is_checked(&self) -> bool {
        self.checked_session.get() == Some(self.session.id())
    }

    pub fn open_inodes(&self) -> Vec<u64> {
        self.kernel.state.lock().open.iter().copied().collect()
    }
}

impl Story<'_> {
    /// Those that are alive.
    pub(super) fn mounts(&self) -> Vec<Rc<Mount>> {
        let mut mounts = self.mounts.borrow_mut();
        for mount in mounts.iter().filter(|mount| !mount.process.is_dead()) {
            mount.session.failure().inspect(|failure| self.excuse(mount, failure));
        }
        mounts.retain(|mount| !mount.process.is_dead());
        mounts.clone()
    }

    /// Ends a mount that has failed, if the world has given it cause.
    fn excuse(&self, mount: &Mount, failure: &MountError) {
        let (harm, text) = (self.reach.weather.harm(), failure.to_string());
        self.note(format_args!("mount {} fails: {text}", mount.serial));
        let may_lose =
            matches!(self.stage, Stage::Embedded(_)) && harm.power_cuts + harm.failed_syncs > 0;
        if text.starts_with(&Failure::Fenced.to_string()) && self.is_rough {
            self.count("failed mounts", "fenced");
        } else {
            assert!(
                may_lose && text.contains("may be lost"),
                "mount {} fails: {text}",
                mount.serial
            );
            self.count("failed mounts", "writes lost");
        }
        mount.process.crash();
    }

    /// `None` if the mount is dead, or fails.
    pub(super) async fn on<T>(
        &self,
        mount: &Mount,
        work: impl Future<Output = Result<T, MountError>>,
    ) -> Option<T> {
        let done = mount.process.run(Box::pin(work)).await?;
        done.inspect_err(|failure| self.excuse(mount, failure)).ok()
    }

    pub(super) async fn join(&self, reference: &Reference, read_only: bool) -> Rc<Mount> {
        let target = self.insist("find", async |engine| engine.target(reference).await).await;
        let (began, serial) = (Instant::now(), self.serial());
        let options = Options {
            read_only,
            is_exclusive: false,
            place: format!("mount {serial}"),
            memory_bytes: self.dice.one_of([4 << 10, 64 << 10, 4 << 20, 4 << 20]),
            outage_max: 4 * PATIENCE,
        };
        loop {
            let (process, link) = (Process::start(), self.reach.link(target.clone()));
            let joining =
                Session::join(process.runtime(self.dice.seed()), link.clone(), options.clone());
            match process.run(joining).await {
                Some(Ok(session)) => {
                    self.note(format_args!("mount {serial} is session {}", session.id() % 1000));
                    let kernel = Arc::new(SimulatedKernel::new(self.dice.clone(), read_only));
                    session.start(kernel.clone());
                    let checked_session = None.into();
                    return Rc::new(Mount {
                        serial,
                        read_only,
                        process,
                        link,
                        session,
                        kernel,
                        checked_session,
                    });
                }
                failed => {
                    let failure = failed.and_then(Result::err);
                    assert!(self.is_rough && began.elapsed() < PATIENCE, "no mount: {failure:?}");
                }
            }
        }
    }

    pub(super) async fn add_mount(&self, read_only: bool) -> Rc<Mount> {
        self.count("operations", "mount");
        let mount = self.join(&self.name().head(), read_only).await;
        self.mounts.borrow_mut().push(mount.clone());
        mount
    }

    pub(super) async fn leave(&self, mount: &Mount) {
        self.mounts.borrow_mut().retain(|other| other.serial != mount.serial);
        let left = self.on(mount, mount.session.leave()).await;
        if left.is_some() && mount.is_checked() {
            self.ledger.borrow_mut().others.clear();
        }
        mount.process.crash();
    }

    pub(super) async fn writer(&self) -> Rc<Mount> {
        // Mostly the others go on without one that is silent.
        let shuns_silent = !self.dice.one_in(8);
        let is_silent = |mount: &Mount| !mount.process.is_running() || *mount.link.is_cut.lock();
        let mut writers = self.mounts();
        writers.retain(|mount| !(mount.read_only || shuns_silent && is_silent(mount)));
        match self.dice.pick(writers) {
            Some(writer) => writer,
            None => self.add_mount(false).await,
        }
    }

    /// Has the owner end the sessions of dead mounts, whose calls may still be on their way.
    async fn call_roll(&self) {
        self.insist("call the roll", async |engine| {
            match engine.restore(&self.name(), &parse("nowhere")).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                Err(error) if error.to_string().contains("is mounted at") => Ok(()),
                other => other.map(drop),
            }
        })
        .await;
    }

    /// Reads the whole volume, which must be in a possible state. Whoever has lost by it must fail.
    pub(super) async fn reckon(&self, is_in_doubt: bool) {
        self.count("operations", "reckon");
        let mut is_writing = is_in_doubt;
        let seen = loop {
            let mount = self.writer().await;
            let Mount { session, kernel, .. } = &*mount;
            let survey = async {
                if is_writing {
                    // An append that failed can still turn up in a recovery, until another follows.
                    let touch =
                        Operation::SetAttributes { inode: ROOT, change: Default::default() };
                    match session.operate(touch, Bytes::new()).await {
                        Err(MountError::Refused(_)) => return Ok(None),
                        touched => drop(touched?),
                    }
                }
                session.sync().await?;
                kernel.survey(session).await.map(Some)
            };
            match self.on(&mount, survey).await {
                Some(Some(seen)) => break seen,
                Some(None) => self.pause(500).await,
                None => is_writing = true,
            }
        };
        let is_same = !is_in_doubt && self.ledger.borrow().current.named() == seen;
        let losers = self.ledger.borrow_mut().settle(seen, !is_in_doubt);
        for mount in self.mounts() {
            if losers.contains(&mount.serial) {
                let synced = self.on(&mount, mount.session.sync()).await;
                assert!(synced.is_none(), "mount {} runs on over lost writes", mount.serial);
            } else if !is_same {
                // It may still cache what a power cut has taken, until it next hears from the owner.
                self.on(&mount, mount.session.space()).await;
            }
            // A mount that was fenced has lost its open orphans.
            if !is_same || !mount.is_checked() {
                mount.kernel.state.lock().open.clear();
            }
            mount.checked_session.set(Some(mount.session.id()));
        }
        if !losers.is_empty() {
            self.count("losses", "of what was not synced");
        }
    }

    /// After an operation whose mount is gone.
    pub(super) async fn reckon_unknown(&self) {
        self.call_roll().await;
        self.reckon(true).await;
    }

    /// For a mount that has lost a lock.
    pub(super) async fn await_failure(&self, mount: &Mount) {
        let began = Instant::now();
        while !mount.process.is_dead() && mount.session.failure().is_none() {
            assert!(began.elapsed() < PATIENCE, "mount {} runs on without its lock", mount.serial);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}
