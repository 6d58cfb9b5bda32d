//! Checkpoints, the differences between them, and going back to one.

use std::collections::BTreeSet;

use coppice_engine::Reference;
use coppice_posix::{PathChange, PathChanges};

use super::tree::{Node, Tree};
use super::{Story, parse};

impl Story<'_> {
    async fn contents(&self, reference: &Reference) -> Tree {
        loop {
            let mount = self.join(reference, true).await;
            if let Some(seen) = self.on(&mount, mount.kernel.survey(&mount.session)).await {
                self.leave(&mount).await;
                return seen;
            }
        }
    }

    pub(super) async fn checkpoint(&self) {
        let (name, label) = (self.name(), parse(&format!("c{}", self.serial())));
        let made = self.on_host(async |engine| engine.checkpoint(&name, &label).await).await;
        let Some(Ok(_)) = made else { return };
        self.count("operations", "checkpoint");
        let seen = self.contents(&name.at(&label)).await;
        if seen == self.ledger.borrow().current.named() {
            self.ledger.borrow_mut().others.clear();
        } else {
            self.reckon(false).await;
            assert_eq!(seen, self.ledger.borrow().current.named(), "a checkpoint misses writes");
        }
        self.captures.borrow_mut().push((name.at(&label), seen));
    }

    pub(super) async fn audit_captures(&self) {
        self.checkpoint().await;
        let captures = self.captures.borrow().clone();
        let Some((last, now)) = captures.last() else { return };
        for (reference, then) in &captures[..captures.len() - 1] {
            assert_eq!(self.contents(reference).await, *then, "{reference} has changed");
            let changes = self.insist("diff", async |engine| {
                let (from, to) = (engine.pin(reference).await?, engine.pin(last).await?);
                let (mut changes, mut all) = (PathChanges::new(from, to).await?, Vec::new());
                while let Some(change) = changes.next().await? {
                    all.push(change);
                }
                Ok(all)
            });
            check_diff(then, now, &changes.await);
            self.count("operations", "diff");
        }
    }

    /// Goes on from a checkpoint, in this volume or in a branch.
    pub(super) async fn travel(&self) {
        let Some((reference, tree)) = self.dice.pick(self.captures.take()) else { return };
        for mount in self.mounts() {
            // One that is killed leaves its locks and orphans behind.
            if self.dice.one_in(2) { mount.process.crash() } else { self.leave(&mount).await }
        }
        if let Some(label) = reference.label.as_ref().filter(|_| self.dice.one_in(2)) {
            self.insist("restore", async |engine| engine.restore(&self.name(), label).await).await;
            self.count("operations", "restore");
        } else {
            let (parent, name) = (self.name().head(), parse("branch"));
            self.insist("branch", async |engine| engine.branch(&reference, &name).await).await;
            self.insist("delete", async |engine| engine.delete(&parent, true).await).await;
            self.volume.replace(name);
            self.count("operations", "branch");
        }
        self.ledger.replace(super::Ledger { current: tree, others: Vec::new() });
    }
}

/// Every change is true, and every difference is named.
fn check_diff(from: &Tree, to: &Tree, changes: &[PathChange]) {
    let (old, new) = (from.paths(), to.paths());
    let fail = |why: &str, path: &[u8]| -> ! {
        panic!("{why} {}: {changes:?} from {from:#?} to {to:#?}", path.escape_ascii())
    };
    let (mut named, mut moved, mut modified) =
        (BTreeSet::new(), Vec::new(), BTreeSet::<u64>::new());
    for change in changes {
        let (is_true, path) = match change {
            PathChange::Added(path) => (new.contains_key(path) && !old.contains_key(path), path),
            PathChange::Removed(path) => (old.contains_key(path) && !new.contains_key(path), path),
            PathChange::Modified(path) => (new.contains_key(path), path),
            PathChange::Renamed { from, to } => {
                moved.extend([from, to]);
                (old.contains_key(from) && old.get(from) == new.get(to), to)
            }
        };
        if !is_true {
            fail("the diff is wrong about", path);
        }
        named.insert(path);
        if !matches!(change, PathChange::Renamed { .. }) {
            modified.extend(new.get(path));
        }
    }
    let own = |node: &Node| Node { links: 0, entries: Default::default(), ..node.clone() };
    let has_moved = |path: &Vec<u8>| {
        moved.iter().any(|it| *it == path || it.ends_with(b"/") && path.starts_with(it))
    };
    for path in
        old.keys().chain(new.keys()).filter(|path| !named.contains(path) && !has_moved(path))
    {
        let [before, after] = [(&old, from), (&new, to)]
            .map(|(paths, tree)| paths.get(path).map(|inode| own(&tree.0[inode])));
        if before != after {
            fail("the diff misses", path);
        }
    }
    for (path, inode) in new.iter().filter(|(_, inode)| !modified.contains(*inode)) {
        if from.0.get(inode).is_some_and(|before| own(before) != own(&to.0[inode])) {
            fail("the diff misses the contents of", path);
        }
    }
}
