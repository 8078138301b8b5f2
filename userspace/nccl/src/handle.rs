//! What two plugins tell each other: the listener's handle, which NCCL carries, and the connector's hello.

use braid::Address;

use crate::abi::{HANDLE_MAXSIZE, Status};
use crate::error::{Error, Result};

/// Of these two formats and of how comms use channels. It is the handle's first byte.
const VERSION: u8 = 1;
/// The handle is the version, a hello and the address's text, padded with zeros.
const ADDRESS_AT: usize = 1 + Hello::LEN;

/// Names a listener within its endpoint. It is never 0, and twice it fits in a channel's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(u32);

impl ListenerId {
    pub fn new(number: u32) -> Option<Self> {
        (1..1 << 31).contains(&number).then_some(Self(number))
    }

    /// The channel of its comm. Both endpoints number their listeners, so one takes the odd channels.
    pub fn channel(self, listener: &Address, connector: &Address) -> u32 {
        self.0 << 1 | u32::from(listener.to_string() > connector.to_string())
    }
}

/// Says which listener a connector has come for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hello {
    pub listener: ListenerId,
    /// An end may hold device memory, so both cut their messages as the copy pipeline does.
    pub staged: bool,
}

impl Hello {
    pub const LEN: usize = 5;

    pub fn encode(self) -> [u8; Self::LEN] {
        let [a, b, c, d] = self.listener.0.to_le_bytes();
        [a, b, c, d, self.staged.into()]
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let &[a, b, c, d, staged @ (0 | 1)] = bytes else { return None };
        Some(Self { listener: ListenerId::new(u32::from_le_bytes([a, b, c, d]))?, staged: staged == 1 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub address: Address,
    /// What to say there, with `staged` as the listener needs it.
    pub hello: Hello,
}

impl Handle {
    pub fn encode(&self) -> Result<[u8; HANDLE_MAXSIZE]> {
        let mut bytes = [&[VERSION][..], &self.hello.encode(), self.address.to_string().as_bytes()].concat();
        bytes.resize(bytes.len().max(HANDLE_MAXSIZE), 0);
        let too_long = |_| format!("{:?} does not fit in NCCL's handle; please report this", self.address);
        bytes.try_into().map_err(|bytes| Error::new(Status::InternalError, too_long(bytes)))
    }

    pub fn decode(bytes: &[u8; HANDLE_MAXSIZE]) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| Error::new(Status::InvalidUsage, why);
        let foreign = || refuse(&"the peer's NCCL is not using braid; set the variables of `braid env` on every rank");
        let text = str::from_utf8(&bytes[ADDRESS_AT..]).ok().filter(|text| text.starts_with("braid"));
        let text = text.ok_or_else(foreign)?.trim_end_matches('\0');
        if bytes[0] != VERSION {
            let theirs = bytes[0];
            return Err(refuse(&format_args!(
                "the peer's plugin has handles of version {theirs} and this one of {VERSION}; run the same release on \
                 every host"
            )));
        }
        let hello = Hello::decode(&bytes[1..ADDRESS_AT]).ok_or_else(foreign)?;
        Ok(Self { address: text.parse().map_err(|error| refuse(&error))?, hello })
    }
}

#[cfg(test)]
mod tests {
    use braid::{Config, Endpoint, LinkChoice};

    use super::*;

    fn handle() -> Handle {
        let mut config = Config::default();
        (config.ifname, config.link, config.key) = (Some("lo".into()), LinkChoice::Udp, Some("key".into()));
        let hello = Hello { listener: ListenerId::new(0x7654_3210).unwrap(), staged: true };
        Handle { address: Endpoint::listen(&config).unwrap().address(), hello }
    }

    #[test]
    fn a_handle_reads_back() {
        let handle = handle();
        let bytes = handle.encode().unwrap();
        assert_eq!(bytes[..ADDRESS_AT + 5], *b"\x01\x10\x32\x54\x76\x01braid");
        assert_eq!(Handle::decode(&bytes).unwrap(), handle);
    }

    #[test]
    fn another_version_is_refused_with_both_numbers() {
        let mut bytes = handle().encode().unwrap();
        bytes[0] = 7;
        let error = Handle::decode(&bytes).unwrap_err().to_string();
        assert!(error.contains("version 7 and this one of 1"), "{error}");
    }

    #[test]
    fn listeners_with_one_number_at_both_ends_get_different_channels() {
        let (left, right, id) = (handle().address, handle().address, ListenerId::new(1).unwrap());
        let mut channels = [id.channel(&left, &right), id.channel(&right, &left)];
        channels.sort_unstable();
        assert_eq!(channels, [2, 3]);
    }

    #[test]
    fn a_mutated_handle_is_refused_or_reads_back_as_what_it_says() {
        let (good, mut random) = (handle().encode().unwrap(), fastrand::Rng::with_seed(1));
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut bytes = good;
            (0..random.usize(1..4)).for_each(|_| bytes[random.usize(..HANDLE_MAXSIZE)] = random.u8(..));
            match Handle::decode(&bytes) {
                Ok(read) => assert_eq!(Handle::decode(&read.encode().unwrap()).unwrap(), read),
                Err(error) => refused += usize::from(error.status == Status::InvalidUsage),
            }
        }
        assert!(refused > 10_000, "{refused}");
    }
}
