//! The operations in which all ranks take part at once, timed one iteration at a time.

use std::time::Instant;

use anyhow::Result;
use braid::Rank;
use braid_collective::Communicator;
use braid_raw::cpu_time;

use super::Measurement;
use super::device::Device;
use super::pattern::Message;
use super::plan::Case;
use super::workload::{ROOT, Workload};

/// Prepares, times and checks every iteration. Barriers keep one rank's preparing and checking out of another's time.
fn measure<Buffers>(
    communicator: &mut Communicator,
    case: &Case,
    mut buffers: Buffers,
    prepare: impl Fn(&mut Buffers, usize) -> Result<()>,
    operate: impl Fn(&mut Communicator, &mut Buffers) -> Result<()>,
    count_wrong: impl Fn(&Buffers, usize) -> Result<u64>,
) -> Result<Measurement> {
    let mut measurement = Measurement::default();
    for iteration in 0..case.warmup + case.iters {
        prepare(&mut buffers, iteration)?;
        communicator.barrier()?;
        let (timed, cpu) = (iteration >= case.warmup, cpu_time());
        let start = Instant::now();
        operate(communicator, &mut buffers)?;
        measurement.times.extend(timed.then(|| start.elapsed()));
        measurement.charge(cpu, timed);
        communicator.barrier()?;
        measurement.wrong += count_wrong(&buffers, iteration)?;
    }
    Ok(measurement)
}

pub fn run<D: Device>(
    communicator: &mut Communicator,
    device: &D,
    work: &Workload,
    case: &Case,
) -> Result<Measurement> {
    let (input_len, output_len) = work.lens();
    let measurement = measure(
        communicator,
        case,
        (device.allocate(input_len)?, device.allocate(output_len)?),
        |(input, output), iteration| {
            D::write(input, |bytes| work.fill_input(bytes, iteration))?;
            D::write(output, |bytes| work.fill_output(bytes, iteration))
        },
        |communicator, (input, output)| D::collective(communicator, work, input, output),
        |(_, output), iteration| D::read(output, |bytes| work.count_wrong(bytes, iteration)),
    )?;
    Ok(Measurement { algorithm: communicator.last_algorithm(), ..measurement })
}

/// Every other rank sends one message to rank 0.
pub fn incast<D: Device>(
    communicator: &mut Communicator,
    device: &D,
    links: &[D::Link],
    case: &Case,
) -> Result<Measurement> {
    let rank = communicator.group().rank();
    let receives = rank == ROOT;
    let message = |link: usize, iteration| Message::new(if receives { Rank(link + 1) } else { rank }, ROOT, iteration);
    let (prepare, post) = match receives {
        true => (Message::poison as fn(_, &mut [u8]), D::recv as fn(&D::Link, _) -> _),
        false => (Message::fill as _, D::send as _),
    };
    measure(
        communicator,
        case,
        device.allocate_many(links.len(), case.bytes)?,
        |buffers, iteration| {
            let mut buffers = buffers.iter_mut().enumerate();
            buffers.try_for_each(|(link, buffer)| D::write(buffer, |bytes| prepare(message(link, iteration), bytes)))
        },
        |_, buffers| {
            let pending: Vec<_> =
                links.iter().zip(buffers.drain(..)).map(|(link, buffer)| post(link, buffer)).collect();
            pending.into_iter().try_for_each(|pending| D::finish(pending).map(|buffer| buffers.push(buffer)))
        },
        |buffers, iteration| {
            let arrivals = buffers.iter().enumerate().filter(|_| receives);
            arrivals.map(|(link, got)| D::read(got, |bytes| message(link, iteration).wrong_bytes(bytes))).sum()
        },
    )
}
