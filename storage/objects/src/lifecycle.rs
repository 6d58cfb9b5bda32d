//! Lifecycle rules: what they make due, and carrying that out.

use serde::{Deserialize, Serialize};

use crate::editor::Editor;
use crate::listing::versions_of;
use crate::path::Path;
use crate::{Object, Pairs, Result, Settings, Time, Tree, Version};

pub(crate) const DAY_NANOS: i128 = 86_400 * 1_000_000_000;
const VERSIONS_PER_STEP: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    Days(u32),
    Date(Time),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub id: String,
    pub prefix: String,
    pub tags: Pairs,
    pub larger_than: Option<u64>,
    pub smaller_than: Option<u64>,
    pub expiry: Option<Expiry>,
    /// Whether a delete marker goes as soon as it hides nothing.
    pub removes_lone_markers: bool,
    /// After how many days a version that is no longer the latest goes.
    pub noncurrent_days: Option<u32>,
    /// How many of the newest such versions stay, whatever their age.
    pub noncurrent_kept: u32,
    pub upload_days: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Due {
    pub time: Time,
    pub rule: String,
}

/// S3 rounds up to midnight, in UTC.
fn days_after(start: Time, days: u32) -> Time {
    Time((start.0.div_euclid(DAY_NANOS) + i128::from(days) + 1).saturating_mul(DAY_NANOS))
}

impl Rule {
    /// A delete marker has no size and no tags.
    fn covers(&self, key: &str, object: Option<&Object>) -> bool {
        let size = object.map_or(0, |object| object.summary.size);
        key.starts_with(&self.prefix)
            && self.tags.iter().all(|tag| object.is_some_and(|it| it.details.tags.contains(tag)))
            && self.larger_than.is_none_or(|bound| size > bound)
            && self.smaller_than.is_none_or(|bound| size < bound)
    }

    fn expires(&self, created: Time) -> Option<Time> {
        self.expiry.map(|expiry| match expiry {
            Expiry::Days(days) => days_after(created, days),
            Expiry::Date(date) => date,
        })
    }
}

impl Settings {
    fn earliest(&self, when: impl Fn(&Rule) -> Option<Time>) -> Option<Due> {
        self.rules
            .iter()
            .filter_map(|rule| Some(Due { time: when(rule)?, rule: rule.id.clone() }))
            .min()
    }

    /// Of a key's latest version.
    pub(crate) fn expiry(&self, key: &str, object: &Object, created: Time) -> Option<Due> {
        self.earliest(|rule| rule.expires(created).filter(|_| rule.covers(key, Some(object))))
    }

    pub(crate) fn abortion(&self, key: &str, initiated: Time) -> Option<Due> {
        self.earliest(|rule| {
            Some(days_after(initiated, rule.upload_days?)).filter(|_| key.starts_with(&rule.prefix))
        })
    }
}

pub(crate) enum Chore {
    /// A mount has deleted or replaced the file, and its versions start to age once that is recorded.
    CatchUp,
    DeleteKey,
    DeleteVersions(Vec<Version>),
}

/// The next thing that the rules ask for at this key.
pub(crate) async fn chore(
    tree: &impl Tree,
    settings: &Settings,
    path: &Path<'_>,
    now: Time,
) -> Result<Option<Chore>> {
    let rules = Vec::from_iter(settings.rules.iter().filter(|it| path.key.starts_with(&it.prefix)));
    if rules.is_empty() {
        return Ok(None);
    }
    let mut versions = versions_of(tree, settings, path, None, 2).await?.into_iter();
    let Some(latest) = versions.next() else { return Ok(None) };
    let is_alone = versions.next().is_none();
    let is_expired = |rule: &&Rule| {
        let is_due = rule.expires(latest.created).is_some_and(|due| due <= now);
        rule.covers(path.key, latest.object.as_ref())
            && (is_due || rule.removes_lone_markers && latest.object.is_none())
    };
    match (&latest.object, latest.position) {
        (None, None) => return Ok(Some(Chore::CatchUp)),
        (Some(_), _) if rules.iter().any(is_expired) => return Ok(Some(Chore::DeleteKey)),
        (None, _) if is_alone && rules.iter().any(is_expired) => {
            return Ok(Some(Chore::DeleteVersions(vec![latest])));
        }
        _ if is_alone || rules.iter().all(|rule| rule.noncurrent_days.is_none()) => {
            return Ok(None);
        }
        (Some(_), None) => return Ok(Some(Chore::CatchUp)),
        _ => {}
    }
    let (mut successor, mut newer, mut doomed) = ((latest.id, latest.created), 0, Vec::new());
    while doomed.is_empty() {
        let older = versions_of(tree, settings, path, Some(successor.0), VERSIONS_PER_STEP).await?;
        if older.is_empty() {
            return Ok(None);
        }
        for version in older {
            let object = version.object.as_ref();
            let is_due = |rule: &&Rule| {
                rule.noncurrent_days.is_some_and(|days| days_after(successor.1, days) <= now)
                    && newer >= rule.noncurrent_kept
                    && rule.covers(path.key, object)
            };
            let is_doomed = rules.iter().any(is_due)
                && !object.is_some_and(|object| object.details.lock.protects(now, false));
            (successor, newer) = ((version.id, version.created), newer + 1);
            doomed.extend(is_doomed.then_some(version));
        }
    }
    Ok(Some(Chore::DeleteVersions(doomed)))
}

impl Editor<'_> {
    /// False if nothing was due.
    pub async fn do_chore(&mut self, path: &Path<'_>) -> Result<bool> {
        match chore(&self.tree, &self.settings, path, self.now).await? {
            None => return Ok(false),
            Some(Chore::CatchUp) => self.catch_up(path).await?,
            Some(Chore::DeleteKey) => drop(self.delete_key(path).await?),
            Some(Chore::DeleteVersions(versions)) => {
                for version in &versions {
                    self.delete_version(path, version).await?;
                }
            }
        }
        Ok(true)
    }
}
