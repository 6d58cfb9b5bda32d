//! Looking after an open segment: sending what has waited, and replacing replicas that have failed.
//!
//! The segment goes on under its own name, because completed writes that no quorum has yet already
//! have their extents in it.

use std::sync::Arc;
use std::time::Duration;

use coppice_log::LogError;
use coppice_log::store::{Listing, Permit};
use tokio::time::{Instant, sleep, timeout};

use super::Replication;
use super::state::{Admission, Slot, Standing, State};
use crate::COPIES;
use crate::protocol::Request;
use crate::reader::Replica;

const TICK: Duration = Duration::from_millis(100);
/// A segment that takes no append for this long is looked at only this often.
const IDLE: Duration = Duration::from_secs(5);
/// A flush fails, and may be tried again, after this long without progress.
const STALL: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

impl Replication {
    pub(super) async fn watch(self: Arc<Self>, listing: Option<Listing>) {
        let ended = self.until(|state| (state.is_closed || state.is_fenced).then_some(()));
        tokio::select! {
            biased;
            () = ended => {}
            () = self.keep_time() => {}
            () = self.keep_replicas(listing.as_ref()) => {}
        }
        // What a fenced writer holds will never be sent, and other volumes need the memory.
        self.state.send_modify(State::close);
    }

    async fn until_watched(&self) {
        self.until(|state| state.is_watched.then_some(())).await;
    }

    async fn keep_time(&self) {
        loop {
            self.until_watched().await;
            let (mut durable, mut last_progress) = (0, Instant::now());
            while self.state.borrow().is_watched {
                sleep(TICK).await;
                self.state.send_if_modified(|state| {
                    if std::mem::replace(&mut durable, state.durable) != state.durable {
                        last_progress = Instant::now();
                    }
                    let is_waiting = state.durable < state.length;
                    state.is_watched = is_waiting || last_progress.elapsed() < IDLE;
                    state.is_stalled = is_waiting && last_progress.elapsed() >= STALL;
                    state.want_all() || state.is_stalled
                });
            }
        }
    }

    async fn keep_replicas(self: &Arc<Self>, listing: Option<&Listing>) {
        loop {
            // Repair passes over open segments, and one may stay open for days.
            _ = timeout(IDLE, self.until_watched()).await;
            sleep(TICK).await;
            match self.add_replica(listing).await {
                Ok(()) => {}
                Err(LogError::Fenced) => self.state.send_modify(|state| state.is_fenced = true),
                Err(error) => {
                    tracing::debug!(%error, "could not replace a replica");
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    /// If a zone without a working replica has a node to take one, brings one there into the list.
    async fn add_replica(self: &Arc<Self>, listing: Option<&Listing>) -> Result<(), LogError> {
        let is_up = |replica: Replica| self.nodes.is_serving(replica.node);
        let working = self.state.borrow().working_zones(is_up);
        if working.len() >= COPIES || self.state.borrow().is_finishing {
            return Ok(());
        }
        let Some((node, zone)) = self.nodes.candidates(&self.zones, &working).into_iter().next()
        else {
            return Ok(());
        };
        let permit = match listing {
            Some(listing) => Some((listing, listing.permit().await?)),
            None => None,
        };
        let joiner = Replica { node, file: self.nodes.catalog.new_id().await? };
        let grant = self.nodes.call(node, Request::Create { file: joiner.file }).await?;
        let slot = Slot { standing: Standing::Joining, ..Slot::new(joiner, zone, grant) };
        self.state.send_modify(|state| state.slots.push(slot));
        self.start_sending(joiner);

        let (mut admission, mut synced, mut last_progress) = (Admission::Wait, 0, Instant::now());
        // What it lacks may be gone for good, if another host has taken over and moved it.
        while admission == Admission::Wait && last_progress.elapsed() < STALL {
            sleep(TICK / 10).await;
            self.state.send_modify(|state| admission = state.admit(joiner, &self.slack, is_up));
            let now = self.state.borrow().slot(joiner).map_or(0, |slot| slot.synced);
            if std::mem::replace(&mut synced, now) != now {
                last_progress = Instant::now();
            }
        }
        let unwanted = match admission {
            Admission::InPlaceOf(leaver) if self.relist(joiner, leaver, permit).await? => leaver,
            _ => Some(joiner),
        };
        self.state.send_modify(|state| state.end_relisting(joiner, unwanted, &self.slack));
        if let Some(Replica { node, file }) = unwanted {
            // If this fails the file is a stray.
            _ = self.nodes.call::<()>(node, Request::Remove { file }).await;
        }
        Ok(())
    }

    /// Tries until the catalog has given a definite answer.
    async fn relist(
        &self,
        joiner: Replica,
        leaver: Option<Replica>,
        permit: Option<(&Listing, Permit)>,
    ) -> Result<bool, LogError> {
        let Some((listing, permit)) = permit else { return Ok(true) };
        let listed: Vec<Replica> = self.state.borrow().listed().map(|slot| slot.replica).collect();
        let staying = listed.into_iter().filter(|replica| Some(*replica) != leaver);
        let placement: Vec<_> = staying.chain([joiner]).map(Replica::location).collect();
        loop {
            match listing.relist(&permit, &placement).await {
                outcome @ (Ok(_) | Err(LogError::Fenced)) => return outcome,
                Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
            }
        }
    }
}
