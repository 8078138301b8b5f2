//! Endpoints with several engines, among which large messages are divided.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Instant;

use braid::LinkChoice::{self, Auto, Tcp, Udp};
use braid::Transfer;

use super::*;
use crate::ways::{LEN, endpoint_with, trade};

fn with_engines(engines: usize) -> Endpoint {
    endpoint_with(|config| (config.engines, config.link) = (engines, Udp))
}

fn add(sum: &mut [u8], arrived: &[u8]) {
    sum.iter_mut().zip(arrived).for_each(|(sum, byte)| *sum = sum.wrapping_add(*byte));
}

/// Writes which thread it is on.
fn sign(destination: &mut [u8], _: &[u8]) {
    static THREADS: Mutex<Vec<std::thread::ThreadId>> = Mutex::new(Vec::new());
    thread_local!(static NUMBER: u32 = {
        let mut threads = THREADS.lock().unwrap();
        threads.push(std::thread::current().id());
        threads.len() as u32
    });
    destination.chunks_exact_mut(4).for_each(|word| word.copy_from_slice(&NUMBER.with(|it| it.to_ne_bytes())));
}

/// Two endpoints of three engines, once a message each way has been placed by three threads, each in a third of it.
fn joined(link: LinkChoice, encrypt: bool) -> (Endpoint, Endpoint) {
    let adjust =
        |config: &mut Config| (config.engines, config.link, config.shm, config.encrypt) = (3, link, None, encrypt);
    let (left, right, deadline) = (endpoint_with(adjust), endpoint_with(adjust), Instant::now() + PATIENCE);
    let (out, back) = channels(&left, &right);
    let threads = |from: &Channel, to: &Channel| {
        let receiving = to.recv_with(0, Region::zeroed(3 << 20).unwrap(), sign);
        succeeds(from.send(0, Region::zeroed(3 << 20).unwrap()));
        // Only the first third may be placed by a caller as well as by its engine's thread.
        let signed = succeeds(receiving);
        let thirds: Vec<HashSet<&[u8]>> =
            signed.chunks(1 << 20).map(|third| third.chunks(4).step_by(256).collect()).collect();
        [(0, 1), (0, 2), (1, 2)].iter().all(|&(a, b)| thirds[a].is_disjoint(&thirds[b]))
    };
    while !(threads(&out, &back) && threads(&back, &out)) {
        assert!(Instant::now() < deadline, "messages are not divided");
    }
    (left, right)
}

#[test]
fn engines_talk_to_fewer_and_to_a_single_one_and_their_paths_account_for_every_byte() {
    let left = with_engines(3);
    for right in [with_engines(2), with_engines(1)] {
        (0..3).for_each(|_| trade(&left, &right));
        let peer = &right.peers()[0];
        assert!(peer.bytes_received >= 3 * LEN as u64 && right.peers().len() == 1, "{peer:?}");
        assert_eq!(peer.paths.iter().map(|path| path.bytes_sent).sum::<u64>(), peer.bytes_sent);
        assert_eq!(right.stats().packets_corrupt, 0);
    }
}

#[test]
fn seeded_pipelines_of_any_lengths_are_added_exactly_once_on_each_link() {
    for (seed, (link, encrypt)) in (0..).zip([(Udp, false), (Udp, true), (Tcp, false), (Tcp, true), (Auto, false)]) {
        let ((left, right), mut rng) = (joined(link, encrypt), fastrand::Rng::with_seed(seed));
        let (out, back) = channels(&left, &right);
        let post = |_| {
            let (tag, len, seed) = (rng.u32(..2), rng.usize(..3 << 20) >> rng.u32(..6), rng.u64(..));
            let ((from, to), room) = (if rng.bool() { (&out, &back) } else { (&back, &out) }, len + rng.usize(..=len));
            (from.send(tag, pattern(len, seed)), to.recv_with(tag, pattern(room, 0), add), len, seed)
        };
        for (send, receive, len, seed) in (0..60).map(post).collect::<Vec<_>>() {
            assert!(succeeds(send) == *pattern(len, seed));
            let received = receive.wait().unwrap();
            let mut expected = pattern(received.region.len(), 0);
            add(&mut expected, &pattern(len, seed));
            assert!(received.len == len && *received.region == *expected, "{link}: {len} bytes");
        }
    }
}

