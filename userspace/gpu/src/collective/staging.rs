//! Runs a collective on device buffers a chunk at a time: on copies in pinned memory, or with the device's own arithmetic.

use std::ops::Range;

use braid::{EAGER_MAX, Region};
use braid_collective::accelerator::OnDevice;
use braid_collective::{Collective, Communicator, DataType, ReduceOp};

use crate::limits::CHUNK;
use crate::queue::{Queue, type_number};
use crate::{DeviceRegion, Error, Result};

/// Blocks start, and are cut, at multiples of this: a cache line, and whole elements of any type.
const ALIGNMENT: usize = 64;

/// One of the host collective's buffers: where its bytes come from before, and where they go after.
#[derive(Clone)]
pub(super) struct Block {
    pub from: Option<DeviceRegion>,
    pub to: Option<DeviceRegion>,
}

impl Block {
    fn region(&self) -> &DeviceRegion {
        self.from.as_ref().or(self.to.as_ref()).expect("a block has at least one end")
    }
}

/// A chunk is the same `width` bytes of each block, side by side in one host buffer.
pub(super) struct Staging<'a> {
    pub queue: &'a mut Queue,
    pub collective: Collective,
    pub data_type: DataType,
    /// The inputs, and then the outputs.
    pub blocks: Vec<Block>,
    pub inputs: usize,
    pub width: usize,
}

/// A block's part of a chunk.
struct Column {
    host: usize,
    start: usize,
    len: usize,
}

fn addresses(region: &DeviceRegion) -> Range<u64> {
    region.address()..region.address() + region.len() as u64
}

