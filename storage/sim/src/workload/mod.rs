//! Clients of the engine, which hold each answer against the model.

mod audit;
mod commands;
pub(crate) mod io;
mod session;
mod visit;

use std::cell::{Cell, RefCell, RefMut};
use std::fmt::Display;
use std::time::Duration;

use coppice_device::DeviceError;
use coppice_engine::{Engine, Error, ErrorKind, VolumeError, VolumeName};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::Dice;
use crate::model::{Model, Moment, Phase, Volume, may_lose_writes, parse};
use crate::world::Weather;

const VOLUMES_MAX: usize = 5;
const RETRY_INTERVAL: Duration = Duration::from_millis(300);
const TRIES_MAX: u32 = 200;

pub(crate) struct Workload<'a> {
    engine: Engine,
    model: &'a RefCell<Model>,
    weather: &'a Weather,
    dice: &'a Dice,
    operations_left: Cell<u32>,
}

/// An error of the engine or of one of its devices.
trait Refusal: Display {
    fn kind(&self) -> ErrorKind;
}

impl Refusal for Error {
    fn kind(&self) -> ErrorKind {
        Error::kind(self)
    }
}

impl Refusal for VolumeError {
    fn kind(&self) -> ErrorKind {
        Error::from(self.clone()).kind()
    }
}

impl Refusal for DeviceError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSpace => ErrorKind::NoSpace,
            Self::Io(cause) => {
                cause.downcast_ref().map_or(ErrorKind::Unavailable, VolumeError::kind)
            }
            _ => ErrorKind::Invalid,
        }
    }
}

/// Counts an operation. `None` if it failed, which only harm of the matching kind excuses.
fn judge<T>(weather: &Weather, name: &'static str, outcome: Result<T, impl Refusal>) -> Option<T> {
    weather.count(if outcome.is_ok() { "operations" } else { "excused errors" }, name);
    let excuse = |error: &dyn Refusal| {
        weather.note(format_args!("because {error}"));
        let harm = weather.harm();
        let is_excused = match error.kind() {
            ErrorKind::Damaged => harm.is_damaged,
            ErrorKind::Unavailable | ErrorKind::NoSpace => harm.faults_in_this_life > 0,
            _ => false,
        };
        assert!(is_excused, "{name} failed without cause: {error}");
    };
    outcome.inspect_err(|error| excuse(error)).ok()
}

impl<'a> Workload<'a> {
    pub async fn start<F: Future<Output = Result<Engine, Error>>>(
        open: impl Fn() -> F,
        model: &'a RefCell<Model>,
        weather: &'a Weather,
        dice: &'a Dice,
    ) -> Self {
        loop {
            if let Some(engine) = judge(weather, "start", open().await) {
                return Self { engine, model, weather, dice, operations_left: Cell::new(0) };
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Lets several clients loose, until they have made about this many operations.
    pub async fn run(&self, operations: u32) {
        self.operations_left.set(operations);
        join_all((0..self.dice.within(1..=4)).map(|_| self.client())).await;
    }

    async fn client(&self) {
        while self.proceeds().await {
            let has_room = self.model().volumes.len() < VOLUMES_MAX;
            match self.dice.within(0..12) {
                0 if has_room => self.import().await,
                1 | 2 if has_room => self.branch_checkpoint().await,
                3 => self.visit_checkpoints().await,
                4 => self.tidy().await,
                _ => match self.claim() {
                    Some(name) => {
                        self.own(&name).await;
                        self.release(&name);
                    }
                    None if has_room => self.create().await,
                    None => {}
                },
            }
        }
    }

    /// Thinks a little, and says whether another operation is wanted.
    async fn proceeds(&self) -> bool {
        let Some(left) = self.operations_left.get().checked_sub(1) else { return false };
        self.operations_left.set(left);
        if self.dice.one_in(3) {
            sleep(Duration::from_millis(self.dice.within(0..self.dice.one_of([5, 50, 500])))).await;
        }
        true
    }

    fn claim(&self) -> Option<VolumeName> {
        let mut model = self.model();
        let free = model.volumes.iter_mut().filter(|(_, volume)| !volume.is_claimed);
        let (name, volume) = self.dice.pick(free)?;
        volume.is_claimed = true;
        Some(name.clone())
    }

    fn release(&self, name: &VolumeName) {
        if let Some(volume) = self.model().volumes.get_mut(name) {
            volume.is_claimed = false;
        }
    }

    pub async fn shut_down(&self) {
        if self.judge("shutdown", self.engine.shutdown().await).is_some() {
            let (now, harm) = (self.tick(), self.weather.harm());
            for volume in self.model().volumes.values_mut() {
                if volume.phase == Phase::Live && !may_lose_writes(volume.harm_before, harm) {
                    volume.durable = now;
                }
            }
        }
    }

    /// Now and then drops `future` before it ends.
    async fn impatiently<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        if !self.dice.one_in(12) {
            return Some(future.await);
        }
        let patience = Duration::from_millis(self.dice.within(0..4));
        let outcome = timeout(patience, future).await.ok();
        if outcome.is_none() {
            self.weather.count("faults", "dropped future");
        }
        outcome
    }

    fn judge<T>(&self, name: &'static str, outcome: Result<T, impl Refusal>) -> Option<T> {
        judge(self.weather, name, outcome)
    }

    /// Tries until `attempt` works. `None` if it meets damage.
    async fn persist<T, E: Refusal>(
        &self,
        name: &'static str,
        attempt: impl AsyncFn() -> Result<T, E>,
    ) -> Option<T> {
        for tries in 0..TRIES_MAX {
            // A long operation may meet a fault every time. It must work once they stop.
            if tries == TRIES_MAX / 2 {
                self.weather.calm();
            }
            let outcome = attempt().await;
            let is_final = !outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Damaged);
            let outcome = self.judge(name, outcome);
            if is_final {
                return outcome;
            }
            sleep(RETRY_INTERVAL).await;
        }
        panic!("{name} does not work again");
    }

    fn model(&self) -> RefMut<'a, Model> {
        self.model.borrow_mut()
    }

    fn volume(&self, name: &VolumeName) -> RefMut<'a, Volume> {
        RefMut::map(self.model(), |model| model.volume(name))
    }

    fn tick(&self) -> Moment {
        self.model().tick()
    }

    fn new_name<T: std::str::FromStr>(&self, prefix: &str) -> T {
        parse(&format!("{prefix}-{}", self.model().serial()))
    }
}
