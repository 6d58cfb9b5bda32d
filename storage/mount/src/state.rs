use std::collections::BTreeSet;

use coppice_files::protocol::{Identity, Ticket};
use coppice_volume::keyed::Key;
use tokio::time::Instant;

use crate::MountError;
use crate::births::Births;
use crate::cache::Cache;
use crate::fetch::Appetite;
use crate::read::ReadAhead;
use crate::stream::Backlog;

/// All that a session changes, under one lock that is never held across a wait.
pub(crate) struct State {
    pub ticket: Ticket,
    pub identity: Identity,
    /// Zero until the first orders.
    pub tenure: u64,
    /// Until when the cache may be believed.
    pub lease: Instant,
    pub is_delegated: bool,
    /// A delegate is, and so is the only mount of a bucket, which may cache names all the same.
    pub is_alone: bool,
    /// The delegation is going, and the kernel may be told no more names to keep.
    pub is_recalled: bool,
    /// No operation may return any more, as the last sync would miss it.
    pub is_leaving: bool,
    /// Counts the times that the owner has taken something back.
    pub revocations: u64,
    pub births: Births,
    pub cache: Cache,
    pub appetite: Appetite,
    pub read_ahead: ReadAhead,
    pub backlog: Backlog,
    /// The numbers of the operations that the owner is performing.
    pub performing: BTreeSet<u64>,
    /// The last that it has performed, which cannot be sent again.
    pub last_performed: u64,
    /// The last of those that is known to be durable.
    pub last_synced: u64,
    /// Why the last watch failed.
    pub trouble: String,
    pub failure: Option<MountError>,
}

impl State {
    pub fn has_lease(&self) -> bool {
        Instant::now() < self.lease
    }

    pub fn forget_inode(&mut self, inode: u64) {
        self.cache.forget(Key::of_object(inode));
        self.read_ahead.forget(inode);
    }

    pub fn forget_all(&mut self) {
        self.cache.forget(Key::default()..Key::end());
        self.read_ahead = ReadAhead::default();
    }
}
