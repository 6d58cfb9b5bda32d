use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How many references reach each byte of one segment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<Packed>", try_from = "Vec<Packed>")]
pub(crate) struct RangeCounts {
    /// In order, with no count of zero, and no two that touch with the same count.
    runs: Vec<(Range<u32>, u64)>,
}

/// Bytes since the previous run, bytes in this one, and its count.
type Packed = (u32, u32, u64);

/// What is kept in memory about a segment's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub live_bytes: u64,
    /// Those with more than one reference.
    pub shared_bytes: u64,
}

impl RangeCounts {
    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn at(&self, offset: u32) -> u64 {
        let run = self.runs.get(self.runs.partition_point(|(range, _)| range.end <= offset));
        run.filter(|(range, _)| range.contains(&offset)).map_or(0, |(_, count)| *count)
    }

    /// These counts with `changes` added. `None` if one would fall below zero.
    pub fn with(&self, changes: impl Iterator<Item = (Range<u32>, i64)>) -> Option<Self> {
        let present = self.runs.iter().map(|(range, count)| (range.clone(), *count as i64));
        let edges = |(range, by): (Range<u32>, i64)| [(range.start, by), (range.end, -by)];
        let mut steps: Vec<(u32, i64)> = present.chain(changes).flat_map(edges).collect();
        steps.sort_by_key(|(offset, _)| *offset);
        let (mut runs, mut since, mut count) = (Vec::new(), 0, 0_u64);
        for together in steps.chunk_by(|a, b| a.0 == b.0) {
            let (offset, by) = (together[0].0, together.iter().map(|(_, by)| by).sum::<i64>());
            if by != 0 {
                runs.extend((count > 0).then_some((since..offset, count)));
                (since, count) = (offset, count.checked_add_signed(by)?);
            }
        }
        Some(Self { runs })
    }

    /// The ranges that anything reaches, none adjacent.
    pub fn live(&self) -> Vec<Range<u32>> {
        let touching = self.runs.chunk_by(|(a, _), (b, _)| a.end == b.start);
        touching.map(|runs| runs[0].0.start..runs[runs.len() - 1].0.end).collect()
    }

    /// How many bytes of `within` have exactly one reference.
    pub fn sole_bytes(&self, within: &Range<u32>) -> u64 {
        let first = self.runs.partition_point(|(range, _)| range.end <= within.start);
        let runs = self.runs[first..].iter().take_while(|(range, _)| range.start < within.end);
        let shared = |range: &Range<u32>| range.end.min(within.end) - range.start.max(within.start);
        runs.filter(|(_, count)| *count == 1).map(|(range, _)| u64::from(shared(range))).sum()
    }

    pub fn summary(&self) -> Summary {
        let bytes_above = |least: u64| {
            let runs = self.runs.iter().filter(|(_, count)| *count > least);
            runs.map(|(range, _)| range.len() as u64).sum()
        };
        Summary { live_bytes: bytes_above(0), shared_bytes: bytes_above(1) }
    }
}

impl From<RangeCounts> for Vec<Packed> {
    fn from(counts: RangeCounts) -> Self {
        let mut end = 0;
        let pack = |(range, count): (Range<u32>, u64)| {
            (range.start - std::mem::replace(&mut end, range.end), range.end - range.start, count)
        };
        counts.runs.into_iter().map(pack).collect()
    }
}

impl TryFrom<Vec<Packed>> for RangeCounts {
    type Error = &'static str;

    fn try_from(packed: Vec<Packed>) -> Result<Self, Self::Error> {
        let mut end = 0_u32;
        let unpack = |(gap, length, count): Packed| {
            let start = end.checked_add(gap)?;
            end = start.checked_add(length)?;
            Some((start..end, count))
        };
        let runs = packed.into_iter().map(unpack).collect::<Option<_>>();
        Ok(Self { runs: runs.ok_or("a range ends past any segment")? })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_one_count_for_each_byte() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut counts, mut model) = (RangeCounts::default(), [0_i64; 64]);
        for _ in 0..5000 {
            let start = random.random_range(0..60_u32);
            let (range, by) =
                (start..start + random.random_range(1..5), random.random_range(-2..=1));
            let cells = range.start as usize..range.end as usize;
            let changed = counts.with([(range.clone(), by)].into_iter());
            assert_eq!(changed.is_some(), model[cells.clone()].iter().all(|count| count + by >= 0));
            let Some(changed) = changed else { continue };
            model[cells.clone()].iter_mut().for_each(|count| *count += by);
            counts = Vec::<Packed>::from(changed).try_into().unwrap();

            assert!((0..64).all(|offset| counts.at(offset) as i64 == model[offset as usize]));
            let live = (0..64).filter(|&offset| model[offset as usize] > 0);
            assert!(counts.live().into_iter().flatten().eq(live));
            let sole = model[cells].iter().filter(|&&count| count == 1).count();
            assert_eq!(counts.sole_bytes(&range), sole as u64);
        }
    }
}
