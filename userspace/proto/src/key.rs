//! Keys, and what is derived from them.

use std::fmt;

use curve25519_dalek::MontgomeryPoint;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

/// An endpoint's own key, which is part of its address and never crosses the network in the clear.
pub(crate) type Secret = [u8; 16];

/// A secret that the endpoints of one job share.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// The key of a job that encrypts. It differs from the plain one, so ends that disagree refuse each other.
    pub fn for_encryption(&self) -> Self {
        Self(self.sign(b"braid encrypt", &[]))
    }

    /// What must be known to talk to the endpoint with this `secret`.
    pub(crate) fn of_endpoint(job: Option<&Self>, secret: &Secret) -> Self {
        Self(job.unwrap_or(&Self([0; 32])).sign(b"braid endpoint", secret))
    }

    fn mac(&self, label: &[u8], bytes: &[u8]) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0)
            .map(|mac: Hmac<Sha256>| mac.chain_update(label).chain_update(bytes))
            .expect("HMAC takes any key")
    }

    pub(crate) fn sign<const N: usize>(&self, label: &[u8], bytes: &[u8]) -> [u8; N] {
        let digest = self.mac(label, bytes).finalize().into_bytes();
        std::array::from_fn(|i| digest[i])
    }

    pub(crate) fn verifies(&self, label: &[u8], bytes: &[u8], proof: &[u8]) -> bool {
        self.mac(label, bytes).verify_truncated_left(proof).is_ok()
    }

    /// A number that only holders of the key can derive from `input`.
    pub(crate) fn derive(&self, label: &[u8], input: u64) -> u64 {
        u64::from_le_bytes(self.sign(label, &input.to_le_bytes())).max(1)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// An endpoint's half of an X25519 exchange. No address reveals it, so it protects a job whose rendezvous is overheard.
#[derive(Debug)]
pub(crate) struct ExchangeKey {
    private: Key,
    public: std::cell::OnceCell<[u8; 32]>,
}

impl ExchangeKey {
    pub fn new(seed: &[u8]) -> Self {
        Self { private: Key(Key::new(seed).sign(b"exchange", &[])), public: Default::default() }
    }

    pub fn public(&self) -> [u8; 32] {
        *self.public.get_or_init(|| MontgomeryPoint::mul_base_clamped(self.private.0).0)
    }

    /// `None` for a point that would give the same result with any key.
    pub fn agree(&self, public: [u8; 32]) -> Option<Key> {
        Some(MontgomeryPoint(public).mul_clamped(self.private.0).0)
            .filter(|shared| *shared != [0; 32])
            .map(|shared| Key::new(&shared))
    }
}

/// It depends on the endpoint's secret, so a recorded hello does not help to guess the job's key.
pub(crate) fn key_check(job: Option<&Key>, secret: &Secret) -> u16 {
    job.map_or(0, |key| u16::from_le_bytes(key.sign(b"braid address", secret)).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_ends_of_an_exchange_agree() {
        let [one, other, listener] = [b"1", b"2", b"3"].map(|seed| ExchangeKey::new(seed));
        let agreed = |own: &ExchangeKey, peer: &ExchangeKey| own.agree(peer.public()).unwrap().0;
        assert_eq!(agreed(&one, &other), agreed(&other, &one));
        assert!(![agreed(&listener, &one), agreed(&listener, &other)].contains(&agreed(&one, &other)));
        assert!(one.agree([0; 32]).is_none());
    }
}
