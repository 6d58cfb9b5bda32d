use coppice_files::{Owner, Transaction};
use coppice_posix::layout::{home_key, store};
use coppice_volume::keyed::{Draft, Priority, Source};

use crate::path::{LEVELS_PER_RECORD_MAX, Path};
use crate::{Result, Settings, Time};

/// The sole right to change a bucket.
///
/// A request may take several records. Only one of them changes what clients see, and what the
/// others have made is an orphan until then, so that a crash leaves no garbage.
pub(crate) struct Editor<'a> {
    pub tree: Transaction<'a>,
    pub settings: Settings,
    pub now: Time,
}

impl<'a> Editor<'a> {
    pub async fn begin(
        owner: &'a Owner,
        volume_id: u64,
        priority: Priority,
        clock: impl FnOnce() -> Time,
    ) -> Result<Self> {
        let tree = owner.begin(priority).await?;
        let settings = Settings::load(&tree, volume_id).await?;
        // Read last, so that times rise in the order of changes.
        Ok(Self { tree, settings, now: clock() })
    }

    /// Call it before storing what a branch must not inherit.
    pub async fn claim_home(&mut self) -> Result<()> {
        if self.tree.get(home_key()).await?.is_none() {
            let mut draft = Draft::new(&self.tree);
            store(&mut draft, home_key(), &self.settings.volume_id);
            self.tree.stage(draft.into_changes()).await?;
        }
        Ok(())
    }

    /// Leaves no more directories missing than the record that shows the key can make.
    pub async fn make_room(&mut self, path: &Path<'_>) -> Result<()> {
        while path.check_room(&self.tree).await? > LEVELS_PER_RECORD_MAX {
            let mut draft = Draft::new(&self.tree);
            path.make_directories(&mut draft, self.now).await?;
            self.tree.stage(draft.into_changes()).await?;
        }
        Ok(())
    }

    pub async fn finish_pruning(&mut self, path: &Path<'_>, mut is_done: bool) -> Result<()> {
        while !is_done {
            let mut draft = Draft::new(&self.tree);
            is_done = path.prune(&mut draft, self.now).await?;
            self.tree.stage(draft.into_changes()).await?;
        }
        Ok(())
    }
}
