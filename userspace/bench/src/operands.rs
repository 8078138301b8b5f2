//! Inputs for every type and reduction, whose results are exact in any order and any world, but for the rounding of an
//! average of floats.
//!
//! An f32 sum has room for a term from every rank. Eight bits do not, so otherwise three ranks give small numbers at
//! each position, which three depending on the position, and the rest give what changes nothing.

use braid::Rank;
use braid_collective::{DataType, ReduceOp};
use half::{bf16, f16};

use super::pattern::{Summands, mix};

/// The factor of `--op premulsum`.
pub const FACTOR: f64 = 0.5;
/// Three numbers from 1 to 5 have a product that fits every type.
const GIVERS: usize = 3;
const GIVEN_MAX: u64 = 5;
/// Every operand and result is at most this, whose bits are all those in use.
const CEILING: u8 = 127;

pub const DATA_TYPES: [DataType; 15] = {
    use DataType::*;
    [F16, BF16, F32, F64, I8, U8, I16, U16, I32, U32, I64, U64, Bool, Complex64, Complex128]
};

pub fn reduce_ops() -> [(&'static str, ReduceOp); 9] {
    use ReduceOp::*;
    let scaled = ReduceOp::premultiplied_sum(FACTOR);
    [
        ("sum", Sum),
        ("prod", Product),
        ("min", Min),
        ("max", Max),
        ("avg", Average),
        ("premulsum", scaled),
        ("and", BitAnd),
        ("or", BitOr),
        ("xor", BitXor),
    ]
}

pub struct Operands {
    data_type: DataType,
    op: ReduceOp,
    world: usize,
    round: usize,
}

impl Operands {
    pub fn new(data_type: DataType, op: ReduceOp, world: usize, round: usize) -> Self {
        let op = match (data_type, op) {
            (DataType::Bool, ReduceOp::Sum | ReduceOp::Max) => ReduceOp::BitOr,
            (DataType::Bool, ReduceOp::Product | ReduceOp::Min) => ReduceOp::BitAnd,
            _ => op,
        };
        Self { data_type, op, world, round }
    }

    fn is_f32_sum(&self) -> bool {
        (self.data_type, self.op) == (DataType::F32, ReduceOp::Sum)
    }

    pub fn fill(&self, rank: Rank, buffer: &mut [u8]) {
        if self.is_f32_sum() {
            return Summands::new(self.round).fill(rank, bytemuck::cast_slice_mut(buffer));
        }
        let encoded = self.encodings(1.0);
        for (position, element) in buffer.chunks_mut(self.data_type.size()).enumerate() {
            let own = self.given(position).find(|(giver, _)| *giver == rank);
            element.copy_from_slice(&encoded[usize::from(own.map_or(self.identity(), |(_, value)| value))]);
        }
    }

    pub fn wrong_results(&self, buffer: &[u8]) -> u64 {
        if self.is_f32_sum() {
            return Summands::new(self.round).wrong_sums(self.world, bytemuck::cast_slice(buffer));
        }
        let encoded = self.encodings(match self.op {
            ReduceOp::Average => self.world as f64,
            ReduceOp::PremultipliedSum(_) => 1.0 / FACTOR,
            _ => 1.0,
        });
        let result = |position| self.given(position).fold(self.identity(), |all, (_, value)| self.combine(all, value));
        let elements = buffer.chunks(self.data_type.size()).enumerate();
        let is_right = |element: &[u8], due: &[u8]| element == due || self.is_within_rounding(element, due);
        elements.filter(|&(position, element)| !is_right(element, &encoded[usize::from(result(position))])).count()
            as u64
    }

    /// An average of floats is rounded at each step, so it may be off by a unit in the last place for each rank.
    fn is_within_rounding(&self, element: &[u8], due: &[u8]) -> bool {
        let part = match (self.op, self.data_type) {
            (ReduceOp::Average, DataType::F16 | DataType::BF16) => 2,
            (ReduceOp::Average, DataType::F32 | DataType::Complex64) => 4,
            (ReduceOp::Average, DataType::F64 | DataType::Complex128) => 8,
            _ => return false,
        };
        // Positive floats are ordered as their bits are.
        let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        element.chunks(part).zip(due.chunks(part)).all(|(a, b)| bits(a).abs_diff(bits(b)) < self.world as u64)
    }

    fn given(&self, position: usize) -> impl Iterator<Item = (Rank, u8)> {
        let (hash, world) = (mix((self.round as u64) << 32 ^ position as u64), self.world);
        let value = move |nth: usize| 1 + ((hash >> (32 + 8 * nth)) % GIVEN_MAX) as u8;
        (0..GIVERS.min(world)).map(move |nth| (Rank((hash as u32 as usize + nth) % world), value(nth)))
    }

    fn identity(&self) -> u8 {
        match self.op {
            ReduceOp::Product => 1,
            ReduceOp::Min | ReduceOp::BitAnd => CEILING,
            _ => 0,
        }
    }

    fn combine(&self, a: u8, b: u8) -> u8 {
        match self.op {
            ReduceOp::Product => a * b,
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::BitAnd => a & b,
            ReduceOp::BitOr => a | b,
            ReduceOp::BitXor => a ^ b,
            _ => a + b,
        }
    }

    /// The bytes of each number up to the ceiling, divided by `divisor`.
    fn encodings(&self, divisor: f64) -> Vec<Vec<u8>> {
        let encode = |number: u8| {
            let (single, double) = (f32::from(number) / divisor as f32, f64::from(number) / divisor);
            let is_real = self.op == ReduceOp::Product;
            match self.data_type {
                DataType::F16 => f16::from_f32(single).to_ne_bytes().to_vec(),
                DataType::BF16 => bf16::from_f32(single).to_ne_bytes().to_vec(),
                DataType::F32 => single.to_ne_bytes().to_vec(),
                DataType::F64 => double.to_ne_bytes().to_vec(),
                DataType::Complex64 => [single, if is_real { 0.0 } else { single }].map(f32::to_ne_bytes).concat(),
                DataType::Complex128 => [double, if is_real { 0.0 } else { double }].map(f64::to_ne_bytes).concat(),
                DataType::Bool => vec![number & 1],
                integer => (double as u64).to_le_bytes()[..integer.size()].to_vec(),
            }
        };
        (0..=CEILING).map(encode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_average_of_floats_may_be_off_by_its_rounding_and_no_more() {
        let operands = Operands::new(DataType::F32, ReduceOp::Average, 11, 0);
        let mean = f32::from(operands.given(0).map(|(_, value)| value).sum::<u8>()) / 11.0;
        let wrong = |units: u32| operands.wrong_results(&(mean.to_bits() + units).to_ne_bytes());
        assert_eq!([0, 10, 11].map(wrong), [0, 0, 1]);
    }

    #[test]
    fn a_missing_rank_makes_every_reduction_wrong() {
        for (name, op) in reduce_ops() {
            let operands = Operands::new(DataType::U8, op, 4, 7);
            let wrong_with = |ranks: std::ops::Range<usize>| {
                let mut all = [operands.identity(); 200];
                for rank in ranks {
                    let mut own = [0; 200];
                    operands.fill(Rank(rank), &mut own);
                    all.iter_mut().zip(own).for_each(|(all, own)| *all = operands.combine(*all, own));
                }
                let scale = |sum: u8| {
                    if name == "avg" {
                        sum / 4
                    } else if name == "premulsum" {
                        sum / 2
                    } else {
                        sum
                    }
                };
                operands.wrong_results(&all.map(scale))
            };
            assert!(wrong_with(0..4) == 0 && wrong_with(1..4) > 5, "{name}");
        }
    }
}
