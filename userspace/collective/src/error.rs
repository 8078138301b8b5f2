//! Why a collective failed.

use std::fmt;
use std::time::Duration;

use braid::{PeerFailure, Rank, Region};

pub(crate) const SAME_CALLS: &str =
    "every rank must call the same collectives, in the same order, with the same lengths and types";
pub(crate) const SAME_ORIGINS: &str =
    "every rank must attach the same callbacks at the same points, to futures of braid's own operations";

/// Why a call failed. The communicator is closed by then, so every other rank fails too and repeats this cause.
///
/// Ranks are named by their numbers in the whole job.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A peer died or gave up, or the link failed.
    #[error(transparent)]
    Transport(#[from] braid::Error),
    /// A message was not the length of the buffer that was given for it.
    #[error("rank {peer} sent {received} bytes where {expected} were expected; both ends must give the same length")]
    UnexpectedLength { peer: Rank, expected: usize, received: usize },
    #[error("a buffer of {len} bytes does not divide into {parts}; make it a multiple of {multiple} bytes")]
    Indivisible { len: usize, multiple: usize, parts: &'static str },
    #[error("the source has {source_len} bytes and the destination {destination_len}; make them equal")]
    UnequalBuffers { source_len: usize, destination_len: usize },
    /// Two ranks made different calls. The text shows both.
    #[error("{0}")]
    Mismatch(String),
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// `missing` never made the call, and `silent` made it and then stopped answering. Both are empty if the data was
    /// only too slow.
    #[error("{call} timed out after {timeout:.1?}: {}", Absence { missing, silent })]
    #[non_exhaustive]
    TimedOut { call: String, timeout: Duration, missing: Vec<Rank>, silent: Vec<Rank> },
    /// The hook given to [`Communicator::set_interrupt`](crate::Communicator::set_interrupt) asked to stop.
    #[error("the wait was interrupted")]
    Interrupted,
    /// This rank aborted the communicator, with this cause.
    #[error("{0}")]
    Aborted(String),
}

impl Error {
    pub(crate) fn cut_short() -> Self {
        Self::Aborted("a collective was cut short by a panic".into())
    }

    /// News that is already second-hand goes on unchanged. A preamble from each rank that passed it on would push the
    /// first cause out of the few hundred bytes that a close carries.
    pub(crate) fn cause_for_peers(&self, own: Rank) -> String {
        match self {
            Self::Transport(braid::Error::Peer {
                failure: PeerFailure::Aborted(cause) | PeerFailure::ChannelClosed(cause),
                ..
            }) if cause.starts_with("rank ") => cause.clone(),
            Self::Transport(braid::Error::Peer { .. }) | Self::Mismatch(_) => self.to_string(),
            _ => format!("rank {own} failed: {self}"),
        }
    }
}

/// Whether the peer left in good order, having finished all that it meant to do.
pub(crate) fn is_orderly_close(error: &braid::Error) -> bool {
    match error {
        braid::Error::Peer { failure: PeerFailure::Closed, .. } => true,
        braid::Error::Peer { failure: PeerFailure::ChannelClosed(cause), .. } => cause.is_empty(),
        _ => false,
    }
}

/// The outcome of a receive from `peer` that had to fill its region.
pub(crate) fn filled(transfer: braid::Transfer, peer: Rank) -> Result<Region, Error> {
    whole(transfer.wait().map_err(braid::Error::from), peer)
}

/// The same, of one that has ended.
pub(crate) fn whole(outcome: braid::Result<braid::Completion>, peer: Rank) -> Result<Region, Error> {
    let unexpected = |expected, received| Err(Error::UnexpectedLength { peer, expected, received });
    match outcome {
        Ok(done) if done.len == done.region.len() => Ok(done.region),
        Ok(done) => unexpected(done.region.len(), done.len),
        Err(braid::Error::TooLong { message, capacity, .. }) => unexpected(capacity as usize, message as usize),
        Err(error) => Err(error.into()),
    }
}

struct Absence<'a> {
    missing: &'a [Rank],
    silent: &'a [Rank],
}

impl fmt::Display for Absence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = if self.missing.is_empty() { self.silent } else { self.missing };
        if ranks.is_empty() {
            return f.write_str(
                "every rank arrived, but the data did not get through in time; set a longer timeout for it",
            );
        }
        let run = |run: &[Rank]| match run {
            [first, _, _, .., last] => format!("{first}-{last}"),
            few => few.iter().map(Rank::to_string).collect::<Vec<_>>().join(", "),
        };
        let runs: Vec<_> = ranks.chunk_by(|a, b| a.0 + 1 == b.0).map(run).collect();
        let (noun, subject) = if ranks.len() == 1 { ("rank", "it is") } else { ("ranks", "they are") };
        let what = if self.missing.is_empty() { "stopped answering" } else { "never arrived" };
        write!(f, "{noun} {} {what}; see what {subject} doing, or set a longer timeout for it", runs.join(", "))
    }
}

/// An [`Error`], with the buffers that the call took. What they hold is unspecified.
#[non_exhaustive]
pub struct Failure<Buffers = Region> {
    pub error: Error,
    /// Present unless the call panicked: a call has let go of its buffers by the time that it fails.
    pub buffers: Option<Buffers>,
}

impl<Buffers> fmt::Debug for Failure<Buffers> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<Buffers> fmt::Display for Failure<Buffers> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<Buffers> std::error::Error for Failure<Buffers> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<Buffers> From<Failure<Buffers>> for Error {
    fn from(failure: Failure<Buffers>) -> Self {
        failure.error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_runs_of_missing_ranks_are_ranges() {
        let missing: Vec<_> = [1, 2, 5].into_iter().chain(8..1000).map(Rank).collect();
        let absence = Absence { missing: &missing, silent: &[] };
        assert!(absence.to_string().starts_with("ranks 1, 2, 5, 8-999 never arrived"));
    }
}
