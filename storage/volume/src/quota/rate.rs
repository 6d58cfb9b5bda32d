use std::time::Duration;

use tokio::time::Instant;

/// What is not used for this long is lost.
const BURST: Duration = Duration::from_secs(1);

/// A leaky bucket that admits a request of any size, and makes later ones wait for it.
#[derive(Default)]
pub(super) struct Rate {
    per_second: Option<u64>,
    /// When all that was taken will have been earned.
    paid_at: Option<Instant>,
}

impl Rate {
    /// A new rate forgives what is owed under the old one.
    pub fn set(&mut self, per_second: Option<u64>) {
        if per_second != self.per_second {
            *self = Self { per_second, paid_at: None };
        }
    }

    /// How long it is until more may be taken. `None` if that is now.
    pub fn delay(&self, now: Instant) -> Option<Duration> {
        let delay = self.paid_at?.duration_since(now).checked_sub(BURST)?;
        Some(delay + Duration::from_micros(1))
    }

    pub fn take(&mut self, amount: u64, now: Instant) {
        if let Some(per_second) = self.per_second {
            let price = Duration::from_secs_f64(amount as f64 / per_second.max(1) as f64);
            self.paid_at = Some(self.paid_at.unwrap_or(now).max(now) + price);
        }
    }

    pub fn is_paid(&self, now: Instant) -> bool {
        self.paid_at.is_none_or(|paid_at| paid_at <= now)
    }
}
