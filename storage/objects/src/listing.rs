//! Pages of keys, versions and uploads. A page costs what it returns.

use coppice_posix::layout::{VOLUME, volume as facet};
use coppice_posix::{ROOT, query};
use coppice_volume::keyed::{Key, NAME_BYTES_MAX, Source, View};
use serde::{Deserialize, Serialize};

use crate::path::Path;
use crate::walk::Walk;
use crate::{Result, Settings, Summary, Tree, Version, VersionId, history, record};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub prefix: String,
    /// Empty for none.
    pub delimiter: String,
    /// The page starts after this key or common prefix.
    pub marker: String,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page<T> {
    /// In order. A common prefix has no value.
    pub entries: Vec<(String, Option<T>)>,
    pub is_truncated: bool,
}

/// A page that is being filled. It takes one entry too many, to learn whether there are more.
pub(crate) struct Pager<'a, T> {
    scope: &'a Scope,
    entries: Vec<(String, Option<T>)>,
    /// The least key that may come next.
    pub from: Vec<u8>,
}

impl<'a, T> Pager<'a, T> {
    /// With `resumes`, the marker's own key comes again.
    pub fn new(scope: &'a Scope, resumes: bool) -> Self {
        let after = [scope.marker.as_bytes(), if resumes { &[] } else { &[1] }].concat();
        Self { scope, entries: Vec::new(), from: after.max(scope.prefix.as_bytes().to_vec()) }
    }

    pub fn room(&self) -> usize {
        if self.scope.count == 0 {
            0
        } else {
            (self.scope.count + 1).saturating_sub(self.entries.len())
        }
    }

    pub fn wants(&self, key: &str) -> bool {
        self.room() > 0 && key.starts_with(&self.scope.prefix)
    }

    /// Moves past the key. False if it falls under a common prefix, which is then on the page.
    pub fn pass(&mut self, key: &str) -> bool {
        let Scope { prefix, delimiter, marker, .. } = self.scope;
        let found = key[prefix.len()..].find(delimiter.as_str()).filter(|_| !delimiter.is_empty());
        let common = found.map(|index| &key[..prefix.len() + index + delimiter.len()]);
        self.from.clear();
        self.from.extend(common.unwrap_or(key).as_bytes());
        // No key has a zero byte, and no UTF-8 has the highest.
        self.from.push(if common.is_some() { u8::MAX } else { 1 });
        let new = common.filter(|common| *common > marker.as_str());
        self.entries.extend(new.map(|common| (common.to_owned(), None)));
        common.is_none()
    }

    pub fn push(&mut self, key: String, value: T) {
        self.entries.push((key, Some(value)));
    }

    pub fn finish(mut self) -> Page<T> {
        let is_truncated = self.entries.len() > self.scope.count;
        self.entries.truncate(self.scope.count);
        Page { entries: self.entries, is_truncated }
    }
}

/// The first key, not below `from`, that has versions or uploads.
pub(crate) async fn next_indexed(
    tree: &impl Tree,
    facet: u8,
    from: &[u8],
) -> Result<Option<String>> {
    let mut keys = Key::of_facet(VOLUME, facet);
    keys.start.name = from[..from.len().min(NAME_BYTES_MAX)].into();
    while let Some(item) = tree.take(&mut keys, 1).await?.pop() {
        let key = item.key.name.split(|byte| *byte == 0).next().unwrap_or_default();
        if key >= from {
            return Ok(Some(String::from_utf8_lossy(key).into_owned()));
        }
    }
    Ok(None)
}

pub(crate) async fn keys(tree: &impl Tree, scope: &Scope) -> Result<Page<Summary>> {
    let (mut pager, mut walk) = (Pager::new(scope, false), Walk::new());
    while let Some((key, inode)) = walk.next(tree, &pager.from).await?
        && pager.wants(&key)
    {
        if pager.pass(&key)
            && let Some(summary) = record::summary(tree, inode).await?
        {
            pager.push(key, summary);
        }
    }
    Ok(pager.finish())
}

/// The keys that have a file or a history.
pub(crate) struct AllKeys {
    walk: Walk,
    /// The next of each kind, once it has been looked for.
    ahead: [Option<Option<String>>; 2],
}

impl AllKeys {
    pub fn new() -> Self {
        Self { walk: Walk::new(), ahead: [None, None] }
    }

    pub async fn next(&mut self, tree: &impl Tree, from: &[u8]) -> Result<Option<String>> {
        let is_stale = |ahead: &Option<Option<String>>| {
            ahead.as_ref().is_none_or(|key| key.as_ref().is_some_and(|key| key.as_bytes() < from))
        };
        if is_stale(&self.ahead[0]) {
            self.ahead[0] = Some(self.walk.next(tree, from).await?.map(|(key, _)| key));
        }
        if is_stale(&self.ahead[1]) {
            self.ahead[1] = Some(next_indexed(tree, facet::VERSIONS, from).await?);
        }
        Ok(self.ahead.iter().flatten().flatten().min().cloned())
    }
}

/// Up to `count` of a key's versions, newest first.
pub(crate) async fn versions_of(
    tree: &impl Tree,
    settings: &Settings,
    path: &Path<'_>,
    after: Option<VersionId>,
    count: usize,
) -> Result<Vec<Version>> {
    let Some(latest) = history::latest(tree, settings, path).await? else { return Ok(Vec::new()) };
    let mut before = latest.position.unwrap_or(u64::MAX);
    let mut versions = Vec::new();
    match after {
        Some(id) if id == latest.id => {}
        // The marker's version may have been deleted since it was listed.
        Some(id) => {
            match history::entry(tree, path.key, id).await?.map(|it| it.position).or(id.position())
            {
                Some(position) if latest.position.is_some_and(|latest| latest < position) => {
                    versions.push(latest)
                }
                Some(position) => before = position,
                None => versions.push(latest),
            }
        }
        None => versions.push(latest),
    }
    if settings.versioning.is_some() {
        for entry in history::entries(tree, path.key, before, count - versions.len()).await? {
            versions.push(entry.version(tree, settings, false).await?);
        }
    }
    Ok(versions)
}

pub(crate) async fn versions(
    tree: &impl Tree,
    settings: &Settings,
    scope: &Scope,
    after: Option<VersionId>,
) -> Result<Page<Version>> {
    let (mut pager, mut keys) = (Pager::new(scope, after.is_some()), AllKeys::new());
    while let Some(key) = keys.next(tree, &pager.from).await?
        && pager.wants(&key)
    {
        if pager.pass(&key) {
            let (path, after) = (Path::parse(&key)?, after.filter(|_| key == scope.marker));
            for mut version in versions_of(tree, settings, &path, after, pager.room()).await? {
                version.object.iter_mut().for_each(|object| object.details = Default::default());
                pager.push(key.clone(), version);
            }
        }
    }
    Ok(pager.finish())
}

/// Whether it has no file of any kind, and no version.
pub async fn is_empty(view: &View<'_>) -> std::result::Result<bool, coppice_volume::VolumeError> {
    Ok(query::try_inode(view, ROOT).await?.is_none_or(|root| root.size == 0)
        && view.take(&mut Key::of_facet(VOLUME, facet::VERSIONS), 1).await?.is_empty())
}
