use std::collections::HashMap;
use std::io;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::sleep::Freezer;
use crate::{lock, spawn, sys};

/// Starts commands, and reaps them along with every orphan of the guest.
pub struct Children {
    pub freezer: Arc<Freezer>,
    /// Held while starting, signalling and reaping, so that a pid in it is never a stranger's.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By channel.
    running: HashMap<u64, (i32, Sender<ExitStatus>)>,
    /// Whether any process besides the agent exists.
    any: bool,
}

impl Children {
    pub fn start(freezer: Freezer) -> io::Result<Arc<Self>> {
        let (state, changed) = Default::default();
        let children = Arc::new(Self { freezer: Arc::new(freezer), state, changed });
        let reaper = children.clone();
        spawn(move || reaper.reap_forever())?;
        Ok(children)
    }

    /// `command` must put itself in a session of its own.
    pub fn spawn(&self, channel: u64, mut command: Command) -> io::Result<Receiver<ExitStatus>> {
        let mut state = lock(&self.state);
        let pid = command.spawn()?.id().cast_signed();
        let (sender, receiver) = mpsc::channel();
        state.running.insert(channel, (pid, sender));
        state.any = true;
        self.changed.notify_all();
        Ok(receiver)
    }

    /// Signals a command's process group. What a finished command left running is spared.
    pub fn signal(&self, channel: u64, signal: i32) {
        if let Some((pid, _)) = lock(&self.state).running.get(&channel) {
            sys::signal(-pid, signal);
        }
    }

    pub fn is_running(&self, channel: u64) -> bool {
        lock(&self.state).running.contains_key(&channel)
    }

    /// Signals every process, and waits at most `patience` for the last to end.
    pub fn end_all(&self, signal: i32, patience: Duration) {
        sys::signal(-1, signal);
        drop(self.changed.wait_timeout_while(lock(&self.state), patience, |state| state.any));
    }

    fn reap_forever(&self) {
        loop {
            sys::wait_for_any_exit();
            let mut state = lock(&self.state);
            match sys::reap() {
                Ok(Some((pid, status))) => {
                    for (_, (_, exit)) in state.running.extract_if(|_, child| child.0 == pid) {
                        let _ = exit.send(status);
                    }
                }
                Ok(None) => {}
                Err(_) => {
                    state.any = false;
                    self.changed.notify_all();
                    drop(self.changed.wait(state).unwrap_or_else(PoisonError::into_inner));
                }
            }
        }
    }
}
