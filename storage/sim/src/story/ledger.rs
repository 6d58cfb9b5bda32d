//! The states that a volume may be in, given what its mounts were told.

use std::collections::BTreeSet;

use bytes::Bytes;
use coppice_posix::{Operation, Outcome, Refusal};

use super::tree::{Tree, subjects};

/// Stands for an inode whose number nobody has heard.
const UNHEARD: u64 = 1 << 40;

/// One of several operations that ran at once.
#[derive(Debug)]
pub(super) struct Deed {
    /// The mount's serial.
    pub author: usize,
    pub operation: Operation,
    pub data: Bytes,
    /// `None` if it may or may not have been applied.
    pub verdict: Option<Result<Outcome, Refusal>>,
    /// Whether its author had every inode open that it names.
    pub is_held: bool,
}

/// A state, and the mounts whose returned operations it lacks.
#[derive(Clone)]
pub(super) struct Possible {
    pub tree: Tree,
    pub losers: BTreeSet<usize>,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub current: Tree,
    /// What else it may be: every state since the last sync, and those of unknown outcomes.
    pub others: Vec<Possible>,
}

impl Deed {
    /// `None` if its verdict cannot have been given in that state.
    fn after(&self, tree: &Tree) -> Option<Tree> {
        let subjects = subjects(&self.operation);
        let is_gone = |inode| tree.0.get(inode).is_none_or(|node| node.links == 0);
        if self.verdict == Some(Err(Refusal::Stale)) {
            return (!self.is_held && subjects.iter().any(is_gone)).then(|| tree.clone());
        }
        subjects.iter().all(|inode| tree.0.contains_key(inode)).then_some(())?;
        let (refusals, mut tree) = (tree.refusals(&self.operation), tree.clone());
        let fresh = match self.verdict {
            Some(Err(refusal)) => return refusals.contains(&refusal).then_some(tree),
            _ if !refusals.is_empty() => return None,
            Some(Ok(Outcome::Created(inode))) => inode,
            _ => UNHEARD + tree.0.len() as u64,
        };
        let outcome = tree.apply(&self.operation, &self.data, fresh);
        let fits = |verdict| match (verdict, outcome) {
            (Ok(Outcome::Orphaned(_)), Outcome::Orphaned(UNHEARD..)) => true,
            _ => verdict == Ok(outcome),
        };
        self.verdict.is_none_or(fits).then_some(tree)
    }
}

fn authors<'a>(deeds: &'a [&Deed]) -> impl Iterator<Item = usize> + 'a {
    deeds.iter().filter(|deed| matches!(deed.verdict, Some(Ok(_)))).map(|deed| deed.author)
}

/// Every order of the deeds that fits their verdicts, and every state on the way.
fn explore(from: Possible, deeds: &[&Deed], ends: &mut Vec<Possible>, on_way: &mut Vec<Possible>) {
    for (index, deed) in deeds.iter().enumerate() {
        if let Some(tree) = deed.after(&from.tree) {
            let rest = [&deeds[..index], &deeds[index + 1..]].concat();
            explore(Possible { tree, losers: from.losers.clone() }, &rest, ends, on_way);
        }
    }
    let mut here = from;
    here.losers.extend(authors(deeds));
    let list = if deeds.iter().all(|deed| deed.verdict.is_none()) { ends } else { on_way };
    if !list.iter().any(|known| known.losers == here.losers && known.tree == here.tree) {
        list.push(here);
    }
}

impl Ledger {
    /// Returns whether `current` is certain. With `may_follow_loss`, the deeds may have started
    /// from any possible state.
    pub fn record(&mut self, deeds: &[Deed], may_follow_loss: bool) -> bool {
        let (deeds, mut ends, mut on_way) = (Vec::from_iter(deeds), Vec::new(), Vec::new());
        let now = Possible { tree: self.current.clone(), losers: BTreeSet::new() };
        let earlier = self.others.iter().filter(|_| may_follow_loss).cloned();
        [now].into_iter().chain(earlier).for_each(|it| explore(it, &deeds, &mut ends, &mut on_way));
        self.others.iter_mut().for_each(|other| other.losers.extend(authors(&deeds)));
        self.others.extend(on_way);
        let verdicts = || Vec::from_iter(deeds.iter().map(|it| (&it.operation, it.verdict)));
        assert!(!ends.is_empty(), "no order gives {:?} from {:#?}", verdicts(), self.current);
        let is_numbered = ends[0].tree.0.keys().all(|inode| *inode < UNHEARD);
        let is_known = deeds.iter().all(|deed| deed.verdict.is_some());
        let is_certain = ends.len() == 1 && is_numbered && is_known && !may_follow_loss;
        if is_certain {
            self.current = ends.remove(0).tree;
        } else {
            self.current = ends[0].tree.clone();
            self.others.extend(ends);
        }
        is_certain
    }

    /// Takes a durable state as the truth, and returns the mounts that have lost by it.
    pub fn settle(&mut self, seen: Tree, is_current_possible: bool) -> BTreeSet<usize> {
        let (shape, mut others) = (seen.shape(), std::mem::take(&mut self.others));
        if is_current_possible {
            others.push(Possible { tree: self.current.clone(), losers: BTreeSet::new() });
        }
        others.retain(|other| other.tree.shape() == shape);
        let Some(best) = others.into_iter().min_by_key(|other| other.losers.len()) else {
            panic!(
                "no prefix since the last sync gives {seen:#?}: the model has {:#?}",
                self.current
            )
        };
        if !is_current_possible || self.current.named() != seen {
            self.current = seen;
        }
        best.losers
    }
}
