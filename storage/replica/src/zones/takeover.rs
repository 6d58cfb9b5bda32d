//! Ending the open segments of a writer that may still be running.

use std::collections::BTreeSet;
use std::time::Duration;

use coppice_log::recovery::{Ending, Inspection, Member, Survey, join};
use coppice_log::{LogError, LogPosition, SegmentId, SegmentRecord};
use futures::future::try_join_all;

use super::copy::Piece;
use super::{Zones, most_of};
use crate::QUORUM;
use crate::nodes::unavailable;
use crate::protocol::Request;
use crate::reader::Replica;

/// A node that is up is heard out: it alone may tell a damaged last record from a torn one.
const FENCE_GRACE: Duration = Duration::from_secs(10);

type Fenced = Vec<(Replica, Inspection)>;

impl Zones {
    pub(super) async fn take_over(
        &self,
        members: &[Member],
        start: LogPosition,
    ) -> Result<Vec<Ending>, LogError> {
        let fences = members.iter().map(|member| self.fence_member(member));
        let fenced = try_join_all(Vec::from_iter(fences)).await?;
        let mut surveys = Vec::new();
        for (member, fenced) in members.iter().zip(&fenced) {
            let inspections: Vec<_> = fenced.iter().map(|(_, inspection)| inspection).collect();
            surveys.push(
                member
                    .sealed_survey()?
                    .unwrap_or_else(|| Survey::merge(&inspections, member, start)),
            );
        }
        let attested = surveys.iter().map(|survey| survey.attested).fold(start, Ord::max);
        let mut endings = Vec::new();
        for (index, length) in join(members, &surveys, start, attested)?.into_iter().enumerate() {
            let member = &members[index];
            let mut ending =
                Ending { length, placement: member.record.placement.clone(), is_cut: false };
            if member.is_open() {
                ending = self.secure(&member.record, &fenced[index], length).await?;
                ending.is_cut = surveys[index].goes_past(length);
            }
            endings.push(ending);
        }
        Ok(endings)
    }

    pub(super) async fn take_over_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<Ending, LogError> {
        let fenced = self.fence(segment, record).await?;
        let length = fenced.iter().map(|(_, inspection)| inspection.end()).max().unwrap_or(0);
        self.secure(record, &fenced, length).await
    }

    async fn fence_member(&self, member: &Member) -> Result<Fenced, LogError> {
        if member.is_open() {
            self.fence(member.segment, &member.record).await
        } else {
            Ok(Vec::new())
        }
    }

    /// Fences all replicas but one, so that no two can acknowledge anything more. A node that is
    /// wiped, failing or silent has not been fenced, and says nothing about what was acknowledged.
    async fn fence(&self, segment: SegmentId, record: &SegmentRecord) -> Result<Fenced, LogError> {
        let replicas = Replica::all(&record.placement);
        let enough = (replicas.len() + 1).saturating_sub(QUORUM).max(1);
        let fence = async |replica: Replica| {
            let request = Request::Fence { file: replica.file, segment, salt: record.salt };
            Ok((replica, self.nodes.call(replica.node, request).await?))
        };
        most_of(Vec::from_iter(replicas.into_iter().map(fence)), enough, FENCE_GRACE).await
    }

    /// Brings the first `length` bytes to two zones.
    async fn secure(
        &self,
        record: &SegmentRecord,
        fenced: &Fenced,
        length: u32,
    ) -> Result<Ending, LogError> {
        let is_whole = |inspection: &Inspection| {
            inspection.intact.first().is_some_and(|run| run.start == 0 && run.end >= length)
        };
        let whole = fenced.iter().filter(|(_, inspection)| length > 0 && is_whole(inspection));
        let mut kept: Vec<Replica> = whole.map(|(replica, _)| *replica).collect();
        while length > 0 && kept.len() < QUORUM {
            let zone_of = |replica: &Replica| Some(self.nodes.get(replica.node)?.record.zone);
            let taken: Option<BTreeSet<String>> = kept.iter().map(zone_of).collect();
            let target = taken
                .and_then(|taken| self.nodes.candidates(&record.zones, &taken).into_iter().next());
            let (node, _) =
                target.ok_or_else(|| unavailable("no second zone can take a replica"))?;
            kept.push(self.copy(&pieces(fenced, length), node).await?);
        }
        if Inspection::joint_end(fenced.iter().map(|(_, inspection)| inspection), 0) < length {
            // A replica that did not answer may have what is damaged in those that did.
            let is_silent = |replica: &Replica| fenced.iter().all(|(other, _)| other != replica);
            kept.extend(Replica::all(&record.placement).into_iter().filter(is_silent));
        }
        Ok(Ending {
            length,
            placement: kept.into_iter().map(Replica::location).collect(),
            is_cut: false,
        })
    }
}

/// Takes each record from a replica that has it intact. Where none has, any bytes will do.
fn pieces(fenced: &Fenced, length: u32) -> Vec<Piece> {
    let runs = || {
        fenced.iter().flat_map(|(replica, inspection)| {
            inspection.intact.iter().map(move |run| (run, *replica))
        })
    };
    let (mut pieces, mut start) = (Vec::new(), 0);
    while start < length {
        let (end, sources) =
            match runs().filter(|(run, _)| run.contains(&start)).max_by_key(|(run, _)| run.end) {
                Some((run, replica)) => (run.end, vec![replica]),
                None => {
                    let next = runs().map(|(run, _)| run.start).filter(|next| *next > start).min();
                    (next.unwrap_or(length), fenced.iter().map(|(replica, _)| *replica).collect())
                }
            };
        pieces.push((start..end.min(length), sources));
        start = end;
    }
    pieces
}
