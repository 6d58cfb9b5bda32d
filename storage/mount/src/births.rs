//! A new inode can be an orphan before its maker hears its number, and must not be dropped then.

use crate::Session;

#[derive(Default)]
pub(crate) struct Births {
    /// The highest inode that the owner has asked about. Numbers only rise.
    highest: u64,
    /// What that was when each creation began that is under way, lowest first.
    floors: Vec<u64>,
}

impl Births {
    /// Those of `orphans` that a creation may be about to return.
    pub fn among(&mut self, orphans: &[u64]) -> Vec<u64> {
        self.highest = orphans.iter().copied().fold(self.highest, u64::max);
        let floor = self.floors.first().copied().unwrap_or(u64::MAX);
        orphans.iter().copied().filter(|orphan| *orphan > floor).collect()
    }
}

/// Lasts as long as one creation.
pub(crate) struct Birth<'a> {
    session: &'a Session,
    floor: u64,
}

impl<'a> Birth<'a> {
    pub fn new(session: &'a Session) -> Self {
        let births = &mut session.0.state.lock().births;
        births.floors.push(births.highest);
        Self { session, floor: births.highest }
    }
}

impl Drop for Birth<'_> {
    fn drop(&mut self) {
        let floors = &mut self.session.0.state.lock().births.floors;
        floors.remove(floors.partition_point(|floor| *floor < self.floor));
    }
}
