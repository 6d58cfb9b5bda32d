//! What a device may show, given the writes that were sent to it.
//!
//! The state *at a moment* has every write that had completed by then, none that began later, and
//! any blocks of the rest. A prefix of the log is such a state. So one question serves for reads,
//! checkpoints and crashes alike: is there one moment in a window that explains all the sectors?

use std::ops::Range;

use super::{Piece, SECTORS_PER_BLOCK, Stamp};

/// A reading of the model's clock, which ticks at every event.
pub(crate) type Moment = u64;
const NEVER: Moment = Moment::MAX;

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// By sector, before the first write. Zeroes follow it.
    base: Vec<Stamp>,
    writes: Vec<Sent>,
}

#[derive(Clone, Debug)]
struct Sent {
    piece: Piece,
    /// The same for all the pieces of one request.
    began: Moment,
    /// When it succeeded, failed or was dropped.
    returned: Moment,
    completed: Moment,
}

/// One value that a sector was given. The base has no write.
#[derive(Clone, Copy)]
struct Version<'a> {
    stamp: Stamp,
    write: Option<&'a Sent>,
}

impl Sent {
    /// Whether this is sure to come after `version` in the log.
    fn follows(&self, version: Version<'_>) -> bool {
        version.write.is_none_or(|other| {
            // The pieces of a request are stamped in order.
            self.began > other.returned
                || (self.began == other.began && self.piece.stamp > other.piece.stamp)
        })
    }
}

impl History {
    pub fn exactly(base: Vec<Stamp>) -> Self {
        Self { base, writes: Vec::new() }
    }

    pub fn begin(&mut self, began: Moment, pieces: &[Piece]) {
        let sent = |piece| Sent { piece, began, returned: NEVER, completed: NEVER };
        self.writes.extend(pieces.iter().cloned().map(sent));
    }

    pub fn end(&mut self, began: Moment, now: Moment, has_succeeded: bool) {
        for write in self.writes.iter_mut().filter(|write| write.began == began) {
            (write.returned, write.completed) = (now, if has_succeeded { now } else { NEVER });
        }
    }

    /// Checks that `shown`, from `first_sector` on, is the state at one moment of `window`.
    pub fn explains(
        &self,
        window: Range<Moment>,
        first_sector: u64,
        shown: &[Stamp],
    ) -> Result<(), String> {
        let shown = Vec::from_iter((first_sector..).zip(shown.iter().copied()));
        let mut moments = vec![window.clone()];
        for block in shown.chunk_by(|a, b| a.0 / SECTORS_PER_BLOCK == b.0 / SECTORS_PER_BLOCK) {
            let (first, last) = (block[0].0, block[block.len() - 1].0);
            let near =
                |sent: &&Sent| sent.piece.sectors.start <= last && first < sent.piece.sectors.end;
            let near = Vec::from_iter(self.writes.iter().filter(near));
            for &(sector, stamp) in block {
                let complaint = |what: &str| {
                    let base = self.base.get(sector as usize);
                    format!("sector {sector} shows {stamp}, {what}; base {base:?}, writes {near:?}")
                };
                let lives =
                    self.versions(&near, sector, stamp).map(|version| life(&near, sector, version));
                let narrowed = intersect(&moments, lives);
                if narrowed.is_empty() {
                    return Err(complaint(&format!(
                        "which fits none of {moments:?} in {window:?}"
                    )));
                }
                moments = narrowed;
                let is_torn_off = |write: &&Sent| {
                    write.piece.sectors.contains(&sector)
                        && write.piece.stamp != stamp
                        && write.piece.stamp != 0
                        && block.iter().any(|(_, shown)| *shown == write.piece.stamp)
                        && self.versions(&near, sector, stamp).all(|version| write.follows(version))
                };
                if near.iter().any(is_torn_off) {
                    return Err(complaint("so its block is torn"));
                }
            }
        }
        Ok(())
    }

    /// The versions of `sector` that look like `stamp`.
    fn versions<'a>(
        &self,
        near: &'a [&'a Sent],
        sector: u64,
        stamp: Stamp,
    ) -> impl Iterator<Item = Version<'a>> {
        let base = Version { stamp: *self.base.get(sector as usize).unwrap_or(&0), write: None };
        let covering = near.iter().filter(move |write| write.piece.sectors.contains(&sector));
        let written = covering
            .map(move |write| Version { stamp: write.piece.stamp_at(sector), write: Some(write) });
        written.chain([base]).filter(move |version| version.stamp == stamp)
    }
}

/// The moments at which `sector` may show `version`.
fn life(near: &[&Sent], sector: u64, version: Version<'_>) -> Range<Moment> {
    let later =
        near.iter().filter(|sent| sent.piece.sectors.contains(&sector) && sent.follows(version));
    let end = later.map(|write| write.completed).min().unwrap_or(NEVER);
    version.write.map_or(0, |write| write.began)..end
}

/// The moments that are in both sets, in order and none overlapping.
fn intersect(a: &[Range<Moment>], b: impl Iterator<Item = Range<Moment>>) -> Vec<Range<Moment>> {
    let shared = b.flat_map(|b| a.iter().map(move |a| a.start.max(b.start)..a.end.min(b.end)));
    let mut shared = Vec::from_iter(shared.filter(|moments| !moments.is_empty()));
    shared.sort_by_key(|moments| moments.start);
    shared.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    shared
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Write 1 to block 0 over moments 1 to 2, then write 2 to block 1 over moments 3 to 4.
    fn shows(window: Range<Moment>, blocks: [[Stamp; 8]; 2]) -> bool {
        let mut history = History::default();
        for (stamp, sectors, began) in [(1, 0..8, 1), (2, 8..16, 3)] {
            history.begin(began, &[Piece { sectors, stamp, has_gaps: false }]);
            history.end(began, began + 1, true);
        }
        history.explains(window, 0, blocks.as_flattened()).is_ok()
    }

    #[test]
    fn only_a_prefix_that_reaches_the_window_is_explained() {
        assert!(shows(0..9, [[0; 8], [0; 8]]) && shows(0..9, [[1; 8], [0; 8]]));
        assert!(shows(5..9, [[1; 8], [2; 8]]));
        assert!(!shows(0..9, [[0; 8], [2; 8]]), "a hole in the log");
        assert!(!shows(5..9, [[1; 8], [0; 8]]), "a lost write");
        assert!(!shows(0..3, [[1; 8], [2; 8]]), "a write from the future");
        assert!(!shows(0..9, [[1; 8], [2, 2, 2, 2, 0, 0, 0, 0]]), "a torn block");
    }
}
