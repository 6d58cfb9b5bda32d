//! Tokens in the catalog. Nothing is cached, so every host sees a revocation at once.

use std::collections::BTreeMap;
use std::time::Duration;

use coppice_catalog::{Catalog, Table};
use coppice_log::MasterKey;
use coppice_runtime::Runtime;
use coppice_volume::tables::{NAMES, VOLUMES, VolumeId};
use coppice_volume::{VolumeError, VolumeName};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::credentials::{Proofs, parse_access_key_id, parse_token};
use crate::{AccessError, Credentials, Grant, Scope, Secret, TokenId};

const TOKENS: Table<TokenId, Record> = Table::new("token");
const REVOCATION_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    reach: Reach,
    salt: [u8; 16],
    created_unix_ms: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Reach {
    Admin,
    Volume { id: VolumeId, read_only: bool },
}

impl Reach {
    /// `None` if the volume is gone.
    fn scope(self, name_of: impl FnOnce(VolumeId) -> Option<VolumeName>) -> Option<Scope> {
        let Self::Volume { id, read_only } = self else { return Some(Scope::Admin) };
        Some(Scope::Volume { volume: name_of(id)?, volume_id: id.0, read_only })
    }
}

/// All that is shown of a token after it is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    #[serde(flatten)]
    pub scope: Scope,
    pub created_unix_ms: u64,
}

#[derive(Clone)]
pub struct Tokens {
    catalog: Catalog,
    runtime: Runtime,
    key: [u8; 32],
}

impl Tokens {
    pub fn new(catalog: Catalog, runtime: Runtime, master_key: &MasterKey) -> Self {
        Self { catalog, runtime, key: master_key.derive("coppice 2027 token secrets") }
    }

    pub async fn create_admin(&self) -> Result<(Token, Credentials), AccessError> {
        self.create(Reach::Admin, Scope::Admin).await
    }

    pub async fn create_for(
        &self,
        name: &VolumeName,
        read_only: bool,
    ) -> Result<(Token, Credentials), AccessError> {
        let id = self.catalog.get(&NAMES, name).await?;
        let id = id.ok_or_else(|| VolumeError::NotFound(name.head()))?;
        let scope = Scope::Volume { volume: name.clone(), volume_id: id.0, read_only };
        self.create(Reach::Volume { id, read_only }, scope).await
    }

    async fn create(
        &self,
        reach: Reach,
        scope: Scope,
    ) -> Result<(Token, Credentials), AccessError> {
        let created_unix_ms = self.runtime.unix_millis();
        let record = Record { reach, salt: self.runtime.random_bytes(), created_unix_ms };
        loop {
            let id = TokenId(u64::from_be_bytes(self.runtime.random_bytes()));
            if self.catalog.commit(TOKENS.insert(&id, &record)).await? {
                let credentials = Credentials::new(id, &self.proofs(id, &record));
                return Ok((Token { id, scope, created_unix_ms }, credentials));
            }
        }
    }

    /// Oldest first. Removes the tokens of deleted volumes on the way.
    pub async fn list(&self) -> Result<Vec<Token>, AccessError> {
        let [records, names] = self.catalog.scan([TOKENS.prefix(), NAMES.prefix()]).await?;
        let names = NAMES.decode_rows(names)?.into_iter().map(|(name, id)| (id, name));
        let names = BTreeMap::from_iter(names);
        let (mut tokens, mut removals) = (Vec::new(), Vec::new());
        for (id, Record { reach, created_unix_ms, .. }) in TOKENS.decode_rows(records)? {
            match reach.scope(|volume| names.get(&volume).cloned()) {
                Some(scope) => tokens.push(Token { id, scope, created_unix_ms }),
                None => removals.push(TOKENS.delete(&id)),
            }
        }
        if let Err(error) = self.catalog.commit_each(removals).await {
            tracing::warn!(%error, "cannot remove the tokens of deleted volumes yet");
        }
        tokens.sort_by_key(|token| token.created_unix_ms);
        Ok(tokens)
    }

    /// Keeps the tokens of deleted volumes, which allow nothing, from piling up. Never returns.
    pub async fn keep_sweeping(self) {
        loop {
            // The next round does whatever this one could not.
            _ = self.list().await;
            sleep(SWEEP_INTERVAL).await;
        }
    }

    pub async fn revoke(&self, id: TokenId) -> Result<(), AccessError> {
        self.catalog.get(&TOKENS, &id).await?.ok_or(AccessError::NoSuchToken(id))?;
        Ok(self.catalog.commit(TOKENS.delete(&id)).await.map(drop)?)
    }

    /// Checks a bearer token.
    pub async fn authenticate(&self, token: &str) -> Result<Grant, AccessError> {
        let (id, bearer) = parse_token(token).ok_or(AccessError::Unauthenticated)?;
        let record = self.record(id).await?;
        if self.proofs(id, &record).bearer != bearer {
            return Err(AccessError::Unauthenticated);
        }
        self.grant(id, &record).await
    }

    /// Checks a signed request. `is_signed_by` is given the secret access key, and must compare in
    /// constant time.
    pub async fn authenticate_signature(
        &self,
        access_key_id: &str,
        is_signed_by: impl FnOnce(&Secret) -> bool,
    ) -> Result<Grant, AccessError> {
        let id = parse_access_key_id(access_key_id).ok_or(AccessError::Unauthenticated)?;
        let record = self.record(id).await?;
        if !is_signed_by(&Credentials::new(id, &self.proofs(id, &record)).secret_access_key) {
            return Err(AccessError::Unauthenticated);
        }
        self.grant(id, &record).await
    }

    /// Checks that the token and its volume still exist. Ids are never reused, so whatever was done
    /// under the volume's name since the grant was given was then done to that volume.
    pub async fn confirm(&self, grant: &Grant) -> Result<(), AccessError> {
        let Some(id) = grant.token else { return Ok(()) };
        self.grant(id, &self.record(id).await?).await.map(drop)
    }

    /// Returns soon after the grant has ended. Live connections go on while the catalog is away.
    pub async fn ended(&self, grant: &Grant) {
        loop {
            sleep(REVOCATION_INTERVAL).await;
            if let Err(AccessError::Unauthenticated) = self.confirm(grant).await {
                return;
            }
        }
    }

    async fn record(&self, id: TokenId) -> Result<Record, AccessError> {
        self.catalog.get(&TOKENS, &id).await?.ok_or(AccessError::Unauthenticated)
    }

    async fn grant(&self, id: TokenId, record: &Record) -> Result<Grant, AccessError> {
        let volume = match record.reach {
            Reach::Admin => None,
            Reach::Volume { id, .. } => self.catalog.get(&VOLUMES, &id).await?,
        };
        let scope = record.reach.scope(|_| Some(volume?.name));
        Ok(Grant { token: Some(id), scope: scope.ok_or(AccessError::Unauthenticated)? })
    }

    /// They cover the reach, so that editing a record cannot widen a token.
    fn proofs(&self, id: TokenId, record: &Record) -> Proofs {
        let (kind, volume) = match record.reach {
            Reach::Admin => (0, 0),
            Reach::Volume { id, read_only } => (1 + u8::from(read_only), id.0),
        };
        let [bearer, signing] = [0, 1].map(|purpose| {
            let parts: [&[u8]; 4] =
                [&[purpose, kind], &volume.to_be_bytes(), &id.0.to_be_bytes(), &record.salt];
            blake3::keyed_hash(&self.key, &parts.concat())
        });
        Proofs { bearer, signing }
    }
}

#[cfg(test)]
mod tests;
