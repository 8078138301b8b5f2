//! Ring all-reduce in rank order. A byte is passed on as soon as it has been added, so no step waits for a whole
//! segment, and each socket runs its own ring over its own stripe of the vector.

use std::ops::Range;

use anyhow::Result;
use nix::poll::PollFlags;

use super::mesh::{Mesh, stripes};
use super::socket::{Socket, Task};

const ELEMENT: usize = size_of::<f32>();
/// Bytes received at a time: few enough to be still in the L2 cache when they are added.
const RECEIVE_LIMIT: usize = 256 << 10;

pub fn all_reduce(mesh: &Mesh, input: &[f32], output: &mut [f32]) -> Result<()> {
    let (rank, world) = (mesh.rank, mesh.world());
    let (next, previous) = (mesh.sockets_to((rank + 1) % world), mesh.sockets_to((rank + world - 1) % world));
    let stripe = input.len().div_ceil(stripes(size_of_val(input) / world, next.len())).max(1);
    let vectors = input.chunks(stripe).zip(output.chunks_mut(stripe));
    let rings = vectors.zip(next.iter().zip(previous)).map(|((input, output), (next, previous))| {
        let (sent, received) = (Position::default(), Position::default());
        let mut ring = Ring { rank, world, next, previous, input, output, sent, received };
        ring.skip_finished_steps();
        ring
    });
    mesh.waiting.finish(rings.collect())
}

/// The same ring with whole segments as messages, which the mesh can balance over its sockets.
pub fn all_reduce_in_steps(mesh: &Mesh, input: &[f32], output: &mut [f32]) -> Result<()> {
    let (rank, world) = (mesh.rank, mesh.world());
    for step in 0..2 * (world - 1) {
        let [sent, received] = [step, step + 1].map(|step| segment(input.len(), rank, world, step));
        let [outgoing, sums] = output.get_disjoint_mut([sent.clone(), received.clone()])?;
        let outgoing = if step == 0 { &input[sent] } else { &*outgoing };
        mesh.exchange(
            [((rank + 1) % world, bytemuck::cast_slice(outgoing))],
            [((rank + world - 1) % world, bytemuck::cast_slice_mut(sums))],
        )?;
        if step < world - 1 {
            sums.iter_mut().zip(&input[received]).for_each(|(sum, ours)| *sum += ours);
        }
    }
    Ok(())
}

/// The elements that `rank` sends in `step`, of a vector of `len`.
fn segment(len: usize, rank: usize, world: usize, step: usize) -> Range<usize> {
    let index = (rank + 2 * world - step) % world;
    len * index / world..len * (index + 1) / world
}

#[derive(Clone, Copy, Default)]
struct Position {
    step: usize,
    byte: usize,
}

/// What is received in one step is sent in the next. The first `world - 1` steps add, and as many again copy.
struct Ring<'a> {
    rank: usize,
    world: usize,
    next: &'a Socket,
    previous: &'a Socket,
    input: &'a [f32],
    output: &'a mut [f32],
    sent: Position,
    received: Position,
}

impl Ring<'_> {
    fn steps(&self) -> usize {
        2 * (self.world - 1)
    }

    fn segment(&self, step: usize) -> Range<usize> {
        segment(self.input.len(), self.rank, self.world, step)
    }

    fn skip_finished_steps(&mut self) {
        while self.sent.step < self.steps() && self.sent.byte == self.segment(self.sent.step).len() * ELEMENT {
            self.sent = Position { step: self.sent.step + 1, byte: 0 };
        }
        while self.is_receiving() && self.received.byte == self.segment(self.received.step + 1).len() * ELEMENT {
            self.received = Position { step: self.received.step + 1, byte: 0 };
        }
    }

    fn is_receiving(&self) -> bool {
        self.received.step < self.steps()
    }

    fn ready_to_send(&self) -> &[u8] {
        let Position { step, byte } = self.sent;
        if step == self.steps() || step > self.received.step + 1 {
            return &[];
        }
        let source = if step == 0 { self.input } else { &*self.output };
        let segment = &source[self.segment(step)];
        let ready = if step <= self.received.step { segment.len() } else { self.received.byte / ELEMENT };
        &bytemuck::cast_slice(&segment[..ready])[byte..]
    }

    fn receive(&mut self) -> Result<usize> {
        let Position { step, byte } = self.received;
        let segment = self.segment(step + 1);
        let (ours, sums) = (&self.input[segment.clone()], &mut self.output[segment]);
        let space = &mut bytemuck::cast_slice_mut::<f32, u8>(sums)[byte..];
        let limit = space.len().min(RECEIVE_LIMIT);
        let arrived = self.previous.receive_some(&mut space[..limit])?;
        if step < self.world - 1 {
            let completed = byte / ELEMENT..(byte + arrived) / ELEMENT;
            sums[completed.clone()].iter_mut().zip(&ours[completed]).for_each(|(sum, ours)| *sum += ours);
        }
        Ok(arrived)
    }
}

impl Task for Ring<'_> {
    fn advance(&mut self) -> Result<bool> {
        let ready = self.ready_to_send();
        let sent = if ready.is_empty() { 0 } else { self.next.send_some(ready)? };
        let received = if self.is_receiving() { self.receive()? } else { 0 };
        self.sent.byte += sent;
        self.received.byte += received;
        self.skip_finished_steps();
        Ok(sent + received > 0)
    }

    fn awaited(&self) -> impl Iterator<Item = (&Socket, PollFlags)> {
        let room = (!self.ready_to_send().is_empty()).then_some((self.next, PollFlags::POLLOUT));
        room.into_iter().chain(self.is_receiving().then_some((self.previous, PollFlags::POLLIN)))
    }
}
