//! The rings against a model of the kernel.

use std::collections::{HashSet, VecDeque};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const FRAMES: u32 = 128;
const FRAME_SIZE: usize = 4096;
/// Indices start here, so that every run wraps.
const START: u32 = 0u32.wrapping_sub(2 * FRAMES);

struct Memory<E> {
    producer: AtomicU32,
    consumer: AtomicU32,
    entries: Vec<E>,
}

impl<E: Default> Memory<E> {
    fn new() -> Self {
        Self { producer: START.into(), consumer: START.into(), entries: (0..FRAMES).map(|_| E::default()).collect() }
    }

    fn push(&self) -> &E {
        let index = self.producer.fetch_add(1, Relaxed);
        assert!(index.wrapping_sub(self.consumer.load(Relaxed)) < FRAMES, "the kernel found a ring full");
        &self.entries[(index % FRAMES) as usize]
    }

    fn pop(&self) -> Option<&E> {
        let waiting = self.producer.load(Relaxed).wrapping_sub(self.consumer.load(Relaxed));
        assert!(waiting <= FRAMES, "a ring was overfilled");
        (waiting > 0).then(|| &self.entries[(self.consumer.fetch_add(1, Relaxed) % FRAMES) as usize])
    }
}

impl<E> Ring for &Memory<E> {
    type Entry = E;

    fn producer(&self) -> &AtomicU32 {
        &self.producer
    }

    fn consumer(&self) -> &AtomicU32 {
        &self.consumer
    }

    fn entry(&self, index: u32) -> &E {
        &self.entries[(index % FRAMES) as usize]
    }
}

fn stocked() -> (Memory<Piece>, Memory<AtomicU64>) {
    let (rx, fill) = (Memory::new(), Memory::new());
    stock(&&fill, FRAMES, FRAME_SIZE);
    fill.producer.store(START.wrapping_add(FRAMES), Relaxed);
    (rx, fill)
}

#[test]
fn rings_whose_indices_disagree_are_refused() {
    for shift in [1, FRAMES.wrapping_neg() - 1] {
        let (rx, fill) = stocked();
        fill.producer.fetch_add(shift, Relaxed);
        assert!(Inbound::resume(&rx, &fill, FRAMES, FRAME_SIZE).is_none());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn packets_come_in_order_and_no_frame_is_lost_or_doubled_when_the_reader_is_replaced(
        steps in vec((0..200usize, 0..3usize, prop::bool::weighted(0.2)), 20..60),
    ) {
        let (rx, fill) = stocked();
        let resume = || Inbound::resume(&rx, &fill, FRAMES, FRAME_SIZE).unwrap();
        let (mut inbound, mut unread, mut serial) = (resume(), VecDeque::new(), 0);
        for (arrivals, reads, replace) in steps {
            for frame in std::iter::from_fn(|| fill.pop()).take(arrivals) {
                let address = frame.load(Relaxed) as usize + 256;
                prop_assert!(unread.iter().all(|&(other, _, _)| other != address), "an unread frame was refilled");
                serial += 1;
                rx.push().set(address, serial, u32::from(serial % 3 == 0));
                unread.push_back((address, serial, serial % 3 == 0));
            }
            for _ in 0..reads {
                let expected: Vec<_> = unread.drain(..unread.len().min(BATCH)).collect();
                let mut read = Vec::new();
                inbound.receive(|address, len, more| read.push((address, len, more)));
                prop_assert_eq!(read, expected);
            }
            if replace {
                inbound = resume();
                unread.clear();
            }
        }
        resume();
        let mut frames: Vec<_> = std::iter::from_fn(|| fill.pop()).map(|frame| frame.load(Relaxed) as usize).collect();
        frames.sort();
        prop_assert!(frames.into_iter().eq((0..FRAMES as usize).map(|frame| frame * FRAME_SIZE)));
    }

    #[test]
    fn a_packet_is_cut_at_frame_edges_and_its_buffer_is_free_only_when_every_piece_is_back(
        span in 1..4usize, steps in vec((vec(any::<usize>(), 0..80), 0..200usize, any::<usize>()), 20..40),
    ) {
        let (tx, completions) = (Memory::<Piece>::new(), Memory::<AtomicU64>::new());
        let buffers = Buffers { start: 5 * FRAME_SIZE, frames: FRAMES as usize, frame_size: FRAME_SIZE, span };
        let mut outbound = Outbound::resume(&tx, &completions, buffers);
        let mut in_kernel: Vec<(usize, usize)> = Vec::new();
        for (lens, returns, order) in steps {
            for len in lens {
                let Some(buffer) = outbound.next_buffer() else { break };
                prop_assert!(in_kernel.iter().all(|&(other, _)| other != buffer));
                // Every other packet ends at a frame's edge.
                let end = if len % 2 == 0 { (1 + len / 2 % span) * FRAME_SIZE } else { 128 + len % (span * FRAME_SIZE - 128) };
                outbound.commit(86, end, 0);
                prop_assert!(tx.pop().is_none() && outbound.unsent() > 0);
                outbound.publish();
                let mut at = buffer + 86;
                while let Some(piece) = tx.pop() {
                    let (address, len) = (piece.address.load(Relaxed) as usize, piece.len.load(Relaxed) as usize);
                    prop_assert!(address == at && len > 0 && address % FRAME_SIZE + len <= FRAME_SIZE);
                    at += len;
                    prop_assert_eq!(piece.options.load(Relaxed) == libc::XDP_PKT_CONTD, at < buffer + end);
                    in_kernel.push((buffer, address));
                }
                outbound.note_taken();
                prop_assert_eq!((at, outbound.unsent()), (buffer + end, 0));
            }
            for _ in 0..returns.min(in_kernel.len()) {
                completions.push().store(in_kernel.swap_remove(order % in_kernel.len()).1 as u64, Relaxed);
            }
            outbound.reclaim();
            let busy: HashSet<_> = in_kernel.iter().map(|&(buffer, _)| buffer).collect();
            prop_assert_eq!(outbound.free.len() + busy.len(), FRAMES as usize / span);
            prop_assert_eq!(Outbound::resume(&tx, &completions, buffers).is_idle(), busy.is_empty());
        }
    }
}
