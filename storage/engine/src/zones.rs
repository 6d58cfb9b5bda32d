//! Holding new volumes to zones.

use std::collections::BTreeSet;

use coppice_log::ZoneSet;
use coppice_volume::Volumes;
use coppice_volume::tables::{VOLUMES, VolumeId};

use crate::{Engine, Error, installation};

impl Engine {
    /// An engine whose new and imported volumes are held to these zones.
    pub async fn held_to(&self, zones: &[String]) -> Result<Self, Error> {
        let cluster = self.0.cluster.as_ref().ok_or(Error::NoZones)?;
        let zones = cluster.zones.check_held(zones).await?;
        installation::raise_format(self.catalog()).await?;
        Ok(Self(self.0.clone(), self.1, zones))
    }

    /// Empty if the volume may be stored anywhere.
    pub async fn zones_of(&self, volume_id: u64) -> Result<Vec<String>, Error> {
        let record = self.catalog().get(&VOLUMES, &VolumeId(volume_id)).await?;
        Ok(record.map_or_else(Vec::new, |record| record.zones.names().to_vec()))
    }

    /// For making volumes.
    pub(crate) fn placing(&self) -> Volumes {
        self.0.volumes.held_to(self.2.clone())
    }

    pub(crate) async fn held_sets(&self) -> Result<BTreeSet<ZoneSet>, Error> {
        let sets = self.catalog().list(&VOLUMES).await?.into_iter().map(|(_, volume)| volume.zones);
        Ok(sets.filter(|set| !set.is_anywhere()).collect())
    }
}
