use std::sync::Arc;

use bytes::Bytes;
pub use coppice_log::Priority;
use coppice_log::record::DESCRIPTION_BYTES_MAX;
use coppice_log::{CHUNK_BYTES, PAYLOAD_BYTES_MAX, Turn};
use coppice_tree::Entry;

use super::{Change, Changes, Edit, Found, Item, Key, KeyedVolume, Lookup, Place, Source};
use crate::VolumeError;
use crate::backlog::Edits;
use crate::head::Head;

pub const RUN_BYTES_MAX: usize = PAYLOAD_BYTES_MAX;
/// No less than a change takes in a description, beside its names and value.
const EDIT_BYTES_MAX: usize = 56;
const PAGE_BYTES: u64 = CHUNK_BYTES as u64;
/// A write that would leave more runs than this beside it in one page takes them in.
const NEIGHBOURS_MAX: usize = 2;
/// Only the nearest are taken in, so that a write's cost is bounded.
const NEIGHBOURS_TAKEN_MAX: usize = 64;

/// The sole right to change a volume. It sees its own transactions, and packs them into records.
///
/// After an error, a prefix of the staged transactions has been applied.
pub struct Writer<'a> {
    volume: &'a KeyedVolume,
    head: &'a Arc<Head>,
    turn: Turn<'a>,
    priority: Priority,
    staged: Changes,
    staged_bytes: usize,
}

impl KeyedVolume {
    /// Its holder must be polled to its end, and must not hold a view.
    pub async fn writer(&self, priority: Priority) -> Result<Writer<'_>, VolumeError> {
        let head = self.backing.writable_head().ok_or(VolumeError::Frozen)?;
        let turn = head.admit_writer().await?;
        turn.drain().await;
        Ok(Writer {
            volume: self,
            head,
            turn,
            priority,
            staged: Changes::default(),
            staged_bytes: 0,
        })
    }
}

impl Source for Writer<'_> {
    type Error = VolumeError;

    fn resolve(
        &self,
        mut lookup: Lookup,
    ) -> impl Future<Output = Result<Found, VolumeError>> + Send {
        lookup.consult(&self.staged);
        self.volume.resolve(lookup)
    }
}

fn in_memory(change: &Change) -> Option<(&Key, &Bytes)> {
    let Change::Put(item) = change else { return None };
    if let Place::Memory(bytes) = item.place()? { Some((&item.key, bytes)) } else { None }
}

/// `None` if no record could hold it.
fn description_bytes(change: &Change) -> Option<usize> {
    Some(
        EDIT_BYTES_MAX
            + match change {
                Change::Put(item) if item.is_storable() => item.key.name.len() + item.value().len(),
                Change::Put(_) => {
                    in_memory(change).filter(|(_, run)| run.len() <= RUN_BYTES_MAX).map(|_| 0)?
                }
                Change::Clear(keys) => {
                    let is_sound = keys.start.is_bound() && keys.end.is_bound();
                    is_sound.then_some(keys.start.name.len() + keys.end.name.len())?
                }
            },
    )
}

/// What a change may add to earlier ones: it cuts one in two, and its bounds become theirs.
fn cutting_bytes(change: &Change) -> usize {
    let keys = change.keys();
    EDIT_BYTES_MAX + keys.start.name.len() + keys.end.name.len()
}

