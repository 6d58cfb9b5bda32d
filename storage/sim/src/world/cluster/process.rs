//! One life of a host or node, whose tasks can be stopped apart from all others.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use coppice_runtime::{Gate, Runtime};
use futures::task::AtomicWaker;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Process(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_frozen: bool,
    is_dead: bool,
    task_count: u64,
    /// Run in the order of their ids, because tokio wakes a channel's watchers in a random one.
    ready: BTreeMap<u64, Arc<Task>>,
    dispatcher: Option<Waker>,
    /// The callers of [`Process::run`], who must hear of a crash.
    callers: BTreeMap<u64, Waker>,
}

struct Task {
    id: u64,
    process: Process,
    waker: AtomicWaker,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = self.process.0.lock();
        if !state.is_dead {
            state.ready.insert(self.id, self.clone());
            state.dispatcher.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Task {
    fn admit(self: &Arc<Self>, waker: &Waker) -> Option<Waker> {
        self.waker.register(waker);
        let own = Waker::from(self.clone());
        if self.process.is_running() {
            return Some(own);
        }
        own.wake();
        None
    }
}

/// Breaks the circle between a process and its ready tasks when the simulation ends.
struct Dispatcher(Process);

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.0.crash();
    }
}

impl Process {
    pub fn start() -> Self {
        let process = Self::default();
        let dispatcher = Dispatcher(process.clone());
        tokio::spawn(poll_fn(move |context| {
            let Dispatcher(process) = &dispatcher;
            let mut state = process.0.lock();
            state.dispatcher = Some(context.waker().clone());
            let ready =
                if state.is_frozen { BTreeMap::new() } else { std::mem::take(&mut state.ready) };
            drop(state);
            ready.values().for_each(|task| task.waker.wake());
            Poll::<()>::Pending
        }));
        process
    }

    fn new_task(&self) -> Arc<Task> {
        let mut state = self.0.lock();
        state.task_count += 1;
        Arc::new(Task { id: state.task_count, process: self.clone(), waker: AtomicWaker::new() })
    }

    pub fn runtime(&self, seed: u64) -> Runtime {
        let process = self.clone();
        Runtime::seeded(seed).gated(move || -> Gate {
            let task = process.new_task();
            Box::new(move |waker| task.admit(waker))
        })
    }

    /// Does `work` inside the process. `None` if that crashes first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (task, mut work) = (self.new_task(), pin!(work));
        let outcome = poll_fn(|context| {
            if self.is_dead() {
                return Poll::Ready(None);
            }
            self.0.lock().callers.insert(task.id, context.waker().clone());
            let Some(waker) = task.admit(context.waker()) else { return Poll::Pending };
            work.as_mut().poll(&mut Context::from_waker(&waker)).map(Some)
        })
        .await;
        self.0.lock().callers.remove(&task.id);
        outcome
    }

    pub fn is_dead(&self) -> bool {
        self.0.lock().is_dead
    }

    pub fn is_running(&self) -> bool {
        let state = self.0.lock();
        !state.is_dead && !state.is_frozen
    }

    /// Its clock runs on meanwhile.
    pub fn set_frozen(&self, is_frozen: bool) {
        let mut state = self.0.lock();
        state.is_frozen = is_frozen;
        state.dispatcher.take().into_iter().for_each(Waker::wake);
    }

    /// None of its tasks is ever polled again.
    pub fn crash(&self) {
        let mut state = self.0.lock();
        let State { callers, .. } =
            std::mem::replace(&mut *state, State { is_dead: true, ..State::default() });
        drop(state);
        callers.into_values().for_each(Waker::wake);
    }
}
