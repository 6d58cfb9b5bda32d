//! Which zones a new volume may be held to.

use coppice_log::ZoneSet;

use super::Zones;
use crate::{COPIES, HELD_ZONES_MAX, RegistryError};

impl Zones {
    /// Takes names as they were typed. A zone whose nodes are down counts, and one that is being
    /// drained does not.
    pub async fn check_held(&self, names: &[String]) -> Result<ZoneSet, RegistryError> {
        if names.len() > HELD_ZONES_MAX {
            return Err(RegistryError::ZoneCount);
        }
        let names = names.iter().map(|name| name.trim());
        let zones = ZoneSet::from_iter(names.filter(|name| !name.is_empty()));
        self.nodes.refresh().await?;
        let known = ZoneSet::from_iter(self.room_by_zone().into_keys());
        match zones.names().iter().find(|zone| !known.names().contains(zone)) {
            Some(zone) => Err(RegistryError::NoSuchZone { zone: zone.clone(), known }),
            None if zones.names().len() < COPIES => Err(RegistryError::ZoneCount),
            None => Ok(zones),
        }
    }
}
