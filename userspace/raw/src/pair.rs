//! The two operations, over any wire.

use std::hint::spin_loop;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use braid_link::{LinkChoice, LinkConfig};
use serde::{Deserialize, Serialize};

use crate::{Case, Control, Member, Op, Outcome, PAUSE, Wire, cpu_time};

/// Pauses after an empty poll, so that the reader leaves the ring's cache line to the writer. A ping waits only a few
/// tens of nanoseconds; a stream's reader can let several datagrams gather.
const PING_BACK_OFF: u32 = 1;
const STREAM_BACK_OFF: u32 = 128;
/// Datagrams for each system call of a stream by AF_XDP, as many as the link receives at once.
const XDP_BATCH: usize = 64;
/// The most that the kernel takes in one GSO send: one IPv6 packet's payload, in 64 segments.
const GSO_BYTES: usize = 65_487;
const GSO_SEGMENTS: usize = 64;
/// Full GSO sends for each system call, which is what the link can stage.
const GSO_SENDS: usize = 4;
/// A stream's iteration covers at least this many bytes, as the TCP peer's does.
const STREAM_WINDOW: usize = 8 << 20;
/// How often a stream's sender looks for the word to stop: too seldom for the system call to show.
const STOP_CHECK: Duration = Duration::from_millis(10);
/// Every iteration's time goes to the other rank, in one line.
const MAX_ROUNDS: usize = 20_000_000;

/// From the rank that measures: a time for each iteration, warm-up included, and the count of wrong datagrams.
type Timed = Option<(Vec<Duration>, u64)>;

/// What one rank received of a case.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Arrivals {
    bytes: u64,
    steered_bytes: u64,
    steered_packets: u64,
}

pub struct Pair<W> {
    member: Member,
    control: Control,
    wire: W,
    by_xdp: bool,
    path: u8,
    /// The largest that both ranks take.
    datagram: usize,
    /// What both ranks can hold unread.
    receive_buffer: usize,
    arrivals: Arrivals,
}

impl<W: Wire> Pair<W> {
    /// Meets the other rank, which must be of the same `job`, with the same link and the same `plan`.
    pub fn join(member: Member, config: &LinkConfig, job: &str, plan: &str) -> Result<Self> {
        let mut control = Control::connect(&member, job)?;
        let (rank, plan) = (member.rank, format!("{plan}, link {}", config.choice));
        let theirs: String = control.swap(&plan)?;
        ensure!(theirs == plan, "rank {rank} runs ({plan}) but the other runs ({theirs:?}); give both the same flags");

        let wire = W::join(config, &mut control, member.peer_timeout)?;
        let (ours, theirs) = (wire.limits(), control.swap(&wire.limits())?);
        let (datagram, receive_buffer) = (ours.0.min(theirs.0), ours.1.min(theirs.1));
        ensure!(datagram >= STAMP_LEN, "the other rank takes datagrams of only {datagram} bytes");
        let (by_xdp, arrivals) = (config.choice == LinkChoice::Xdp, Arrivals::default());
        let mut pair = Pair { member, control, wire, by_xdp, path: 0, datagram, receive_buffer, arrivals };
        pair.settle()?;
        pair.path = pair.find_path()?;
        Ok(pair)
    }

    pub fn measure(&mut self, op: Op, case: Case) -> Result<Outcome> {
        ensure!(case.bytes > 0, "a raw datagram needs at least 1 byte; raise --sizes");
        ensure!(case.iters + case.warmup <= MAX_ROUNDS, "keep --iters and --warmup within {MAX_ROUNDS} together");
        self.settle()?;
        self.arrivals = Arrivals::default();
        let (start, cpu) = (Instant::now(), cpu_time());
        let ours = match (op, self.member.rank) {
            (Op::Pingpong, _) => self.pingpong(case)?,
            (Op::Stream, 0) => self.flood(case)?,
            (Op::Stream, _) => self.time_flood(case)?,
        };
        let (cores, here) = ((cpu_time() - cpu).div_duration_f64(start.elapsed()), self.arrivals);
        // One rank timed and checked, and the other has nothing to add.
        let (theirs, their_cores, there) = self.control.swap(&(ours.clone(), cores, here))?;
        let timed = ours.or(theirs).filter(|(times, _)| times.len() == case.warmup + case.iters);
        let (mut times, wrong) = timed.context("neither rank took times")?;
        Ok(Outcome {
            times: times.split_off(case.warmup),
            wrong,
            xdp_share: (here.steered_bytes as f64 + there.steered_bytes as f64)
                / (here.bytes as f64 + there.bytes as f64),
            steered_packets: here.steered_packets.saturating_add(there.steered_packets),
            cores: cores + their_cores,
        })
    }

