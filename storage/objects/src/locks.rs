//! Object Lock, and the other changes to a version that exists.
//!
//! What keeps a version is that no mount can reach its body. The guard on the file that shows it
//! only makes a mount's attempt fail at once.

use coppice_posix::layout::{VOLUME, store_inode, volume as facet};
use coppice_posix::{Guard, Inode, query};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Blob, Draft, Key, Source, View};
use serde::{Deserialize, Serialize};

use crate::editor::Editor;
use crate::path::Path;
use crate::request::{Amendment, Name};
use crate::{ObjectError, Result, Time, Tree, Version, VersionId, history, record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Governance,
    Compliance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub mode: Mode,
    pub until: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub retention: Option<Retention>,
    /// `None` if it was never set.
    pub legal_hold: Option<bool>,
    /// The one volume that it binds: a branch is a copy, and its owner must be able to delete it.
    volume_id: u64,
}

impl Retention {
    fn binds(&self, now: Time, bypasses_governance: bool) -> bool {
        self.until > now && (self.mode == Mode::Compliance || !bypasses_governance)
    }
}

impl Lock {
    pub fn new(retention: Option<Retention>, legal_hold: Option<bool>) -> Self {
        Self { retention, legal_hold, volume_id: 0 }
    }

    pub(crate) fn forget_unless_of(&mut self, volume_id: u64) {
        if self.volume_id != volume_id {
            *self = Self::default();
        }
    }

    pub(crate) fn protects(&self, now: Time, bypasses_governance: bool) -> bool {
        self.legal_hold == Some(true)
            || self.retention.is_some_and(|retention| retention.binds(now, bypasses_governance))
    }

    pub(crate) fn guard(&self) -> Option<Guard> {
        let held = (self.legal_hold == Some(true)).then_some(Time(i128::MAX));
        let until = held.or(self.retention.map(|retention| retention.until))?;
        Some(Guard { volume_id: self.volume_id, until })
    }
}

/// Locks are indexed by when they end, so that one lookup tells whether any is in force.
fn index_key(until: Time) -> Key {
    let millis = (until.0 / 1_000_000).clamp(0, u64::MAX.into());
    Key::new(VOLUME, facet::LOCKED, millis as u64)
}

pub(crate) fn register<S: Tree>(draft: &mut Draft<'_, S>, body: u64, lock: &Lock) {
    if let Some(guard) = lock.guard() {
        draft.put(index_key(guard.until).named(&body.to_be_bytes()[..]), Blob::default());
    }
}

pub(crate) fn unregister<S: Tree>(draft: &mut Draft<'_, S>, body: u64, lock: &Lock) {
    if let Some(guard) = lock.guard() {
        draft.remove(index_key(guard.until).named(&body.to_be_bytes()[..]));
    }
}

/// Whether any version is under retention or a legal hold.
pub async fn has_locks(view: &View<'_>, now: Time) -> std::result::Result<bool, VolumeError> {
    let mut keys = index_key(now)..Key::of_facet(VOLUME, facet::LOCKED).end;
    Ok(!view.take(&mut keys, 1).await?.is_empty())
}

pub(crate) async fn guard_file<S: Tree>(
    draft: &mut Draft<'_, S>,
    number: u64,
    guard: Option<Guard>,
) -> Result<()> {
    let inode = query::inode(draft, number).await?;
    if inode.guard != guard && !inode.is_directory() {
        store_inode(draft, number, &Inode { guard, ..inode });
    }
    Ok(())
}

impl Editor<'_> {
    /// What a new version gets, given what its request asks for.
    pub fn lock_for_new(&self, asked: Lock) -> Result<Lock> {
        let Some(default) = self.settings.lock else {
            let is_asked = asked.retention.is_some() || asked.legal_hold.is_some();
            return if is_asked { Err(ObjectError::LockNotEnabled) } else { Ok(Lock::default()) };
        };
        let retention = asked.retention.or(default.map(|default| default.starting(self.now)));
        Ok(Lock { retention, legal_hold: asked.legal_hold, volume_id: self.settings.volume_id })
    }

    pub async fn amend(&mut self, name: &Name, amendment: Amendment) -> Result<Option<VersionId>> {
        if !matches!(amendment, Amendment::Tags(_)) && self.settings.lock.is_none() {
            return Err(ObjectError::LockNotEnabled);
        }
        let found = history::find(&self.tree, &self.settings, name).await?;
        let (version, mut object) = Version::require(found, name.version)?;
        let (old, details) = (object.details.lock, &mut object.details);
        match amendment {
            Amendment::Tags(tags) => details.tags = tags,
            Amendment::LegalHold(is_on) => details.lock.legal_hold = Some(is_on),
            Amendment::Retention { retention, bypasses_governance } => {
                let is_extended = |old: Retention| {
                    retention.is_some_and(|new| new.mode == old.mode && new.until >= old.until)
                };
                let binding = old.retention.filter(|old| old.binds(self.now, bypasses_governance));
                if !binding.is_none_or(is_extended) {
                    return Err(ObjectError::Locked);
                }
                details.lock.retention = retention;
            }
        }
        details.lock.volume_id = self.settings.volume_id;
        if self.settings.versioning.is_none() {
            let revision = record::revision(&query::inode(&self.tree, version.number).await?);
            let mut draft = Draft::new(&self.tree);
            record::put(&mut draft, version.number, revision, &object);
            self.tree.stage(draft.into_changes()).await?;
            return Ok(None);
        }
        let entry = if version.is_latest {
            self.catch_up(&Path::parse(&name.key)?).await?;
            history::entries(&self.tree, &name.key, u64::MAX, 1).await?.pop()
        } else {
            history::entry(&self.tree, &name.key, version.id).await?
        };
        let entry = entry.ok_or(ObjectError::NoSuchVersion)?;
        let (body, lock) = (entry.body.ok_or(ObjectError::NoSuchVersion)?, object.details.lock);
        let mut draft = Draft::new(&self.tree);
        unregister(&mut draft, body, &old);
        register(&mut draft, body, &lock);
        record::put(&mut draft, body, 0, &object);
        // A mount may have moved the file with its directory, and a lock that ends must free it.
        if let Some((number, revision)) = entry.shown
            && (version.is_latest || !name.key.ends_with('/'))
            && self.still_shows((number, revision)).await?
        {
            record::put(&mut draft, number, revision, &object);
            if lock.guard() != old.guard() && (version.is_latest || lock.guard().is_none()) {
                guard_file(&mut draft, number, lock.guard()).await?;
            }
        }
        self.tree.stage(draft.into_changes()).await?;
        Ok(Some(entry.id))
    }
}
