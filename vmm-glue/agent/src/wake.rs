use std::time::Duration;

pub const SEED_BYTES: usize = 32;

/// What a guest cannot know after it was stopped or copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wake {
    pub since_epoch: Duration,
    pub seed: [u8; SEED_BYTES],
    pub host_name: String,
}

impl Wake {
    /// The time in nanoseconds (8 bytes, little-endian), the seed and the name.
    pub fn encode(&self) -> Vec<u8> {
        let time = (self.since_epoch.as_nanos() as u64).to_le_bytes();
        [&time[..], &self.seed, self.host_name.as_bytes()].concat()
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let (time, rest) = payload.split_first_chunk()?;
        let (seed, name) = rest.split_first_chunk()?;
        Some(Self {
            since_epoch: Duration::from_nanos(u64::from_le_bytes(*time)),
            seed: *seed,
            host_name: str::from_utf8(name).ok()?.to_owned(),
        })
    }
}