    /// Tries every path until the neighbours are known and one arrives: by XDP, on the other rank's queue.
    fn find_path(&mut self) -> Result<u8> {
        let start = Instant::now();
        let (mut seen, by_xdp) = (None::<u8>, self.by_xdp);
        while start.elapsed() < self.member.peer_timeout {
            for path in 0..=u8::MAX {
                self.queue(1, path, |slot| slot[0] = path)?;
            }
            self.flush()?;
            sleep(PAUSE);
            self.drain(|probe, steered| seen = seen.or(probe.first().copied().filter(|_| steered == by_xdp)))?;
            if let (Some(_), Some(path)) = (seen, self.control.swap(&seen)?) {
                return Ok(path);
            }
        }
        let how = if by_xdp { "by AF_XDP" } else { "the network" };
        bail!("no datagram crossed {how} in {:?} (--peer-timeout); is UDP blocked?", self.member.peer_timeout)
    }

    /// Leaves nothing under way, and starts both ranks together.
    fn settle(&mut self) -> Result<()> {
        self.control.swap(&())?;
        sleep(PAUSE);
        self.drain(|_, _| {})?;
        self.control.swap(&())
    }

    fn pingpong(&mut self, Case { bytes, iters, warmup }: Case) -> Result<Timed> {
        let (limit, datagram, leads) = (self.receive_buffer, self.datagram, self.member.rank == 0);
        ensure!(bytes <= limit, "with no flow control a ping must fit the receive ring; keep --sizes within {limit}");
        let rounds = warmup + iters;
        let (mut ping, mut arrived) = (vec![0; bytes], vec![0; bytes]);
        let (mut times, mut wrong) = (Vec::with_capacity(rounds), 0);
        for round in 0..rounds {
            if !leads {
                self.receive_message(&mut arrived)?;
                self.send_message(&arrived)?;
                continue;
            }
            // Whole datagrams are alike, so their order does not matter.
            ping.iter_mut().enumerate().for_each(|(at, byte)| *byte = ((round + at % datagram) % 251) as u8);
            let start = Instant::now();
            self.send_message(&ping)?;
            self.receive_message(&mut arrived)?;
            times.push(start.elapsed());
            wrong += ping.chunks(datagram).zip(arrived.chunks(datagram)).filter(|(a, b)| a != b).count() as u64;
        }
        Ok(leads.then_some((times, wrong)))
    }

    fn send_message(&mut self, message: &[u8]) -> Result<()> {
        for piece in message.chunks(self.datagram) {
            self.queue(piece.len(), self.path, |slot| slot[..piece.len()].copy_from_slice(piece))?;
        }
        self.flush()
    }

    fn receive_message(&mut self, message: &mut [u8]) -> Result<()> {
        let mut missing = message.len().div_ceil(self.datagram);
        let (datagram, mut pieces) = (self.datagram, message.chunks_mut(self.datagram));
        while missing > 0 {
            missing = missing.saturating_sub(self.await_batch(PING_BACK_OFF, |payload| {
                let piece = if payload.len() == datagram { pieces.next() } else { pieces.next_back() };
                if let Some(piece) = piece.filter(|piece| piece.len() == payload.len()) {
                    piece.copy_from_slice(payload);
                }
            })?);
        }
        Ok(())
    }

