//! What the writer of a replicated segment knows. It does no I/O.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use coppice_runtime::{Budget, Reservation};

use super::checksums::Checksums;
use crate::protocol::Grant;
use crate::reader::Replica;
use crate::{COPIES, QUORUM};

/// Appends wait for a flush up to this size, so that a write and its flush are one request.
const UNSENT_BYTES_MAX: u32 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// In the catalog's list, and taking appends. Only these count towards a quorum.
    Voting,
    /// Catching up, and not known to be in the list.
    Joining,
    /// It refused an append while it was joining.
    Failed,
    /// Possibly in the list, and taking no more.
    Stopped,
}

pub(crate) struct Slot {
    pub replica: Replica,
    pub(super) zone: String,
    pub(super) grant: Grant,
    pub(super) synced: u32,
    pub(super) standing: Standing,
}

impl Slot {
    pub fn new(replica: Replica, zone: String, grant: Grant) -> Self {
        Self { replica, zone, grant, synced: 0, standing: Standing::Voting }
    }

    pub(super) fn takes_appends(&self) -> bool {
        matches!(self.standing, Standing::Voting | Standing::Joining)
    }

    pub(super) fn stop(&mut self) {
        self.standing = match self.standing {
            Standing::Voting | Standing::Stopped => Standing::Stopped,
            Standing::Joining | Standing::Failed => Standing::Failed,
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Wait,
    GiveUp,
    /// The joiner may be listed, in the place of this replica or beside the others.
    InPlaceOf(Option<Replica>),
}

struct Chunk {
    offset: u32,
    bytes: Bytes,
    _memory: Reservation,
}

impl Chunk {
    fn end(&self) -> u32 {
        self.offset + self.bytes.len() as u32
    }
}

/// Host-wide budgets for the two kinds of bytes that nobody is waiting for.
#[derive(Clone)]
pub(crate) struct Slack {
    /// Held back until a flush. Less than the queue, which they must never fill.
    pub unsent: Budget,
    /// Durable, and kept for a replica that lags. Past this it catches up from the other replicas.
    pub lagging: Budget,
}

#[derive(Default)]
pub(super) struct State {
    pub length: u32,
    /// Replicas are sent what there is until they have this much.
    pub wanted: u32,
    pub durable: u32,
    /// No two that are listed share a zone.
    pub slots: Vec<Slot>,
    /// Contiguous up to `length`, from at or before `durable`.
    backlog: VecDeque<Chunk>,
    /// How many chunks at the front are durable, and paid for by the budget for lagging.
    lagging_count: usize,
    unsent: Vec<Reservation>,
    pub checksums: Checksums,
    pub is_fenced: bool,
    /// No quorum has made progress for a long time.
    pub is_stalled: bool,
    pub is_watched: bool,
    /// The catalog's list may be either of two.
    pub is_relisting: bool,
    pub is_finishing: bool,
    pub is_closed: bool,
}

impl State {
    pub fn new(slots: Vec<Slot>) -> Self {
        Self { slots, ..Self::default() }
    }

    /// Returns whether there is now something to send.
    pub fn append(&mut self, bytes: Bytes, memory: Reservation, slack: &Slack) -> bool {
        self.checksums.append(&bytes);
        let chunk = Chunk { offset: self.length, bytes, _memory: memory };
        self.length = chunk.end();
        let may_wait = self.length - self.wanted < UNSENT_BYTES_MAX;
        let held = may_wait.then(|| slack.unsent.try_reserve(chunk.bytes.len())).flatten();
        self.backlog.push_back(chunk);
        match held {
            Some(held) => self.unsent.push(held),
            None => return self.want_all(),
        }
        false
    }

    /// Returns whether that is more than before.
    pub fn want_all(&mut self) -> bool {
        self.unsent.clear();
        std::mem::replace(&mut self.wanted, self.length) < self.length
    }

    pub fn slot(&self, replica: Replica) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.replica == replica)
    }

