//! The handshake's one packet.

use std::net::{IpAddr, Ipv6Addr};

use super::{HEADER, Header, Kind, Reader, SHARD_SHIFT, Writer};
use crate::Bond;
use crate::address::{Address, Identity, Rail};
use crate::ids::{PacketNumber, Token};
use crate::key::{Key, Secret};
use crate::limits::{DATAGRAM_MIN, RAILS_MAX};

const PROOF: usize = 16;
const PROOF_LABEL: &[u8] = b"braid hello";
const CONFIRMED: u8 = 1;
const ENCRYPTS: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub from: Address,
    /// What the sender wants on the packets that it receives.
    pub token: Token,
    /// The receiver's token, or zero if the sender has not learnt it.
    pub echo: Token,
    /// The sender has seen its own token echoed, and needs no reply.
    pub confirmed: bool,
    /// The shard that it is from and for, and how many the sender has.
    pub shard: u8,
    pub shards: u8,
    /// Every shard but the first has one.
    pub bond: Option<Bond>,
    pub max_datagram: u16,
    pub credit: u32,
    pub receive_buffer: u32,
    /// It grows with each connection that the sender opens, which tells a new start from a late packet.
    pub serial: u32,
    /// The sender's public key, if it encrypts this connection.
    pub exchange: Option<[u8; 32]>,
    /// The sender's NICs after the one in its address.
    pub further_rails: Vec<Rail>,
}

fn write_rail(out: &mut Writer, rail: Rail) {
    let ip = match rail.ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    out.bytes(&ip.octets());
    out.u16(rail.steered_port);
    out.u16(rail.plain_port);
}

fn read_rail(input: &mut Reader) -> Option<Rail> {
    let ip = Ipv6Addr::from(input.array::<16>()?).to_canonical();
    Some(Rail { ip, steered_port: input.u16()?, plain_port: input.u16()? })
}

/// Hides the sender's secret from all but those who hold the receiver's `key`, or brings it back.
fn mask(secret: Secret, key: &Key, token: Token) -> Secret {
    let mask: Secret = key.sign(b"braid mask", &token.0.to_le_bytes());
    std::array::from_fn(|i| secret[i] ^ mask[i])
}

impl Hello {
    pub fn write(&self, out: &mut Writer, to: &Address, job: Option<&Key>) {
        let (key, from) = (Key::of_endpoint(job, &to.identity.secret), self.from.identity);
        let bond = PacketNumber(self.bond.map_or(0, |bond| bond.0));
        let header = Header::new(Kind::Hello, Token(to.identity.endpoint), bond, false);
        Header { lane: self.shard << SHARD_SHIFT, ..header }.write(out);
        write_rail(out, self.from.main());
        out.u64(from.endpoint);
        out.u16(from.key_check);
        out.u16(self.from.presence_port);
        out.u32(self.serial);
        out.u64(self.token.0);
        out.u64(self.echo.0);
        out.bytes(&[if self.confirmed { CONFIRMED } else { 0 } | self.exchange.map_or(0, |_| ENCRYPTS), self.shards]);
        out.u16(self.max_datagram);
        out.u32(self.credit);
        out.u32(self.receive_buffer);
        out.bytes(&mask(from.secret, &key, self.token));
        self.exchange.iter().for_each(|public| out.bytes(public));
        if !self.further_rails.is_empty() {
            out.u8(self.further_rails.len() as u8);
            self.further_rails.iter().for_each(|&rail| write_rail(out, rail));
        }
        let proof: [u8; PROOF] = key.sign(PROOF_LABEL, out.written());
        out.bytes(&proof);
    }

    /// `None` if the packet is malformed, or does not prove that its sender has the `own` address and the `job`'s key.
    pub fn parse(packet: &[u8], own: &Address, job: Option<&Key>) -> Option<Self> {
        let (key, (signed, proof)) = (Key::of_endpoint(job, &own.identity.secret), packet.split_last_chunk::<PROOF>()?);
        // A fuzzer cannot make a proof.
        if !key.verifies(PROOF_LABEL, signed, proof) && !cfg!(fuzzing) {
            return None;
        }
        let header = Header::parse(signed).ok()?;
        let bond = Some(Bond(header.number.0)).filter(|bond| bond.0 != 0);
        let shard = Some(header.lane >> SHARD_SHIFT).filter(|&shard| bond.is_some() == (shard > 0))?;
        let mut input = Reader::new(signed.get(HEADER..)?);
        let (main, endpoint, key_check) = (read_rail(&mut input)?, input.u64()?, input.u16()?);
        let (presence_port, serial) = (input.u16()?, input.u32()?);
        let (token, echo) = (Token(input.u64().filter(|&token| token != 0)?), Token(input.u64()?));
        let (flags, shards) = (input.u8()?, input.u8().filter(|&shards| shards > shard)?);
        let max_datagram = input.u16().filter(|&size| usize::from(size) >= DATAGRAM_MIN)?;
        let (credit, receive_buffer, secret) = (input.u32()?, input.u32()?, mask(input.array()?, &key, token));
        let exchange = if flags & ENCRYPTS != 0 { Some(input.array()?) } else { None };
        let further = Some(input.u8().unwrap_or(0)).filter(|&count| usize::from(count) < RAILS_MAX)?;
        let further_rails: Vec<_> = (0..further).map(|_| read_rail(&mut input)).collect::<Option<_>>()?;
        let from = Address::new(main, &further_rails, presence_port, Identity { endpoint, secret, key_check });
        Some(Self {
            from,
            token,
            echo,
            confirmed: flags & CONFIRMED != 0,
            exchange,
            shard,
            shards,
            bond,
            max_datagram,
            credit,
            receive_buffer,
            serial,
            further_rails,
        })
    }
}
