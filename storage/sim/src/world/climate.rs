use std::collections::BTreeMap;

/// How a world behaves. The default answers at once, caches nothing and never fails.
#[derive(Clone, Debug, Default)]
pub struct Climate {
    pub latency_ms_max: u64,
    /// How rarely a step takes seconds.
    pub stall_one_in: u32,
    pub cache_hit_one_in: u32,
    pub removed_files_stay_readable: bool,
    /// Whether a disk's calls come over a network, so that making a file twice is no bug.
    pub calls_may_repeat: bool,
    pub faults_one_in: BTreeMap<Fault, u32>,
}

/// A call on the disk or on a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Create,
    Open,
    Settle,
    Truncate,
    Remove,
    List,
    Append,
    Sync,
    Read,
    ReadDevice,
    Get,
    Scan,
    Commit,
    Revision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// After none, some or all of the bytes have landed.
    Append,
    Read,
    /// The device never gets some of the dirty data, which the cache goes on showing.
    Sync,
    /// Creating, opening, truncating, removing or listing fails.
    Directory,
    /// Something else takes nearly all the free space for a while.
    Full,
    /// Every call on the stores fails for a while.
    Outage,
    CommitRefused,
    /// The commit is applied, and reported as failed.
    CommitUnanswered,
    BitFlip,
    /// A write lands on another place of the device than its own.
    Misdirect,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::Append,
        Self::Read,
        Self::Sync,
        Self::Directory,
        Self::Full,
        Self::Outage,
        Self::CommitRefused,
        Self::CommitUnanswered,
        Self::BitFlip,
        Self::Misdirect,
    ];

    /// Whether it changes stored bytes without a word.
    pub fn is_damage(self) -> bool {
        matches!(self, Self::BitFlip | Self::Misdirect)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Append => "failed append",
            Self::Read => "failed read",
            Self::Sync => "failed sync",
            Self::Directory => "failed directory call",
            Self::Full => "full disk",
            Self::Outage => "catalog outage",
            Self::CommitRefused => "refused commit",
            Self::CommitUnanswered => "unanswered commit",
            Self::BitFlip => "flipped bit",
            Self::Misdirect => "misdirected write",
        }
    }
}

/// What the world has done so far, which is all that excuses the engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Harm {
    pub faults: u64,
    pub faults_in_this_life: u64,
    pub failed_syncs: u64,
    pub power_cuts: u64,
    pub is_damaged: bool,
}

impl Harm {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self { is_damaged: true, .. } => "with damage",
            Self { faults: 0, .. } => "with crashes only",
            _ => "with errors",
        }
    }
}
