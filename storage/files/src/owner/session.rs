//! What the owner knows of one mount, and how it gives that mount orders.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use coppice_volume::VolumeError;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::FilesError;
use crate::protocol::{LEASE, Orders, POLL_TIME, Ticket, Watch};

/// A mount trusts its cache for this much less than the owner waits. It covers the age of the
/// owner's own claim, and clocks that run at different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(1500);
/// Even a mount whose lease is over gets this long to answer: the host may have been the silent one.
const GRACE: Duration = Duration::from_secs(2);
const GRACE_AFTER_EXIT: Duration = Duration::from_millis(200);
/// How long a call waits for the operations before it.
const TURN_TIME_MAX: Duration = Duration::from_secs(2);
/// Past this, a mount is taken to cache everything.
const LEASED_RANGES_MAX: usize = 4096;

/// What is stored of a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub ticket: Ticket,
    /// A branch or a restore inherits records that are not its own.
    pub volume_id: u64,
    pub lineage: u64,
    pub read_only: bool,
    pub is_exclusive: bool,
    pub place: String,
}

pub(super) struct Session {
    pub record: Record,
    standing: watch::Sender<Standing>,
}

pub(super) struct Standing {
    pub applied: u64,
    /// Streams that are being applied, for which the mount is not to blame.
    pub streams_at_work: usize,
    /// Why the last stream failed, if that was the host's fault.
    pub stream_fault: Option<VolumeError>,
    pub is_delegated: bool,
    pub is_ended: bool,
    pub expiry: Instant,
    pub has_exited: bool,
    /// Of the last orders that were given, sent, and carried out.
    serial: u64,
    sent: u64,
    obeyed: u64,
    /// The last operation that the mount had answered when it obeyed.
    answered: u64,
    /// The inodes that it may be caching.
    leased: RangeSet<u64>,
    /// By inode, the serial of the orders to forget it.
    revoked: BTreeMap<u64, u64>,
    last_revocation: u64,
    pub orphans: Vec<u64>,
    pub held: Vec<u64>,
}

impl Standing {
    pub fn lease(&mut self, inodes: Range<u64>) {
        let inodes = if self.leased.len() < LEASED_RANGES_MAX { inodes } else { 0..u64::MAX };
        self.leased.extend((!inodes.is_empty()).then_some(inodes));
    }
}

impl Session {
    /// Its first orders are those of a new tenure, on which a mount forgets all.
    pub fn new(record: Record, applied: u64) -> Self {
        let standing = Standing {
            applied,
            streams_at_work: 0,
            stream_fault: None,
            is_delegated: false,
            is_ended: false,
            expiry: Instant::now() + LEASE,
            has_exited: false,
            serial: 1,
            sent: 0,
            obeyed: 0,
            answered: 0,
            leased: RangeSet::new(),
            revoked: BTreeMap::new(),
            last_revocation: 1,
            orphans: Vec::new(),
            held: Vec::new(),
        };
        Self { record, standing: watch::Sender::new(standing) }
    }

    pub fn id(&self) -> u64 {
        self.record.ticket.session
    }

    pub fn look<T>(&self, look: impl FnOnce(&Standing) -> T) -> T {
        look(&self.standing.borrow())
    }

    pub fn update(&self, change: impl FnOnce(&mut Standing)) {
        self.standing.send_modify(change);
    }

    /// For a change that nobody waits for.
    pub fn note(&self, change: impl FnOnce(&mut Standing)) {
        self.standing.send_if_modified(|standing| {
            change(standing);
            false
        });
    }

    async fn until(&self, condition: impl Fn(&Standing) -> bool) {
        // The sender lives as long as `self`.
        _ = self.standing.subscribe().wait_for(|now| now.is_ended || condition(now)).await;
    }

    pub fn check(&self) -> Result<(), FilesError> {
        if self.look(|now| now.is_ended) { Err(FilesError::Fenced) } else { Ok(()) }
    }

    pub async fn await_turn(&self, after: u64) -> Result<(), FilesError> {
        if self.look(|now| now.applied < after) {
            let turn = timeout(TURN_TIME_MAX, self.until(|now| now.applied >= after));
            turn.await.map_err(|_| FilesError::OutOfTurn)?;
        }
        self.check()
    }

