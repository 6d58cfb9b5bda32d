//! Stands in for the kernel: it keeps every answer for as long as the session allows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_mount::{Kernel, MountError, Session, Stale};
use coppice_posix::{FileKind, ROOT, Site, query};
use coppice_volume::keyed::Blob;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::moves::NAMES;
use super::tree::{Node, Tree};
use crate::Dice;

const READ_BYTES: u64 = 64 << 10;

pub struct SimulatedKernel {
    dice: Dice,
    /// Only a reader's kernel can drop a directory's names without its lock.
    read_only: bool,
    pub(super) state: Mutex<Cached>,
}

#[derive(Default)]
pub(super) struct Cached {
    /// With their listings.
    nodes: BTreeMap<u64, (Node, Instant)>,
    names: BTreeMap<(u64, Blob), (Option<u64>, Instant)>,
    /// An answer to a request from before this last rose is not kept.
    epoch: u64,
    pub open: BTreeSet<u64>,
    pub has_locks: bool,
}

fn fresh<K: Ord, T: Clone>(cache: &BTreeMap<K, (T, Instant)>, key: &K) -> Option<T> {
    cache.get(key).filter(|(_, expiry)| Instant::now() < *expiry).map(|(it, _)| it.clone())
}

async fn fetch(session: &Session, inode: u64) -> Result<Node, MountError> {
    let found = query::inode(session, inode).await?;
    let (mut data, mut xattrs, mut entries) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    match found.kind {
        FileKind::Symlink => data = query::target(session, inode).await?.to_vec(),
        FileKind::File => {
            for start in (0..found.size).step_by(READ_BYTES as usize) {
                data.append(&mut session.read(inode, start..start + READ_BYTES).await?.concat());
            }
        }
        _ => {
            let mut from = 0;
            while let page @ [.., (last, _)] = &query::entries(session, inode, from, 2).await?[..] {
                entries.extend(page.iter().map(|(_, listed)| (listed.name.clone(), listed.inode)));
                from = last + 1;
            }
        }
    }
    for name in query::xattr_names(session, inode).await? {
        xattrs.insert(name.clone(), query::xattr(session, inode, name).await?);
    }
    let (kind, permissions, links) = (found.kind, found.permissions, found.links);
    Ok(Node { kind, permissions, links, data: Arc::new(data), xattrs, entries })
}

impl SimulatedKernel {
    pub fn new(dice: Dice, read_only: bool) -> Self {
        Self { dice, read_only, state: Mutex::default() }
    }

    /// A kernel knows what its own operations change.
    pub(super) fn forget_all(&self) {
        let mut state = self.state.lock();
        (state.nodes, state.names, state.epoch) =
            (BTreeMap::new(), BTreeMap::new(), state.epoch + 1);
    }

    async fn node(&self, session: &Session, inode: u64) -> Result<Node, MountError> {
        let (stamp, epoch) = (session.stamp(), self.state.lock().epoch);
        if let Some(node) = fresh(&self.state.lock().nodes, &inode) {
            return Ok(node);
        }
        let node = fetch(session, inode).await?;
        let mut state = self.state.lock();
        if state.epoch == epoch {
            state
                .nodes
                .insert(inode, (node.clone(), Instant::now() + session.trust(stamp).attributes));
        }
        Ok(node)
    }

    async fn find(&self, session: &Session, site: Site) -> Result<Option<u64>, MountError> {
        let (stamp, epoch) = (session.stamp(), self.state.lock().epoch);
        let key = (site.directory, site.name.clone());
        if let Some(found) = fresh(&self.state.lock().names, &key) {
            return Ok(found);
        }
        let found = query::find(session, &site).await?.map(|named| named.inode);
        let mut state = self.state.lock();
        if state.epoch == epoch {
            state.names.insert(key, (found, Instant::now() + session.trust(stamp).names));
        }
        Ok(found)
    }

    /// An inode twice: with its entries as they are listed, and as they are looked up.
    pub(super) async fn look(
        &self,
        session: &Session,
        inode: u64,
    ) -> Result<[Node; 2], MountError> {
        let (listed, mut entries) = (self.node(session, inode).await?, BTreeMap::new());
        for name in NAMES.into_iter().filter(|_| listed.is_directory()) {
            let found = self.find(session, Site::new(inode, name)).await?;
            entries.extend(found.map(|inode| (name.into(), inode)));
        }
        Ok([Node { entries, ..listed.clone() }, listed])
    }

    /// All that has a name, while nobody writes.
    pub(super) async fn survey(&self, session: &Session) -> Result<Tree, MountError> {
        let (mut nodes, mut ahead) = (BTreeMap::new(), vec![ROOT]);
        while let Some(inode) = ahead.pop() {
            let [node, listed] = self.look(session, inode).await?;
            assert_eq!(node, listed, "inode {inode} lists other names than it has");
            let (stored, count) = (query::inode(session, inode).await?, node.entries.len() as u64);
            // Nothing writes a zero. The rare large file takes too long to count.
            if node.kind == FileKind::File && stored.size < READ_BYTES {
                let data_bytes = node.data.iter().filter(|byte| **byte != 0).count() as u64;
                assert_eq!(stored.data_bytes, data_bytes, "the data of inode {inode}");
            }
            assert!(!node.is_directory() || stored.size == count, "the size of directory {inode}");
            ahead.extend(node.entries.values().filter(|child| !nodes.contains_key(*child)));
            nodes.insert(inode, node);
        }
        Ok(Tree(nodes))
    }

    async fn dawdle(&self) {
        if self.dice.one_in(4) {
            sleep(Duration::from_millis(self.dice.within(1..20))).await;
        }
    }
}

#[async_trait]
impl Kernel for SimulatedKernel {
    async fn invalidate(&self, stale: Stale) {
        self.dawdle().await;
        let is_stale = |inode| !matches!(&stale, Stale::Inodes(inodes) if !inodes.contains(&inode));
        let mut state = self.state.lock();
        state.nodes.retain(|inode, _| !is_stale(*inode));
        state.names.retain(|(directory, _), _| !(self.read_only && is_stale(*directory)));
    }

    async fn expire_names(&self) {
        self.dawdle().await;
        self.state.lock().names.clear();
    }

    fn held(&self, mut orphans: Vec<u64>) -> Vec<u64> {
        orphans.retain(|orphan| self.state.lock().open.contains(orphan));
        orphans
    }

    fn has_locks(&self) -> bool {
        self.state.lock().has_locks
    }
}
