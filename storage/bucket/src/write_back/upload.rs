//! Getting a file's bytes to the bucket. What is there already is copied there, if the store can.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use coppice_files::protocol::join;
use coppice_runtime::Reservation;
use coppice_tree::Entry;
use coppice_volume::keyed::{Item, Key};
use futures::future::join_all;

use super::put::Snapshot;
use crate::BucketMirror;
use crate::error::Result;
use crate::link::Action;
use crate::store::{Abilities, Destination, Part, PartContent, Store};

pub(super) type Client = Arc<dyn Store>;

const PART_BYTES_MIN: u64 = 8 << 20;
const PARTS_MAX: u64 = 9_000;
const COPIED_PART_BYTES_MAX: u64 = 512 << 20;
/// A store copies this many times as fast as the slowest network.
const COPY_SPEEDUP: u64 = 32;
const PARTS_AT_ONCE: usize = 4;

/// All but the request that makes the object appear.
pub(super) struct Staged {
    upload: Option<(String, Vec<String>)>,
    last: Part,
    _room: Option<Reservation>,
}

impl Staged {
    /// That of an object which is sent in one piece.
    pub fn body(&self) -> Option<&Bytes> {
        match &self.last.content {
            PartContent::Bytes(body) if self.upload.is_none() => Some(body),
            _ => None,
        }
    }
}

/// Each part, and whether it is copied.
fn parts(snapshot: &Snapshot, abilities: Abilities) -> Vec<(Range<u64>, bool)> {
    let size = snapshot.size_bytes;
    let part_bytes = size.div_ceil(PARTS_MAX).max(1).next_multiple_of(PART_BYTES_MIN);
    let mut copyable = Vec::<Range<u64>>::new();
    let is_able = abilities.copies_parts && size > PART_BYTES_MIN;
    for run in snapshot.runs.iter().filter(|run| is_able && run.is_in_bucket()).map(Item::bytes) {
        match copyable.last_mut().filter(|last| last.end == run.start) {
            Some(last) => last.end = run.end,
            None => copyable.push(run),
        }
    }
    let longest = if abilities.needs_equal_parts {
        part_bytes
    } else {
        COPIED_PART_BYTES_MAX.max(part_bytes)
    };
    let (mut parts, mut start) = (Vec::new(), 0);
    while start < size || parts.is_empty() {
        let plain_end = size.min(start + part_bytes);
        let stretch = copyable.get(copyable.partition_point(|stretch| stretch.end <= start));
        let stretch = stretch.filter(|stretch| stretch.start <= start && plain_end <= stretch.end);
        let end = stretch.map_or(plain_end, |stretch| stretch.end.min(start + longest));
        parts.push((start..end, stretch.is_some()));
        start = end;
    }
    parts
}

fn moved_bytes(part: &Part) -> u64 {
    let is_copy = matches!(part.content, PartContent::Copy { .. });
    (part.bytes.end - part.bytes.start) / if is_copy { COPY_SPEEDUP } else { 1 }
}

impl BucketMirror {
    /// `None` if the file has shrunk meanwhile. It fails with `Changed` if its base is gone.
    /// Without `has_base` nothing is copied, but an old version may still be read.
    pub(super) async fn stage(
        &self,
        snapshot: &Snapshot,
        key: &str,
        to: &Destination,
        has_base: bool,
    ) -> Result<Option<Staged>> {
        let abilities = self.link.abilities()?;
        let abilities = Abilities { copies_parts: abilities.copies_parts && has_base, ..abilities };
        let mut parts = Vec::from_iter(parts(snapshot, abilities).into_iter().enumerate());
        let mut upload = None;
        if snapshot.size_bytes > PART_BYTES_MIN {
            let begin = |store: Client| async move { store.begin_upload(to).await };
            let id = self.link.request(Action::Put, key, 0, begin).await?;
            self.intend(snapshot.number, key, Some(id.clone())).await?;
            upload = Some((id, Vec::new()));
        }
        let Some((last_index, last)) = parts.pop() else { return Ok(None) };
        if let Some((id, receipts)) = &mut upload {
            let add = |(index, plan): &(usize, (Range<u64>, bool))| {
                let (index, plan, id) = (*index, plan.clone(), &*id);
                async move {
                    let Some((part, _room)) = self.part(snapshot, index, plan).await? else {
                        return Ok(None);
                    };
                    let part = &part;
                    let add = |store: Client| async move { store.add_part(to, id, part).await };
                    self.link.request(Action::Put, key, moved_bytes(part), add).await.map(Some)
                }
            };
            for group in
                parts.chunks(if abilities.needs_parts_in_order { 1 } else { PARTS_AT_ONCE })
            {
                for receipt in join_all(Vec::from_iter(group.iter().map(add))).await {
                    let Some(receipt) = receipt? else { return Ok(None) };
                    receipts.push(receipt);
                }
            }
        }
        let last = self.part(snapshot, last_index, last).await?;
        Ok(last.map(|(last, _room)| Staged { upload, last, _room }))
    }

    async fn part(
        &self,
        snapshot: &Snapshot,
        index: usize,
        (bytes, is_copied): (Range<u64>, bool),
    ) -> Result<Option<(Part, Option<Reservation>)>> {
        if let Some(base) = snapshot.base.as_ref().filter(|_| is_copied) {
            let content =
                PartContent::Copy { key: self.link.full_key(&base.key), tag: base.tag.clone() };
            return Ok(Some((Part { index, bytes, content }, None)));
        }
        let length = (bytes.end - bytes.start) as usize;
        let room = self.buckets.0.uploads.reserve(2 * length).await;
        let first = snapshot.runs.partition_point(|run| run.bytes().end <= bytes.start);
        let within = snapshot.runs[first..].iter().take_while(|run| run.key.number < bytes.end);
        let runs = Vec::from_iter(within.map(|run| {
            let shared = run.key.number.max(bytes.start)..run.bytes().end.min(bytes.end);
            run.slice(Key::of_bytes(snapshot.number, shared))
        }));
        let data =
            match self.load(&runs, snapshot.mark, snapshot.base.as_ref(), bytes.clone()).await? {
                Some(data) => join(data),
                // They were overwritten and reclaimed. Starting over might never end, so the newer
                // bytes go instead, and the next pass sends the file whole.
                None => join(self.read_file(snapshot.number, bytes.clone()).await?),
            };
        let is_whole = data.len() == length;
        Ok(is_whole.then(|| (Part { index, bytes, content: PartContent::Bytes(data) }, Some(room))))
    }

    /// Returns the object's tag.
    pub(super) async fn publish(
        &self,
        key: &str,
        to: &Destination,
        staged: &Staged,
    ) -> Result<String> {
        let send = |store: Client| async move {
            self.confirm_claim().await?;
            match &staged.upload {
                Some((id, receipts)) => store.finish_upload(to, id, receipts, &staged.last).await,
                None => store.put(to, staged.body().cloned().unwrap_or_default()).await,
            }
        };
        let assembled = to.size_bytes / COPY_SPEEDUP / COPY_SPEEDUP;
        self.link.request(Action::Put, key, moved_bytes(&staged.last) + assembled, send).await
    }
}
