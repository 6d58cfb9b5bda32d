//! What happens to a written volume unasked.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use coppice_log::LogError;
use tokio::time::{Instant, sleep, timeout};

use super::Head;
use crate::VolumeError;

/// Writes that nobody flushes are synced this often.
const TICK: Duration = Duration::from_secs(1);
/// A short tail is folded at this age, so that what it overwrote can be reclaimed.
const TAIL_AGE_MAX: Duration = Duration::from_secs(10);
/// A log that takes no write for this long gives up its segments.
const IDLE_MAX: Duration = Duration::from_secs(300);

impl Head {
    /// Runs while the log is open, and keeps the head alive for that long.
    pub(super) async fn tend(self: Arc<Self>) {
        let (mut last_write, mut tail_since) = (Instant::now(), Instant::now());
        let mut seen = self.live.read().positions.clone();
        let mut failing = false;
        loop {
            _ = timeout(TICK, self.tail_is_due.notified()).await;
            let (now, positions) = (Instant::now(), self.live.read().positions.clone());
            if positions.end != seen.end {
                last_write = now;
            }
            if positions.start != seen.start || positions.is_empty() {
                tail_since = now;
            }
            seen = positions;
            match self.tick(now - tail_since >= TAIL_AGE_MAX, now - last_write >= IDLE_MAX).await {
                Ok(true) => failing = false,
                Ok(false) => return,
                Err(VolumeError::Log(LogError::Fenced)) => {
                    return self.retired.store(true, Ordering::Relaxed);
                }
                Err(error @ VolumeError::Log(LogError::SyncFailed(_))) => {
                    tracing::error!(volume = self.id.0, %error, "the volume has stopped");
                    while self.retire().await.is_err() {
                        sleep(TICK).await;
                    }
                    return;
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::error!(volume = self.id.0, %error, "cannot fold the volume's log");
                }
                Err(_) => {}
            }
        }
    }

    /// Returns whether there is anything left to tend.
    async fn tick(&self, tail_is_old: bool, is_idle: bool) -> Result<bool, VolumeError> {
        self.barrier().await?;
        // Whoever has it is publishing, and the next sync must not wait for that.
        let Ok(mut control) = self.control.try_lock() else { return Ok(true) };
        let close = is_idle || self.log.has_failed_segment();
        let crowded = 2 * self.context.backlog.bytes() >= self.context.limits.backlog_bytes_max;
        let due = tail_is_old || crowded || self.tail_bytes() >= self.tail_bytes_due();
        if close || due || control.has_unpublished() {
            tokio::select! {
                biased;
                frozen = self.freeze_locked(&mut control, close) => frozen?,
                // It may wait for a fold, while writers go on.
                never = self.keep_syncing() => match never {},
            }
        }
        let turn = self.log.turn().await;
        self.tended.store(turn.is_open(), Ordering::Relaxed);
        Ok(turn.is_open())
    }

    async fn keep_syncing(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            // The next tick meets a failure again.
            _ = self.barrier().await;
        }
    }
}
