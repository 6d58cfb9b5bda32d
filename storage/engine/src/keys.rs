//! Rotating the master key, and following a rotation that another host has made.
//!
//! Every live host has the next key, durably, before one transaction makes it current. From then on
//! a host starts from either of its two files, so tidying those up can stop at any point.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_log::{KeyId, Keyring, MasterKey, Rotation, SEGMENTS};
use coppice_types::{HostKeys, KeyStatus};
use futures::future::join_all;
use tokio::time::sleep;

use crate::command::Command;
use crate::{Engine, Error, HostId, installation};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

/// Where a host finds its master key.
#[async_trait]
pub trait KeySource: Send + Sync + 'static {
    async fn usual(&self) -> Result<MasterKey, Error>;

    /// The key to rotate to, which a power cut can no longer take away.
    async fn next(&self) -> Result<MasterKey, Error>;

    /// Makes the next key the usual one, if it is `current`. It destroys no key.
    async fn promote(&self, current: KeyId) -> Result<(), Error>;

    fn next_path(&self) -> PathBuf;
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(
        "there is no key to rotate to: run `coppice key new {}`, back that file up, and copy it to \
         every host",
        .0.display()
    )]
    NoNext(PathBuf),
    #[error(
        "{} already exists, and a key is never overwritten. If it is the master key, add .next to \
         the name. If it is the next key, run `coppice key rotate` to use it, or move it away first",
        .0.display()
    )]
    Exists(PathBuf),
    #[error(
        "wrong master key: key {old} was replaced by key {current}. Put that in its place, or in {}",
        next_path.display()
    )]
    Replaced { old: String, current: String, next_path: PathBuf },
    #[error("key {0} has been the master key before: make another with `coppice key new`")]
    UsedBefore(String),
    #[error("the key was not rotated, since host {host} lacks key {next}: {cause}")]
    HostLacks { host: HostId, next: String, cause: String },
    #[error("another rotation came first, and this one changed nothing: see `coppice key status`")]
    Overtaken,
}

/// How a key is named to people.
pub fn short_id(id: KeyId) -> String {
    hex::encode(&id[..8])
}

/// Offers both of a host's keys, and returns the next one.
async fn offer_all(keys: &Keyring, source: &dyn KeySource) -> Result<MasterKey, Error> {
    // In this order, another host's promotion cannot hide the key from both looks.
    let (next, usual) = (source.next().await, source.usual().await);
    next.iter().chain(&usual).for_each(|key| keys.offer(key.clone()));
    next
}

async fn follow(keys: &Keyring, source: &dyn KeySource) -> Result<(), Error> {
    if keys.refresh().await.is_err() {
        _ = offer_all(keys, source).await;
        keys.refresh().await?;
    }
    Ok(())
}

pub(crate) async fn keep_following(keys: Keyring, source: Arc<dyn KeySource>) {
    let (mut promoted, mut complaint) = (None, None);
    loop {
        let current = keys.rotation().map(|rotation| rotation.current);
        if std::mem::replace(&mut promoted, current) != current
            && let Some(current) = current
        {
            tracing::info!(key = short_id(current), "the master key is a rotated one");
            if let Err(error) = source.promote(current).await {
                tracing::warn!(%error, "put the next master key in the old one's place yourself");
            }
        }
        sleep(FOLLOW_INTERVAL).await;
        let failure = follow(&keys, &*source).await.err().map(|error| error.to_string());
        if std::mem::replace(&mut complaint, failure) != complaint
            && let Some(error) = &complaint
        {
            tracing::warn!(error, "cannot check the master key");
        }
    }
}

