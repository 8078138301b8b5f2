//! What a publisher keeps: a copy of the newest version, the deltas that led to it, and older versions that are being read.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid::Address;
use braid_codec::Codec;

use crate::publisher::Tensor;
use crate::wire::{DELTAS, ELSEWHERE, Entry, Hash, MISSING, Manifest, PIECE, Step, WHOLE, hash};

/// A piece's deltas take at most this part of its length. Beyond that, the piece itself is not much longer.
const HISTORY_SHARE: usize = 2;
const HISTORY_MAX: usize = 256;
/// Older versions that are kept for subscribers in the middle of them. Without that, a slow one might never get any.
const PINNED_MAX: usize = 2;
/// A subscriber that has asked for nothing for this long is no longer in the middle of anything.
const READER_LIFE: Duration = Duration::from_secs(10);
/// Of those who have asked for something, the last so many are named to the next. Each then serves at most as many.
const RELAYS_NAMED: usize = 3;

#[derive(Clone, Default)]
struct Piece {
    bytes: Arc<Vec<u8>>,
    /// Oldest first, each with the hash that it applies to.
    history: VecDeque<(Hash, Arc<[u8]>)>,
}

#[derive(Clone, Default)]
struct Version {
    id: Hash,
    manifest: Manifest,
    pieces: Vec<Piece>,
    readers: HashMap<Address, Instant>,
    askers: HashMap<Step, VecDeque<Address>>,
}

#[derive(Default)]
pub struct Store {
    /// The newest is the last.
    versions: Vec<Version>,
    codec: Codec,
}

impl Store {
    /// Returns the new version's hash, and the length of its manifest.
    pub fn publish(&mut self, tensors: &[Tensor], description: &str) -> (Hash, usize) {
        self.forget_readers(|_| false);
        let last = self.versions.pop().unwrap_or_default();

        if !last.readers.is_empty() && self.versions.len() < PINNED_MAX {
            self.versions.push(last.clone());
        }
        let mut old = last.manifest.entries.into_iter().zip(last.pieces);
        let mut new = Version {
            manifest: Manifest { description: description.into(), entries: Vec::new() },
            ..Version::default()
        };
        for (bytes, size) in
            tensors.iter().flat_map(|tensor| tensor.bytes.chunks(PIECE).map(|bytes| (bytes, tensor.element_size)))
        {
            let entry = Entry { hash: hash(bytes).into(), len: (bytes.len() as u32).into(), size: size.min(16) as u8 };
            new.pieces.push(match old.next().filter(|(before, _)| before.len == entry.len) {
                Some((before, piece)) if before.hash == entry.hash => piece,
                Some((before, piece)) => piece.replaced(before.hash.get(), bytes, size, &mut self.codec),
                None => Piece { bytes: Arc::new(bytes.into()), history: VecDeque::new() },
            });
            new.manifest.entries.push(entry);
        }
        let manifest = new.manifest.to_bytes();
        new.id = hash(&manifest);
        self.versions.push(new);
        (hash(&manifest), manifest.len())
    }

    /// Also those that have long been silent. An older version goes with its last reader.
    pub fn forget_readers(&mut self, is_done: impl Fn(&Address) -> bool) {
        for version in &mut self.versions {
            version.readers.retain(|reader, asked| asked.elapsed() < READER_LIFE && !is_done(reader));
        }

        let newest = self.versions.pop();
        self.versions.retain(|version| !version.readers.is_empty());
        self.versions.extend(newest);
    }

    fn read(&mut self, id: Hash, reader: Address) -> Option<(&mut Version, &mut Codec)> {
        let version = self.versions.iter_mut().rfind(|version| version.id == id)?;
        version.readers.insert(reader, Instant::now());
        Some((version, &mut self.codec))
    }

    pub fn manifest(&mut self, id: Hash, reader: Address) -> Vec<u8> {
        self.read(id, reader)
            .map_or(vec![MISSING], |(version, _)| [&[WHOLE], &version.manifest.to_bytes()[..]].concat())
    }

    /// The way to a piece from what has the hash `has`, or where to get that if the publisher `may_refer`.
    pub fn piece(&mut self, id: Hash, reader: Address, index: usize, has: Hash, may_refer: bool) -> Vec<u8> {
        let Some((version, codec)) = self.read(id, reader).filter(|(version, _)| index < version.pieces.len()) else {
            return vec![MISSING];
        };
        let (entry, piece) = (version.manifest.entries[index], &version.pieces[index]);
        let first = piece.history.iter().rposition(|(base, _)| *base == has);
        // The whole piece serves anybody, whatever they have.
        let askers = version.askers.entry((first.map_or(0, |_| has), entry.hash.get())).or_default();
        askers.retain(|asker| *asker != reader);
        let others: Vec<_> = askers.iter().map(Address::to_string).collect();
        askers.truncate(RELAYS_NAMED - 1);
        askers.push_front(reader);
        if may_refer && !others.is_empty() {
            return [&[ELSEWHERE], others.join("\n").as_bytes()].concat();
        }
        let mut reply = vec![first.map_or(WHOLE, |_| DELTAS)];
        match first {
            Some(first) => piece
                .history
                .range(first..)
                .for_each(|(_, it)| reply.extend((it.len() as u32).to_le_bytes().iter().chain(&**it))),
            None => codec.encode(&piece.bytes, entry.size.into(), &mut reply),
        }
        reply
    }
}

impl Piece {
    fn replaced(mut self, before: Hash, bytes: &[u8], size: usize, codec: &mut Codec) -> Self {
        match codec.encode_delta(&self.bytes, bytes, size) {
            Some(delta) => self.history.push_back((before, delta.into())),
            None => self.history.clear(),
        }
        let weight =
            |history: &VecDeque<(Hash, Arc<[u8]>)>| history.iter().map(|(_, delta)| delta.len() + 4).sum::<usize>();
        while self.history.len() > HISTORY_MAX || weight(&self.history) > bytes.len() / HISTORY_SHARE {
            self.history.pop_front();
        }
        match Arc::get_mut(&mut self.bytes) {
            Some(own) => own.copy_from_slice(bytes),
            None => self.bytes = Arc::new(bytes.into()),
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_stays_bounded_however_many_versions_are_left_half_read() {
        let mut config = braid::Config::default();
        config.ifname = Some("lo".into());
        let (reader, mut store, mut bytes) =
            (braid::Endpoint::listen(&config).unwrap().address(), Store::default(), vec![0; 40_000]);
        let mut ids = Vec::new();
        for _ in 0..300 {
            (0..400).for_each(|_| bytes[fastrand::usize(..40_000)] ^= 1);
            ids.push(store.publish(&[Tensor { bytes: &bytes, element_size: 2 }], "").0);
            store.manifest(ids[ids.len() - 1], reader);
        }
        assert_eq!(store.versions.len(), 1 + PINNED_MAX);
        let kept: usize = store.versions[PINNED_MAX].pieces[0].history.iter().map(|(_, delta)| delta.len()).sum();
        assert!((10_000..=20_000).contains(&kept), "{kept}");
        store.forget_readers(|_| true);
        assert_eq!([ids[0], ids[299]].map(|id| store.manifest(id, reader)[0]), [MISSING, WHOLE]);
    }
}
