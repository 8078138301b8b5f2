//! A multipath transport for distributed training on ordinary NICs.
//!
//! An [`Endpoint`] sprays reliable, tagged messages over every path to its peers, by AF_XDP where it may and by kernel
//! UDP elsewhere. A [`Group`] finds the endpoints of a job from rank, world and master. This crate owns memory, threads
//! and the clock; the protocol and the sockets are in crates below it.
//!
//! A buffer is a [`Region`]. Posting an operation moves the region into the engine and waiting moves it back, so it
//! cannot be read, written or freed while the network has it.
//!
//! ```
//! use braid::{Config, Endpoint, Region};
//!
//! # fn main() -> braid::Result<()> {
//! let mut config = Config::default();
//! config.ifname = Some("lo".into());
//! let (left, right) = (Endpoint::listen(&config)?, Endpoint::listen(&config)?);
//!
//! // Between processes, pass `address().to_string()` by any means, or let a `Group` do it.
//! let to_right = left.connect(&right.address())?.channel(0);
//! let to_left = right.connect(&left.address())?.channel(0);
//!
//! let tag = 7;
//! let receiving = to_left.recv(tag, Region::zeroed(1024)?);
//! let sending = to_right.send(tag, Region::copy_of(b"gradients")?);
//!
//! let received = receiving.wait()?;
//! assert_eq!(&received.region[..received.len], b"gradients");
//! sending.wait()?;
//! # Ok(())
//! # }
//! ```

mod channel;
mod config;
#[doc(hidden)]
pub mod direct;
mod endpoint;
mod engine;
mod error;
mod group;
#[doc(hidden)]
pub mod observe;
mod region;
mod rendezvous;
#[doc(hidden)]
pub mod sched;
mod stats;
mod transfer;

pub use braid_link::{LinkChoice, LinkError, LinkKind};
#[doc(hidden)]
pub use braid_proto::Traffic;
pub use braid_proto::{Address, AddressError, Class, PathState, PeerState, policy};
pub use braid_rdma::{RdmaError, RdmaMode};

pub use channel::{Channel, Connection};
pub use config::{Config, ConfigError};
pub use endpoint::Endpoint;
pub use error::{Error, PeerFailure, Presence, Result, TransferError};
pub use group::{Group, Membership, Rank};
pub use region::Region;
pub use rendezvous::RendezvousError;
#[cfg(fuzzing)]
pub use rendezvous::fuzz as fuzz_rendezvous;
#[doc(hidden)]
pub use rendezvous::sealed;
pub use stats::{PathStats, PeerStats, Stats};
pub use transfer::{Completion, Transfer, wait_any};
