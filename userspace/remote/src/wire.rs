//! What agents tell each other, and the descriptors that their users pass on.
//!
//! A [`Request`] goes on channel 0, and names a channel of the initiator's for the rest: the list of [`Block`]s, a message for
//! each, and the target's empty receipt. The target refuses a batch by closing that channel.

use std::fmt;
use std::ops::Range;

use braid::Address;
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Result};

/// The most blocks in a batch.
pub const BLOCKS_MAX: usize = 1 << 20;
/// The most bytes in a notification.
pub const NOTIFICATION_MAX: usize = 4096;

const VERSION: u8 = 1;
pub(crate) const REQUESTS: u32 = 0;
/// Tags.
pub(crate) const LIST: u32 = 0;
pub(crate) const DATA: u32 = 1;
pub(crate) const RECEIPT: u32 = 2;

/// Names an agent, and gives no way to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub u64);

impl PeerId {
    pub fn of(address: &Address) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(address.to_string().as_bytes()) as u64)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The notification follows it.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Request {
    version: u8,
    pub writes: u8,
    /// Either end is in device memory.
    pub is_piped: u8,
    pub channel: U32,
    pub blocks: U32,
}

impl Request {
    pub fn new(writes: bool, is_piped: bool, channel: u32, blocks: usize) -> Self {
        Self {
            version: VERSION,
            writes: writes.into(),
            is_piped: is_piped.into(),
            channel: channel.into(),
            blocks: (blocks as u32).into(),
        }
    }

    pub fn parse(message: &[u8]) -> Option<(Self, &[u8])> {
        let is_sound = |(it, _): &(Self, _)| {
            it.version == VERSION && it.channel != REQUESTS && it.blocks.get() as usize <= BLOCKS_MAX
        };
        Self::read_from_prefix(message).ok().filter(is_sound)
    }
}

/// Bytes of a grant, counted from its start.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Block {
    pub key: U128,
    pub offset: U64,
    pub len: U64,
}

/// Bytes of a peer's memory, and the right to them. Whoever has it and the peer's address has that right.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Descriptor {
    version: u8,
    pub(crate) is_on_device: u8,
    peer: U64,
    pub(crate) block: Block,
}

impl Descriptor {
    pub(crate) fn new(peer: PeerId, key: u128, len: usize, is_on_device: bool) -> Self {
        let block = Block { key: key.into(), offset: 0.into(), len: (len as u64).into() };
        Self { version: VERSION, is_on_device: is_on_device.into(), peer: peer.0.into(), block }
    }

    pub fn peer(&self) -> PeerId {
        PeerId(self.peer.get())
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.block.len.get() as usize
    }

    /// A part of it. That restricts nobody: use a narrower grant for that.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let Range { start, end } = within(range, self.size())?;
        let (offset, len) = (self.block.offset.get().wrapping_add(start as u64).into(), ((end - start) as u64).into());
        Ok(Self { block: Block { offset, len, ..self.block }, ..*self })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.as_bytes().into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let descriptor = Self::read_from_bytes(bytes).ok().filter(|it| it.version == VERSION && it.is_on_device <= 1);
        descriptor.ok_or_else(|| Error::Invalid("these bytes are no descriptor of this release of braid".into()))
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Descriptor({} bytes of {})", self.size(), self.peer())
    }
}

pub(crate) fn within(range: Range<usize>, len: usize) -> Result<Range<usize>> {
    match range.start <= range.end && range.end <= len {
        true => Ok(range),
        false => Err(Error::Invalid(format!("bytes {range:?} are not within {len}"))),
    }
}
