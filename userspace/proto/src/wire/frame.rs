//! The frames of an established connection.

use std::ops::Range;

use super::{Ack, HEADER, Reader, Receipt, Writer};
use crate::Division;
use crate::ids::{MessageId, Sequence, Stream};
use crate::limits::{CAUSE_MAX, CUT, MESSAGE_MAX};
use crate::wire::ack::ACK;

const PADDING: u8 = 0;
const DATA: u8 = 1;
const POSTED: u8 = 3;
const ANNOUNCE: u8 = 4;
const CANCEL: u8 = 5;
const DEMAND: u8 = 6;
const GRANT: u8 = 7;
const CLOSE: u8 = 8;
const RESET: u8 = 9;
const NOTE: u8 = 10;
const TARGET: u8 = 11;
const SETTLED: u8 = 12;
const ABANDON: u8 = 13;
const RECEIPT: u8 = 14;
const DIVIDE: u8 = 15;
const ACCEPT: u8 = 16;

const EAGER: u8 = 1;
const WRITABLE: u8 = 2;

pub(crate) const DATA_HEADER: usize = 26;
/// The longest [`Control`], apart from the tail of a reset or a note.
pub(crate) const CONTROL_MAX: usize = 3 + 32;

/// Part of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub id: MessageId,
    /// The message was paid for with credit, and may arrive before its receive.
    pub eager: bool,
    /// A carrier may write it, however small it is.
    pub writable: bool,
    pub offset: u64,
    pub total: u64,
}

/// Where a sender that waits for grants stands, in payload bytes since the connection began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    pub wanted: u64,
    pub sent: u64,
    /// Acknowledged or given up for lost.
    pub settled: u64,
    pub lost: u64,
}

/// A frame that is sent again until it is acknowledged. Each may be applied twice, or late, without harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Every message of the stream before this one has a receive.
    Posted(MessageId),
    /// Messages of the stream before this one wait for their receives.
    Announce(MessageId),
    /// The message will not be taken: its receive holds only `capacity` bytes.
    Cancel {
        id: MessageId,
        capacity: u64,
    },
    Demand(Demand),
    /// The channel is over. Its eager messages cost `spent` in all.
    Reset {
        channel: u32,
        spent: u64,
    },
    /// One driver's word to the other. A later version replaces an earlier one.
    Note {
        version: u32,
    },
    /// The message may be written straight to this place, and its receive waits to hear that it is settled.
    Target(MessageId, Target),
    /// All of the message arrived, and no write of it is still on its way.
    Settled(MessageId),
    Receipt(Receipt),
    /// The message is only the first range of this one, and waits to be accepted.
    Divide(MessageId, Division),
    /// The divided message has a receive that holds it.
    Accept(MessageId),
}

