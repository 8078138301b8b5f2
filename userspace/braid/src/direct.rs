//! Sending from and receiving into a GPU's memory with the NIC alone (GPUDirect). `braid-gpu` does this for CUDA.

use std::ops::Range;

use std::sync::Arc;

use braid_rdma::Registration;

pub use crate::engine::DeviceMemory;
use crate::engine::{Action, Lease};
use crate::{Channel, Endpoint, Region, Result, Transfer};

/// Device memory that one endpoint's NIC can reach.
#[derive(Clone)]
pub struct Registered {
    /// Dropped before the memory.
    keys: Registration,
    memory: Arc<dyn DeviceMemory>,
}

/// Registers `memory` with the endpoint of `channel`, for use on any of its channels. An error says why the NIC cannot
/// reach it.
pub fn register(channel: &Channel, memory: Arc<dyn DeviceMemory>) -> Result<Registered> {
    let keys = channel.driver().with_engine(|engine| engine.register_device(&*memory))??;
    Ok(Registered { memory, keys })
}

/// Registers `memory` and lets it go again, to learn before there is any peer whether the NIC can reach it.
pub fn probe(endpoint: &Endpoint, memory: &dyn DeviceMemory) -> Result<()> {
    endpoint.driver().with_engine(|engine| engine.register_device(memory))?.map(drop)
}

/// Whether what is registered for one of these channels is known to serve the other.
pub fn share_keys(one: &Channel, other: &Channel) -> bool {
    std::ptr::eq(one.driver(), other.driver())
}

/// Whether the NIC places messages on this channel at present, so that a direct transfer would be fast.
pub fn is_placing(channel: &Channel) -> bool {
    channel.driver().with_engine(|engine| engine.is_placing(channel.connection_id())).unwrap_or(false)
}

/// Like [`Channel::send`], for a peer that may receive into a GPU. Even a small message then waits for its receive, so that
/// the NIC can write it there.
pub fn send(channel: &Channel, tag: u32, region: Region) -> Transfer {
    channel.post(tag, region, Action::Send, |operation| operation.is_direct = true)
}

impl Registered {
    /// Holds the same memory by another handle, such as one that does not keep its dma-buf open.
    ///
    /// # Panics
    /// If it has other addresses.
    pub fn through(self, memory: Arc<dyn DeviceMemory>) -> Self {
        assert_eq!(memory.addresses(), self.memory.addresses());
        Self { keys: self.keys, memory }
    }

    /// Sends these bytes of the memory, as [`Channel::send`] does. The peer may receive them into any kind of memory.
    ///
    /// # Panics
    /// If `part` is not within the memory.
    pub fn send(&self, channel: &Channel, tag: u32, part: Range<usize>) -> Transfer {
        self.post(channel, tag, part, Action::Send)
    }

    /// Receives into them. The GPU may not see the bytes until its GPUDirect writes have been flushed.
    pub fn recv(&self, channel: &Channel, tag: u32, part: Range<usize>) -> Transfer {
        self.post(channel, tag, part, Action::Copy)
    }

    fn post(&self, channel: &Channel, tag: u32, part: Range<usize>, action: Action) -> Transfer {
        let whole = self.memory.addresses();
        assert!(part.start <= part.end && part.end as u64 <= whole.end - whole.start, "{part:?} is outside the memory");
        let lease = Lease::of_device(self.keys.clone(), self.memory.clone(), part);
        channel.post(tag, Region::default(), action, |it| (it.lease, it.is_direct) = (Some(Box::new(lease)), true))
    }
}