impl Writer<'_> {
    /// Adds one transaction, which will be applied whole or not at all. The runs that it shares
    /// must have been read through this writer.
    pub async fn stage(&mut self, mut changes: Changes) -> Result<(), VolumeError> {
        let room = DESCRIPTION_BYTES_MAX - EDIT_BYTES_MAX;
        let bytes = changes.changes().map(description_bytes).sum::<Option<usize>>();
        let mut runs = changes.changes().filter_map(in_memory);
        let (run, second) = (runs.next().map(|(key, run)| (key.clone(), run.clone())), runs.next());
        let bytes = bytes.filter(|bytes| *bytes <= room && second.is_none());
        let bytes = bytes.ok_or(VolumeError::ChangeTooLarge)?;
        drop(runs);
        let cutting: usize = changes.changes().map(cutting_bytes).sum();
        if self.staged_bytes + bytes + cutting > room {
            self.commit().await?;
        }
        if let Some((key, run)) = &run
            && let Some(wider) = self.with_slivers(&changes, key, run).await?
        {
            changes.apply(Change::Put(wider));
        }
        if self.staged.is_empty() {
            self.staged = changes;
        } else {
            changes.into_changes().for_each(|change| self.staged.apply(change));
            self.staged_bytes += cutting;
        }
        self.staged_bytes += bytes;
        // A record has one payload.
        if run.is_some() { self.commit().await } else { Ok(()) }
    }

    /// Returns when views see all that was staged. It is durable after the next barrier.
    pub async fn commit(&mut self) -> Result<(), VolumeError> {
        let description_bytes = std::mem::take(&mut self.staged_bytes);
        let (mut edits, mut payload, mut copied_bytes) = (Vec::new(), Bytes::new(), 0);
        for change in std::mem::take(&mut self.staged).into_changes() {
            edits.push(match (in_memory(&change), &change) {
                (Some((key, run)), _) => {
                    payload = run.clone();
                    Edit::Write { object: key.object, offset: key.number }
                }
                (None, Change::Put(item)) => {
                    // A copy has no payload, but counts against the limit on space in full.
                    if let Some(Place::Stored { .. }) = item.place() {
                        copied_bytes += item.bytes().end - item.key.number;
                    }
                    Edit::Put(item.pack(None))
                }
                (None, Change::Clear(keys)) => Edit::Clear(keys.clone()),
            });
        }
        if !edits.is_empty() {
            self.volume
                .account
                .note_written((description_bytes + payload.len()) as u64 + copied_bytes);
            let _moving = self.volume.stillness.write().await;
            let (edits, payload) = (Edits::Items(edits), [&payload[..]]);
            self.head.append(&mut self.turn, edits, &payload, self.priority).await?.wait().await?;
        }
        Ok(())
    }

    /// A run widened over the slivers that small writes have left in its first and last page. Each
    /// of those would cost a read of its own, and keep a whole chunk alive.
    async fn with_slivers(
        &self,
        changes: &Changes,
        key: &Key,
        run: &Bytes,
    ) -> Result<Option<Item>, VolumeError> {
        let (start, end) = (key.number, key.number + run.len() as u64);
        let sides = [
            start - start % PAGE_BYTES..start,
            end..end.saturating_add(end.wrapping_neg() % PAGE_BYTES),
        ];
        loop {
            let (mark, mut taken) = (self.volume.mark(), [Vec::new(), Vec::new()]);
            for (side, (bytes, taken)) in sides.iter().zip(&mut taken).enumerate() {
                let mut lookup = Lookup::new(Key::of_bytes(key.object, bytes.clone()));
                lookup.consult(changes);
                *taken =
                    touching(self.resolve(lookup).await?.entries.into_vec(), side == 0, start, end);
            }
            let [before, after] = taken;
            let (run_index, slivers) = (before.len(), [before, after].concat());
            let added: u64 = slivers.iter().map(|item| item.bytes().end - item.key.number).sum();
            if slivers.is_empty() || run.len() + added as usize > RUN_BYTES_MAX {
                return Ok(None);
            }
            match self.volume.load(&slivers, mark).await {
                Ok(Some(mut parts)) => {
                    parts.insert(run_index, run.clone());
                    let offset = slivers[0].key.number.min(start);
                    return Ok(Some(Item::of_bytes(key.object, offset, parts.concat().into())));
                }
                Ok(None) => {}
                // A neighbour that cannot be read is no reason to refuse a write.
                Err(_) => return Ok(None),
            }
        }
    }
}

/// Those of `runs` that reach `start..end` without a hole between, if there are too many to leave.
fn touching(mut runs: Vec<Item>, is_before: bool, mut start: u64, mut end: u64) -> Vec<Item> {
    if is_before {
        runs.reverse();
    }
    let touches = |run: &&Item| {
        let bytes = run.bytes();
        let touches = bytes.end == start || bytes.start == end;
        (start, end) = (start.min(bytes.start), end.max(bytes.end));
        touches
    };
    let count = runs.iter().take(NEIGHBOURS_TAKEN_MAX).take_while(touches).count();
    runs.truncate(if count > NEIGHBOURS_MAX { count } else { 0 });
    if is_before {
        runs.reverse();
    }
    runs
}