#[test]
fn a_divided_message_that_is_too_long_touches_nothing_and_the_next_arrives() {
    let (left, right) = joined(Udp, false);
    let (out, back) = channels(&left, &right);
    let (send, receive) = (out.send(0, pattern(LEN, 1)), back.recv(0, pattern(LEN - 1, 2)));
    let failed = receive.wait().unwrap_err();
    assert!(matches!(failed.error, Error::TooLong { .. }) && *failed.region == *pattern(LEN - 1, 2));
    assert!(matches!(fails(send), Error::TooLong { .. }));
    trade(&left, &right);
}

/// Large messages each way, of which some have begun to arrive.
fn under_way(out: &Channel, back: &Channel) -> [Vec<Transfer>; 2] {
    let post = |at: &Channel| (0..8).flat_map(|_| [at.send(1, pattern(LEN, 1)), at.recv(1, pattern(LEN, 1))]).collect();
    let transfers: [Vec<Transfer>; 2] = [post(out), post(back)];
    assert!(transfers[0][1].wait_for(PATIENCE));
    transfers
}

/// Each gives its whole region back, and fails only with `cause`.
fn assert_ended(transfers: Vec<Transfer>, cause: &str) {
    for transfer in transfers {
        assert!(transfer.wait_for(PATIENCE), "a transfer hangs");
        let region = transfer.wait().map(|done| done.region).unwrap_or_else(|failed| {
            assert!(failed.error.to_string().contains(cause), "{}", failed.error);
            failed.region
        });
        assert!(*region == *pattern(LEN, 1));
    }
}

#[test]
fn closing_a_channel_ends_its_ranges_on_every_engine_before_it_returns() {
    let (left, right) = joined(Udp, false);
    let (to_right, to_left) = (left.connect(&right.address()).unwrap(), right.connect(&left.address()).unwrap());
    for channel in 1..4 {
        let [own, peers] = under_way(&to_right.channel(channel), &to_left.channel(channel));
        to_right.channel(channel).close("no longer wanted");
        assert!(own.iter().all(Transfer::is_done));
        [own, peers].into_iter().for_each(|transfers| assert_ended(transfers, "no longer wanted"));
    }
    trade(&left, &right);
}

#[test]
fn an_abort_reaches_every_range_at_both_ends_with_its_cause() {
    let (left, right) = joined(Tcp, false);
    let (out, back) = channels(&left, &right);
    let transfers = under_way(&out, &back);
    left.abort("out of memory");
    transfers.into_iter().for_each(|transfers| assert_ended(transfers, "out of memory"));
}

#[test]
fn a_divided_send_succeeds_though_its_receiver_closes_at_once_and_arrives_though_its_sender_does() {
    for sender_closes in [false, true] {
        let (left, right) = joined(Udp, false);
        let (out, back) = channels(&left, &right);
        let (send, receive) = (out.send(0, pattern(LEN, 1)), back.recv(0, Region::zeroed(LEN).unwrap()));
        if sender_closes {
            drop(left);
        }
        assert!(succeeds(receive) == *pattern(LEN, 1));
        drop(right);
        succeeds(send);
    }
}

#[test]
fn a_panic_on_a_further_engine_fails_the_whole_endpoint() {
    let (left, right) = joined(Udp, false);
    let (out, back) = channels(&left, &right);
    let mut region = Region::zeroed(LEN).unwrap();
    region[LEN - 1] = 1;
    let idle = out.recv(1, Region::default());
    let receiving = out.recv_with(0, region, |sum, _| assert!(sum.last() != Some(&1), "a faulty kernel"));
    drop(back.send(0, pattern(LEN, 1)));
    for transfer in [receiving, idle, out.send(2, pattern(LEN, 1))] {
        assert!(fails(transfer).to_string().contains("stopped on a panic: a faulty kernel"));
    }
    right.abort("");
}
