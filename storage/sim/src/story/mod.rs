//! One seed of a file volume: mounts work on it through storms, and an audit follows.

mod audit;
mod captures;
mod kernel;
mod ledger;
mod locks;
mod mounts;
mod moves;
mod steps;
mod storm;
mod tree;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coppice_engine::{Engine, Error, ErrorKind, Reference, VolumeName};
use futures::future::join;
pub use kernel::SimulatedKernel;
use ledger::Ledger;
use mounts::Mount;
pub(crate) use storm::Stage;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tree::Tree;

use crate::Dice;
use crate::world::{Reach, Weather};

/// Longer than any fault and the lease after it.
const PATIENCE: Duration = Duration::from_secs(150);

struct Story<'a> {
    stage: Stage<'a>,
    dice: &'a Dice,
    reach: Arc<Reach>,
    /// Whether there are errors, and silences for which a mount may be fenced.
    is_rough: bool,
    is_calm: Cell<bool>,
    stepped: Notify,
    serial: Cell<usize>,
    volume: RefCell<VolumeName>,
    mounts: RefCell<Vec<Rc<Mount>>>,
    ledger: RefCell<Ledger>,
    locks: RefCell<locks::Table>,
    /// The checkpoints since the last restore or branch, oldest first.
    captures: RefCell<Vec<(Reference, Tree)>>,
}

pub(crate) async fn run(stage: Stage<'_>, weather: &Weather, dice: &Dice) {
    let story = Story {
        stage,
        dice,
        reach: Reach::new(weather.clone(), stage.hosts().await),
        is_rough: dice.one_in(2),
        is_calm: true.into(),
        stepped: Notify::new(),
        serial: 1.into(),
        volume: RefCell::new(parse("files")),
        mounts: RefCell::default(),
        ledger: RefCell::default(),
        locks: RefCell::default(),
        captures: RefCell::default(),
    };
    story.count("seeds", if story.is_rough { "rough" } else { "where no mount may be fenced" });
    story.insist("create", async |engine| engine.create_files(&story.name()).await).await;
    for storms_left in (0..dice.one_of([1, 1, 2])).rev() {
        story.is_calm.set(false);
        join(Box::pin(story.storm()), Box::pin(story.work())).await;
        Box::pin(story.reckon(false)).await;
        Box::pin(story.audit_captures()).await;
        if storms_left > 0 {
            Box::pin(story.travel()).await;
        }
    }
    Box::pin(story.audit_end()).await;
}

fn parse<T: std::str::FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| panic!("`{text}` is a valid name"))
}

impl Story<'_> {
    fn name(&self) -> VolumeName {
        self.volume.borrow().clone()
    }

    fn serial(&self) -> usize {
        self.serial.replace(self.serial.get() + 1)
    }

    fn count(&self, group: &'static str, name: &'static str) {
        self.reach.weather.count(group, name);
    }

    fn note(&self, what: std::fmt::Arguments<'_>) {
        self.reach.weather.note(what);
    }

    async fn pause(&self, millis_max: u64) {
        sleep(Duration::from_millis(self.dice.within(0..=millis_max))).await;
    }

    /// Runs on any host. `None` if that crashes.
    async fn on_host<T>(&self, work: impl AsyncFnOnce(&Engine) -> T) -> Option<T> {
        let (process, engine) = self.dice.pick(self.reach.hosts.lock().clone())?;
        process.run(Box::pin(work(&engine))).await
    }

    /// Repeats a command until it succeeds.
    async fn insist<T>(
        &self,
        what: &'static str,
        command: impl AsyncFn(&Engine) -> Result<T, Error>,
    ) -> T {
        let began = Instant::now();
        loop {
            match self.on_host(&command).await {
                Some(Ok(done)) => return done,
                Some(Err(error)) => {
                    self.note(format_args!("cannot {what}: {error}"));
                    let is_excused =
                        error.kind() != ErrorKind::Damaged && began.elapsed() < PATIENCE;
                    assert!(is_excused, "cannot {what}: {error}");
                }
                None => {}
            }
            self.pause(1000).await;
        }
    }
}
