//! The meaning of each vhost-user message. The `vhost` crate frames and checks them.

use std::fs::File;
use std::sync::Arc;

use coppice_device::BlockDevice;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;

use crate::config::{self, Features, MEMORY_REGIONS_MAX, QUEUE_SIZE_MAX, QUEUES_MAX};
use crate::dirty_log::DirtyLog;
use crate::doorbell::{Call, Kick};
use crate::fault::Fault;
use crate::in_flight::Records;
use crate::memory::Memory;
use crate::session::{Common, RingSettings, Session};

fn not_offered<T>(what: &'static str) -> Result<T> {
    Err(Fault::NotOffered(what).into())
}

impl<D: BlockDevice> Session<D> {
    fn set_common(&mut self, set: impl FnOnce(&mut Common)) -> Result<()> {
        Ok(self.change_common(|common| {
            set(common);
            Ok(())
        })?)
    }

    fn set_ring<T>(&mut self, index: u32, set: impl FnOnce(&mut RingSettings) -> T) -> Result<T> {
        Ok(self.change_ring(index, |ring, _| Ok(set(ring)))?)
    }
}

impl<D: BlockDevice> VhostUserBackendReqHandlerMut for Session<D> {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.forget_rings();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(Features::offered(self.disk.device.is_read_only()).0)
    }

    /// QEMU passes on bits that only concern its own transport, so unknown ones are let through.
    fn set_features(&mut self, features: u64) -> Result<()> {
        if Features(features).has(VIRTIO_F_RING_PACKED) {
            return not_offered("packed rings");
        }
        self.set_common(|common| common.features = Features(features))
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
            | VhostUserProtocolFeatures::INFLIGHT_SHMFD
            | VhostUserProtocolFeatures::LOG_SHMFD)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUES_MAX.into())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        Ok(config::read(self.disk.device.size_bytes(), offset, size))
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MEMORY_REGIONS_MAX as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        let mut memory = Memory::default();
        regions.iter().zip(files).try_for_each(|(region, file)| memory.add(*region, file))?;
        self.set_common(|common| common.memory = memory).map(|()| None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.change_common(|common| common.memory.add(**region, file))?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        Ok(self.change_common(|common| common.memory.remove(**region))?)
    }

    fn get_inflight_fd(&mut self, shape: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        Ok(Records::create(shape)?)
    }

    fn set_inflight_fd(&mut self, shape: &VhostUserInflight, file: File) -> Result<()> {
        let records = Records::open(shape, file)?;
        self.set_common(|common| common.records = Some(records))
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        if !size.is_power_of_two() || size > QUEUE_SIZE_MAX.into() {
            return Err(Fault::QueueSize(size).into());
        }
        self.set_ring(index, |ring| ring.size = Some(size as u16))
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        Ok(self.change_ring(index, |ring, common| {
            let [descriptors, available, used] =
                [descriptors, available, used].map(|address| common.memory.translate(address));
            ring.addresses = Some([descriptors?, available?, used?]);
            Ok(())
        })?)
    }

    fn set_vring_base(&mut self, index: u32, position: u32) -> Result<()> {
        self.set_ring(index, |ring| ring.position = position as u16)
    }

    /// Stops the ring until it gets a new kick descriptor.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.set_ring(index, |ring| {
            ring.kick = None;
            VhostUserVringState::new(index, ring.position.into())
        })
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let kick = Kick::new(file.ok_or(Fault::NotOffered("a ring without kicks"))?)?;
        self.set_ring(index.into(), |ring| ring.kick = Some(Arc::new(kick)))
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let call = file.map(Call::new).transpose()?;
        self.set_ring(index.into(), |ring| ring.call = call.map(Arc::new))
    }

    /// A broken ring ends the connection, which every front end notices.
    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        self.set_ring(index, |ring| ring.is_enabled = is_enabled)
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        not_offered("a writable configuration")
    }

    fn reset_device(&mut self) -> Result<()> {
        not_offered("a device reset")
    }

    fn set_log_base(&mut self, shape: &VhostUserLog, file: File) -> Result<()> {
        let log = DirtyLog::open(shape, file)?;
        self.set_common(|common| common.log = Some(log))
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        not_offered("a transfer of device state")
    }

    fn check_device_state(&mut self) -> Result<()> {
        not_offered("a transfer of device state")
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        not_offered("a display")
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        not_offered("a shared object")
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        not_offered("device memory")
    }
}
