//! What subscribers ask of a publisher or of each other, and the answers.
//!
//! A [`Request`] goes on tag 0, and names the tag of its reply, whose first byte is one of the kinds below.

use braid_codec::{Codec, Malformed};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Long enough that a request costs little beside it, and short enough to be passed on soon and hashed in the cache.
pub const PIECE: usize = 512 << 10;
pub const REPLY_MAX: usize = 1 + braid_codec::bound(PIECE);
/// Enough for a part of 4 TiB.
pub const MANIFEST_MAX: usize = 256 << 20;

pub const CHANNEL: u32 = 0;
pub const REQUESTS: u32 = 0;

/// A request is for a manifest; for a piece, from whoever the publisher likes; or for one from itself. The last kind says that
/// the subscriber has done with the version, and has no reply.
pub const MANIFEST: u8 = 0;
pub const ANYWHERE: u8 = 1;
pub const HERE: u8 = 2;
pub const DONE: u8 = 3;

/// A reply is that the thing is not there; a piece or a manifest; deltas, each after its length; or lines with addresses.
pub const MISSING: u8 = 0;
pub const WHOLE: u8 = 1;
pub const DELTAS: u8 = 2;
pub const ELSEWHERE: u8 = 3;

pub type Hash = u128;
/// The hash of what a subscriber has of a piece, and of what it wants.
pub type Step = (Hash, Hash);

pub fn hash(bytes: &[u8]) -> Hash {
    twox_hash::XxHash3_128::oneshot(bytes)
}

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Request {
    pub kind: u8,
    pub tag: U32,
    /// The hash of its manifest.
    pub version: U128,
    pub piece: U32,
    pub has: U128,
    pub wants: U128,
}

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Entry {
    pub hash: U128,
    pub len: U32,
    /// The size of its elements.
    pub size: u8,
}

/// One part of a version. The hash of its bytes stands for the whole of it.
#[derive(Clone, Default)]
pub struct Manifest {
    pub description: String,
    pub entries: Vec<Entry>,
}

impl Manifest {
    pub fn to_bytes(&self) -> Vec<u8> {
        [U64::new(self.entries.len() as u64).as_bytes(), self.entries.as_bytes(), self.description.as_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (count, rest) = U64::read_from_prefix(bytes).ok()?;
        let (entries, description) = <[Entry]>::ref_from_prefix_with_elems(rest, count.get() as usize).ok()?;
        Some(Self { description: str::from_utf8(description).ok()?.into(), entries: entries.into() })
    }
}

/// Turns `piece` into what the reply leads to.
pub fn apply(codec: &mut Codec, reply: &[u8], piece: &mut [u8]) -> Result<(), Malformed> {
    match reply.split_first().ok_or(Malformed)? {
        (&WHOLE, coded) => codec.decode(coded, piece),
        (&DELTAS, mut deltas) => {
            while let Ok((len, rest)) = U32::read_from_prefix(deltas) {
                let delta;
                (delta, deltas) = rest.split_at_checked(len.get() as usize).ok_or(Malformed)?;
                codec.apply_delta(delta, piece)?;
            }
            Ok(())
        }
        _ => Err(Malformed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mutated_manifest_is_refused_or_reads_back_and_no_reply_panics() {
        let entry = Entry { hash: 7.into(), len: 9.into(), size: 2 };
        let (good, mut random) =
            (Manifest { description: "[é]".into(), entries: vec![entry; 3] }.to_bytes(), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let mut bytes = good[..random.usize(1..=good.len())].to_vec();
            let at = random.usize(..bytes.len());
            bytes[at] = random.choice([0, 1, 2, 255]).unwrap();
            assert!(Manifest::parse(&bytes).is_none_or(|manifest| manifest.to_bytes() == bytes));
            crate::fuzz(&bytes);
        }
    }
}
