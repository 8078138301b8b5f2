//! What two ends tell each other in order to connect their queue pairs. `docs/internals/protocol.md` has the layout.

use std::net::Ipv6Addr;

use crate::{Modes, PATHS_MAX, RdmaMode};

const DECLINE: u8 = 0;
const OFFER: u8 = 1;
const CONNECTED: u8 = 2;

/// Leaves room in the protocol's 400 bytes.
const REASON_MAX: usize = 380;

/// A note of any generation says that its sender has destroyed the queue pairs of all earlier ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Note {
    pub generation: u16,
    /// The sender's queue pairs, or why it has none.
    pub port_info: Result<PortInfo, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortInfo {
    /// They are connected to the receiver's, and may be probed.
    pub connected: bool,
    pub mode: RdmaMode,
    pub modes: Modes,
    pub mtu: u16,
    pub lid: u16,
    pub gid: Ipv6Addr,
    /// What a probe to the sender must bear.
    pub cookie: u64,
    /// By path.
    pub queue_pairs: Vec<u32>,
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

impl Note {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.generation.to_le_bytes().to_vec();
        match &self.port_info {
            Err(reason) => {
                bytes.push(DECLINE);
                bytes.extend(reason[..reason.floor_char_boundary(REASON_MAX)].bytes());
            }
            Ok(port_info) => {
                bytes.extend([
                    if port_info.connected { CONNECTED } else { OFFER },
                    port_info.mode as u8,
                    port_info.modes.0,
                ]);
                bytes.extend([port_info.mtu, port_info.lid].into_iter().flat_map(u16::to_le_bytes));
                bytes.extend(port_info.gid.octets());
                bytes.extend(port_info.cookie.to_le_bytes());
                bytes.push(port_info.queue_pairs.len() as u8);
                bytes.extend(port_info.queue_pairs.iter().flat_map(|number| number.to_le_bytes()));
            }
        }
        bytes
    }

    pub fn parse(mut input: &[u8]) -> Option<Self> {
        let input = &mut input;
        let (generation, [kind]) = (u16::from_le_bytes(take(input)?), take(input)?);
        if kind == DECLINE {
            return Some(Self {
                generation,
                port_info: Err(String::from_utf8_lossy(input).replace(char::is_control, " ")),
            });
        }
        let [mode, modes] = take(input)?;
        let mut port_info = PortInfo {
            connected: [OFFER, CONNECTED].contains(&kind).then_some(kind == CONNECTED)?,
            mode: RdmaMode::ALL.into_iter().find(|&known| known as u8 == mode)?,
            modes: Modes(modes),
            mtu: Some(u16::from_le_bytes(take(input)?)).filter(|mtu| [1024, 2048, 4096].contains(mtu))?,
            lid: u16::from_le_bytes(take(input)?),
            gid: take::<16>(input)?.into(),
            cookie: u64::from_le_bytes(take(input)?),
            queue_pairs: Vec::new(),
        };
        let [count] = take(input).filter(|&[count]| (1..=PATHS_MAX).contains(&count.into()))?;
        port_info.queue_pairs = (0..count).map(|_| take(input).map(u32::from_le_bytes)).collect::<Option<_>>()?;
        Some(Self { generation, port_info: Ok(port_info) })
    }
}

/// What an end without RDMA answers to a note, if anything.
pub fn refusal(note: &[u8], reason: &str) -> Option<Vec<u8>> {
    let Note { generation, .. } = Note::parse(note).filter(|note| note.port_info.is_ok())?;
    Some(Note { generation, port_info: Err(reason.into()) }.to_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer() -> Note {
        let (gid, modes) = ("::ffff:10.0.0.1".parse().unwrap(), RdmaMode::ALL.into_iter().collect());
        let port_info = PortInfo {
            connected: true,
            mode: RdmaMode::Rc,
            modes,
            mtu: 1024,
            lid: 9,
            gid,
            cookie: 5,
            queue_pairs: vec![17, 18],
        };
        Note { generation: 3, port_info: Ok(port_info) }
    }

    #[test]
    fn a_note_has_its_golden_bytes() {
        let text: String = offer().to_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        let golden = "0300 02 01 07 0004 0900 00000000000000000000ffff0a000001 0500000000000000 02 11000000 12000000";
        assert_eq!(text, golden.replace(' ', ""));
        assert_eq!(Note::parse(&offer().to_bytes()), Some(offer()));
    }

    #[test]
    fn only_an_offer_is_refused_so_two_refusals_cannot_answer_each_other() {
        let refused = refusal(&offer().to_bytes(), "no\ndevice").unwrap();
        assert_eq!(Note::parse(&refused), Some(Note { generation: 3, port_info: Err("no device".into()) }));
        assert_eq!(refusal(&refused, "no device"), None);
    }

    #[test]
    fn a_mangled_note_is_refused_or_within_limits() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = offer().to_bytes();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            bytes.resize(rng.usize(..3 * bytes.len()), 7);
            if let Some(Note { port_info: Ok(port_info), .. }) = Note::parse(&bytes) {
                assert!(
                    (1..=PATHS_MAX).contains(&port_info.queue_pairs.len()) && (1024..=4096).contains(&port_info.mtu)
                );
            }
        }
    }
}
