//! Memory for the large bodies that go one way.

use std::time::Duration;

use coppice_engine::Engine;
use coppice_objects::CHUNK_BYTES_MAX;
use coppice_runtime::{Budget, Reservation};
use tokio::time::timeout;

use crate::Result;
use crate::error::{fault, of_engine};

/// A body this short takes no more than its connection's own buffer.
const UNCOUNTED_BYTES_MAX: u64 = 64 << 10;
/// One chunk on the wire and one in the volume.
const TRANSFER_BYTES: u64 = 2 * CHUNK_BYTES_MAX as u64;
const QUEUE_TIME_MAX: Duration = Duration::from_secs(30);
/// No volume has this id.
const ADMINS: u64 = 0;

pub struct Buffers {
    shared: Budget,
    /// One transfer for each tenant beside the budget, so that others' stalled ones never stop it.
    guaranteed: Budget,
}

impl Buffers {
    pub fn new(shared_bytes: u64) -> Self {
        Self { shared: Budget::new(shared_bytes), guaranteed: Budget::new(u64::MAX) }
    }

    pub async fn reserve(
        &self,
        engine: &Engine,
        tenant: Option<u64>,
        length: u64,
    ) -> Result<Option<Reservation>> {
        if length <= UNCOUNTED_BYTES_MAX {
            return Ok(None);
        }
        let (mut shared, bytes) =
            (self.shared.for_tenant(tenant), length.min(TRANSFER_BYTES) as usize);
        if let Some(tenant) = tenant {
            let account = engine.quotas().account(tenant).await;
            shared = shared.paced(account.map_err(|error| of_engine(error.into()))?);
        }
        let own = self.guaranteed.share(tenant.unwrap_or(ADMINS), TRANSFER_BYTES);
        let either = async {
            tokio::select! {
                biased;
                reserved = own.reserve(bytes) => reserved,
                reserved = shared.reserve(bytes) => reserved,
            }
        };
        let busy = |_| fault(503, "SlowDown", "too many transfers are under way: try again");
        timeout(QUEUE_TIME_MAX, either).await.map(Some).map_err(busy)
    }
}
