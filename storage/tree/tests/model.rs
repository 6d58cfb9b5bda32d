//! Random folds, lookups and diffs against one array slot for each key.
#![allow(clippy::unwrap_used)]

use std::ops::Range;
use std::sync::Arc;

use coppice_catalog::{Catalog, MemoryStore, Transaction};
use coppice_disk::LocalDisk;
use coppice_log::store::DiskStore;
use coppice_log::{
    Extent, Keyring, Log, LogId, LogPosition, MasterKey, SegmentLimits, Segments, Stores,
};
use coppice_runtime::Runtime;
use coppice_tree::{Change, Delta, Diff, Entry, Lookup, Node, Nodes, Subtree};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

const KEY_COUNT: u32 = 600;
/// Stands for a value of many kibibytes.
const LARGE: u32 = u32::MAX;

/// Gives each of its keys one value.
#[derive(Clone, Debug, PartialEq)]
struct Run(Range<u32>, u32);

impl Entry for Run {
    const KIND: u8 = 200;
    type Key = u32;
    type Packed = (Range<u32>, u32);

    fn keys(&self) -> Range<u32> {
        self.0.clone()
    }

    fn slice(&self, keys: Range<u32>) -> Self {
        assert!(self.0.start <= keys.start && keys.start < keys.end && keys.end <= self.0.end);
        Self(keys, self.1)
    }

    fn extent(&self) -> Option<Extent> {
        None
    }

    fn heap_bytes(&self) -> usize {
        if self.1 == LARGE { 60 << 10 } else { 0 }
    }

    fn pack(&self, _: Option<&Self>) -> Self::Packed {
        (self.keys(), self.1)
    }

    fn unpack((keys, value): Self::Packed, _: Option<&Self>) -> Option<Self> {
        Some(Self(keys, value))
    }
}

type Root = Option<Subtree<u32>>;

struct Forest {
    nodes: Nodes<Run>,
    log: Log,
    _directory: TempDir,
}

impl Forest {
    fn new(fanout: usize) -> Self {
        let (directory, runtime) = (TempDir::new().unwrap(), Runtime::seeded(0));
        let disk = Arc::new(LocalDisk::open(directory.path(), runtime.clone()).unwrap());
        let catalog = Catalog::new(Arc::new(MemoryStore::default()));
        let limits = SegmentLimits {
            segment_bytes: 1 << 20,
            reserve_bytes: 0,
            queue_bytes: 1 << 20,
            cache_bytes: 0,
            open_bytes: 4 << 20,
        };
        let stores = Stores { hot: Arc::new(DiskStore::local(disk)), cold: None, cache: None };
        let keys = Keyring::new(catalog.clone(), MasterKey::new([1; 32]));
        let segments = Segments::new(runtime, stores, catalog, keys, limits);
        let log = Log::new(
            segments.clone(),
            LogId(1),
            Default::default(),
            Transaction::default(),
            LogPosition::default(),
        );
        // A cache this small has most nodes read back from their segments.
        Self { nodes: Nodes::new(segments, 16 << 10, fanout), log, _directory: directory }
    }

    async fn fold(&self, root: &Root, changes: impl IntoIterator<Item = Change<Run>>) -> Root {
        let mut delta = Delta::default();
        changes.into_iter().for_each(|change| delta.apply(change));
        self.nodes.fold(root.clone(), &delta, &self.log).await.unwrap()
    }

    async fn read(
        &self,
        deltas: &[&Delta<Run>],
        root: &Root,
        keys: Range<u32>,
    ) -> Vec<Option<u32>> {
        let mut lookup = Lookup::new(keys.clone());
        deltas.iter().for_each(|delta| lookup.consult(delta));
        let mut values = Vec::new();
        for Run(found, value) in lookup.finish(&self.nodes, root.as_ref()).await.unwrap().entries {
            assert!((found.start - keys.start) as usize >= values.len() && found.end <= keys.end);
            values.resize((found.start - keys.start) as usize, None);
            values.extend(found.map(|_| Some(value)));
        }
        values.resize(keys.len(), None);
        values
    }

    /// Every node's name and number of items.
    async fn census(&self, root: &Root) -> Vec<(Extent, usize)> {
        let (mut found, mut ahead) = (Vec::new(), Vec::from_iter(root.clone()));
        while let Some(subtree) = ahead.pop() {
            match &*self.nodes.load_once(&subtree).await.unwrap() {
                Node::Leaf(entries) => found.push((subtree.node, entries.len())),
                Node::Inner(children) => {
                    found.push((subtree.node, children.len()));
                    ahead.extend_from_slice(children);
                }
            }
        }
        found
    }
}

fn random_keys(random: &mut StdRng) -> Range<u32> {
    let longest = [1, 1, 1, 1, 3, 3, 8, 8, 20, 200][random.random_range(0..10)];
    let start = random.random_range(0..KEY_COUNT);
    start..KEY_COUNT.min(start + random.random_range(1..=longest))
}