impl Engine {
    /// Brings this host up to date, and has it hold its next key ready.
    pub(crate) async fn own_keys(&self) -> HostKeys {
        let (keys, source) = (self.keys(), &*self.0.key_source);
        let next = offer_all(keys, source).await;
        let current = keys.latest().await.map(|key| key.id());
        let problem = match (&current, &next) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(current), Ok(next)) if next.id() == *current => {
                let failure = source.promote(*current).await.err();
                failure.map(|error| format!("put the next key in the old one's place: {error}"))
            }
            (Ok(current), _) if !source.usual().await.is_ok_and(|key| key.id() == *current) => {
                Some("no key file of its has the master key, so it could not start again".into())
            }
            (_, Ok(_) | Err(Error::Key(KeyError::NoNext(_)))) => None,
            (_, Err(error)) => Some(error.to_string()),
        };
        let (current, next) = (current.ok(), next.ok().map(|key| key.id()));
        HostKeys {
            host: self.host_id(),
            key: current.map(short_id),
            next: next.filter(|next| Some(*next) != current).map(short_id),
            next_path: Some(source.next_path().display().to_string()),
            problem,
        }
    }

    /// What each of the other hosts says, by id.
    async fn others_keys(&self) -> Result<Vec<(HostId, Result<Option<HostKeys>, Error>)>, Error> {
        let Some(cluster) = &self.0.cluster else { return Ok(Vec::new()) };
        let hosts = cluster.presence.status().await?.into_iter().map(|host| host.id);
        let others = hosts.filter(|host| *host != self.host_id());
        Ok(join_all(Vec::from_iter(
            others.map(async |host| (host, self.inquire(host, &Command::Keys).await)),
        ))
        .await)
    }

    async fn gather_key_status(&self) -> Result<KeyStatus, Error> {
        let mut hosts = vec![self.own_keys().await];
        for (host, answer) in self.others_keys().await? {
            let silent = |problem| HostKeys {
                host,
                key: None,
                next: None,
                next_path: None,
                problem: Some(problem),
            };
            hosts.push(match answer {
                Ok(answer) => answer.unwrap_or_else(|| silent("it is down".into())),
                Err(error) => silent(error.to_string()),
            });
        }
        hosts.sort_by_key(|keys| keys.host);
        let rotation = Rotation::latest(self.catalog()).await?;
        let current = rotation.as_ref().map_or_else(|| self.keys().current().id(), |it| it.current);
        let mut old = self.catalog().list(&SEGMENTS).await?;
        old.retain(|(_, record)| record.master_key != current);
        Ok(KeyStatus {
            key: short_id(current),
            rotated_unix_ms: rotation.map(|rotation| rotation.unix_ms),
            old_segments: old.len() as u64,
            old_bytes: old.iter().filter_map(|(_, record)| record.stored_bytes()).sum(),
            hosts,
        })
    }

    pub async fn key_status(&self) -> Result<KeyStatus, Error> {
        self.complete(|engine| async move { engine.gather_key_status().await }).await
    }

    /// Makes the next key current. When it returns, no host that answers writes under the old one.
    pub async fn rotate_key(&self) -> Result<KeyStatus, Error> {
        self.complete(|engine| async move {
            engine.commit_rotation().await?;
            engine.gather_key_status().await
        })
        .await
    }

    /// Rewrites under the master key all that a former one can read, as far as it can.
    pub async fn reencrypt(&self) -> Result<KeyStatus, Error> {
        self.settle_other_hosts().await;
        self.command::<()>(Command::Reencrypt).await?;
        self.key_status().await
    }

    async fn commit_rotation(&self) -> Result<(), Error> {
        let keys = self.keys();
        let next = offer_all(keys, &*self.0.key_source).await?;
        let (id, name) = (next.id(), short_id(next.id()));
        keys.refresh().await?;
        let rotation = keys.rotate_to(&next, self.runtime())?;
        // Read after the change was drawn up, so a rotation in between cannot go unnoticed.
        match keys.rotation() {
            Some(done) if done.current == id => return Ok(()),
            Some(done) if done.former.contains(&id) => {
                return Err(KeyError::UsedBefore(name).into());
            }
            None if keys.current().id() == id => return Err(KeyError::UsedBefore(name).into()),
            _ => {}
        }
        for (host, answer) in self.others_keys().await? {
            let Some(HostKeys { key, next, next_path, problem, .. }) = answer? else { continue };
            if ![key, next].contains(&Some(name.clone())) {
                let path = next_path.unwrap_or_default();
                let cause = problem.unwrap_or(format!("copy it to {path} there"));
                return Err(KeyError::HostLacks { host, next: name, cause }.into());
            }
        }
        installation::raise_format(self.catalog()).await?;
        self.catalog().commit(rotation).await?;
        if keys.latest().await.is_ok_and(|key| key.id() == id) {
            return Ok(());
        }
        let latest = Rotation::latest(self.catalog()).await?;
        latest.filter(|latest| latest.current == id).map(drop).ok_or(KeyError::Overtaken.into())
    }
}
