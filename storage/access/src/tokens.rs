//! Tokens in the catalog. Nothing is cached, so every host sees a revocation at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_log::{Keyring, Rotation};
use coppice_runtime::Runtime;
use coppice_volume::quota::tables::FOUNDERS;
use coppice_volume::tables::{NAMES, VOLUMES, VolumeId};
use coppice_volume::{VolumeError, VolumeName};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::credentials::{Proofs, parse_access_key_id, parse_token};
use crate::record::{Record, TOKENS, Terms};
use crate::{AccessError, Credentials, Grant, Scope, Secret, TokenId};

const REVOCATION_INTERVAL: Duration = Duration::from_secs(1);
const LOOKUPS_AT_ONCE: usize = 64;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// Each of a token's makers costs a look at the catalog whenever it is used.
pub(crate) const MAKERS_MAX: usize = 32;

/// All that is shown of a token after it is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    #[serde(flatten)]
    pub scope: Scope,
    pub created_unix_ms: u64,
    pub expires_unix_ms: Option<u64>,
    /// The token with which it was made, unless that was done on the host's own socket.
    pub made_by: Option<TokenId>,
}

impl Token {
    fn new(id: TokenId, scope: Scope, record: &Record) -> Self {
        let Terms { expires_unix_ms, makers, .. } = record.terms();
        let (created_unix_ms, made_by) = (record.created_unix_ms, makers.last().copied());
        Self { id, scope, created_unix_ms, expires_unix_ms, made_by }
    }
}

#[derive(Clone)]
pub struct Tokens {
    catalog: Catalog,
    runtime: Runtime,
    keys: Keyring,
}

impl Tokens {
    pub fn new(catalog: Catalog, runtime: Runtime, keys: &Keyring) -> Self {
        Self { catalog, runtime, keys: keys.clone() }
    }

    /// `maker` must have been authorised. The new token ends when that one is revoked or expires.
    pub async fn create_admin(
        &self,
        maker: &Grant,
        life: Option<Duration>,
    ) -> Result<(Token, Credentials), AccessError> {
        self.create(Scope::Admin, maker, life).await
    }

    /// Like [`Self::create_admin`], for one volume.
    pub async fn create_for(
        &self,
        name: &VolumeName,
        read_only: bool,
        maker: &Grant,
        life: Option<Duration>,
    ) -> Result<(Token, Credentials), AccessError> {
        let id = self.catalog.get(&NAMES, name).await?;
        let volume_id = id.ok_or_else(|| VolumeError::NotFound(name.head()))?.0;
        self.create(Scope::Volume { volume: name.clone(), volume_id, read_only }, maker, life).await
    }

    /// For the branch that `maker` has just made. It goes by id, as the name may have passed on.
    pub async fn create_for_branch(
        &self,
        volume: VolumeName,
        volume_id: u64,
        maker: &Grant,
    ) -> Result<(Token, Credentials), AccessError> {
        self.create(Scope::Volume { volume, volume_id, read_only: false }, maker, None).await
    }

    async fn create(
        &self,
        scope: Scope,
        maker: &Grant,
        life: Option<Duration>,
    ) -> Result<(Token, Credentials), AccessError> {
        maker.require_room_for_heir()?;
        let now = self.runtime.unix_millis();
        let end =
            |life: Duration| now.saturating_add(life.as_millis().try_into().unwrap_or(u64::MAX));
        let mut terms = Terms {
            expires_unix_ms: life.map(end).into_iter().chain(maker.terms.expires_unix_ms).min(),
            makers: maker.terms.makers.iter().copied().chain(maker.token).collect(),
            ..Terms::default()
        };
        if let Scope::Volume { volume_id, read_only, .. } = scope {
            terms.volume = Some((VolumeId(volume_id), read_only));
            terms.founder = self.catalog.get(&FOUNDERS, &VolumeId(volume_id)).await?;
        }
        let salt = self.keys.mark(self.runtime.random_bytes()).await.map_err(VolumeError::from)?;
        let record = Record::new(terms, salt, now);
        loop {
            let id = TokenId(u64::from_be_bytes(self.runtime.random_bytes()));
            if self.catalog.commit(TOKENS.insert(&id, &record)).await? {
                let credentials = Credentials::new(id, &self.proofs(id, &record).await?);
                return Ok((Token::new(id, scope, &record), credentials));
            }
        }
    }

