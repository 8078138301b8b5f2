//! The one control connection: JSON messages over TCP, which only holders of a key can read or write.
//!
//! The rendezvous, the scheduler, the data set's server, the doctor and the raw benchmark each define a [`Protocol`] and
//! its messages. This crate knows none of them, and never touches the data path.

mod connection;
mod server;
mod session;
#[cfg(test)]
mod tests;

use std::io;

pub use connection::Connection;
pub use server::{Client, ClientId, Server};
#[cfg(any(test, fuzzing))]
pub use session::exercise;

/// What a connection carries. The handshake covers the magic, so one protocol's messages cannot pass for another's.
pub struct Protocol {
    pub magic: [u8; 8],
    pub version: u8,
    /// The longest messages that a client and a server may send, in bytes.
    pub max_request: usize,
    pub max_reply: usize,
}

/// Why a connection is of no more use. Each message reads on from the peer's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot be reached ({0})")]
    Closed(#[from] io::Error),
    #[error("speaks another protocol; check the address")]
    Foreign,
    /// A server reports this only of a client that has proved the key.
    #[error("speaks version {theirs}, and this build speaks {ours}; run the same braid release")]
    Version { theirs: u8, ours: u8 },
    #[error("has a different key")]
    WrongKey,
    #[error("requires a key")]
    KeyRequired,
    #[error("has no key, so it cannot prove who it is")]
    Unkeyed,
}

impl Error {
    pub fn is_about_key(&self) -> bool {
        matches!(self, Self::WrongKey | Self::KeyRequired | Self::Unkeyed)
    }

    pub fn no_answer() -> Self {
        Self::Closed(io::Error::new(io::ErrorKind::TimedOut, "no answer"))
    }
}