fn random_delta(random: &mut StdRng, model: &mut [Option<u32>]) -> Delta<Run> {
    let (mut delta, most) = (Delta::default(), [2, 10, 150][random.random_range(0..3)]);
    for _ in 0..random.random_range(0..most) {
        let keys = random_keys(random);
        let value = random
            .random_bool(0.85)
            .then(|| if random.random_bool(0.3) { LARGE } else { random.random() });
        model[keys.start as usize..keys.end as usize].fill(value);
        delta.apply(
            value.map_or(Change::Clear(keys.clone()), |value| Change::Put(Run(keys, value))),
        );
    }
    delta
}

#[tokio::test]
async fn folds_lookups_and_diffs_agree_with_the_model() {
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        let fanout = random.random_range(4..12);
        let forest = Forest::new(fanout);
        let mut versions: Vec<(Root, Vec<Option<u32>>)> =
            vec![(None, vec![None; KEY_COUNT as usize])];
        for _ in 0..40 {
            let recent = versions.len().saturating_sub(3)..versions.len();
            let (mut root, mut model) = versions[random.random_range(recent)].clone();
            let deltas = [(); 2].map(|()| random_delta(&mut random, &mut model));
            let keys = random_keys(&mut random);
            let through_deltas = forest.read(&[&deltas[1], &deltas[0]], &root, keys.clone()).await;
            assert_eq!(
                through_deltas,
                model[keys.start as usize..keys.end as usize],
                "seed {seed}"
            );
            for delta in &deltas {
                root = forest.nodes.fold(root, delta, &forest.log).await.unwrap();
            }
            assert_eq!(forest.read(&[], &root, 0..KEY_COUNT).await, model, "seed {seed}");
            assert!(forest.census(&root).await.iter().all(|(_, items)| *items <= fanout));

            let (other_root, other) = &versions[random.random_range(0..versions.len())];
            let mut diff = Diff::new([root.clone(), other_root.clone()]);
            let mut differing = Vec::new();
            while let Some(keys) = diff.next(&forest.nodes).await.unwrap() {
                differing.extend(keys);
            }
            let expected = (0..KEY_COUNT).filter(|&key| model[key as usize] != other[key as usize]);
            assert_eq!(differing, Vec::from_iter(expected), "seed {seed}");
            versions.push((root, model));
        }
    }
}

fn put(key: u32) -> Change<Run> {
    Change::Put(Run(key..key + 1, key))
}

#[tokio::test]
async fn one_change_writes_one_path() {
    let forest = Forest::new(16);
    let before = forest.fold(&None, (0..20_000).map(put)).await;
    let after = forest.fold(&before, [Change::Put(Run(777..778, 0))]).await;
    let old = forest.census(&before).await;
    let new = forest.census(&after).await.into_iter().filter(|node| !old.contains(node));
    assert_eq!(new.count(), usize::from(after.unwrap().level) + 1);
}

#[tokio::test]
async fn nodes_stay_filled_under_appends_and_thinning() {
    let forest = Forest::new(16);
    let mut root = None;
    for key in 0..1600 {
        root = forest.fold(&root, [put(key)]).await;
    }
    assert!(forest.census(&root).await.len() <= 1600 / 6);
    for kept in (0..1600).step_by(16) {
        root = forest.fold(&root, [Change::Clear(kept + 1..kept + 16)]).await;
    }
    assert!(forest.census(&root).await.len() <= 100 / 3);
    assert_eq!(forest.fold(&root, [Change::Clear(0..u32::MAX)]).await, None);
}

#[tokio::test]
async fn limited_lookups_make_bounded_steps_and_miss_nothing() {
    for seed in 0..100 {
        let (mut random, forest) = (StdRng::seed_from_u64(seed), Forest::new(4));
        let mut model = vec![None; KEY_COUNT as usize];
        let [folded, older, newer] = [(); 3].map(|()| random_delta(&mut random, &mut model));
        let root = forest.fold(&None, folded.into_changes()).await;
        let (count, mut start) = (random.random_range(0..6), 0);
        let mut seen = vec![None; KEY_COUNT as usize];
        while start < KEY_COUNT {
            let mut lookup = Lookup::limited(start..KEY_COUNT, count);
            [&newer, &older].into_iter().for_each(|delta| lookup.consult(delta));
            let found = lookup.finish(&forest.nodes, root.as_ref()).await.unwrap();
            // A change in one layer may cut one in each lower layer in two.
            assert!(found.end > start && found.entries.len() <= 6 * (count + 1), "seed {seed}");
            for Run(keys, value) in found.entries {
                assert!(start <= keys.start && keys.end <= found.end, "seed {seed}");
                seen[keys.start as usize..keys.end as usize].fill(Some(value));
                start = keys.end;
            }
            start = found.end;
        }
        assert_eq!(seen, model, "seed {seed}");
    }
}

#[tokio::test]
async fn large_values_get_small_leaves() {
    let forest = Forest::new(64);
    let root = forest.fold(&None, (0..60).map(|key| Change::Put(Run(key..key + 1, LARGE)))).await;
    let items = Vec::from_iter(forest.census(&root).await.into_iter().map(|(_, items)| items));
    assert_eq!(items, [&[20][..], &[3; 20]].concat());
    assert_eq!(forest.read(&[], &root, 0..60).await, [Some(LARGE); 60]);
}
