//! Which bytes of a message are accounted for.

use std::ops::Range;

use crate::tuning::ranges::SPARE_MAX;

/// A set of byte ranges. While they arrive in order it allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct ByteRanges {
    /// Everything below this is in the set.
    prefix: u64,
    /// Sorted, above the prefix, and touching neither it nor each other.
    islands: Vec<Range<u64>>,
}

/// The memory of sets that are done with, so that messages which arrive out of order allocate nothing either.
#[derive(Debug, Default)]
pub(crate) struct SpareRanges(Vec<Vec<Range<u64>>>);

impl SpareRanges {
    pub fn keep(&mut self, mut set: ByteRanges) {
        if set.islands.capacity() > 0 && self.0.len() < SPARE_MAX {
            set.islands.clear();
            self.0.push(set.islands);
        }
    }

    /// Gives `set` room, if a range that starts at `start` would need it.
    #[inline]
    pub fn provide(&mut self, set: &mut ByteRanges, start: u64) {
        if start > set.prefix && set.islands.capacity() == 0 {
            set.islands = self.0.pop().unwrap_or_default();
        }
    }
}

impl ByteRanges {
    /// Adds `range`, calling `fresh` on each part that was not there yet.
    pub fn insert(&mut self, range: Range<u64>, mut fresh: impl FnMut(Range<u64>)) {
        let mut merged = range.start.max(self.prefix)..range.end;
        if merged.is_empty() {
            return;
        }
        if self.islands.is_empty() && merged.start == self.prefix {
            self.prefix = merged.end;
            return fresh(merged);
        }
        let first = self.islands.partition_point(|island| island.end < merged.start);
        let touched = self.islands[first..].iter().take_while(|island| island.start <= range.end);
        let (mut at, mut last) = (merged.start, first);
        for island in touched {
            if at < island.start {
                fresh(at..island.start);
            }
            at = island.end;
            merged = merged.start.min(island.start)..merged.end.max(island.end);
            last += 1;
        }
        if at < range.end {
            fresh(at..range.end);
        }
        if merged.start == self.prefix {
            self.prefix = merged.end;
            self.islands.drain(first..last);
        } else if last == first + 1 {
            self.islands[first] = merged;
        } else {
            self.islands.splice(first..last, [merged]);
        }
    }

    pub fn covers(&self, total: u64) -> bool {
        self.prefix >= total
    }

    /// The first part of `range` that is not in the set.
    pub fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let mut start = range.start.max(self.prefix);
        let mut next = self.islands.partition_point(|island| island.end <= start);
        if let Some(island) = self.islands.get(next).filter(|island| island.start <= start) {
            start = island.end;
            next += 1;
        }
        let end = self.islands.get(next).map_or(range.end, |island| island.start.min(range.end));
        (start < end).then_some(start..end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        (self.prefix > 0).then_some(0..self.prefix).into_iter().chain(self.islands.iter().cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_bitmap_on_random_inserts() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (mut set, mut bits) = (ByteRanges::default(), [false; 80]);
            for _ in 0..30 {
                let start = rng.u64(..70);
                let range = start..start + rng.u64(..10);
                let gap_start = range.clone().find(|&i| !bits[i as usize]);
                let gap = gap_start.map(|s| s..(s..range.end).find(|&i| bits[i as usize]).unwrap_or(range.end));
                assert_eq!(set.first_gap(range.clone()), gap);

                let expected: Vec<u64> = range.clone().filter(|&i| !bits[i as usize]).collect();
                let mut fresh = Vec::new();
                set.insert(range.clone(), |part| fresh.extend(part));
                assert_eq!(fresh, expected);

                range.for_each(|i| bits[i as usize] = true);
                let members: Vec<u64> = (0..80).filter(|&i| bits[i as usize]).collect();
                assert_eq!(set.iter().flatten().collect::<Vec<_>>(), members);
                assert_eq!(set.covers(20), bits[..20].iter().all(|&bit| bit));
            }
        }
    }
}
