use std::sync::Arc;

use async_trait::async_trait;
use coppice_disk::{AppendDone, Appender, Disk, FileBuffer, FileId, Source, Space};
use coppice_runtime::Reservation;

use super::{Inventory, Listing, Readers, SegmentStore, SegmentWriter};
use crate::recovery::{Ending, Examined, Member, Survey, end_of, join};
use crate::{Location, LogError, LogPosition, SegmentId, SegmentRecord, Site, ZoneSet};

/// One copy of each segment, on one disk or in one bucket.
pub struct DiskStore {
    disk: Arc<dyn Disk>,
    site: Site,
}

impl DiskStore {
    pub fn local(disk: Arc<dyn Disk>) -> Self {
        Self { disk, site: Site::Local }
    }

    pub(crate) fn cold(disk: Arc<dyn Disk>) -> Self {
        Self { disk, site: Site::Cold }
    }

    fn file(&self, segment: SegmentId, placement: &[Location]) -> Result<FileId, LogError> {
        let here = placement.iter().find(|location| location.site == self.site);
        Ok(here.ok_or(LogError::Gone(segment))?.file)
    }

    async fn survey_all(
        &self,
        members: &[Member],
        from: LogPosition,
        source: Source,
    ) -> Result<Vec<Survey>, LogError> {
        let mut surveys = Vec::new();
        for member in members {
            surveys.push(match member.sealed_survey()? {
                Some(survey) => survey,
                None => {
                    let file = self.file(member.segment, &member.record.placement)?;
                    Survey::take(self.disk.open(file).await?, source, member, from).await?
                }
            });
        }
        Ok(surveys)
    }
}

#[async_trait]
impl SegmentStore for DiskStore {
    async fn create(
        &self,
        file: FileId,
        _: &ZoneSet,
        _: Option<Listing>,
    ) -> Result<Arc<dyn SegmentWriter>, LogError> {
        let appender = self.disk.create(file).await?;
        Ok(Arc::new(DiskWriter { appender, location: Location { site: self.site, file } }))
    }

    async fn open(&self, segment: SegmentId, placement: &[Location]) -> Result<Readers, LogError> {
        let reader = self.disk.open(self.file(segment, placement)?).await?;
        Ok(Readers { any: reader.clone(), each: vec![reader] })
    }

    async fn examine(&self, members: &[Member], start: LogPosition) -> Result<Examined, LogError> {
        let cached = self.survey_all(members, start, Source::Cache).await?;
        let attested = cached.iter().map(|survey| survey.attested).fold(start, Ord::max);
        let mut lengths = join(members, &cached, start, attested)?;
        let cached_end = end_of(members, &lengths, start);
        // A process that dies tears only its last append. A break before that is damage.
        let is_broken = cached.iter().rev().find_map(|survey| survey.written) > Some(cached_end);

        // After a failed sync the cache shows bytes that the device lacks, and syncing again hides
        // the failure. So what no record vouches for is read once more, from the device.
        for member in members.iter().filter(|member| member.is_open()) {
            let settled =
                self.disk.settle(self.file(member.segment, &member.record.placement)?).await;
            settled.map_err(|cause| LogError::SyncFailed(Arc::new(cause)))?;
        }
        let unproven = members.partition_point(|member| member.ordinal < attested.ordinal);
        let stored = self.survey_all(&members[unproven..], attested, Source::Device).await?;
        lengths.truncate(unproven);
        lengths.extend(join(&members[unproven..], &stored, attested, attested)?);

        let ending = |((member, survey), &length): ((&Member, &Survey), &u32)| Ending {
            length,
            placement: member.record.placement.clone(),
            is_cut: survey.goes_past(length),
        };
        Ok(Examined {
            endings: members.iter().zip(&cached).zip(&lengths).map(ending).collect(),
            lost_cached_writes: is_broken || end_of(members, &lengths, start) < cached_end,
        })
    }

    async fn examine_abandoned(
        &self,
        segment: SegmentId,
        record: &SegmentRecord,
    ) -> Result<Ending, LogError> {
        let length = self.disk.settle(self.file(segment, &record.placement)?).await?;
        let length = u32::try_from(length).unwrap_or(u32::MAX);
        Ok(Ending { length, placement: record.placement.clone(), is_cut: false })
    }

    async fn trim(&self, placement: &[Location], length: u32) {
        for Location { file, .. } in placement {
            if let Err(error) = self.disk.truncate(*file, length.into()).await {
                tracing::warn!(file, %error, "could not free a segment's prewritten space");
            }
        }
    }

    async fn remove(&self, location: Location) -> Result<(), LogError> {
        Ok(self.disk.remove(location.file).await?)
    }

    async fn list(&self) -> Result<Inventory, LogError> {
        let files = self.disk.list().await?;
        let files = files.into_iter().map(|file| Location { site: self.site, file }).collect();
        Ok(Inventory { files, silent_nodes: Vec::new() })
    }

    fn space(&self, _zones: &ZoneSet) -> Result<Space, LogError> {
        Ok(self.disk.space()?)
    }

    fn incarnation(&self) -> u128 {
        self.disk.incarnation()
    }
}

struct DiskWriter {
    appender: Arc<dyn Appender>,
    location: Location,
}

#[async_trait]
impl SegmentWriter for DiskWriter {
    fn append(self: Arc<Self>, buffer: FileBuffer, queued: Reservation, done: AppendDone) {
        let done = move |outcome| {
            drop(queued);
            done(outcome);
        };
        self.appender.clone().append(buffer, Box::new(done));
    }

    async fn sync(self: Arc<Self>) -> Result<(), LogError> {
        self.appender.clone().sync().await.map_err(|error| match self.location.site {
            // An upload that fails stores nothing, so nothing is in doubt.
            Site::Cold => error.into(),
            _ => LogError::SyncFailed(Arc::new(error)),
        })
    }

    fn placement(&self) -> Vec<Location> {
        vec![self.location]
    }

    async fn finish(self: Arc<Self>) -> Result<Vec<Location>, LogError> {
        Ok(self.placement())
    }
}
