//! The writer of one replicated segment.
//!
//! An append is done once it is in this host's memory. One task for each replica sends what that
//! replica lacks, so a flush is one round trip and one sync, and a slow replica delays nobody.

mod checksums;
mod state;
mod watch;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_disk::{AppendDone, FileBuffer, Source};
use coppice_log::store::{Listing, SegmentWriter};
use coppice_log::{Location, LogError, ZoneSet};
use coppice_runtime::Reservation;
use tokio::time::{sleep, timeout};

use crate::BATCH_BYTES_MAX;
use crate::nodes::{CallError, Nodes, unavailable};
use crate::protocol::{Refusal, Request};
use crate::reader::{Replica, Span, gather, total_bytes};
pub(crate) use state::{Slack, Slot};
use state::{Standing, State};

const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How long sealing waits for a third replica that is up, to spare a repair.
const LAGGARD_GRACE: Duration = Duration::from_millis(500);
/// A smaller buffer is mostly padding, so its bytes are copied out.
const KEPT_BUFFER_BYTES_MIN: usize = 64 << 10;

/// Shared by the writer, its tasks and the segment's readers on this host.
pub(crate) struct Replication {
    nodes: Arc<Nodes>,
    slack: Slack,
    zones: ZoneSet,
    state: tokio::sync::watch::Sender<State>,
}

/// Ends the tasks when it is dropped.
pub(crate) struct ReplicatedWriter(pub Arc<Replication>);

impl ReplicatedWriter {
    pub fn start(
        nodes: Arc<Nodes>,
        slack: Slack,
        zones: ZoneSet,
        slots: Vec<Slot>,
        listing: Option<Listing>,
    ) -> Self {
        let replicas: Vec<Replica> = slots.iter().map(|slot| slot.replica).collect();
        let shared = Arc::new(Replication {
            nodes,
            slack,
            zones,
            state: tokio::sync::watch::Sender::new(State::new(slots)),
        });
        replicas.into_iter().for_each(|replica| shared.start_sending(replica));
        shared.nodes.runtime.spawn(shared.clone().watch(listing));
        Self(shared)
    }
}

impl Drop for ReplicatedWriter {
    fn drop(&mut self) {
        self.0.state.send_modify(State::close);
    }
}

impl Replication {
    /// Waits until `look` finds something in the state.
    async fn until<T>(&self, mut look: impl FnMut(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // The sender lives as long as `self`.
            _ = changes.changed().await;
        }
    }

    fn start_sending(self: &Arc<Self>, replica: Replica) {
        let shared = self.clone();
        self.nodes.runtime.spawn(async move { while shared.send_next(replica).await {} });
    }

    /// Returns whether the replica still takes appends.
    async fn send_next(&self, replica: Replica) -> bool {
        let work = |state: &State| {
            let slot = state.slot(replica).filter(|slot| slot.takes_appends());
            let Some(slot) = slot.filter(|_| !state.is_closed && !state.is_fenced) else {
                return Some(None);
            };
            let batch = slot.synced..state.length.min(slot.synced + BATCH_BYTES_MAX);
            (slot.synced < state.wanted).then_some(Some((slot.grant, batch)))
        };
        let Some((grant, batch)) = self.until(work).await else { return false };
        let body = match self.nodes.is_up(replica.node) {
            true => self.read_to_send(&batch).await,
            false => None,
        };
        let Some(body) = body else {
            sleep(RETRY_INTERVAL).await;
            return true;
        };
        let end = batch.start + total_bytes(&body) as u32;
        let request = Request::Append { file: replica.file, grant, offset: batch.start };
        match self.nodes.call_with_body::<u64>(replica.node, request, body).await {
            Ok((available_bytes, _)) => {
                self.change_slot(replica, |slot| slot.synced = end);
                self.nodes
                    .update(replica.node, |known| known.available_bytes = Some(available_bytes));
            }
            Err(CallError::Unreachable(_)) => sleep(RETRY_INTERVAL).await,
            Err(CallError::Refused(_, Refusal::Fenced)) => {
                self.state.send_modify(|state| state.is_fenced = true)
            }
            Err(error) => {
                tracing::warn!(file = replica.file, %error, "a replica has stopped");
                self.change_slot(replica, Slot::stop);
            }
        }
        true
    }

