//! Loads over vhost-user, from user space, so that no emulation is timed.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow};
use coppice_vhost_client::{Client, Options, Request};
use rand::rngs::StdRng;
use rand::seq::index;
use rand::{RngExt, SeedableRng};

use crate::bench::quantile;
use crate::blocks::load::{Load, Sample};

/// One queue, whose buffers hold random data.
pub struct Driver {
    client: Client,
    depth: usize,
}

/// Microseconds for each read, each write and each other request.
type Latencies = [Vec<f32>; 3];

impl Driver {
    pub fn connect(socket: &Path, depth: u64, buffer_bytes: u64) -> Result<Self> {
        let (depth, buffer_bytes) = (depth as usize, buffer_bytes as usize);
        let options = Options { depth, buffer_bytes, ..Options::default() };
        let mut client = Client::connect(socket, options)?;
        let mut data = vec![0u8; buffer_bytes];
        for slot in 0..depth {
            rand::fill(&mut data[..]);
            client.queues[0].fill_buffer(slot, &data)?;
        }
        Ok(Self { client, depth })
    }

    /// Keeps the queue full until all of `requests` have succeeded.
    pub fn run(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Latencies> {
        let (queue, mut requests) = (&mut self.client.queues[0], requests.into_iter().fuse());
        let mut free_slots: Vec<usize> = (0..self.depth).collect();
        let mut started = vec![(0, Instant::now()); self.depth];
        let mut latencies = Latencies::default();
        loop {
            while let Some(&slot) = free_slots.last()
                && let Some(request) = requests.next()
            {
                let kind = match request {
                    Request::Read { .. } => 0,
                    Request::Write { .. } => 1,
                    _ => 2,
                };
                started[slot] = (kind, Instant::now());
                queue.submit(slot, request)?;
                free_slots.pop();
            }
            if free_slots.len() == self.depth {
                return Ok(latencies);
            }
            for completion in queue.wait()? {
                completion.status.check()?;
                let (kind, start) = started[completion.slot];
                latencies[kind].push(start.elapsed().as_secs_f32() * 1e6);
                free_slots.push(completion.slot);
            }
        }
    }

    /// [`run`](Self::run), and then a flush.
    pub fn run_durably(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Latencies> {
        let latencies = self.run(requests)?;
        self.run([Request::Flush])?;
        Ok(latencies)
    }
}

pub fn run(sockets: &[PathBuf], load: Load) -> Result<Sample> {
    let mut jobs = Vec::new();
    for (socket, number) in sockets.iter().zip(0..) {
        let driver = Driver::connect(socket, load.depth, load.block_bytes)?;
        jobs.push((driver, requests(Load { seed: load.seed << 16 | number, ..load })));
    }
    let run = if load.read_percent < 100 { Driver::run_durably } else { Driver::run };
    let start = Instant::now();
    let latencies = std::thread::scope(|scope| {
        let threads: Vec<_> = (jobs.iter_mut())
            .map(|(driver, requests)| scope.spawn(move || run(driver, std::mem::take(requests))))
            .collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|it| it.map_err(|_| anyhow!("a client panicked"))?).collect::<Result<Vec<_>>>()
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let of_kind = |kind: usize| latencies.iter().flat_map(move |job| &job[kind]);
    let p99s = (0..3).map(|kind| quantile(of_kind(kind).map(|&time| time.into()), 0.99));
    Ok(Sample {
        requests_per_second: (load.requests * sockets.len() as u64) as f64 / seconds,
        p99_microseconds: p99s.fold(0.0, f64::max),
    })
}

/// All of a load but its last flush.
pub fn requests(load: Load) -> Vec<Request> {
    let mut random = StdRng::seed_from_u64(load.seed);
    let span_blocks = (load.span_bytes / load.block_bytes) as usize;
    let distinct = span_blocks.min(load.requests as usize);
    let blocks = match load.is_random {
        true => index::sample(&mut random, span_blocks, distinct).into_vec(),
        false => (0..distinct).collect(),
    };
    let (mut requests, mut writes) = (Vec::new(), 0u64);
    for &block in blocks.iter().cycle().take(load.requests as usize) {
        let (offset, length) = (block as u64 * load.block_bytes, load.block_bytes as usize);
        if random.random_ratio(load.read_percent, 100) {
            requests.push(Request::Read { offset, length });
            continue;
        }
        requests.push(Request::Write { offset, length });
        writes += 1;
        if writes.is_multiple_of(load.flush_period) {
            requests.push(Request::Flush);
        }
    }
    requests
}
