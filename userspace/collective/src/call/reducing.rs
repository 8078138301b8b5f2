//! The collectives that combine the ranks' elements. Every rank that gets a result gets the same bits.

use braid::Rank;

use super::{Call, ensure_equal, whole_elements};
use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::reduce::Reduction;
use crate::run::{Buffers, CARGO_LIMIT, Payload};
use crate::schedule::Task;
use crate::signature::Kind;
use crate::tuning::queue::TINY;

impl Call {
    pub(super) async fn all_reduce(
        &mut self,
        buffer: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let (len, mut reduction) = (whole_elements(buffer, data_type)?, Reduction::of(data_type, op)?);
        let signature = self.signature(Kind::AllReduce, data_type).sized(len).reducing(op);
        if len <= TINY && self.world() > 2 {
            // Its time is all latency, so twice the bytes cost nothing.
            reduction = reduction.in_32_bits(data_type, op)?;
        }
        let mut wide = reduction.prepare(buffer)?;
        let sums = wide.as_deref_mut().unwrap_or(buffer);
        let len = sums.len();
        let algorithm = self.choose(Kind::AllReduce, signature, len, reduction.fold.is_some()).await?;
        if algorithm == Algorithm::RecursiveDoubling && len <= CARGO_LIMIT {
            self.runner.agree(signature.scheduled(algorithm, 0), Payload::Reduced(sums, reduction.kernel)).await?;
        } else {
            let buffers = Buffers { inputs: &[], outputs: &mut [sums], reduction: Some(reduction) };
            self.run(signature, (Task::AllReduce { len }, algorithm), Payload::None, buffers).await?;
        }
        reduction.finish(wide, buffer, self.world());
        Ok(())
    }

    pub(super) async fn reduce(
        &mut self,
        buffer: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
        root: Rank,
    ) -> Result<(), Error> {
        let (len, reduction) = (whole_elements(buffer, data_type)?, Reduction::of(data_type, op)?);
        let signature = self.rooted(self.signature(Kind::Reduce, data_type).sized(len).reducing(op), root)?;
        let (algorithm, is_root) = (self.choose(Kind::Reduce, signature, len, false).await?, self.rank() == root);
        let mut copy = if is_root { reduction.prepare(buffer) } else { reduction.prepare_copy(buffer) }?;
        let sums = copy.as_deref_mut().unwrap_or(buffer);
        let task = Task::Reduce { len: sums.len(), root };
        let buffers = Buffers { inputs: &[], outputs: &mut [sums], reduction: Some(reduction) };
        self.run(signature, (task, algorithm), Payload::None, buffers).await?;
        reduction.finish(copy.filter(|_| is_root), buffer, self.world());
        Ok(())
    }

    pub(super) async fn reduce_scatter(
        &mut self,
        inputs: &[&[u8]],
        output: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let (mut lens, reduction) = (self.block_lens(inputs, data_type)?, Reduction::of(data_type, op)?);
        let rank = self.rank().0;
        let in_place = lens[rank] == 0;
        if in_place {
            lens[rank] = whole_elements(output, data_type)?;
        }
        ensure_equal(lens[rank], output.len())?;
        let len = lens.iter().sum();
        let signature = self.signature(Kind::ReduceScatter, data_type).sized(len).reducing(op);
        let algorithm = self.choose(Kind::ReduceScatter, signature, len, reduction.fold.is_some()).await?;

        let copies = inputs.iter().map(|input| reduction.prepare_copy(input)).collect::<Result<Vec<_>, _>>()?;
        let inputs: Vec<_> = copies.iter().zip(inputs).map(|(copy, input)| copy.as_deref().unwrap_or(input)).collect();
        let mut wide = reduction.prepare(output)?;
        let sums = wide.as_deref_mut().unwrap_or(output);
        let mut prepared_lens: Vec<_> = inputs.iter().map(|input| input.len()).collect();
        prepared_lens[rank] = sums.len();
        let task = Task::ReduceScatter { lens: prepared_lens, in_place };
        let buffers = Buffers { inputs: &inputs, outputs: &mut [sums], reduction: Some(reduction) };
        self.run(signature, (task, algorithm), Payload::BlockLens(&lens), buffers).await?;
        reduction.finish(wide, output, self.world());
        Ok(())
    }
}
