//! Writing one inode to one key.

use coppice_posix::query::{target, try_inode};
use coppice_posix::{FileKind, Inode, UNOWNED};
use coppice_volume::keyed::{Item, Key, Mark, Source};
use tokio::time::Instant;

use super::Progress;
use crate::attributes::{describe, foreign, has_mode, interpret, stamp};
use crate::error::Result;
use crate::headers::given;
use crate::layout::{self, Base, Known};
use crate::store::{Destination, Object};
use crate::{BucketError, BucketMirror, ConflictKind};

/// An inode as it was at one moment.
pub(super) struct Snapshot {
    pub number: u64,
    pub inode: Inode,
    pub size_bytes: u64,
    pub runs: Vec<Item>,
    pub mark: Mark,
    pub base: Option<Base>,
}

impl Snapshot {
    /// Whether it has all the bytes of its base, and no others.
    pub fn is_its_base(&self) -> bool {
        let is_whole =
            |base: &Base| [self.size_bytes, self.inode.data_bytes] == [base.size_bytes; 2];
        self.size_bytes > 0
            && self.base.as_ref().is_some_and(is_whole)
            && self.runs.iter().all(Item::is_in_bucket)
    }
}

impl BucketMirror {
    pub(super) async fn snapshot(&self, number: u64) -> Result<Option<Snapshot>> {
        let view = self.volume.view().await;
        let Some(inode) = try_inode(&view, number).await? else { return Ok(None) };
        let (size_bytes, runs) = match inode.kind {
            FileKind::File => (
                inode.size,
                view.take(&mut Key::of_bytes(number, 0..inode.size), usize::MAX).await?,
            ),
            FileKind::Symlink => {
                let target = target(&view, number).await?;
                (inode.size, vec![Item::of_bytes(number, 0, target.to_vec().into())])
            }
            _ => (0, Vec::new()),
        };
        let (mark, base) = (view.mark(), layout::base(&view, number).await?);
        Ok(Some(Snapshot { number, inode, size_bytes, runs, mark, base }))
    }

    async fn is_written(&self, number: u64, key: &str, needs_marker: bool) -> Result<bool> {
        let view = self.volume.view().await;
        let (inode, known) = (try_inode(&view, number).await?, layout::known(&view, key).await?);
        let is_shown = inode.zip(known).is_some_and(|(inode, known)| {
            let will_do = known.stamp == stamp(&inode) || inode.is_directory() && !needs_marker;
            known.inode == number && will_do
        });
        Ok(is_shown && layout::intent(&view, key).await?.is_none())
    }

    pub(super) async fn put(
        &self,
        number: u64,
        key: &str,
        needs_marker: bool,
        insists: bool,
    ) -> Result<Progress> {
        let _turn = self.keys.lock(key.into()).await;
        if self.is_written(number, key, needs_marker).await? {
            return Ok(Progress::Done);
        }
        // The request is conditional too, but some stores ignore that.
        let (present, looked) = (self.look(key).await?, Instant::now());
        let view = self.volume.view().await;
        let (known, earlier) =
            (layout::known(&view, key).await?, layout::intent(&view, key).await?);
        drop(view);
        let is_marker = key.is_empty() || key.ends_with('/');
        let doomed =
            known.as_ref().zip(present.as_ref()).filter(|(known, now)| known.tag == now.tag);
        match &present {
            // It is no marker, and is not ours to touch. The directory exists through it.
            Some(theirs) if is_marker && theirs.size_bytes > 0 => {
                return self.conclude(key, None).await.map(|()| Progress::Done);
            }
            Some(_) if doomed.is_none() && !is_marker => return self.give_way(number, key).await,
            _ => {}
        }

        let intent = self.intend(number, key, None).await?;
        if let Some((known, _)) = doomed.filter(|(known, _)| known.inode != number)
            && self.release(known.inode, key, insists).await? == Progress::Again
        {
            return Ok(Progress::Again);
        }
        let Some(snapshot) = self.snapshot(number).await? else { return Ok(Progress::Again) };
        let own = self.base_object(&snapshot, key, present.as_ref()).await?;
        // A file takes its content type and user metadata along when it is renamed. One that has
        // none takes those of the object that it replaces, as an editor's new copy should.
        let inherited = match given(&self.volume.view().await, number, &snapshot.inode).await? {
            Some((given, true)) => Some(given),
            given => own.as_ref().and_then(foreign).or(given.map(|(given, _)| given)),
        };
        let inherited = inherited.or_else(|| foreign(present.as_ref()?)).unwrap_or_default();
        let mut shown = snapshot.inode.clone();
        if let Some(own) = own.as_ref().filter(|own| has_mode(own)) {
            // Its listing may not have given these, and what was never seen must not be erased.
            let stored = interpret(Some(own), false);
            let or_stored = |id, stored| if id == UNOWNED { stored } else { id };
            (shown.uid, shown.gid) =
                (or_stored(shown.uid, stored.uid), or_stored(shown.gid, stored.gid));
            if !layout::has(&self.volume.view().await, layout::mode_known_key(number)).await? {
                shown.permissions = stored.permissions;
                if snapshot.is_its_base() {
                    shown.kind = stored.kind;
                }
            }
        }
        let to = Destination {
            key: self.link.full_key(key),
            size_bytes: snapshot.size_bytes,
            metadata: describe(&shown, &intent.token, inherited),
            replaces: present.as_ref().map(|object| object.tag.clone()),
        };
        let staged = match self.stage(&snapshot, key, &to, own.is_some()).await {
            Ok(Some(staged)) => staged,
            Ok(None) => return Ok(Progress::Again),
            Err(BucketError::Changed(_)) => return self.mourn_base(&snapshot, key).await,
            Err(error) => return Err(error),
        };
        let published = async {
            let _gate = self.enter_gate(key, doomed).await?;
            self.stand_by_intent(key, to.replaces.as_deref(), looked).await?;
            let tag = self.publish(key, &to, &staged).await?;
            let (size_bytes, stamp) = (snapshot.size_bytes, stamp(&snapshot.inode));
            let new = Known { inode: number, tag, size_bytes, era: 0, stamp };
            staged.body().inspect(|body| self.cached(&new.base(key)).remember(0, body));
            self.conclude(key, Some(new)).await
        };
        match published.await {
            Err(BucketError::Changed(_)) => return Ok(Progress::Again),
            published => published?,
        }
        let was_deleted = present.is_none() && earlier.is_none() && !is_marker;
        if was_deleted && known.is_some_and(|known| known.inode == number) {
            self.report_conflict(key, ConflictKind::DeletedOutside).await?;
        }
        Ok(Progress::Done)
    }

    /// `None` if its base is no longer what that key holds.
    async fn base_object(
        &self,
        snapshot: &Snapshot,
        key: &str,
        present: Option<&Object>,
    ) -> Result<Option<Object>> {
        let Some(base) = &snapshot.base else { return Ok(None) };
        let object =
            if base.key == key { present.cloned() } else { self.link.head(&base.key).await? };
        Ok(object.filter(|object| object.tag == base.tag))
    }
}
