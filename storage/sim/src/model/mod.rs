//! What the engine has promised about every volume and checkpoint. It does no I/O.

mod history;
mod sector;

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use coppice_engine::{Attachment, Description, Label, Reference, VolumeName};

use crate::world::Harm;
pub(crate) use history::{History, Moment};
pub(crate) use sector::{Piece, SECTORS_PER_BLOCK, Stamp, stamps};

#[derive(Default)]
pub(crate) struct Model {
    clock: Moment,
    serial: u32,
    pub volumes: BTreeMap<VolumeName, Volume>,
}

/// A state that no longer changes, though the model may not know all of it yet.
#[derive(Clone, Debug)]
pub(crate) struct Image {
    pub history: History,
    pub window: Range<Moment>,
    /// Wider than one size after a resize whose outcome is unknown.
    pub size_bytes: RangeInclusive<u64>,
}

pub(crate) struct Checkpoint {
    pub image: Image,
    /// False while a command that makes or deletes it has no known outcome.
    pub is_certain: bool,
}

pub(crate) struct Volume {
    /// Its window counts only while `phase` is not [`Phase::Live`].
    pub head: Image,
    pub phase: Phase,
    /// Writes that completed before this are on stable storage.
    pub durable: Moment,
    /// When the head was last read whole, with nothing left to lose.
    pub harm_before: Harm,
    pub checkpoints: BTreeMap<Label, Checkpoint>,
    pub is_certain: bool,
    /// Whether a client has it. Nobody else then changes it.
    pub is_claimed: bool,
    pub attachment: Option<(Attachment, Harm)>,
    /// A checkpoint or branch of the head that is under way, and when it began.
    pub capture: Option<(Reference, Moment)>,
    /// The target of a restore whose outcome is unknown.
    pub restoring: Option<Image>,
    pub restores: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Made, restored or recovered, and not read yet.
    Fresh,
    Live,
    /// Its writer is gone, and its log may not be recovered yet.
    Interrupted,
}

impl Image {
    pub fn exactly(stamps: Vec<Stamp>, size_bytes: u64) -> Self {
        Self {
            history: History::exactly(stamps),
            window: 0..1,
            size_bytes: size_bytes..=size_bytes,
        }
    }

    pub fn check_size(&self, size_bytes: u64) {
        assert!(self.size_bytes.contains(&size_bytes), "{size_bytes} is not {:?}", self.size_bytes);
    }
}

impl Volume {
    pub fn new(head: Image) -> Self {
        Self {
            head,
            phase: Phase::Fresh,
            durable: 0,
            harm_before: Harm::default(),
            checkpoints: BTreeMap::new(),
            is_certain: false,
            is_claimed: false,
            attachment: None,
            capture: None,
            restoring: None,
            restores: 0,
        }
    }

    /// The label under which the next restore keeps the head.
    pub fn next_kept_label(&self) -> Label {
        parse(&format!("before-restore-{}", self.restores + 1))
    }

    /// The earliest state that a recovery may come back to.
    fn floor(&self, harm: Harm) -> Moment {
        // Damage to the last records that were synced cannot be told from a torn tail.
        if harm.is_damaged { 0 } else { self.durable }
    }

    /// The head has been opened again. An attachment that carries on has lost nothing.
    pub fn recovered(&mut self, harm: Harm, has_carried_on: bool) {
        if self.phase == Phase::Interrupted {
            if harm.is_damaged || (may_lose_writes(self.harm_before, harm) && !has_carried_on) {
                self.head.window.start = self.floor(harm);
            }
            self.phase = Phase::Fresh;
        }
    }

    /// What a capture of the live head over `window` holds. A head that a failed sync has stopped
    /// is recovered first.
    pub fn captured(&self, mut window: Range<Moment>, harm: Harm, has_survived: bool) -> Image {
        if !has_survived && harm.failed_syncs > self.harm_before.failed_syncs {
            window.start = self.floor(harm).min(window.start);
        }
        Image { window, ..self.head.clone() }
    }

    pub fn interrupt(&mut self, now: Moment) {
        if self.phase == Phase::Live {
            (self.phase, self.head.window) = (Phase::Interrupted, now..now + 1);
        }
    }
}

