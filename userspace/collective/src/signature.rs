//! What a rank says that it is doing, so that ranks which disagree find out.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};

use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp, TYPE_NAME_LEN};
use crate::error::{SAME_CALLS, SAME_ORIGINS};

pub(crate) const SIGNATURE_LEN: usize = size_of::<Signature>();
/// Raised whenever a change to the signature or to a schedule would stop two releases from working together.
const VERSION: u8 = 3;
const NONE: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    Survey,
}

impl Kind {
    const NAMES: [&str; 10] = [
        "all_reduce",
        "reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "gather",
        "scatter",
        "barrier",
        "measure",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Blocks that are equal here may not be on another rank, so the record of an all-to-all always says that they can vary.
    pub fn recorded_name(self) -> &'static str {
        if self == Self::AllToAll { "all_to_all_v" } else { self.name() }
    }
}

/// Who makes a call, as digests of names.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub callback: Option<u64>,
    pub thread: u64,
}

/// Sent as it lies in memory, at the head of each message of an agreement. A field that does not apply is all ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Signature {
    version: u8,
    collective: u8,
    op: u8,
    algorithm: u8,
    /// A rank in the whole job.
    root: u32,
    len: u64,
    /// The length of what this call is a part of.
    whole_len: u64,
    /// A digest of all else that shapes the schedule.
    layout: u64,
    /// A digest of the name of the callback that made the call.
    callback: u64,
    data_type: [u8; TYPE_NAME_LEN],
}

impl Signature {
    pub fn new(collective: Kind) -> Self {
        Self { version: VERSION, collective: collective as u8, ..bytemuck::pod_read_unaligned(&[NONE; SIGNATURE_LEN]) }
    }

    pub fn of(self, data_type: DataType) -> Self {
        Self { data_type: data_type.padded_name(), ..self }
    }

    pub fn sized(self, len: usize) -> Self {
        Self { len: len as u64, ..self }
    }

    pub fn reducing(self, op: ReduceOp) -> Self {
        Self { op: op.code(), ..self }
    }

    pub fn rooted(self, root: braid::Rank) -> Self {
        Self { root: root.0 as u32, ..self }
    }

    pub fn part_of(self, whole_len: Option<usize>) -> Self {
        Self { whole_len: whole_len.map_or(u64::MAX, |len| len as u64), ..self }
    }

    pub fn scheduled(self, algorithm: Algorithm, layout: u64) -> Self {
        Self { algorithm: algorithm as u8, layout, ..self }
    }

    pub fn made_by(self, callback: Option<u64>) -> Self {
        Self { callback: callback.unwrap_or(u64::MAX), ..self }
    }

    /// Splits a message into its signature and what follows.
    pub fn parse(message: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = message.split_first_chunk::<SIGNATURE_LEN>()?;
        Some((bytemuck::pod_read_unaligned::<Self>(head), rest)).filter(|(signature, _)| signature.version == VERSION)
    }

    pub fn name(&self) -> &'static str {
        name_in(&Kind::NAMES, self.collective).unwrap_or("an unknown collective")
    }

    /// Whether the two differ at most in their schedules.
    pub fn is_same_call(&self, other: &Self) -> bool {
        *self == Self { algorithm: self.algorithm, layout: self.layout, ..*other }
    }

    /// Descriptions of two different signatures, and what to do about it.
    pub fn contrast(&self, other: &Self) -> (String, String, &'static str) {
        if self.callback != other.callback {
            let origin = |signature: &Self| match signature.callback {
                u64::MAX => format!("{} outside any callback", signature.call()),
                callback => format!("{} from callback {callback:x}", signature.call()),
            };
            return (origin(self), origin(other), SAME_ORIGINS);
        }
        if !self.is_same_call(other) {
            return (self.call(), other.call(), SAME_CALLS);
        }
        let schedule = |signature: &Self| match name_in(&Algorithm::ALL.map(Algorithm::name), signature.algorithm) {
            Some(name) if self.algorithm != other.algorithm => format!("{} by {name}", signature.call()),
            Some(name) => format!("{} by {name} in layout {:x}", signature.call(), signature.layout),
            None => format!("{} by measurement", signature.call()),
        };
        (schedule(self), schedule(other), "give every rank the same BRAID_ALGO and the same deterministic mode")
    }

    pub fn call(&self) -> String {
        let mut text = self.name().to_owned();
        let mut add = |applies: bool, part: std::fmt::Arguments| {
            if applies {
                let _ = text.write_fmt(part);
            }
        };
        let data_type = self.data_type.escape_ascii().to_string();
        add(self.op != NONE, format_args!(" ({})", name_in(&ReduceOp::NAMES, self.op).unwrap_or("unknown")));
        add(self.len != u64::MAX, format_args!(" of {} bytes", self.len));
        add(self.data_type[0] != NONE, format_args!(" of {}", data_type.trim_end()));
        add(self.whole_len != u64::MAX, format_args!(" as part of {} bytes", self.whole_len));
        add(self.root != u32::MAX, format_args!(" with root {}", self.root));
        text
    }
}

fn name_in(names: &[&'static str], code: u8) -> Option<&'static str> {
    names.get(usize::from(code)).copied()
}

pub(crate) fn digest_of_name(name: &str) -> u64 {
    digest(name.bytes().map(usize::from))
}

/// The same on every host and in every release, as the standard library's hashers are not.
pub(crate) fn digest(words: impl IntoIterator<Item = usize>) -> u64 {
    /// 2⁶⁴ over the golden ratio.
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let stir = |state: u64| (state ^ (state >> 29)).wrapping_mul(ODD);
    words.into_iter().fold(ODD, |state, word| stir(stir(state ^ word as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Signature {
        Signature::new(Kind::Reduce).of(DataType::BF16).sized(6).reducing(ReduceOp::Max).rooted(braid::Rank(2))
    }

    #[test]
    fn a_call_is_described_by_the_fields_that_apply() {
        assert_eq!(example().call(), "reduce (max) of 6 bytes of bf16 with root 2");
        assert_eq!(Signature::new(Kind::Barrier).call(), "barrier");
    }

    #[test]
    fn a_damaged_signature_is_refused_or_described_differently() {
        let (own, mut random) = (example().scheduled(Algorithm::Tree, 9), fastrand::Rng::with_seed(1));
        for _ in 0..10_000 {
            let mut message = bytemuck::bytes_of(&own).to_vec();
            message[random.usize(..SIGNATURE_LEN)] ^= random.u8(1..);
            message.resize(random.usize(SIGNATURE_LEN - 2..SIGNATURE_LEN + 8), 0);
            if let Some((other, _)) = Signature::parse(&message) {
                let (one, another, _) = own.contrast(&other);
                assert_ne!(one, another);
            }
        }
    }
}
