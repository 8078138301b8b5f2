//! What one rank's buffers hold before and after each collective.

use braid::Rank;
use braid_collective::{DataType, ReduceOp};

use super::op::Op;
use super::operands::Operands;
use super::pattern::Message;
use super::plan::{Case, Plan};

pub const ROOT: Rank = Rank(0);

pub struct Workload {
    pub op: Op,
    pub data_type: DataType,
    pub reduce_op: ReduceOp,
    pub rank: Rank,
    pub world: usize,
    bytes: usize,
}

impl Workload {
    pub fn new(plan: &Plan, case: &Case, rank: Rank) -> Self {
        let (data_type, reduce_op) = (plan.choices.data_type, plan.choices.reduce_op);
        Self { op: plan.op, data_type, reduce_op, rank, world: plan.world, bytes: case.bytes }
    }

    /// The lengths of the input and the output. An operation in place has only an output.
    pub fn lens(&self) -> (usize, usize) {
        let (block, on_root) = (self.bytes / self.world, if self.rank == ROOT { self.bytes } else { 0 });
        match self.op {
            Op::Alltoall => (self.bytes, self.bytes),
            Op::Reducescatter => (self.bytes, block),
            Op::Gather => (block, on_root),
            Op::Scatter => (on_root, block),
            _ => (0, self.bytes),
        }
    }

    /// The length of each message in a buffer of an operation that only moves bytes.
    fn message_len(&self) -> usize {
        if self.op == Op::Broadcast { self.bytes } else { self.bytes / self.world }.max(1)
    }

    /// What the output's nth message must become, and whether this rank has it from the start.
    fn due(&self, index: usize, iteration: usize) -> (Message, bool) {
        let from = if matches!(self.op, Op::Broadcast | Op::Scatter) { ROOT } else { Rank(index) };
        let is_for_all = matches!(self.op, Op::Broadcast | Op::Allgather);
        (Message::new(from, if is_for_all { from } else { self.rank }, iteration), is_for_all && from == self.rank)
    }

    fn operands(&self, iteration: usize, block: usize) -> Operands {
        Operands::new(self.data_type, self.reduce_op, self.world, iteration * self.world + block)
    }

    pub fn fill_input(&self, input: &mut [u8], iteration: usize) {
        for (to, block) in input.chunks_mut(self.message_len()).enumerate() {
            match self.op {
                Op::Reducescatter => self.operands(iteration, to).fill(self.rank, block),
                Op::Gather => Message::new(self.rank, ROOT, iteration).fill(block),
                _ => Message::new(self.rank, Rank(to), iteration).fill(block),
            }
        }
    }

    pub fn fill_output(&self, output: &mut [u8], iteration: usize) {
        match self.op {
            Op::Allreduce | Op::Reduce => self.operands(iteration, 0).fill(self.rank, output),
            // No result has a byte like this.
            Op::Reducescatter => output.fill(u8::MAX),
            _ => output.chunks_mut(self.message_len()).enumerate().for_each(|(index, block)| {
                let (message, is_own) = self.due(index, iteration);
                if is_own { message.fill(block) } else { message.poison(block) }
            }),
        }
    }

    pub fn count_wrong(&self, output: &[u8], iteration: usize) -> u64 {
        match self.op {
            Op::Reduce if self.rank != ROOT => {
                let mut unchanged = vec![0f32; output.len().div_ceil(4)];
                let unchanged = &mut bytemuck::cast_slice_mut(&mut unchanged)[..output.len()];
                self.fill_output(unchanged, iteration);
                let size = self.data_type.size();
                output.chunks(size).zip(unchanged.chunks(size)).filter(|(got, due)| got != due).count() as u64
            }
            Op::Allreduce | Op::Reduce => self.operands(iteration, 0).wrong_results(output),
            Op::Reducescatter => self.operands(iteration, self.rank.0).wrong_results(output),
            _ => {
                let blocks = output.chunks(self.message_len()).enumerate();
                blocks.map(|(index, block)| self.due(index, iteration).0.wrong_bytes(block)).sum()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Choices;

    #[test]
    fn a_collective_that_does_nothing_is_wrong_on_a_rank_that_should_have_received() {
        for op in Op::ALL.into_iter().filter(|op| !op.algorithms().is_empty()) {
            let plan = Plan::new(op, 3, &[1200], &[], &[], Choices::default()).unwrap();
            let rank = if matches!(op, Op::Reduce | Op::Gather) { ROOT } else { Rank(2) };
            let work = Workload::new(&plan, &plan.cases[0], rank);
            let mut output = braid::Region::zeroed(work.lens().1).unwrap();
            work.fill_output(&mut output, 1);
            assert!(work.count_wrong(&output, 1) >= 100, "{op:?}");
        }
    }
}
