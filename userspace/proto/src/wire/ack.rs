//! The acknowledgement frame.

use std::ops::Range;
use std::time::Duration;

use super::{Reader, Writer};
use crate::ids::PacketNumber;

pub(crate) const RANGES_MAX: usize = 96;
pub(crate) const SAMPLES_MAX: usize = 16;
/// How far below the largest number an acknowledgement can reach.
pub(crate) const WINDOW: u64 = u16::MAX as u64;

const RANGE_LEN: usize = 4;
const SAMPLE_LEN: usize = 7;
const FIXED_LEN: usize = 3 + 28;

const STEERED: u8 = 1;
const STALLED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AckFields {
    pub largest: PacketNumber,
    /// The total cost of eager messages that may have been sent since the connection began.
    pub credit: u64,
    /// Payload bytes that arrived with ECN's CE mark, wrapping.
    pub marked: u32,
    /// How many peers are part-way through a message to the acknowledging endpoint.
    pub senders: u16,
    /// The acknowledging endpoint's clock in nanoseconds, wrapping. Only its differences mean anything.
    pub clock: u32,
}

/// What the sender needs to turn one packet's acknowledgement into a delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AckSample {
    pub number: PacketNumber,
    /// How long the receiver had the packet before it acknowledged.
    pub hold: Duration,
    pub steered: bool,
    /// The packet may have waited unread for a descheduled receiver.
    pub stalled: bool,
}

#[derive(Debug)]
pub(crate) struct Ack<'a> {
    pub fields: AckFields,
    /// A close follows in the same packet, so this is the last word on what arrived. The connection sets it.
    pub closing: bool,
    ranges: &'a [[u8; RANGE_LEN]],
    samples: &'a [[u8; SAMPLE_LEN]],
}

impl<'a> Ack<'a> {
    /// The frame's length, if it is offered this many ranges and samples.
    pub fn len_with(ranges: usize, samples: usize) -> usize {
        FIXED_LEN + ranges.min(RANGES_MAX) * RANGE_LEN + samples.min(SAMPLES_MAX) * SAMPLE_LEN
    }

    /// Ranges and samples must lie within [`WINDOW`] of the largest number.
    pub fn write(
        out: &mut Writer,
        fields: AckFields,
        ranges: impl Iterator<Item = Range<u64>>,
        samples: impl Iterator<Item = AckSample>,
    ) {
        let back = |number: u64| (fields.largest.0 - number) as u16;
        out.frame(ACK, |out| {
            out.u64(fields.largest.0);
            out.u64(fields.credit);
            out.u32(fields.marked);
            out.u16(fields.senders);
            out.u32(fields.clock);
            let counts = out.len();
            out.u16(0);
            for range in ranges.take(RANGES_MAX) {
                out.u16(back(range.end - 1));
                out.u16((range.end - range.start) as u16);
                out.written()[counts] += 1;
            }
            for sample in samples.take(SAMPLES_MAX) {
                out.u16(back(sample.number.0));
                out.u32(u32::try_from(sample.hold.as_nanos()).unwrap_or(u32::MAX));
                out.u8(if sample.steered { STEERED } else { 0 } | if sample.stalled { STALLED } else { 0 });
                out.written()[counts + 1] += 1;
            }
        });
    }

    pub fn parse(input: &mut Reader<'a>) -> Option<Self> {
        let largest = PacketNumber(input.u64().filter(|largest| largest >> 63 == 0)?);
        let (credit, marked, senders, clock) = (input.u64()?, input.u32()?, input.u16()?, input.u32()?);
        let fields = AckFields { largest, credit, marked, senders, clock };
        let [ranges, samples] = input.array()?.map(usize::from);
        let ranges = input.take(ranges * RANGE_LEN)?.as_chunks().0;
        let samples = input.take(samples * SAMPLE_LEN)?.as_chunks().0;
        Some(Self { fields, closing: false, ranges, samples })
    }

    /// The acknowledged packet numbers, highest range first.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.ranges.iter().map(|&[b0, b1, l0, l1]| {
            let end = (self.fields.largest.0 + 1).saturating_sub(u16::from_le_bytes([b0, b1]).into());
            end.saturating_sub(u16::from_le_bytes([l0, l1]).into())..end
        })
    }

    pub fn samples(&self) -> impl Iterator<Item = AckSample> {
        self.samples.iter().map(|&[b0, b1, h0, h1, h2, h3, flags]| AckSample {
            number: PacketNumber(self.fields.largest.0.saturating_sub(u16::from_le_bytes([b0, b1]).into())),
            hold: Duration::from_nanos(u32::from_le_bytes([h0, h1, h2, h3]).into()),
            steered: flags & STEERED != 0,
            stalled: flags & STALLED != 0,
        })
    }
}

pub(crate) const ACK: u8 = 2;
