//! This process's terminal and signals, on their way to a command in a sandbox.

use std::future::poll_fn;
use std::io::{self, IsTerminal, stderr, stdin, stdout};
use std::task::Poll;

use coppice_vm::{Control, Window};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, c_int};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];

/// The size of this process's terminal, or the usual one.
pub fn window() -> Window {
    let size = tcgetwinsize(stdin()).or(tcgetwinsize(stdout())).or(tcgetwinsize(stderr()));
    let window = size.map(|size| Window { columns: size.ws_col, rows: size.ws_row });
    window.ok().filter(|window| window.columns > 0).unwrap_or(Window { columns: 80, rows: 24 })
}

/// Passes on every key as it is typed, until this is dropped.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter_if(is_wanted: bool) -> io::Result<Option<Self>> {
        if !is_wanted || !stdin().is_terminal() {
            return Ok(None);
        }
        let original = tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(original)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub struct Controls(Vec<(c_int, Signal)>);

impl Controls {
    /// A signal that this process was told to ignore, as by `nohup`, stays ignored.
    pub fn listen() -> io::Result<Self> {
        let heeded = FORWARDED.into_iter().filter(|number| !is_ignored(*number));
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        heeded.map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Control {
        let number = poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let arrived = signals.find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        });
        match number.await {
            SIGWINCH => Control::Resize(window()),
            number => Control::Signal(number as u8),
        }
    }
}

fn is_ignored(number: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action = std::mem::zeroed::<libc::sigaction>();
        libc::sigaction(number, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
