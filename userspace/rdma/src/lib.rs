//! Moves datagrams, and writes chunks into a peer's memory, with an RDMA device.
//!
//! This crate owns verbs objects, memory registrations and the negotiation that connects queue pairs. It knows nothing
//! of braid's protocol, which carries its notes to the peer and does all repair, path choice and pacing. It starts no
//! thread. libibverbs is loaded at run time, and only on a host that has a device.

mod device;
mod error;
mod link;
mod nearness;
mod note;
mod registry;
mod session;
mod survey;
mod verbs;

use std::fmt;
use std::str::FromStr;

pub use crate::session::Notice;
pub use error::RdmaError;
pub use link::{Outgoing, Rdma};
pub use nearness::gpu_at;
pub use note::refusal;
pub use registry::Registration;
pub use survey::{Port, Wanted, find_port, find_ports};

/// What the fabric's operator asks of every packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fabric {
    /// The partition key's place in the port's table.
    pub pkey_index: u16,
    /// From 0 to 15.
    pub service_level: u8,
    /// The whole byte, in place of the mark of braid's own class.
    pub traffic_class: Option<u8>,
}

/// How bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum RdmaMode {
    /// Unreliable connected: the NIC places chunks, and braid repeats those that are lost.
    Uc,
    /// Reliable connected: the NIC places chunks and repeats what is lost.
    Rc,
    /// Unreliable datagram: braid cuts the packets and places them.
    Ud,
}

impl RdmaMode {
    /// Best first. UC comes last, and so only where an end offers nothing else: on a fabric that reorders a pair's packets,
    /// its late writes can land in a buffer that was handed back.
    const ALL: [Self; 3] = [Self::Rc, Self::Ud, Self::Uc];

    pub fn places(self) -> bool {
        self != Self::Ud
    }
}

impl FromStr for RdmaMode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|mode| mode.to_string().eq_ignore_ascii_case(name)).ok_or("expected uc, rc or ud")
    }
}

impl fmt::Display for RdmaMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Uc => "uc",
            Self::Rc => "rc",
            Self::Ud => "ud",
        })
    }
}

/// A set of modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Modes(u8);

impl Modes {
    fn iter(self) -> impl Iterator<Item = RdmaMode> {
        RdmaMode::ALL.into_iter().filter(move |&mode| self.0 >> mode as u8 & 1 == 1)
    }

    fn best_shared_with(self, other: Self) -> Option<RdmaMode> {
        Self(self.0 & other.0).iter().next()
    }
}

impl FromIterator<RdmaMode> for Modes {
    fn from_iter<I: IntoIterator<Item = RdmaMode>>(modes: I) -> Self {
        Self(modes.into_iter().fold(0, |set, mode| set | 1 << mode as u8))
    }
}

/// Queue pairs to one peer. Each costs the NIC's cache, and sixteen cover all of four spines 96 times in 100.
const PATHS_MAX: usize = 16;

#[cfg(test)]
mod tests {
    use super::RdmaMode::{Rc, Uc, Ud};
    use super::*;

    #[test]
    fn uc_is_used_only_with_an_end_that_offers_nothing_else() {
        let with =
            |theirs: &[RdmaMode]| Modes::from_iter(RdmaMode::ALL).best_shared_with(theirs.iter().copied().collect());
        assert_eq!([with(&[Uc, Rc, Ud]), with(&[Uc, Ud]), with(&[Uc])], [Some(Rc), Some(Ud), Some(Uc)]);
    }
}