    /// Returns the serial of the new orders.
    pub fn order(&self, change: impl FnOnce(&mut Standing)) -> u64 {
        let mut serial = 0;
        self.update(|now| {
            change(now);
            now.serial += 1;
            serial = now.serial;
        });
        serial
    }

    /// Orders the mount to forget those of `inodes` that it may be caching. Returns orders that it
    /// has yet to obey, which may be earlier ones about the same inode.
    pub fn revoke(&self, inodes: impl Iterator<Item = u64>) -> Option<u64> {
        self.standing.send_if_modified(|now| {
            let before = now.serial;
            for inode in inodes {
                if now.leased.contains(&inode) {
                    if now.leased.len() < LEASED_RANGES_MAX {
                        now.leased.remove(inode..inode + 1);
                    }
                    (now.serial, now.last_revocation) = (before + 1, before + 1);
                    now.revoked.insert(inode, now.serial);
                }
            }
            now.serial > before
        });
        self.look(|now| (now.obeyed < now.last_revocation).then_some(now.last_revocation))
    }

    /// The inodes that the mount has yet to forget.
    pub fn revoked(&self) -> Vec<u64> {
        self.look(|now| now.revoked.keys().copied().collect())
    }

    /// Waits until the mount has obeyed, and all that it had answered by then is applied. False if
    /// it has been silent for a whole lease instead.
    pub async fn obeys(&self, serial: u64) -> bool {
        let grace = self.look(|now| if now.has_exited { GRACE_AFTER_EXIT } else { GRACE });
        let soonest = Instant::now() + grace;
        let deadline = || self.look(|now| now.expiry.max(soonest));
        while self.look(|now| now.obeyed < serial && !now.is_ended) {
            let expiry = self.look(|now| now.expiry);
            let news = self.until(|now| now.obeyed >= serial || now.expiry != expiry);
            if timeout_at(deadline(), news).await.is_err() && deadline() <= Instant::now() {
                return false;
            }
        }
        let answered = self.look(|now| now.answered);
        while let Some(applied) =
            self.look(|now| (now.applied < answered && !now.is_ended).then_some(now.applied))
        {
            let is_stuck = timeout(LEASE, self.until(|now| now.applied > applied)).await.is_err();
            if is_stuck && self.look(|now| now.streams_at_work == 0 && now.applied == applied) {
                return false;
            }
        }
        self.check().is_ok()
    }

    /// Takes the mount's answer, renews its lease, and waits for something to say. `watch` is `None`
    /// if it belongs to another tenure.
    pub async fn watch(&self, watch: Option<Watch>) -> Result<Orders, FilesError> {
        let (arrival, obeyed) = (Instant::now(), watch.as_ref().map_or(0, |watch| watch.obeyed));
        let mut was_short = false;
        self.update(|now| {
            if let Some(Watch { answered, held, .. }) =
                watch.filter(|_| (now.obeyed + 1..=now.sent).contains(&obeyed))
            {
                // A reader has nothing to stream, so nobody waits for what it claims to have.
                let answered = if self.record.read_only { 0 } else { answered };
                (now.obeyed, now.answered, now.held) = (obeyed, answered, held);
                now.revoked.retain(|_, serial| *serial > obeyed);
            }
            was_short = now.expiry < arrival + LEASE / 2;
            // A mount that does not obey must run out of time.
            if obeyed == now.sent && !now.is_ended {
                (now.expiry, now.has_exited) = (arrival + LEASE, false);
            }
        });
        if !was_short {
            _ = timeout(POLL_TIME, self.until(|now| now.serial > obeyed)).await;
        }
        let mut orders = Orders::default();
        self.note(|now| {
            now.sent = now.serial;
            (orders.serial, orders.applied, orders.is_delegated) =
                (now.serial, now.applied, now.is_delegated);
            orders.lease = now.expiry.duration_since(arrival).saturating_sub(LEASE_MARGIN);
            orders.revoked = now.revoked.keys().copied().collect();
            orders.orphans = now.orphans.clone();
        });
        self.check().map(|()| orders)
    }
}
