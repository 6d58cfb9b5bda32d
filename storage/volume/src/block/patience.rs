use std::time::Duration;

use crate::VolumeError;
use crate::context::Context;

const PAUSE: Duration = Duration::from_millis(100);

/// Sits out an outage of nodes, catalog or cold store: a guest survives a stall, but not an error.
pub(super) struct Patience<'a> {
    context: &'a Context,
    first_failure: Option<tokio::time::Instant>,
}

impl<'a> Patience<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, first_failure: None }
    }

    /// Returns when it is time to try again, or fails with `error` if that is no use.
    pub async fn sit_out(&mut self, error: VolumeError) -> Result<(), VolumeError> {
        let waited = self.first_failure.get_or_insert_with(tokio::time::Instant::now).elapsed();
        if !error.is_transient() || waited >= self.context.limits.outage_max {
            return Err(error);
        }
        // The caller's thread may have no timers.
        self.context.runtime().complete(async { tokio::time::sleep(PAUSE).await }).await;
        Ok(())
    }
}
