//! The limit of a link between two ranks: datagrams with no protocol, checksum or retransmission, busy-polling.
//!
//! `braid bench --raw` and `braid-peers raw-xdp` both run this. It may not touch braid's protocol or engine, so that no
//! change to them can move the limit.

mod control;
mod link;
mod pair;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_link::LinkConfig;
use nix::time::ClockId;

pub use control::{Control, other_job};
pub use link::Routed;
pub use pair::Pair;

/// Between tries to reach the other rank, and for datagrams that are under way to land.
pub const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Pingpong,
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub bytes: usize,
    pub iters: usize,
    pub warmup: usize,
}

/// One rank's place in a pair.
#[derive(Clone, Copy)]
pub struct Member {
    pub rank: usize,
    pub master: SocketAddr,
    pub join_timeout: Duration,
    pub peer_timeout: Duration,
}

/// What both ranks know of a case once it has run.
pub struct Outcome {
    /// One for each timed iteration.
    pub times: Vec<Duration>,
    /// Datagrams that differed from what was sent, warm-up included.
    pub wrong: u64,
    /// Of the bytes that the ranks received, the share that came by AF_XDP.
    pub xdp_share: f64,
    /// Packets that came by AF_XDP.
    pub steered_packets: u64,
    /// How many cores the two ranks kept busy.
    pub cores: f64,
}

/// A way to move datagrams to and from the other rank.
pub trait Wire: Sized {
    fn join(config: &LinkConfig, control: &mut Control, timeout: Duration) -> Result<Self>;
    /// The largest datagram, and the bytes that can wait unread.
    fn limits(&self) -> (usize, usize);
    /// Queues `len` bytes, which `write` fills in, unless there is no room.
    fn try_queue(&mut self, len: usize, path: u8, write: impl FnOnce(&mut [u8])) -> bool;
    fn flush(&mut self) -> Result<()>;
    fn has_unsent(&self) -> bool;
    /// Hands `each` a batch of payloads, and whether they came by AF_XDP.
    fn receive(&mut self, now: Instant, thorough: bool, each: impl FnMut(&[u8], bool)) -> Result<usize>;
}

/// What all of this process's threads have used, in user space and in the kernel.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().expect("Linux has this clock").into()
}
