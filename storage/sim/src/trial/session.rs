//! A client on one attachment. It goes on for as long as its device does, takeover or not.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use coppice_device::{BlockDevice, DeviceError};
use coppice_engine::{Attachment, BlockVolume};
use coppice_log::{LOGS, SEGMENTS};
use coppice_volume::tables::{CLAIMS, Claim, VolumeId};
use futures::future::{AbortHandle, Abortable};

use super::Trial;
use crate::model::{History, Moment, Piece, SECTORS_PER_BLOCK, Stamp};
use crate::workload::io::{all_sectors, read, send};
use crate::world::cluster::Host;

/// What one owner did to a volume.
pub(super) struct Tenure {
    volume: VolumeId,
    /// `None` if it had lost the volume from the start.
    claim: Option<Claim>,
    pub history: RefCell<History>,
    /// Writes that completed before this were acknowledged as durable.
    pub durable: Cell<Moment>,
    /// What the next owner found.
    pub legacy: RefCell<Option<Vec<Stamp>>>,
    pub is_served: Cell<bool>,
    /// Someone has asked for that, and it may happen at any time.
    pub is_to_be_detached: Cell<bool>,
}

pub(super) struct Session {
    pub host: Host,
    pub attachment: Attachment,
    pub device: BlockVolume,
    pub tenure: Rc<Tenure>,
}

impl Tenure {
    pub fn new(volume: VolumeId, claim: Option<Claim>, stamps: Vec<Stamp>) -> Rc<Self> {
        Rc::new(Self {
            volume,
            claim,
            history: History::exactly(stamps).into(),
            durable: 0.into(),
            legacy: None.into(),
            is_served: false.into(),
            is_to_be_detached: false.into(),
        })
    }

    /// Checks that `shown` is a prefix of the writes that includes all before `since`.
    pub fn check_prefix(&self, since: Moment, shown: &[Stamp], what: &str) {
        if let Err(why) = self.history.borrow().explains(since..Moment::MAX, 0, shown) {
            panic!("{what}: {why}");
        }
    }
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Trial<'_> {
    pub(super) async fn claim(&self, volume: VolumeId) -> Option<Claim> {
        self.cluster.catalog_rows().get(&CLAIMS, &volume).await.expect("rows never fail")
    }

    pub(super) async fn still_owns(&self, tenure: &Tenure) -> bool {
        tenure.claim.is_some() && self.claim(tenure.volume).await == tenure.claim
    }

    pub(super) async fn serve(&self, session: Session) {
        let (client, stopped) = AbortHandle::new_pair();
        session.host.serve(&session.attachment, client);
        let requests = async {
            // A storm that outlasts these has the volume at rest.
            for _ in 0..self.dice.one_of([2, 8, 16]) {
                for _ in 0..self.dice.within(1..6) {
                    self.request(&session).await?;
                }
                self.pause(if self.is_calm.get() { 1 } else { self.dice.one_of([30, 1200]) }).await;
            }
            self.flush(&session).await
        };
        _ = Abortable::new(session.host.process.run(Box::pin(requests)), stopped).await;
        session.tenure.is_served.set(false);
    }

    async fn request(&self, session: &Session) -> Option<()> {
        match self.dice.within(0..10) {
            0..5 => self.write(session).await,
            5..8 => self.flush(session).await,
            _ => {
                let (began, sectors) = (self.tick(), self.some_sectors(&session.device, 8));
                let shown = read(&session.device, &sectors).await;
                let shown = self.judge("read", session, shown).await?;
                let history = session.tenure.history.borrow();
                let explained = history.explains(began..self.tick(), sectors.start, &shown);
                explained.map_err(|why| panic!("a read is wrong: {why}")).ok()
            }
        }
    }

    /// An owner's requests wait out every outage, and fail only with a disk.
    async fn judge<T>(
        &self,
        what: &'static str,
        session: &Session,
        outcome: Result<T, DeviceError>,
    ) -> Option<T> {
        let is_owner = self.still_owns(&session.tenure).await;
        self.note(format_args!("Host({}) on volume {}", session.host.index, session.tenure.volume));
        if let Err(error) = &outcome {
            self.note(format_args!("{error}"));
            assert!(!is_owner || self.has_disk_errors.get(), "an owner's {what} failed: {error}");
        }
        let group = match (is_owner, outcome.is_ok()) {
            (true, true) => "operations",
            (true, false) => "failed operations",
            (false, true) => "operations of the deposed",
            (false, false) => "failed operations of the deposed",
        };
        self.count(group, what);
        outcome.ok()
    }

    fn some_sectors(&self, device: &BlockVolume, blocks_max: u64) -> Range<u64> {
        let end = all_sectors(device).end;
        let (start, length) =
            (self.dice.within(0..end), self.dice.within(1..=blocks_max * SECTORS_PER_BLOCK));
        start..end.min(start + self.dice.one_of([1, length, length]))
    }

    pub(super) async fn write(&self, session: &Session) -> Option<()> {
        let sectors = self.some_sectors(&session.device, self.dice.one_of([1, 1, 4]));
        let stamp = if self.dice.one_in(12) { 0 } else { self.serial() };
        let (began, pieces) = (self.tick(), [Piece { sectors, stamp, has_gaps: false }]);
        self.note(format_args!("at {began} volume {} is sent {pieces:?}", session.tenure.volume));
        self.last_writer.set(session.host.index);
        session.tenure.history.borrow_mut().begin(began, &pieces);
        let outcome = send(&session.device, &pieces).await;
        session.tenure.history.borrow_mut().end(began, self.tick(), outcome.is_ok());
        self.judge("write", session, outcome).await
    }

    pub(super) async fn flush(&self, session: &Session) -> Option<()> {
        let (began, tenure) = (self.tick(), &session.tenure);
        self.judge("flush", session, session.device.flush().await).await?;
        tenure.durable.set(began);
        if let Some(legacy) = &*tenure.legacy.borrow() {
            tenure.check_prefix(began, legacy, "a deposed owner flushed what the next one lacks");
        }
        if self.still_owns(tenure).await {
            self.check_two_zones(tenure.volume).await;
        }
        Some(())
    }

    /// After a flush of the only client, all that was sent for the volume's log is in two zones.
    async fn check_two_zones(&self, volume: VolumeId) {
        let (cluster, catalog) = (self.cluster, self.cluster.catalog_rows());
        for (_, entry) in catalog.list_under(&LOGS, &volume.log()).await.expect("rows never fail") {
            let record = catalog.get(&SEGMENTS, &entry.segment).await.expect("rows never fail");
            let record = record.expect("a log's segments are listed");
            let sent = record.placement.iter().map(|at| cluster.network.sent_bytes(at.file));
            let bytes = sent.max().unwrap_or(0);
            let zones = BTreeSet::from_iter(record.placement.iter().filter_map(|at| {
                let node = cluster.holder(at)?;
                (node.disk.synced_bytes(at.file) >= bytes).then_some(node.zone)
            }));
            assert!(bytes == 0 || zones.len() >= 2, "{bytes} are flushed to {zones:?}: {record:?}");
        }
    }
}
