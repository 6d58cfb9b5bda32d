//! Opens a file volume when it is first used on this host, and closes it when it is idle.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use coppice_log::LogError;
use coppice_volume::tables::VolumeId;
use coppice_volume::{Attachment, HostId, Label, Reference, VolumeError, VolumeName, Volumes};
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{FilesError, Mirrors, Mount, Owner};

const TICK: Duration = Duration::from_secs(1);
const IDLE_TIME_MAX: Duration = Duration::from_secs(30);
/// How long another host is taken to be the owner without a look at the catalog.
const ROUTE_TRUST: Duration = Duration::from_secs(1);
/// How long a restore or delete waits for requests that are under way.
const USERS_TIME_MAX: Duration = Duration::from_secs(2);
const USERS_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A volume or checkpoint. A name may pass to another volume, so the id decides.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub reference: Reference,
    pub volume_id: u64,
}

#[derive(Clone)]
pub struct Files(Arc<Shared>);

/// A volume's id, and the label of a checkpoint.
type SlotKey = (u64, Option<Label>);

struct Shared {
    volumes: Volumes,
    slots: Mutex<BTreeMap<SlotKey, Weak<Slot>>>,
    mirrors: Arc<dyn Mirrors>,
}

/// Kept alive by its users and by the task that tends it.
struct Slot {
    target: Target,
    /// Held while the volume is opened or closed.
    changing: tokio::sync::Mutex<()>,
    state: Mutex<SlotState>,
}

struct SlotState {
    owner: Option<Arc<Owner>>,
    elsewhere: Option<(HostId, Instant)>,
    users: usize,
    last_used: Instant,
}

/// Keeps a volume open.
pub struct Use {
    slot: Arc<Slot>,
    owner: Arc<Owner>,
}

impl Deref for Use {
    type Target = Arc<Owner>;

    fn deref(&self) -> &Arc<Owner> {
        &self.owner
    }
}

impl Clone for Use {
    fn clone(&self) -> Self {
        self.slot.state.lock().users += 1;
        Self { slot: self.slot.clone(), owner: self.owner.clone() }
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut state = self.slot.state.lock();
        (state.users, state.last_used) = (state.users - 1, Instant::now());
    }
}

impl Slot {
    fn try_use(self: &Arc<Self>) -> Option<Use> {
        let mut state = self.state.lock();
        let owner = state.owner.clone().filter(|owner| owner.volume().failure().is_none())?;
        state.users += 1;
        Some(Use { slot: self.clone(), owner })
    }
}

impl Files {
    pub fn new(volumes: Volumes, mirrors: Arc<dyn Mirrors>) -> Self {
        Self(Arc::new(Shared { volumes, mirrors, slots: Mutex::default() }))
    }

