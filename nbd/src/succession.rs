//! A client that reconnects sends its unanswered writes again, and then newer ones. Its last
//! connection must be over by then, or a write that had stalled there would land on top of them.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use coppice_poll::{PollFd, PollFlags};
use rustix::event::{Timespec, poll};

/// For the whole process, because a client may come back through another listener.
static CONNECTIONS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

/// A connection that may still run requests.
pub(crate) struct Member {
    export: String,
    socket: OwnedFd,
}

impl Member {
    /// Also returns the connections to the same export whose clients have hung up.
    pub fn join(
        export: &str,
        socket: BorrowedFd<'_>,
    ) -> std::io::Result<(Arc<Self>, Vec<Weak<Self>>)> {
        let member =
            Arc::new(Self { export: export.to_owned(), socket: socket.try_clone_to_owned()? });
        let mut all = CONNECTIONS.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|other| other.strong_count() > 0);
        let is_abandoned = |other: Arc<Self>| other.export == export && other.has_hung_up();
        let abandoned =
            all.iter().filter(|other| other.upgrade().is_some_and(is_abandoned)).cloned().collect();
        all.push(Arc::downgrade(&member));
        Ok((member, abandoned))
    }

    fn has_hung_up(&self) -> bool {
        let mut descriptors = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut descriptors, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}
