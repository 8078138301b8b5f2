//! How a large message is divided among an endpoint's shards.
//!
//! Each shard is a [`Transport`](crate::Transport) of its own. The first has the user's connections, and matches every
//! message. A range on a further shard is a whole message there, so no byte is ever in two shards' hands.

use std::ops::Range;

use crate::ids::Token;

/// Ranges begin at multiples of a page, so that no two cores write one cache line.
const ALIGNMENT: u64 = 4096;

/// Names one connection of the first shard, at both ends, and so the further shards' connections that serve it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bond(pub(crate) u64);

impl Bond {
    /// It goes where a packet's number does, whose top bit is clear.
    pub(crate) fn of(one: Token, other: Token) -> Self {
        Self(((one.0 ^ other.0) >> 1).max(1))
    }
}

/// A message of `len` bytes, in equal ranges on a set of shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Division {
    pub len: u64,
    /// A bit for each shard, and at least one.
    pub shards: u32,
    /// The tag of its ranges on the further shards. No other unfinished send on its channel may have it.
    pub ticket: u32,
}

impl Division {
    /// The range that stays on the first shard, which begins the message and may be empty.
    pub fn first_len(self) -> u64 {
        if self.shards & 1 == 0 { 0 } else { self.step().min(self.len) }
    }

    /// The further shards with their ranges, in order.
    pub fn further(self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let edge = move |rank: u64| (rank * self.step()).min(self.len);
        let shards = (0..u32::BITS as usize).filter(move |shard| self.shards >> shard & 1 != 0);
        shards.zip(0..).map(move |(shard, rank)| (shard, edge(rank)..edge(rank + 1))).filter(|&(shard, _)| shard > 0)
    }

    fn step(self) -> u64 {
        self.len.div_ceil(self.shards.count_ones().into()).next_multiple_of(ALIGNMENT)
    }

    /// Whether it uses only the first `count` shards, of several.
    pub(crate) fn fits(self, count: u8) -> bool {
        count > 1 && u64::from(self.shards) >> count == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranges_follow_each_other_and_cover_the_message() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let len = rng.u64(..=1 << 40) >> rng.u32(..41);
            let division = Division { len, shards: (rng.u32(..) >> rng.u32(..32)).max(1), ticket: 0 };
            let end = division.further().fold(division.first_len(), |start, (shard, range)| {
                assert!(range.start == start && (start % ALIGNMENT == 0 || start == len), "{division:?}");
                assert!(division.shards >> shard & 1 == 1 && range.end - start <= division.step());
                range.end
            });
            assert_eq!(end, len, "{division:?}");
        }
    }
}
