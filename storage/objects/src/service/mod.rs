//! Answers requests for the volumes that this host owns.

mod completion;
mod mirrored;
mod reads;
mod upkeep;
mod writes;

use std::sync::Arc;

use bytes::Bytes;
use coppice_catalog::Catalog;
use coppice_files::{Files, Target, Use};
use coppice_runtime::Runtime;
use coppice_volume::keyed::Priority;
use futures::FutureExt;

use crate::editor::Editor;
use crate::request::GetDocument;
use crate::transfers::{Download, Transfer, Transfers};
use crate::{Answer, Document, Handle, ObjectError, Request, Result, Time};

#[derive(Clone)]
pub struct Objects(Arc<Shared>);

struct Shared {
    files: Files,
    catalog: Catalog,
    runtime: Runtime,
    transfers: Transfers,
}

/// One request's view of its bucket.
struct Bucket<'a> {
    objects: &'a Objects,
    target: &'a Target,
    owner: &'a Use,
}

impl Objects {
    pub fn new(files: Files, catalog: Catalog, runtime: Runtime) -> Self {
        Self(Arc::new(Shared { files, catalog, runtime, transfers: Transfers::default() }))
    }

    fn now(&self) -> Time {
        self.0.runtime.now().into()
    }

    /// A change is durable when this returns. Poll it to its end.
    pub async fn answer(
        &self,
        target: &Target,
        owner: &Use,
        request: Request,
        bytes: Bytes,
    ) -> Answer {
        let bucket = Bucket { objects: self, target, owner };
        let ops = match request {
            Request::Stage(_) | Request::Release(_) => None,
            // It is looked up for anyone who names an origin, with or without a token.
            Request::GetDocument(GetDocument { document: Document::Cors }) => None,
            // Parts of a request that counts once.
            Request::Read(_) | Request::Write(_) => Some(0),
            _ => Some(1),
        };
        if let Some(ops) = ops
            && !owner.volume().throttle(ops, bytes.len() as u64).await
        {
            return Err(ObjectError::Throttled);
        }
        if let Some(mirror) = owner.mirror() {
            bucket.prepare(&**mirror, &request).boxed().await?;
        }
        if request.is_repeatable() {
            let (reply, body) = bucket.look(request, bytes).await?;
            owner.volume().spend(0, body.iter().map(|part| part.len() as u64).sum());
            return Ok((reply, body));
        }
        let reply = bucket.change(request, bytes).boxed().await;
        // A refusal too may rest on another's change that is not yet durable.
        owner.volume().barrier().await?;
        Ok((reply?, Vec::new()))
    }
}

impl Bucket<'_> {
    async fn edit(&self, priority: Priority) -> Result<Editor<'_>> {
        Editor::begin(self.owner, self.target.volume_id, priority, || self.objects.now()).await
    }

    /// Call it within the view or transaction that has found or made `number`.
    fn begin_transfer(&self, number: u64, download: Option<Download>) -> Handle {
        let (handle, _hold) =
            (Handle(self.objects.0.runtime.random_bytes()), self.owner.hold(number));
        let transfer =
            Transfer { owner: self.owner.clone(), number, download, length: 0.into(), _hold };
        self.objects.0.transfers.insert(handle, transfer);
        handle
    }

    fn transfer(&self, handle: Handle) -> Result<Arc<Transfer>> {
        self.objects.0.transfers.get(handle, self.owner)
    }
}
