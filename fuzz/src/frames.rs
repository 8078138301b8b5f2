//! Frames that are nearly right, since random bytes seldom name a message that exists.

use arbitrary::Arbitrary;
use braid_proto::Stream;
use braid_proto::limits::CUT;

/// Every type of frame, and one that is unknown.
const KINDS: u8 = 18;

/// One of four streams, and a sequence on either side of zero.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Name(u8);

impl Name {
    pub fn stream(self) -> Stream {
        Stream { channel: (self.0 & 1).into(), tag: (self.0 >> 1 & 1).into() }
    }

    fn bytes(self) -> Vec<u8> {
        let sequence = i32::from(self.0.cast_signed() >> 2).cast_unsigned();
        [self.stream().channel, self.stream().tag, sequence].map(u32::to_le_bytes).concat()
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Size {
    Bytes(u8),
    Cuts(u8),
    Pages(u8),
}

impl Size {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Bytes(count) => count.into(),
            Self::Cuts(count) => u64::from(count) * CUT,
            Self::Pages(count) => u64::from(count) * 4096,
        }
    }
}

#[derive(Arbitrary, Debug)]
pub enum Frame {
    Data {
        name: Name,
        eager: bool,
        total: Size,
        first_cut: u8,
        cuts: u8,
    },
    Ack {
        behind: u8,
        credit: u64,
        marked: u32,
        senders: u16,
        clock: u32,
        ranges: Vec<(u8, u8)>,
        samples: Vec<(u8, u32, u8)>,
    },
    Divide {
        name: Name,
        len: Size,
        shards: u8,
    },
    /// POSTED, ANNOUNCE, CANCEL and others, with a message's name first.
    Named {
        kind: u8,
        name: Name,
        rest: u64,
    },
    Sized {
        kind: u8,
        body: Vec<u8>,
    },
    Bytes(Vec<u8>),
}

impl Frame {
    /// `last_number` is that of the latest packet that the target sent.
    pub fn write(&self, out: &mut Vec<u8>, last_number: u64) {
        match self {
            Self::Data { name, eager, total, first_cut, cuts } => {
                let (total, offset) = (total.bytes(), u64::from(*first_cut) * CUT);
                let len = total.saturating_sub(offset).min(u64::from(*cuts) * CUT);
                out.extend([1, (*eager).into()]);
                out.extend([&name.bytes(), &offset.to_le_bytes()[..6], &total.to_le_bytes()[..6]].concat());
                out.resize(out.len() + len as usize, 0);
            }
            Self::Ack { behind, credit, marked, senders, clock, ranges, samples } => {
                let mut body = [last_number.saturating_sub((*behind).into()), *credit].map(u64::to_le_bytes).concat();
                body.extend(marked.to_le_bytes());
                body.extend(senders.to_le_bytes());
                body.extend(clock.to_le_bytes());
                body.extend([ranges.len() as u8, samples.len() as u8]);
                body.extend(ranges.iter().flat_map(|&(back, len)| [back, 0, len, 0]));
                for &(back, hold, flags) in samples {
                    body.extend([&[back, 0][..], &hold.to_le_bytes(), &[flags]].concat());
                }
                write_sized(out, 2, &body);
            }
            Self::Divide { name, len, shards } => {
                let fields = [&name.bytes(), &len.bytes().to_le_bytes()[..6], &[shards % 16, 0, 0, 0], &[0; 4]];
                write_sized(out, 15, &fields.concat());
            }
            Self::Named { kind, name, rest } => {
                write_sized(out, kind % KINDS, &[&name.bytes(), &rest.to_le_bytes()[..]].concat());
            }
            Self::Sized { kind, body } => write_sized(out, kind % KINDS, body),
            Self::Bytes(bytes) => out.extend(bytes),
        }
    }
}

fn write_sized(out: &mut Vec<u8>, kind: u8, body: &[u8]) {
    out.push(kind);
    out.extend((body.len() as u16).to_le_bytes());
    out.extend(body);
}
