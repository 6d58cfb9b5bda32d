use std::marker::PhantomData;

use coppice_types::{HostId, Label, VolumeName};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{CatalogError, Row, Span, Transaction};

/// The first byte of every value.
const FORMAT_VERSION: u8 = 1;

/// A key whose bytes sort as it does.
pub trait Key: Sized {
    fn write(&self, bytes: &mut Vec<u8>);

    /// Takes the key off the front of `bytes`.
    fn read(bytes: &mut &[u8]) -> Option<Self>;
}

impl Key for () {
    fn write(&self, _: &mut Vec<u8>) {}

    fn read(_: &mut &[u8]) -> Option<Self> {
        Some(())
    }
}

macro_rules! integer_key {
    ($integer:ty) => {
        impl Key for $integer {
            fn write(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_be_bytes());
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                let key = bytes.split_off(..size_of::<Self>())?;
                Some(Self::from_be_bytes(key.try_into().ok()?))
            }
        }
    };
}
integer_key!(u32);
integer_key!(u64);

/// Only as the last part of a key: it takes all that is left.
impl Key for String {
    fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.as_bytes());
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(std::mem::take(bytes).to_vec()).ok()
    }
}

macro_rules! text_key {
    ($name:ty) => {
        impl Key for $name {
            fn write(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.as_str().as_bytes());
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                String::read(bytes)?.parse().ok()
            }
        }
    };
}
text_key!(VolumeName);
text_key!(Label);

impl Key for HostId {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        u64::read(bytes).map(Self)
    }
}

impl<A: Key, B: Key> Key for (A, B) {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
        self.1.write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::read(bytes)?, B::read(bytes)?))
    }
}

/// Declares an id type that cannot be mixed up with others and can be a [`Key`].
#[macro_export]
macro_rules! id_type {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u64);

        impl $crate::Key for $name {
            fn write(&self, bytes: &mut Vec<u8>) {
                $crate::Key::write(&self.0, bytes);
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                <u64 as $crate::Key>::read(bytes).map(Self)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, formatter)
            }
        }
    };
}

/// The records of one type, stored under `name/`. Its methods make parts of a [`Transaction`].
pub struct Table<K, V> {
    name: &'static str,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K: Key, V: Serialize + DeserializeOwned> Table<K, V> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    pub fn put(&self, key: &K, value: &V) -> Transaction {
        Transaction { conditions: vec![], changes: vec![(self.key(key), Some(encode(value)))] }
    }

    pub fn delete(&self, key: &K) -> Transaction {
        Transaction { conditions: vec![], changes: vec![(self.key(key), None)] }
    }

    pub fn require(&self, key: &K, value: &V) -> Transaction {
        Transaction { conditions: vec![(self.key(key), Some(encode(value)))], changes: vec![] }
    }

    pub fn require_absent(&self, key: &K) -> Transaction {
        Transaction { conditions: vec![(self.key(key), None)], changes: vec![] }
    }

    pub fn insert(&self, key: &K, value: &V) -> Transaction {
        self.require_absent(key).and(self.put(key, value))
    }

    pub fn replace(&self, key: &K, old: &V, new: &V) -> Transaction {
        self.require(key, old).and(self.put(key, new))
    }

    /// Deletes the record if it is still `old`.
    pub fn remove(&self, key: &K, old: &V) -> Transaction {
        self.require(key, old).and(self.delete(key))
    }

    /// The prefix of all the table's keys.
    pub fn prefix(&self) -> Vec<u8> {
        self.key(&())
    }

    /// The keys from `first` on, which may be only the beginning of a key.
    pub fn span_from(&self, first: &impl Key) -> Span {
        self.key(first)..[self.name.as_bytes(), &[b'/' + 1]].concat()
    }

    /// The same, up to but without `end`, which is above `first`.
    pub fn span_between(&self, first: &impl Key, end: &impl Key) -> Span {
        self.key(first)..self.key(end)
    }

    pub fn decode_rows(&self, rows: Vec<Row>) -> Result<Vec<(K, V)>, CatalogError> {
        let decode_row = |(key, value): Row| {
            let key = key.get(self.name.len() + 1..).and_then(|mut key| K::read(&mut key));
            Ok((key.ok_or(self.damaged())?, self.decode(&value)?))
        };
        rows.into_iter().map(decode_row).collect()
    }

    pub(crate) fn key(&self, key: &impl Key) -> Vec<u8> {
        let mut bytes = [self.name.as_bytes(), b"/"].concat();
        key.write(&mut bytes);
        bytes
    }

    pub(crate) fn decode(&self, value: &[u8]) -> Result<V, CatalogError> {
        match value.split_first() {
            Some((&FORMAT_VERSION, body)) => postcard::from_bytes(body).map_err(|_| self.damaged()),
            Some((&version, _)) if version > FORMAT_VERSION => {
                Err(CatalogError::NewerFormat { table: self.name, version })
            }
            _ => Err(self.damaged()),
        }
    }

    fn damaged(&self) -> CatalogError {
        CatalogError::Damaged { table: self.name }
    }
}

#[expect(clippy::expect_used, reason = "records are plain data, and a Vec never runs out")]
fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![FORMAT_VERSION]).expect("a record can be encoded")
}