    fn slot(&self, target: &Target) -> Arc<Slot> {
        let (mut slots, key) =
            (self.0.slots.lock(), (target.volume_id, target.reference.label.clone()));
        slots.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let state =
                SlotState { owner: None, elsewhere: None, users: 0, last_used: Instant::now() };
            let slot = Arc::new(Slot {
                target: target.clone(),
                changing: Default::default(),
                state: state.into(),
            });
            slots.insert(key.clone(), Arc::downgrade(&slot));
            self.0.volumes.segments().runtime().spawn(tend(Arc::downgrade(&self.0), slot.clone()));
            slot
        })
    }

    /// Fails with [`VolumeError::OwnedElsewhere`] if another host serves it.
    pub async fn open(&self, target: &Target) -> Result<Use, FilesError> {
        let slot = self.slot(target);
        if let Some(open) = slot.try_use() {
            return Ok(open);
        }
        let files = self.clone();
        self.0
            .volumes
            .segments()
            .runtime()
            .complete(async move { files.open_slot(slot).await })
            .await
    }

    /// After the owner that was named has let go, or has not answered.
    pub fn forget_route(&self, target: &Target) {
        self.slot(target).state.lock().elsewhere = None;
    }

    async fn open_slot(&self, slot: Arc<Slot>) -> Result<Use, FilesError> {
        let _changing = slot.changing.lock().await;
        if let Some(open) = slot.try_use() {
            return Ok(open);
        }
        let route = slot.state.lock().elsewhere.filter(|(_, since)| since.elapsed() < ROUTE_TRUST);
        if let Some((host, _)) = route {
            return Err(VolumeError::OwnedElsewhere(host).into());
        }
        let Target { reference, volume_id } = &slot.target;
        let volumes = self.0.volumes.confined_to(Some(VolumeId(*volume_id)));
        let served = volumes.serve_files(reference).await.inspect_err(|error| {
            if let VolumeError::OwnedElsewhere(host) = error {
                let mut state = slot.state.lock();
                (state.elsewhere, state.owner, state.last_used) =
                    (Some((*host, Instant::now())), None, Instant::now());
            }
        })?;
        slot.state.lock().owner =
            Some(Owner::open(&volumes, *volume_id, served, &*self.0.mirrors).boxed().await?);
        slot.try_use().ok_or(VolumeError::Log(LogError::Fenced).into())
    }

    /// False if it is in use.
    async fn close(&self, slot: &Slot) -> Result<bool, FilesError> {
        let _changing = slot.changing.lock().await;
        let (mirror, last_used) = {
            let state = slot.state.lock();
            let sound = state.owner.as_ref().filter(|owner| owner.volume().failure().is_none());
            (sound.and_then(|owner| owner.mirror().cloned()), state.last_used)
        };
        if let Some(mirror) = mirror
            && (mirror.is_behind().await? || slot.state.lock().last_used != last_used)
        {
            return Ok(false);
        }
        let owner = {
            let mut state = slot.state.lock();
            if state.users > 0 || state.owner.as_ref().is_some_and(|owner| owner.has_mounts()) {
                return Ok(false);
            }
            state.owner.take()
        };
        if let Some(owner) = owner {
            let closed = async {
                // What cannot be dropped now is dropped when the volume is next opened.
                _ = owner.reclaim().boxed().await;
                self.0.volumes.detach(&owner.attachment).await
            };
            closed.await.inspect_err(|_| slot.state.lock().owner = Some(owner.clone()))?;
        }
        Ok(true)
    }

    async fn attachments(
        &self,
        name: &VolumeName,
    ) -> Result<Vec<(Target, Attachment)>, VolumeError> {
        let volume_id = self.0.volumes.resolve(name).await?.0;
        let all =
            self.0.volumes.attachments_of(name).await?.into_iter().filter(Attachment::is_of_files);
        Ok(all
            .map(|each| (Target { reference: each.reference.clone(), volume_id }, each))
            .collect())
    }

    /// The volume or checkpoint, if any host serves it. One whose host is gone is taken over, as
    /// its mounts may be alive.
    async fn open_if_served(&self, reference: &Reference) -> Result<Option<Use>, FilesError> {
        let attachments = self.attachments(&reference.volume).await?;
        match attachments.iter().find(|(target, _)| target.reference == *reference) {
            Some((target, _)) => self.open(target).await.map(Some),
            None => Ok(None),
        }
    }

    /// Before a checkpoint: takes in every operation that has returned on a mount.
    pub async fn settle(&self, name: &VolumeName) -> Result<(), FilesError> {
        let Some(owner) = self.open_if_served(&name.head()).await? else { return Ok(()) };
        owner.settle().boxed().await
    }

    pub async fn mounts(&self, reference: &Reference) -> Result<Vec<Mount>, FilesError> {
        Ok(self.open_if_served(reference).await?.map_or_else(Vec::new, |owner| owner.mounts()))
    }

    /// Before a restore or delete: stops serving the chosen states of a volume, unless one is mounted.
    pub async fn let_go(
        &self,
        name: &VolumeName,
        is_chosen: impl Fn(&Reference) -> bool,
        waits: bool,
    ) -> Result<(), FilesError> {
        let (mut chosen, hosts) = (self.attachments(name).await?, self.0.volumes.hosts());
        chosen.retain(|(target, _)| is_chosen(&target.reference));
        chosen.sort_by_key(|(_, attachment)| attachment.host != hosts.me());
        for (target, attachment) in chosen {
            if attachment.host != hosts.me()
                && hosts.absence(attachment.host).await.map_err(VolumeError::from)?.is_none()
            {
                return Err(VolumeError::OwnedElsewhere(attachment.host).into());
            }
            match self.open(&target).await {
                Ok(owner) if waits || !owner.has_mounts() => {
                    owner.require_unmounted().boxed().await?
                }
                Ok(_) => {}
                Err(FilesError::Volume(error)) if error.is_damage() => {
                    self.0.volumes.detach(&attachment).await?
                }
                Err(error) => return Err(error),
            }
            let (slot, deadline) = (self.slot(&target), Instant::now() + USERS_TIME_MAX);
            while !self.close(&slot).await? {
                if !waits || Instant::now() >= deadline {
                    let endpoint = "a request that is under way".to_owned();
                    return Err(
                        VolumeError::Attached { reference: target.reference, endpoint }.into()
                    );
                }
                sleep(USERS_POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    /// Those that are open. Unlike a [`Use`], asking keeps none from closing when it is idle.
    pub fn owners(&self) -> Vec<Arc<Owner>> {
        let slots = Vec::from_iter(self.0.slots.lock().values().filter_map(Weak::upgrade));
        slots.iter().filter_map(|slot| slot.state.lock().owner.clone()).collect()
    }

    /// Drops the deleted files of every open volume, so that their space can be reclaimed.
    pub async fn reclaim(&self) {
        let slots = Vec::from_iter(self.0.slots.lock().values().filter_map(Weak::upgrade));
        let reclaim = |owner: Use| async move {
            if let Err(error) = owner.reclaim().await {
                tracing::warn!(reference = %owner.attachment.reference, %error, "cannot drop deleted files");
            }
        };
        join_all(Vec::from_iter(slots.iter().filter_map(Slot::try_use).map(reclaim))).await;
    }

    /// Serves a volume that was being served by a host that is gone, or by an earlier process.
    pub async fn adopt(&self, reference: &Reference) {
        let is_here = |target: &Target| self.slot(target).state.lock().owner.is_some();
        for (target, _) in self.attachments(&reference.volume).await.unwrap_or_default() {
            if target.reference == *reference && !is_here(&target) {
                _ = self.open(&target).await;
            }
        }
    }

    /// Takes up what an earlier process of this host was serving.
    pub async fn resume(self) {
        let volumes = &self.0.volumes;
        let attachments = loop {
            match volumes.attachments().await {
                Ok(attachments) => break attachments,
                Err(_) => sleep(TICK).await,
            }
        };
        for Attachment { reference, .. } in attachments.into_iter().filter(Attachment::is_of_files)
        {
            if let Err(error) = self.open_if_served(&reference).await {
                tracing::warn!(%reference, %error, "cannot serve a file volume again");
            }
        }
    }
}

/// Runs until the slot is idle, or the engine is gone.
async fn tend(files: Weak<Shared>, slot: Arc<Slot>) {
    let mut was_failing = false;
    loop {
        sleep(TICK).await;
        let Some(files) = files.upgrade().map(Files) else { return };
        let (owner, last_used) = {
            let state = slot.state.lock();
            (state.owner.clone(), state.last_used)
        };
        let tended = match &owner {
            Some(owner) if owner.volume().failure().is_some() => {
                files.open_slot(slot.clone()).await.map(drop)
            }
            Some(owner) if owner.has_mounts() || last_used.elapsed() < IDLE_TIME_MAX => {
                owner.tend().boxed().await
            }
            Some(owner) => {
                async { owner.tend().boxed().await.and(files.close(&slot).await.map(drop)) }.await
            }
            None => {
                let mut slots = files.0.slots.lock();
                if Arc::strong_count(&slot) == 1 && slot.state.lock().owner.is_none() {
                    slots.remove(&(slot.target.volume_id, slot.target.reference.label.clone()));
                    return;
                }
                Ok(())
            }
        };
        match &tended {
            Err(FilesError::Volume(VolumeError::NotFound(_))) => slot.state.lock().owner = None,
            Err(FilesError::Volume(VolumeError::OwnedElsewhere(_))) | Ok(()) => {}
            Err(_) if was_failing => {}
            Err(error) => {
                tracing::warn!(reference = %slot.target.reference, %error, "cannot tend a file volume")
            }
        }
        was_failing = tended.is_err();
    }
}
