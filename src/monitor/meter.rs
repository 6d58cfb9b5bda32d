//! Requests, by front end and operation.

use std::collections::BTreeMap;
use std::time::Instant;

use coppice_runtime::Tally;
use parking_lot::RwLock;
use prometheus::core::Metric;
use prometheus::{Histogram, HistogramOpts};

use super::Page;

const BOUNDS_SECONDS: [f64; 18] = [
    5e-6, 2e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0,
    2.5, 10.0, 60.0,
];

/// The labels are `'static`, so no client can make this grow without bound.
static METERS: RwLock<BTreeMap<[&str; 2], &Meter>> = RwLock::new(BTreeMap::new());

pub struct Meter {
    requests: Tally,
    errors: Tally,
    bytes: Tally,
    seconds: Histogram,
}

/// A request that has been counted. If it is dropped, it is neither timed nor an error.
pub struct Begun {
    meter: &'static Meter,
    count: usize,
    start: Option<Instant>,
}

impl Meter {
    pub fn of(front_end: &'static str, operation: &'static str) -> &'static Self {
        let known = METERS.read().get(&[front_end, operation]).copied();
        let new = || &*Box::leak(Box::new(Self::new()));
        known.unwrap_or_else(|| METERS.write().entry([front_end, operation]).or_insert_with(new))
    }

    #[expect(clippy::expect_used, reason = "the options are constant")]
    fn new() -> Self {
        let options = HistogramOpts::new("seconds", "seconds").buckets(BOUNDS_SECONDS.into());
        let seconds = Histogram::with_opts(options).expect("the bounds ascend");
        let [requests, errors, bytes] = Default::default();
        Self { requests, errors, bytes, seconds }
    }

    pub fn begin(&'static self) -> Begun {
        self.begin_batch(1)
    }

    /// Requests that succeed or fail together, and are timed as one.
    pub fn begin_batch(&'static self, count: usize) -> Begun {
        self.requests.add(count as u64);
        Begun { meter: self, count, start: Some(Instant::now()) }
    }

    /// For requests so quick that two readings of the clock would show.
    #[inline]
    pub fn begin_timing_one_in<const COUNT: u64>(&'static self) -> Begun {
        let start = self.requests.add(1).is_multiple_of(COUNT).then(Instant::now);
        Begun { meter: self, count: 1, start }
    }
}

impl Begun {
    #[inline]
    pub fn end(self, is_error: bool, bytes: usize) {
        if let Some(start) = self.start {
            self.meter.seconds.observe(start.elapsed().as_secs_f64());
        }
        if is_error {
            self.meter.errors.add(self.count as u64);
        } else {
            self.meter.bytes.add(bytes as u64);
        }
    }
}

pub fn describe(page: &mut Page) {
    let meters = METERS.read().clone();
    for ([front_end, operation], meter) in meters {
        let labels = [("front_end", front_end), ("operation", operation)];
        page.counter("coppice_requests_total", "Requests begun.")
            .labelled(&labels, meter.requests.total());
        page.counter("coppice_request_errors_total", "Requests that failed.")
            .labelled(&labels, meter.errors.total());
        page.counter("coppice_request_bytes_total", "Data in the requests that succeeded.")
            .labelled(&labels, meter.bytes.total());
        page.histogram("coppice_request_duration_seconds", "Of block reads, a sample.")
            .distribution(&labels, meter.seconds.metric().get_histogram().clone());
    }
}
