//! What a cluster's seed decides before it starts.

use std::time::Duration;

use crate::Dice;
use crate::world::Climate;
use crate::world::cluster::{Layout, Traffic};

pub(crate) fn layout(dice: &Dice) -> Layout {
    let mut limits = crate::plan::limits(dice);
    limits.segments.cache_bytes = dice.one_of([0, 4 << 20]);
    // Longer than any storm, so that no outage excuses an error.
    limits.volumes.outage_max = Duration::from_secs(600);
    let node_count = dice.one_of([3, 3, 4, 4, 5, 6]);
    let climate = Climate {
        latency_ms_max: dice.one_of([0, 0, 3]),
        cache_hit_one_in: dice.one_of([0, 1, 2]),
        ..Climate::default()
    };
    Layout {
        host_count: dice.one_of([2, 2, 3]),
        node_count,
        zone_count: dice.within(3..=4).min(node_count),
        has_cold_store: dice.one_in(4),
        limits,
        climate,
    }
}

pub(crate) fn traffic(dice: &Dice) -> Traffic {
    Traffic {
        latency_ms: 0,
        jitter_one_in: dice.one_of([0, 2, 6]),
        late_one_in: dice.one_of([0, 0, 80, 400]),
        lost_one_in: dice.one_of([0, 0, 80, 400]),
        repeated_one_in: dice.one_of([0, 5, 50]),
        always_resets: false,
    }
}
