//! The records of pax headers: `LENGTH KEY=VALUE\n`, where the value may hold any byte.

use std::collections::BTreeMap;
use std::io;

use super::{decimal, malformed};
use crate::root::{Name, Time};

pub const SPARSE_MAP: &str = "GNU.sparse.map";
const NANOSECONDS: u32 = 1_000_000_000;

#[derive(Clone, Default)]
pub struct Records(BTreeMap<Vec<u8>, Vec<u8>>);

impl Records {
    /// Adds the records of one header, over those that are there.
    pub fn parse(&mut self, mut text: &[u8]) -> io::Result<()> {
        while !matches!(text, [] | [0, ..]) {
            let (key, value, rest) =
                split_record(text).ok_or_else(|| malformed("a bad pax record"))?;
            if matches!(key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
                // Sparse format 0.0 repeats these keys, where 0.1 has one list.
                let map = self.0.entry(SPARSE_MAP.into()).or_default();
                map.extend(value.iter().chain(b","));
            } else {
                self.0.insert(key.to_owned(), value.to_owned());
            }
            text = rest;
        }
        Ok(())
    }

    /// An empty value takes a record back.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key.as_bytes()).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> io::Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }

    pub fn time(&self, key: &str) -> io::Result<Option<Time>> {
        let Some(text) = self.get(key) else { return Ok(None) };
        let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
        let digits: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
        let (seconds, nanoseconds): (i64, u32) = (decimal(whole)?, decimal(&digits)?);
        Ok(Some(if text.starts_with(b"-") && nanoseconds > 0 {
            Time { seconds: seconds.saturating_sub(1), nanoseconds: NANOSECONDS - nanoseconds }
        } else {
            Time { seconds, nanoseconds }
        }))
    }

    pub fn extended_attributes(&self) -> BTreeMap<Name, Vec<u8>> {
        let attribute = |(key, value): (&Vec<u8>, &Vec<u8>)| {
            if key == b"RHT.security.selinux" {
                return Some((b"security.selinux".into(), [value.as_slice(), b"\0"].concat()));
            }
            Some((unescape(key.strip_prefix(b"SCHILY.xattr.")?), value.clone()))
        };
        self.0.iter().filter_map(attribute).collect()
    }
}

/// The first record's key and value, and what follows it.
fn split_record(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (digits, _) = split_once(text, b' ')?;
    let (record, rest) = text.split_at_checked(decimal(digits).ok()?)?;
    let (key, value) = split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
    Some((key, value, rest))
}

fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..index], &text[index + 1..]))
}

/// GNU tar escapes just these two characters in an attribute's name.
fn unescape(mut text: &[u8]) -> Name {
    let mut name = Name::new();
    loop {
        let (byte, rest) = match text {
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return name,
        };
        name.push(byte);
        text = rest;
    }
}
