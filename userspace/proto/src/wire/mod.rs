//! The wire format. Every number is little-endian, and every parser takes any bytes without panicking.

mod ack;
mod chunk;
mod cursor;
mod frame;
mod hello;
mod receipt;
mod template;
#[cfg(test)]
mod tests;

pub(crate) use crate::wire::receipt::Receipt;
pub(crate) use ack::{Ack, AckFields, AckSample, RANGES_MAX, SAMPLES_MAX, WINDOW};
pub use chunk::CHUNK_BIT;
pub(crate) use chunk::{CHUNK_LANE, ChunkHeader};
pub(crate) use cursor::{Reader, Writer};
pub use frame::Target;
pub(crate) use frame::{CONTROL_MAX, Control, DATA_HEADER, Data, Demand, Frame, Frames, write_padding};
pub(crate) use frame::{printable, shorten, write_close, write_grant};
pub(crate) use hello::Hello;
pub(crate) use template::Template;

use crate::ids::{PacketNumber, Token};
pub use crate::limits::VERSION;

/// Bytes of CRC32C at the end of each packet.
pub const TRAILER: usize = 4;

/// Bytes before a packet's frames.
pub const HEADER: usize = 20;

/// What a datagram with only a data frame holds besides the payload.
pub const DATA_OVERHEAD: usize = HEADER + DATA_HEADER + TRAILER;

const ACK_NOW: u8 = 1;
/// The body is encrypted and the trailer is an AEAD tag. Whoever opens the packet clears this.
const SEALED: u8 = 2;
const FLAGS_AT: usize = 2;
const CLASS_SHIFT: u8 = 5;

/// The byte at this offset, shifted right by so many bits, is the shard that a packet is for.
pub const SHARD_AT: usize = 3;
pub const SHARD_SHIFT: u8 = 1;

#[inline]
pub fn shard_of(packet: &[u8]) -> usize {
    packet.get(SHARD_AT).map_or(0, |lane| usize::from(lane >> SHARD_SHIFT))
}

/// Appends the trailer to the first `len` bytes of `buffer`, and returns the datagram's length.
pub fn seal(buffer: &mut [u8], len: usize) -> usize {
    seal_with(buffer, len, &[])
}

/// Appends `payload` and then the trailer to the first `head` bytes of `buffer`, and returns the datagram's length.
#[inline]
pub fn seal_with(buffer: &mut [u8], head: usize, payload: &[u8]) -> usize {
    let len = head + payload.len();
    let crc = braid_crc::copy_and_crc32c(&mut buffer[..len], payload);
    buffer[len..len + TRAILER].copy_from_slice(&crc.to_le_bytes());
    len + TRAILER
}

/// The trailer of a packet that is sent from where its parts lie.
pub fn trailer(head: &[u8], payload: &[u8]) -> [u8; TRAILER] {
    braid_crc::crc32c_of_parts(head, payload).to_le_bytes()
}

/// The packet in `datagram` without its trailer, if the checksum holds.
pub fn verify(datagram: &[u8]) -> Option<&[u8]> {
    let (packet, trailer) = datagram.split_last_chunk::<TRAILER>()?;
    (packet.len() >= HEADER && braid_crc::crc32c(packet) == u32::from_le_bytes(*trailer)).then_some(packet)
}

/// Bytes that encryption adds to a datagram: a tag in place of the trailer.
pub const SEAL_GROWTH: usize = 16 - TRAILER;

/// What a cipher must know of a packet, from its header alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outline {
    /// A hello, which proves the key by itself and is never encrypted.
    Hello,
    Frames {
        token: u64,
        number: u64,
    },
}

/// `None` for a packet with no valid header.
pub fn outline(packet: &[u8]) -> Option<Outline> {
    let mut header: [u8; HEADER] = *packet.first_chunk()?;
    mark_sealed(&mut header, false);
    let Header { kind, token, number, .. } = match Header::parse(&header) {
        // It could end the connection whose token it bears, so it must pass that one's cipher too.
        Err(HeaderError::Version { token, .. }) => return Some(Outline::Frames { token: token.0, number: 0 }),
        header => header.ok()?,
    };
    Some(if kind == Kind::Hello { Outline::Hello } else { Outline::Frames { token: token.0, number: number.0 } })
}

pub fn mark_sealed(header: &mut [u8], sealed: bool) {
    header[FLAGS_AT] = header[FLAGS_AT] & !SEALED | if sealed { SEALED } else { 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Frames = 0,
    Hello = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    /// Asks for an acknowledgement at once, with a delay sample for this packet.
    pub ack_now: bool,
    pub class: u8,
    /// The shard, and below it the bit of a chunk.
    pub lane: u8,
    /// The receiver's token; in a hello, its endpoint id.
    pub token: Token,
    pub number: PacketNumber,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum HeaderError {
    Malformed,
    /// Every version keeps its number and the token where they are now, so that it can refuse the others.
    Version {
        theirs: u8,
        token: Token,
    },
}

impl Header {
    pub fn new(kind: Kind, token: Token, number: PacketNumber, ack_now: bool) -> Self {
        Self { kind, ack_now, class: 0, lane: 0, token, number }
    }

    #[inline]
    pub fn write(&self, out: &mut Writer) {
        let flags = if self.ack_now { ACK_NOW } else { 0 } | self.class << CLASS_SHIFT;
        let out = &mut out.reserve::<HEADER>();
        out.bytes(&[VERSION, self.kind as u8, flags, self.lane]);
        out.u64(self.token.0);
        out.u64(self.number.0);
    }

    #[inline]
    pub fn parse(packet: &[u8]) -> Result<Self, HeaderError> {
        let mut input = Reader::new(packet);
        let fields = (|| Some((input.array()?, Token(input.u64()?), PacketNumber(input.u64()?))))();
        let ([version, kind, flags, lane], token, number) = fields.ok_or(HeaderError::Malformed)?;
        if version != VERSION {
            return Err(HeaderError::Version { theirs: version, token });
        }
        let kind = match kind {
            0 => Kind::Frames,
            1 => Kind::Hello,
            _ => return Err(HeaderError::Malformed),
        };
        // The top bit of a number stays clear, so that arithmetic on numbers cannot overflow.
        if flags & SEALED != 0 || number.0 >> 63 != 0 {
            return Err(HeaderError::Malformed);
        }
        Ok(Self { kind, ack_now: flags & ACK_NOW != 0, class: flags >> CLASS_SHIFT, lane, token, number })
    }
}