#[derive(Debug)]
pub(crate) enum Frame<'a> {
    /// The range is the payload's place in the packet.
    Data(Data, Range<usize>),
    Ack(Ack<'a>),
    /// With its tail: the cause of a reset, or the text of a note.
    Control(Control, &'a [u8]),
    Grant(u64),
    Close(&'a [u8]),
    /// Like a close, from an endpoint that goes on and may connect again.
    Abandon(&'a [u8]),
    /// A frame from a later release, which is skipped.
    Unknown,
}

#[inline]
fn write_id(out: &mut Writer, id: MessageId) {
    out.u32(id.stream.channel);
    out.u32(id.stream.tag);
    out.u32(id.sequence.0);
}

#[inline]
fn read_id(input: &mut Reader) -> Option<MessageId> {
    let stream = Stream { channel: input.u32()?, tag: input.u32()? };
    Some(MessageId { stream, sequence: Sequence(input.u32()?) })
}

impl Data {
    /// The payload must follow, and end the packet.
    #[inline]
    pub fn write(&self, out: &mut Writer) {
        let out = &mut out.reserve::<DATA_HEADER>();
        out.bytes(&[DATA, (u8::from(self.eager) * EAGER) | (u8::from(self.writable) * WRITABLE)]);
        write_id(out, self.id);
        out.u48(self.offset);
        out.u48(self.total);
    }

    #[inline]
    fn parse(input: &mut Reader) -> Option<Self> {
        let input = &mut Reader::new(input.take(DATA_HEADER - 1)?);
        let flags = input.u8()?;
        let (eager, writable) = (flags & EAGER != 0, flags & WRITABLE != 0);
        Some(Self { eager, writable, id: read_id(input)?, offset: input.u48()?, total: input.u48()? })
    }

    #[inline]
    fn can_carry(&self, len: u64) -> bool {
        let end = self.offset + len;
        let ends_on_a_cut = end == self.total || (end < self.total && end.is_multiple_of(CUT));
        self.total <= MESSAGE_MAX && self.offset.is_multiple_of(CUT) && ends_on_a_cut && (len > 0 || self.total == 0)
    }
}

impl Control {
    /// Only a reset and a note have a `tail`.
    pub fn write(&self, out: &mut Writer, tail: &[u8]) {
        match *self {
            Self::Posted(id) => out.frame(POSTED, |out| write_id(out, id)),
            Self::Announce(id) => out.frame(ANNOUNCE, |out| write_id(out, id)),
            Self::Cancel { id, capacity } => out.frame(CANCEL, |out| {
                write_id(out, id);
                out.u64(capacity);
            }),
            Self::Demand(Demand { wanted, sent, settled, lost }) => {
                out.frame(DEMAND, |out| [wanted, sent, settled, lost].into_iter().for_each(|count| out.u64(count)));
            }
            Self::Reset { channel, spent } => out.frame(RESET, |out| {
                out.u32(channel);
                out.u64(spent);
                out.bytes(tail);
            }),
            Self::Note { version } => out.frame(NOTE, |out| {
                out.u32(version);
                out.bytes(tail);
            }),
            Self::Target(id, Target { address, capacity, key, generation }) => out.frame(TARGET, |out| {
                write_id(out, id);
                out.u64(address);
                out.u48(capacity);
                out.u32(key);
                out.u16(generation);
            }),
            Self::Receipt(receipt) => out.frame(RECEIPT, |out| receipt.write(out)),
            Self::Divide(id, Division { len, shards, ticket }) => out.frame(DIVIDE, |out| {
                write_id(out, id);
                out.u48(len);
                out.u32(shards);
                out.u32(ticket);
            }),
            Self::Accept(id) => out.frame(ACCEPT, |out| write_id(out, id)),
            Self::Settled(id) => out.frame(SETTLED, |out| write_id(out, id)),
        }
    }
}

pub(crate) fn write_grant(out: &mut Writer, granted: u64) {
    out.frame(GRANT, |out| out.u64(granted));
}

pub(crate) fn write_close(out: &mut Writer, cause: &str, abandons: bool) {
    out.frame(if abandons { ABANDON } else { CLOSE }, |out| out.bytes(shorten(cause).as_bytes()));
}

/// As much of a cause as a frame holds.
pub(crate) fn shorten(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(CAUSE_MAX)]
}

/// A peer's cause, as text that cannot steer a terminal.
pub(crate) fn printable(cause: &[u8]) -> String {
    String::from_utf8_lossy(cause).replace(char::is_control, " ")
}

/// Fills the packet to `len` bytes, trailer aside.
pub(crate) fn write_padding(out: &mut Writer, len: usize) {
    out.zero_until(len);
}

/// The frames of a packet. `None` as an item means that the packet is malformed.
pub(crate) struct Frames<'a> {
    input: Reader<'a>,
    head_len: usize,
    packet_len: usize,
}

impl<'a> Frames<'a> {
    /// `head` is the packet, header included; it may stop where the payload starts.
    pub fn new(head: &'a [u8], packet_len: usize) -> Self {
        Self::at(HEADER, head, packet_len)
    }

    #[inline]
    pub(super) fn at(start: usize, head: &'a [u8], packet_len: usize) -> Self {
        Self { input: Reader::new(head.get(start..).unwrap_or_default()), head_len: head.len(), packet_len }
    }

    /// The data frame and its payload, if the packet is well formed and has nothing else, as nearly all have.
    #[inline]
    pub fn only_data(mut self) -> Option<(Data, Range<usize>)> {
        (self.input.u8()? == DATA).then(|| self.parse_data())?
    }

    #[inline]
    fn parse_data(&mut self) -> Option<(Data, Range<usize>)> {
        let data = Data::parse(&mut self.input)?;
        let payload = self.head_len - self.input.rest().len()..self.packet_len;
        self.input = Reader::new(&[]);
        (payload.start <= payload.end && data.can_carry(payload.len() as u64)).then_some((data, payload))
    }

    /// Bytes after the known fields are skipped, so that a later release can add fields.
    fn parse_sized(&mut self, kind: u8) -> Option<Frame<'a>> {
        let len = self.input.u16()?;
        let body = &mut Reader::new(self.input.take(len.into())?);
        let control = |control| Frame::Control(control, &[]);
        let cause = |body: &Reader<'a>| Some(body.rest()).filter(|cause| cause.len() <= CAUSE_MAX);
        let count = |body: &mut Reader| body.u64().filter(|count| count >> 62 == 0);
        Some(match kind {
            ACK => Frame::Ack(Ack::parse(body)?),
            POSTED => control(Control::Posted(read_id(body)?)),
            ANNOUNCE => control(Control::Announce(read_id(body)?)),
            CANCEL => control(Control::Cancel { id: read_id(body)?, capacity: body.u64()? }),
            DEMAND => {
                let (wanted, sent, settled, lost) = (count(body)?, count(body)?, count(body)?, count(body)?);
                control(Control::Demand(Demand { wanted, sent, settled, lost }))
            }
            GRANT => Frame::Grant(body.u64()?),
            CLOSE => Frame::Close(cause(body)?),
            ABANDON => Frame::Abandon(cause(body)?),
            RESET => Frame::Control(Control::Reset { channel: body.u32()?, spent: count(body)? }, cause(body)?),
            NOTE => Frame::Control(Control::Note { version: body.u32()? }, cause(body)?),
            TARGET => {
                let (id, address, capacity) = (read_id(body)?, body.u64()?, body.u48()?);
                address.checked_add(capacity)?;
                control(Control::Target(id, Target { address, capacity, key: body.u32()?, generation: body.u16()? }))
            }
            SETTLED => control(Control::Settled(read_id(body)?)),
            RECEIPT => control(Control::Receipt(Receipt::parse(body)?)),
            DIVIDE => {
                let (id, len) = (read_id(body)?, body.u48().filter(|&len| len <= MESSAGE_MAX)?);
                let (shards, ticket) = (body.u32().filter(|&shards| shards != 0)?, body.u32()?);
                control(Control::Divide(id, Division { len, shards, ticket }))
            }
            ACCEPT => control(Control::Accept(read_id(body)?)),
            _ => Frame::Unknown,
        })
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Option<Frame<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.input.u8()? {
            PADDING => None,
            DATA => Some(self.parse_data().map(|(data, payload)| Frame::Data(data, payload))),
            kind => Some(self.parse_sized(kind)),
        }
    }
}

/// Where a carrier may write a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub capacity: u64,
    pub key: u32,
    /// Only this generation of the carrier may, so that dropping it withdraws every target.
    pub generation: u16,
}
