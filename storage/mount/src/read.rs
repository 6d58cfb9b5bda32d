//! The contents of files. Small ones come with their neighbours, and large ones are read ahead.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use coppice_files::protocol::{Ask, READ_BYTES_MAX, SMALL_FILE_BYTES_MAX};
use coppice_posix::query;
use coppice_volume::keyed::{Item, Key, Lookup, Place};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use crate::operate::Known;
use crate::state::State;
use crate::{MountError, Session};

const PIECE_BYTES: u64 = READ_BYTES_MAX;
const PIECES_AHEAD_MAX: u64 = 8;
const READERS_MAX: usize = 8;

type Piece = Shared<BoxFuture<'static, Result<Bytes, MountError>>>;

/// The files that were read last, the latest last.
#[derive(Default)]
pub(crate) struct ReadAhead(VecDeque<Reader>);

#[derive(Default)]
struct Reader {
    inode: u64,
    /// What has been read without a jump.
    stretch: Range<u64>,
    pieces: BTreeMap<u64, Piece>,
}

impl ReadAhead {
    pub fn forget(&mut self, inode: u64) {
        self.0.retain(|reader| reader.inode != inode);
    }

    fn reader(&mut self, inode: u64) -> &mut Reader {
        let known = self
            .0
            .iter()
            .position(|reader| reader.inode == inode)
            .and_then(|index| self.0.remove(index));
        self.0.drain(..(self.0.len() + 1).saturating_sub(READERS_MAX));
        self.0.push_back_mut(known.unwrap_or(Reader { inode, ..Reader::default() }))
    }
}

fn cached(state: &mut State, inode: u64, bytes: &Range<u64>) -> Option<Vec<Bytes>> {
    let mut lookup = Lookup::new(Key::of_bytes(inode, bytes.clone()));
    state.cache.consult(&mut lookup);
    let runs = lookup.first_open().is_none().then(|| lookup.into_found().entries)?;
    let in_memory = |run: &Item| match run.place()? {
        Place::Memory(data) => Some((run.key.number, data.clone())),
        _ => None,
    };
    let runs: Vec<_> = runs.iter().map(in_memory).collect::<Option<_>>()?;
    // While another mount's change is under way, the size may be from before it and the runs from
    // after, or the reverse. What looks like a hole may then lie past the end.
    let data_bytes: usize = runs.iter().map(|(_, data)| data.len()).sum();
    (state.is_delegated || data_bytes as u64 == bytes.end - bytes.start).then_some(())?;
    state.appetite.data_hit_bytes += bytes.end - bytes.start;
    Some(query::fill_holes(runs.into_iter(), bytes.clone()))
}

impl Session {
    /// At most a mebibyte, and less only at the end of the file.
    pub async fn read(&self, inode: u64, bytes: Range<u64>) -> Result<Vec<Bytes>, MountError> {
        let size = query::inode(self, inode).await?.size;
        let bytes = bytes.start.min(size)
            ..bytes.end.min(size).min(bytes.start.saturating_add(READ_BYTES_MAX));
        let look = || self.take_cached(&mut self.0.state.lock(), inode, &bytes, size);
        let mut parts = look();
        if parts.is_none() && size <= SMALL_FILE_BYTES_MAX {
            self.await_page_ahead(inode).await;
            parts = look();
        }
        if parts.is_none() && size <= SMALL_FILE_BYTES_MAX {
            self.fetch(Key::of_bytes(inode, bytes.clone()).start, true).await?;
            parts = look();
        }
        if let Some(parts) = parts {
            return Ok(parts);
        }
        let Some(pieces) = self.read_ahead(inode, &bytes, size) else {
            return Ok(vec![self.clone().read_from_owner(inode, bytes).await?]);
        };
        let mut parts = Vec::new();
        for (piece, index) in pieces.into_iter().zip(bytes.start / PIECE_BYTES..) {
            let Ok(piece) = piece.await else {
                // The fault may lie beside what was asked for.
                self.0.state.lock().read_ahead.forget(inode);
                return Ok(vec![self.clone().read_from_owner(inode, bytes).await?]);
            };
            let within = |offset: u64| {
                (offset.saturating_sub(index * PIECE_BYTES) as usize).min(piece.len())
            };
            parts.push(piece.slice(within(bytes.start)..within(bytes.end)));
            if (piece.len() as u64) < PIECE_BYTES {
                break;
            }
        }
        Ok(parts)
    }

    /// All of a small file, if this mount has the delegation and the bytes.
    pub fn read_whole_now(&self, inode: u64, bytes_max: u64) -> Option<Vec<Bytes>> {
        let state = &mut *self.0.state.lock();
        (state.is_delegated && state.has_lease() && state.performing.is_empty()).then_some(())?;
        let size = query::inode(&Known(&state.cache), inode).now_or_never()?.ok()?.size;
        (1..=bytes_max).contains(&size).then(|| self.take_cached(state, inode, &(0..size), size))?
    }

    fn take_cached(
        &self,
        state: &mut State,
        inode: u64,
        bytes: &Range<u64>,
        size: u64,
    ) -> Option<Vec<Bytes>> {
        let parts = cached(state, inode, bytes)?;
        // The kernel keeps it from here on, and memory that is used again is the cheapest. A file in
        // several runs is being changed, and the kernel will ask again.
        if parts.len() == 1 && *bytes == (0..size) {
            state.cache.forget(Key::of_bytes(inode, bytes.clone()));
        }
        self.stay_ahead_of(state, inode);
        Some(parts)
    }

    async fn read_from_owner(self, inode: u64, bytes: Range<u64>) -> Result<Bytes, MountError> {
        Ok(self.ask::<()>(Ask::Read { inode, bytes }).await?.1)
    }

    /// The pieces that hold `bytes`, if the file is being read in order.
    fn read_ahead(&self, inode: u64, bytes: &Range<u64>, size: u64) -> Option<Vec<Piece>> {
        let mut state = self.0.state.lock();
        let reader = state.read_ahead.reader(inode);
        let needed = bytes.start / PIECE_BYTES..bytes.end.div_ceil(PIECE_BYTES);
        if bytes.start != reader.stretch.end && !reader.pieces.contains_key(&needed.start) {
            *reader = Reader { inode, stretch: bytes.clone(), pieces: BTreeMap::new() };
            return None;
        }
        let read_bytes = bytes.start.saturating_sub(reader.stretch.start);
        reader.stretch.end = bytes.end;
        if read_bytes < PIECE_BYTES / 16 {
            return None;
        }
        reader.pieces = reader.pieces.split_off(&needed.start);
        let ahead = (4 * read_bytes / PIECE_BYTES).min(PIECES_AHEAD_MAX);
        for index in needed.start..(needed.end + ahead).min(size.div_ceil(PIECE_BYTES)) {
            reader.pieces.entry(index).or_insert_with(|| {
                let read = self
                    .clone()
                    .read_from_owner(inode, index * PIECE_BYTES..(index + 1) * PIECE_BYTES);
                let task = self.0.runtime.spawn(read);
                task.map(|done| {
                    done.unwrap_or_else(|panic| Err(MountError::Failed(panic.to_string())))
                })
                .boxed()
                .shared()
            });
        }
        let pieces = reader.pieces.range(needed).map(|(_, piece)| piece.clone()).collect();
        if bytes.end >= size {
            state.read_ahead.forget(inode);
        }
        Some(pieces)
    }
}
