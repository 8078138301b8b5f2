//! What a reduction asks of a device that holds its buffers. `braid-gpu` is that for CUDA.

use std::ops::Range;

use braid::Region;

use crate::element::{DataType, ReduceOp};

/// What a [`Job`] does to its destination. The arithmetic must give the bits that the host's does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Copy,
    /// Combines the source into it. Each holds the data of so many ranks.
    Combine([u32; 2]),
    /// Combines into it so many ranks' blocks, which lie end to end in the source. 16-bit floats are rounded once.
    Fold(u32),
}

/// One step on `len` bytes. The addresses are the device's, or those of the host memory that goes with them.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub arithmetic: Arithmetic,
    pub from: u64,
    pub to: u64,
    pub len: usize,
}

/// Jobs may run at once. Their numbers rise.
pub trait Accelerator: Send + Sync {
    /// Returns the job's number, without waiting.
    fn start(&mut self, job: Job, data_type: DataType, op: ReduceOp) -> u64;

    /// Every job up to this has ended. An error fails the collective.
    fn ended(&mut self) -> Result<u64, String>;
}

/// A reduction's buffers on a device. Each also has room in `host`, which both the device and the network reach.
pub struct OnDevice<'a> {
    pub accelerator: &'a mut dyn Accelerator,
    /// As the [`Collective`](crate::Collective) takes them, by address. A pre-multiplied sum's have been multiplied.
    pub inputs: &'a [Range<u64>],
    pub output: Range<u64>,
    /// For partial results. Twice the longest buffer for each input, or twice the output if there are none, is enough.
    pub scratch: Range<u64>,
    /// As long as the buffers and the scratch together, and 64 bytes more for each.
    pub host: &'a mut Region,
}
