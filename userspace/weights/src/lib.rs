//! Publishes versions of a model to subscribers that share no group with the trainer, and sends only what has changed.
//!
//! A version has one *part* for each publishing rank, and a part is cut into *pieces* that are known by their hashes. A
//! subscriber hashes what it has, and asks for the way from there to each new hash: some deltas, or the piece whole. So it
//! makes no difference whether it is new, behind or altered. The [`Tracker`] says which version is the newest, and the
//! publisher sends all but the first who asks for something on to those who asked before.
//!
//! This crate knows bytes, and leaves names, shapes and types to its caller, as each part's description.

mod fetch;
mod publisher;
mod relay;
mod store;
mod subscriber;
mod tracker;
mod wire;

pub use publisher::{Publisher, Tensor};
pub use subscriber::{Offer, Subscriber};
pub use tracker::Tracker;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. An update that fails has written nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments make no sense.
    #[error("{0}")]
    Invalid(String),
    /// An address is taken, a key is wrong, or the peer is something else.
    #[error("{0}")]
    Refused(String),
    /// The publisher has moved on, died or restarted. The next offer may do.
    #[error("{0}")]
    Stale(String),
    /// With what it was waiting for.
    #[error("{0}")]
    TimedOut(String),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Transport(#[from] braid::Error),
}

/// How long a call may take, and whether it should stop now.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub deadline: Option<std::time::Instant>,
    pub is_interrupted: &'a dyn Fn() -> bool,
}

impl Patience<'_> {
    fn check(&self, waiting_for: impl FnOnce() -> String) -> Result<()> {
        if (self.is_interrupted)() {
            return Err(Error::Interrupted);
        }
        self.deadline
            .filter(|&it| std::time::Instant::now() >= it)
            .map_or(Ok(()), |_| Err(Error::TimedOut(waiting_for())))
    }
}

/// Feeds `bytes` to everything that parses a peer's message.
pub fn fuzz(bytes: &[u8]) {
    let _ = (wire::Manifest::parse(bytes), wire::apply(&mut Default::default(), bytes, &mut [0; 4096]));
    braid_codec::fuzz(bytes);
}
