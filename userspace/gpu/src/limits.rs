//! Sizes and times. None has been tuned on a GPU: each comes from the arithmetic beside it.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Where a pipe cuts a message. Both ends rely on it. PCIe 3 moves this much in 20 µs, which is several times what
/// starting a copy costs.
pub const SEGMENT: usize = 256 << 10;

/// The most that a send fetches from the device in one copy. More would only delay its first packet.
pub const RUN: usize = 4 * SEGMENT;

/// The bytes that one tag may have under way in one direction: 100 Gb/s for a third of a millisecond.
pub const WINDOW: usize = 16 * SEGMENT;

/// The least that a message counts for in a window, which so holds 64 small ones: twice NCCL's 32 requests.
pub const LOAD_MIN: usize = WINDOW / 64;

/// What a collective stages at a time. It takes milliseconds on the network, against tens of microseconds a ring step.
pub const CHUNK: usize = 8 << 20;

/// What one block of the kernel takes at a time: some tens of microseconds, against the few that a command costs.
pub const PIECE: usize = 128 << 10;

/// Between two looks at a kernel that has only to end.
pub const DRAIN_POLL: Duration = Duration::from_millis(1);

/// Pinned memory for each GPU's messages: fourteen windows.
pub const POOL_MIB_DEFAULT: usize = 64;
pub const POOL_MIB: RangeInclusive<usize> = 8..=16 << 10;

/// The part of the pool that is lent only to copies, which end whatever the peers do.
pub const RESERVE: usize = 4 << 20;

/// One copy through the reserve, and how many a transfer has at once: half of it, so that a second transfer gets a turn.
pub const BOUNCE: usize = 512 << 10;
pub const BOUNCES_AT_ONCE: usize = 4;

/// The part of the pool that is kept for the engine's own copies, each of one datagram.
pub const PACKET: usize = 64 << 10;

/// What a probe registers: one of the pages in which a GPU shows its memory to a NIC.
pub const PROBE: usize = 64 << 10;

/// A copy takes milliseconds. One that takes this long is queued behind something that will never end.
pub const COPY_LIMIT: Duration = Duration::from_secs(60);

/// How long a waiter leaves between two looks at a copy: about one segment's time.
pub const COPY_POLL: Duration = Duration::from_micros(20);
