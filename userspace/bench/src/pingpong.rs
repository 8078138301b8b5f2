//! Round trips between rank 2k and rank 2k+1. Nothing but a send and a wait lies between two readings of the clock.

use std::time::Instant;

use anyhow::Result;
use braid::{Channel, Rank, Region, Transfer};
use braid_collective::Communicator;
use braid_raw::cpu_time;

use super::device::{Device, Host};
use super::pattern::Message;
use super::plan::Case;
use super::{Measurement, START, channel_to};

/// A batch's buffers each way stay within this, so that they stay in cache as one reused buffer would.
const BATCH_BYTES: usize = 256 << 10;
const MAX_BATCH: usize = 256;

/// The round trips between two checks. Each has buffers of its own, so that checking can wait.
pub fn batch_len(case: &Case) -> usize {
    (BATCH_BYTES / case.bytes.max(1)).clamp(1, MAX_BATCH)
}

pub fn run<D: Device>(communicator: &mut Communicator, device: &D, link: &D::Link, case: &Case) -> Result<Measurement> {
    let rank = communicator.group().rank();
    let (peer, pings) = (Rank(rank.0 ^ 1), rank.0.is_multiple_of(2));
    let channel = channel_to(communicator, peer)?;
    let len = batch_len(case);
    let (mut outgoing, mut incoming) = (device.allocate_many(len, case.bytes)?, device.allocate_many(len, case.bytes)?);
    let (mut sends, mut receives) = (Vec::with_capacity(len), Vec::with_capacity(len));
    let mut measurement =
        Measurement { times: Vec::with_capacity(if pings { case.iters } else { 0 }), ..Measurement::default() };
    for (batch, timed) in case.batches(len) {
        for ((iteration, outgoing), incoming) in batch.clone().zip(&mut outgoing).zip(&mut incoming) {
            D::write(outgoing, |bytes| Message::new(rank, peer, iteration).fill(bytes))?;
            D::write(incoming, |bytes| Message::new(peer, rank, iteration).poison(bytes))?;
            receives.push(D::recv(link, std::mem::take(incoming)));
        }
        communicator.barrier()?;
        let cpu = cpu_time();
        let lead_in = lead_in(&channel, pings)?;
        for ((receive, outgoing), incoming) in receives.drain(..).zip(&mut outgoing).zip(&mut incoming) {
            if pings {
                let start = Instant::now();
                sends.push(D::send(link, std::mem::take(outgoing)));
                *incoming = D::finish(receive)?;
                measurement.times.extend(timed.then(|| start.elapsed()));
            } else {
                *incoming = D::finish(receive)?;
                sends.push(D::send(link, std::mem::take(outgoing)));
            }
        }
        measurement.charge(cpu, timed);
        Host::finish(lead_in)?;
        for (send, outgoing) in sends.drain(..).zip(&mut outgoing) {
            *outgoing = D::finish(send)?;
        }
        communicator.barrier()?;
        for (iteration, got) in batch.zip(&incoming) {
            measurement.wrong += D::read(got, |bytes| Message::new(peer, rank, iteration).wrong_bytes(bytes))?;
        }
    }
    Ok(measurement)
}

/// An untimed round trip, so that the first timed one does not include the peer's leaving the barrier.
fn lead_in(channel: &Channel, pings: bool) -> braid::Result<Transfer> {
    let receive = channel.recv(START, Region::default());
    let ping = pings.then(|| channel.send(START, Region::default()));
    receive.wait()?;
    Ok(ping.unwrap_or_else(|| channel.send(START, Region::default())))
}
