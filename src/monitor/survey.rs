//! Figures that take work or another machine to find.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// After this a scrape makes do with the last figures.
const WAIT_MAX: Duration = Duration::from_millis(500);
/// However often it is scraped, a host rests this many times as long as a survey took.
const REST_FACTOR: u32 = 100;
const REST_MAX: Duration = Duration::from_secs(30);

pub struct Survey<T> {
    /// When the next may begin. It is locked while one runs.
    due: Arc<tokio::sync::Mutex<Instant>>,
    last: Arc<Mutex<Option<(T, Instant)>>>,
}

impl<T: Clone + Send + 'static> Survey<T> {
    pub fn new() -> Self {
        Self { due: Arc::new(Instant::now().into()), last: Arc::default() }
    }

    /// The newest figures and their age. `find` runs only if it is time for new ones.
    pub async fn latest(
        &self,
        find: impl Future<Output = Option<T>> + Send + 'static,
    ) -> Option<(T, Duration)> {
        let turn = self.due.clone().try_lock_owned().ok();
        if let Some(mut due) = turn.filter(|due| **due <= Instant::now()) {
            let (last, start) = (self.last.clone(), Instant::now());
            let survey = tokio::spawn(async move {
                if let Some(found) = find.await {
                    *last.lock() = Some((found, start));
                    *due = Instant::now() + (start.elapsed() * REST_FACTOR).min(REST_MAX);
                }
            });
            _ = timeout(WAIT_MAX, survey).await;
        }
        self.last.lock().clone().map(|(found, time)| (found, time.elapsed()))
    }
}
