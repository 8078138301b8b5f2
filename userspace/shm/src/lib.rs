//! Shared-memory rings between braid's endpoints on one host.
//!
//! A ring carries datagrams one way, in order. Its writer makes it as a sealed memfd, which is no file in `/dev/shm`,
//! and hands it over an abstract Unix socket, which then serves as the doorbell and tells each side of the other's
//! death. So "one host" means one kernel and one network namespace, and a killed process leaves nothing behind.
//!
//! This crate knows nothing of the protocol, has no thread, and never blocks. Only processes of one user are connected.

mod incoming;
mod memory;
mod outgoing;
mod ring;
mod rings;
mod socket;

pub use ring::{CAPACITY, DATAGRAM_MAX};
pub use rings::{Counters, Ring, Rings};
