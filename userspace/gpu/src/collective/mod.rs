//! Collectives on device memory, which block. Each is the [`Communicator`]'s call of the same meaning, with its checks.
//!
//! The GPU computes sums and averages of floats of over 64 KiB, to the bits that the host would. Above 8 MiB, all but
//! [`all_to_all`], [`gather`] and [`scatter`] go in chunks. Then every rank must be using device memory: one that passes
//! host memory to the communicator makes it a mismatch.
//!
//! A failure, of the GPU too, fails the communicator on every rank.

mod staging;

use std::slice;

use braid::Rank;
use braid_collective::{AbortHandle, Collective, Communicator, DataType, ReduceOp};

use self::staging::{Block, Staging};
use crate::device::wait_until;
use crate::queue::Queue;
use crate::{DeviceRegion, Error, Result};

/// Replaces each element with its reduction over all ranks.
pub fn all_reduce(
    communicator: &mut Communicator,
    buffer: &DeviceRegion,
    data_type: DataType,
    op: ReduceOp,
) -> Result<()> {
    run(communicator, Collective::AllReduce(op), data_type, &[], slice::from_ref(buffer))
}

/// Replaces each of the root's elements with its reduction over all ranks.
pub fn reduce(
    communicator: &mut Communicator,
    buffer: &DeviceRegion,
    data_type: DataType,
    op: ReduceOp,
    root: Rank,
) -> Result<()> {
    run(communicator, Collective::Reduce(op, root), data_type, &[], slice::from_ref(buffer))
}

/// Copies the root's buffer to every other rank's.
pub fn broadcast(
    communicator: &mut Communicator,
    buffer: &DeviceRegion,
    data_type: DataType,
    root: Rank,
) -> Result<()> {
    run(communicator, Collective::Broadcast(root), data_type, &[], slice::from_ref(buffer))
}

/// Copies rank `i`'s input to every rank's output `i`. Lengths may differ by rank, and the input may be that output.
pub fn all_gather(
    communicator: &mut Communicator,
    input: &DeviceRegion,
    outputs: &[DeviceRegion],
    data_type: DataType,
) -> Result<()> {
    run(communicator, Collective::AllGather, data_type, slice::from_ref(input), outputs)
}

/// Gives rank `i` the reduction of every rank's input `i`. Lengths may differ by rank, and the output may be that input.
pub fn reduce_scatter(
    communicator: &mut Communicator,
    inputs: &[DeviceRegion],
    output: &DeviceRegion,
    data_type: DataType,
    op: ReduceOp,
) -> Result<()> {
    run(communicator, Collective::ReduceScatter(op), data_type, inputs, slice::from_ref(output))
}

/// Copies rank `i`'s input `j` to rank `j`'s output `i`. Lengths may differ by pair.
pub fn all_to_all(
    communicator: &mut Communicator,
    inputs: &[DeviceRegion],
    outputs: &[DeviceRegion],
    data_type: DataType,
) -> Result<()> {
    run(communicator, Collective::AllToAll, data_type, inputs, outputs)
}

/// Copies rank `i`'s input to the root's output `i`. Other ranks give no outputs.
pub fn gather(
    communicator: &mut Communicator,
    input: &DeviceRegion,
    outputs: &[DeviceRegion],
    data_type: DataType,
    root: Rank,
) -> Result<()> {
    run(communicator, Collective::Gather(root), data_type, slice::from_ref(input), outputs)
}

/// Copies the root's input `i` to rank `i`'s output. Other ranks give no inputs.
pub fn scatter(
    communicator: &mut Communicator,
    inputs: &[DeviceRegion],
    output: &DeviceRegion,
    data_type: DataType,
    root: Rank,
) -> Result<()> {
    run(communicator, Collective::Scatter(root), data_type, inputs, slice::from_ref(output))
}

/// Ends a wait for the work before the kernel, which may take any time.
pub(crate) fn ensure_open(abort: &AbortHandle) -> Result<()> {
    abort.heed_interrupt();
    abort.failure().map_or(Ok(()), |failure| Err(failure.into()))
}

fn run(
    communicator: &mut Communicator,
    collective: Collective,
    data_type: DataType,
    inputs: &[DeviceRegion],
    outputs: &[DeviceRegion],
) -> Result<()> {
    let (abort, regions) = (communicator.abort_handle(), || inputs.iter().chain(outputs));
    let mut attempt = || {
        let gpu = regions().next().ok_or_else(|| Error::Refused("no buffer was given".into()))?.gpu();
        for region in regions() {
            wait_until(|| ensure_open(&abort).and_then(|()| region.is_ready()))?;
        }
        let mut queue = Queue::take(gpu)?;
        let outcome = perform(&mut queue, communicator, collective, data_type, inputs, outputs);
        let outcome = outcome.and(queue.wait(queue.last()));
        queue.give_back();
        outcome
    };
    attempt().inspect_err(|error| abort.abort(&error.to_string()))
}

pub(crate) fn perform(
    queue: &mut Queue,
    communicator: &mut Communicator,
    collective: Collective,
    data_type: DataType,
    inputs: &[DeviceRegion],
    outputs: &[DeviceRegion],
) -> Result<()> {
    let (rank, gpu) = (communicator.group().rank(), queue.workspace.gpu().ordinal());
    if inputs.iter().chain(outputs).any(|region| region.gpu().ordinal() != gpu) {
        return Err(Error::Refused("the buffers of a collective must be on one GPU".into()));
    }
    let total =
        collective.size(rank, inputs.iter().map(DeviceRegion::len), outputs.iter().map(DeviceRegion::len).sum());
    let mut blocks: Vec<_> = inputs.iter().map(|input| Block { from: Some(input.clone()), to: None }).collect();
    let mut results: Vec<_> = outputs.iter().map(|output| Block { from: None, to: Some(output.clone()) }).collect();
    match (collective, &mut results[..]) {
        (Collective::AllReduce(_), [buffer]) => buffer.from = buffer.to.clone(),
        (Collective::Reduce(_, root), [buffer]) => {
            buffer.from = if root == rank { buffer.to.clone() } else { buffer.to.take() }
        }
        (Collective::Broadcast(root), [buffer]) if root == rank => buffer.from = buffer.to.take(),
        (Collective::AllGather, all) if rank.0 < all.len() => {
            all[rank.0].from = blocks.pop().map_or(all[rank.0].to.clone(), |own| own.from)
        }
        // As on the host, an empty input for this rank says that the output holds it already.
        (Collective::ReduceScatter(_) | Collective::Scatter(_), [result]) if rank.0 < inputs.len() => {
            let (own, output) = (&inputs[rank.0], &outputs[0]);
            if own.is_empty() || (own.address(), own.len()) == (output.address(), output.len()) {
                (blocks[rank.0].from, result.from) = (Some(own.slice(0..0)), result.to.clone());
            }
        }
        _ => {}
    }
    let inputs = blocks.len();
    blocks.append(&mut results);
    // Only the others have lengths that every rank knows, and so a number of chunks.
    let is_whole = matches!(collective, Collective::AllToAll | Collective::Gather(_) | Collective::Scatter(_));
    let width = if is_whole { usize::MAX } else { Staging::width_of(blocks.len()) };
    let staging = Staging { queue, collective, data_type, blocks, inputs, width };
    if staging.chunks() == 1 { staging.run(communicator) } else { communicator.in_parts(total, |it| staging.run(it)) }
}
