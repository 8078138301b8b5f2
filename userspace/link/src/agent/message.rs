//! What the agent and a client say: one line of words in each packet, after the protocol's name and version.
//!
//! The agent greets or refuses. The client asks; the agent offers a socket; the client maps it; the agent grants its
//! queue. The lease lasts until the client hangs up. The agent may refuse in place of any of its lines.

use std::fmt;
use std::ops::RangeInclusive;

use braid_ebpf_maps::MAX_QUEUES;

use crate::xsk::Shape;

const NAME: &str = "braid-agent";
/// Raise it when a message or the layout of a socket's memory changes.
const VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message {
    Greeting,
    /// Comes with the UDP socket that holds the port.
    Ask(Request),
    /// The answer to a request that only wanted to know.
    Willing,
    /// Comes with the AF_XDP socket and its memory.
    Offer(Shape),
    Mapped,
    /// Comes with the queue's claim, and the program's link if the client is to hold it.
    Grant(u32),
    Refusal(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Request {
    pub(super) ifname: String,
    pub(super) queues: RangeInclusive<u32>,
    pub(super) zero_copy: bool,
    /// The client has no UDP to turn to, so a queue is worth a longer wait.
    pub(super) required: bool,
    pub(super) only_asking: bool,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NAME} {VERSION} ")?;
        match self {
            Self::Greeting => write!(f, "greeting"),
            Self::Ask(Request { ifname, queues, zero_copy, required, only_asking }) => {
                write!(f, "ask {ifname} {} {} {zero_copy} {required} {only_asking}", queues.start(), queues.end())
            }
            Self::Willing => write!(f, "willing"),
            Self::Offer(Shape { frame_size, multi_buffer, zero_copy, busy_poll, offloads_checksum }) => {
                write!(f, "offer {frame_size} {multi_buffer} {zero_copy} {busy_poll} {offloads_checksum}")
            }
            Self::Mapped => write!(f, "mapped"),
            Self::Grant(queue) => write!(f, "grant {queue}"),
            Self::Refusal(why) => write!(f, "refusal {why}"),
        }
    }
}

impl Message {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = String::from_utf8_lossy(bytes).replace(char::is_control, " ");
        let words: Vec<_> = text.split(' ').collect();
        let nonsense = || "the other end does not speak the agent's protocol".to_owned();
        let [NAME, version, words @ ..] = words.as_slice() else { return Err(nonsense()) };
        match version.parse() {
            Ok(VERSION) => Self::of(words).ok_or_else(nonsense),
            Ok(theirs) => Err(format!(
                "the other end speaks version {theirs} of the agent's protocol, and this one {VERSION}; run the same \
                 release of braid as the agent"
            )),
            Err(_) => Err(nonsense()),
        }
    }

    fn of(words: &[&str]) -> Option<Self> {
        Some(match *words {
            ["greeting"] => Self::Greeting,
            ["ask", ifname, first, last, zero_copy, required, only_asking] if ifname.len() < libc::IFNAMSIZ => {
                Self::Ask(Request {
                    ifname: ifname.into(),
                    queues: first.parse().ok()?..=last.parse().ok()?,
                    zero_copy: zero_copy.parse().ok()?,
                    required: required.parse().ok()?,
                    only_asking: only_asking.parse().ok()?,
                })
            }
            ["willing"] => Self::Willing,
            ["offer", frame_size, multi_buffer, zero_copy, busy_poll, offloads_checksum] => Self::Offer(Shape {
                frame_size: frame_size.parse().ok()?,
                multi_buffer: multi_buffer.parse().ok()?,
                zero_copy: zero_copy.parse().ok()?,
                busy_poll: busy_poll.parse().ok()?,
                offloads_checksum: offloads_checksum.parse().ok()?,
            }),
            ["mapped"] => Self::Mapped,
            ["grant", queue] => Self::Grant(queue.parse().ok().filter(|&queue| queue < MAX_QUEUES)?),
            ["refusal", ref why @ ..] => Self::Refusal(why.join(" ")),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn samples() -> Vec<Message> {
        vec![
            Message::Greeting,
            Message::Ask(Request {
                ifname: "eth0.7".into(),
                queues: 2..=5,
                zero_copy: false,
                required: true,
                only_asking: false,
            }),
            Message::Willing,
            Message::Offer(Shape {
                frame_size: 4096,
                multi_buffer: true,
                zero_copy: false,
                busy_poll: true,
                offloads_checksum: false,
            }),
            Message::Mapped,
            Message::Grant(255),
            Message::Refusal("not today; try `braid doctor`".into()),
        ]
    }

    #[test]
    fn every_message_reads_back_and_another_version_is_named() {
        for message in samples() {
            assert_eq!(Message::parse(message.to_string().as_bytes()), Ok(message));
        }
        assert!(Message::parse(b"braid-agent 7 greeting").unwrap_err().contains("version 7"));
        assert!(Message::parse(b"braid-agent 2 grant 256").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_damaged_message_is_refused_or_is_one_clean_line(
            message in prop::sample::select(samples()), damage in vec(any::<(usize, u8)>(), 0..4), keep in 0..80usize,
        ) {
            let mut bytes = message.to_string().into_bytes();
            for (at, value) in damage {
                let len = bytes.len();
                bytes[at % len] = value;
            }
            bytes.truncate(keep);
            if let Ok(read) = Message::parse(&bytes) {
                prop_assert!(!read.to_string().contains(char::is_control));
                prop_assert_eq!(Message::parse(read.to_string().as_bytes()), Ok(read));
            }
        }
    }
}
