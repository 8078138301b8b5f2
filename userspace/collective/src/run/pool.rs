//! Small sends from pooled copies, so that no step waits for an acknowledgement.

use std::collections::VecDeque;

use braid::EAGER_MAX;
use braid::{PeerFailure, Rank, Region, Transfer};

use super::compression::Compression;
use crate::error::{Error, is_orderly_close};
use crate::members::Members;
use crate::tuning::pool::{MAX_IN_FLIGHT, SMALLEST};

const SIZES: usize = size_index(EAGER_MAX) + 1;

const fn size_index(len: usize) -> usize {
    len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize
}

#[derive(Default)]
pub(super) struct Pool {
    pub compression: Compression,
    free: [Vec<Region>; SIZES],
    /// Oldest first: a send, the rest of the region that it was cut from, and its receiver.
    in_flight: VecDeque<(Transfer, Region, Rank)>,
}

impl Pool {
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_IN_FLIGHT
    }

    /// Sends a copy of `parts`, which together must be within the eager limit.
    pub fn send(&mut self, members: &Members, to: Rank, tag: u32, parts: &[&[u8]]) -> braid::Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        let mut region = self.take(len)?;
        let rest = region.split_off(len);
        let mut at = 0;
        for part in parts {
            region[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        self.in_flight.push_back((members.channel(to)?.send(tag, region), rest, to));
        Ok(())
    }

    /// A region of at least `len` bytes, which must be within the eager limit.
    pub fn take(&mut self, len: usize) -> braid::Result<Region> {
        let index = size_index(len);
        self.free[index].pop().map_or_else(|| Region::zeroed(SMALLEST << index), Ok)
    }

    pub fn give_back(&mut self, region: Region) {
        self.free[size_index(region.len())].push(region);
    }

    /// Takes back the sends that have ended. It fails if a peer gave up, so that a rank which comes too late does not
    /// succeed on the messages that were left for it.
    pub fn reap(&mut self) -> Result<(), Error> {
        while let Some((transfer, rest, _)) = self.in_flight.pop_front_if(|(transfer, ..)| transfer.is_done()) {
            match transfer.wait().map_err(braid::Error::from) {
                Ok(mut sent) => {
                    if sent.region.unsplit(rest).is_ok() {
                        self.give_back(sent.region);
                    }
                }
                Err(error) if gave_up(&error) => return Err(error.into()),
                // This rank's results do not depend on it, and a peer that has finished may go before its last
                // acknowledgement gets through. If the peer is dead, the next receive from it says so.
                Err(error) => tracing::debug!("a collective's send was not acknowledged: {error}"),
            }
        }
        Ok(())
    }

    /// The receiver of each send that is neither acknowledged nor failed.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.in_flight.iter().filter(|(transfer, ..)| !transfer.is_done()).map(|&(.., to)| to)
    }
}

fn gave_up(error: &braid::Error) -> bool {
    let closed =
        matches!(error, braid::Error::Peer { failure: PeerFailure::Aborted(_) | PeerFailure::ChannelClosed(_), .. });
    closed && !is_orderly_close(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_holds_a_region_near_its_own_size_and_the_next_one_reuses_it() {
        let mut pool = Pool::default();
        for (len, held) in [(0, 1024), (1024, 1024), (1025, 2048), (12_000, 16_384), (EAGER_MAX, EAGER_MAX)] {
            let region = pool.take(len).unwrap();
            let start = region.as_ptr();
            assert_eq!(region.len(), held);
            pool.give_back(region);
            let again = pool.take(held).unwrap();
            assert_eq!(again.as_ptr(), start);
            pool.give_back(again);
        }
    }
}
