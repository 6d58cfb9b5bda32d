use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes shared by a whole host. Those who wait for it are served in order.
#[derive(Clone, Debug)]
pub struct Budget {
    whole: Pool,
    /// What its holder may take of the whole.
    share: Option<Pool>,
    shares: Arc<Mutex<BTreeMap<u64, Weak<Semaphore>>>>,
}

#[derive(Clone, Debug)]
struct Pool {
    available: Arc<Semaphore>,
    capacity_bytes: u32,
}

/// Bytes taken from a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Pool {
    fn new(capacity_bytes: u64) -> Self {
        let capacity_bytes = u32::try_from(capacity_bytes).unwrap_or(u32::MAX);
        Self { available: Arc::new(Semaphore::new(capacity_bytes as usize)), capacity_bytes }
    }

    async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        // The semaphore is never closed.
        self.available.clone().acquire_many_owned(self.permits(bytes)).await.ok()
    }

    fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.available.clone().try_acquire_many_owned(self.permits(bytes)).ok()
    }

    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes).unwrap_or(u32::MAX).min(self.capacity_bytes)
    }
}

impl Budget {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { whole: Pool::new(capacity_bytes), share: None, shares: Arc::default() }
    }

    /// The same budget, of which all who name this `holder` can together take only `bytes`. A budget's
    /// shares must all be of one size.
    pub fn share(&self, holder: u64, bytes: u64) -> Self {
        let (mut shares, mut share) = (self.shares.lock(), Pool::new(bytes));
        match shares.get(&holder).and_then(Weak::upgrade) {
            Some(available) => share.available = available,
            None => {
                shares.retain(|_, share| share.strong_count() > 0);
                shares.insert(holder, Arc::downgrade(&share.available));
            }
        }
        Self { share: Some(share), ..self.clone() }
    }

    /// A quarter for each tenant, and the whole for nobody in particular.
    pub fn for_tenant(&self, tenant: Option<u64>) -> Self {
        let quarter_bytes = u64::from(self.whole.capacity_bytes.div_ceil(4));
        tenant.map_or_else(|| self.clone(), |tenant| self.share(tenant, quarter_bytes))
    }

    /// Waits for `bytes`. A request larger than the whole budget takes all of it.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        // First, so that a holder who wants more than its share stands in nobody's way.
        let own = if let Some(share) = &self.share { share.take(bytes).await } else { None };
        Reservation { _permits: [own, self.whole.take(bytes).await] }
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let own = if let Some(share) = &self.share { Some(share.try_take(bytes)?) } else { None };
        Some(Reservation { _permits: [own, Some(self.whole.try_take(bytes)?)] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_takes_a_quarter_however_often_it_asks() {
        let budget = Budget::new(400);
        let held = budget.for_tenant(Some(1)).try_reserve(100).unwrap();
        assert!(budget.for_tenant(Some(1)).try_reserve(1).is_none());
        let _other = budget.for_tenant(Some(2)).try_reserve(100).unwrap();
        let _rest = budget.for_tenant(None).try_reserve(200).unwrap();
        assert!(budget.for_tenant(Some(3)).try_reserve(1).is_none());
        drop(held);
        assert!(budget.for_tenant(Some(1)).try_reserve(100).is_some());
    }
}
