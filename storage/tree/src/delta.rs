use std::collections::BTreeMap;
use std::ops::Range;

use crate::Entry;
use crate::entry::overlap;

#[derive(Clone, Debug, PartialEq)]
pub enum Change<E: Entry> {
    Put(E),
    Clear(Range<E::Key>),
}

impl<E: Entry> Change<E> {
    pub fn keys(&self) -> Range<E::Key> {
        match self {
            Self::Put(entry) => entry.keys(),
            Self::Clear(keys) => keys.clone(),
        }
    }

    pub(crate) fn slice(&self, keys: Range<E::Key>) -> Self {
        match self {
            Self::Put(entry) => Self::Put(entry.slice(keys)),
            Self::Clear(_) => Self::Clear(keys),
        }
    }
}

/// Changes that are not in a tree yet. No two of them overlap.
pub struct Delta<E: Entry> {
    by_start: BTreeMap<E::Key, Change<E>>,
}

impl<E: Entry> FromIterator<Change<E>> for Delta<E> {
    fn from_iter<I: IntoIterator<Item = Change<E>>>(changes: I) -> Self {
        let mut delta = Self::default();
        changes.into_iter().for_each(|change| delta.apply(change));
        delta
    }
}

impl<E: Entry> Default for Delta<E> {
    fn default() -> Self {
        Self { by_start: BTreeMap::new() }
    }
}

impl<E: Entry> Delta<E> {
    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    /// Lays `change` over what is there.
    pub fn apply(&mut self, change: Change<E>) {
        let keys = change.keys();
        self.forget(&keys);
        self.by_start.insert(keys.start, change);
    }

    /// Takes back all that was said of `keys`.
    pub fn forget(&mut self, keys: &Range<E::Key>) {
        while let Some((_, old)) = self.by_start.range_mut(..&keys.end).next_back() {
            let old_keys = old.keys();
            if old_keys.end <= keys.start {
                break;
            }
            let after =
                (keys.end < old_keys.end).then(|| old.slice(keys.end.clone()..old_keys.end));
            let is_last = old_keys.start <= keys.start;
            if old_keys.start < keys.start {
                *old = old.slice(old_keys.start..keys.start.clone());
            } else {
                self.by_start.remove(&old_keys.start);
            }
            self.by_start.extend(after.map(|after| (keys.end.clone(), after)));
            if is_last {
                break;
            }
        }
    }

    /// In key order.
    pub fn changes(&self) -> impl Iterator<Item = &Change<E>> {
        self.by_start.values()
    }

    pub fn into_changes(self) -> impl Iterator<Item = Change<E>> {
        self.by_start.into_values()
    }

    /// Where the change starts that follows the first `count` that start within `keys`.
    pub(crate) fn start_after(&self, keys: &Range<E::Key>, count: usize) -> Option<&E::Key> {
        self.by_start.range(&keys.start..&keys.end).nth(count).map(|(start, _)| start)
    }

    /// The parts of the changes that fall within `keys`, last first.
    pub(crate) fn within_descending(
        &self,
        keys: &Range<E::Key>,
    ) -> impl Iterator<Item = Change<E>> {
        self.by_start.range(..&keys.end).rev().map_while(move |(_, change)| {
            let shared = overlap(&change.keys(), keys);
            (!shared.is_empty()).then(|| change.slice(shared))
        })
    }
}
