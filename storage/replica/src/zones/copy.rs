use std::ops::Range;

use coppice_disk::Source;
use coppice_log::{LogError, NodeId};

use super::Zones;
use crate::BATCH_BYTES_MAX;
use crate::protocol::Request;
use crate::reader::{Replica, Span};

/// A range of a segment, and the replicas to take it from, the best first.
pub(super) type Piece = (Range<u32>, Vec<Replica>);

impl Zones {
    /// Makes a durable replica on `node` out of `pieces`, which follow one another from the start.
    pub(super) async fn copy(&self, pieces: &[Piece], node: NodeId) -> Result<Replica, LogError> {
        let file = self.nodes.catalog.new_id().await?;
        let copied = async {
            let grant = self.nodes.call(node, Request::Create { file }).await?;
            for (range, sources) in pieces {
                for offset in range.clone().step_by(BATCH_BYTES_MAX as usize) {
                    let length = BATCH_BYTES_MAX.min(range.end - offset);
                    let span = Span { offset: offset.into(), length, source: Source::Device };
                    let body = self.nodes.read(sources, span, true).await?;
                    self.nodes
                        .call_with_body::<u64>(node, Request::Append { file, grant, offset }, body)
                        .await?;
                }
            }
            Ok(Replica { node, file })
        };
        let copied: Result<Replica, LogError> = copied.await;
        let length = pieces.last().map_or(0, |(range, _)| range.end);
        let last =
            if copied.is_ok() { Request::Trim { file, length } } else { Request::Remove { file } };
        // Only space depends on either.
        _ = self.nodes.call::<()>(node, last).await;
        copied
    }
}
