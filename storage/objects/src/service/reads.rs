//! The requests that change nothing which a client can see.

use std::collections::BTreeSet;

use bytes::Bytes;
use coppice_posix::layout::inode as facet;
use futures::FutureExt;

use super::Bucket;
use super::mirrored::{Noting, reveal_all};
use crate::request::{Get, Got, ListParts, ListPieces, ListUploads, ListVersions, Selection};
use crate::transfers::Download;
use crate::{
    Answer, ObjectError, PARTS_MAX, Piece, Reply, Request, Result, Settings, Summary, Tree,
    Version, history, listing, uploads,
};

impl Bucket<'_> {
    pub(super) async fn look(&self, request: Request, bytes: Bytes) -> Answer {
        let answer = match request {
            Request::Read(ask) => {
                let transfer = self.transfer(ask.handle)?;
                let download = transfer.download.as_ref().ok_or(ObjectError::Changed)?;
                return Ok((Reply::Read(()), download.read(self.owner, ask.offset).boxed().await?));
            }
            Request::Release(ask) => {
                self.objects.0.transfers.remove(ask.handle);
                return Ok((Reply::Release(()), Vec::new()));
            }
            Request::Stage(ask) => {
                return Ok((Reply::Stage(self.stage(ask).boxed().await?), Vec::new()));
            }
            Request::Write(ask) => {
                return Ok((Reply::Write(self.write(ask, bytes).boxed().await?), Vec::new()));
            }
            Request::Get(ask) => self.get(ask).await,
            other => self.list(other).boxed().await.map(|reply| (reply, Vec::new())),
        };
        self.owner.stand_by_reads().await?;
        answer
    }

    async fn get(&self, Get { name, selection, reads }: Get) -> Answer {
        let view = self.owner.view().await?;
        let settings = Settings::load(&view, self.target.volume_id).await?;
        let (version, object) =
            Version::require(history::find(&view, &settings, &name).await?, name.version)?;
        let selected = select(&view, version.number, &object.summary, selection).await?;
        let mut got = Got {
            expiry: settings
                .expiry(&name.key, &object, version.created)
                .filter(|_| version.is_latest),
            version: settings.versioning.map(|_| version.id),
            object,
            selected,
            rest: None,
        };
        let wanted = got.selected.as_ref().map_or(0..0, |piece| piece.bytes.clone());
        let mut download = None;
        if reads && !wanted.is_empty() {
            download = Some(Download::start(&view, version.number, wanted.clone()).await?);
        }
        let _hold = self.owner.hold(version.number);
        drop(view);
        if let Some(mirror) = self.owner.mirror()
            && let Some(headers) = mirror.headers(version.number).await?
        {
            got.object.details.headers = headers;
        }
        let Some(download) = download else { return Ok((Reply::Get(got), Vec::new())) };
        let first = download.read(self.owner, wanted.start).await?;
        if wanted.start + (first.iter().map(Bytes::len).sum::<usize>() as u64) < wanted.end {
            got.rest = Some(self.begin_transfer(version.number, Some(download)));
        }
        Ok((Reply::Get(got), first))
    }

    async fn list(&self, request: Request) -> Result<Reply> {
        let (mirror, mut revealed) = (self.owner.mirror().map(|it| &**it), BTreeSet::new());
        loop {
            let view =
                Noting { view: self.owner.view().await?, mirror, unrevealed: Default::default() };
            let reply = self.list_in(&view, request.clone()).await;
            let mut missing = Vec::from_iter(view.unrevealed.into_inner());
            drop(view.view);
            missing.retain(|directory| revealed.insert(*directory));
            match mirror.filter(|_| !missing.is_empty()) {
                Some(mirror) => reveal_all(mirror, &missing).await?,
                None => return reply,
            }
        }
    }

    async fn list_in(&self, view: &impl Tree, request: Request) -> Result<Reply> {
        let settings = Settings::load(view, self.target.volume_id).await?;
        Ok(match request {
            Request::List(ask) => Reply::List(listing::keys(view, &ask.scope).await?),
            Request::ListVersions(ListVersions { scope, after }) => {
                Reply::ListVersions(listing::versions(view, &settings, &scope, after).await?)
            }
            Request::ListUploads(ListUploads { scope, after }) => {
                Reply::ListUploads(uploads::list(view, &settings, &scope, after).await?)
            }
            Request::ListParts(ListParts { key, upload, after, count }) => Reply::ListParts((
                uploads::find(view, &settings, &key, upload).await?,
                uploads::parts(view, upload, after, count).await?,
            )),
            Request::ListPieces(ListPieces { name, after, count }) => {
                let found = history::find(view, &settings, &name).await?;
                let place = (Version::require(found, name.version)?.0.number, facet::PIECES);
                let pieces: Vec<Piece> =
                    uploads::numbered(view, place, 0, PARTS_MAX as usize).await?;
                Reply::ListPieces(
                    pieces.into_iter().filter(|it| it.number > after).take(count).collect(),
                )
            }
            Request::GetDocument(ask) => Reply::GetDocument(ask.document.load(view).await?),
            _ => Reply::GetSettings(settings),
        })
    }
}

async fn select(
    tree: &impl Tree,
    number: u64,
    summary: &Summary,
    selection: Selection,
) -> Result<Result<Piece>> {
    let (size, whole) = (summary.size, summary.checksum.clone());
    let (bytes, checksum) = match selection {
        Selection::All => return Ok(Ok(Piece { number: 0, bytes: 0..size, checksum: whole })),
        Selection::Part(1) if summary.parts == 0 => {
            return Ok(Ok(Piece { number: 1, bytes: 0..size, checksum: whole }));
        }
        Selection::Part(ordinal) if (1..=summary.parts).contains(&ordinal) => {
            let piece =
                uploads::numbered(tree, (number, facet::PIECES), ordinal - 1, 1).await?.pop();
            return Ok(piece.ok_or(ObjectError::BadPartNumber));
        }
        Selection::Part(_) => return Ok(Err(ObjectError::BadPartNumber)),
        Selection::Bytes(bytes) => (bytes.start..bytes.end.min(size), None),
        Selection::Last(length) => (size.saturating_sub(length)..size, None),
    };
    Ok(if bytes.is_empty() {
        Err(ObjectError::BadRange(size))
    } else {
        Ok(Piece { number: 0, bytes, checksum })
    })
}
