//! Making one object of an upload's parts, in steps between which others may write.

use bytes::Bytes;
use coppice_posix::layout::{inode as facet, store};
use coppice_volume::keyed::{Draft, Key, Priority, Source};

use super::Bucket;
use crate::bodies::{Body, ITEMS_PER_RECORD_MAX, Payload};
use crate::editor::Editor;
use crate::path::Path;
use crate::request::{CompleteUpload, Stored};
use crate::{Object, Piece, Result, Summary, uploads};

/// Each is a part, or as many runs of one as fit a record.
const STRETCHES_PER_STEP: usize = 16;

#[derive(Default)]
struct Assembly {
    /// Orphans until the last step. A versioned bucket needs a second, for the file.
    bodies: Vec<Body>,
    parts_done: usize,
    /// Of those parts.
    bytes_done: u64,
    /// What the bodies have of the next part.
    bytes_begun: u64,
}

impl Assembly {
    async fn step(&mut self, editor: &mut Editor<'_>, ask: &CompleteUpload) -> Result<()> {
        for _ in 0..STRETCHES_PER_STEP {
            let Some(part) = ask.parts.get(self.parts_done) else { break };
            let source = editor.body_of_part(ask.upload, part).await?;
            let mut rest = Key::of_bytes(source, self.bytes_begun..part.size);
            editor.tree.take(&mut rest, ITEMS_PER_RECORD_MAX).await?;
            let end = if rest.is_empty() { part.size } else { rest.start.number };
            for body in &mut self.bodies {
                let stretch = Key::of_bytes(source, self.bytes_begun..end);
                editor.share(stretch, body, self.bytes_done + self.bytes_begun).await?;
            }
            self.bytes_begun = end;
            if end == part.size {
                let bytes = self.bytes_done..self.bytes_done + part.size;
                (self.bytes_done, self.bytes_begun) = (bytes.end, 0);
                self.parts_done += 1;
                let piece = Piece { number: part.number, bytes, checksum: part.checksum.clone() };
                let mut draft = Draft::new(&editor.tree);
                for body in &self.bodies {
                    let place = Key::new(body.number, facet::PIECES, self.parts_done as u64);
                    store(&mut draft, place, &piece);
                }
                editor.tree.stage(draft.into_changes()).await?;
            }
        }
        Ok(())
    }
}

impl Bucket<'_> {
    pub(super) async fn complete(&self, ask: &CompleteUpload) -> Result<Stored> {
        let (mut assembly, mut holds) = (Assembly::default(), Vec::new());
        loop {
            let mut editor = self.edit(Priority::Data).await?;
            // Anything may have changed since the last step.
            let upload =
                uploads::find(&editor.tree, &editor.settings, &ask.key, ask.upload).await?;
            let path = Path::parse(&ask.key)?;
            editor.admit(&path, &ask.conditions).await?;
            if assembly.bodies.is_empty() {
                for _ in 0..editor.settings.versioning.map_or(1, |_| 2) {
                    let body = editor.new_body(Bytes::new()).await?;
                    holds.push(self.owner.hold(body.number));
                    assembly.bodies.push(body);
                }
            }
            let parts_before = assembly.parts_done;
            assembly.step(&mut editor, ask).await?;
            if assembly.parts_done < ask.parts.len() {
                editor.tree.commit().await?;
                tokio::task::yield_now().await;
                continue;
            }
            // One may have been replaced since its step.
            for part in &ask.parts[..parts_before] {
                editor.body_of_part(ask.upload, part).await?;
            }
            let summary = Summary {
                size: assembly.bytes_done,
                etag: ask.etag.clone(),
                modified: editor.now,
                checksum: ask.checksum.clone(),
                parts: ask.parts.len() as u32,
            };
            let object = Object { summary, details: upload.details, upload: Some(upload.id) };
            let (body, twin) = (Payload::Body(assembly.bodies[0]), assembly.bodies.get(1).copied());
            let ending = editor.ending(&ask.key, upload.id);
            let stored = editor.publish(&path, body, twin, object, ending).await?;
            editor.release_parts(upload.id).await?;
            editor.tree.commit().await?;
            return Ok(stored);
        }
    }
}
