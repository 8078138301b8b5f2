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
mod completion;
pub mod direct;
mod endpoint;
mod engine;
mod error;
mod group;
mod region;
mod transfer;

pub use braid_config::{Config, ConfigError};
pub use braid_counters::Stats;
pub use braid_link::{LinkChoice, LinkError, LinkKind};
pub use braid_observe::stats::{PathStats, PeerStats};
pub use braid_observe::{GroupLog, Recorder, Ticket};
pub use braid_proto::{Address, AddressError, Class, PathState, PeerFailure, PeerState, Rank, policy};
pub use braid_rdma::{Fabric as RdmaFabric, RdmaError, RdmaMode};
pub use braid_rendezvous::{Membership, RendezvousError};
pub use channel::{Channel, Connection};
pub use completion::{Completion, TransferError};
pub use endpoint::Endpoint;
pub use error::{Error, Presence, Result};
pub use group::Group;
pub use region::{Allocation, Region};
pub use transfer::{Transfer, wait_any};

/// The largest message that may be sent before its receive is posted.
pub const EAGER_MAX: usize = braid_proto::limits::EAGER_MAX as usize;
