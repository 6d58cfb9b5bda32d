//! What S3 says a bucket holds, as a plain map.

use std::collections::BTreeMap;

use coppice_objects::{Scope, VersionId, Versioning};

#[derive(Clone, Debug)]
pub struct Version {
    /// `None` until the bucket has said which id it gave to a mount's change.
    pub id: Option<VersionId>,
    /// `None` for a delete marker.
    pub bytes: Option<Vec<u8>>,
    /// Whether it outlasts the next change by a mount.
    pub is_kept: bool,
}

#[derive(Default)]
pub struct Model {
    pub versioning: Option<Versioning>,
    /// Oldest first.
    pub keys: BTreeMap<String, Vec<Version>>,
}

impl Model {
    pub fn current(&self, key: &str) -> Option<&Vec<u8>> {
        self.keys.get(key)?.last()?.bytes.as_ref()
    }

    /// Whether a file and a directory would need the same name.
    pub fn conflicts(&self, key: &str) -> bool {
        let encloses = |file: &str, other: &str| {
            !file.ends_with('/') && other.starts_with(&format!("{file}/"))
        };
        let mut present = self.keys.keys().filter(|other| self.current(other).is_some());
        present.any(|other| encloses(key, other) || encloses(other, key))
    }

    /// The versions of a key that S3 is about to change.
    pub fn touch(&mut self, key: &str) -> &mut Vec<Version> {
        let versions = self.keys.entry(key.to_owned()).or_default();
        versions.iter_mut().for_each(|version| version.is_kept = true);
        versions
    }

    pub fn write(&mut self, key: &str, id: Option<VersionId>, bytes: Option<Vec<u8>>) {
        let id = id.unwrap_or(VersionId::NULL);
        assert_eq!(id != VersionId::NULL, self.versioning == Some(Versioning::Enabled));
        let leaves_trace = bytes.is_some() || self.versioning.is_some();
        let versions = self.touch(key);
        versions.retain(|version| version.id != Some(id));
        versions.extend(leaves_trace.then_some(Version { id: Some(id), bytes, is_kept: true }));
    }

    pub fn write_by_mount(&mut self, key: &str, bytes: Option<Vec<u8>>) {
        let (is_versioned, versions) = (self.versioning.is_some(), self.keys.get_mut(key).unwrap());
        versions.retain(|version| version.is_kept && is_versioned);
        if bytes.is_some() || versions.last().is_some_and(|last| last.bytes.is_some()) {
            versions.push(Version { id: None, bytes, is_kept: false });
        }
    }

    /// Every entry of a listing, where `values` says what a key contributes.
    pub fn list<T>(
        &self,
        scope: &Scope,
        values: impl Fn(&[Version]) -> Vec<T>,
    ) -> Vec<(String, Option<T>)> {
        let mut entries: Vec<(String, Option<T>)> = Vec::new();
        for (key, versions) in &self.keys {
            let (Some(rest), values) = (key.strip_prefix(&scope.prefix), values(versions)) else {
                continue;
            };
            match rest.split_once(&scope.delimiter).filter(|_| !scope.delimiter.is_empty()) {
                None => entries.extend(values.into_iter().map(|value| (key.clone(), Some(value)))),
                Some((start, _)) => {
                    let common = format!("{}{start}{}", scope.prefix, scope.delimiter);
                    if !values.is_empty() && entries.last().is_none_or(|(last, _)| *last != common)
                    {
                        entries.push((common, None));
                    }
                }
            }
        }
        entries.retain(|(key, _)| *key > scope.marker);
        entries
    }
}
