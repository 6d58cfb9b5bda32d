//! What the catalog holds of a token.

use coppice_catalog::Table;
use coppice_runtime::Runtime;
use coppice_volume::VolumeName;
use coppice_volume::tables::VolumeId;
use serde::{Deserialize, Serialize};

use crate::credentials::Proofs;
use crate::{Scope, TokenId};

pub(crate) const TOKENS: Table<TokenId, Record> = Table::new("token");

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    reach: Reach,
    pub salt: [u8; 16],
    pub created_unix_ms: u64,
}

#[derive(Clone, Serialize, Deserialize)]
enum Reach {
    Admin,
    Volume {
        id: VolumeId,
        read_only: bool,
    },
    /// Either of those, with more terms.
    Bound(Terms),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// With whether it is only read. `None` for an admin.
    pub volume: Option<(VolumeId, bool)>,
    /// Of the volume's family, unless that is the volume itself.
    pub founder: Option<VolumeId>,
    pub expires_unix_ms: Option<u64>,
    /// The token that made it, last, and those that made that one. It is good only while all exist.
    pub makers: Vec<TokenId>,
}

impl Terms {
    pub fn has_expired(&self, runtime: &Runtime) -> bool {
        self.expires_unix_ms.is_some_and(|end| runtime.unix_millis() >= end)
    }

    /// `None` if the volume is gone.
    pub fn scope(&self, name_of: impl FnOnce(VolumeId) -> Option<VolumeName>) -> Option<Scope> {
        let Some((id, read_only)) = self.volume else { return Some(Scope::Admin) };
        Some(Scope::Volume { volume: name_of(id)?, volume_id: id.0, read_only })
    }
}

impl Record {
    pub fn new(terms: Terms, salt: [u8; 16], created_unix_ms: u64) -> Self {
        let is_bound =
            terms.founder.is_some() || terms.expires_unix_ms.is_some() || !terms.makers.is_empty();
        let reach = match terms.volume {
            _ if is_bound => Reach::Bound(terms),
            Some((id, read_only)) => Reach::Volume { id, read_only },
            None => Reach::Admin,
        };
        Self { reach, salt, created_unix_ms }
    }

    pub fn terms(&self) -> Terms {
        match &self.reach {
            Reach::Admin => Terms::default(),
            Reach::Volume { id, read_only } => {
                Terms { volume: Some((*id, *read_only)), ..Terms::default() }
            }
            Reach::Bound(terms) => terms.clone(),
        }
    }

    /// They cover all the terms, so that editing a record cannot widen or prolong a token.
    pub fn proofs(&self, id: TokenId, key: &[u8; 32]) -> Proofs {
        let Terms { volume, founder, expires_unix_ms, makers } = self.terms();
        let (kind, volume) =
            volume.map_or((0, 0), |(id, read_only)| (1 + u8::from(read_only), id.0));
        let mut more = Vec::new();
        if let Reach::Bound(_) = self.reach {
            let bounds = [founder.map_or(0, |id| id.0), expires_unix_ms.unwrap_or(u64::MAX)];
            let numbers = bounds.into_iter().chain(makers.iter().map(|maker| maker.0));
            more.extend(numbers.flat_map(u64::to_be_bytes));
        }
        let [bearer, signing] = [0, 1].map(|purpose| {
            let parts: [&[u8]; 5] =
                [&[purpose, kind], &volume.to_be_bytes(), &id.0.to_be_bytes(), &self.salt, &more];
            blake3::keyed_hash(key, &parts.concat())
        });
        Proofs { bearer, signing }
    }
}
