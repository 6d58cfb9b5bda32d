//! A paused guest, in the annex of its volume.
//!
//! The first block is the seal. It is written last, and the volume clears it before any change to
//! the disk, so a guest that can be found here is whole and belongs to this disk. What follows the
//! seal outlasts it, as the base that the next save is compared with.

use std::fs::File;
use std::sync::Arc;

use coppice_device::{BLOCK_BYTES, BlockDevice, Write};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::failed_to;
use crate::pages::{Digester, KEY_BYTES, PAGE, STRIPE, Stripes};
use crate::{Error, Machine};

/// Covers this layout, the machine's devices, and the frames of the agent in the saved memory.
const FORMAT_VERSION: u32 = 1;
const SEAL_OFFSET: u64 = 0;
const KEY_OFFSET: u64 = BLOCK_BYTES;
const FIRST_STRIPE_OFFSET: u64 = 2 * BLOCK_BYTES;
/// The machine's description takes the first stripe, the devices the next, and memory the rest.
const DEVICE_STRIPES: u64 = 15;
pub(crate) const DEVICE_BYTES_MAX: u64 = DEVICE_STRIPES * STRIPE as u64;

#[derive(Deserialize)]
struct Version {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Seal {
    version: u32,
    volume_id: u64,
    machine_bytes: usize,
    device_bytes: usize,
}

/// A guest that is stored, but not yet sealed.
pub struct Draft {
    /// The memory that differed from the last save.
    pub changed_bytes: u64,
    seal: Seal,
}

/// Where a volume keeps its paused guest.
#[derive(Clone)]
pub struct Store<D>(pub D);

/// A guest that can be resumed.
pub struct Saved {
    /// The volume that it was paused on, of which this one may be a branch.
    pub volume_id: u64,
    pub machine: Machine,
    device_bytes: usize,
}

impl<D: BlockDevice + Clone> Store<D> {
    pub async fn find(&self) -> Result<Option<Saved>, Error> {
        let block = self.block(SEAL_OFFSET).await?;
        let json = block.split(|byte| *byte == 0).next().unwrap_or_default();
        if json.is_empty() {
            return Ok(None);
        }
        let Version { version } = parse(json)?;
        if version > FORMAT_VERSION {
            return Err(Error::NewerSave(version));
        }
        let Seal { volume_id, machine_bytes, device_bytes, .. } = parse(json)?;
        let machine = parse(&self.read(0, machine_bytes).await?)?;
        Ok(Some(Saved { volume_id, machine, device_bytes }))
    }

    /// Makes the saved guest a thing of the past, but keeps its pages for the next save.
    pub async fn unseal(&self) -> Result<(), Error> {
        self.clear(BLOCK_BYTES).await
    }

    pub async fn discard(&self) -> Result<(), Error> {
        self.clear(self.0.size_bytes()).await
    }

    /// Writes nothing where nothing was ever saved.
    async fn clear(&self, length: u64) -> Result<(), Error> {
        let first = self.0.allocation(0, length.min(FIRST_STRIPE_OFFSET), 2).await?;
        if first.iter().any(|stretch| stretch.is_data) {
            self.0.write_zeroes(0, length).await?;
        }
        Ok(())
    }

    /// Stores all but the seal.
    pub async fn save(
        &self,
        volume_id: u64,
        machine: &Machine,
        devices: &[u8],
        memory: &Arc<File>,
    ) -> Result<Draft, Error> {
        self.unseal().await?;
        let digester = Arc::new(Digester::new(&self.key().await?)?);
        let changed_bytes = self.memory().save(memory, &digester).await?;
        let machine = serde_json::to_vec(machine).map_err(failed_to("describe the guest"))?;
        self.write(0, &machine, &digester).await?;
        self.write(1, devices, &digester).await?;
        let (machine_bytes, device_bytes) = (machine.len(), devices.len());
        let seal = Seal { version: FORMAT_VERSION, volume_id, machine_bytes, device_bytes };
        Ok(Draft { changed_bytes, seal })
    }

    /// The guest and its disk are durable on return.
    pub async fn seal(&self, draft: &Draft) -> Result<(), Error> {
        let seal = serde_json::to_vec(&draft.seal).map_err(failed_to("describe the guest"))?;
        self.0.write(&[Write { offset: SEAL_OFFSET, data: &padded(&seal) }]).await?;
        Ok(self.0.flush().await?)
    }

    /// Fills `memory`, and returns the state of the devices.
    pub async fn load(&self, saved: &Saved, memory: &Arc<File>) -> Result<Vec<u8>, Error> {
        self.memory().load(memory).await?;
        self.read(1, saved.device_bytes).await
    }

    fn stripes(&self) -> Stripes<D> {
        Stripes { device: self.0.clone(), start: FIRST_STRIPE_OFFSET }
    }

    fn memory(&self) -> Stripes<D> {
        Stripes { start: self.stripes().offset(1 + DEVICE_STRIPES), ..self.stripes() }
    }

    /// Of the digests. The first save makes it.
    async fn key(&self) -> Result<[u8; KEY_BYTES], Error> {
        let block = self.block(KEY_OFFSET).await?;
        if let Some(key) = block.first_chunk().filter(|key| **key != [0; KEY_BYTES]) {
            return Ok(*key);
        }
        let key: [u8; KEY_BYTES] = rand::random();
        self.0.write(&[Write { offset: KEY_OFFSET, data: &padded(&key) }]).await?;
        Ok(key)
    }

    async fn block(&self, offset: u64) -> Result<Vec<u8>, Error> {
        let mut block = vec![0; PAGE];
        self.0.read(offset, &mut block).await?;
        Ok(block)
    }

    async fn write(&self, first: u64, bytes: &[u8], digester: &Digester) -> Result<(), Error> {
        for (index, pages) in (first..).zip(padded(bytes).chunks(STRIPE)) {
            self.stripes().write(index, pages, digester).await?;
        }
        Ok(())
    }

    async fn read(&self, first: u64, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length.next_multiple_of(PAGE)];
        for (index, pages) in (first..).zip(bytes.chunks_mut(STRIPE)) {
            self.stripes().read(index, pages).await?;
        }
        bytes.truncate(length);
        Ok(bytes)
    }
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut pages = bytes.to_vec();
    pages.resize(bytes.len().next_multiple_of(PAGE), 0);
    pages
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(failed_to("read the paused guest's description"))
}
