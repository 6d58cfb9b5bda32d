//! What the kernel holds of the volume, and how it is made to let go.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_mount::{Kernel, Stale, Trust};
use coppice_posix::{Inode, Site};
use coppice_volume::keyed::Blob;
use foldhash::{HashMap, HashSet};
use fuser::Notifier;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::locks::Holders;
use crate::names::Names;
use crate::translate::Numbering;

/// Dropping a page waits for a write that has it locked, and that write may be waiting for a mount
/// that is doing the same. After this long the file's new time is left to make the kernel drop it.
const PAGES_TIME_MAX: Duration = Duration::from_millis(20);
/// A reply that was on its way when its name was expired has arrived after this long.
const SECOND_EXPIRY_DELAY: Duration = Duration::from_millis(100);
const RELEASES_KEPT: usize = 8;

#[derive(Default)]
pub struct Caches {
    /// Then it caches names beside other mounts: none of its requests waits for one.
    is_read_only: bool,
    kernel: OnceLock<Arc<(Notifier, Numbering)>>,
    held: Mutex<Held>,
    pub holders: Mutex<Holders>,
}

#[derive(Default)]
struct Held {
    nodes: HashMap<u64, Node>,
    names: Names,
    /// During a recall, the only names that may still have a timeout.
    expiring: Option<HashSet<(u64, Blob)>>,
    /// Unnamed files that are being made, and are open before their number is known.
    creations: usize,
    /// The last orphans that the owner was allowed to drop, each list in order.
    released: VecDeque<Vec<u64>>,
}

#[derive(Default)]
struct Node {
    lookups: u64,
    opens: u32,
    /// The kernel has used it, so an invalidation cannot come too early to find it.
    is_established: bool,
    has_pages: bool,
    /// Then the kernel forgets it as soon as nothing uses it.
    was_unlinked_here: bool,
}

/// For how long the kernel may keep an entry's attributes, and its name.
pub type Timeouts = (Duration, Duration);

pub struct Creation<'a>(&'a Caches);

impl Drop for Creation<'_> {
    fn drop(&mut self) {
        self.0.held.lock().creations -= 1;
    }
}

impl Caches {
    pub fn new(is_read_only: bool) -> Self {
        Self { is_read_only, ..Self::default() }
    }

    pub fn connect(&self, notifier: Notifier, numbering: Numbering) {
        _ = self.kernel.set(Arc::new((notifier, numbering)));
    }

    pub fn keep_root(&self, root: u64) {
        self.held
            .lock()
            .nodes
            .insert(root, Node { lookups: u64::MAX / 2, opens: 1, ..Node::default() });
    }

    /// Notes what a reply is about to tell the kernel. `trust` is asked under the lock that an
    /// invalidation takes, so either it says no or the invalidation finds the entry.
    pub fn tell(
        &self,
        site: Option<&Site>,
        inode: Option<u64>,
        trust: impl FnOnce() -> Trust,
    ) -> Timeouts {
        let (held, mut timeouts) = (&mut *self.held.lock(), Timeouts::default());
        let trust = trust();
        if let Some(site) = site.filter(|_| !trust.names.is_zero() && held.names.has_room()) {
            held.names.add(site.directory, site.name.clone());
            held.expiring = None;
            timeouts.1 = trust.names;
        }
        if let Some(inode) = inode {
            let node = held.nodes.entry(inode).or_default();
            node.lookups += 1;
            // A recall expires the name, which waits until the kernel has taken the reply in.
            if node.is_established || trust.is_delegated && !timeouts.1.is_zero() {
                timeouts.0 = trust.attributes;
            }
        }
        timeouts
    }

    /// The kernel moves a name with its timeout.
    pub fn renamed(&self, sites: [Site; 2]) {
        let (held, sites) = (&mut *self.held.lock(), sites.map(|site| (site.directory, site.name)));
        if let Some(expiring) = &mut held.expiring {
            if !sites.iter().any(|site| expiring.contains(site)) {
                return;
            }
            expiring.extend(sites.clone());
        }
        held.names.has_room();
        sites.into_iter().for_each(|(directory, name)| held.names.add(directory, name));
    }

    pub fn forget(&self, inode: u64, lookups: u64) {
        let nodes = &mut self.held.lock().nodes;
        let Some(node) = nodes.get_mut(&inode) else { return };
        (node.lookups, node.is_established) = (node.lookups.saturating_sub(lookups), false);
        if node.lookups == 0 && node.opens == 0 {
            nodes.remove(&inode);
        }
    }

    fn with_node(&self, inode: u64, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.held.lock().nodes.get_mut(&inode) {
            change(node);
        }
    }

    /// Call it before the answer is worked out.
    pub fn used(&self, inode: u64, fills_pages: bool) {
        self.with_node(inode, |node| {
            (node.is_established, node.has_pages) = (true, node.has_pages | fills_pages)
        });
    }

