use std::collections::BTreeMap;
use std::fmt;

/// How often each thing happened, by group and name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals(BTreeMap<(&'static str, &'static str), u64>);

impl Totals {
    pub(crate) fn count(&mut self, group: &'static str, name: &'static str) {
        *self.0.entry((group, name)).or_default() += 1;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(key, count)| *self.0.entry(*key).or_default() += count);
    }

    pub fn get(&self, group: &str, name: &str) -> u64 {
        self.0.iter().find(|(key, _)| **key == (group, name)).map_or(0, |(_, count)| *count)
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in Vec::from_iter(&self.0).chunk_by(|(a, _), (b, _)| a.0 == b.0) {
            let sum: u64 = group.iter().map(|(_, count)| **count).sum();
            let parts = group.iter().map(|((_, name), count)| format!("{name} {count}"));
            writeln!(formatter, "{sum} {}: {}", group[0].0.0, Vec::from_iter(parts).join(", "))?;
        }
        Ok(())
    }
}