    /// Oldest first. Removes those that have ended on the way.
    pub async fn list(&self) -> Result<Vec<Token>, AccessError> {
        let [records, names] = self.catalog.scan([TOKENS.prefix(), NAMES.prefix()]).await?;
        let names = NAMES.decode_rows(names)?.into_iter().map(|(name, id)| (id, name));
        let (names, records) =
            (BTreeMap::from_iter(names), BTreeMap::from_iter(TOKENS.decode_rows(records)?));
        // A maker outlasts its own volume for the sake of those it made, and can still be revoked.
        let (mut tokens, mut kept) = (Vec::new(), BTreeSet::new());
        for (id, record) in &records {
            let terms = record.terms();
            if !terms.has_expired(&self.runtime)
                && terms.makers.iter().all(|maker| records.contains_key(maker))
                && let Some(scope) = terms.scope(|volume| names.get(&volume).cloned())
            {
                tokens.push(Token::new(*id, scope, record));
                kept.extend(terms.makers.into_iter().chain([*id]));
            }
        }
        let ended = records.keys().filter(|id| !kept.contains(id));
        if let Err(error) =
            self.catalog.commit_each(ended.map(|id| TOKENS.delete(id)).collect()).await
        {
            tracing::warn!(%error, "cannot remove the tokens that have ended yet");
        }
        tokens.sort_by_key(|token| token.created_unix_ms);
        Ok(tokens)
    }

    /// Those that still hold among `rows_max` records from `first` on, and where the next page starts.
    pub async fn page(
        &self,
        first: Option<TokenId>,
        rows_max: usize,
    ) -> Result<(Vec<Token>, Option<TokenId>), AccessError> {
        let span = TOKENS.span_from(&first.unwrap_or(TokenId(0)));
        let [rows] = self.catalog.page([span], rows_max + 1).await?;
        let rows = TOKENS.decode_rows(rows)?;
        let next = rows.get(rows_max).map(|(id, _)| *id);
        let describe = |(id, record): (TokenId, Record)| async move {
            match self.grant(id, &record).await {
                Err(AccessError::Unauthenticated) => Ok(None),
                grant => grant.map(|grant| Some(Token::new(id, grant.scope, &record))),
            }
        };
        let found = stream::iter(rows).take(rows_max).map(describe).buffered(LOOKUPS_AT_ONCE);
        Ok((found.try_collect::<Vec<_>>().await?.into_iter().flatten().collect(), next))
    }

    /// Keeps the tokens that have ended, which allow nothing, from piling up. Never returns.
    pub async fn keep_sweeping(self) {
        loop {
            // The next round does whatever this one could not.
            _ = self.list().await;
            sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Ends every token that was made with it too, at the same moment.
    pub async fn revoke(&self, id: TokenId) -> Result<(), AccessError> {
        self.catalog.get(&TOKENS, &id).await?.ok_or(AccessError::NoSuchToken(id))?;
        Ok(self.catalog.commit(TOKENS.delete(&id)).await.map(drop)?)
    }

    /// Checks a bearer token.
    pub async fn authenticate(&self, token: &str) -> Result<Grant, AccessError> {
        let (id, bearer) = parse_token(token).ok_or(AccessError::Unauthenticated)?;
        let record = self.record(id).await?;
        if self.proofs(id, &record).await?.bearer != bearer {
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
        if !is_signed_by(&Credentials::new(id, &self.proofs(id, &record).await?).secret_access_key)
        {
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

    /// Returns soon after the grant has ended. While the catalog is away, only its expiry ends it.
    pub async fn ended(&self, grant: &Grant) {
        let revoked = async {
            loop {
                sleep(REVOCATION_INTERVAL).await;
                if let Err(AccessError::Unauthenticated) = self.confirm(grant).await {
                    return;
                }
            }
        };
        let expired = async {
            while !grant.terms.has_expired(&self.runtime) {
                sleep(REVOCATION_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = expired, if grant.terms.expires_unix_ms.is_some() => {}
            () = revoked => {}
        }
    }

    /// A token stays with the master key that it was made under.
    async fn proofs(&self, id: TokenId, record: &Record) -> Result<Proofs, AccessError> {
        let master_key = self.keys.key_of(&record.salt).await.map_err(VolumeError::from)?;
        Ok(record.proofs(id, &master_key.derive("coppice 2027 token secrets")))
    }

    /// Those whose secrets a former master key can derive.
    pub async fn under_former_keys(&self) -> Result<Vec<TokenId>, AccessError> {
        let mut records = self.catalog.list(&TOKENS).await?;
        let rotation = Rotation::latest(&self.catalog).await?;
        records
            .retain(|(_, record)| rotation.as_ref().is_some_and(|it| it.came_after(&record.salt)));
        Ok(records.into_iter().map(|(id, _)| id).collect())
    }

    async fn record(&self, id: TokenId) -> Result<Record, AccessError> {
        self.catalog.get(&TOKENS, &id).await?.ok_or(AccessError::Unauthenticated)
    }

    async fn grant(&self, id: TokenId, record: &Record) -> Result<Grant, AccessError> {
        let terms = record.terms();
        if terms.has_expired(&self.runtime) {
            return Err(AccessError::Unauthenticated);
        }
        try_join_all(Vec::from_iter(terms.makers.iter().map(|maker| self.record(*maker)))).await?;
        let volume = match terms.volume {
            None => None,
            Some((id, _)) => self.catalog.get(&VOLUMES, &id).await?,
        };
        let scope = terms.scope(|_| Some(volume?.name)).ok_or(AccessError::Unauthenticated)?;
        Ok(Grant { token: Some(id), scope, terms })
    }
}

#[cfg(test)]
mod tests;
