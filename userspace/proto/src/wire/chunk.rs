//! The packets of the placement lane, each of which is one chunk on a TCP socket.

use std::ops::Range;

use super::{Data, Frames, HEADER, Header, Kind, Reader, Writer};
use crate::SocketId;
use crate::ids::{PacketNumber, Token};
use crate::wire::receipt::Receipt;

/// Set in a chunk's lane.
pub(crate) const CHUNK_LANE: u8 = 1;

/// Set in a chunk's packet number, which keeps its cipher's nonces apart from the datagram lane's.
pub const CHUNK_BIT: u64 = 1 << 62;

/// What lies between the header and the data frame.
const FIELDS: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChunkHeader {
    pub socket: SocketId,
    pub number: u64,
    /// The number of the socket's chunk before this one, or 0.
    pub previous: u64,
    /// For chunks that went the other way.
    pub receipt: Option<Receipt>,
}

impl ChunkHeader {
    /// A data frame must follow.
    pub fn write(&self, out: &mut Writer, token: Token, class: u8, lane: u8) {
        let header = Header::new(Kind::Frames, token, PacketNumber(CHUNK_BIT | self.number), false);
        Header { lane: lane | CHUNK_LANE, class, ..header }.write(out);
        Receipt { socket: self.socket, number: self.previous }.write(out);
        self.receipt.unwrap_or(Receipt { socket: SocketId(0), number: 0 }).write(out);
    }

    /// With its data frame, and the payload's place in the packet.
    pub fn parse(header: Header, head: &[u8], len: usize) -> Option<(Self, Data, Range<usize>)> {
        let input = &mut Reader::new(head.get(HEADER..)?);
        let (own, receipt) = (Receipt::parse(input)?, Receipt::parse(input)?);
        let number = Some(header.number.0 ^ CHUNK_BIT).filter(|number| number >> 48 == 0)?;
        let (data, payload) = Frames::at(HEADER + FIELDS, head, len).only_data()?;
        let receipt = Some(receipt).filter(|receipt| receipt.number != 0);
        Some((Self { socket: own.socket, number, previous: own.number, receipt }, data, payload))
    }
}
