//! Runs requests side by side, until the attachment ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use coppice_device::{BlockDevice, DeviceError};
use coppice_runtime::{Budget, Reservation};
use fuser::Errno;
use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::RwLock;

/// Each request holds it. It is emptied when the attachment ends.
pub type Gate<D> = Arc<RwLock<Option<Arc<D>>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Company {
    Any,
    Alone,
}

pub struct Requests<D> {
    gate: Gate<D>,
    buffers: Budget,
    runtime: Handle,
    faults: Arc<Faults>,
}

struct Faults {
    name: String,
    has_reported: AtomicBool,
}

impl<D: BlockDevice> Requests<D> {
    pub fn new(name: &str, device: Arc<D>, buffers: Budget) -> Self {
        let faults = Arc::new(Faults { name: name.to_owned(), has_reported: false.into() });
        Self { gate: Arc::new(Some(device).into()), buffers, runtime: Handle::current(), faults }
    }

    pub fn gate(&self) -> Gate<D> {
        self.gate.clone()
    }

    /// Waits, so that further requests stay in the kernel while the host has no room for them.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let reserved = self.buffers.try_reserve(bytes);
        reserved.unwrap_or_else(|| self.runtime.block_on(self.buffers.reserve(bytes)))
    }

    /// A request that need not wait is finished on this thread.
    pub fn run<T, F: Future<Output = Result<T, DeviceError>> + Send>(
        &self,
        company: Company,
        work: impl FnOnce(Arc<D>) -> F + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let (gate, faults) = (self.gate.clone(), self.faults.clone());
        let mut request = Box::pin(async move {
            let (shared, sole);
            let device = if company == Company::Alone {
                sole = gate.write().await;
                sole.clone()
            } else {
                shared = gate.read().await;
                shared.clone()
            };
            reply(match device {
                Some(device) => work(device).await.map_err(|error| faults.errno(&error)),
                None => Err(Errno::EIO),
            });
        });
        if request.as_mut().now_or_never().is_none() {
            self.runtime.spawn(request);
        }
    }
}

impl Faults {
    fn errno(&self, error: &DeviceError) -> Errno {
        match error {
            DeviceError::OutOfRange | DeviceError::NoSpace => Errno::ENOSPC,
            DeviceError::Unaligned => Errno::EINVAL,
            DeviceError::ReadOnly => Errno::EROFS,
            DeviceError::Io(_) => {
                if !self.has_reported.swap(true, Ordering::Relaxed) {
                    tracing::warn!(name = self.name, %error, "a request on a file failed");
                }
                Errno::EIO
            }
        }
    }
}