impl Staging<'_> {
    /// The width at which so many blocks make a chunk.
    pub fn width_of(blocks: usize) -> usize {
        CHUNK / blocks.max(1) / ALIGNMENT * ALIGNMENT
    }

    pub fn chunks(&self) -> usize {
        self.blocks.iter().map(|block| block.region().len().div_ceil(self.width)).max().unwrap_or(0).max(1)
    }

    pub fn run(mut self, communicator: &mut Communicator) -> Result<()> {
        self.check()?;
        if self.columns(0).last().is_some_and(|column| column.host + column.len > CHUNK) {
            return self.run_unpinned(communicator);
        }
        let (chunks, op) = (self.chunks(), self.op_for_device());
        // The next chunk comes down, and the last goes up, while the network has this one.
        let mut coming = None;
        for chunk in 0..chunks {
            if let Some(op) = op.filter(|_| self.size_of(chunk, communicator) > EAGER_MAX) {
                self.reduce(communicator, chunk, op)?;
                continue;
            }
            let fetched = coming.take().unwrap_or_else(|| self.copy(chunk, false));
            self.queue.wait(fetched)?;
            if chunk + 1 < chunks && op.is_none() {
                coming = Some(self.copy(chunk + 1, false));
            }
            let mut pinned = std::mem::take(&mut self.queue.pinned);
            let outcome = communicator
                .within(pinned.allocation(), |it| self.on_host(it, chunk, &mut pinned[chunk % 3 * CHUNK..]));
            self.queue.pinned = pinned;
            outcome?;
            self.copy(chunk, true);
        }
        self.queue.wait(self.queue.last())
    }

    fn check(&self) -> Result<()> {
        let mut ends =
            self.blocks.iter().filter_map(|block| Some((block.from.as_ref()?.len(), block.to.as_ref()?.len())));
        if let Some((input, output)) = ends.find(|(input, output)| input != output) {
            return Err(Error::Refused(format!(
                "the input has {input} bytes and its output {output}; make them equal"
            )));
        }
        // Such an output's early chunks would land on the input's later ones.
        let starts_inside = |to: &DeviceRegion| {
            let mut inputs = self.blocks.iter().filter_map(|block| block.from.as_ref());
            !to.is_empty()
                && inputs.any(|from| from.address() != to.address() && addresses(from).contains(&to.address()))
        };
        if self.chunks() > 1 && self.blocks.iter().filter_map(|block| block.to.as_ref()).any(starts_inside) {
            return Err(Error::Refused("an output starts in the middle of an input; give it memory of its own".into()));
        }
        Ok(())
    }

    /// The reduction, if the kernel can do it where the buffers lie. The other ranks need not say the same.
    fn op_for_device(&self) -> Option<ReduceOp> {
        let (Collective::AllReduce(op) | Collective::Reduce(op, _) | Collective::ReduceScatter(op)) = self.collective
        else {
            return None;
        };
        let (inputs, output) = (&self.blocks[..self.inputs], addresses(self.blocks.last()?.region()));
        let is_apart = |input: Range<u64>| input.is_empty() || input.end <= output.start || output.end <= input.start;
        let is_whole = |block: &Block| {
            (block.region().address() | block.region().len() as u64).is_multiple_of(self.data_type.size() as u64)
        };
        let is_known = matches!(op, ReduceOp::Sum | ReduceOp::Average | ReduceOp::PremultipliedSum(_));
        let fits = self.blocks.iter().all(is_whole) && inputs.iter().all(|input| is_apart(addresses(input.region())));
        type_number(self.data_type).filter(|_| is_known && fits).map(|_| op)
    }

    fn size_of(&self, chunk: usize, communicator: &Communicator) -> usize {
        let lens: Vec<_> = self.columns(chunk).map(|column| column.len).collect();
        let (inputs, outputs) = lens.split_at(self.inputs);
        self.collective.size(communicator.group().rank(), inputs.iter().copied(), outputs.iter().sum())
    }

    fn columns(&self, chunk: usize) -> impl Iterator<Item = Column> {
        self.blocks.iter().scan(0, move |next, block| {
            let start = (chunk * self.width).min(block.region().len());
            let column = Column { host: *next, start, len: self.width.min(block.region().len() - start) };
            *next += column.len.next_multiple_of(ALIGNMENT);
            Some(column)
        })
    }

    /// Starts the chunk's copies between the device and its third of the pinned memory, and returns the last one's number.
    fn copy(&mut self, chunk: usize, is_up: bool) -> u64 {
        let pinned = self.queue.pinned.as_mut_ptr() as u64 + (chunk % 3 * CHUNK) as u64;
        let columns: Vec<_> = self.columns(chunk).collect();
        for (block, Column { host, start, len }) in self.blocks.iter().zip(columns) {
            let Some(region) = (if is_up { &block.to } else { &block.from }) else { continue };
            let (host, device) = (pinned + host as u64, region.address() + start as u64);
            _ = if is_up { self.queue.copy(device, host, len) } else { self.queue.copy(host, device, len) };
        }
        self.queue.last()
    }

    fn on_host(&self, communicator: &mut Communicator, chunk: usize, mut host: &mut [u8]) -> Result<()> {
        let cut = |Column { len, .. }| {
            &mut host.split_off_mut(..len.next_multiple_of(ALIGNMENT)).expect("it holds every column")[..len]
        };
        let mut buffers: Vec<_> = self.columns(chunk).map(cut).collect();
        let (inputs, outputs) = buffers.split_at_mut(self.inputs);
        let inputs: Vec<_> = inputs.iter().map(|input| &**input).collect();
        Ok(communicator.perform(self.collective, self.data_type, &inputs, outputs)?)
    }

    /// For a collective that cannot be cut, and is larger than a chunk.
    fn run_unpinned(self, communicator: &mut Communicator) -> Result<()> {
        let columns: Vec<_> = self.columns(0).collect();
        let mut host = Region::zeroed(columns.iter().map(|column| column.len.next_multiple_of(ALIGNMENT)).sum())?;
        for (from, column) in
            self.blocks.iter().zip(&columns).filter_map(|(block, it)| Some((block.from.as_ref()?, it)))
        {
            self.queue.download(&mut host[column.host..][..column.len], from.address())?;
        }
        self.on_host(communicator, 0, &mut host)?;
        for (to, column) in self.blocks.iter().zip(&columns).filter_map(|(block, it)| Some((block.to.as_ref()?, it))) {
            self.queue.upload(to.address(), &host[column.host..][..column.len])?;
        }
        Ok(())
    }

    fn reduce(&mut self, communicator: &mut Communicator, chunk: usize, op: ReduceOp) -> Result<()> {
        let (workspace, columns) = (self.queue.workspace.address(), self.columns(chunk).collect::<Vec<_>>());
        let mut buffers = Vec::new();
        for (block, Column { host, start, len }) in self.blocks.iter().zip(columns) {
            let mut at = block.region().address() + start as u64;
            if let (ReduceOp::PremultipliedSum(factor), Some(_)) = (op, &block.from) {
                // What is only read is multiplied into a copy.
                let to = if block.to.is_some() { at } else { workspace + host as u64 };
                self.queue.scale(to, at..at + len as u64, self.data_type, factor.get());
                at = to;
            }
            buffers.push(at..at + len as u64);
        }
        self.queue.wait(self.queue.last())?;
        let (output, scratch) =
            (buffers.pop().unwrap_or_default(), workspace + CHUNK as u64..workspace + 3 * CHUNK as u64);
        let mut host = std::mem::take(&mut self.queue.pinned);
        let device = OnDevice { accelerator: self.queue, inputs: &buffers, output, scratch, host: &mut host };
        let outcome = communicator.perform_on(self.collective, self.data_type, device);
        self.queue.pinned = host;
        Ok(outcome?)
    }
}
