//! What one endpoint must know to reach another.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::key::{Key, Secret};
use crate::limits::VERSION;

/// Where one of an endpoint's NICs listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rail {
    pub ip: IpAddr,
    /// The port that XDP steers; the same as `plain_port` without AF_XDP.
    pub steered_port: u16,
    pub plain_port: u16,
}

/// Where an endpoint listens. Its text form is one word of under 128 bytes, to hand to peers by any private means.
///
/// It holds a random secret that a peer must prove, so only those who were given the address can connect. The `Debug`
/// form leaves that out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    nics: Nics,
    pub(crate) presence_port: u16,
    pub(crate) identity: Identity,
}

/// An IP address, a steered port and a plain port.
type Nic<Ip> = (Ip, u16, u16);

/// With IPv4 there is room for a second NIC, so that a handshake survives the loss of the first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Nics {
    V4(Nic<Ipv4Addr>, Option<Nic<Ipv4Addr>>),
    V6(Nic<Ipv6Addr>),
}

fn rail((ip, steered_port, plain_port): Nic<impl Into<IpAddr>>) -> Rail {
    Rail { ip: ip.into(), steered_port, plain_port }
}

/// Which endpoint an address is of. It is packed since an address is part of errors, which every transfer has room for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed(2))]
pub(crate) struct Identity {
    /// It is on the wire.
    pub endpoint: u64,
    pub secret: Secret,
    /// Lets a peer with another key fail at once instead of timing out. Zero without a key.
    pub key_check: u16,
}

impl Address {
    pub(crate) fn new(main: Rail, further: &[Rail], presence_port: u16, identity: Identity) -> Self {
        let spare = further.first().and_then(|spare| match spare.ip {
            IpAddr::V4(ip) => Some((ip, spare.steered_port, spare.plain_port)),
            IpAddr::V6(_) => None,
        });
        let nics = match main.ip {
            IpAddr::V4(ip) => Nics::V4((ip, main.steered_port, main.plain_port), spare),
            IpAddr::V6(ip) => Nics::V6((ip, main.steered_port, main.plain_port)),
        };
        Self { nics, presence_port, identity }
    }

    pub(crate) fn main(&self) -> Rail {
        match self.nics {
            Nics::V4(main, _) => rail(main),
            Nics::V6(main) => rail(main),
        }
    }

    fn spare(&self) -> Option<Nic<Ipv4Addr>> {
        if let Nics::V4(_, spare) = self.nics { spare } else { None }
    }

    /// The IP address and the main UDP port.
    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.main().ip, self.main().steered_port)
    }

    /// The UDP port for packets that are sent through the kernel; the main port on an endpoint without AF_XDP.
    pub fn plain_port(&self) -> u16 {
        self.main().plain_port
    }

    /// The TCP port that shows whether the endpoint's process is running, stopped or gone.
    pub fn presence_port(&self) -> Option<u16> {
        Some(self.presence_port).filter(|&port| port != 0)
    }

    /// The NICs that are known before the handshake.
    pub fn rails(&self) -> Vec<Rail> {
        [self.main()].into_iter().chain(self.spare().map(rail)).collect()
    }
}

/// A name for the endpoint that may be shown to anyone, since it gives nothing of its address away.
pub fn public_name(address: &Address) -> u64 {
    Key::new(&address.identity.endpoint.to_le_bytes()).derive(b"braid name", 0)
}

/// What a caller says at the endpoint's TCP port to have its packets read. It keeps strangers from taking up buffers.
pub fn socket_pass(address: &Address) -> [u8; 16] {
    Key::of_endpoint(None, &address.identity.secret).sign(b"braid socket", &[])
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Identity { endpoint, secret, key_check } = self.identity;
        write!(f, "braid{VERSION}/{}/{}/{}", self.socket_addr(), self.plain_port(), self.presence_port)?;
        write!(f, "/{endpoint:016x}/{:032x}/{key_check:x}", u128::from_be_bytes(secret))?;
        self.spare().map_or(Ok(()), |(ip, steered, plain)| write!(f, "/{:08x}{steered:04x}{plain:04x}", ip.to_bits()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.socket_addr())
    }
}

/// Why text is not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// The peer runs another version of the protocol.
    #[error("the peer speaks braid protocol {0} and this build speaks {VERSION}; run the same release on every host")]
    Version(u8),
    /// The text is something else.
    #[error("not a braid address; pass the whole text of the peer's `Endpoint::address`")]
    Malformed,
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let mut parts = text.trim().split('/');
        let version = parts.next().and_then(|first| first.strip_prefix("braid")?.parse().ok());
        match version.ok_or(AddressError::Malformed)? {
            VERSION => parse_fields(parts).ok_or(AddressError::Malformed),
            other => Err(AddressError::Version(other)),
        }
    }
}

fn parse_fields<'a>(mut parts: impl Iterator<Item = &'a str>) -> Option<Address> {
    let socket: SocketAddr = parts.next()?.parse().ok()?;
    let main = Rail { ip: socket.ip(), steered_port: socket.port(), plain_port: parts.next()?.parse().ok()? };
    let word = |text: &str| u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
    let (presence_port, endpoint) = (parts.next()?.parse().ok()?, word(parts.next()?)?);
    let secret = u128::from_str_radix(parts.next().filter(|text| text.len() == 32)?, 16).ok()?.to_be_bytes();
    let identity = Identity { endpoint, secret, key_check: u16::from_str_radix(parts.next()?, 16).ok()? };
    let spare = match parts.next() {
        Some(text) => word(text).filter(|_| main.ip.is_ipv4()).map(Some)?,
        None => None,
    };
    let spare = spare.map(|bits| rail((Ipv4Addr::from_bits((bits >> 32) as u32), (bits >> 16) as u16, bits as u16)));
    parts.next().is_none().then_some(Address::new(main, spare.as_slice(), presence_port, identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_address_fits_nccls_handle_and_reads_back() {
        for ip in ["ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "255.255.255.255"] {
            let rail = Rail { ip: ip.parse().unwrap(), steered_port: 65535, plain_port: 65534 };
            let identity = Identity { endpoint: u64::MAX, secret: [0xab; 16], key_check: u16::MAX };
            let address = Address::new(rail, &[Rail { steered_port: 7, ..rail }], 65533, identity);
            assert!(address.to_string().len() <= 122);
            assert_eq!(format!("{address:?}"), format!("Address({})", address.socket_addr()));
            assert_eq!(format!("{address}\r\n").parse(), Ok(address));
            assert_eq!(address.rails().len(), if rail.ip.is_ipv4() { 2 } else { 1 });
        }
    }

    #[test]
    fn another_version_is_an_error_that_names_both() {
        let error = "braid7/anything".parse::<Address>().unwrap_err().to_string();
        assert!(error.contains("protocol 7") && error.contains("speaks 4"), "{error}");
    }

    #[test]
    fn cut_or_extended_text_is_refused() {
        let whole = format!("braid4/10.0.0.1:5/6/7/{:016x}/{:032x}/0", 8, 9);
        assert!(whole.parse::<Address>().is_ok());
        for text in ["", "10.0.0.1:5", &whole[..whole.len() - 2], &whole.replace("09/", "9/"), &format!("{whole}/0")] {
            assert_eq!(text.parse::<Address>(), Err(AddressError::Malformed), "{text}");
        }
    }
}
