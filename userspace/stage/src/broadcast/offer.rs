//! The description of one batch: a stretch of the tree that holds at most [`BATCH`] bytes of files.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::name::{NAME_MAX, Name};
use crate::wire::{Reader, put_name};

/// A rank passes a batch on only once it has all of it, so each adds this much to the chain's delay: 21 ms at 400 Mb/s.
pub(super) const BATCH: usize = 1 << 20;
/// So that an offer never waits for its receive.
pub(super) const OFFER_MAX: usize = braid::EAGER_MAX;
/// An offer of this length may have no room for another file and its first piece.
pub(super) const OFFER_FULL: usize = OFFER_MAX - NAME_MAX - 128;
/// Set-user-id, set-group-id and sticky bits are not copied, since the owner is not.
pub(super) const PERMISSIONS: u32 = 0o777;

const DIRECTORY: u8 = 1;
const FILE: u8 = 2;
const PIECE: u8 = 3;
const END: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub name: Name,
    pub size: u64,
    pub mode: u32,
    pub modified: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Directory {
        name: Name,
        mode: u32,
    },
    /// Its pieces follow, in order, until they add up to its size.
    File(Header),
    Piece {
        len: usize,
        digest: Digest,
    },
    /// The tree is complete.
    End,
}

impl Item {
    pub fn encode(&self, offer: &mut Vec<u8>) {
        match self {
            Self::Directory { name, mode } => {
                offer.push(DIRECTORY);
                put_name(offer, name);
                offer.extend(mode.to_le_bytes());
            }
            Self::File(Header { name, size, mode, modified }) => {
                let nanos = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
                offer.push(FILE);
                put_name(offer, name);
                offer.extend(size.to_le_bytes());
                offer.extend(mode.to_le_bytes());
                offer.extend(u64::try_from(nanos).unwrap_or(u64::MAX).to_le_bytes());
            }
            Self::Piece { len, digest } => {
                offer.push(PIECE);
                offer.extend((*len as u32).to_le_bytes());
                offer.extend(digest);
            }
            Self::End => offer.push(END),
        }
    }
}

/// Reads a run's offers in turn, and accepts only items that are in order.
#[derive(Default)]
pub(crate) struct Decoder {
    /// Bytes of the present file that no piece has covered.
    owed: u64,
    pub has_ended: bool,
}

impl Decoder {
    pub fn decode(&mut self, offer: &[u8]) -> Result<Vec<Item>> {
        let (mut reader, mut items, mut bytes) = (Reader(offer), Vec::new(), 0);
        while !reader.0.is_empty() {
            let kind = reader.u8()?;
            if self.has_ended || (kind == PIECE) != (self.owed > 0) {
                return Err(Error::Malformed("an item is out of order"));
            }
            items.push(match kind {
                DIRECTORY => Item::Directory { name: reader.name()?, mode: reader.u32()? & PERMISSIONS },
                FILE => {
                    let (name, size, mode) = (reader.name()?, reader.u64()?, reader.u32()? & PERMISSIONS);
                    self.owed = i64::try_from(size).or(Err(Error::Malformed("a file is too large")))? as u64;
                    Item::File(Header { name, size, mode, modified: UNIX_EPOCH + Duration::from_nanos(reader.u64()?) })
                }
                PIECE => {
                    let len = reader.u32()? as usize;
                    bytes += len;
                    if len == 0 || len as u64 > self.owed || bytes > BATCH {
                        return Err(Error::Malformed("a piece does not fit"));
                    }
                    self.owed -= len as u64;
                    Item::Piece { len, digest: reader.array()? }
                }
                END => {
                    self.has_ended = true;
                    Item::End
                }
                _ => return Err(Error::Malformed("an item is of no known kind")),
            });
        }
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use super::*;
    use crate::wire::mutated;

    fn sample() -> (Vec<Item>, Vec<u8>) {
        let name = |text: &str| Name::new(text.as_bytes()).unwrap();
        let file = |text, size| Item::File(Header { name: name(text), size, mode: 0o644, modified: UNIX_EPOCH });
        let piece = |len| Item::Piece { len, digest: [7; 32] };
        let directory = Item::Directory { name: name("a."), mode: 0o755 };
        let items = vec![directory, file("a./b", 9), piece(4), piece(5), file("a./.c", 0), Item::End];
        let mut offer = Vec::new();
        items.iter().for_each(|item| item.encode(&mut offer));
        (items, offer)
    }

    #[test]
    fn an_offer_reads_as_it_was_written() {
        let (items, offer) = sample();
        assert_eq!(Decoder::default().decode(&offer).unwrap(), items);
    }

    #[test]
    fn no_damaged_offer_names_a_place_outside_or_overfills_a_file() {
        let (offer, mut random, mut accepted) = (sample().1, fastrand::Rng::with_seed(1), 0);
        for _ in 0..50_000 {
            let Ok(items) = Decoder::default().decode(&mutated(&offer, &mut random)) else { continue };
            accepted += 1;
            let mut owed = 0u64;
            for item in items {
                if let Item::Directory { name, mode } | Item::File(Header { name, mode, .. }) = &item {
                    assert!(name.as_ref().components().all(|part| matches!(part, Component::Normal(_))), "{name:?}");
                    assert_eq!((owed, mode & !PERMISSIONS), (0, 0));
                }
                match item {
                    Item::File(header) => owed = header.size,
                    Item::Piece { len, .. } => owed = owed.checked_sub(len as u64).unwrap(),
                    _ => {}
                }
            }
        }
        assert!((1000..49_000).contains(&accepted), "{accepted}");
    }
}
