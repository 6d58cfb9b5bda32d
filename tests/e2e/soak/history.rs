//! Checkpoints and branches of a worker's volume, each held against what it must contain.

use std::collections::VecDeque;

use super::world::Worker;

const CHECKPOINTS_MAX: usize = 2;
pub const EXISTS: &str = "already exists";
pub const GONE: &str = "there is no";

pub struct History<State> {
    kept: VecDeque<(String, State)>,
    count: u64,
    /// Fails the test unless the reference holds the state.
    check: fn(&mut Worker, &str, &State),
}

impl<State: Clone> History<State> {
    pub fn new(check: fn(&mut Worker, &str, &State)) -> Self {
        Self { kept: VecDeque::new(), count: 0, check }
    }

    /// Takes a checkpoint. The oldest gives way to a branch, which must outlive it.
    pub fn extend(&mut self, worker: &mut Worker, volume: &str, state: &State) {
        self.count += 1;
        let label = format!("c{}", self.count);
        worker.insist(&["checkpoint", volume, &label], EXISTS);
        worker.world.count("checkpoints");
        self.kept.push_back((format!("{volume}@{label}"), state.clone()));
        if self.kept.len() > CHECKPOINTS_MAX {
            let (oldest, state) = self.kept.pop_front().unwrap();
            let branch = format!("{}-{label}", worker.name);
            (self.check)(worker, &oldest, &state);
            worker.insist(&["branch", &oldest, &branch], EXISTS);
            worker.insist(&["delete", &oldest], GONE);
            (self.check)(worker, &branch, &state);
            worker.insist(&["delete", &branch], GONE);
            worker.world.count("branches");
        }
    }

    /// Checks the checkpoints that are left, and forgets them.
    pub fn close(&mut self, worker: &mut Worker) {
        for (reference, state) in self.kept.drain(..) {
            (self.check)(worker, &reference, &state);
        }
    }
}
