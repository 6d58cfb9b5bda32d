use std::hash::Hash;
use std::sync::Arc;

use foldhash::fast::FixedState;
use quick_cache::sync::DefaultLifecycle;
use quick_cache::{OptionsBuilder, Weighter};

/// What a cached value takes of the cache's budget.
pub trait Weigh {
    fn weight_bytes(&self) -> u64;
}

#[derive(Clone)]
pub struct ByWeight;

impl<K, V: Weigh + ?Sized> Weighter<K, Arc<V>> for ByWeight {
    fn weight(&self, _: &K, value: &Arc<V>) -> u64 {
        value.weight_bytes()
    }
}

/// A cache within a budget, whose evictions repeat from run to run.
pub type Cache<K, V> = quick_cache::sync::Cache<K, Arc<V>, ByWeight, FixedState>;

#[expect(clippy::expect_used, reason = "the builder fails only if the capacity is not set")]
pub fn cache<K: Eq + Hash, V: Weigh + ?Sized>(
    capacity_bytes: u64,
    typical_bytes: u64,
) -> Cache<K, V> {
    let options = OptionsBuilder::new()
        .shards(16)
        .weight_capacity(capacity_bytes)
        .estimated_items_capacity((capacity_bytes / typical_bytes) as usize)
        .build()
        .expect("the capacity is set");
    Cache::with_options(options, ByWeight, FixedState::default(), DefaultLifecycle::default())
}