    pub fn change_slot(&mut self, replica: Replica, slack: &Slack, change: impl FnOnce(&mut Slot)) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.replica == replica) {
            change(slot);
        }
        let voting = self.slots.iter().filter(|slot| slot.standing == Standing::Voting);
        let mut synced: Vec<u32> = voting.map(|slot| slot.synced).collect();
        synced.sort_unstable();
        if let Some(&agreed) =
            synced.iter().nth_back(QUORUM - 1).filter(|agreed| **agreed > self.durable)
        {
            (self.durable, self.is_stalled) = (agreed, false);
        }
        self.trim(synced.first().copied().unwrap_or(0), slack);
    }

    /// Frees the queue of what is durable.
    fn trim(&mut self, slowest: u32, slack: &Slack) {
        let mut unwanted =
            self.backlog.partition_point(|chunk| chunk.end() <= slowest.min(self.durable));
        let durable_count = self.backlog.partition_point(|chunk| chunk.end() <= self.durable);
        for index in self.lagging_count.max(unwanted)..durable_count {
            match slack.lagging.try_reserve(self.backlog[index].bytes.len()) {
                Some(memory) => self.backlog[index]._memory = memory,
                None => unwanted = durable_count,
            }
        }
        self.backlog.drain(..unwanted);
        self.lagging_count = durable_count - unwanted;
    }

    pub fn close(&mut self) {
        (self.is_closed, self.lagging_count) = (true, 0);
        self.unsent.clear();
        self.backlog.clear();
    }

    /// The part of `range` that is no longer in memory, and the rest of it up to the segment's end.
    pub fn split(&self, range: Range<u32>) -> (Range<u32>, Vec<Bytes>) {
        let memory_start = self.backlog.front().map_or(self.length, |chunk| chunk.offset);
        let first = self.backlog.partition_point(|chunk| chunk.end() <= range.start);
        let chunks = self.backlog.range(first..).take_while(|chunk| chunk.offset < range.end);
        let slice = |chunk: &Chunk| {
            let (start, end) = (range.start.max(chunk.offset), range.end.min(chunk.end()));
            chunk.bytes.slice((start - chunk.offset) as usize..(end - chunk.offset) as usize)
        };
        (range.start..range.end.min(memory_start), chunks.map(slice).collect())
    }

    /// The replicas that have synced up to `end`, joining or not.
    pub fn holders(&self, end: u32) -> Vec<Replica> {
        self.slots.iter().filter(|slot| slot.synced >= end).map(|slot| slot.replica).collect()
    }

    pub fn listed(&self) -> impl Iterator<Item = &Slot> {
        self.slots
            .iter()
            .filter(|slot| matches!(slot.standing, Standing::Voting | Standing::Stopped))
    }

    /// The zones that have a voting replica for which `is_up` holds.
    pub fn working_zones(&self, is_up: impl Fn(Replica) -> bool) -> BTreeSet<String> {
        let working = self
            .slots
            .iter()
            .filter(|slot| slot.standing == Standing::Voting && is_up(slot.replica));
        working.map(|slot| slot.zone.clone()).collect()
    }

    /// Lets `joiner` be listed once it has all that became durable by the vote of the replica that it
    /// replaces. That one votes no more, so whichever list the catalog has holds every quorum.
    pub fn admit(
        &mut self,
        joiner: Replica,
        slack: &Slack,
        is_up: impl Fn(Replica) -> bool,
    ) -> Admission {
        let works = |slot: &Slot| slot.standing == Standing::Voting && is_up(slot.replica);
        let slot = self.slot(joiner).filter(|slot| slot.standing == Standing::Joining);
        let Some(slot) = slot.filter(|_| is_up(joiner) && !self.is_finishing) else {
            return Admission::GiveUp;
        };
        let leaver = match self.listed().find(|other| other.zone == slot.zone) {
            None if self.listed().count() < COPIES => None,
            neighbour => match neighbour.or(self.listed().find(|other| !works(other))) {
                Some(leaver) if !works(leaver) => Some(leaver),
                _ => return Admission::GiveUp,
            },
        };
        if leaver.is_some_and(|leaver| slot.synced < leaver.synced.min(self.durable)) {
            return Admission::Wait;
        }
        let leaver = leaver.map(|leaver| leaver.replica);
        self.is_relisting = true;
        if let Some(leaver) = leaver {
            self.change_slot(leaver, slack, Slot::stop);
        }
        Admission::InPlaceOf(leaver)
    }

    /// Forgets the replica that the catalog does not list, which may be the joiner.
    pub fn end_relisting(&mut self, joiner: Replica, unlisted: Option<Replica>, slack: &Slack) {
        self.is_relisting = false;
        self.slots.retain(|slot| Some(slot.replica) != unlisted);
        self.change_slot(joiner, slack, |slot| {
            slot.standing = if slot.takes_appends() { Standing::Voting } else { Standing::Stopped };
        });
    }
}
