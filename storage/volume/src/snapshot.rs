//! Immutable states in memory, shared by everything that stands on them.

use std::sync::Arc;

use coppice_log::{Segments, Span};
use coppice_tree::Lookup;
use parking_lot::RwLock;

use crate::backlog::{Backlog, Edits, Tail};
use crate::forest::Planted;
use crate::tables::{SNAPSHOTS, SnapshotId, SnapshotRecord};
use crate::weak_map::WeakMap;
use crate::{Root, VolumeError};

pub(crate) struct Snapshot {
    pub id: SnapshotId,
    /// Changes once, from pending to folded, and only after the catalog has.
    content: RwLock<Content>,
}

#[derive(Clone)]
enum Content {
    Pending(Arc<Layer>),
    Folded(Root),
}

/// A frozen delta over another snapshot.
pub(crate) struct Layer {
    base: Arc<Snapshot>,
    pub tail: Tail,
    pub record: SnapshotRecord,
}

/// A snapshot as of one moment: pending layers, newest first, over a tree.
pub(crate) struct Stack {
    pub layers: Vec<(Arc<Snapshot>, Arc<Layer>)>,
    pub root: Root,
    /// The snapshot that `root` belongs to. Nothing that the stack reaches is reclaimed before a
    /// later stack of the same volume has another floor.
    pub floor: SnapshotId,
}

impl Stack {
    pub fn tail_bytes(&self) -> u64 {
        self.layers.iter().map(|(_, layer)| layer.tail.bytes()).sum()
    }

    pub fn consult<E: Planted>(&self, lookup: &mut Lookup<E>) {
        self.layers.iter().for_each(|(_, layer)| lookup.consult(E::delta(&layer.tail)));
    }
}

impl Snapshot {
    pub fn stack(self: &Arc<Self>) -> Stack {
        let mut layers: Vec<(Arc<Self>, Arc<Layer>)> = Vec::new();
        loop {
            let snapshot = layers.last().map_or(self, |(_, layer)| &layer.base);
            let content = snapshot.content.read().clone();
            match content {
                Content::Folded(root) => return Stack { floor: snapshot.id, layers, root },
                Content::Pending(layer) => layers.push((snapshot.clone(), layer)),
            }
        }
    }

    pub fn set_folded(&self, root: Root) {
        // The delta is freed outside the lock.
        let _pending = std::mem::replace(&mut *self.content.write(), Content::Folded(root));
    }
}

pub(crate) struct Snapshots {
    segments: Segments,
    backlog: Backlog,
    loaded: WeakMap<SnapshotId, Snapshot>,
    /// Many branches may ask for one snapshot at once, and it is replayed only once.
    loading: tokio::sync::Mutex<()>,
}

impl Snapshots {
    pub fn new(segments: Segments, backlog: Backlog) -> Self {
        Self { segments, backlog, loaded: WeakMap::new(), loading: Default::default() }
    }

    pub fn freeze(
        &self,
        id: SnapshotId,
        base: Arc<Snapshot>,
        tail: Tail,
        spans: Vec<Span>,
    ) -> Arc<Snapshot> {
        let record = SnapshotRecord::Pending { base: base.id, spans };
        self.share(id, Content::Pending(Arc::new(Layer { base, tail, record })))
    }

    fn share(&self, id: SnapshotId, content: Content) -> Arc<Snapshot> {
        self.loaded.get_or_insert(id, || Snapshot { id, content: RwLock::new(content) })
    }

    async fn record(&self, id: SnapshotId) -> Result<Option<SnapshotRecord>, VolumeError> {
        if id == SnapshotId::EMPTY {
            return Ok(Some(SnapshotRecord::Blocks(None)));
        }
        Ok(self.segments.catalog().get(&SNAPSHOTS, &id).await?)
    }

    pub async fn load(&self, id: SnapshotId) -> Result<Arc<Snapshot>, VolumeError> {
        loop {
            if let Some(snapshot) = self.loaded.get(&id) {
                return Ok(snapshot);
            }
            let record = self.record(id).await?;
            let loaded = match &record {
                None => return Err(VolumeError::MissingSnapshot(id)),
                Some(SnapshotRecord::Pending { base, spans }) => {
                    Box::pin(self.replay(id, *base, spans)).await
                }
                Some(folded) => Ok(self.share(id, Content::Folded(folded.root().flatten()))),
            };
            // A fold in the meantime lets the base and the spans be reclaimed.
            if self.record(id).await? == record {
                return loaded;
            }
            if let Ok(snapshot) = &loaded {
                self.refresh(snapshot).await?;
            }
        }
    }

    // Spelled out because the compiler cannot tell that a recursive future is `Send`.
    #[expect(clippy::manual_async_fn)]
    fn replay(
        &self,
        id: SnapshotId,
        base: SnapshotId,
        spans: &[Span],
    ) -> impl Future<Output = Result<Arc<Snapshot>, VolumeError>> + Send {
        async move {
            let base = self.load(base).await?;
            let _loading = self.loading.lock().await;
            if let Some(snapshot) = self.loaded.get(&id) {
                return Ok(snapshot);
            }
            let mut tail = Tail::new(&self.backlog);
            for span in spans {
                let apply = |description: &[u8], payload: coppice_log::Extent| {
                    let edits = Edits::decode(description, payload.length);
                    let edits = edits.ok_or(VolumeError::MalformedRecord(span.segment))?;
                    tail.apply(edits, payload);
                    Ok::<(), VolumeError>(())
                };
                self.segments.replay(span, apply).await?;
            }
            Ok(self.freeze(id, base, tail, spans.to_vec()))
        }
    }

    /// The stack, after taking up any fold that the catalog has and this process has not seen end.
    pub async fn refresh(&self, top: &Arc<Snapshot>) -> Result<Stack, VolumeError> {
        for (snapshot, _) in top.stack().layers {
            if let Some(root) = self.record(snapshot.id).await?.and_then(|record| record.root()) {
                snapshot.set_folded(root);
                break;
            }
        }
        Ok(top.stack())
    }
}
