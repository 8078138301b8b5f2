//! Each operation's buffers: what goes in, how it travels, and what must come out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::mesh::Mesh;
use super::ring;
use crate::options::Op;

const ELEMENT: usize = size_of::<f32>();
/// `stream` sends this much back to back between two checks, as `braid bench` does.
pub const ROUND_BYTES: usize = 256 << 20;
/// `pingpong` makes round trips back to back within both of these, as `braid bench` does.
const BATCH_BYTES: usize = 256 << 10;
const MAX_BATCH: usize = 256;

pub struct Workload<'a> {
    mesh: &'a Mesh,
    op: Op,
    /// Bytes in one message; for `allreduce`, in the vector.
    block: usize,
    input: Buffer,
    output: Buffer,
}

impl<'a> Workload<'a> {
    /// With room for one operation, or for a round of up to `iterations` messages of a stream or a ping-pong.
    pub fn new(mesh: &'a Mesh, op: Op, size: usize, iterations: usize) -> Result<Self> {
        let (rank, world) = (mesh.rank, mesh.world());
        // As in nccl-tests, a collective's size is rounded down to whole elements.
        let (block, smallest) = match op {
            Op::Allreduce => (size / ELEMENT * ELEMENT, ELEMENT),
            Op::Alltoall => (size / world, world),
            Op::Pingpong | Op::Stream | Op::Incast => (size, 1),
        };
        // TCP has no empty messages, and a time for sending nothing would mislead.
        ensure!(block > 0, "{} over TCP needs at least {smallest} bytes; raise --sizes", op.name());
        let round = if op == Op::Pingpong { (BATCH_BYTES / block).min(MAX_BATCH) } else { ROUND_BYTES / block };
        let round = round.clamp(1, iterations);
        let (blocks_in, blocks_out) = match op {
            Op::Pingpong => (round, round),
            Op::Allreduce => (1, 1),
            Op::Stream if rank.is_multiple_of(2) => (round, 0),
            Op::Stream => (0, round),
            Op::Incast if rank == 0 => (0, world - 1),
            Op::Incast => (1, 0),
            Op::Alltoall => (world, world),
        };
        Ok(Workload {
            mesh,
            op,
            block,
            input: Buffer::new(block * blocks_in)?,
            output: Buffer::new(block * blocks_out)?,
        })
    }

    /// The size to report.
    pub fn bytes(&self) -> usize {
        if self.op == Op::Alltoall { self.input.len } else { self.block }
    }

    /// Makes the next `run` perform as many of `wanted` iterations as there is room for, and says how many that is.
    pub fn plan_round(&mut self, wanted: usize) -> usize {
        if !matches!(self.op, Op::Pingpong | Op::Stream) {
            return 1;
        }
        let count = wanted.min(self.input.room.max(self.output.room) / self.block);
        for messages in [&mut self.input, &mut self.output] {
            messages.len = messages.room.min(count * self.block);
        }
        count
    }

    pub fn fill(&mut self, round: usize) {
        let rank = self.mesh.rank;
        if self.op == Op::Allreduce {
            let terms = self.input.elements.iter_mut().enumerate();
            terms.for_each(|(index, term)| *term = (addend(round, index) + rank) as f32);
        } else {
            let bytes = self.input.bytes_mut().iter_mut().enumerate();
            bytes.for_each(|(offset, byte)| *byte = pattern(round, rank, offset));
        }
    }

    /// Performs a round, and adds a time for each of its iterations.
    pub fn run(&mut self, times: &mut Vec<Duration>) -> Result<()> {
        if self.op == Op::Pingpong {
            return self.round_trips(times);
        }
        let iterations = if self.op == Op::Stream { self.input.len.max(self.output.len) / self.block } else { 1 };
        let start = Instant::now();
        self.operate()?;
        times.resize(times.len() + iterations, start.elapsed() / iterations as u32);
        Ok(())
    }

    fn round_trips(&mut self, times: &mut Vec<Duration>) -> Result<()> {
        let Workload { mesh, block, .. } = *self;
        let (partner, leads) = (mesh.rank ^ 1, mesh.rank.is_multiple_of(2));
        let round_trip = |ping: &[u8], reply: &mut [u8]| {
            if !leads {
                // The rank that answers sees no round trip.
                return mesh.receive(partner, reply).and_then(|()| mesh.send(partner, ping)).map(|()| Duration::ZERO);
            }
            let start = Instant::now();
            mesh.send(partner, ping).and_then(|()| mesh.receive(partner, reply)).map(|()| start.elapsed())
        };
        // Untimed, so that the first timed one does not include the peer's leaving the barrier.
        round_trip(&[0], &mut [0])?;
        for (ping, reply) in self.input.bytes().chunks(block).zip(self.output.bytes_mut().chunks_mut(block)) {
            times.push(round_trip(ping, reply)?);
        }
        Ok(())
    }