    /// Sends full datagrams, writing only a stamp in each, until the other rank has timed enough of them.
    fn flood(&mut self, Case { iters, warmup, .. }: Case) -> Result<Timed> {
        let windows = (warmup + iters + 1) as u32;
        let (mut sequence, deadline) = (0, Instant::now() + self.member.peer_timeout * windows);
        let batch =
            if self.by_xdp { XDP_BATCH } else { GSO_SENDS * (GSO_BYTES / self.datagram).clamp(1, GSO_SEGMENTS) };
        while !self.control.has_word() {
            ensure!(Instant::now() < deadline, "the other rank never said stop; see its output");
            let start = Instant::now();
            while start.elapsed() < STOP_CHECK {
                for _ in 0..batch {
                    sequence += 1;
                    self.queue(self.datagram, self.path, |slot| slot[..STAMP_LEN].copy_from_slice(&stamp(sequence)))?;
                }
                self.wire.flush()?;
            }
            // The link follows its neighbour only while it receives.
            self.drain(|_, _| {})?;
        }
        self.flush()?;
        Ok(None)
    }

    /// The time that `bytes` take at the rate at which datagrams arrive, so what is dropped does not count.
    fn time_flood(&mut self, Case { bytes, iters, warmup }: Case) -> Result<Timed> {
        let (datagram, mut times, mut wrong) = (self.datagram, Vec::new(), 0);
        // What gathered before the clock starts must not count either.
        let mut skipped = 0;
        while skipped < STREAM_WINDOW {
            self.await_batch(STREAM_BACK_OFF, |payload| skipped += payload.len())?;
        }
        let mut start = Instant::now();
        for _ in 0..warmup + iters {
            let mut received = 0;
            while received < bytes.max(STREAM_WINDOW) {
                self.await_batch(STREAM_BACK_OFF, |payload| {
                    let stamped = |&sequence| payload.starts_with(&stamp(u64::from_le_bytes(sequence)));
                    wrong += u64::from(payload.len() != datagram || !payload.first_chunk().is_some_and(stamped));
                    received += payload.len();
                })?;
            }
            let end = Instant::now();
            times.push((end - start).mul_f64(bytes as f64 / received as f64));
            start = end;
        }
        Ok(Some((times, wrong)))
    }

    fn queue(&mut self, len: usize, path: u8, mut write: impl FnMut(&mut [u8])) -> Result<()> {
        let mut full_since = None;
        while !self.wire.try_queue(len, path, &mut write) {
            self.flush_again(&mut full_since)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.wire.flush()?;
        let mut full_since = None;
        while self.wire.has_unsent() {
            self.flush_again(&mut full_since)?;
        }
        Ok(())
    }

    fn flush_again(&mut self, full_since: &mut Option<Instant>) -> Result<()> {
        let waited = full_since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < self.member.peer_timeout, "the interface sent nothing for {waited:.0?} (--peer-timeout)");
        self.wire.flush()
    }

    /// Spins until datagrams come, and returns how many.
    fn await_batch(&mut self, back_off: u32, mut each: impl FnMut(&[u8])) -> Result<usize> {
        let start = Instant::now();
        let mut now = start;
        loop {
            let count = self.wire.receive(now, false, |payload, steered| {
                self.arrivals.bytes += payload.len() as u64;
                self.arrivals.steered_bytes += if steered { payload.len() as u64 } else { 0 };
                self.arrivals.steered_packets += u64::from(steered);
                each(payload)
            })?;
            if count > 0 {
                return Ok(count);
            }
            (0..back_off).for_each(|_| spin_loop());
            now = Instant::now();
            let timeout = self.member.peer_timeout;
            ensure!(
                now - start < timeout,
                "nothing came for {timeout:?}: the other rank stopped, or a datagram was lost"
            );
        }
    }

    fn drain(&mut self, mut each: impl FnMut(&[u8], bool)) -> Result<()> {
        while self.wire.receive(Instant::now(), true, &mut each)? > 0 {}
        Ok(())
    }
}

const STAMP_LEN: usize = 16;

/// A number and its complement.
fn stamp(sequence: u64) -> [u8; STAMP_LEN] {
    (u128::from(!sequence) << 64 | u128::from(sequence)).to_le_bytes()
}
