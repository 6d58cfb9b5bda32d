//! System calls that wait for a device.
//!
//! Handing a call to another thread and back costs about as much as a small read or sync. A
//! connection's thread with nothing else to do therefore makes short calls itself.

use std::cell::Cell;

use crate::Runtime;
use crate::runtime::join;

thread_local! {
    static INLINE_PERMITTED: Cell<bool> = const { Cell::new(false) };
}

/// Says whether the futures that this thread polls from now on may block it for one short device
/// operation. Only for threads that serve a single connection, while it has a single request.
pub fn permit_inline(permitted: bool) {
    INLINE_PERMITTED.set(permitted);
}

/// What this thread last gave to [`permit_inline`].
pub fn inline_permitted() -> bool {
    INLINE_PERMITTED.get()
}

impl Runtime {
    /// Starts `call` on the blocking pool at once. It finishes whether or not it is awaited.
    pub fn blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        call: F,
    ) -> impl Future<Output = T> + Send + use<T, F> {
        join(self.handle().spawn_blocking(call))
    }

    /// Makes a short `call` on this thread if that is permitted, and otherwise on the pool.
    pub async fn blocking_briefly<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if inline_permitted() { call() } else { self.blocking(call).await }
    }
}
