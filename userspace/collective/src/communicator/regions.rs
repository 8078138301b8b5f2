//! The collectives that take whole regions and give them back.

use braid::Region;

use super::Communicator;
use crate::call::ensure_equal;
use crate::element::{DataType, ReduceOp};
use crate::error::{Error, Failure};
use crate::signature::Kind;

impl Communicator {
    /// [`all_reduce_in_place`](Self::all_reduce_in_place) of a region.
    pub fn all_reduce(&mut self, mut buffer: Region, data_type: DataType, op: ReduceOp) -> Result<Region, Failure> {
        let outcome = self.within(buffer.allocation(), |it| it.all_reduce_in_place(&mut buffer, data_type, op));
        conclude(outcome, buffer)
    }

    /// The buffer is one equal block for each rank. Each rank fills its own, and gets everyone's.
    pub fn all_gather(&mut self, mut buffer: Region) -> Result<Region, Failure> {
        let allocation = buffer.allocation();
        let outcome = match self.equal_blocks(&mut buffer) {
            Ok(mut blocks) => self.within(allocation, |it| it.all_gather_blocks(&mut blocks, DataType::U8)),
            Err(error) => self.refuse(Kind::AllGather, error),
        };
        conclude(outcome, buffer)
    }

    /// Both buffers are one equal block for each rank. Block `j` of rank `i`'s source becomes block `i` of rank `j`'s
    /// destination. Returns the source and the destination.
    pub fn all_to_all(
        &mut self,
        source: Region,
        mut destination: Region,
    ) -> Result<(Region, Region), Failure<(Region, Region)>> {
        let allocations = source.allocation().into_iter().chain(destination.allocation());
        let outcome = match ensure_equal(source.len(), destination.len()).and(self.equal_blocks(&mut destination)) {
            Ok(mut outputs) => {
                let len = outputs[0].len();
                let inputs: Vec<_> = (0..outputs.len()).map(|rank| &source[rank * len..][..len]).collect();
                self.within(allocations, |it| it.all_to_all_blocks(&inputs, &mut outputs, DataType::U8))
            }
            Err(error) => self.refuse(Kind::AllToAll, error),
        };
        conclude(outcome, (source, destination))
    }

    fn refuse(&mut self, kind: Kind, error: Error) -> Result<(), Error> {
        self.block_on(kind, 0, async |call| call.runner.conclude(Err(error)))
    }

    fn equal_blocks<'a>(&self, buffer: &'a mut [u8]) -> Result<Vec<&'a mut [u8]>, Error> {
        let (len, world) = (buffer.len(), self.group().world());
        if !len.is_multiple_of(world) {
            return Err(Error::Indivisible { len, multiple: world, parts: "one block for each rank" });
        }
        let mut blocks: Vec<_> = buffer.chunks_mut((len / world).max(1)).collect();
        blocks.resize_with(world, Default::default);
        Ok(blocks)
    }
}

fn conclude<Buffers>(outcome: Result<(), Error>, buffers: Buffers) -> Result<Buffers, Failure<Buffers>> {
    match outcome {
        Ok(()) => Ok(buffers),
        Err(error) => Err(Failure { error, buffers: Some(buffers) }),
    }
}
