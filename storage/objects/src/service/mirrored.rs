//! A volume on the user's own bucket: what a request needs is listed first.

use std::collections::BTreeSet;

use coppice_files::Mirror;
use coppice_posix::layout::inode as facet;
use coppice_posix::{ROOT, Site, query};
use coppice_volume::VolumeError;
use coppice_volume::keyed::{Found, Lookup, Source, View};
use futures::future::join_all;
use parking_lot::Mutex;

use super::Bucket;
use crate::path::Path;
use crate::request::{Configure, Content, Put, PutPart, Setting};
use crate::{ObjectError, Request, Result};

const LISTINGS_AT_ONCE: usize = 16;

/// A view that notes the directories whose entries are read before they are listed.
pub(super) struct Noting<'a> {
    pub view: View<'a>,
    pub mirror: Option<&'a dyn Mirror>,
    pub unrevealed: Mutex<BTreeSet<u64>>,
}

impl Source for Noting<'_> {
    type Error = VolumeError;

    fn resolve(
        &self,
        lookup: Lookup,
    ) -> impl Future<Output = std::result::Result<Found, VolumeError>> + Send {
        let start = &lookup.keys().start;
        if start.facet == facet::NAMES
            && self.mirror.is_some_and(|it| !it.is_revealed(start.object))
        {
            self.unrevealed.lock().insert(start.object);
        }
        self.view.resolve(lookup)
    }
}

pub(super) async fn reveal_all(mirror: &dyn Mirror, directories: &[u64]) -> Result<()> {
    for few in directories.chunks(LISTINGS_AT_ONCE) {
        let listed =
            join_all(Vec::from_iter(few.iter().map(|directory| mirror.reveal(*directory))));
        listed.await.into_iter().collect::<std::result::Result<(), _>>()?;
    }
    Ok(())
}

impl Bucket<'_> {
    /// Returns the inode at the key, if there is one.
    async fn reveal_key(&self, mirror: &dyn Mirror, key: &str) -> Result<Option<u64>> {
        // The request itself says what is wrong with it.
        let Ok(path) = Path::parse(key) else { return Ok(None) };
        let mut reached = ROOT;
        for name in path.directories.into_iter().chain(path.name) {
            mirror.reveal(reached).await?;
            let site = Site::new(reached, name);
            let Some(named) = query::find(&self.owner.volume().view().await, &site).await? else {
                return Ok(None);
            };
            reached = named.inode;
        }
        if path.name.is_none() {
            mirror.reveal(reached).await?;
        }
        Ok(Some(reached))
    }

    pub(super) async fn prepare(&self, mirror: &dyn Mirror, request: &Request) -> Result<()> {
        if let Request::Put(Put { content, .. }) | Request::PutPart(PutPart { content, .. }) =
            request
            && let Content::Shared { name, .. } = content
            && let Some(source) = self.reveal_key(mirror, &name.key).await?
        {
            mirror.localise(source).await?;
        }
        let (key, needs_room) = match request {
            Request::Get(ask) => return self.reveal_key(mirror, &ask.name.key).await.map(drop),
            Request::Stage(ask) => (&ask.key, true),
            Request::Put(ask) => (&ask.key, true),
            Request::CreateUpload(ask) => (&ask.key, true),
            Request::CompleteUpload(ask) => (&ask.key, true),
            Request::Amend(ask) => (&ask.name.key, false),
            Request::Delete(ask) => {
                mirror.admit_write(None).await?;
                for removal in &ask.removals {
                    self.reveal_key(mirror, &removal.name.key).await?;
                }
                return Ok(());
            }
            Request::Configure(Configure { setting })
                if !matches!(setting, Setting::Document(..)) =>
            {
                let advice =
                    "set versioning, locks and lifecycle rules on the bucket behind this volume";
                return Err(ObjectError::InUse(advice.to_owned()));
            }
            _ => return Ok(()),
        };
        mirror.admit_write(needs_room.then_some(key.len())).await?;
        self.reveal_key(mirror, key).await.map(drop)
    }
}
