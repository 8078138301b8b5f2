//! The collectives that combine the ranks' elements. Every rank that gets a result gets the same bits.

use braid::Rank;

use super::{Communicator, ensure_equal, total_len, whole_elements};
use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::reduce::Reduction;
use crate::run::{Buffers, CARGO_LIMIT, Payload};
use crate::schedule::Task;
use crate::signature::Collective;

impl Communicator {
    /// Replaces each element with its reduction over all ranks.
    pub fn all_reduce_in_place(&mut self, buffer: &mut [u8], data_type: DataType, op: ReduceOp) -> Result<(), Error> {
        self.call(Collective::AllReduce.name(), buffer.len(), |this| {
            let (len, reduction) = (whole_elements(buffer, data_type)?, Reduction::of(data_type, op)?);
            let signature = this.signature(Collective::AllReduce, data_type).sized(len).reducing(op);
            reduction.in_buffer(buffer, this.group().world(), |buffer| {
                let len = buffer.len();
                let algorithm = this.choose(Collective::AllReduce, signature, len)?;
                if algorithm == Algorithm::RecursiveDoubling && len <= CARGO_LIMIT {
                    this.runner.agree(signature.scheduled(algorithm, 0), Payload::Reduced(buffer, reduction.kernel))
                } else {
                    let buffers = Buffers { inputs: &[], outputs: &mut [buffer], kernel: Some(reduction.kernel) };
                    this.run(signature, (Task::AllReduce { len }, algorithm), Payload::None, buffers)
                }
            })
        })
    }

    /// Replaces each of `root`'s elements with its reduction over all ranks. The other ranks' buffers stay as they are.
    pub fn reduce(&mut self, buffer: &mut [u8], data_type: DataType, op: ReduceOp, root: Rank) -> Result<(), Error> {
        self.call(Collective::Reduce.name(), buffer.len(), |this| {
            let (len, reduction) = (whole_elements(buffer, data_type)?, Reduction::of(data_type, op)?);
            let signature = this.rooted(this.signature(Collective::Reduce, data_type).sized(len).reducing(op), root)?;
            let algorithm = this.choose(Collective::Reduce, signature, len)?;
            let (is_root, world) = (this.group().rank() == root, this.group().world());
            let mut reduce = |buffer: &mut [u8]| {
                let task = Task::Reduce { len: buffer.len(), root };
                let buffers = Buffers { inputs: &[], outputs: &mut [buffer], kernel: Some(reduction.kernel) };
                this.run(signature, (task, algorithm), Payload::None, buffers)
            };
            if is_root {
                reduction.in_buffer(buffer, world, reduce)
            } else {
                reduce(reduction.prepare_copy(buffer)?.as_deref_mut().unwrap_or(buffer))
            }
        })
    }

    /// Rank `j`'s `output` becomes the reduction of every rank's `inputs[j]`. The blocks may differ in length.
    ///
    /// If `output` already holds this rank's own block, give an empty slice for that in `inputs`.
    pub fn reduce_scatter(
        &mut self,
        inputs: &[&[u8]],
        output: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let rank = self.group().rank().0;
        let in_place = inputs.get(rank).is_some_and(|own| own.is_empty());
        let len = total_len(inputs) + if in_place { output.len() } else { 0 };
        self.call(Collective::ReduceScatter.name(), len, |this| {
            let (mut lens, reduction) = (this.block_lens(inputs, data_type)?, Reduction::of(data_type, op)?);
            if in_place {
                lens[rank] = whole_elements(output, data_type)?;
            }
            ensure_equal(lens[rank], output.len())?;
            let signature = this.signature(Collective::ReduceScatter, data_type).sized(len).reducing(op);
            let algorithm = this.choose(Collective::ReduceScatter, signature, len)?;

            let copies = inputs.iter().map(|input| reduction.prepare_copy(input)).collect::<Result<Vec<_>, _>>()?;
            let inputs: Vec<_> =
                copies.iter().zip(inputs).map(|(copy, input)| copy.as_deref().unwrap_or(input)).collect();
            reduction.in_buffer(output, this.group().world(), |output| {
                let mut prepared_lens: Vec<_> = inputs.iter().map(|input| input.len()).collect();
                prepared_lens[rank] = output.len();
                let task = Task::ReduceScatter { lens: prepared_lens, in_place };
                let buffers = Buffers { inputs: &inputs, outputs: &mut [output], kernel: Some(reduction.kernel) };
                this.run(signature, (task, algorithm), Payload::BlockLens(&lens), buffers)
            })
        })
    }
}
