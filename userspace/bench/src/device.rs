//! Where the timed buffers live: in the host's memory or in a GPU's.

use anyhow::Result;
use braid::{Channel, Group, Rank, Region, Transfer};
use braid_collective::Communicator;
use braid_gpu::{Buffer, DeviceRegion, Gpu, Pipe, Pump, Request, collective as on_gpu};

use super::op::Op;
use super::workload::{ROOT, Workload};

/// The channel and the tag of the messages that are timed.
const DATA_CHANNEL: u32 = 1;
const DATA: u32 = 0;

pub trait Device {
    /// The default stands in for one that is in flight.
    type Buffer: Default;
    type Link;
    type Pending;

    fn allocate(&self, len: usize) -> Result<Self::Buffer>;
    /// `fill` must write every byte.
    fn write(buffer: &mut Self::Buffer, fill: impl FnOnce(&mut [u8])) -> Result<()>;
    fn read<T>(buffer: &Self::Buffer, look: impl FnOnce(&[u8]) -> T) -> Result<T>;

    fn link(&self, group: &Group, peer: Rank) -> Result<Self::Link>;
    fn send(link: &Self::Link, buffer: Self::Buffer) -> Self::Pending;
    fn recv(link: &Self::Link, buffer: Self::Buffer) -> Self::Pending;
    fn finish(pending: Self::Pending) -> Result<Self::Buffer>;

    fn collective(
        on: &mut Communicator,
        work: &Workload,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    fn allocate_many(&self, count: usize, len: usize) -> Result<Vec<Self::Buffer>> {
        (0..count).map(|_| self.allocate(len)).collect()
    }
}

pub struct Host;

impl Device for Host {
    type Buffer = Region;
    type Link = Channel;
    type Pending = Transfer;

    fn allocate(&self, len: usize) -> Result<Region> {
        Ok(Region::zeroed(len)?)
    }

    fn write(buffer: &mut Region, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(buffer);
        Ok(())
    }

    fn read<T>(buffer: &Region, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(look(buffer))
    }

    fn link(&self, group: &Group, peer: Rank) -> Result<Channel> {
        Ok(group.connection(peer)?.channel(DATA_CHANNEL))
    }

    fn send(link: &Channel, buffer: Region) -> Transfer {
        link.send(DATA, buffer)
    }

    fn recv(link: &Channel, buffer: Region) -> Transfer {
        link.recv(DATA, buffer)
    }

    fn finish(pending: Transfer) -> Result<Region> {
        Ok(pending.wait()?.region)
    }

    fn collective(on: &mut Communicator, work: &Workload, input: &Region, output: &mut Region) -> Result<()> {
        let &Workload { data_type, reduce_op, world, .. } = work;
        let inputs = || (0..world).map(|rank| &input[rank * (input.len() / world)..][..input.len() / world]);
        Ok(match work.op {
            Op::Allreduce => on.all_reduce_in_place(output, data_type, reduce_op),
            Op::Reduce => on.reduce(output, data_type, reduce_op, ROOT),
            Op::Broadcast => on.broadcast(output, data_type, ROOT),
            Op::Allgather => on.all_gather_blocks(&mut blocks(output, world), data_type),
            Op::Reducescatter => on.reduce_scatter(&inputs().collect::<Vec<_>>(), output, data_type, reduce_op),
            Op::Alltoall => on.all_to_all_blocks(&inputs().collect::<Vec<_>>(), &mut blocks(output, world), data_type),
            Op::Gather => on.gather(input, &mut blocks(output, world), data_type, ROOT),
            Op::Scatter => on.scatter(&inputs().collect::<Vec<_>>(), output, data_type, ROOT),
            Op::Pingpong | Op::Stream | Op::Incast => unreachable!("these are no collectives"),
        }?)
    }
}

fn blocks(buffer: &mut [u8], count: usize) -> Vec<&mut [u8]> {
    let mut blocks: Vec<_> = buffer.chunks_mut((buffer.len() / count).max(1)).collect();
    blocks.resize_with(count, Default::default);
    blocks
}

pub struct Cuda {
    gpu: Gpu,
    pump: Pump,
}

impl Cuda {
    pub fn new(gpu: Gpu, group: &Group) -> Result<Self> {
        Ok(Self { gpu, pump: Pump::start(group.clone())? })
    }
}

fn at_home(buffer: &Option<DeviceRegion>) -> &DeviceRegion {
    buffer.as_ref().expect("the buffer is not in flight")
}

impl Device for Cuda {
    type Buffer = Option<DeviceRegion>;
    type Link = Pipe;
    type Pending = Request;

    fn allocate(&self, len: usize) -> Result<Self::Buffer> {
        Ok(Some(self.gpu.allocate(len)?))
    }

    fn write(buffer: &mut Self::Buffer, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut bytes = Region::zeroed(at_home(buffer).len())?;
        fill(&mut bytes);
        Ok(at_home(buffer).write(&bytes)?)
    }

    fn read<T>(buffer: &Self::Buffer, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(look(&at_home(buffer).read()?))
    }

    fn link(&self, group: &Group, peer: Rank) -> Result<Pipe> {
        Ok(self.pump.pipe(Host.link(group, peer)?))
    }

    fn send(link: &Pipe, buffer: Self::Buffer) -> Request {
        link.send(DATA, at_home(&buffer).clone())
    }

    fn recv(link: &Pipe, buffer: Self::Buffer) -> Request {
        link.recv(DATA, at_home(&buffer).clone())
    }

    fn finish(pending: Request) -> Result<Self::Buffer> {
        let Buffer::Device(region) = pending.wait()?.buffer else { unreachable!("it was posted from the device") };
        Ok(Some(region))
    }

    fn collective(
        on: &mut Communicator,
        work: &Workload,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        let (&Workload { data_type, reduce_op, world, rank, .. }, input, output) =
            (work, at_home(input), at_home(output));
        let roots = |buffer: &DeviceRegion| if rank == ROOT { buffer.blocks(world) } else { Ok(Vec::new()) };
        Ok(match work.op {
            Op::Allreduce => on_gpu::all_reduce(on, output, data_type, reduce_op),
            Op::Reduce => on_gpu::reduce(on, output, data_type, reduce_op, ROOT),
            Op::Broadcast => on_gpu::broadcast(on, output, data_type, ROOT),
            Op::Allgather => output.blocks(world).and_then(|all| on_gpu::all_gather(on, &all[rank.0], &all, data_type)),
            Op::Reducescatter => on_gpu::reduce_scatter(on, &input.blocks(world)?, output, data_type, reduce_op),
            Op::Alltoall => on_gpu::all_to_all(on, &input.blocks(world)?, &output.blocks(world)?, data_type),
            Op::Gather => on_gpu::gather(on, input, &roots(output)?, data_type, ROOT),
            Op::Scatter => on_gpu::scatter(on, &roots(input)?, output, data_type, ROOT),
            Op::Pingpong | Op::Stream | Op::Incast => unreachable!("these are no collectives"),
        }?)
    }
}
