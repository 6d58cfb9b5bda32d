//! The list of volumes and checkpoints, in pages. Their tables are all keyed by the volume's id, so
//! a page is one read of the catalog, however much else there is.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::{Attachment, Description, Volumes, describe};
use crate::tables::{ATTACHMENTS, CHECKPOINTS, STAGED, VOLUMES, VolumeId};
use crate::{Label, VolumeError};

const ATTACHMENTS_PER_READ: usize = 1024;

/// A place in the list: a volume, or one of its checkpoints. It need not exist any more.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListPlace {
    pub volume_id: u64,
    pub label: Option<Label>,
}

impl fmt::Display for ListPlace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.volume_id)?;
        self.label.iter().try_for_each(|label| write!(formatter, ".{label}"))
    }
}

impl FromStr for ListPlace {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (id, label) = text.split_once('.').map_or((text, None), |(id, rest)| (id, Some(rest)));
        let label = label.map(str::parse).transpose().map_err(drop)?;
        Ok(Self { volume_id: id.parse().map_err(drop)?, label })
    }
}

impl Volumes {
    /// Volumes by id, each followed by its checkpoints by label, from `start` on, and where the
    /// next page starts. With `only`, no other volume is read.
    pub async fn list_page(
        &self,
        only: Option<u64>,
        start: ListPlace,
        items_max: usize,
    ) -> Result<(Vec<Description>, Option<ListPlace>), VolumeError> {
        let start = start.max(ListPlace { volume_id: only.unwrap_or(0), label: None });
        let (first, end) =
            (VolumeId(start.volume_id), VolumeId(only.map_or(u64::MAX, |id| id + 1)));
        if first >= end {
            return Ok((Vec::new(), None));
        }
        let checkpoints = match &start.label {
            Some(label) => CHECKPOINTS.span_between(&(first, label.clone()), &end),
            None => CHECKPOINTS.span_between(&first, &end),
        };
        let spans =
            [VOLUMES.span_between(&first, &end), STAGED.span_between(&first, &end), checkpoints];
        // Besides the page: the next one's start, and the volume of the first checkpoint.
        let [volumes, staged, checkpoints] = self.catalog().page(spans, items_max + 2).await?;
        let staged = BTreeSet::from_iter(STAGED.decode_rows(staged)?.into_iter().map(|(id, _)| id));
        let volumes = BTreeMap::from_iter(VOLUMES.decode_rows(volumes)?);
        let shown = |id| volumes.get(&id).filter(|_| !staged.contains(&id));
        // What is not shown still takes a place, or the page could pass the end of what was read.
        let mut places = BTreeMap::new();
        for &id in volumes.keys() {
            let description = shown(id).map(|volume| describe::of_volume(id, volume.clone()));
            places.insert(ListPlace { volume_id: id.0, label: None }, description);
        }
        for ((id, label), record) in CHECKPOINTS.decode_rows(checkpoints)? {
            let reference = shown(id).map(|volume| volume.name.at(&label));
            let description = reference.map(|found| describe::of_checkpoint(id, found, &record));
            places.insert(ListPlace { volume_id: id.0, label: Some(label) }, description);
        }
        let mut places = places.split_off(&start).into_iter();
        let items = places.by_ref().take(items_max).filter_map(|(_, item)| item).collect();
        Ok((items, places.next().map(|(place, _)| place)))
    }

    /// Those of the volumes with these ids and of their checkpoints, on every host.
    pub async fn attachments_within(
        &self,
        ids: RangeInclusive<u64>,
    ) -> Result<Vec<Attachment>, VolumeError> {
        let (mut all, end) = (Vec::new(), VolumeId(ids.end() + 1));
        let mut next = Some((VolumeId(*ids.start()), 0));
        while let Some(first) = next {
            let span = ATTACHMENTS.span_between(&first, &end);
            let [rows] = self.catalog().page([span], ATTACHMENTS_PER_READ).await?;
            let rows = ATTACHMENTS.decode_rows(rows)?;
            next = rows.get(ATTACHMENTS_PER_READ - 1).map(|((volume, id), _)| (*volume, id + 1));
            all.extend(rows.into_iter().map(|((_, id), record)| Attachment::new(id, record)));
        }
        Ok(all)
    }
}
