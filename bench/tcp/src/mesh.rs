//! Messages between ranks, striped over the sockets that join each pair.

use anyhow::Result;

use super::balance::{Incoming, Outgoing};
use super::socket::{Socket, Waiting};
use crate::transfer::Transfer;

/// A thinner stripe costs a system call and saves less than one jumbo packet's time on the wire.
const MIN_STRIPE: usize = 8 << 10;

/// Over how many of `sockets` connections a message of `bytes` is spread.
pub fn stripes(bytes: usize, sockets: usize) -> usize {
    (bytes / MIN_STRIPE).clamp(1, sockets)
}

pub struct Mesh {
    pub rank: usize,
    pub waiting: Waiting,
    /// By rank; this rank's own entry is empty.
    sockets: Vec<Vec<Socket>>,
    /// The size of the chunks in which a longer message is balanced, if it is not to be striped evenly.
    chunk: Option<usize>,
}

impl Mesh {
    pub fn new(rank: usize, sockets: Vec<Vec<Socket>>, waiting: Waiting, chunk: Option<usize>) -> Mesh {
        Mesh { rank, waiting, sockets, chunk }
    }

    pub fn balances(&self, bytes: usize) -> bool {
        self.chunk_for(bytes).is_some()
    }

    fn chunk_for(&self, bytes: usize) -> Option<usize> {
        self.chunk.filter(|&chunk| bytes > chunk)
    }

    pub fn world(&self) -> usize {
        self.sockets.len()
    }

    pub fn sockets_to(&self, peer: usize) -> &[Socket] {
        &self.sockets[peer]
    }

    /// Sends and receives all at once, at most one message each way with each peer.
    pub fn exchange<'a>(
        &'a self,
        sends: impl IntoIterator<Item = (usize, &'a [u8])>,
        receives: impl IntoIterator<Item = (usize, &'a mut [u8])>,
    ) -> Result<()> {
        let mut transfers = Vec::new();
        for (peer, message) in sends {
            if let Some(chunk) = self.chunk_for(message.len()) {
                transfers.push(Transfer::Deal(Outgoing::new(&self.sockets[peer], message, chunk)));
                continue;
            }
            let pieces = message.chunks(self.stripe_len(peer, message.len()));
            transfers.extend(self.sockets[peer].iter().zip(pieces).map(|(to, piece)| Transfer::Send(to, piece)));
        }
        for (peer, space) in receives {
            if let Some(chunk) = self.chunk_for(space.len()) {
                transfers.push(Transfer::Collect(Incoming::new(&self.sockets[peer], space, chunk)));
                continue;
            }
            let pieces = space.chunks_mut(self.stripe_len(peer, space.len()));
            transfers.extend(self.sockets[peer].iter().zip(pieces).map(|(from, piece)| Transfer::Receive(from, piece)));
        }
        self.waiting.finish(transfers)
    }

    fn stripe_len(&self, peer: usize, bytes: usize) -> usize {
        bytes.div_ceil(stripes(bytes, self.sockets[peer].len())).max(1)
    }

    pub fn send(&self, peer: usize, message: &[u8]) -> Result<()> {
        self.exchange([(peer, message)], [])
    }

    pub fn receive(&self, peer: usize, space: &mut [u8]) -> Result<()> {
        self.exchange([], [(peer, space)])
    }

    /// A dissemination barrier, which favours no rank.
    pub fn barrier(&self) -> Result<()> {
        let world = self.world();
        for distance in (0..).map(|round| 1 << round).take_while(|&distance| distance < world) {
            let (ahead, behind) = ((self.rank + distance) % world, (self.rank + world - distance) % world);
            self.exchange([(ahead, &[0][..])], [(behind, &mut [0][..])])?;
        }
        Ok(())
    }

    /// Merges every rank's `values`, element by element, and gives each rank the result.
    pub fn combine(&self, values: &[u64], merge: fn(u64, u64) -> u64) -> Result<Vec<u64>> {
        let mut merged = values.to_vec();
        if self.rank != 0 {
            self.send(0, bytemuck::cast_slice(values))?;
            self.receive(0, bytemuck::cast_slice_mut(&mut merged))?;
            return Ok(merged);
        }
        let mut theirs = vec![0; values.len()];
        for peer in 1..self.world() {
            self.receive(peer, bytemuck::cast_slice_mut(&mut theirs))?;
            merged.iter_mut().zip(&theirs).for_each(|(ours, &theirs)| *ours = merge(*ours, theirs));
        }
        self.exchange((1..self.world()).map(|peer| (peer, bytemuck::cast_slice(&merged))), [])?;
        Ok(merged)
    }
}
