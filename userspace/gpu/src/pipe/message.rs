//! What sends and receives share: the caller's memory, the outcome, and the three tags that carry a message.
//!
//! A message's first segment, its *head*, goes on the caller's tag; a message shorter than a segment is only that. Any
//! other is announced by a *header*, and its further segments, the *body*, follow in order on a third tag. So a
//! receiver posts heads ahead without knowing any length, and a body once it has the header.

use std::mem;
use std::sync::{Arc, Mutex};

use braid::{Channel, Region};
use braid_fork::lock;

use super::{Buffer, Done};
use crate::direct::Keys;
use crate::limits::LOAD_MIN;
use crate::{DeviceRegion, Error, Result};

pub(super) const TAGS: u32 = 1 << 30;
pub(super) const HEADERS: u32 = TAGS;
pub(super) const BODIES: u32 = 2 * TAGS;

pub(super) type Outcome = Arc<Mutex<Option<Result<Done>>>>;

/// What `len` bytes count for in a window.
pub(super) fn load_of(len: usize) -> usize {
    len.max(LOAD_MIN)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// Counts all the messages of the tag, short ones too.
    pub number: u64,
    pub len: u64,
}

impl Header {
    pub const LEN: usize = 16;

    pub fn encode(self) -> [u8; Self::LEN] {
        (u128::from(self.len) << 64 | u128::from(self.number)).to_le_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_le_bytes(bytes.try_into().ok()?);
        Some(Self { number: both as u64, len: (both >> 64) as u64 })
    }
}

pub(super) struct Message {
    /// `None` for host memory.
    pub device: Option<DeviceRegion>,
    /// The host memory that has not been posted, and the parts that are back, by offset.
    rest: Region,
    back: Vec<(usize, Region)>,
    /// The length of the caller's buffer.
    pub size: usize,
    error: Option<Error>,
    outcome: Outcome,
}

impl Message {
    pub fn new(buffer: Buffer, outcome: Outcome) -> Self {
        let (size, device, rest) = match buffer {
            Buffer::Host(region) => (region.len(), None, region),
            Buffer::Device(region) => (region.len(), Some(region), Region::default()),
        };
        Self { device, rest, back: Vec::new(), size, error: None, outcome }
    }

    /// Where the next `len` bytes are to be on the host: the caller's own memory, or a buffer of the pool.
    ///
    /// An empty pool makes the message wait, unless it is `first` in its window. Then it takes ordinary memory, since
    /// the pool may be held by transfers whose peers are waiting for this one.
    pub fn host_memory(&mut self, len: usize, first: bool) -> Result<Option<Region>> {
        match &self.device {
            Some(device) if first => device.gpu().stage(len).map(Some),
            Some(device) => Ok(device.gpu().0.pool.take(len)),
            None => {
                let rest = self.rest.split_off(len);
                Ok(Some(mem::replace(&mut self.rest, rest)))
            }
        }
    }

    /// The keys with which the NIC itself can move a segment of `len` bytes. RDMA comes and goes, so ask each time.
    pub fn keys(&self, channel: &Channel, len: usize) -> Option<Keys> {
        let device = self.device.as_ref().filter(|device| len > 0 && device.gpu().check().is_ok())?;
        braid::direct::is_placing(channel).then(|| device.whole().keys(channel, device.address()))?
    }

    /// Whether the caller's stream has got far enough for the memory to be touched.
    pub fn is_ready(&self) -> Result<bool> {
        self.device.as_ref().map_or(Ok(true), DeviceRegion::is_ready)
    }

    pub fn give_back(&mut self, offset: usize, region: Region) {
        if self.device.is_none() {
            self.back.push((offset, region));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// Keeps the first error.
    pub fn note(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Closes the channel at once, since with segments missing the later messages would meet the wrong receives.
    pub fn fail(&mut self, channel: &Channel, error: Error) {
        // A channel that is over already may still hold whole messages for earlier receives.
        if !matches!(error, Error::Transport(braid::Error::Peer { .. } | braid::Error::ChannelClosed(_))) {
            channel.close(&error.to_string());
        }
        self.note(error);
    }

    /// Call it once neither the network nor the device has any part.
    pub fn finish(mut self, len: usize) {
        self.back.sort_unstable_by_key(|&(offset, _)| offset);
        let parts = self.back.into_iter().map(|(_, part)| part).chain([self.rest]);
        let rejoin = || {
            let join = |mut whole: Region, part| whole.unsplit(part).map(|()| whole).expect("every part is back");
            Buffer::Host(parts.fold(Region::default(), join))
        };
        let outcome = match self.error {
            Some(error) => {
                // The caller may free its memory on seeing the outcome, so the owner goes first.
                drop((rejoin, self.device));
                Err(error)
            }
            None => Ok(Done { buffer: self.device.map_or_else(rejoin, Buffer::Device), len }),
        };
        *lock(&self.outcome) = Some(outcome);
    }
}
