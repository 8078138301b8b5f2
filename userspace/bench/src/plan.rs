//! What to run: the flags, with their defaults filled in.

use anyhow::{Result, ensure};
use braid_collective::{Algorithm, DataType, ReduceOp};
use braid_text::parse;

use super::op::Op;
use super::operands::{DATA_TYPES, reduce_ops};
use crate::device_choice::DeviceChoice;

/// Lets ranks compare their plans in one small message.
pub const MAX_SIZES: usize = 64;
/// Every iteration's time is kept, and this many take 1.6 GB.
const MAX_ITERS: usize = 100_000_000;

/// One row of the results.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub bytes: usize,
    pub iters: usize,
    pub warmup: usize,
}

/// The flags that say how to run an operation.
#[derive(Clone, Copy, Debug)]
pub struct Choices {
    pub algorithm: Option<Algorithm>,
    pub data_type: DataType,
    pub reduce_op: ReduceOp,
    pub device: DeviceChoice,
}

#[cfg(test)]
impl Default for Choices {
    fn default() -> Self {
        Self { algorithm: None, data_type: DataType::F32, reduce_op: ReduceOp::Sum, device: DeviceChoice::Host }
    }
}

impl Choices {
    pub fn reduce_op_name(&self) -> &'static str {
        reduce_ops().into_iter().find(|(_, op)| *op == self.reduce_op).map_or("", |(name, _)| name)
    }
}

#[derive(Debug)]
pub struct Plan {
    pub choices: Choices,
    pub op: Op,
    pub world: usize,
    pub cases: Vec<Case>,
}

impl Plan {
    pub fn new(
        op: Op,
        world: usize,
        sizes: &[usize],
        iters: &[usize],
        warmup: &[usize],
        choices: Choices,
    ) -> Result<Self> {
        let paired = matches!(op, Op::Pingpong | Op::Stream);
        ensure!(
            !paired || world.is_multiple_of(2),
            "{} pairs the ranks, so --world must be even, not {world}",
            op.name()
        );
        ensure!(op != Op::Incast || world > 1, "incast needs a sender, so --world must be at least 2");
        ensure!(sizes.len() <= MAX_SIZES, "--sizes lists {} sizes, and the limit is {MAX_SIZES}", sizes.len());
        if let Some(algorithm) = choices.algorithm.filter(|_| op.has_choice()) {
            let names: Vec<_> = op.algorithms().iter().map(|algorithm| algorithm.name()).collect();
            let (is_known, op, names) = (op.algorithms().contains(&algorithm), op.name(), names.join(", "));
            ensure!(is_known, "{op} has no algorithm {algorithm}; set --algo to one of auto, {names}");
        }
        let sizes = if sizes.is_empty() { op.default_sizes() } else { sizes };
        for (flag, given) in [("--iters", iters.len()), ("--warmup", warmup.len())] {
            let due = sizes.len();
            ensure!(
                given <= 1 || given == due,
                "{flag} lists {given} numbers for {due} sizes; give one, or one for each"
            );
        }
        let case = |(index, size): (usize, &usize)| {
            let given = |counts: &[usize]| counts.get(index).or(counts.first()).copied();
            let bytes = size - size % op.granule(world, choices.data_type.size());
            let iters = given(iters).unwrap_or_else(|| op.default_iters(bytes, world));
            Case { bytes, iters, warmup: given(warmup).unwrap_or((iters / 10).clamp(1, 1000)) }
        };
        Ok(Self { choices, op, world, cases: sizes.iter().enumerate().map(case).collect() })
    }

    /// The plan as a command line, which is the same on two ranks exactly when their plans are.
    pub fn describe(&self) -> String {
        let list = |field: fn(&Case) -> usize| {
            self.cases.iter().map(|case| field(case).to_string()).collect::<Vec<_>>().join(",")
        };
        let (sizes, iters, warmup) = (list(|case| case.bytes), list(|case| case.iters), list(|case| case.warmup));
        let Choices { algorithm, data_type, device, .. } = self.choices;
        let (op, algorithm, reduce_op) =
            (self.op.name(), algorithm.map_or("auto", Algorithm::name), self.choices.reduce_op_name());
        let how = format!("--algo {algorithm} --dtype {data_type} --op {reduce_op} --device {}", device.name());
        format!("{op} --sizes {sizes} --iters {iters} --warmup {warmup} {how}")
    }
}

pub fn parse_size(text: &str) -> Result<usize, String> {
    parse::size(text, 0..=isize::MAX as u64).map(|bytes| bytes as usize)
}

pub fn parse_data_type(text: &str) -> Result<DataType, String> {
    parse_name(text, &DATA_TYPES.map(|data_type| (data_type.to_string(), data_type)))
}

pub fn parse_reduce_op(text: &str) -> Result<ReduceOp, String> {
    parse_name(text, &reduce_ops().map(|(name, op)| (name.to_owned(), op)))
}

fn parse_name<T: Copy>(text: &str, known: &[(String, T)]) -> Result<T, String> {
    let names = || known.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| format!("choose from {}", names()))
}

pub fn parse_count<const LEAST: usize>(text: &str) -> Result<usize, String> {
    parse::count(text, LEAST..=MAX_ITERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down_to_whole_elements_and_blocks() {
        let bytes = |op| Plan::new(op, 3, &[1003], &[], &[], Choices::default()).unwrap().cases[0].bytes;
        assert_eq!([Op::Allreduce, Op::Allgather, Op::Incast].map(bytes), [1000, 996, 1003]);
    }

    #[test]
    fn counts_are_for_every_size_or_one_for_each() {
        let plan = |iters: &[usize]| Plan::new(Op::Stream, 2, &[8, 16], iters, &[3], Choices::default());
        assert_eq!(plan(&[7, 9]).unwrap().cases[1], Case { bytes: 16, iters: 9, warmup: 3 });
        assert!(plan(&[7, 9, 1]).unwrap_err().to_string().contains("--iters lists 3 numbers for 2 sizes"));
    }

    #[test]
    fn a_world_that_does_not_suit_the_operation_is_refused() {
        for (op, world) in [(Op::Pingpong, 3), (Op::Stream, 1), (Op::Incast, 1)] {
            assert!(
                Plan::new(op, world, &[], &[], &[], Choices::default()).unwrap_err().to_string().contains("--world")
            );
        }
    }
}
