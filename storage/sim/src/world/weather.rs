//! Decides how long each step takes, whether it fails, and when the process dies.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Arguments, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use super::{Climate, Crash, Fault, Harm, Step};
use crate::{Dice, Totals};

/// A process that takes more steps without time passing is spinning.
const STEPS_AT_ONE_INSTANT_MAX: u64 = 2_000_000;

#[derive(Clone)]
pub struct Weather {
    dice: Dice,
    state: Arc<Mutex<State>>,
    crash: Arc<Notify>,
}

#[derive(Default)]
struct State {
    climate: Climate,
    harm: Harm,
    born: Option<Instant>,
    latest_instant: (Duration, u64),
    crash_points_left: Option<u64>,
    is_cut_off: bool,
    /// When each lasting fault ends.
    spells: BTreeMap<Fault, Instant>,
    forced: BTreeSet<Fault>,
    gate: Option<Gate>,
    steps: BTreeMap<Step, u64>,
    totals: Totals,
    trace: Option<String>,
}

struct Gate {
    wanted: fn(Step) -> bool,
    to_pass: u64,
    reached: oneshot::Sender<()>,
    released: oneshot::Receiver<()>,
}

/// Holds up one step until it is dropped.
pub struct Pause {
    reached: oneshot::Receiver<()>,
    _release: oneshot::Sender<()>,
}

impl Pause {
    /// Whether the step comes within a second.
    pub async fn is_reached(&mut self) -> bool {
        tokio::time::timeout(Duration::from_secs(1), &mut self.reached).await.is_ok()
    }
}

impl Weather {
    pub(super) fn new(seed: u64, climate: Climate) -> Self {
        let state = Arc::new(Mutex::new(State { climate, ..State::default() }));
        Self { dice: Dice::new(seed), state, crash: Arc::default() }
    }

    pub(super) fn dice(&self) -> &Dice {
        &self.dice
    }

    pub fn climate<T>(&self, access: impl FnOnce(&mut Climate) -> T) -> T {
        access(&mut self.state.lock().climate)
    }

    /// Ends all faults and stalls. Damage stays.
    pub fn calm(&self) {
        let mut state = self.state.lock();
        state.climate.faults_one_in.clear();
        state.climate.stall_one_in = 0;
        state.spells.clear();
        state.forced.clear();
    }

    /// Has `fault` strike at its next chance.
    pub fn force(&self, fault: Fault) {
        self.state.lock().forced.insert(fault);
    }

    /// Holds up a `wanted` step before it takes effect, after `to_pass` such steps.
    pub fn pause(&self, wanted: fn(Step) -> bool, to_pass: u64) -> Pause {
        let ((reach, reached), (release, released)) = (oneshot::channel(), oneshot::channel());
        self.state.lock().gate = Some(Gate { wanted, to_pass, reached: reach, released });
        Pause { reached, _release: release }
    }

    /// Most steps have two points at which to crash: before they take effect, and after.
    pub fn crash_after(&self, points: u64) {
        self.state.lock().crash_points_left = Some(points);
    }

    pub fn harm(&self) -> Harm {
        self.state.lock().harm
    }

    /// The steps since this was last called.
    pub fn take_steps(&self) -> BTreeMap<Step, u64> {
        std::mem::take(&mut self.state.lock().steps)
    }

    pub(crate) fn totals(&self) -> Totals {
        self.state.lock().totals.clone()
    }

    pub(crate) fn count(&self, group: &'static str, name: &'static str) {
        self.note(format_args!("{group}: {name}"));
        self.state.lock().totals.count(group, name);
    }

    pub(crate) fn start_trace(&self) {
        let mut state = self.state.lock();
        state.trace = Some(format!("{:?}\n", state.climate));
    }

    pub(crate) fn take_trace(&self) -> String {
        self.state.lock().trace.take().unwrap_or_default()
    }

    pub(crate) fn note(&self, what: Arguments<'_>) {
        if let State { trace: Some(trace), born, .. } = &mut *self.state.lock() {
            _ = writeln!(trace, "{:>7} {what}", born.map_or(0, |born| born.elapsed().as_millis()));
        }
    }

