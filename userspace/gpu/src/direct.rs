//! GPUDirect: device memory that a NIC reads and writes itself.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use braid::direct::{self, DeviceMemory, Registered};
use braid::{Channel, Endpoint, Transfer};
use braid_fork::lock;

use crate::device::wait_until;
use crate::device::{Direction, DmaBuf};
use crate::limits::PACKET;
use crate::{Gpu, Result};

/// The memory that a region and all its clones and slices were made from.
pub(crate) struct Whole {
    /// A channel of each endpoint that was asked, and its keys or `None` for a refusal. Dropped before the memory.
    registrations: Mutex<Vec<(Channel, Option<Registered>)>>,
    extent: Extent,
}

#[derive(Clone)]
struct Extent {
    gpu: Gpu,
    addresses: Range<u64>,
    _owner: Arc<dyn Send + Sync>,
}

/// What the engine is given.
struct Exposed {
    extent: Extent,
    dmabuf: Option<DmaBuf>,
}

/// The keys to one region.
pub(crate) struct Keys {
    registered: Registered,
    /// The region's offset in what was registered.
    start: usize,
}

impl Whole {
    pub fn new(gpu: Gpu, addresses: Range<u64>, owner: Arc<dyn Send + Sync>) -> Self {
        Self { registrations: Mutex::default(), extent: Extent { gpu, addresses, _owner: owner } }
    }

    /// Keys for the region that starts at `address`. An endpoint is asked only once.
    pub fn keys(&self, channel: &Channel, address: u64) -> Option<Keys> {
        let mut registrations = lock(&self.registrations);
        let at = registrations.iter().position(|(asked, _)| direct::share_keys(asked, channel)).unwrap_or_else(|| {
            registrations.push((channel.clone(), self.register(channel).inspect_err(|why| self.warn(why)).ok()));
            registrations.len() - 1
        });
        Some(Keys { registered: registrations[at].1.clone()?, start: (address - self.extent.addresses.start) as usize })
    }

    pub fn probe(&self, endpoint: &Endpoint) -> Result<()> {
        Ok(direct::probe(endpoint, &self.expose()?)?)
    }

    fn expose(&self) -> Result<Exposed> {
        let extent = self.extent.clone();
        Ok(Exposed { dmabuf: extent.gpu.0.device.expose(extent.addresses.clone())?, extent })
    }

    /// The NIC's driver holds the dma-buf from then on, so its descriptor is closed: NCCL registers by the hundred.
    fn register(&self, channel: &Channel) -> Result<Registered> {
        let registered = direct::register(channel, Arc::new(self.expose()?))?;
        Ok(registered.through(Arc::new(Exposed { extent: self.extent.clone(), dmabuf: None })))
    }

    fn warn(&self, why: &crate::Error) {
        let gpu = &self.extent.gpu;
        if !gpu.0.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "gpu {}: the NIC cannot reach some of its memory, which goes through pinned buffers instead: {why}. \
                 GPUDirect needs NVIDIA's open kernel module on Linux 5.12 or later, or `modprobe nvidia-peermem`",
                gpu.ordinal()
            );
        }
    }
}

impl Keys {
    pub fn send(&self, channel: &Channel, tag: u32, offset: usize, len: usize) -> Transfer {
        self.registered.send(channel, tag, self.start + offset..self.start + offset + len)
    }

    pub fn recv(&self, channel: &Channel, tag: u32, offset: usize, len: usize) -> Transfer {
        self.registered.recv(channel, tag, self.start + offset..self.start + offset + len)
    }
}

impl Extent {
    /// Copies through a buffer that is kept for this. The reserve might be lent to a pipe that waits for the engine.
    fn copy(&self, direction: Direction, pinned: &mut [u8], offset: usize) -> std::result::Result<(), String> {
        let (gpu, len) = (&self.gpu, pinned.len());
        let address = self.addresses.start + offset as u64;
        assert!(address + len as u64 <= self.addresses.end);
        let outcome = gpu.check().and_then(|()| {
            // SAFETY: both ends are borrowed until the copy has ended, or else the GPU is never used again.
            let event = unsafe { gpu.0.device.copy(direction, NonNull::from(pinned).cast(), address, len) }?;
            let began = Instant::now();
            wait_until(|| match event.is_reached()? {
                false if began.elapsed() >= gpu.0.device.patience() => Err(gpu.give_up()),
                reached => Ok(reached),
            })
        });
        outcome.map_err(|error| error.to_string())
    }
}

// SAFETY: the addresses are those of a `DeviceRegion`, and its owner is held here.
unsafe impl DeviceMemory for Exposed {
    fn addresses(&self) -> Range<u64> {
        self.extent.addresses.clone()
    }

    fn dmabuf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.dmabuf.as_ref().map(|dmabuf| (dmabuf.descriptor.as_fd(), dmabuf.offset))
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> std::result::Result<(), String> {
        let mut pinned = lock(&self.extent.gpu.0.packet);
        for (piece, offset) in into.chunks_mut(PACKET).zip((offset..).step_by(PACKET)) {
            self.extent.copy(Direction::Down, &mut pinned[..piece.len()], offset)?;
            piece.copy_from_slice(&pinned[..piece.len()]);
        }
        Ok(())
    }

    /// A kernel may be watching, and the engine's pieces begin on a line.
    fn write(&self, offset: usize, bytes: &[u8]) -> std::result::Result<(), String> {
        let mut pinned = lock(&self.extent.gpu.0.packet);
        for (piece, offset) in bytes.chunks(PACKET).zip((offset..).step_by(PACKET)) {
            pinned[..piece.len()].copy_from_slice(piece);
            self.extent.copy(Direction::UpFlagsLast, &mut pinned[..piece.len()], offset)?;
        }
        Ok(())
    }
}
