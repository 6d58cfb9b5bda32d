//! Running requests: on the kernel's own thread if they need not wait, and otherwise side by side.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use coppice_mount::Session;
use coppice_poll::{PollFd, PollFlags, Poller};
use foldhash::HashMap;
use fuser::{Errno, RequestId};
use futures::FutureExt;
use parking_lot::Mutex;
use rustix::event::{Timespec, poll};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::translate::{Answer, Fault};

const OFFLINE_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A spin that took this long has given its core to a busy program, and kept a request waiting.
const CROWDED_OUT_TIME: Duration = Duration::from_millis(1);
const REST_PER_DELAY: u32 = 30;
const REST_MAX: Duration = Duration::from_secs(1);

type Waiting = Arc<Mutex<HashMap<u64, watch::Sender<bool>>>>;

pub struct Requests {
    session: Session,
    runtime: Handle,
    waiting: Waiting,
    /// With the time until which it does not spin.
    spinner: Mutex<(Poller, Instant)>,
    pub device: Arc<OnceLock<OwnedFd>>,
}

/// What a signal does to a request while the host is out of reach. Programs repeat a call that
/// gives EINTR, so such a call must have had no effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It can be dropped at any moment.
    Read,
    /// It can be dropped only before it has begun.
    Change,
    /// Nobody would repeat it.
    Close,
}

/// Tells a request that its process has had a signal.
pub struct Interrupt {
    id: u64,
    waiting: Waiting,
}

impl Interrupt {
    fn listen(&self) -> watch::Receiver<bool> {
        self.waiting.lock().entry(self.id).or_default().subscribe()
    }

    pub async fn came(&self) {
        _ = self.listen().wait_for(|came| *came).await;
    }

    /// Programs do not expect EINTR of a disk, so only a request to a lost host gives up.
    async fn unless_in_outage<T>(
        &self,
        session: &Session,
        work: impl Future<Output = Answer<T>>,
    ) -> Answer<T> {
        let came_in_outage = async {
            self.came().await;
            while !session.is_offline() {
                tokio::time::sleep(OFFLINE_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            answer = work => answer,
            () = came_in_outage => Err(Fault(Errno::EINTR)),
        }
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.waiting.lock().remove(&self.id);
    }
}

impl Requests {
    pub fn new(session: Session) -> io::Result<Self> {
        let (waiting, device) = Default::default();
        Ok(Self {
            session,
            runtime: Handle::current(),
            waiting,
            spinner: (Poller::new()?, Instant::now()).into(),
            device,
        })
    }

    pub fn interrupt_of(&self, RequestId(id): RequestId) -> Interrupt {
        Interrupt { id, waiting: self.waiting.clone() }
    }

    pub fn interrupt(&self, RequestId(id): RequestId) -> Result<(), Errno> {
        // Its task may not have begun to listen.
        self.waiting.lock().get(&id).map(|came| _ = came.send_replace(true)).ok_or(Errno::EAGAIN)
    }

    pub fn run<T: Send + 'static>(
        &self,
        id: RequestId,
        kind: Kind,
        work: impl Future<Output = Answer<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let (_context, mut work) = (self.runtime.enter(), Box::pin(work));
        let is_held_back = kind == Kind::Change && self.session.is_offline();
        if !is_held_back && let Some(answer) = work.as_mut().now_or_never() {
            reply(answer.map_err(|Fault(errno)| errno));
            return self.await_next();
        }
        let (interrupt, session) = (self.interrupt_of(id), self.session.clone());
        self.runtime.spawn(async move {
            let answer = async {
                if is_held_back {
                    interrupt
                        .unless_in_outage(&session, async { Ok(session.until_online().await?) })
                        .await?;
                }
                match kind {
                    Kind::Read => interrupt.unless_in_outage(&session, work).await,
                    Kind::Change | Kind::Close => work.await,
                }
            };
            reply(answer.await.map_err(|Fault(errno)| errno));
        });
    }

    /// A program that has its answer usually asks again within microseconds, and waking this
    /// thread for that would take longer than answering.
    pub fn await_next(&self) {
        let Some(device) = self.device.get() else { return };
        let is_readable =
            || poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0);
        let ((poller, rest_end), start) = (&mut *self.spinner.lock(), Instant::now());
        if start >= *rest_end {
            poller.spin(is_readable);
            if start.elapsed() > CROWDED_OUT_TIME {
                *rest_end = start + (REST_PER_DELAY * start.elapsed()).min(REST_MAX);
            }
        }
    }
}
