//! Test data that depends on the rank, the iteration and the position, in loops that the compiler vectorises.

use braid::Rank;

/// 2^64 over the golden ratio. Its multiples are all different, and neighbours share no byte.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads every input bit over the whole word, and never maps two words to one.
pub fn mix(word: u64) -> u64 {
    (0..3).fold(word, |word, _| (word ^ (word >> 32)).wrapping_add(1).wrapping_mul(STRIDE)).swap_bytes()
}

/// The bytes of one message.
#[derive(Clone, Copy)]
pub struct Message {
    first_word: u64,
}

impl Message {
    pub fn new(from: Rank, to: Rank, iteration: usize) -> Self {
        Self { first_word: mix((iteration as u64) << 32 | (from.0 as u64) << 16 | to.0 as u64) }
    }

    pub fn fill(self, buffer: &mut [u8]) {
        self.write(buffer, 0);
    }

    /// Makes every byte wrong, so that one which the transport leaves alone cannot pass.
    pub fn poison(self, buffer: &mut [u8]) {
        self.write(buffer, !0);
    }

    fn write(self, buffer: &mut [u8], flip: u64) {
        let (words, tail) = buffer.as_chunks_mut::<8>();
        let mut value = self.first_word;
        for word in words {
            *word = (value ^ flip).to_le_bytes();
            value = value.wrapping_add(STRIDE);
        }
        tail.copy_from_slice(&(value ^ flip).to_le_bytes()[..tail.len()]);
    }

    pub fn wrong_bytes(self, buffer: &[u8]) -> u64 {
        let (words, tail) = buffer.as_chunks::<8>();
        let (mut value, mut differences) = (self.first_word, 0);
        for word in words {
            differences |= u64::from_le_bytes(*word) ^ value;
            value = value.wrapping_add(STRIDE);
        }
        if differences == 0 && value.to_le_bytes().starts_with(tail) {
            return 0;
        }
        let due = (0u64..).flat_map(|at| self.first_word.wrapping_add(at.wrapping_mul(STRIDE)).to_le_bytes());
        buffer.iter().zip(due).filter(|(got, due)| *got != due).count() as u64
    }
}

/// The inputs of one all-reduce: whole numbers from 1 to 4,096, so that the largest world's sums are exact in any order.
#[derive(Clone, Copy)]
pub struct Summands {
    seed: u32,
}

impl Summands {
    pub fn new(iteration: usize) -> Self {
        Self { seed: mix(iteration as u64) as u32 }
    }

    pub fn fill(self, rank: Rank, buffer: &mut [f32]) {
        let mut hash = self.seed;
        for element in buffer {
            *element = next_sum(&mut hash, 1, weight(rank.0));
        }
    }

    pub fn wrong_sums(self, world: usize, buffer: &[f32]) -> u64 {
        let (mut hash, weights) = (self.seed, (0..world).map(weight).sum());
        let mut wrong = 0;
        for element in buffer {
            wrong += u64::from(element.to_bits() != next_sum(&mut hash, world as u32, weights).to_bits());
        }
        wrong
    }
}

fn weight(rank: usize) -> u32 {
    rank as u32 % 256
}

/// The sum, at the next position, of `ranks` ranks whose weights add up to `weights`.
fn next_sum(hash: &mut u32, ranks: u32, weights: u32) -> f32 {
    *hash = hash.wrapping_add((STRIDE >> 32) as u32);
    let (base, slope) = (1 + (*hash >> 21), 1 + ((*hash >> 18) & 7));
    base.wrapping_mul(ranks).wrapping_add(slope.wrapping_mul(weights)) as i32 as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message() -> Message {
        Message::new(Rank(1), Rank(0), 7)
    }

    #[test]
    fn a_corrupted_byte_is_counted_wherever_it_is() {
        for len in [1, 7, 8, 9, 100] {
            let mut buffer = vec![0; len];
            message().fill(&mut buffer);
            assert_eq!(message().wrong_bytes(&buffer), 0);
            for at in 0..len {
                buffer[at] ^= 0x10;
                assert_eq!(message().wrong_bytes(&buffer), 1);
                buffer[at] ^= 0x10;
            }
        }
    }

    #[test]
    fn every_byte_of_a_poisoned_buffer_is_wrong() {
        let mut buffer = [0; 61];
        message().poison(&mut buffer);
        assert_eq!(message().wrong_bytes(&buffer), 61);
    }

    #[test]
    fn data_from_another_rank_iteration_or_position_is_wrong() {
        let mut buffer = [0; 4096];
        for (from, to, iteration) in [(2, 0, 7), (1, 2, 7), (0, 1, 7), (1, 0, 6)] {
            Message::new(Rank(from), Rank(to), iteration).fill(&mut buffer);
            assert!(message().wrong_bytes(&buffer) > 2048);
        }
        message().fill(&mut buffer);
        assert!(message().wrong_bytes(&buffer[2048..]) > 1024);
    }

    fn sums(iteration: usize, ranks: impl IntoIterator<Item = usize>) -> [f32; 100] {
        let (mut total, mut part) = ([0.0; 100], [0.0; 100]);
        for rank in ranks {
            Summands::new(iteration).fill(Rank(rank), &mut part);
            total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        }
        total
    }

    #[test]
    fn sums_are_exact_up_to_the_largest_world() {
        for world in [1, 2, 5, 4096] {
            assert_eq!(Summands::new(3).wrong_sums(world, &sums(3, 0..world)), 0);
        }
    }

    #[test]
    fn a_lost_repeated_stale_or_corrupted_summand_is_wrong() {
        let wrong = |sums: [f32; 100]| Summands::new(3).wrong_sums(4, &sums);
        assert_eq!(wrong(sums(3, [1, 2, 3])), 100);
        assert_eq!(wrong(sums(3, [0, 1, 1, 3])), 100);
        assert!(wrong(sums(2, 0..4)) > 90);
        let mut corrupted = sums(3, 0..4);
        corrupted[41] = f32::from_bits(corrupted[41].to_bits() ^ 1);
        assert_eq!(wrong(corrupted), 1);
    }
}
