//! The requests that write to the volume.

use bytes::Bytes;
use coppice_volume::keyed::{Changes, Draft, Key, Priority};

use super::Bucket;
use super::upkeep::Mark;
use crate::bodies::{Body, Payload};
use crate::editor::Editor;
use crate::path::Path;
use crate::request::{
    AbortUpload, Amendment, Configure, Content, Put, PutPart, Removal, Setting, Stage, Write,
};
use crate::{Handle, ObjectError, Reply, Request, Result, Settings, Version, Versioning, history};

fn cut_short() -> ObjectError {
    ObjectError::Unavailable("a part of the upload has not arrived: try again".to_owned())
}

/// Of the requests that a full disk allows, those that a full family may not make. Lifecycle rules
/// are not among them, as they are a way to make room.
fn adds_metadata(request: &Request) -> bool {
    match request {
        Request::Amend(ask) => match &ask.amendment {
            Amendment::Tags(tags) => !tags.is_empty(),
            Amendment::Retention { retention, .. } => retention.is_some(),
            Amendment::LegalHold(is_on) => *is_on,
        },
        Request::Configure(ask) => matches!(ask.setting, Setting::Document(_, Some(_))),
        _ => false,
    }
}

impl Bucket<'_> {
    pub(super) async fn stage(&self, Stage { key }: Stage) -> Result<Handle> {
        let mut editor = self.edit(Priority::Data).await?;
        Path::parse(&key)?.check_room(&editor.tree).await?;
        let handle = self.begin_transfer(editor.new_body(Bytes::new()).await?.number, None);
        editor.tree.commit().await.inspect_err(|_| self.objects.0.transfers.remove(handle))?;
        Ok(handle)
    }

    pub(super) async fn write(&self, Write { handle, offset }: Write, bytes: Bytes) -> Result<()> {
        let mut tree = self.owner.begin(Priority::Data).await?;
        // Only now, so that a late repeat cannot write to what has become an object.
        let (transfer, end) = (self.transfer(handle)?, offset + bytes.len() as u64);
        let length = *transfer.length.lock();
        if transfer.download.is_some() || offset != length {
            return if end <= length { Ok(()) } else { Err(cut_short()) };
        }
        let mut draft = Draft::new(&tree);
        draft.write(transfer.number, offset, bytes);
        tree.stage(draft.into_changes()).await?;
        *transfer.length.lock() = end;
        Ok(tree.commit().await?)
    }

    pub(super) async fn change(&self, request: Request, bytes: Bytes) -> Result<Reply> {
        if adds_metadata(&request) {
            self.owner.volume().require_room().await?;
        }
        let priority = match &request {
            Request::Configure(Configure { setting }) => {
                return self.configure(setting.clone()).await.map(Reply::Configure);
            }
            Request::CompleteUpload(ask) => {
                return self.complete(ask).await.map(Reply::CompleteUpload);
            }
            Request::Flush(_) => return Ok(Reply::Flush(())),
            Request::Delete(ask) => {
                self.admit_markers(&ask.removals).await?;
                Priority::Upkeep
            }
            // A full disk must allow these too.
            Request::AbortUpload(_) | Request::Amend(_) => Priority::Upkeep,
            _ => Priority::Data,
        };
        let mut editor = self.edit(priority).await?;
        let reply = self.apply(&mut editor, request, bytes).await?;
        editor.tree.commit().await?;
        Ok(reply)
    }

    /// A delete marker frees nothing, and there can be any number of them.
    async fn admit_markers(&self, removals: &[Removal]) -> Result<()> {
        let volume = self.owner.volume();
        if volume.room_bytes().is_none() || removals.iter().all(|it| it.name.version.is_some()) {
            return Ok(());
        }
        let settings = Settings::load(&volume.view().await, self.target.volume_id).await?;
        if settings.versioning.is_some() {
            volume.require_room().await?;
        }
        Ok(())
    }

    async fn apply(
        &self,
        editor: &mut Editor<'_>,
        request: Request,
        bytes: Bytes,
    ) -> Result<Reply> {
        Ok(match request {
            Request::Put(Put { key, content, object, conditions }) => {
                let path = Path::parse(&key)?;
                editor.admit(&path, &conditions).await?;
                let payload = self.payload(editor, content, bytes, object.summary.size).await?;
                Reply::Put(editor.publish(&path, payload, None, object, Changes::default()).await?)
            }
            Request::PutPart(PutPart { key, upload, content, part }) => {
                let payload = self.payload(editor, content, bytes, part.size).await?;
                Reply::PutPart(editor.put_part(&key, upload, payload, part).await?)
            }
            Request::Delete(ask) => {
                let mut outcomes = Vec::new();
                for removal in &ask.removals {
                    match editor.delete(removal, ask.bypasses_governance).await {
                        // What was staged for the earlier keys may have been lost with it.
                        Err(error) if error.is_of_storage() => return Err(error),
                        outcome => outcomes.push(outcome),
                    }
                }
                Reply::Delete(outcomes)
            }
            Request::Amend(ask) => Reply::Amend(editor.amend(&ask.name, ask.amendment).await?),
            Request::CreateUpload(ask) => {
                Reply::CreateUpload(editor.create_upload(&ask.key, ask.upload).await?)
            }
            Request::AbortUpload(AbortUpload { key, upload, initiated }) => {
                Reply::AbortUpload(editor.abort_upload(&key, upload, initiated).await?)
            }
            _ => unreachable!("the others are repeatable, or were answered before"),
        })
    }

    async fn payload(
        &self,
        editor: &mut Editor<'_>,
        content: Content,
        bytes: Bytes,
        size: u64,
    ) -> Result<Payload> {
        match content {
            Content::Attached if bytes.len() as u64 == size => Ok(Payload::Bytes(bytes)),
            Content::Attached => Err(cut_short()),
            Content::Staged(handle) => {
                let transfer = self.transfer(handle)?;
                // The sweep cannot drop the body before this transaction ends.
                self.objects.0.transfers.remove(handle);
                let is_whole = transfer.download.is_none() && *transfer.length.lock() == size;
                let body = Body { number: transfer.number, data_bytes: size };
                is_whole.then_some(Payload::Body(body)).ok_or_else(cut_short)
            }
            Content::Shared { name, etag, offset } => {
                let found = history::find(&editor.tree, &editor.settings, &name).await?;
                let (version, source) = Version::require(found, name.version)?;
                if source.summary.etag != etag || offset + size > source.summary.size {
                    return Err(ObjectError::Changed);
                }
                let mut body = editor.new_body(Bytes::new()).await?;
                editor
                    .share(Key::of_bytes(version.number, offset..offset + size), &mut body, 0)
                    .await?;
                Ok(Payload::Body(body))
            }
        }
    }

    async fn configure(&self, setting: Setting) -> Result<()> {
        // The catalog must know first: a setting that it has not heard of would be overlooked.
        let mark = match &setting {
            Setting::Lock(_) => Some(Mark::Locks),
            Setting::Lifecycle(rules, _) if !rules.is_empty() => Some(Mark::Rules),
            _ => None,
        };
        if let Some(mark) = mark {
            self.objects.mark(self.target, mark).await?;
        }
        let enables = matches!(setting, Setting::Versioning(Versioning::Enabled));
        let mut editor = self.edit(Priority::Upkeep).await?;
        editor.configure(setting).await?;
        editor.tree.commit().await?;
        // Also if it was enabled already: the request that did that may have been cut off.
        if enables {
            self.keep_earlier_uploads().await?;
        }
        if mark == Some(Mark::Rules) {
            self.objects.expire_soon(self.target);
        }
        Ok(())
    }
}
