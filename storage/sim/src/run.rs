//! Running seeds. An embedded one is several lives of the engine's process, and an audit at the end.

use std::cell::RefCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parking_lot::Mutex;

use crate::model::Model;
use crate::story::Stage;
use crate::workload::Workload;
use crate::world::cluster::Cluster;
use crate::world::{Climate, Crash, Weather, World};
use crate::{Dice, Totals, plan, story, trial};

/// A soak stops after this many.
const FAILURES_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    Embedded,
    Cluster,
    EmbeddedFiles,
    ClusterFiles,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedded => "embedded",
            Self::Cluster => "cluster",
            Self::EmbeddedFiles => "embedded-files",
            Self::ClusterFiles => "cluster-files",
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("seed {seed} failed (see it with --mode {} --first-seed {seed} --trace): {what}", mode.name())]
pub struct Failure {
    pub mode: Mode,
    pub seed: u64,
    pub what: String,
}

thread_local! {
    /// The panics of the seed that this thread runs. Tokio hides those of tasks that nobody awaits.
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub fn run_seed(mode: Mode, seed: u64) -> Result<Totals, Failure> {
    run_caught(mode, seed, false).1
}

/// Also returns a line for every step of the world and every operation of the workload.
pub fn trace_seed(mode: Mode, seed: u64) -> (String, Result<Totals, Failure>) {
    run_caught(mode, seed, true)
}

pub fn run_seeds(mode: Mode, seeds: Range<u64>, threads: usize) -> (Totals, Vec<Failure>) {
    let (seeds, results) = (Mutex::new(seeds), Mutex::new((Totals::default(), Vec::new())));
    let next = || seeds.lock().next().filter(|_| results.lock().1.len() < FAILURES_MAX);
    let work = || {
        for outcome in std::iter::from_fn(next).map(|seed| run_seed(mode, seed)) {
            match outcome {
                Ok(totals) => results.lock().0.add(&totals),
                Err(failure) => results.lock().1.push(failure),
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    results.into_inner()
}

fn run_caught(mode: Mode, seed: u64, is_traced: bool) -> (String, Result<Totals, Failure>) {
    let dice = Dice::new(seed);
    let (trace, outcome) = match mode {
        Mode::Embedded => {
            let world = World::new(dice.seed(), plan::limits(&dice), plan::climate(&dice));
            catch(&world.weather, is_traced, || run(&world, &dice))
        }
        Mode::Cluster => {
            let cluster = Cluster::new(dice.seed(), trial::layout(&dice));
            catch(&cluster.weather, is_traced, || trial::run(&cluster, &dice))
        }
        Mode::EmbeddedFiles => {
            let climate = Climate {
                faults_one_in: Default::default(),
                stall_one_in: 0,
                ..plan::climate(&dice)
            };
            let world = World::new(dice.seed(), plan::limits(&dice), climate);
            let story = Box::pin(story::run(Stage::Embedded(&world), &world.weather, &dice));
            catch(&world.weather, is_traced, || _ = world.live(story))
        }
        Mode::ClusterFiles => {
            let cluster = Cluster::new(dice.seed(), trial::layout(&dice));
            let story = Box::pin(story::run(Stage::Cluster(&cluster), &cluster.weather, &dice));
            catch(&cluster.weather, is_traced, || cluster.live(story))
        }
    };
    (trace, outcome.map_err(|what| Failure { mode, seed, what }))
}

fn catch(
    weather: &Weather,
    is_traced: bool,
    run: impl FnOnce(),
) -> (String, Result<Totals, String>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANICS.with_borrow_mut(|panics| match panics {
                Some(panics) => panics.push(info.to_string()),
                None => usual(info),
            });
        }));
    });
    if is_traced {
        weather.start_trace();
    }
    PANICS.set(Some(Vec::new()));
    _ = panic::catch_unwind(AssertUnwindSafe(run));
    let outcome = match PANICS.take().into_iter().flatten().next() {
        Some(what) => Err(what),
        None => Ok(weather.totals()),
    };
    (weather.take_trace(), outcome)
}

fn run(world: &World, dice: &Dice) {
    let (model, weather) = (RefCell::new(Model::default()), &world.weather);
    let start = async || Workload::start(|| world.open_engine(), &model, weather, dice).await;
    for _ in 0..dice.within(1..=6) {
        // An early crash falls into the recovery from the one before.
        weather.crash_after(dice.within(0..dice.one_of([100, 1000, 4000])));
        world.live(async {
            let workload = start().await;
            workload.run(dice.within(10..160)).await;
            if dice.one_in(3) {
                workload.shut_down().await;
            }
        });
        world.restart(dice.one_of([Crash::Process, Crash::Power]));
        model.borrow_mut().crashed(weather.harm());
        if dice.one_in(8) {
            world.counts.wipe();
            weather.count("faults", "counts wiped");
        }
    }
    let audit = async |workload: Workload<'_>| {
        workload.audit_contents().await;
        workload.audit_space(|| world.disk.footprint()).await;
        workload.delete_everything().await;
        world.assert_empty().await;
    };
    let restarts = world.live(async {
        let workload = start().await;
        workload.run(dice.within(0..100)).await;
        weather.calm();
        workload.audit_service().await;
        // A restart would hide some leaks. But only with the cache gone do reads meet all damage.
        let restarts = weather.harm().is_damaged || dice.one_in(3);
        if restarts {
            workload.shut_down().await
        } else {
            audit(workload).await
        }
        restarts
    });
    if restarts == Some(true) {
        world.restart(Crash::Power);
        model.borrow_mut().crashed(weather.harm());
        world.live(async { audit(start().await).await });
    }
    weather.count("seeds", weather.harm().name());
}
