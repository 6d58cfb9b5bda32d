//! A client that has a volume to itself: it attaches it, uses it and detaches it.

use coppice_device::BlockDevice;
use coppice_engine::{Attachment, BlockVolume, Error, VolumeError, VolumeName};
use coppice_log::LogError;
use futures::future::{join, join_all};

use super::Workload;
use super::io::is_alive;
use crate::model::{Image, Phase, may_lose_writes};

impl Workload<'_> {
    pub(super) async fn own(&self, name: &VolumeName) -> Option<()> {
        self.reconcile(name).await?;
        let Some(device) = self.connect(name).await else {
            if self.dice.one_in(2) {
                self.delete_volume(name).await;
            }
            return None;
        };
        let requests = async |_| {
            while !self.dice.one_in(12) && is_alive(&device).await && self.proceeds().await {
                self.request(name, &device).await;
            }
        };
        let commands = async {
            while !self.dice.one_in(4) && self.proceeds().await {
                self.command(name, &device).await;
            }
        };
        join(join_all((0..self.dice.within(1..=4)).map(requests)), commands).await;

        // What stays attached meets the next crash with its writes unflushed.
        let detaches = self.operations_left.get() > 0 && self.dice.one_in(2);
        let began = self.tick();
        let is_detached = detaches && self.detach_all(name).await.is_some();
        // Detaching fences the device, but one that had stopped before keeps its own failure.
        let ended_well =
            is_detached && matches!(device.failure(), Some(VolumeError::Log(LogError::Fenced)));
        if !ended_well && !is_alive(&device).await {
            self.volume(name).interrupt(began);
        } else if is_detached {
            drop(device);
            self.is_durable(name, began);
            if self.dice.one_in(3) {
                self.delete_volume(name).await;
            } else {
                self.restore(name).await;
            }
        }
        Some(())
    }

    /// `None` if the volume is gone.
    pub(super) async fn reconcile(&self, name: &VolumeName) -> Option<()> {
        let listed = self.persist("list", async || self.engine.list().await).await?;
        self.model().reconcile(name, &listed).then_some(())
    }

    /// A writable device whose contents the model knows. `None` only if there is damage.
    pub(super) async fn connect(&self, name: &VolumeName) -> Option<BlockVolume> {
        let (device, has_carried_on) = self.attach(name).await?;
        self.volume(name).recovered(self.weather.harm(), has_carried_on);
        if self.volume(name).phase == Phase::Fresh {
            let expected = self.volume(name).head.clone();
            let shown = self.read_whole(&name.head(), &device, &expected).await?;
            let mut volume = self.volume(name);
            let size_bytes = volume.head.size_bytes.clone();
            volume.head = Image { size_bytes, ..Image::exactly(shown, device.size_bytes()) };
            (volume.phase, volume.harm_before) = (Phase::Live, self.weather.harm());
        }
        Some(device)
    }

    /// The device, and whether its attachment carries on from before.
    async fn attach(&self, name: &VolumeName) -> Option<(BlockVolume, bool)> {
        let earlier = self.volume(name).attachment.clone();
        if let Some((attachment, harm_before)) = earlier {
            let reattach = async || match self.engine.reattach(&attachment).await {
                Err(Error::Volume(VolumeError::WritesLost(_))) => Ok(None),
                outcome => outcome.map(Some),
            };
            if let Some(device) = self.persist("reattach", reattach).await? {
                return Some((device, true));
            }
            let is_excused = may_lose_writes(harm_before, self.weather.harm());
            assert!(is_excused, "{name} claims to have lost writes without cause");
            self.weather.count("excused errors", "writes lost");
            let now = self.tick();
            self.volume(name).interrupt(now);
        }
        let harm = self.weather.harm();
        let attach = async || {
            self.detach_all(name).await;
            self.engine.attach(&name.head(), &name.to_string(), false).await
        };
        let (attachment, device) = self.persist("attach", attach).await?;
        self.volume(name).attachment = Some((attachment, harm));
        Some((device, false))
    }

    /// Also ends those that a command with an unknown outcome has made.
    pub(super) async fn detach_all(&self, name: &VolumeName) -> Option<()> {
        let all = self.persist("attachments", async || self.engine.attachments().await).await?;
        let known = self.volume(name).attachment.take();
        assert!(known.is_none_or(|(known, _)| all.contains(&known)), "{name} lost its attachment");
        let is_ours = |attachment: &&Attachment| attachment.reference.volume == *name;
        for attachment in all.iter().filter(is_ours) {
            self.persist("detach", async || self.engine.detach(attachment).await).await?;
        }
        Some(())
    }
}
