//! Moves files from the host that has them to the local disks of a job's hosts.
//!
//! [`broadcast`] copies a file or a tree from rank 0 to every other rank. A [`Dataset`] fetches files and ranges from
//! a [`Server`] as they are needed. This crate owns the files, their names and the messages about them. It uses only
//! the public APIs of `braid` and `braid-collective`.

mod broadcast;
mod dataset;
mod digest;
mod error;
mod name;
mod source;
#[cfg(test)]
mod testing;
mod waker;
mod walk;
mod wire;

pub use broadcast::{Progress, Receipt, Summary, broadcast};
pub use dataset::{CacheStats, Dataset, Interrupt, LocalFile, Server, ServerStats, config_beside};
pub use error::{Error, Result};

/// Feeds `bytes` to everything that parses a binary message from a peer.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let _ = broadcast::Decoder::default().decode(bytes);
    dataset::message::exercise(bytes);
}
