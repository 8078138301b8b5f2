//! The flight record: what an endpoint did lately, as a file that Perfetto opens.

use std::borrow::Cow;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::status::{Status, VERSION};

/// The largest record or status that is read: some tens of times what the bounds on its parts allow a large job.
pub const SIZE_MAX: u64 = 256 << 20;
/// Far past any job; readers list a world's ranks.
const WORLD_MAX: usize = 1 << 22;
/// In a failure, this follows the bracketed address of a peer whose process has ended. Stored records are read by it.
pub const IS_GONE: &str = "is gone";

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    #[serde(flatten)]
    pub status: Status,
    pub reason: Reason,
    /// The host's clock when the endpoint opened. Hosts need not agree on it.
    pub opened_unix_us: u64,
    /// The first failure.
    pub failure: Option<String>,
    pub never_joined: Vec<usize>,
    pub groups: Vec<Group>,
    /// The most recent operations, in the order in which they began.
    pub recent: Vec<Operation>,
    pub samples: Vec<Sample>,
    pub path_histories: Vec<PathHistory>,
}

/// Why a record was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Failure,
    Stall,
    Exit,
    #[default]
    #[serde(other)]
    Request,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Group {
    pub channel: u32,
    pub members: Vec<usize>,
    /// Collectives begun, which is the next one's sequence number.
    pub begun: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Operation {
    /// An index into the record's groups.
    pub group: usize,
    pub name: Cow<'static, str>,
    /// A collective has a sequence number, and any other operation a peer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<usize>,
    pub bytes: u64,
    pub begin_us: f64,
    /// The time of the record, while it runs.
    pub end_us: f64,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Running,
    Done,
    Failed,
}

/// What happened in a stretch of time. Stretches in which nothing did are left out.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Sample {
    pub begin_us: u64,
    pub end_us: u64,
    /// Time in which the whole process did not run.
    pub paused_us: u64,
    /// Time in which its main thread was ready to run and had no core.
    pub starved_us: u64,
    pub peers: Vec<PeerSample>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PeerSample {
    /// An index into the record's peers.
    pub peer: usize,
    pub sent: u64,
    pub received: u64,
    pub lost: u64,
    pub rtt_us: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PathHistory {
    /// An index into the record's peers, and the path's own index there.
    pub peer: usize,
    pub path: usize,
    /// Its last uses, oldest first.
    pub uses: Vec<PathUse>,
}

/// One path in one sample. There are thousands, so each is an array in the file.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(from = "[u32; 4]", into = "[u32; 4]")]
pub struct PathUse {
    /// Seconds since the endpoint opened.
    pub second: u32,
    /// A round trip that was newly measured, or 0.
    pub rtt_us: u32,
    pub sent: u32,
    pub lost: u32,
}

impl From<[u32; 4]> for PathUse {
    fn from([second, rtt_us, sent, lost]: [u32; 4]) -> Self {
        Self { second, rtt_us, sent, lost }
    }
}

impl From<PathUse> for [u32; 4] {
    fn from(used: PathUse) -> Self {
        [used.second, used.rtt_us, used.sent, used.lost]
    }
}

/// Why bytes are not a record or a status.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it is not one of braid's flight records")]
    Foreign,
    #[error("it is cut short; copy it again")]
    Truncated,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has version {0} and this build reads version {VERSION}; use the braid that the job ran")]
    Version(u64),
}

impl From<serde_json::Error> for FormatError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_eof() { Self::Truncated } else { Self::Damaged(error.to_string()) }
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

impl Versioned {
    fn check(&self) -> Result<(), FormatError> {
        if self.version == u64::from(VERSION) { Ok(()) } else { Err(FormatError::Version(self.version)) }
    }
}

/// A status or a record as it comes from a live process.
pub(crate) fn parse_bare<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FormatError> {
    serde_json::from_slice::<Versioned>(bytes)?.check()?;
    Ok(serde_json::from_slice(bytes)?)
}

impl Record {
    /// Reads what [`write_record`](crate::write_record) wrote.
    pub fn parse(file: &[u8]) -> Result<Self, FormatError> {
        #[derive(Deserialize)]
        struct File<T> {
            braid: T,
        }
        let text = braid_text::decode(file);
        let file = text.as_bytes();
        match serde_json::from_slice::<File<Versioned>>(file) {
            Ok(versioned) => versioned.braid.check()?,
            Err(_) if !file.trim_ascii_start().starts_with(b"{") && !file.is_empty() => {
                return Err(FormatError::Foreign);
            }
            Err(_) => {
                return Err(
                    serde_json::from_slice::<IgnoredAny>(file).map_or_else(Into::into, |_| FormatError::Foreign)
                );
            }
        }
        serde_json::from_slice::<File<Self>>(file)?.braid.checked()
    }

    /// Readers may then index without checking.
    pub(crate) fn checked(self) -> Result<Self, FormatError> {
        let sampled = self.samples.iter().flat_map(|sample| &sample.peers).map(|sample| sample.peer);
        let mut peers = sampled.chain(self.path_histories.iter().map(|history| history.peer));
        let is_sound = |operation: &Operation| {
            operation.group < self.groups.len()
                && (0.0..=operation.end_us).contains(&operation.begin_us)
                && operation.end_us < u64::MAX as f64
        };
        let is_job = self.status.endpoint.world.is_none_or(|world| world <= WORLD_MAX);
        if !is_job || !peers.all(|peer| peer < self.status.peers.len()) || !self.recent.iter().all(is_sound) {
            return Err(FormatError::Damaged("its parts do not fit together".into()));
        }
        Ok(self)
    }
}
