use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::Notify;

/// A cleaner that is stuck must not stop the writers.
const WAIT_MAX: Duration = Duration::from_secs(1);

/// Keeps writers from making waste faster than the cleaner removes it.
pub struct Pace {
    /// What may be written before the cleaner has to look again.
    credit_bytes: AtomicI64,
    /// Whether writers wait when the credit is spent. They do only once there is much waste.
    is_binding: AtomicBool,
    granted: Notify,
    spent: Notify,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            credit_bytes: i64::MAX.into(),
            is_binding: false.into(),
            granted: Notify::new(),
            spent: Notify::new(),
        }
    }
}

impl Pace {
    pub fn set(&self, credit_bytes: i64, is_binding: bool) {
        self.credit_bytes.store(credit_bytes, Ordering::Relaxed);
        self.is_binding.store(is_binding, Ordering::Relaxed);
        self.granted.notify_waiters();
    }

    pub fn earn(&self, freed_bytes: u64) {
        self.credit_bytes.fetch_add(freed_bytes as i64, Ordering::Relaxed);
        self.granted.notify_waiters();
    }

    /// Returns when writers have used up their credit.
    pub async fn spent(&self) {
        self.spent.notified().await;
    }

    pub(crate) fn spend(&self, bytes: u64) {
        if (1..=bytes as i64)
            .contains(&self.credit_bytes.fetch_sub(bytes as i64, Ordering::Relaxed))
        {
            self.spent.notify_one();
        }
    }

    pub fn holds_writers(&self) -> bool {
        self.is_binding.load(Ordering::Relaxed) && self.credit_bytes.load(Ordering::Relaxed) <= 0
    }

    /// Needs tokio's timers.
    pub async fn wait(&self) {
        loop {
            let granted = self.granted.notified();
            if !self.holds_writers() {
                return;
            }
            if tokio::time::timeout(WAIT_MAX, granted).await.is_err() {
                self.is_binding.store(false, Ordering::Relaxed);
            }
        }
    }
}
