//! The rendezvous's bytes, parsed by pure functions.
//!
//! Each side opens with a greeting: `braid-rv`, its protocol version, 1 or 0 for whether it has a key, and a 16-byte
//! nonce. Frames follow: a little-endian 32-bit body length, a seal (see `seal.rs`), and a JSON body. Greetings and
//! seals are the same in every version, so that a mismatch can be authenticated before it is believed.

use std::net::{IpAddr, SocketAddr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::membership::MAX_WORLD;

const MAGIC: [u8; 8] = *b"braid-rv";
pub(crate) const GREETING_LEN: usize = MAGIC.len() + 2 + 16;
const SEAL_LEN: usize = 32;
const FRAME_HEADER_LEN: usize = 4 + SEAL_LEN;
/// Twice the text of the longest endpoint address.
pub(super) const MAX_ADDRESS: usize = 256;
/// Bytes of the words for a job. JSON may double them.
pub(super) const MAX_JOB: usize = 512;
/// The most that a stranger can make the master buffer.
pub(super) const MAX_REQUEST: usize = 2048;
/// The table of the largest world, with its punctuation.
pub(super) const MAX_REPLY: usize = MAX_WORLD * (MAX_ADDRESS + 4);
/// A frame with no body and a seal that no key makes: the answer to a wrong key, which gives nothing away.
pub(super) const REFUSAL: [u8; FRAME_HEADER_LEN] = [0; FRAME_HEADER_LEN];

/// What a sealed stream carries. Every seal covers the magic, so one protocol's frames cannot pass for another's.
pub struct Protocol {
    pub magic: [u8; 8],
    pub version: u8,
    /// The largest bodies that the caller and the listener may send.
    pub max_request: usize,
    pub max_reply: usize,
}

pub(super) const RENDEZVOUS: Protocol =
    Protocol { magic: MAGIC, version: braid_proto::wire::VERSION, max_request: MAX_REQUEST, max_reply: MAX_REPLY };

/// The bytes are not this protocol's.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub magic: [u8; 8],
    pub version: u8,
    pub keyed: bool,
    pub nonce: [u8; 16],
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        [&self.magic[..], &[self.version, self.keyed.into()], &self.nonce].concat()
    }

    /// `None` while more bytes could still make a greeting.
    pub fn parse(bytes: &[u8], magic: [u8; 8]) -> Result<Option<Self>, Malformed> {
        if bytes.iter().zip(&magic).any(|(got, expected)| got != expected) {
            return Err(Malformed);
        }
        match bytes.first_chunk::<GREETING_LEN>() {
            None => Ok(None),
            Some(&[_, _, _, _, _, _, _, _, version, keyed @ (0 | 1), nonce @ ..]) => {
                Ok(Some(Self { magic, version, keyed: keyed == 1, nonce }))
            }
            Some(_) => Err(Malformed),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub seal: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` starts with, or `None` until all of it is there.
    pub fn parse(bytes: &'a [u8], max_body: usize) -> Result<Option<Self>, Malformed> {
        let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > max_body {
            return Err(Malformed);
        }
        Ok(rest.get(..SEAL_LEN + len).map(|frame| Self { seal: &frame[..SEAL_LEN], body: &frame[SEAL_LEN..] }))
    }

    pub fn encoded_len(&self) -> usize {
        FRAME_HEADER_LEN + self.body.len()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Join(Join),
    /// The table or the verdict arrived, so the master need not stay for this process.
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Join {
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
pub(super) enum Reply {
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
pub(super) enum Verdict {
    Missing { ranks: Vec<usize>, waited_ms: u64, refused: Option<SocketAddr> },
    Duplicate { rank: usize, first: SocketAddr, second: SocketAddr },
    World { rank: usize, from: SocketAddr, theirs: usize, masters: usize },
    Version { from: SocketAddr, theirs: u8, masters: u8 },
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("messages hold only what JSON can")
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Malformed> {
    serde_json::from_slice(body).or(Err(Malformed))
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let plain = |text: &String| text.len() <= MAX_ADDRESS && text.bytes().all(|byte| byte.is_ascii_graphic());
        match decode(body)? {
            Self::Join(join) if join.rank >= join.world || !join.address.iter().all(plain) => Err(Malformed),
            request => Ok(request),
        }
    }
}

impl Reply {
    pub fn parse(body: &[u8]) -> Result<Self, Malformed> {
        decode(body)
    }
}

/// Runs every parser over `bytes`, and checks that whatever one accepts survives a round trip.
#[cfg(any(test, fuzzing))]
pub(super) fn exercise(bytes: &[u8]) {
    let mut rest = bytes;
    if let Ok(Some(greeting)) = Greeting::parse(bytes, MAGIC) {
        assert_eq!(greeting.encode(), bytes[..GREETING_LEN]);
        rest = &bytes[GREETING_LEN..];
    }
    let mut bodies = vec![bytes];
    while let Ok(Some(frame)) = Frame::parse(rest, MAX_REPLY) {
        bodies.push(frame.body);
        rest = &rest[frame.encoded_len()..];
    }
    for body in bodies {
        if let Ok(request) = Request::parse(body) {
            assert_eq!(Request::parse(&encode(&request)), Ok(request));
        }
        if let Ok(reply) = Reply::parse(body) {
            if let Reply::Failed(verdict) = &reply {
                assert!(!super::RendezvousError::from(verdict.clone()).to_string().contains('\n'));
            }
            assert_eq!(Reply::parse(&encode(&reply)), Ok(reply));
        }
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::super::seal::{Role, Seal};
    use super::*;

    const JOINER: Greeting = Greeting { magic: MAGIC, version: 1, keyed: true, nonce: [1; 16] };
    const MASTER: Greeting = Greeting { magic: MAGIC, version: 1, keyed: true, nonce: [2; 16] };

    fn seal() -> Seal {
        Seal::new(None, &JOINER, &MASTER, Role::Joiner)
    }

    fn join() -> Join {
        Join {
            job: "a job".into(),
            rank: 3,
            world: 4,
            process: u64::MAX,
            address: Some("127.0.0.1:9".into()),
            patience_ms: 500,
        }
    }

    #[test]
    fn a_message_parses_only_once_all_of_it_has_arrived() {
        let (greeting, bytes) = (JOINER.encode(), seal().frame(&encode(&Request::Join(join()))));
        assert!((0..greeting.len()).all(|len| Greeting::parse(&greeting[..len], MAGIC) == Ok(None)));
        assert_eq!(Greeting::parse(&greeting, MAGIC), Ok(Some(JOINER)));
        assert!((0..bytes.len()).all(|len| Frame::parse(&bytes[..len], MAX_REQUEST) == Ok(None)));
        let frame = Frame::parse(&bytes, MAX_REQUEST).unwrap().unwrap();
        assert_eq!(Request::parse(frame.body), Ok(Request::Join(join())));
    }

    #[test]
    fn junk_and_oversized_frames_are_refused_from_their_first_bytes() {
        assert_eq!(Greeting::parse(b"G", MAGIC), Err(Malformed));
        assert_eq!(Frame::parse(&(MAX_REQUEST as u32 + 1).to_le_bytes(), MAX_REQUEST), Err(Malformed));
    }

    #[test]
    fn an_impossible_join_is_malformed() {
        for bad in [Join { rank: 4, ..join() }, Join { address: Some("x".repeat(MAX_ADDRESS + 1)), ..join() }] {
            assert_eq!(Request::parse(&encode(&Request::Join(bad))), Err(Malformed));
        }
    }

    #[test]
    fn seeded_mutations_are_refused_or_survive_a_round_trip() {
        let from = "127.0.0.1:5".parse().unwrap();
        let bodies = [
            encode(&Request::Join(join())),
            encode(&Reply::Table(vec!["a".into(), "b".into()])),
            encode(&Reply::Failed(Verdict::Missing { ranks: vec![1, usize::MAX], waited_ms: 9, refused: Some(from) })),
            encode(&Reply::Failed(Verdict::Duplicate { rank: 1, first: from, second: from })),
        ];
        for seed in 0..20_000u32 {
            let random = Sha256::digest(seed.to_le_bytes());
            let mut bytes = [JOINER.encode(), seal().frame(&bodies[seed as usize % bodies.len()])].concat();
            for edit in random[1..].chunks_exact(3).take(1 + usize::from(random[0] % 4)) {
                let at = usize::from(edit[0]) % bytes.len();
                match edit[1] % 8 {
                    0 => bytes.truncate(at + 1),
                    1 => bytes.insert(at, edit[2]),
                    2 | 3 => bytes[at] = edit[2],
                    _ => bytes[at] = b'0' + edit[2] % 10,
                }
            }
            exercise(&bytes);
        }
    }
}
