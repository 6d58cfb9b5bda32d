//! Deleting keys and versions.

use coppice_volume::keyed::Draft;

use crate::bodies::Payload;
use crate::editor::Editor;
use crate::history::{self, Entry};
use crate::path::Path;
use crate::publish::{hide, show};
use crate::request::{Removal, Removed};
use crate::{ObjectError, Result, Version};

impl Editor<'_> {
    /// It is no error if there is nothing to delete.
    pub async fn delete(
        &mut self,
        removal: &Removal,
        bypasses_governance: bool,
    ) -> Result<Removed> {
        let Removal { name, conditions } = removal;
        let path = Path::parse(&name.key)?;
        let found = history::find(&self.tree, &self.settings, name).await?;
        let object = found.as_ref().and_then(|version| version.object.as_ref());
        if !conditions.hold_for(object.map(|object| &object.summary)) {
            return found.map_or(Ok(Removed::default()), |_| Err(ObjectError::PreconditionFailed));
        }
        let is_locked =
            object.is_some_and(|it| it.details.lock.protects(self.now, bypasses_governance));
        match (name.version, found) {
            (Some(_), None) => Ok(Removed::default()),
            (Some(_), Some(_)) if is_locked => Err(ObjectError::Locked),
            (Some(_), Some(version)) if self.settings.versioning.is_some() => {
                self.delete_version(&path, &version).await?;
                Ok(Removed { marker: version.object.is_none().then_some(version.id) })
            }
            _ => self.delete_key(&path).await,
        }
    }

    pub async fn delete_key(&mut self, path: &Path<'_>) -> Result<Removed> {
        if self.settings.versioning.is_some() {
            self.catch_up(path).await?;
        }
        let (mut draft, mut marker) = (Draft::new(&self.tree), None);
        let is_pruned = hide(&mut draft, path, self.now).await?;
        if self.settings.versioning.is_some() {
            let entry = history::next_entry(&mut draft, &self.settings, path.key, self.now).await?;
            entry.put(&mut draft, path.key);
            marker = Some(entry.id);
        }
        self.tree.stage(draft.into_changes()).await?;
        self.finish_pruning(path, is_pruned).await?;
        Ok(Removed { marker })
    }

    /// If it is the latest, the path comes to show the one before.
    pub async fn delete_version(&mut self, path: &Path<'_>, version: &Version) -> Result<()> {
        self.catch_up(path).await?;
        let (doomed, heir) = if version.is_latest {
            let mut newest = history::entries(&self.tree, path.key, u64::MAX, 2).await?.into_iter();
            (newest.next(), newest.next().filter(|heir| heir.body.is_some()))
        } else {
            (history::entry(&self.tree, path.key, version.id).await?, None)
        };
        let Some(doomed) = doomed else { return Ok(()) };
        let mut revived = None;
        if let Some(heir) = heir
            && let Version { object: Some(object), number, .. } =
                heir.version(&self.tree, &self.settings, true).await?
        {
            self.make_room(path).await?;
            revived = Some((heir, self.duplicate(number, object.summary.size).await?, object));
        }
        let (mut draft, mut is_pruned) = (Draft::new(&self.tree), true);
        doomed.remove(&mut draft, path.key).await?;
        if let Some((heir, body, object)) = revived {
            let number = show(&mut draft, path, Payload::Body(body), &object, self.now).await?;
            Entry { shown: Some((number, 0)), ..heir }.put(&mut draft, path.key);
        } else if version.is_latest {
            is_pruned = hide(&mut draft, path, self.now).await?;
        }
        self.tree.stage(draft.into_changes()).await?;
        self.finish_pruning(path, is_pruned).await
    }
}