/// Whether anything happened between two times that can take completed writes with it.
pub(crate) fn may_lose_writes(before: Harm, now: Harm) -> bool {
    now.is_damaged || now.failed_syncs > before.failed_syncs || now.power_cuts > before.power_cuts
}

#[expect(clippy::expect_used, reason = "the names are the simulation's own")]
pub(crate) fn parse<T: std::str::FromStr>(name: &str) -> T {
    name.parse().ok().expect("the name is valid")
}

impl Model {
    pub fn tick(&mut self) -> Moment {
        self.clock += 1;
        self.clock
    }

    /// Above zero, and above every earlier one.
    pub fn serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    #[expect(clippy::expect_used, reason = "only its client removes a volume")]
    pub fn volume(&mut self, name: &VolumeName) -> &mut Volume {
        self.volumes.get_mut(name).expect("the volume is in the model")
    }

    /// `None` unless the checkpoint is sure to exist.
    pub fn checkpoint(&mut self, reference: &Reference) -> Option<&mut Image> {
        let volume = self.volumes.get_mut(&reference.volume).filter(|volume| volume.is_certain)?;
        let checkpoint = volume.checkpoints.get_mut(reference.label.as_ref()?)?;
        checkpoint.is_certain.then_some(&mut checkpoint.image)
    }

    /// The checkpoints that are sure to exist.
    pub fn checkpoints(&self) -> impl Iterator<Item = (Reference, &Image)> {
        self.volumes.iter().filter(|(_, volume)| volume.is_certain).flat_map(|(name, volume)| {
            let certain = volume.checkpoints.iter().filter(|(_, found)| found.is_certain);
            certain.map(|(label, checkpoint)| (name.at(label), &checkpoint.image))
        })
    }

    /// Adds the checkpoint or branch that was being made of `name`, if there is one.
    pub fn end_capture(
        &mut self,
        name: &VolumeName,
        harm: Harm,
        has_survived: bool,
        is_certain: bool,
    ) {
        let now = self.tick();
        let volume = self.volume(name);
        let Some((target, began)) = volume.capture.take() else { return };
        let image = volume.captured(began..now, harm, has_survived);
        match target.label {
            Some(label) => _ = volume.checkpoints.insert(label, Checkpoint { image, is_certain }),
            None => {
                _ = self.volumes.insert(target.volume, Volume { is_certain, ..Volume::new(image) })
            }
        }
    }

    pub fn crashed(&mut self, harm: Harm) {
        for name in Vec::from_iter(self.volumes.keys().cloned()) {
            self.end_capture(&name, harm, false, false);
        }
        let now = self.tick();
        for volume in self.volumes.values_mut() {
            volume.interrupt(now);
            volume.is_claimed = false;
        }
    }

    /// Holds a listing against one volume, and learns how its commands ended. False if it is gone.
    pub fn reconcile(&mut self, name: &VolumeName, listed: &[Description]) -> bool {
        let listed = listed.iter().filter(|found| found.reference.volume == *name);
        let mut sizes: BTreeMap<_, _> =
            listed.map(|found| (found.reference.label.clone(), found.size_bytes)).collect();
        let volume = self.volume(name);
        let Some(size_bytes) = sizes.remove(&None) else {
            assert!(!volume.is_certain && sizes.is_empty(), "{name} is lost");
            self.volumes.remove(name);
            return false;
        };
        let was_kept = sizes.contains_key(&Some(volume.next_kept_label()));
        if let Some(target) = volume.restoring.take().filter(|_| was_kept) {
            (volume.head, volume.phase) = (target, Phase::Fresh);
            volume.restores += 1;
        }
        volume.is_certain = true;
        volume.head.check_size(size_bytes);
        volume.checkpoints.retain(|label, checkpoint| {
            let size_bytes = sizes.remove(&Some(label.clone()));
            assert!(size_bytes.is_some() || !checkpoint.is_certain, "{name}@{label} is lost");
            checkpoint.is_certain = true;
            size_bytes.inspect(|size_bytes| checkpoint.image.check_size(*size_bytes)).is_some()
        });
        assert!(sizes.is_empty(), "{name} has checkpoints that it should not: {sizes:?}");
        true
    }
}
