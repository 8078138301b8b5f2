//! A collective and its buffers, as data.

use braid::{Rank, Region};

use crate::element::{DataType, ReduceOp};
use crate::signature::Kind;

/// What an [`Operation`] does. A list of *blocks* has one for each rank, and the blocks may differ in length.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Collective {
    /// Replaces one output with its reduction over all ranks.
    AllReduce(ReduceOp),
    /// The same, on the root alone.
    Reduce(ReduceOp, Rank),
    /// Overwrites one output with the root's.
    Broadcast(Rank),
    /// Fills blocks of output. This rank's comes from one input, or is there already.
    AllGather,
    /// Reduces blocks of input into one output on each rank. An empty block for this rank says that the output holds it.
    ReduceScatter(ReduceOp),
    /// Rank `i`'s input `j` becomes rank `j`'s output `i`.
    AllToAll,
    /// Each rank's one input becomes a block of the root's output. Other ranks give no outputs.
    Gather(Rank),
    /// Each block of the root's input becomes a rank's one output. Other ranks give no inputs.
    Scatter(Rank),
    /// Ends once every rank has started it, and has ended all that it started before.
    Barrier,
}

impl Collective {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::AllReduce(_) => Kind::AllReduce,
            Self::Reduce(..) => Kind::Reduce,
            Self::Broadcast(_) => Kind::Broadcast,
            Self::AllGather => Kind::AllGather,
            Self::ReduceScatter(_) => Kind::ReduceScatter,
            Self::AllToAll => Kind::AllToAll,
            Self::Gather(_) => Kind::Gather,
            Self::Scatter(_) => Kind::Scatter,
            Self::Barrier => Kind::Barrier,
        }
    }

    /// The size of the call on `rank`, from the lengths of its buffers. But for all-to-all, every rank gets the same.
    pub fn size(self, rank: Rank, inputs: impl Iterator<Item = usize> + Clone, outputs: usize) -> usize {
        match self {
            Self::ReduceScatter(_) if inputs.clone().nth(rank.0) == Some(0) => inputs.sum::<usize>() + outputs,
            Self::ReduceScatter(_) | Self::AllToAll | Self::Gather(_) => inputs.sum(),
            _ => outputs,
        }
    }
}

/// A collective that owns its buffers, for [`Communicator::start`](crate::Communicator::start).
#[derive(Debug)]
pub struct Operation {
    pub collective: Collective,
    pub data_type: DataType,
    /// Only read.
    pub inputs: Vec<Region>,
    pub outputs: Vec<Region>,
}

impl Operation {
    /// Afterwards the result is `outputs[0]`.
    pub fn all_reduce(buffer: Region, data_type: DataType, op: ReduceOp) -> Self {
        Self { collective: Collective::AllReduce(op), data_type, inputs: Vec::new(), outputs: vec![buffer] }
    }
}
