//! The one authorisation check.

use coppice_volume::VolumeName;
use serde::{Deserialize, Serialize};

use crate::record::Terms;
use crate::tokens::MAKERS_MAX;
use crate::{AccessError, TokenId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "scope", rename_all = "snake_case")]
pub enum Scope {
    Admin,
    /// `volume` is the name that the volume with this id had when the token was checked.
    Volume {
        volume: VolumeName,
        volume_id: u64,
        read_only: bool,
    },
}

/// What a caller wants. A volume stands for its checkpoints too.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    Read(&'a VolumeName),
    Change(&'a VolumeName),
    /// Anything else.
    Administer,
}

/// Proof that a caller was authenticated. It is good for one request, since a name can pass to
/// another volume: see [`Tokens::confirm`](crate::Tokens::confirm).
#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) token: Option<TokenId>,
    pub(crate) scope: Scope,
    pub(crate) terms: Terms,
}

impl Grant {
    /// For whoever can open the host's own socket.
    pub const OWNER: Self = Self {
        token: None,
        scope: Scope::Admin,
        terms: Terms { volume: None, founder: None, expires_unix_ms: None, makers: Vec::new() },
    };

    pub fn token(&self) -> Option<TokenId> {
        self.token
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Looks nothing up, so a refusal cannot show what exists.
    pub fn authorize(&self, action: Action<'_>) -> Result<(), AccessError> {
        let Scope::Volume { volume, read_only, .. } = &self.scope else { return Ok(()) };
        match action {
            Action::Administer => Err(AccessError::NeedsAdmin),
            Action::Read(name) | Action::Change(name) if name != volume => {
                Err(AccessError::OtherVolume(volume.clone()))
            }
            Action::Change(_) if *read_only => Err(AccessError::ReadOnly),
            Action::Read(_) | Action::Change(_) => Ok(()),
        }
    }

    /// Whether a reply may mention the volume with this id.
    pub fn may_know_of(&self, id: u64) -> bool {
        self.volume_id().is_none_or(|own| own == id)
    }

    /// Whose quota it is held to: the founder of its volume's family. `None` for an admin.
    pub fn tenant(&self) -> Option<u64> {
        self.terms.founder.map(|id| id.0).or(self.volume_id())
    }

    /// Ask before doing what needs a new token afterwards.
    pub fn require_room_for_heir(&self) -> Result<(), AccessError> {
        if self.terms.makers.len() < MAKERS_MAX { Ok(()) } else { Err(AccessError::TooManyMakers) }
    }

    /// `None` for an admin.
    pub fn volume_id(&self) -> Option<u64> {
        match self.scope {
            Scope::Admin => None,
            Scope::Volume { volume_id, .. } => Some(volume_id),
        }
    }
}
