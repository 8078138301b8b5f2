//! Packets with a good checksum that no correct peer would send. They are built from `docs/internals/protocol.md` alone.

use braid_proto::limits::EAGER_MAX;
use braid_proto::wire::{self, TRAILER};
use braid_proto::{Discard, Failure, Key};

use crate::net::*;

fn with_body(like: &Packet, body: &[u8]) -> Packet {
    let mut bytes = [body, &[0; TRAILER]].concat();
    let len = wire::seal(&mut bytes, body.len());
    Packet { bytes, len, ..like.clone() }
}

fn data(eager: bool, sequence: u32, offset: u64, total: u64, len: usize) -> Vec<u8> {
    let (offset, total) = (offset.to_le_bytes(), total.to_le_bytes());
    [&[1, eager.into()][..], &[0; 8], &sequence.to_le_bytes(), &offset[..6], &total[..6], &vec![7; len]].concat()
}

/// Speaks to `B` with `A`'s token.
struct Forger {
    net: Net,
    genuine: Packet,
    number: u64,
}

impl Forger {
    fn new() -> Self {
        let mut net = Net::pair();
        let ops = net.start(A, B, tag(99), 1);
        net.finish(ops);
        net.run_for(10 * MS);
        let genuine = net.data_sent_by(A).next().unwrap().clone();
        Self { net, genuine, number: 1000 }
    }

    fn send_with(&mut self, start: [u8; 4], frames: &[u8]) -> Result<(), Discard> {
        self.number += 1;
        let body = [&start[..], &self.genuine.bytes[4..12], &self.number.to_le_bytes(), frames].concat();
        self.net.deliver(&with_body(&self.genuine, &body)).unwrap()
    }

    fn send(&mut self, frames: &[u8]) -> Result<(), Discard> {
        self.send_with([4, 0, 1, 0], frames)
    }

    fn found_a_violation(&self) -> bool {
        matches!(self.net.failure_of(B), Some(Failure::Violation { .. }))
    }
}

#[test]
fn a_hello_changed_without_the_key_opens_nothing() {
    let mut net = Net::with(2, |_, settings| settings.key = Some(Key::new(b"secret")));
    net.drop_if(|_| true);
    net.connect(A, B);
    net.run_for(MS);
    let hello = net.log[0].clone();
    for at in 0..hello.len - TRAILER {
        let mut body = hello.bytes[..hello.len - TRAILER].to_vec();
        body[at] ^= 1;
        assert!(net.deliver(&with_body(&hello, &body)).unwrap().is_err(), "byte {at}");
    }
    assert!(net.hosts[B].peers.is_empty());
    assert_eq!(net.deliver(&hello), Some(Ok(())));
}

#[test]
fn another_version_with_the_right_token_ends_the_connection_and_is_named() {
    let mut forger = Forger::new();
    let recv = forger.net.recv(B, A, tag(0), 10);
    assert_eq!(forger.send_with([2, 0, 0, 0], &[]), Ok(()));
    assert_eq!(forger.net.outcome(recv), Some(Err(Failure::Version { theirs: 2 })));
}

#[test]
fn reserved_features_are_dropped_or_skipped_and_end_nothing() {
    let mut forger = Forger::new();
    let recv = forger.net.recv(B, A, tag(0), 10);
    let message = data(true, 0, 0, 10, 10);
    assert_eq!(forger.send_with([4, 0, 0, 2], &message), Err(Discard::Stray), "another lane");
    assert_eq!(forger.send_with([4, 0, 2, 0], &message), Err(Discard::Malformed), "an AEAD trailer");
    assert_eq!(forger.send_with([4, 2, 0, 0], &message), Err(Discard::Malformed), "another kind");
    assert_eq!(forger.net.outcome(recv), None);
    assert_eq!(forger.send_with([4, 0, 0xe0, 0], &[&[200, 2, 0, 9, 9], &message[..]].concat()), Ok(()));
    assert_eq!(forger.net.outcome(recv), Some(Ok(10)));
}

#[test]
fn nothing_of_a_malformed_packet_is_applied() {
    let mut forger = Forger::new();
    let close = [8, 0, 0];
    assert_eq!(forger.send(&[&close[..], &data(true, 0, 1, 10, 9)].concat()), Err(Discard::Malformed));
    assert_eq!(forger.net.failure_of(B), None);
}

#[test]
fn a_message_with_neither_receive_nor_credit_is_a_violation() {
    let mut forger = Forger::new();
    forger.send(&data(false, 0, 0, 10, 10)).unwrap();
    assert!(forger.found_a_violation());

    let mut forger = Forger::new();
    for sequence in 0..16 {
        assert!(!forger.found_a_violation());
        forger.send(&data(true, sequence, 0, EAGER_MAX, 128)).unwrap();
    }
    assert!(forger.found_a_violation() && forger.net.hosts[B].stashes.is_empty());
}

#[test]
fn an_eager_message_past_all_credit_earns_none() {
    let mut forger = Forger::new();
    let recv = forger.net.recv(B, A, tag(0), 4 * MIB);
    forger.send(&data(true, 0, 0, 2 * MIB, 128)).unwrap();
    assert!(matches!(forger.net.outcome(recv), Some(Err(Failure::Violation { .. }))));
}

#[test]
fn a_message_that_changes_its_length_fails_its_receive() {
    let mut forger = Forger::new();
    let recv = forger.net.recv(B, A, tag(0), 256);
    forger.send(&data(true, 0, 0, 256, 128)).unwrap();
    forger.send(&data(true, 0, 128, 1024, 896)).unwrap();
    assert!(matches!(forger.net.outcome(recv), Some(Err(Failure::Violation { .. }))));
}

#[test]
fn a_peer_that_talks_but_never_acknowledges_is_given_up() {
    let mut forger = Forger::new();
    forger.net.hosts[A].stopped = true;
    let send = forger.net.send(B, A, tag(0), 10);
    for _ in 0..9 {
        let _ = forger.send(&[]);
        forger.net.run_for(TIMEOUT / 8);
    }
    assert_eq!(forger.net.outcome(send), Some(Err(Failure::Silent { waited: TIMEOUT })));
}
