//! The collectives that block, and borrow their buffers until they return.

use std::ops::Range;
use std::time::Duration;

use braid::{Allocation, Rank};

use super::Communicator;
use crate::accelerator::OnDevice;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::operation::Collective;
use crate::signature::Kind;

impl Communicator {
    /// Any collective. Each of the methods below is one of them.
    pub fn perform(
        &mut self,
        collective: Collective,
        data_type: DataType,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), Error> {
        let len = collective.size(
            self.group().rank(),
            inputs.iter().map(|it| it.len()),
            outputs.iter().map(|it| it.len()).sum(),
        );
        self.block_on(collective.kind(), len, async |call| call.perform(collective, data_type, inputs, outputs).await)
    }

    /// A reduction of floats on a device, which does all the arithmetic. It gives the bits that the host's would, and
    /// is for calls of over [`braid::EAGER_MAX`] bytes: the host schedules smaller ones in other ways.
    pub fn perform_on(&mut self, collective: Collective, data_type: DataType, device: OnDevice) -> Result<(), Error> {
        let len_of = |buffer: &Range<u64>| (buffer.end - buffer.start) as usize;
        let len = collective.size(self.group().rank(), device.inputs.iter().map(len_of), len_of(&device.output));
        self.block_on(collective.kind(), len, async |call| call.perform_on(collective, data_type, device).await)
    }

    /// Says that the buffers of `calls` lie in these, so that RDMA registers them once and not at each call.
    pub fn within<T>(
        &mut self,
        allocations: impl IntoIterator<Item = Allocation>,
        calls: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.allocations, allocations.into_iter().collect());
        let outcome = calls(self);
        self.allocations = outer;
        outcome
    }

    /// Replaces each element with its reduction over all ranks. Every rank gets the same bits.
    pub fn all_reduce_in_place(&mut self, buffer: &mut [u8], data_type: DataType, op: ReduceOp) -> Result<(), Error> {
        self.perform(Collective::AllReduce(op), data_type, &[], &mut [buffer])
    }

    /// Replaces each of `root`'s elements with its reduction over all ranks. The other ranks' buffers stay as they are.
    pub fn reduce(&mut self, buffer: &mut [u8], data_type: DataType, op: ReduceOp, root: Rank) -> Result<(), Error> {
        self.perform(Collective::Reduce(op, root), data_type, &[], &mut [buffer])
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
        self.perform(Collective::ReduceScatter(op), data_type, inputs, &mut [output])
    }

    /// Overwrites every other rank's buffer with `root`'s.
    pub fn broadcast(&mut self, buffer: &mut [u8], data_type: DataType, root: Rank) -> Result<(), Error> {
        self.perform(Collective::Broadcast(root), data_type, &[], &mut [buffer])
    }

    /// Each rank fills its own block, and gets everyone's. The blocks may differ in length.
    pub fn all_gather_blocks(&mut self, blocks: &mut [&mut [u8]], data_type: DataType) -> Result<(), Error> {
        self.perform(Collective::AllGather, data_type, &[], blocks)
    }

    /// Rank `i`'s `inputs[j]` becomes rank `j`'s `outputs[i]`. Each such pair may have a length of its own.
    pub fn all_to_all_blocks(
        &mut self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        data_type: DataType,
    ) -> Result<(), Error> {
        self.perform(Collective::AllToAll, data_type, inputs, outputs)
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
        self.perform(Collective::Gather(root), data_type, &[input], outputs)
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
        self.perform(Collective::Scatter(root), data_type, inputs, &mut [output])
    }

    /// Returns once every rank has called it, and has ended the collectives that it started before.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.perform(Collective::Barrier, DataType::U8, &[], &mut [])
    }

    /// A [`barrier`](Self::barrier) with a time-out of its own, whose error lists every rank that did not come.
    pub fn monitored_barrier(&mut self, timeout: Duration) -> Result<(), Error> {
        let usual = self.settings.timeout.replace(timeout);
        let outcome = self.barrier();
        self.settings.timeout = usual;
        outcome
    }

    /// Measures the network now, and not in the first collective of over 64 KiB. Every rank must call it. It does
    /// nothing if that is done already, in deterministic mode, or between two ranks.
    pub fn measure(&mut self) -> Result<(), Error> {
        self.block_on(Kind::Survey, 0, async |call| call.measure().await)
    }
}
