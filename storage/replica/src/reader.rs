use std::io;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use coppice_disk::{FileBuffer, FileId, Reader, Source};
use coppice_log::{Location, NodeId, Site};

use crate::nodes::{CallError, Nodes};
use crate::protocol::Request;
use crate::writer::Replication;

/// A copy of a segment on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Replica {
    pub node: NodeId,
    pub file: FileId,
}

impl Replica {
    pub fn all(placement: &[Location]) -> Vec<Self> {
        let replica = |&Location { site, file }| match site {
            Site::Node(node) => Some(Self { node, file }),
            Site::Local | Site::Cold => None,
        };
        placement.iter().filter_map(replica).collect()
    }

    pub fn location(self) -> Location {
        Location { site: Site::Node(self.node), file: self.file }
    }
}

impl Nodes {
    /// Those that are up first, and of these the nearest.
    pub fn by_nearness(&self, mut replicas: Vec<Replica>) -> Vec<Replica> {
        replicas.sort_by_cached_key(|replica| {
            let known = self.get(replica.node).filter(|known| known.is_up);
            (known.is_none(), known.map(|known| known.latency))
        });
        replicas
    }

    /// Reads from the first of `replicas` that answers, with all of the range if it must be `whole`.
    pub async fn read(
        self: &Arc<Self>,
        replicas: &[Replica],
        span: Span,
        whole: bool,
    ) -> io::Result<Vec<Bytes>> {
        let Span { offset, length, source } = span;
        let mut failure = io::Error::other("no replica holds that range");
        for &Replica { node, file } in replicas {
            let request =
                Request::Read { file, offset, length, from_device: source == Source::Device };
            match self.call_with_body::<()>(node, request, Vec::new()).await {
                Ok(((), body)) if !whole || total_bytes(&body) == length as usize => {
                    return Ok(body);
                }
                Ok(_) => {}
                // A node that is out of reach may yet come back with it.
                Err(error @ CallError::Unreachable(_)) => failure = error.into(),
                Err(_) if failure.kind() == io::ErrorKind::NotConnected => {}
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub offset: u64,
    pub length: u32,
    pub source: Source,
}

pub(crate) fn total_bytes(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

/// Fills `buffer` from `pieces`, which are together as long.
pub(crate) fn gather(pieces: &[Bytes], mut buffer: &mut [u8]) {
    for piece in pieces {
        if let Some(part) = buffer.split_off_mut(..piece.len()) {
            part.copy_from_slice(piece);
        }
    }
}

/// Reads a segment from any of some replicas.
pub(crate) struct ReplicaReader {
    pub nodes: Arc<Nodes>,
    pub replicas: Vec<Replica>,
    /// While this process writes the segment, it alone has the end of it.
    pub writer: Weak<Replication>,
}

#[async_trait]
impl Reader for ReplicaReader {
    fn read_now(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.writer.upgrade().is_some_and(|writer| writer.read_now(offset as u32, buffer))
    }

    async fn read(
        self: Arc<Self>,
        offset: u64,
        length: usize,
        source: Source,
    ) -> io::Result<FileBuffer> {
        let runtime = self.nodes.runtime.clone();
        let read = async move {
            let mut written = None;
            if let Some(writer) = self.writer.upgrade() {
                written = writer.read(offset as u32..offset as u32 + length as u32).await.ok();
            }
            let pieces = match written {
                Some(pieces) => pieces,
                // Once the segment is sealed, by whichever host, its writer's knowledge goes stale.
                None => {
                    let replicas = self.nodes.by_nearness(self.replicas.clone());
                    self.nodes
                        .read(&replicas, Span { offset, length: length as u32, source }, false)
                        .await?
                }
            };
            let mut buffer = FileBuffer::new(offset, total_bytes(&pieces).min(length));
            gather(&pieces, &mut buffer);
            Ok(buffer)
        };
        runtime.complete(read).await
    }

    /// The cache in front of this reader does the prefetching.
    fn prefetch(&self, _offset: u64, _length: u64) {}
}
