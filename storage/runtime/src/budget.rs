use std::collections::BTreeMap;
use std::fmt::Debug;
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
    /// What all who are slow may together take of the whole.
    slow: Pool,
    pace: Option<Arc<dyn Pace>>,
}

/// Tells whether a budget's holder is made to wait, just now, with what it has reserved.
pub trait Pace: Debug + Send + Sync {
    fn is_slow(&self) -> bool;
}

#[derive(Clone, Debug)]
struct Pool {
    available: Arc<Semaphore>,
    capacity_bytes: u32,
}

/// Bytes taken from a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation {
    _permits: [Option<OwnedSemaphorePermit>; 3],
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
        let [whole, slow] = [capacity_bytes, capacity_bytes.div_ceil(2)].map(Pool::new);
        Self { whole, share: None, shares: Arc::default(), slow, pace: None }
    }

    /// The same budget, of which all who are slow can together take only half.
    pub fn paced(self, pace: Arc<dyn Pace>) -> Self {
        Self { pace: Some(pace), ..self }
    }

    /// The pool of the slow if the holder is one of them, and how much a request counts for. One
    /// that is larger than a slow holder's share must not reach past that pool into the whole.
    fn terms(&self, bytes: usize) -> (Option<&Pool>, usize) {
        if !self.pace.as_ref().is_some_and(|pace| pace.is_slow()) {
            return (None, bytes);
        }
        (Some(&self.slow), self.share.as_ref().unwrap_or(&self.slow).permits(bytes) as usize)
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
        let (slow, bytes) = self.terms(bytes);
        let slow = if let Some(slow) = slow { slow.take(bytes).await } else { None };
        Reservation { _permits: [own, slow, self.whole.take(bytes).await] }
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let own = if let Some(share) = &self.share { Some(share.try_take(bytes)?) } else { None };
        let (slow, bytes) = self.terms(bytes);
        let slow = if let Some(slow) = slow { Some(slow.try_take(bytes)?) } else { None };
        Some(Reservation { _permits: [own, slow, Some(self.whole.try_take(bytes)?)] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Pace for bool {
        fn is_slow(&self) -> bool {
            *self
        }
    }

    #[test]
    fn the_slow_leave_half_however_many_they_are_and_however_much_they_ask() {
        let budget = Budget::new(400);
        let take = |tenant, is_slow: bool, bytes| {
            budget.for_tenant(Some(tenant)).paced(Arc::new(is_slow)).try_reserve(bytes)
        };
        let _slow = [take(1, true, 100).unwrap(), take(2, true, 1000).unwrap()];
        assert!(take(3, true, 1).is_none());
        let _others = [take(4, false, 100).unwrap(), take(5, false, 100).unwrap()];
    }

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
