//! One-way messages from rank 2k to rank 2k+1, many in flight. The receiver keeps the time.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use braid::{Rank, Region};
use braid_collective::Communicator;
use braid_raw::cpu_time;

use super::device::Device;
use super::pattern::Message;
use super::plan::Case;
use super::{Measurement, START, channel_to};

/// The pipe drains between rounds, while they are checked. This much makes that a thousandth of a round at 10 Gb/s.
const ROUND_BYTES: usize = 256 << 20;
const MAX_ROUND: usize = 1 << 16;
/// What the sender keeps in flight: over 1 ms of a 100 Gb/s link, in at least two messages.
const WINDOW_BYTES: usize = 16 << 20;
const MAX_WINDOW: usize = 512;

/// The messages between two checks. Each has a buffer of its own, so that checking can wait.
pub fn round_len(case: &Case) -> usize {
    (ROUND_BYTES / case.bytes.max(1)).clamp(1, MAX_ROUND).min(case.iters.max(case.warmup))
}

pub fn run<D: Device>(communicator: &mut Communicator, device: &D, link: &D::Link, case: &Case) -> Result<Measurement> {
    let rank = communicator.group().rank();
    let (sender, receiver) = (Rank(rank.0 & !1), Rank(rank.0 | 1));
    let channel = channel_to(communicator, Rank(rank.0 ^ 1))?;
    let window = (WINDOW_BYTES / case.bytes.max(1)).clamp(2, MAX_WINDOW);
    let mut buffers = device.allocate_many(round_len(case), case.bytes)?;
    let mut measurement = Measurement {
        times: Vec::with_capacity(if rank == sender { 0 } else { case.iters }),
        ..Measurement::default()
    };
    for (round, timed) in case.batches(buffers.len()) {
        let buffers = &mut buffers[..round.len()];
        let messages = round.map(|iteration| Message::new(sender, receiver, iteration));
        if rank == sender {
            messages
                .zip(&mut *buffers)
                .try_for_each(|(message, buffer)| D::write(buffer, |bytes| message.fill(bytes)))?;
            let start = channel.recv(START, Region::default());
            communicator.barrier()?;
            start.wait()?;
            let cpu = cpu_time();
            Pipeline::<D, _>::start(buffers, window, |buffer| D::send(link, buffer)).finish(|| {})?;
            measurement.charge(cpu, timed);
            communicator.barrier()?;
        } else {
            for (message, buffer) in messages.clone().zip(&mut *buffers) {
                D::write(buffer, |bytes| message.poison(bytes))?;
            }
            // Twice the sender's window, so that no message waits for its receive.
            let receives = Pipeline::<D, _>::start(buffers, 2 * window, |buffer| D::recv(link, buffer));
            communicator.barrier()?;
            let cpu = cpu_time();
            // The sender waits for this, so no byte moves before the clock starts.
            let mut last = Instant::now();
            let start = channel.send(START, Region::default());
            receives.finish(|| {
                let now = Instant::now();
                measurement.times.extend(timed.then(|| now - last));
                last = now;
            })?;
            measurement.charge(cpu, timed);
            start.wait()?;
            communicator.barrier()?;
            for (message, got) in messages.zip(&*buffers) {
                measurement.wrong += D::read(got, |bytes| message.wrong_bytes(bytes))?;
            }
        }
    }
    Ok(measurement)
}

/// Takes each buffer through one transfer and puts it back, with a fixed number in flight.
struct Pipeline<'a, D: Device, Post> {
    buffers: &'a mut [D::Buffer],
    in_flight: VecDeque<D::Pending>,
    post: Post,
}

impl<'a, D: Device, Post: Fn(D::Buffer) -> D::Pending> Pipeline<'a, D, Post> {
    fn start(buffers: &'a mut [D::Buffer], window: usize, post: Post) -> Self {
        let in_flight = buffers.iter_mut().take(window).map(|buffer| post(std::mem::take(buffer))).collect();
        Self { buffers, in_flight, post }
    }

    fn finish(mut self, mut on_completion: impl FnMut()) -> Result<()> {
        let (window, mut done) = (self.in_flight.len(), 0);
        while let Some(oldest) = self.in_flight.pop_front() {
            self.buffers[done] = D::finish(oldest)?;
            on_completion();
            if let Some(next) = self.buffers.get_mut(done + window) {
                self.in_flight.push_back((self.post)(std::mem::take(next)));
            }
            done += 1;
        }
        Ok(())
    }
}
