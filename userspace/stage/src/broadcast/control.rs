//! What rank 0 and each other rank tell each other before and after the data, as JSON.

use braid::{Channel, Group, Rank, Region, Transfer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// "stag".
const CHANNEL: u32 = 0x7374_6167;
const TAG: u32 = 0;
/// Room for a summary that names each of 4,096 ranks.
const MESSAGE_MAX: usize = 64 << 10;

/// Of every message of a broadcast. Each rank's first message is this number alone.
pub(super) const PROTOCOL: u32 = 2;

/// What rank 0 is about to send.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline {
    /// Random, and the same on every rank.
    pub run: u64,
    /// The name of the file, if the source is not a directory.
    pub file: Option<Vec<u8>>,
    /// For a destination directory that has to be made.
    pub mode: u32,
    pub bytes: u64,
    pub surveys: bool,
}

/// A rank's neighbours in the chain.
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub previous: usize,
    pub next: Option<usize>,
}

pub(super) fn channel(group: &Group, rank: usize) -> Result<Channel> {
    Ok(group.connection(Rank(rank))?.channel(CHANNEL))
}

pub(super) fn tell(group: &Group, rank: usize, message: &impl Serialize) -> Result<Transfer> {
    let bytes = serde_json::to_vec(message).expect("the messages have no maps");
    Ok(channel(group, rank)?.send(TAG, Region::copy_of(&bytes)?))
}

pub(super) fn hear<T: DeserializeOwned>(group: &Group, rank: usize) -> Result<T> {
    let received = channel(group, rank)?.recv(TAG, Region::zeroed(MESSAGE_MAX)?).wait()?;
    serde_json::from_slice(&received.region[..received.len]).or(Err(Error::Malformed("it is not the one that is due")))
}
