//! The collectives that only move bytes. The type is there so that ranks which disagree on it are told.

use std::time::Duration;

use braid::Rank;

use super::{Communicator, ensure_equal, total_len, whole_elements};
use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::reduce::Reduction;
use crate::run::{Buffers, Payload};
use crate::schedule::Task;
use crate::signature::{Collective, Signature, digest};

/// Blocks that are equal here may not be on another rank, so the record always says that lengths can vary.
pub(super) const RECORDED_ALL_TO_ALL: &str = "all_to_all_v";

impl Communicator {
    /// Overwrites every other rank's buffer with `root`'s.
    pub fn broadcast(&mut self, buffer: &mut [u8], data_type: DataType, root: Rank) -> Result<(), Error> {
        self.call(Collective::Broadcast.name(), buffer.len(), |this| {
            let len = whole_elements(buffer, data_type)?;
            let signature = this.rooted(this.signature(Collective::Broadcast, data_type).sized(len), root)?;
            let algorithm = this.choose(Collective::Broadcast, signature, len)?;
            let buffers = Buffers { inputs: &[], outputs: &mut [buffer], kernel: None };
            this.run(signature, (Task::Broadcast { len, root }, algorithm), Payload::None, buffers)
        })
    }

    /// Each rank fills its own block, and gets everyone's. The blocks may differ in length.
    pub fn all_gather_blocks(&mut self, blocks: &mut [&mut [u8]], data_type: DataType) -> Result<(), Error> {
        let len = total_len(blocks);
        self.call(Collective::AllGather.name(), len, |this| {
            let lens = this.block_lens(blocks, data_type)?;
            let signature = this.signature(Collective::AllGather, data_type).sized(len);
            let algorithm = this.choose(Collective::AllGather, signature, len)?;
            let buffers = Buffers { inputs: &[], outputs: blocks, kernel: None };
            this.run(signature, (Task::AllGather { lens: lens.clone() }, algorithm), Payload::BlockLens(&lens), buffers)
        })
    }

    /// Rank `i`'s `inputs[j]` becomes rank `j`'s `outputs[i]`. Each such pair may have a length of its own.
    pub fn all_to_all_blocks(
        &mut self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        data_type: DataType,
    ) -> Result<(), Error> {
        self.call(RECORDED_ALL_TO_ALL, total_len(inputs), |this| {
            let (sends, receives) = (this.block_lens(inputs, data_type)?, this.block_lens(outputs, data_type)?);
            let (rank, signature) = (this.group().rank().0, this.signature(Collective::AllToAll, data_type));
            ensure_equal(sends[rank], receives[rank])?;
            // Both ends of each message enter it, so over all ranks the entries cancel if the lengths agree.
            let entries = |peer: usize| digest([rank, peer, sends[peer]]) ^ digest([peer, rank, receives[peer]]);
            let mut ledger = (0..sends.len()).fold(0, |ledger, peer| ledger ^ entries(peer)).to_ne_bytes();
            let payload = Payload::Reduced(&mut ledger, Reduction::of(DataType::U64, ReduceOp::BitXor)?.kernel);
            let [sends, receives] = [sends, receives].map(|lens| lens.into_iter().map(Some).collect());
            let buffers = Buffers { inputs, outputs, kernel: None };
            this.exchange(signature, Task::Exchange { sends, receives }, payload, buffers)?;
            if ledger == [0; 8] {
                return Ok(());
            }
            // The rank that got the wrong length knows both sides. It will not come to this, and will say why.
            this.runner.agree(signature, Payload::None)?;
            Err(Error::Invalid("the ranks' all-to-all lengths do not match; each pair must give the same".into()))
        })
    }

    /// Rank `i`'s `input` becomes `root`'s `outputs[i]`. All have the same length; only the root gives `outputs`.
    ///
    /// If the root's `input` is already where it belongs, give an empty slice for that in `outputs`.
    pub fn gather(
        &mut self,
        input: &[u8],
        outputs: &mut [&mut [u8]],
        data_type: DataType,
        root: Rank,
    ) -> Result<(), Error> {
        self.call(Collective::Gather.name(), input.len(), |this| {
            let len = whole_elements(input, data_type)?;
            let signature = this.rooted(this.signature(Collective::Gather, data_type).sized(len), root)?;
            let (sends, receives) = this.star(len, outputs, root, |block| ensure_equal(len, block))?;
            let buffers = Buffers { inputs: &vec![input; root.0 + 1], outputs, kernel: None };
            this.exchange(signature, Task::Exchange { sends, receives }, Payload::None, buffers)
        })
    }

    /// `root`'s `inputs[i]` becomes rank `i`'s `output`. All have the same length; only the root gives `inputs`.
    ///
    /// If the root's `output` already holds its own block, give an empty slice for that in `inputs`.
    pub fn scatter(
        &mut self,
        inputs: &[&[u8]],
        output: &mut [u8],
        data_type: DataType,
        root: Rank,
    ) -> Result<(), Error> {
        self.call(Collective::Scatter.name(), output.len(), |this| {
            let len = whole_elements(output, data_type)?;
            let signature = this.rooted(this.signature(Collective::Scatter, data_type).sized(len), root)?;
            let (receives, sends) = this.star(len, inputs, root, |block| ensure_equal(block, len))?;
            let mut outputs: Vec<_> = (0..root.0).map(|_| Default::default()).chain([output]).collect();
            let buffers = Buffers { inputs, outputs: &mut outputs, kernel: None };
            this.exchange(signature, Task::Exchange { sends, receives }, Payload::None, buffers)
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.call(Collective::Barrier.name(), 0, |this| {
            this.runner.agree(Signature::new(Collective::Barrier), Payload::None)
        })
    }

    /// A [`barrier`](Self::barrier) with a time-out of its own, whose error lists every rank that did not come.
    pub fn monitored_barrier(&mut self, timeout: Duration) -> Result<(), Error> {
        let usual = self.runner.timeout.replace(timeout);
        let outcome = self.barrier();
        self.runner.timeout = usual;
        outcome
    }

    fn exchange(&mut self, signature: Signature, task: Task, payload: Payload, buffers: Buffers) -> Result<(), Error> {
        self.last_algorithm = Some(Algorithm::Direct);
        self.run(signature, (task, Algorithm::Direct), payload, buffers)
    }

    /// This rank's messages of `len` bytes: that of its single buffer, and those of the root's `blocks`.
    fn star(
        &self,
        len: usize,
        blocks: &[impl AsRef<[u8]>],
        root: Rank,
        check_len: impl Fn(usize) -> Result<(), Error>,
    ) -> Result<(Messages, Messages), Error> {
        let mut single = vec![None; self.group().world()];
        let mut listed = single.clone();
        single[root.0] = Some(len);
        if self.group().rank() == root {
            for (rank, block) in self.block_lens(blocks, DataType::U8)?.into_iter().enumerate() {
                if (rank, block) != (root.0, 0) {
                    check_len(block)?;
                    listed[rank] = Some(len);
                }
            }
        }
        Ok((single, listed))
    }
}

/// For each rank, the length of the message to or from it, if there is one.
type Messages = Vec<Option<usize>>;
