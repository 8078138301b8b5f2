//! Why a group could not form.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use braid_proto::Rank;

use super::message::Verdict;

/// Why a rank could not join its group, or use it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum RendezvousError {
    /// Some ranks never came. `refused` is the last process that the master turned away for its key or its job.
    #[error("{} did not join within {:.1} s{}", braid_text::show::ranks(ranks.iter().map(|rank| rank.0)), waited.as_secs_f64(), missing_hint(refused))]
    MissingRanks { ranks: Vec<Rank>, waited: Duration, refused: Option<SocketAddr> },
    /// Two processes gave one rank; the addresses are those of their connections to the master.
    #[error("two processes claim rank {rank}, at {first} and at {second}; give each its own --rank")]
    DuplicateRank { rank: Rank, first: SocketAddr, second: SocketAddr },
    /// A rank's world size is not rank 0's.
    #[error("rank {rank} at {from} has world {theirs}, but rank 0 has world {masters}; give all the same --world")]
    WorldMismatch { rank: Rank, from: SocketAddr, theirs: usize, masters: usize },
    /// A rank's protocol version is not rank 0's.
    #[error(
        "version mismatch: the rank at {from} speaks protocol version {theirs}, but rank 0 speaks version {masters}; \
         run the same braid release on every host"
    )]
    VersionMismatch { from: SocketAddr, theirs: u8, masters: u8 },
    /// The keys differ.
    #[error("rank 0 at {master} has a different key; {advice}")]
    WrongKey { master: SocketAddr, advice: String },
    /// Only rank 0 has a key.
    #[error("rank 0 at {master} requires a key; {advice}")]
    MissingKey { master: SocketAddr, advice: String },
    /// Rank 0 has no key, so it cannot prove that it is this job's.
    #[error(
        "rank 0 at {master} has no key, so it cannot prove that it is this job's; check --master, and give every rank \
         the same BRAID_KEY or BRAID_OPEN"
    )]
    UnkeyedMaster { master: SocketAddr },
    /// Rank 0 has the key, and another job, which goes on.
    #[error(
        "rank 0 at {master} is of {masters}, and this rank is of {ours}; give each job its own --master port, and the \
         ranks of one job the same --job"
    )]
    OtherJob { master: SocketAddr, ours: String, masters: String },
    /// Something else holds the master's port.
    #[error("rank 0 cannot listen on {master}: the port is in use; stop what holds it, or pick another --master port")]
    PortInUse { master: SocketAddr },
    /// Rank 0 could not bind the master's address for another reason.
    #[error(
        "rank 0 cannot listen on {master}: {cause}; --master must be an address of rank 0's host, or behind NAT set \
         BRAID_ADVERTISE"
    )]
    CannotListen { master: SocketAddr, cause: Arc<io::Error> },
    /// Rank 0 did not answer within the join time-out.
    #[error(
        "cannot reach rank 0 at {master} after {:.1} s: {cause}; check --master, that the firewall passes TCP port {}, \
         that rank 0 is running, and that no other process took this rank",
        waited.as_secs_f64(),
        master.port()
    )]
    MasterUnreachable { master: SocketAddr, waited: Duration, cause: Arc<io::Error> },
    /// Another service answers at the master's address.
    #[error("what answers at {master} is not braid's rank 0; pick a free port for --master")]
    NotBraid { master: SocketAddr },
    /// A rank's entry in the table does not parse.
    #[error("rank {rank} gave an address that cannot be read; run the same braid release on every host")]
    BadAddress { rank: Rank },
    /// A connection was asked for to this rank itself, or to one past the world.
    #[error("rank {own} cannot connect to rank {rank}: a peer is another rank below the world size, {world}")]
    NotAPeer { rank: Rank, own: Rank, world: usize },
    /// A system call failed.
    #[error("the rendezvous failed in {call}: {cause}")]
    System { call: &'static str, cause: Arc<io::Error> },
}

impl RendezvousError {
    pub(crate) fn system(call: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { call, cause: Arc::new(cause) }
    }
}

impl From<Verdict> for RendezvousError {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Missing { ranks, waited_ms, refused } => Self::MissingRanks {
                ranks: ranks.into_iter().map(Rank).collect(),
                waited: Duration::from_millis(waited_ms),
                refused,
            },
            Verdict::Duplicate { rank, first, second } => Self::DuplicateRank { rank: Rank(rank), first, second },
            Verdict::World { rank, from, theirs, masters } => {
                Self::WorldMismatch { rank: Rank(rank), from, theirs, masters }
            }
            Verdict::Version { from, theirs, masters } => Self::VersionMismatch { from, theirs, masters },
        }
    }
}

fn missing_hint(refused: &Option<SocketAddr>) -> String {
    match refused {
        Some(from) => {
            format!("; a process at {from} was refused: its job, or its BRAID_KEY or key file, is not rank 0's")
        }
        None => "; start every rank with the same --master, or raise --join-timeout".to_owned(),
    }
}
