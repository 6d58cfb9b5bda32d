//! Bytes under a number of their own, with no inode: versions, parts and uploads under way.

use std::ops::Range;

use bytes::Bytes;
use coppice_posix::layout::{inode as facet, orphan_key};
use coppice_posix::take_number;
use coppice_volume::keyed::{Blob, Draft, Key, Source};

use crate::editor::Editor;
use crate::{Result, Tree};

/// So many runs or pieces fit one log record.
pub(crate) const ITEMS_PER_RECORD_MAX: usize = 400;

/// An orphan, until a record gives it a place.
#[derive(Clone, Copy)]
pub(crate) struct Body {
    pub number: u64,
    /// What is not a hole.
    pub data_bytes: u64,
}

pub(crate) enum Payload {
    Bytes(Bytes),
    Body(Body),
}

pub(crate) fn abandon<S: Tree>(draft: &mut Draft<'_, S>, number: u64) {
    draft.put(orphan_key(number), Blob::default());
}

/// Shares the first runs of `from`, whose start is moved past them. Returns their length.
pub(crate) async fn share_some<S: Tree>(
    draft: &mut Draft<'_, S>,
    from: &mut Range<Key>,
    to: u64,
    offset: u64,
) -> Result<u64> {
    let (start, mut data_bytes) = (from.start.number, 0);
    for mut run in draft.take(from, ITEMS_PER_RECORD_MAX).await? {
        if run.is_in_bucket() {
            // Write-back has taken them since they were brought in for this copy.
            return Err(crate::ObjectError::Changed);
        }
        data_bytes += run.bytes().end - run.key.number;
        (run.key.object, run.key.number) = (to, run.key.number - start + offset);
        draft.put_item(run);
    }
    Ok(data_bytes)
}

impl Editor<'_> {
    pub async fn new_body(&mut self, bytes: Bytes) -> Result<Body> {
        let mut draft = Draft::new(&self.tree);
        let body = Body { number: take_number(&mut draft).await?, data_bytes: bytes.len() as u64 };
        abandon(&mut draft, body.number);
        draft.write(body.number, 0, bytes);
        self.tree.stage(draft.into_changes()).await?;
        Ok(body)
    }

    pub async fn stored(&mut self, payload: Payload) -> Result<Body> {
        match payload {
            Payload::Bytes(bytes) => self.new_body(bytes).await,
            Payload::Body(body) => Ok(body),
        }
    }

    /// The body again, for the file that will show it. `twin` is that, if it has been made already.
    pub async fn twin_of(&mut self, body: u64, size: u64, twin: Option<Body>) -> Result<Body> {
        match twin {
            Some(twin) => Ok(twin),
            None => self.duplicate(body, size).await,
        }
    }

    pub async fn share(&mut self, mut from: Range<Key>, to: &mut Body, offset: u64) -> Result<()> {
        let start = from.start.number;
        while !from.is_empty() {
            let (mut draft, offset) = (Draft::new(&self.tree), offset + from.start.number - start);
            to.data_bytes += share_some(&mut draft, &mut from, to.number, offset).await?;
            self.tree.stage(draft.into_changes()).await?;
        }
        Ok(())
    }

    /// A body with the bytes and the pieces of a file or of another body.
    pub async fn duplicate(&mut self, number: u64, size: u64) -> Result<Body> {
        let mut body = self.new_body(Bytes::new()).await?;
        self.share(Key::of_bytes(number, 0..size), &mut body, 0).await?;
        let mut pieces = Key::of_facet(number, facet::PIECES);
        while !pieces.is_empty() {
            let mut draft = Draft::new(&self.tree);
            for mut piece in self.tree.take(&mut pieces, ITEMS_PER_RECORD_MAX).await? {
                piece.key.object = body.number;
                draft.put_item(piece);
            }
            self.tree.stage(draft.into_changes()).await?;
        }
        Ok(body)
    }
}
