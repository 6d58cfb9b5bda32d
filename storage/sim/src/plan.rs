//! What a seed decides before it starts. Each seed has only some kinds of trouble, so that no kind
//! hides another, and so that the checker can be strict about the rest.

use coppice_engine::Limits;
use coppice_log::SegmentLimits;
use coppice_volume::VolumeLimits;

use crate::Dice;
use crate::world::{Climate, Fault};

const KIB: u64 = 1 << 10;

/// So small that trees are deep, and logs roll, fold and are cleaned all the time.
pub(crate) fn limits(dice: &Dice) -> Limits {
    let segment_bytes = dice.within(16..96) * KIB;
    let tail_bytes = dice.one_of([16, 48, 256]) * KIB;
    Limits {
        segments: SegmentLimits {
            segment_bytes: segment_bytes as u32,
            reserve_bytes: 3 * segment_bytes,
            queue_bytes: dice.one_of([8, 64, 1024]) * KIB,
            cache_bytes: 0,
            open_bytes: dice.one_of([64, 512, 8192]) * KIB,
        },
        volumes: VolumeLimits {
            node_cache_bytes: dice.one_of([4, 16, 1024]) * KIB,
            fanout: dice.within(4..=8),
            tail_bytes: tail_bytes..=2 * tail_bytes,
            backlog_bytes_max: dice.within(2..8) * tail_bytes,
            pending_depth_max: dice.within(1..=6),
            outage_max: std::time::Duration::ZERO,
        },
        buffer_bytes: 1024 * KIB,
    }
}

pub(crate) fn climate(dice: &Dice) -> Climate {
    let (has_errors, has_damage) = (!dice.one_in(3), dice.one_in(5));
    let rarity = |fault: Fault| {
        let wanted = if fault.is_damage() { has_damage } else { has_errors };
        let usual = match fault {
            Fault::Sync => 25,
            Fault::Directory | Fault::CommitRefused | Fault::CommitUnanswered => 40,
            Fault::Append | Fault::Read | Fault::BitFlip | Fault::Misdirect => 60,
            Fault::Full => 200,
            Fault::Outage => 600,
        };
        (wanted && dice.one_in(2)).then(|| (fault, usual * dice.one_of([1, 2, 6]) / 2))
    };
    Climate {
        latency_ms_max: dice.one_of([0, 1, 4]),
        stall_one_in: dice.one_of([0, 0, 100, 500]),
        cache_hit_one_in: dice.one_of([0, 1, 2]),
        removed_files_stay_readable: dice.one_in(3),
        calls_may_repeat: false,
        faults_one_in: Fault::ALL.into_iter().filter_map(rarity).collect(),
    }
}
