//! The zones that data is held to.

use std::fmt;

use coppice_catalog::Key;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Starts the stored form of a set that is not empty.
const MARK: u8 = 1;

/// Names without blanks, sorted. Empty means anywhere, the cold store and hosts' caches included.
///
/// It is stored as the last field of a record, and an empty one takes no bytes there.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ZoneSet(Vec<String>);

impl ZoneSet {
    pub fn is_anywhere(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows(&self, zone: &str) -> bool {
        self.is_anywhere() || self.0.iter().any(|allowed| allowed == zone)
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }
}

impl<S: Into<String>> FromIterator<S> for ZoneSet {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        let mut names = Vec::from_iter(names.into_iter().map(Into::into));
        names.sort();
        names.dedup();
        Self(names)
    }
}

impl fmt::Display for ZoneSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.join(", "))
    }
}

impl Key for ZoneSet {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.join(" ").write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Some(String::read(bytes)?.split_whitespace().collect())
    }
}

impl Serialize for ZoneSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_anywhere() {
            serializer.serialize_unit()
        } else {
            (MARK, &self.0).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for ZoneSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(2, Stored)
    }
}

struct Stored;

impl<'de> Visitor<'de> for Stored {
    type Value = ZoneSet;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("zones, or the record's end")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<ZoneSet, A::Error> {
        // Only the record's end can keep a byte from being read.
        let Ok(mark) = parts.next_element::<u8>() else { return Ok(ZoneSet::default()) };
        let names = parts.next_element()?.filter(|_| mark == Some(MARK));
        names.map(ZoneSet).ok_or_else(|| serde::de::Error::custom("malformed zones"))
    }
}