    /// `None` between lives, where the clock is the real one.
    pub(super) fn set_birth(&self, born: Option<Instant>) {
        self.state.lock().born = born;
    }

    pub(super) fn end_life(&self, crash: Crash) {
        let mut state = self.state.lock();
        (state.crash_points_left, state.gate) = (None, None);
        state.spells.clear();
        state.harm.faults_in_this_life = 0;
        state.harm.power_cuts += u64::from(crash == Crash::Power);
        let name = match (crash, std::mem::take(&mut state.is_cut_off)) {
            (Crash::Process, true) => "of the process in mid-step",
            (Crash::Process, false) => "of the process between operations",
            (Crash::Power, true) => "of the power in mid-step",
            (Crash::Power, false) => "of the power between operations",
        };
        drop(state);
        self.count("crashes", name);
    }

    pub(super) async fn crashed(&self) {
        while !self.state.lock().is_cut_off {
            self.crash.notified().await;
        }
    }

    /// A point at which to crash. Once this is true, nothing more may take effect.
    pub(super) fn is_cut_off(&self) -> bool {
        let mut state = self.state.lock();
        match &mut state.crash_points_left {
            Some(0) => {
                state.is_cut_off = true;
                self.crash.notify_one();
            }
            Some(left) => *left -= 1,
            None => {}
        }
        state.is_cut_off
    }

    pub(super) fn strikes(&self, fault: Fault) -> bool {
        let mut state = self.state.lock();
        let one_in = state.climate.faults_one_in.get(&fault).copied().unwrap_or(0);
        if !state.forced.remove(&fault) && !self.dice.one_in(one_in) {
            return false;
        }
        state.harm.faults += 1;
        state.harm.faults_in_this_life += 1;
        state.harm.failed_syncs += u64::from(fault == Fault::Sync);
        state.harm.is_damaged |= fault.is_damage();
        if matches!(fault, Fault::Full | Fault::Outage) {
            let length = Duration::from_millis(self.dice.within(1..1500));
            state.spells.insert(fault, Instant::now() + length);
        }
        drop(state);
        self.count("faults", fault.name());
        true
    }

    /// Whether something befalls a message.
    pub(super) fn mishap(&self, one_in: u32, name: &'static str) -> bool {
        let strikes = self.dice.one_in(one_in);
        if strikes {
            self.count("messages", name);
        }
        strikes
    }

    pub(super) fn lasts(&self, fault: Fault) -> bool {
        self.state.lock().spells.get(&fault).is_some_and(|end| Instant::now() < *end)
    }

    /// Waits until `step` takes effect, which after a crash is never.
    pub(super) async fn step(&self, step: Step) {
        let gate = {
            let state = &mut *self.state.lock();
            *state.steps.entry(step).or_default() += 1;
            let age = state.born.map_or(Duration::ZERO, |born| born.elapsed());
            let (instant, steps) = state.latest_instant;
            state.latest_instant = (age, if instant == age { steps + 1 } else { 0 });
            assert!(steps < STEPS_AT_ONE_INSTANT_MAX, "the engine is spinning");
            state.gate.take_if(|gate| {
                let left = gate.to_pass.checked_sub((gate.wanted)(step).into());
                left.map(|left| gate.to_pass = left).is_none()
            })
        };
        if let Some(Gate { reached, released, .. }) = gate {
            _ = reached.send(());
            _ = released.await;
        }
        self.travel().await;
    }

    /// The way of a request or of its answer.
    pub(super) async fn travel(&self) {
        let (latency_ms_max, stall_one_in) =
            self.climate(|climate| (climate.latency_ms_max, climate.stall_one_in));
        if self.dice.one_in(stall_one_in) {
            sleep(Duration::from_millis(self.dice.within(100..3000))).await;
        } else if latency_ms_max > 0 && self.dice.one_in(3) {
            sleep(Duration::from_millis(self.dice.within(1..=latency_ms_max))).await;
        } else if self.dice.one_in(2) {
            tokio::task::yield_now().await;
        }
        if self.is_cut_off() {
            std::future::pending().await
        }
    }
}
