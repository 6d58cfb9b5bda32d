use std::sync::atomic::AtomicI64;

use coppice_device::{Allocation, DeviceError, MemoryDevice};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::memory::create;

const STRIPES: usize = 5;

/// Stops in the midst of a change once its allowance of blocks and clears is spent.
#[derive(Clone)]
struct Flaky(Arc<(MemoryDevice, AtomicI64)>);

impl Flaky {
    fn spend(&self) -> Result<&MemoryDevice, DeviceError> {
        let is_spent = self.0.1.fetch_sub(1, Ordering::Relaxed) <= 0;
        if is_spent { Err(DeviceError::NoSpace) } else { Ok(&self.0.0) }
    }
}

impl BlockDevice for Flaky {
    fn size_bytes(&self) -> u64 {
        self.0.0.size_bytes()
    }

    fn is_read_only(&self) -> bool {
        false
    }

    async fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), DeviceError> {
        self.0.0.read(offset, buffer).await
    }

    async fn write(&self, writes: &[Write<'_>]) -> Result<(), DeviceError> {
        for write in writes {
            self.spend()?.write(&[*write]).await?;
        }
        Ok(())
    }

    async fn write_zeroes(&self, offset: u64, length: u64) -> Result<(), DeviceError> {
        self.spend()?.write_zeroes(offset, length).await
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    async fn allocation(
        &self,
        at: u64,
        length: u64,
        _: usize,
    ) -> Result<Vec<Allocation>, DeviceError> {
        self.0.0.allocation(at, length, 1).await
    }

    async fn prefetch(&self, _: u64, _: u64) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn contents(memory: &File) -> Vec<u8> {
    let mut bytes = vec![0; STRIPES * STRIPE];
    memory.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// Pages take few values, so they often return to what a stale digest would describe.
#[tokio::test]
async fn a_save_is_exact_whatever_earlier_saves_were_cut_short() {
    let device = MemoryDevice::new(vec![0; STRIPES * STORED_STRIPE_BYTES as usize], false);
    let stripes = Stripes { device: Flaky(Arc::new((device, 0.into()))), start: 0 };
    let digester = Arc::new(Digester::new(&[7; KEY_BYTES]).unwrap());
    let blank = || Arc::new(create((STRIPES * STRIPE) as u64).unwrap());
    let (mut dice, mut memory, mut failures) = (SmallRng::seed_from_u64(8), blank(), 0);
    for round in 0..200 {
        if round % 20 == 0 {
            memory = blank();
        } else if round % 20 == 15 {
            // Enough to be loaded as a huge page.
            memory.write_all_at(&vec![4; HUGE_PAGE - 9 * PAGE], HUGE_PAGE as u64).unwrap();
        }
        for _ in 0..dice.random_range(0..5) {
            let offset = dice.random_range(0..STRIPES) * STRIPE + dice.random_range(0..2) * PAGE;
            memory.write_all_at(&[dice.random_range(0..3); PAGE], offset as u64).unwrap();
        }
        let allowance = if dice.random() { dice.random_range(0..8) } else { i64::MAX };
        stripes.device.0.1.store(allowance, Ordering::Relaxed);
        if stripes.save(&memory, &digester).await.is_err() {
            failures += 1;
            continue;
        }
        let loaded = blank();
        stripes.load(&loaded).await.unwrap();
        assert!(contents(&loaded) == contents(&memory), "round {round}");
        stripes.device.0.1.store(i64::MAX, Ordering::Relaxed);
        assert_eq!(stripes.save(&memory, &digester).await.unwrap(), 0);
    }
    assert!(failures > 30);
    memory.write_all_at(&[9], 5).unwrap();
    stripes.device.0.1.store(i64::MAX, Ordering::Relaxed);
    stripes.save(&memory, &digester).await.unwrap();
    memory.write_all_at(&[10], 5).unwrap();
    assert_eq!(stripes.save(&memory, &digester).await.unwrap(), BLOCK_BYTES);
}
