//! One-sided reads and writes: a process moves bytes to and from a peer's registered memory, and the peer's program takes no part.
//!
//! It uses only the public APIs of `braid` and `braid-gpu`, so it runs on every link. A *batch* names its blocks in a request,
//! and the target's agent checks them all and then receives or sends each where it lies.
//!
//! ```
//! use braid::{Config, Endpoint, Region};
//! use braid_remote::{Access, Agent};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut config = Config::default();
//! config.ifname = Some("lo".into());
//! let (server, client) = (Agent::start(Endpoint::listen(&config)?)?, Agent::start(Endpoint::listen(&config)?)?);
//! let cache = server.register(Region::zeroed(4096)?);
//! let remote = cache.grant(1024..2048, Access::Write)?;
//!
//! // Between processes, pass the address and the descriptor by any means that only the peer can read.
//! client.connect(&server.address())?;
//! let source = client.register(Region::copy_of(b"keys and values")?);
//! client.write(&[(source.view(0..4)?, remote.slice(0..4)?), (source.view(9..15)?, remote.slice(512..518)?)], b"done")?.wait()?;
//!
//! assert_eq!(server.notifications(std::time::Duration::from_secs(60))[0].payload, b"done");
//! assert_eq!(cache.view(1536..1542)?.to_vec()?, b"values");
//! # Ok(())
//! # }
//! ```

mod agent;
mod batch;
mod memory;
mod peer;
mod wire;

pub use agent::{Agent, Notification};
pub use batch::Batch;
pub use memory::{Access, Memory, View};
pub use wire::{BLOCKS_MAX, Descriptor, NOTIFICATION_MAX, PeerId};

pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or a batch failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call makes no sense, or is past a limit. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The peer refused the batch or died, or a copy failed. Unless it was refused, some blocks may have moved.
    #[error("{0}")]
    Failed(String),
}

impl From<braid_gpu::Error> for Error {
    fn from(error: braid_gpu::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<braid::Error> for Error {
    fn from(error: braid::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
