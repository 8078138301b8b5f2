//! Compressing a collective's messages where the link is slower than the codec.
//!
//! Each sender decides for itself. In place of the message it sends an empty one, and then the coded bytes on another tag.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use braid::Region;
use braid_codec::Codec;

use crate::error::Error;
use crate::tuning::compression::{CALLS_KEPT, MARGIN, MEASURED_MIN, PROBE_EVERY, SECONDS_A_BYTE_MIN};

/// What one communicator knows of its link and its data.
#[derive(Default)]
pub(crate) struct Compression {
    codec: Option<Codec>,
    buffer: Vec<u8>,
    /// The seconds that a byte took on the wire in the last large calls.
    link: VecDeque<f64>,
    /// For a byte of data, on average: the part of it that coding saved, and the seconds that this took.
    saved: f64,
    cost: f64,
    /// Messages to send as they are, before coding is tried again.
    rest: u32,
}

impl Compression {
    /// A call has sent so many bytes, in the time since all ranks were there.
    pub fn on_call(&mut self, sent: usize, took: Duration) {
        if sent >= MEASURED_MIN {
            self.link.truncate(CALLS_KEPT - 1);
            self.link.push_front(took.as_secs_f64() / sent as f64);
        }
    }

    /// The coded bytes, if they are worth sending. `forced` is `BRAID_COMPRESS`.
    pub fn encode(&mut self, bytes: &[u8], size: usize, forced: Option<bool>) -> Result<Option<Region>, Error> {
        // The quickest call, since a slow rank makes any look slow.
        let link = self.link.iter().copied().reduce(f64::min).unwrap_or(0.0);
        if !forced.unwrap_or(link > SECONDS_A_BYTE_MIN) {
            return Ok(None);
        } else if forced.is_none() && self.rest > 0 {
            self.rest -= 1;
            return Ok(None);
        }
        let (began, len) = (Instant::now(), bytes.len() as f64);
        self.buffer.clear();
        self.codec.get_or_insert_default().encode(bytes, size, &mut self.buffer);
        let (saved, cost) = (1.0 - self.buffer.len() as f64 / len, began.elapsed().as_secs_f64() / len);
        // A thread that was descheduled must not count for much.
        self.cost = if self.cost == 0.0 { cost } else { cost.min(1.1 * self.cost) };
        self.saved += (saved - self.saved) / 2.0;
        self.rest = if self.saved * link > MARGIN * self.cost { 0 } else { PROBE_EVERY };
        Ok((saved > 0.0).then(|| Region::copy_of(&self.buffer)).transpose()?)
    }

    /// The `len` bytes that were coded.
    pub fn decode(&mut self, coded: &[u8], len: usize) -> Result<&[u8], Error> {
        self.buffer.resize(len, 0);
        let decoded = self.codec.get_or_insert_default().decode(coded, &mut self.buffer);
        decoded.map(|()| &self.buffer[..]).map_err(|error| Error::Invalid(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn coded_of_100(millis_a_megabyte: Option<u64>, bytes: &[u8]) -> usize {
        let mut compression = Compression::default();
        millis_a_megabyte.into_iter().for_each(|millis| compression.on_call(1 << 20, Duration::from_millis(millis)));
        (0..100).filter(|_| compression.encode(bytes, 2, None).unwrap().is_some()).count()
    }

    #[test]
    fn only_a_link_that_was_measured_slow_gets_coded_messages_and_only_of_data_that_shrinks() {
        let (zeros, mut noise) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let slow = Some(1_000_000_000);
        assert_eq!([coded_of_100(None, &zeros), coded_of_100(Some(1), &zeros), coded_of_100(slow, &noise)], [0; 3]);
        assert_eq!(coded_of_100(slow, &zeros), 100);
    }
}
