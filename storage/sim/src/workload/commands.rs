//! Commands that make, change and delete volumes and checkpoints.
//!
//! The model hears of each before the engine does, as a crash may leave its outcome unknown.

use coppice_device::{BLOCK_BYTES, SECTOR_BYTES};
use coppice_engine::{BlockVolume, ErrorKind, Label, Reference, VolumeName};

use super::io::{is_alive, send};
use super::{VOLUMES_MAX, Workload};
use crate::model::{Checkpoint, Image, Volume};

const CHECKPOINTS_MAX: usize = 3;

impl Workload<'_> {
    fn some_size_bytes(&self) -> u64 {
        self.dice.within(1..self.dice.one_of([8, 60, 120])) * BLOCK_BYTES
            + self.dice.one_of([0, 0, 3]) * SECTOR_BYTES
    }

    /// Runs a command that makes volume `name` with `image`, and succeeds if `make` is `Some`.
    async fn make<T>(
        &self,
        name: &VolumeName,
        image: Image,
        make: impl Future<Output = Option<T>>,
    ) {
        self.model()
            .volumes
            .insert(name.clone(), Volume { is_claimed: true, ..Volume::new(image) });
        let is_certain = make.await.is_some();
        self.volume(name).is_certain = is_certain;
        self.release(name);
    }

    pub(super) async fn create(&self) {
        let (name, size_bytes) = (self.new_name("made"), self.some_size_bytes());
        let create = async { self.judge("create", self.engine.create(&name, size_bytes).await) };
        self.make(&name, Image::exactly(Vec::new(), size_bytes), create).await;
    }

    pub(super) async fn import(&self) {
        let (name, size_bytes) = (self.new_name("imported"), self.some_size_bytes());
        let Some(staged) = self.judge("stage", self.engine.stage(&name, size_bytes).await) else {
            return;
        };
        let mut image = Image::exactly(Vec::new(), size_bytes);
        for _ in 0..self.dice.within(0..12) {
            let (began, pieces) = (self.tick(), self.some_writes(staged.device()));
            if self.judge("write", send(staged.device(), &pieces).await).is_none() {
                return;
            }
            image.history.begin(began, &pieces);
            image.history.end(began, self.tick(), true);
        }
        image.window = self.tick()..self.tick();
        if self.dice.one_in(4) {
            self.judge("abort", staged.abort().await);
        } else {
            self.make(&name, image, async { self.judge("commit", staged.commit().await) }).await;
        }
    }

    /// Its owner may delete the checkpoint at any time.
    pub(super) async fn branch_checkpoint(&self) {
        let Some((source, image)) = self.some_checkpoint() else { return };
        let name = self.new_name("branch");
        let branch = async {
            match self.engine.branch(&source, &name).await {
                Err(error) if self.was_deleted(&source, error.kind()) => None,
                outcome => self.judge("branch", outcome),
            }
        };
        self.make(&name, image, branch).await;
    }

    pub(super) fn some_checkpoint(&self) -> Option<(Reference, Image)> {
        self.dice.pick(self.model().checkpoints()).map(|(found, image)| (found, image.clone()))
    }

    pub(super) fn was_deleted(&self, checkpoint: &Reference, error: ErrorKind) -> bool {
        error == ErrorKind::NotFound && self.model().checkpoint(checkpoint).is_none()
    }

    /// A command on a volume that is taking writes.
    pub(super) async fn command(&self, name: &VolumeName, device: &BlockVolume) {
        let has_room = self.model().volumes.len() < VOLUMES_MAX;
        let is_crowded = self.volume(name).checkpoints.len() >= CHECKPOINTS_MAX;
        match self.dice.within(0..12) {
            0..5 if !is_crowded => self.capture(name, device, name.at(&self.new_name("c"))).await,
            5 if has_room => {
                self.capture(name, device, self.new_name::<VolumeName>("branch").head()).await;
            }
            6 => self.grow(name).await,
            7 => self.visit_head(name, device).await,
            8 => {
                if let Some(usage) = self.judge("usage", self.engine.usage(&name.head()).await) {
                    assert_eq!(usage.data_bytes, usage.own_bytes + usage.shared_bytes);
                }
            }
            9 => self.tidy().await,
            _ => self.delete_checkpoint(name).await,
        }
    }

    /// Makes `target`, a checkpoint or a branch, of the head.
    async fn capture(&self, name: &VolumeName, device: &BlockVolume, target: Reference) {
        let began = self.tick();
        self.weather.note(format_args!("at {began} {name} is captured as {target}"));
        self.volume(name).capture = Some((target.clone(), began));
        let made = match &target.label {
            Some(label) => self.judge("checkpoint", self.engine.checkpoint(name, label).await),
            None => self.judge("branch", self.engine.branch(&name.head(), &target.volume).await),
        };
        let has_survived = is_alive(device).await;
        self.model().end_capture(name, self.weather.harm(), has_survived, made.is_some());
        if has_survived && made.is_some() {
            self.is_durable(name, began);
        }
    }

    async fn grow(&self, name: &VolumeName) {
        let (least, most) = self.volume(name).head.size_bytes.clone().into_inner();
        let size_bytes = most + self.dice.within(0..80) * SECTOR_BYTES;
        self.volume(name).head.size_bytes = least..=size_bytes;
        if self.judge("resize", self.engine.resize(name, size_bytes).await).is_some() {
            self.volume(name).head.size_bytes = size_bytes..=size_bytes;
        }
    }

    fn own_checkpoint(&self, name: &VolumeName) -> Option<(Label, Image)> {
        let volume = self.volume(name);
        let certain = volume.checkpoints.iter().filter(|(_, checkpoint)| checkpoint.is_certain);
        self.dice.pick(certain).map(|(label, found)| (label.clone(), found.image.clone()))
    }

    async fn delete_checkpoint(&self, name: &VolumeName) {
        let Some((label, image)) = self.own_checkpoint(name) else { return };
        self.volume(name)
            .checkpoints
            .insert(label.clone(), Checkpoint { image, is_certain: false });
        if self.judge("delete", self.engine.delete(&name.at(&label), false).await).is_some() {
            self.volume(name).checkpoints.remove(&label);
        }
    }

    pub(super) async fn delete_volume(&self, name: &VolumeName) -> Option<()> {
        self.detach_all(name).await?;
        self.volume(name).is_certain = false;
        self.judge("delete", self.engine.delete(&name.head(), true).await)?;
        self.model().volumes.remove(name).map(drop)
    }

    /// The volume must be detached.
    pub(super) async fn restore(&self, name: &VolumeName) {
        let Some((label, target)) = self.own_checkpoint(name) else { return };
        let (window, kept) = (self.tick()..self.tick(), self.volume(name).next_kept_label());
        let image = self.volume(name).captured(window, self.weather.harm(), true);
        self.volume(name).checkpoints.insert(kept.clone(), Checkpoint { image, is_certain: false });
        self.volume(name).restoring = Some(target);
        if let Some(made) = self.judge("restore", self.engine.restore(name, &label).await) {
            assert_eq!(made.reference, name.at(&kept));
            let mut volume = self.volume(name);
            volume.checkpoints.entry(kept).and_modify(|kept| kept.is_certain = true);
        }
        self.reconcile(name).await;
    }
}
