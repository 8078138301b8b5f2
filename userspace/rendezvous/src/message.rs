//! What the ranks and the master say to each other.

use std::net::{IpAddr, SocketAddr};

use braid_control::Protocol;
use serde::{Deserialize, Serialize};

/// Keeps the table that rank 0 sends to every rank under a megabyte or so.
pub(crate) const MAX_WORLD: usize = 4096;
/// Twice the text of the longest endpoint address.
const MAX_ADDRESS: usize = 256;
/// Bytes of the words for a job. JSON may double them.
pub(crate) const MAX_JOB: usize = 512;

/// It has the data path's version, so that a mismatch of that shows here. A reply has room for the largest table.
pub(crate) const PROTOCOL: Protocol = Protocol {
    magic: *b"braid-rv",
    version: braid_proto::wire::VERSION,
    max_request: 2048,
    max_reply: MAX_WORLD * (MAX_ADDRESS + 4),
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Join(Join),
    /// The table or the verdict arrived, so the master need not stay for this process.
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Join {
    /// Words for the job, which must be the master's.
    pub job: String,
    pub rank: usize,
    pub world: usize,
    /// Random, and the same on each of a process's attempts: what tells a retry from a duplicate.
    pub process: u64,
    /// The endpoint's. Without one, the rank asks for [`Reply::Route`].
    pub address: Option<String>,
    /// How much longer this rank will wait. The master gives up with it, so that every rank reports the same cause.
    pub patience_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Waiting,
    /// The address by which other hosts reach the master's.
    Route(IpAddr),
    Table(Vec<String>),
    Failed(Verdict),
    /// The master is of this other job, which goes on.
    OtherJob(String),
}

/// Why the master gave the job up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Missing { ranks: Vec<usize>, waited_ms: u64, refused: Option<SocketAddr> },
    Duplicate { rank: usize, first: SocketAddr, second: SocketAddr },
    World { rank: usize, from: SocketAddr, theirs: usize, masters: usize },
    Version { from: SocketAddr, theirs: u8, masters: u8 },
}

impl Join {
    pub fn is_valid(&self) -> bool {
        let is_plain = |text: &String| text.len() <= MAX_ADDRESS && text.bytes().all(|byte| byte.is_ascii_graphic());
        self.rank < self.world && self.address.iter().all(is_plain)
    }
}

/// Reads `bytes` as each kind of message, and checks that what is accepted survives a round trip.
#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) {
    fn round_trip<T: Serialize + serde::de::DeserializeOwned + PartialEq>(bytes: &[u8]) {
        if let Ok(message) = serde_json::from_slice::<T>(bytes) {
            assert!(serde_json::from_slice::<T>(&serde_json::to_vec(&message).unwrap()).unwrap() == message);
        }
    }
    round_trip::<Request>(bytes);
    round_trip::<Reply>(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_join_is_refused() {
        let address = Some("127.0.0.1:9".into());
        let join = Join { job: "a job".into(), rank: 3, world: 4, process: u64::MAX, address, patience_ms: 500 };
        exercise(&serde_json::to_vec(&Request::Join(join.clone())).unwrap());
        assert!(join.is_valid() && !Join { rank: 4, ..join.clone() }.is_valid());
        assert!(!Join { address: Some("x".repeat(MAX_ADDRESS + 1)), ..join }.is_valid());
    }
}