    /// The front of `batch`, from memory or else from a replica that has it undamaged.
    async fn read_to_send(&self, batch: &Range<u32>) -> Option<Vec<Bytes>> {
        let (checksums, (sent, recent), holders) = {
            let state = self.state.borrow();
            let (sent, recent) = state.split(batch.clone());
            if sent.is_empty() {
                return Some(recent);
            }
            let checksums = state.checksums.around(batch);
            let parts = state.split(checksums.range());
            let holders = state.holders(parts.0.end);
            (checksums, parts, holders)
        };
        let span =
            Span { offset: sent.start.into(), length: sent.len() as u32, source: Source::Cache };
        for holder in self.nodes.by_nearness(holders) {
            let Ok(pieces) = self.nodes.read(&[holder], span, true).await else { continue };
            let bytes = Bytes::from([pieces, recent.clone()].concat().concat());
            let end = checksums.good_until(&bytes).min(batch.end);
            if end > batch.start {
                let good = (batch.start - sent.start) as usize..(end - sent.start) as usize;
                return Some(vec![bytes.slice(good)]);
            }
        }
        None
    }

    fn change_slot(&self, replica: Replica, change: impl FnOnce(&mut Slot)) {
        self.state.send_modify(|state| state.change_slot(replica, &self.slack, change));
    }

    /// Whether it writes, or wrote, this very file.
    pub fn has_written(&self, replica: Replica) -> bool {
        self.state.borrow().slot(replica).is_some()
    }

    pub fn read_now(&self, offset: u32, buffer: &mut [u8]) -> bool {
        let (_, pieces) = self.state.borrow().split(offset..offset + buffer.len() as u32);
        let is_whole = total_bytes(&pieces) == buffer.len();
        is_whole.then(|| gather(&pieces, buffer)).is_some()
    }

    /// From memory as far as it reaches, and before that from a replica. Short at the segment's end.
    pub async fn read(&self, range: Range<u32>) -> io::Result<Vec<Bytes>> {
        let (sent, recent) = self.state.borrow().split(range);
        if sent.is_empty() {
            return Ok(recent);
        }
        let holders = self.state.borrow().holders(sent.end);
        let span =
            Span { offset: sent.start.into(), length: sent.len() as u32, source: Source::Cache };
        let mut pieces = self.nodes.read(&self.nodes.by_nearness(holders), span, true).await?;
        pieces.extend(recent);
        Ok(pieces)
    }
}

#[async_trait]
impl SegmentWriter for ReplicatedWriter {
    fn append(self: Arc<Self>, buffer: FileBuffer, queued: Reservation, done: AppendDone) {
        let is_small = buffer.len() < KEPT_BUFFER_BYTES_MIN;
        let bytes =
            if is_small { Bytes::copy_from_slice(&buffer) } else { Bytes::from_owner(buffer) };
        self.0.state.send_if_modified(|state| {
            let was_watched = std::mem::replace(&mut state.is_watched, true);
            // A fenced writer's next sync fails, and until then it must not fill the queue.
            !state.is_fenced && state.append(bytes, queued, &self.0.slack) | !was_watched
        });
        let is_fenced = self.0.state.borrow().is_fenced;
        done(if is_fenced { Err(io::Error::other(LogError::Fenced)) } else { Ok(()) });
    }

    async fn sync(self: Arc<Self>) -> Result<(), LogError> {
        let mut wanted = 0;
        self.0.state.send_if_modified(|state| {
            wanted = state.length;
            state.want_all()
        });
        let outcome = |state: &State| match state {
            State { is_fenced: true, .. } => Some(Err(LogError::Fenced)),
            State { durable, .. } if *durable >= wanted => Some(Ok(())),
            State { is_stalled: true, .. } => {
                Some(Err(unavailable("fewer than two zones take writes").into()))
            }
            _ => None,
        };
        self.0.until(outcome).await
    }

    fn placement(&self) -> Vec<Location> {
        self.0.state.borrow().listed().map(|slot| slot.replica.location()).collect()
    }

    async fn finish(self: Arc<Self>) -> Result<Vec<Location>, LogError> {
        let shared = &self.0;
        shared.state.send_modify(|state| state.is_finishing = true);
        let all_have_it = |state: &State| {
            let lags = |slot: &Slot| {
                slot.standing == Standing::Voting
                    && slot.synced < state.length
                    && shared.nodes.is_up(slot.replica.node)
            };
            (state.is_closed || !state.is_relisting && !state.slots.iter().any(lags)).then_some(())
        };
        _ = timeout(LAGGARD_GRACE, shared.until(all_have_it)).await;
        let mut complete = Err(unavailable("a replica is still being replaced").into());
        shared.state.send_modify(|state| {
            if !state.is_relisting {
                state.close();
                let whole = state.listed().filter(|slot| slot.synced == state.length);
                complete = Ok(whole.map(|slot| slot.replica.location()).collect());
            }
        });
        complete
    }
}
