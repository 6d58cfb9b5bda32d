//! One volume's way from host to host.

use std::collections::BTreeMap;
use std::rc::Rc;

use coppice_device::BLOCK_BYTES;
use coppice_engine::{Attachment, BlockVolume, Reference, VolumeName};
use coppice_volume::tables::VolumeId;
use futures::future::join_all;
use futures::{StreamExt, stream};

use super::Trial;
use super::commands::Capture;
use super::session::{Session, Tenure};
use crate::model::{Stamp, parse};
use crate::workload::io::{all_sectors, read};
use crate::world::cluster::Host;

pub(super) struct Volume {
    pub name: VolumeName,
    pub id: VolumeId,
    /// The latest.
    pub tenure: Rc<Tenure>,
    /// The attachment of that tenure.
    pub served: Option<(Attachment, Host)>,
    /// The checkpoints and branches that were acknowledged.
    pub captures: BTreeMap<Reference, Capture>,
    pub restores: usize,
    /// The target of a restore that may still happen, after which the volume is left alone.
    pub restoring: Option<Vec<Stamp>>,
}

#[expect(clippy::expect_used, reason = "a failure of the simulation is a panic")]
impl Trial<'_> {
    pub(super) async fn create(&self) -> Volume {
        let (host, name) = (self.some_host(), parse(&format!("volume-{}", self.serial())));
        let create = host.engine.create(&name, self.dice.within(4..24) * BLOCK_BYTES);
        let id =
            VolumeId(self.command("create", &host, create).await.expect("it is calm").volume_id);
        let tenure = Tenure::new(id, None, Vec::new());
        Volume {
            name,
            id,
            tenure,
            served: None,
            captures: BTreeMap::new(),
            restores: 0,
            restoring: None,
        }
    }

    /// Gives commands one after another, while the clients that they start run beside them.
    pub(super) async fn drive(&self, volume: &mut Volume) {
        let steps = stream::unfold(volume, async |volume| {
            if self.is_calm.get() || volume.restoring.is_some() {
                return None;
            }
            Some((stream::iter(Box::pin(self.step(volume)).await), volume))
        });
        steps.flatten().for_each_concurrent(None, |session| self.serve(session)).await;
    }

    async fn step(&self, volume: &mut Volume) -> Vec<Session> {
        let is_served = volume.tenure.is_served.get();
        self.pause(if is_served { 900 } else { 300 }).await;
        let is_orphan = volume.served.as_ref().is_some_and(|(_, host)| !host.process.is_running());
        match self.dice.within(0..if is_orphan { 40 } else { 18 }) {
            0..4 => self.capture(volume).await,
            4 => self.delete_capture(volume).await,
            5 => self.read_some_capture(volume).await,
            6 => self.reclaim().await,
            7 if !is_served => self.restore(volume).await,
            8 => _ = self.detach_all(volume).await,
            9..12 if !is_served && !volume.tenure.is_to_be_detached.get() => {
                return self.reattach(volume).await;
            }
            _ => {
                if !is_served && self.dice.one_in(if is_orphan { 4 } else { 2 }) {
                    self.detach_all(volume).await;
                }
                let count = self.dice.one_of([1, 1, 2]);
                return self.attach(volume, (0..count).map(|_| self.some_host())).await;
            }
        }
        Vec::new()
    }

    pub(super) async fn detach_all(&self, volume: &Volume) -> Option<()> {
        let host = self.some_host();
        let listed = host.engine.attachments_of(&volume.name);
        for attachment in self.command("list attachments", &host, listed).await? {
            volume.tenure.is_to_be_detached.set(true);
            host.stop_client(&attachment);
            self.command("detach", &host, host.engine.detach(&attachment)).await?;
        }
        Some(())
    }

    /// Has each of `hosts` try at the same time.
    pub(super) async fn attach(
        &self,
        volume: &mut Volume,
        hosts: impl Iterator<Item = Host>,
    ) -> Vec<Session> {
        let (reference, owner) = (volume.name.head(), self.claim(volume.id).await);
        let attach = async |host: Host| {
            let endpoint = self.serial().to_string();
            let attach = host.engine.attach(&reference, &endpoint, false);
            let (attachment, device) = self.command("attach", &host, attach).await?;
            if owner.and_then(|claim| claim.owner).is_some_and(|owner| owner != attachment.host) {
                self.count("operations", "take over");
            }
            Some((host, attachment, device))
        };
        let attached = join_all(hosts.map(attach)).await.into_iter().flatten().collect();
        self.succeed(volume, attached).await
    }

    /// As a host does when it starts. It must refuse unless every completed write is there.
    async fn reattach(&self, volume: &mut Volume) -> Vec<Session> {
        let host = self.some_host();
        let reattach = async {
            let all = host.engine.attachments().await.ok()?;
            let (attachment, _) = volume
                .served
                .clone()
                .filter(|(served, life)| life.process.is_dead() && all.contains(served))?;
            let device = host.engine.reattach(&attachment).await.ok()?;
            Some((host.clone(), attachment, device))
        };
        let Some(attached) = host.process.run(reattach).await.flatten() else { return Vec::new() };
        self.count("operations", "reattach");
        volume.tenure.durable.set(self.tick());
        self.succeed(volume, vec![attached]).await
    }

    /// Holds what new devices show against the last tenure, and starts one for each.
    async fn succeed(
        &self,
        volume: &mut Volume,
        attached: Vec<(Host, Attachment, BlockVolume)>,
    ) -> Vec<Session> {
        let (claim, mut sessions) = (self.claim(volume.id).await, Vec::new());
        for (host, attachment, device) in attached {
            let claim = claim.filter(|claim| claim.owner == Some(attachment.host));
            let shown = match host.process.run(read(&device, &all_sectors(&device))).await {
                Some(Ok(shown)) => shown,
                Some(Err(error)) => {
                    let is_deposed = self.claim(volume.id).await != claim;
                    assert!(is_deposed || self.has_disk_errors.get(), "a first read: {error}");
                    continue;
                }
                None => continue,
            };
            let last = &volume.tenure;
            last.check_prefix(last.durable.get(), &shown, "a new owner finds the wrong data");
            last.legacy.replace(Some(shown.clone()));
            volume.tenure = Tenure::new(volume.id, claim, shown);
            volume.served = Some((attachment.clone(), host.clone()));
            sessions.push(Session { host, attachment, device, tenure: volume.tenure.clone() });
        }
        // Of two that both succeeded, the one that was read first may be the later.
        if let [first, second] = &sessions[..]
            && claim.and_then(|claim| claim.owner) == Some(first.attachment.host)
        {
            second.tenure.legacy.replace(first.tenure.legacy.take());
            volume.tenure = first.tenure.clone();
            volume.served = Some((first.attachment.clone(), first.host.clone()));
        }
        sessions.iter().for_each(|session| session.tenure.is_served.set(true));
        sessions
    }
}
