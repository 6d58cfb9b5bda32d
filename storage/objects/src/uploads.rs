//! Uploads in parts. Each part is a body, which depends on its upload and goes with it.

use coppice_posix::layout::{VOLUME, decode, inode as facet, load, orphan_key, store, volume};
use coppice_posix::{release_dependents, take_number};
use coppice_volume::keyed::{Blob, Changes, Draft, Key};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bodies::{Payload, abandon};
use crate::editor::Editor;
use crate::history::{keyed, keyed_from};
use crate::listing::{Pager, next_indexed};
use crate::path::Path;
use crate::{
    Algorithm, Checksum, Details, Due, ObjectError, Page, Result, Scope, Settings, Time, Tree,
};

pub const PARTS_MAX: u32 = 10_000;

/// Those of one key sort by age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadId(pub u128);

impl UploadId {
    fn number(self) -> u64 {
        (self.0 >> 64) as u64
    }

    fn key(self, key: &str) -> Key {
        keyed(volume::UPLOADS, key, &self.0.to_be_bytes())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upload {
    pub id: UploadId,
    pub initiated: Time,
    pub details: Details,
    /// With whether the object's checksum will be composite.
    pub algorithm: Option<(Algorithm, bool)>,
    /// When a lifecycle rule will abort it.
    pub expiry: Option<Due>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub number: u32,
    pub size: u64,
    pub md5: [u8; 16],
    pub checksum: Option<Checksum>,
    pub modified: Time,
    body: u64,
}

impl Part {
    pub fn new(number: u32, size: u64, md5: [u8; 16], checksum: Option<Checksum>) -> Self {
        Self { number, size, md5, checksum, modified: Time::default(), body: 0 }
    }
}

async fn at(tree: &impl Tree, settings: &Settings, key: &str, number: u64) -> Result<Upload> {
    let upload: Option<Upload> = load(tree, Key::new(number, facet::UPLOAD, 0)).await?;
    let upload = upload.ok_or(ObjectError::NoSuchUpload)?;
    Ok(Upload { expiry: settings.abortion(key, upload.initiated), ..upload })
}

pub(crate) async fn find(
    tree: &impl Tree,
    settings: &Settings,
    key: &str,
    id: UploadId,
) -> Result<Upload> {
    if Path::parse(key).is_err() || tree.get(id.key(key)).await?.is_none() {
        return Err(ObjectError::NoSuchUpload);
    }
    at(tree, settings, key, id.number()).await
}

/// The values of a facet whose numbers are above `after`.
pub(crate) async fn numbered<T: DeserializeOwned>(
    tree: &impl Tree,
    (object, facet): (u64, u8),
    after: u32,
    count: usize,
) -> Result<Vec<T>> {
    let mut keys = Key::of_facet(object, facet);
    keys.start.number = u64::from(after) + 1;
    let items = tree.take(&mut keys, count).await?;
    items.iter().map(|item| Ok(decode(object, item.value())?)).collect()
}

pub(crate) async fn parts(
    tree: &impl Tree,
    id: UploadId,
    after: u32,
    count: usize,
) -> Result<Vec<Part>> {
    numbered(tree, (id.number(), facet::PARTS), after, count).await
}

pub(crate) async fn list(
    tree: &impl Tree,
    settings: &Settings,
    scope: &Scope,
    after: Option<UploadId>,
) -> Result<Page<Upload>> {
    let mut pager = Pager::new(scope, after.is_some());
    while let Some(key) = next_indexed(tree, volume::UPLOADS, &pager.from).await?
        && pager.wants(&key)
    {
        if pager.pass(&key) {
            let first =
                after.filter(|_| key == scope.marker).map_or(0, |id| id.0.saturating_add(1));
            let mut keys = keyed_from(volume::UPLOADS, &key, &first.to_be_bytes());
            for item in tree.take(&mut keys, pager.room()).await? {
                let upload = at(tree, settings, &key, decode(VOLUME, item.value())?).await?;
                pager.push(key.clone(), Upload { details: Details::default(), ..upload });
            }
        }
    }
    Ok(pager.finish())
}

impl Editor<'_> {
    pub async fn create_upload(&mut self, key: &str, mut upload: Upload) -> Result<Upload> {
        Path::parse(key)?.check_room(&self.tree).await?;
        self.lock_for_new(upload.details.lock)?;
        self.claim_home().await?;
        let mut draft = Draft::new(&self.tree);
        let number = take_number(&mut draft).await?;
        upload.id = UploadId(u128::from(number) << 64 | u128::from(self.now.0 as u64));
        (upload.initiated, upload.expiry) = (self.now, None);
        store(&mut draft, upload.id.key(key), &number);
        store(&mut draft, Key::new(number, facet::UPLOAD, 0), &upload);
        self.tree.stage(draft.into_changes()).await?;
        Ok(Upload { expiry: self.settings.abortion(key, self.now), ..upload })
    }

    pub async fn put_part(
        &mut self,
        key: &str,
        id: UploadId,
        payload: Payload,
        part: Part,
    ) -> Result<Time> {
        find(&self.tree, &self.settings, key, id).await?;
        let body = self.stored(payload).await?.number;
        let mut draft = Draft::new(&self.tree);
        let place = Key::new(id.number(), facet::PARTS, part.number.into());
        if let Some(Part { body: displaced, .. }) = load(&draft, place.clone()).await? {
            draft.remove(Key::new(id.number(), facet::DEPENDENTS, displaced));
            abandon(&mut draft, displaced);
        }
        draft.remove(orphan_key(body));
        draft.put(Key::new(id.number(), facet::DEPENDENTS, body), Blob::default());
        store(&mut draft, place, &Part { body, modified: self.now, ..part });
        self.tree.stage(draft.into_changes()).await?;
        Ok(self.now)
    }

    /// The body of a part, if it is still as it was listed. A retry may have sent it again.
    pub async fn body_of_part(&self, id: UploadId, part: &Part) -> Result<u64> {
        let place = Key::new(id.number(), facet::PARTS, part.number.into());
        let stored: Option<Part> = load(&self.tree, place).await?;
        let is_same =
            |it: &Part| (it.md5, it.size, &it.checksum) == (part.md5, part.size, &part.checksum);
        Ok(stored.filter(is_same).ok_or(ObjectError::BadPart)?.body)
    }

    pub async fn abort_upload(
        &mut self,
        key: &str,
        id: UploadId,
        initiated: Option<Time>,
    ) -> Result<()> {
        let upload = find(&self.tree, &self.settings, key, id).await?;
        if initiated.is_some_and(|time| time.seconds() != upload.initiated.seconds()) {
            return Err(ObjectError::PreconditionFailed);
        }
        self.tree.stage(self.ending(key, id)).await?;
        self.release_parts(id).await
    }

    pub fn ending(&self, key: &str, id: UploadId) -> Changes {
        let mut draft = Draft::new(&self.tree);
        draft.remove(id.key(key));
        abandon(&mut draft, id.number());
        draft.into_changes()
    }

    /// After a crash the sweep of orphans does the same, more slowly.
    pub async fn release_parts(&mut self, id: UploadId) -> Result<()> {
        loop {
            let mut draft = Draft::new(&self.tree);
            if !release_dependents(&mut draft, id.number()).await? {
                return Ok(());
            }
            self.tree.stage(draft.into_changes()).await?;
        }
    }
}
