//! Attachments across hosts: what this host asks of the others, and what they ask of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use coppice_engine::{Attachment, FrontEnds, VolumeError};
use futures::future::join_all;

use super::attachments::recorded;
use super::endpoint::Endpoint;
use super::{Host, Shared, stopping_error};
use crate::api::{self, ApiError, AttachmentState, Description, Reference, VolumeName};

type ByReference = BTreeMap<Reference, Vec<api::Attachment>>;

impl Host {
    /// The attachments of one reference, on every host.
    pub async fn attachments(
        &self,
        reference: &Reference,
    ) -> Result<Vec<api::Attachment>, ApiError> {
        let all = self.gather([reference], recorded(self.engine(), reference)).await?;
        Ok(all.into_values().flatten().collect())
    }

    /// Those of a page of the list, which is in the order of ids.
    pub async fn attachments_on_page(&self, page: &[Description]) -> Result<ByReference, ApiError> {
        let Some((first, last)) = page.first().zip(page.last()) else { return Ok(BTreeMap::new()) };
        let records =
            async { Ok(self.engine().attachments_within(first.volume_id..=last.volume_id).await?) };
        self.gather(Vec::from_iter(page.iter().map(|each| &each.reference)), records).await
    }

    async fn gather(
        &self,
        references: impl IntoIterator<Item = &Reference>,
        records: impl Future<Output = Result<Vec<Attachment>, ApiError>>,
    ) -> Result<ByReference, ApiError> {
        // Before the catalog is read, or one that is made meanwhile would seem displaced.
        let here = references.into_iter().flat_map(|each| self.0.attachments.describe(Some(each)));
        let mut found = BTreeMap::from_iter(here);
        let records = records.await?;
        let ids = BTreeSet::from_iter(records.iter().map(|record| record.id));
        for (_, attachment) in found.iter_mut().filter(|(id, _)| !ids.contains(id)) {
            let cause = VolumeError::Displaced(attachment.reference.clone()).to_string();
            attachment.state = AttachmentState::Failed { cause };
        }
        found.extend(self.describe_elsewhere(records).await?.map(|(record, api)| (record.id, api)));
        let mut by_reference = BTreeMap::<_, Vec<_>>::new();
        for attachment in found.into_values() {
            by_reference.entry(attachment.reference.clone()).or_default().push(attachment);
        }
        Ok(by_reference)
    }

    pub(super) async fn detach_elsewhere(
        &self,
        reference: &Reference,
        is_chosen: impl Fn(&Path) -> bool,
    ) -> Result<Vec<api::Attachment>, ApiError> {
        let (records, mut ended) = (recorded(self.engine(), reference).await?, Vec::new());
        for (record, attachment) in self.describe_elsewhere(records).await? {
            if is_chosen(&attachment.socket) {
                self.engine().detach(&record).await?;
                ended.push(attachment);
            }
        }
        Ok(ended)
    }

    /// Those of `records` that are on other hosts, in the state that their hosts report.
    async fn describe_elsewhere(
        &self,
        mut records: Vec<Attachment>,
    ) -> Result<std::vec::IntoIter<(Attachment, api::Attachment)>, ApiError> {
        records.retain(|record| record.host != self.engine().host_id());
        let hosts = BTreeSet::from_iter(records.iter().map(|record| record.host));
        let ask = |host| async move { (host, self.engine().failed_attachments(host).await) };
        let failures = BTreeMap::from_iter(join_all(hosts.into_iter().map(ask)).await);
        let mut described = Vec::new();
        for record in records {
            let state = match failures[&record.host].as_ref().map(|each| each.get(&record.id)) {
                Ok(None) => AttachmentState::Serving,
                Ok(Some(cause)) => AttachmentState::Failed { cause: cause.clone() },
                Err(_) => AttachmentState::Unreachable,
            };
            let attachment = Endpoint::parse(&record.endpoint)?.describe(&record, state);
            described.push((record, attachment));
        }
        Ok(described.into_iter())
    }

    pub(super) fn answer_other_hosts(&self) {
        self.engine().set_front_ends(Arc::new(ForOtherHosts(Arc::downgrade(&self.0))));
    }
}

/// Weak, because the host holds the engine that holds this.
struct ForOtherHosts(Weak<Shared>);

#[async_trait]
impl FrontEnds for ForOtherHosts {
    async fn detach(&self, attachment: &Attachment) -> Result<(), String> {
        let Attachment { id, reference, endpoint, .. } = attachment;
        let detach = async {
            let host = self.0.upgrade().ok_or_else(stopping_error)?;
            host.sandboxes.guard_disk(reference, Some(&Endpoint::parse(endpoint)?.socket))?;
            host.attachments.detach(reference, |other, _| other == *id).await
        };
        detach.await.map(drop).map_err(|error| format!("on host {}: {error}", attachment.host))
    }

    async fn quiesce(&self, volume: &VolumeName) {
        if let Some(host) = self.0.upgrade() {
            host.sandboxes.flush(volume).await;
        }
    }

    fn failures(&self) -> BTreeMap<u64, String> {
        let all = self.0.upgrade().into_iter().flat_map(|host| host.attachments.describe(None));
        let failure = |(id, attachment): (u64, api::Attachment)| match attachment.state {
            AttachmentState::Failed { cause } => Some((id, cause)),
            _ => None,
        };
        all.filter_map(failure).collect()
    }
}
