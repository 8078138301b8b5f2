//! braid's protocol, as a state machine.
//!
//! A [`Transport`] takes packet headers and the time, and gives headers, byte ranges and its next deadline. It owns
//! reliability, matching, paths and congestion. It has no socket, clock or thread and never touches a payload, so the
//! engine, the tests and the simulator all drive the same code. `docs/internals/protocol.md` is the specification.
//!
//! This crate is internal: only what the `braid` crate re-exports is stable.
#![forbid(unsafe_code)]

mod address;
mod class;
mod connection;
mod division;
mod event;
mod ids;
mod key;
mod lane;
pub mod limits;
mod paths;
mod piece;
pub mod policy;
mod ranges;
mod report;
mod settings;
mod sockets;
mod time;
mod transport;
mod tuning;
pub mod wire;

pub use address::{Address, AddressError, Rail, public_name, socket_pass};
pub use class::Class;
pub use division::{Bond, Division};
pub use event::{Arrival, Carrier, Discard, Ecn, Event, Failure, Payload, Placement, Transmit};
pub use ids::{ConnectionId, OpId, PathId, Rank, SocketId, StashId, Stream};
pub use key::Key;
pub use report::{PathReport, PathState, PeerFailure, PeerReport, PeerState};
pub use settings::{BulkLink, Encryption, Settings};
pub use time::Instant;
pub use transport::{Traffic, Transport};
pub use wire::Target;