    /// Puts a file's contents in the kernel's pages, unless it may have some or anyone has it open.
    /// No open may be answered meanwhile. `is_current` is asked afterwards, because an invalidation
    /// may have come before the pages.
    pub fn fill_unopened(
        &self,
        inode: u64,
        contents: impl FnOnce() -> Option<Bytes>,
        is_current: impl FnOnce() -> bool,
    ) {
        let is_untouched = |node: &Node| node.opens == 0 && !node.has_pages;
        if self.held.lock().nodes.get(&inode).is_some_and(is_untouched)
            && let Some((notifier, numbering)) = self.kernel.get().map(|kernel| &**kernel)
            && let Some(contents) = contents()
        {
            self.used(inode, true);
            if notifier.store(numbering.node(inode), 0, &contents).is_err() || !is_current() {
                _ = notifier.inval_inode(numbering.node(inode), 0, 0);
            }
        }
    }

    pub fn unlinked(&self, inode: u64) {
        self.with_node(inode, |node| node.was_unlinked_here = true);
    }

    pub fn creation(&self) -> Creation<'_> {
        self.held.lock().creations += 1;
        Creation(self)
    }

    pub fn opened(&self, inode: u64) {
        self.with_node(inode, |node| node.opens += 1);
    }

    pub fn closed(&self, inode: u64) {
        self.with_node(inode, |node| node.opens = node.opens.saturating_sub(1));
        self.forget_if_unused(inode);
    }

    fn forget_if_unused(&self, inode: u64) {
        let nodes = &mut self.held.lock().nodes;
        if nodes.get(&inode).is_some_and(|node| node.lookups == 0 && node.opens == 0) {
            nodes.remove(&inode);
        }
    }

    pub fn is_doomed(&self, number: u64, inode: &Inode) -> bool {
        inode.links == 0
            && self.held.lock().released.iter().any(|list| list.binary_search(&number).is_ok())
    }

    /// Expiring a name waits for the lock on its directory.
    async fn expire(&self, directories: Option<&[u64]>) -> bool {
        let names = {
            let held = &mut *self.held.lock();
            let names = held.names.take(directories);
            let each = names
                .iter()
                .flat_map(|(directory, names)| names.iter().map(|name| (*directory, name.clone())));
            held.expiring = directories.is_none().then(|| each.collect());
            Arc::new(names)
        };
        let Some(kernel) = self.kernel.get().filter(|_| !names.is_empty()).cloned() else {
            return false;
        };
        let expire = move || expire_each(&kernel, &names);
        _ = spawn_blocking(expire.clone()).await;
        tokio::spawn(async {
            sleep(SECOND_EXPIRY_DELAY).await;
            _ = spawn_blocking(expire).await;
        });
        true
    }
}

fn expire_each((notifier, numbering): &(Notifier, Numbering), names: &[(u64, Vec<Blob>)]) {
    for (directory, names) in names {
        for name in names.iter().map(|name| OsStr::from_bytes(name)) {
            // Before Linux 6.2 a name can only be dropped, with whatever is mounted on it.
            if notifier.expire_entry(numbering.node(*directory), name).is_err() {
                _ = notifier.inval_entry(numbering.node(*directory), name);
            }
        }
    }
}

#[async_trait]
impl Kernel for Caches {
    async fn invalidate(&self, stale: Stale) {
        let Some(kernel) = self.kernel.get().cloned() else { return };
        let chosen = if let Stale::Inodes(inodes) = &stale { Some(&inodes[..]) } else { None };
        let known: Vec<(u64, bool)> = {
            let nodes = &self.held.lock().nodes;
            let describe = |(inode, node): (&u64, &Node)| (*inode, node.has_pages);
            match chosen {
                Some(inodes) => inodes
                    .iter()
                    .filter_map(|inode| nodes.get_key_value(inode))
                    .map(describe)
                    .collect(),
                None => nodes.iter().map(describe).collect(),
            }
        };
        let (notifier, numbering) = &*kernel;
        for (inode, _) in &known {
            // This drops attributes only, and waits for nothing. It fails only once the mount is gone.
            _ = notifier.inval_inode(numbering.node(*inode), -1, 0);
        }
        if known.iter().any(|(_, has_pages)| *has_pages) {
            let drop_pages = spawn_blocking(move || {
                for (inode, _) in known.into_iter().filter(|(_, has_pages)| *has_pages) {
                    _ = kernel.0.inval_inode(kernel.1.node(inode), 0, 0);
                }
            });
            _ = timeout(PAGES_TIME_MAX, drop_pages).await;
        }
        if self.is_read_only {
            self.expire(chosen).await;
        }
    }

    async fn expire_names(&self) {
        // A rename may carry a name past one round.
        while self.expire(None).await {}
    }

    fn held(&self, orphans: Vec<u64>) -> Vec<u64> {
        let held = &mut *self.held.lock();
        let is_in_use = |orphan: &u64| {
            held.creations > 0
                || held
                    .nodes
                    .get(orphan)
                    .is_some_and(|node| node.opens > 0 || node.was_unlinked_here)
        };
        let (in_use, released) = orphans.into_iter().partition(is_in_use);
        held.released.push_front(released);
        held.released.truncate(RELEASES_KEPT);
        in_use
    }

    fn has_locks(&self) -> bool {
        !self.holders.lock().is_empty()
    }
}
