//! What protects a datagram on the network: a checksum, or AES-256-GCM.
//!
//! Each direction of each connection has keys of its own, which the protocol derives from the two endpoints' secrets and key exchange.
//! The nonce is the packet's number, which the protocol never uses twice, not even for a repeat.

use braid_proto::ConnectionId;
use braid_proto::wire::{self, CHUNK_BIT, HEADER, Outline};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

const TAG: usize = wire::SEAL_GROWTH + wire::TRAILER;

/// A key seals 2²³ packets: within the limit that QUIC sets for this cipher (RFC 9001, section 6.6).
const EPOCH_BITS: u32 = 23;

#[derive(Default)]
pub(super) struct Seal {
    /// By connection and lane.
    sending: Vec<Option<Epoch>>,
    receiving: Vec<Option<Epoch>>,
}

struct Epoch {
    number: u64,
    key: Box<LessSafeKey>,
}

impl Epoch {
    fn new(key: [u8; 32], number: u64) -> Self {
        let unbound = UnboundKey::new(&AES_256_GCM, &key).expect("the key has 256 bits");
        Self { number, key: Box::new(LessSafeKey::new(unbound)) }
    }
}

fn nonce(packet: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(&packet.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

fn entry(epochs: &mut Vec<Option<Epoch>>, id: ConnectionId, packet: u64) -> &mut Option<Epoch> {
    let index = 2 * id.index() + usize::from(packet & CHUNK_BIT != 0);
    if epochs.len() <= index {
        epochs.resize_with(index + 1, || None);
    }
    &mut epochs[index]
}

impl Seal {
    /// Makes an encrypted datagram of the packet in the first `len` bytes of `slot`, and returns its length. `key_of` gives the
    /// connection's key for an epoch.
    #[inline]
    pub fn close(
        &mut self,
        slot: &mut [u8],
        len: usize,
        id: ConnectionId,
        key_of: impl FnOnce(u64) -> Option<[u8; 32]>,
    ) -> usize {
        if let Some(Outline::Frames { number, .. }) = wire::outline(slot) {
            return self.encrypt(slot, len, number, id, key_of);
        }
        wire::seal(slot, len)
    }

    /// The packet in `datagram`, if it is whole and, under encryption, from the peer whose token it bears. It is decrypted
    /// in `opened`, so it reaches a region only once its tag is known to be good. `connection_of` gives only those that are encrypted.
    #[inline]
    pub fn open<'a>(
        &mut self,
        datagram: &'a [u8],
        opened: &'a mut Vec<u8>,
        connection_of: impl FnOnce(u64) -> Option<ConnectionId>,
        key_of: impl FnOnce(ConnectionId, u64) -> Option<[u8; 32]>,
    ) -> Option<&'a [u8]> {
        if let Some(Outline::Frames { token, number }) = wire::outline(datagram)
            && let Some(id) = connection_of(token)
        {
            return self.decrypt(datagram, opened, number, id, |epoch| key_of(id, epoch));
        }
        wire::verify(datagram)
    }

    fn encrypt(
        &mut self,
        slot: &mut [u8],
        len: usize,
        number: u64,
        id: ConnectionId,
        key_of: impl FnOnce(u64) -> Option<[u8; 32]>,
    ) -> usize {
        let (current, epoch) = (entry(&mut self.sending, id, number), number >> EPOCH_BITS);
        current.take_if(|current| current.number != epoch);
        let derive = || Epoch::new(key_of(epoch).expect("a connection that sends is not buried"), epoch);
        let key = &current.get_or_insert_with(derive).key;
        wire::mark_sealed(slot, true);
        let (header, body) = slot[..len].split_at_mut(HEADER);
        let tag = key.seal_in_place_separate_tag(nonce(number), Aad::from(header), body).expect("a datagram is short");
        slot[len..len + TAG].copy_from_slice(tag.as_ref());
        len + TAG
    }

    fn decrypt<'a>(
        &mut self,
        datagram: &[u8],
        opened: &'a mut Vec<u8>,
        number: u64,
        id: ConnectionId,
        key_of: impl FnOnce(u64) -> Option<[u8; 32]>,
    ) -> Option<&'a [u8]> {
        opened.clear();
        opened.extend_from_slice(datagram);
        let (header, body) = opened.split_at_mut(HEADER);
        let mut open =
            |epoch: &Epoch| Some(epoch.key.open_in_place(nonce(number), Aad::from(&*header), body).ok()?.len());
        let (current, epoch) = (entry(&mut self.receiving, id, number), number >> EPOCH_BITS);
        let len = match current {
            Some(current) if current.number == epoch => open(current)?,
            _ => {
                // Only a genuine packet moves the epoch, and only forwards.
                let other = Epoch::new(key_of(epoch)?, epoch);
                let len = open(&other)?;
                current.take_if(|current| current.number < epoch);
                current.get_or_insert(other);
                len
            }
        };
        wire::mark_sealed(opened, false);
        Some(&opened[..HEADER + len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: ConnectionId = ConnectionId(2);
    const BODY: &[u8] = b"the gradients of the last layer";

    fn packet(number: u64) -> Vec<u8> {
        [&[wire::VERSION, 0, 1, 0][..], &7u64.to_le_bytes(), &number.to_le_bytes(), BODY].concat()
    }

    fn close(from: &mut Seal, key: u8, number: u64) -> Vec<u8> {
        let mut slot = [packet(number), vec![0; TAG]].concat();
        let len = from.close(&mut slot, HEADER + BODY.len(), ID, |epoch| Some([key + epoch as u8; 32]));
        slot[..len].to_vec()
    }

    fn open(at: &mut Seal, key: u8, datagram: &[u8]) -> Option<Vec<u8>> {
        at.open(datagram, &mut Vec::new(), |_| Some(ID), |_, epoch| Some([key.wrapping_add(epoch as u8); 32]))
            .map(<[u8]>::to_vec)
    }

    #[test]
    fn packets_open_in_any_order_across_a_change_of_key() {
        let (mut sender, mut receiver) = (Seal::default(), Seal::default());
        let turn = 1 << EPOCH_BITS;
        let sealed = [0, turn - 1, turn, turn + 1].map(|number| (number, close(&mut sender, 1, number)));
        for (number, datagram) in [0, 2, 1, 3].map(|at| &sealed[at]) {
            assert_eq!(open(&mut receiver, 1, datagram), Some(packet(*number)));
        }
    }

    #[test]
    fn no_two_packets_share_a_key_stream() {
        let (mut sender, cases) = (Seal::default(), [0, 1, 1 << EPOCH_BITS]);
        let bodies = cases.map(|number| close(&mut sender, 1, number)[HEADER..][..BODY.len()].to_vec());
        let distinct: std::collections::HashSet<&[u8]> = bodies.iter().map(Vec::as_slice).chain([BODY]).collect();
        assert_eq!(distinct.len(), cases.len() + 1);
    }

    #[test]
    fn a_changed_cut_foreign_or_plain_packet_does_not_open() {
        let (datagram, mut receiver) = (close(&mut Seal::default(), 1, 5), Seal::default());
        for at in 0..datagram.len() {
            assert_eq!(open(&mut receiver, 1, &datagram[..at]), None, "cut at {at}");
            for bit in 0..8 {
                let mut changed = datagram.clone();
                changed[at] ^= 1 << bit;
                assert_eq!(open(&mut receiver, 1, &changed), None, "bit {bit} of byte {at}");
            }
        }
        let mut plain = [packet(5), vec![0; TAG]].concat();
        let len = wire::seal(&mut plain, HEADER + BODY.len());
        assert_eq!(open(&mut Seal::default(), 2, &datagram), None);
        assert_eq!(open(&mut receiver, 1, &plain[..len]), None);
        assert_eq!(open(&mut receiver, 1, &datagram), Some(packet(5)));
    }
}
