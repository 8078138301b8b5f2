//! Runs a host collective on copies of device buffers.

use std::ops::Range;

use braid::Region;
use braid_collective::{AbortHandle, Communicator};

use crate::copy::Copies;
use crate::device::Direction;
use crate::limits::{CHUNK, COLUMN_MIN};
use crate::{DeviceRegion, Error, Result};

/// Blocks start, and are cut, at multiples of this: a cache line, and whole elements of any type.
const ALIGNMENT: usize = 64;

/// One of the host collective's buffers: where its bytes come from before, and where they go after.
pub(super) struct Block<'a> {
    pub from: Option<&'a DeviceRegion>,
    pub to: Option<&'a DeviceRegion>,
}

impl<'a> Block<'a> {
    pub fn input(region: &'a DeviceRegion) -> Self {
        Self { from: Some(region), to: None }
    }

    pub fn output(region: &'a DeviceRegion) -> Self {
        Self { from: None, to: Some(region) }
    }

    fn region(&self) -> &DeviceRegion {
        self.from.or(self.to).expect("a block has at least one end")
    }
}

pub(super) trait Run: FnMut(&mut Communicator, &mut [&mut [u8]]) -> Outcome {}
impl<F: FnMut(&mut Communicator, &mut [&mut [u8]]) -> Outcome> Run for F {}

type Outcome = std::result::Result<(), braid_collective::Error>;

/// For a collective in which every rank knows each block's length, and so the number of chunks. `total` is the length
/// that the ranks compare.
pub(super) fn in_chunks(communicator: &mut Communicator, blocks: &[Block], total: usize, run: impl Run) -> Result<()> {
    let width = (CHUNK / blocks.len().max(1) / ALIGNMENT * ALIGNMENT).max(COLUMN_MIN);
    match blocks.iter().map(|block| block.region().len()).max().unwrap_or(0).div_ceil(width) {
        0 | 1 => whole(communicator, blocks, run),
        chunks => communicator.in_parts(total, |communicator| stage(communicator, blocks, width, chunks, run)),
    }
}

pub(super) fn whole(communicator: &mut Communicator, blocks: &[Block], run: impl Run) -> Result<()> {
    stage(communicator, blocks, usize::MAX, 1, run)
}

fn stage(
    communicator: &mut Communicator,
    blocks: &[Block],
    width: usize,
    chunks: usize,
    mut run: impl Run,
) -> Result<()> {
    let abort = communicator.abort_handle();
    let staging = Staging { blocks, width, chunks, abort: &abort };
    staging.check().and_then(|()| staging.run(&mut |host| run(communicator, host))).inspect_err(|error| {
        if !matches!(error, Error::Collective(_)) {
            abort.abort(&error.to_string());
        }
    })
}

/// A chunk is the same `width` bytes of each block, side by side in one host buffer.
struct Staging<'a> {
    blocks: &'a [Block<'a>],
    width: usize,
    chunks: usize,
    abort: &'a AbortHandle,
}

/// A block's part of a chunk.
struct Column {
    host: usize,
    device: Range<usize>,
}

impl Staging<'_> {
    fn check(&self) -> Result<()> {
        let mut ends = self.blocks.iter().filter_map(|block| Some((block.from?.len(), block.to?.len())));
        if let Some((input, output)) = ends.find(|(input, output)| input != output) {
            return Err(Error::Refused(format!(
                "the input has {input} bytes and its output {output}; make them equal"
            )));
        }
        // Such an output's early chunks would land on the input's later ones.
        let starts_inside = |to: &DeviceRegion| {
            let mut inputs = self.blocks.iter().filter_map(|block| block.from);
            !to.is_empty()
                && inputs.any(|from| (from.address() + 1..from.address() + from.len() as u64).contains(&to.address()))
        };
        if self.chunks > 1 && self.blocks.iter().filter_map(|block| block.to).any(starts_inside) {
            return Err(Error::Refused("an output starts in the middle of an input; give it memory of its own".into()));
        }
        Ok(())
    }

    fn run(&self, run: &mut dyn FnMut(&mut [&mut [u8]]) -> Outcome) -> Result<()> {
        let (mut coming, mut leaving) = (Some(self.fetch(0)?), None);
        for chunk in 0..self.chunks {
            let mut host = self.finish(coming.take().expect("the last round fetched it"))?;
            if chunk + 1 < self.chunks {
                coming = Some(self.fetch(chunk + 1)?);
            }
            run(&mut self.cut(chunk, &mut host))?;
            leaving.take().map(|copies| self.finish(copies)).transpose()?;
            leaving = Some(self.start(Direction::Up, chunk, host)?);
        }
        leaving.map(|copies| self.finish(copies)).transpose()?;
        Ok(())
    }

    fn columns(&self, chunk: usize) -> impl Iterator<Item = Column> {
        let (start, width) = (chunk * self.width, self.width);
        self.blocks.iter().scan(0, move |next, block| {
            let len = block.region().len();
            let column = Column { host: *next, device: start.min(len)..start.saturating_add(width).min(len) };
            *next += column.device.len().next_multiple_of(ALIGNMENT);
            Some(column)
        })
    }

    fn cut<'h>(&self, chunk: usize, mut host: &'h mut [u8]) -> Vec<&'h mut [u8]> {
        let cut = |column: Column| {
            let len = column.device.len();
            &mut host.split_off_mut(..len.next_multiple_of(ALIGNMENT)).expect("the buffer holds every column")[..len]
        };
        self.columns(chunk).map(cut).collect()
    }

    fn fetch(&self, chunk: usize) -> Result<Copies> {
        let len = self.columns(chunk).map(|column| column.device.len().next_multiple_of(ALIGNMENT)).sum();
        let host = self.blocks.first().map_or(Ok(Region::default()), |block| block.region().gpu().stage(len))?;
        self.start(Direction::Down, chunk, host)
    }

    fn start(&self, direction: Direction, chunk: usize, host: Region) -> Result<Copies> {
        let parts = self.blocks.iter().zip(self.columns(chunk)).filter_map(|(block, column)| {
            let region = if direction == Direction::Down { block.from } else { block.to };
            Some((column.host, region?.slice(column.device)))
        });
        let mut copies = Copies::new(direction, host, parts);
        if copies.is_direct() {
            copies.advance()?;
        } else {
            // The reserve must not stay lent while the collective waits for a peer.
            self.wait(&mut copies)?;
        }
        Ok(copies)
    }

    /// The caller's stream may take any time, so an abort ends the wait too.
    fn wait(&self, copies: &mut Copies) -> Result<()> {
        crate::device::wait_until(|| match copies.advance()? {
            true => Ok(true),
            false => self.abort.failure().map_or(Ok(false), |failure| Err(failure.into())),
        })
    }

    fn finish(&self, mut copies: Copies) -> Result<Region> {
        self.wait(&mut copies)?;
        copies.finish()
    }
}