    fn operate(&mut self) -> Result<()> {
        let Workload { mesh, block, .. } = *self;
        let (input, output) = (self.input.bytes(), self.output.bytes_mut());
        let (rank, partner, leads) = (mesh.rank, mesh.rank ^ 1, mesh.rank.is_multiple_of(2));
        match self.op {
            Op::Pingpong => unreachable!("round trips are timed one by one"),
            // A write ends when the kernel has the bytes, so a sender also waits for word that they arrived.
            Op::Stream if leads => mesh.send(partner, input).and_then(|()| mesh.receive(partner, &mut [0])),
            Op::Stream => mesh.receive(partner, output).and_then(|()| mesh.send(partner, &[0])),
            Op::Incast if rank != 0 => mesh.send(0, input).and_then(|()| mesh.receive(0, &mut [0])),
            Op::Incast => {
                mesh.exchange([], (1..).zip(output.chunks_mut(block)))?;
                mesh.exchange((1..mesh.world()).map(|peer| (peer, &[0][..])), [])
            }
            Op::Allreduce if mesh.balances(block / mesh.world()) => {
                ring::all_reduce_in_steps(mesh, &self.input.elements, &mut self.output.elements)
            }
            Op::Allreduce => ring::all_reduce(mesh, &self.input.elements, &mut self.output.elements),
            Op::Alltoall => {
                let own = rank * block..(rank + 1) * block;
                output[own.clone()].copy_from_slice(&input[own]);
                let sends = input.chunks(block).enumerate().filter(|&(peer, _)| peer != rank);
                mesh.exchange(sends, output.chunks_mut(block).enumerate().filter(|&(peer, _)| peer != rank))
            }
        }
    }

    pub fn count_wrong(&self, round: usize) -> u64 {
        let (rank, world) = (self.mesh.rank, self.mesh.world());
        if self.op == Op::Allreduce {
            let sum = |index| (world * addend(round, index) + world * (world - 1) / 2) as f32;
            return self.output.elements.iter().enumerate().filter(|&(index, &got)| got != sum(index)).count() as u64;
        }
        let wrong_in_block = |(index, block): (usize, &[u8])| {
            let (sender, sent_as) = match self.op {
                Op::Incast => (index + 1, 0),
                Op::Alltoall => (index, rank),
                _ => (rank ^ 1, index),
            };
            let offsets = sent_as * self.block..;
            offsets.zip(block).filter(|&(offset, &got)| got != pattern(round, sender, offset)).count() as u64
        };
        self.output.bytes().chunks(self.block).enumerate().map(wrong_in_block).sum()
    }
}

/// Differs between consecutive rounds, between senders and between places, so that stale or misplaced data shows.
fn pattern(round: usize, sender: usize, offset: usize) -> u8 {
    let scrambled = (offset as u32).wrapping_add((sender as u32) << 20).wrapping_mul(0x9E37_79B1);
    ((scrambled >> 24) as u8).wrapping_add(round as u8)
}

/// Small enough that a sum over the largest world is exact in an f32, in any order.
fn addend(round: usize, index: usize) -> usize {
    usize::from(pattern(round, 0, index)) + 1
}

/// Bytes that can also be read as f32s.
struct Buffer {
    elements: Vec<f32>,
    room: usize,
    len: usize,
}

impl Buffer {
    fn new(len: usize) -> Result<Buffer> {
        let mut elements = Vec::new();
        elements.try_reserve_exact(len.div_ceil(ELEMENT)).context("out of memory; lower --sizes")?;
        elements.resize(len.div_ceil(ELEMENT), 0.0);
        Ok(Buffer { elements, room: len, len })
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.elements)[..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.elements)[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::socket::Waiting;

    #[test]
    fn the_check_notices_data_that_never_arrived() {
        let waiting = Waiting { busy_poll: false, timeout: Duration::ZERO };
        for (op, rank) in [(Op::Pingpong, 0), (Op::Stream, 1), (Op::Incast, 0), (Op::Allreduce, 0), (Op::Alltoall, 0)] {
            let mesh = Mesh::new(rank, vec![Vec::new(), Vec::new()], waiting, None);
            assert!(Workload::new(&mesh, op, 4096, 1).unwrap().count_wrong(0) > 1000, "{op:?}");
        }
    }
}
