//! The bytes of version 1, which may never change, and the parsers on any input.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::Key;
use crate::address::{Address, Rail};
use crate::ids::{MessageId, Sequence, Stream};
use crate::limits::{CAUSE_MAX, CUT, EAGER_MAX, MESSAGE_MAX, RAILS_MAX};

const ID: MessageId = MessageId { stream: Stream { channel: 1, tag: 2 }, sequence: Sequence(3) };

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(char::is_whitespace, "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn written(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut buffer = [0xaa; 2048];
    let mut out = Writer::new(&mut buffer);
    write(&mut out);
    out.written().to_vec()
}

fn packet(frames: &[u8]) -> Vec<u8> {
    [&[0; HEADER], frames].concat()
}

fn parse(packet: &[u8]) -> Option<Vec<Frame<'_>>> {
    Frames::new(packet, packet.len()).collect()
}

fn address(endpoint: u64, secret: u8, further: &[Rail]) -> Address {
    let main = Rail { ip: [10, 0, 0, 1].into(), steered_port: 4000, plain_port: 4001 };
    Address::new(main, further, 4002, crate::address::Identity { endpoint, secret: [secret; 16], key_check: 0x22 })
}

fn receiver() -> Address {
    address(0x55, 0x66, &[])
}

fn hello() -> Hello {
    Hello {
        from: address(0x11, 0x77, &[]),
        serial: 9,
        exchange: None,
        further_rails: Vec::new(),
        token: Token(0x33),
        echo: Token(0x44),
        confirmed: true,
        shard: 0,
        shards: 1,
        bond: None,
        max_datagram: 1472,
        credit: 1 << 20,
        receive_buffer: 4 << 20,
    }
}

fn hello_bytes(hello: Hello, key: Option<&Key>) -> Vec<u8> {
    written(|out| hello.write(out, &receiver(), key))
}

#[test]
fn the_trailer_is_crc32c() {
    // The first test vector of RFC 3720, B.4.
    let mut datagram = [0; 36];
    assert_eq!((seal(&mut datagram, 32), &datagram[32..]), (36, &hex("aa36918a")[..]));
    assert_eq!(verify(&datagram), Some(&[0; 32][..]));
}

#[test]
fn a_header_has_its_golden_bytes() {
    let header = Header { class: 5, lane: 7, ..Header::new(Kind::Frames, Token(0x0102), PacketNumber(0x0304), true) };
    let bytes = hex("04 00 a1 07  0201000000000000  0403000000000000");
    assert_eq!(written(|out| header.write(out)), bytes);
    assert_eq!(Header::parse(&bytes), Ok(header));
}

#[test]
fn a_hello_has_its_golden_bytes() {
    let fields = hex("04 01 00 00  5500000000000000  0000000000000000
        00000000000000000000ffff0a000001  a00f a10f  1100000000000000  2200 a20f 09000000
        3300000000000000  4400000000000000  01 01 c005  00001000  00004000");
    let key = Key::new(b"secret");
    for (key, secret_and_proof) in [
        (None, "4b828d8b1deef74008bb0da8b5017022 9665350e7158490a4c87c9ef3af97d53"),
        (Some(&key), "45b1b246c66462372490757ab85aec2f a99a323e98b6884d7044a75ff2f6d963"),
    ] {
        let bytes = [&fields[..], &hex(secret_and_proof)].concat();
        assert_eq!(hello_bytes(hello(), key), bytes);
        assert_eq!(Hello::parse(&bytes, &receiver(), key), Some(hello()));
    }
    assert_eq!(crate::key::key_check(Some(&key), &[0x77; 16]), 0x126c);
}

#[test]
fn a_hello_needs_the_receivers_secret_as_well_as_its_id() {
    let bytes = written(|out| hello().write(out, &address(0x55, 0x67, &[]), None));
    assert_eq!(Hello::parse(&bytes, &receiver(), None), None);
}

#[test]
fn further_rails_follow_a_hellos_fields_and_complete_its_address() {
    let further_rails = vec![Rail { ip: [10, 1, 0, 1].into(), steered_port: 5, plain_port: 6 }];
    let hello = Hello { from: address(0x11, 0x77, &further_rails), further_rails, ..hello() };
    let bytes = hello_bytes(hello.clone(), None);
    assert_eq!(bytes[100..bytes.len() - 16], hex("01  00000000000000000000ffff0a010001  0500 0600"));
    assert_eq!(Hello::parse(&bytes, &receiver(), None), Some(hello));
}

#[test]
fn a_hello_with_impossible_limits_is_refused() {
    for bad in [
        Hello { token: Token(0), ..hello() },
        Hello { shards: 0, ..hello() },
        Hello { shard: 1, shards: 2, ..hello() },
        Hello { bond: Some(crate::Bond(7)), ..hello() },
        Hello { max_datagram: 1199, ..hello() },
        Hello { further_rails: vec![hello().from.main(); RAILS_MAX], ..hello() },
    ] {
        assert_eq!(Hello::parse(&hello_bytes(bad, None), &receiver(), None), None);
    }
}

#[test]
fn a_data_frame_has_its_golden_bytes() {
    let data = Data { id: ID, eager: true, writable: false, offset: 128, total: 130 };
    let bytes = hex("01 01  01000000 02000000 03000000  800000000000  820000000000");
    assert_eq!((written(|out| data.write(out)), DATA_HEADER), (bytes.clone(), bytes.len()));
    let packet = packet(&[&bytes[..], b"hi"].concat());
    let frames = parse(&packet).unwrap();
    assert!(matches!(&frames[..], [Frame::Data(read, at)] if *read == data && packet[at.clone()] == *b"hi"));
}

#[test]
fn an_ack_has_its_golden_bytes() {
    let fields = AckFields { largest: PacketNumber(9), credit: 0x100, marked: 0x200, senders: 3, clock: 0x405 };
    let sample = AckSample { number: PacketNumber(8), hold: Duration::from_nanos(1000), steered: true, stalled: false };
    let bytes = hex("02 2b00  0900000000000000  0001000000000000  00020000  0300  05040000  02 01
        0000 0300  0500 0400  0100 e8030000 01");
    assert_eq!(written(|out| Ack::write(out, fields, [7..10, 1..5].into_iter(), [sample].into_iter())), bytes);
    let packet = packet(&bytes);
    let [Frame::Ack(ack)] = &parse(&packet).unwrap()[..] else { panic!("not one acknowledgement") };
    assert_eq!(
        (ack.fields, ack.ranges().collect(), ack.samples().collect()),
        (fields, vec![7..10, 1..5], vec![sample])
    );
}

#[test]
fn an_ack_is_as_long_as_the_room_kept_for_it() {
    let fields = AckFields { largest: PacketNumber(9), credit: 0, marked: 0, senders: 1, clock: 0 };
    let sample = AckSample { number: PacketNumber(9), hold: Duration::MAX, steered: true, stalled: true };
    for (ranges, samples) in [(1, 0), (3, 2), (1000, 1000)] {
        let (all_ranges, all_samples) = (std::iter::repeat_n(9..10, ranges), std::iter::repeat_n(sample, samples));
        let ack = written(|out| Ack::write(out, fields, all_ranges, all_samples));
        assert_eq!(ack.len(), Ack::len_with(ranges, samples));
    }
}

#[test]
fn controls_have_their_golden_bytes() {
    let demand = Demand { wanted: 4, sent: 3, settled: 2, lost: 1 };
    for (control, text) in [
        (Control::Posted(ID), "03 0c00  01000000 02000000 03000000"),
        (Control::Announce(ID), "04 0c00  01000000 02000000 03000000"),
        (Control::Cancel { id: ID, capacity: 9 }, "05 1400  01000000 02000000 03000000  0900000000000000"),
        (Control::Note { version: 7 }, "0a 0400  07000000"),
        (
            Control::Target(ID, crate::Target { address: 4, capacity: 5, key: 6, generation: 7 }),
            "0b 2000  01000000 02000000 03000000  0400000000000000 050000000000 06000000 0700",
        ),
        (Control::Settled(ID), "0c 0c00  01000000 02000000 03000000"),
        (
            Control::Divide(ID, crate::Division { len: 4, shards: 5, ticket: 6 }),
            "0f 1a00  01000000 02000000 03000000  040000000000 05000000 06000000",
        ),
        (Control::Accept(ID), "10 0c00  01000000 02000000 03000000"),
        (Control::Demand(demand), "06 2000  0400000000000000 0300000000000000 0200000000000000 0100000000000000"),
    ] {
        assert_eq!(written(|out| control.write(out, &[])), hex(text));
        assert!(hex(text).len() <= CONTROL_MAX);
        assert!(matches!(parse(&packet(&hex(text))).unwrap()[..], [Frame::Control(read, b"")] if read == control));
    }
}

#[test]
fn a_reset_has_its_golden_bytes() {
    let (reset, bytes) = (Control::Reset { channel: 1, spent: 2 }, hex("09 0e00  01000000  0200000000000000  6e6f"));
    assert_eq!(written(|out| reset.write(out, b"no")), bytes);
    assert!(matches!(parse(&packet(&bytes)).unwrap()[..], [Frame::Control(read, b"no")] if read == reset));
}

#[test]
fn a_grant_a_close_and_padding_have_their_golden_bytes() {
    let bytes = hex("07 0800 0500000000000000  08 0200 6e6f  0d 0100 78  0000");
    let write = |out: &mut Writer| {
        write_grant(out, 5);
        write_close(out, "no", false);
        write_close(out, "x", true);
        write_padding(out, 22);
    };
    assert_eq!(written(write), bytes);
    assert!(matches!(
        parse(&packet(&bytes)).unwrap()[..],
        [Frame::Grant(5), Frame::Close(b"no"), Frame::Abandon(b"x")]
    ));
}

#[test]
fn frames_and_fields_of_a_later_release_are_skipped() {
    let packet = packet(&hex("63 0200 ffff  07 0a00 0500000000000000 ffff"));
    assert!(matches!(parse(&packet).unwrap()[..], [Frame::Unknown, Frame::Grant(5)]));
}

#[test]
fn a_cause_past_the_limit_is_malformed() {
    let close = |len| packet(&written(|out| out.frame(8, |out| out.bytes(&vec![b'x'; len]))));
    assert!(parse(&close(CAUSE_MAX)).is_some() && parse(&close(CAUSE_MAX + 1)).is_none());
}

#[test]
fn data_must_lie_within_its_message_and_on_cuts() {
    let accepts = |eager, offset, len: usize, total| {
        let head = packet(&written(|out| Data { id: ID, eager, writable: false, offset, total }.write(out)));
        Frames::new(&head, head.len() + len).all(|frame| frame.is_some())
    };
    assert!(accepts(true, 0, 0, 0) && accepts(true, 0, 128, EAGER_MAX));
    assert!(accepts(false, MESSAGE_MAX - 128, 128, MESSAGE_MAX));
    for (offset, len, total) in [(1, 127, 256), (0, 127, 256), (128, 128, 200), (0, 0, 1), (0, 128, MESSAGE_MAX + 1)] {
        assert!(!accepts(false, offset, len, total), "{len} bytes at {offset} of {total}");
    }
    assert!(!accepts(true, 0, 128, crate::limits::MESSAGE_MAX + 1));
}

/// Random bytes rarely get past a frame's length; these are mostly small numbers and extremes.
fn suggestive_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![8 => Just(0), 4 => 0..9u8, 2 => 0..64u8, 1 => Just(128), 1 => Just(255)], 0..120)
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_flipped_bit_or_a_cut_fails_the_checksum(body in vec(any::<u8>(), HEADER..200), at: prop::sample::Index) {
        let mut datagram = [&body[..], &[0; TRAILER]].concat();
        let len = seal(&mut datagram, body.len());
        prop_assert_eq!(verify(&datagram), Some(&body[..]));
        prop_assert_eq!(verify(&datagram[..at.index(len)]), None);
        let bit = at.index(8 * len);
        datagram[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(verify(&datagram), None);
    }

    #[test]
    fn whatever_parses_from_any_bytes_is_within_bounds(kind in 0..10u8, bytes in suggestive_bytes(), payload in 0..300usize) {
        if let Ok(header) = Header::parse(&bytes) {
            prop_assert_eq!(Header::parse(&written(|out| header.write(out))), Ok(header));
        }
        prop_assert_eq!(Hello::parse(&bytes, &receiver(), None), None);
        let sized = written(|out| out.frame(kind, |out| out.bytes(&bytes)));
        for head in [packet(&bytes), packet(&sized), bytes] {
            for frame in Frames::new(&head, head.len() + payload).map_while(|frame| frame) {
                match frame {
                    Frame::Data(data, at) => {
                        prop_assert!(at.start <= head.len() && data.offset + at.len() as u64 <= data.total);
                    }
                    Frame::Ack(ack) => {
                        let largest = ack.fields.largest;
                        prop_assert!(ack.ranges().all(|range| range.start <= range.end && range.end <= largest.0 + 1));
                        prop_assert!(ack.samples().all(|sample| sample.number <= largest));
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn any_data_frame_reads_back(channel: u32, tag: u32, sequence: u32, cut in 0..MESSAGE_MAX / CUT, len in 1..=CUT) {
        let id = MessageId { stream: Stream { channel, tag }, sequence: Sequence(sequence) };
        let data = Data { id, eager: false, writable: false, offset: cut * CUT, total: cut * CUT + len };
        let head = packet(&written(|out| data.write(out)));
        let frame = Frames::new(&head, head.len() + len as usize).next().flatten();
        prop_assert!(matches!(frame, Some(Frame::Data(read, at)) if read == data && at.start == head.len()));
    }

    #[test]
    fn any_ack_reads_back_and_no_cut_of_it_parses(
        largest in WINDOW..1 << 63,
        spans in vec((0..WINDOW, 1..=WINDOW), 0..=RANGES_MAX),
        cut: prop::sample::Index,
    ) {
        let (credit, marked, senders, clock) = (u64::MAX, u32::MAX, u16::MAX, u32::MAX);
        let fields = AckFields { largest: PacketNumber(largest), credit, marked, senders, clock };
        let span = |(back, len): (u64, u64)| largest + 1 - (back + len).min(WINDOW)..largest + 1 - back;
        let ranges: Vec<_> = spans.into_iter().map(span).collect();
        let bytes = written(|out| Ack::write(out, fields, ranges.iter().cloned(), std::iter::empty()));
        let ack = Ack::parse(&mut Reader::new(&bytes[3..])).unwrap();
        prop_assert_eq!((ack.fields, ack.ranges().collect()), (fields, ranges));
        prop_assert!(parse(&packet(&bytes[..1 + cut.index(bytes.len() - 1)])).is_none());
    }
}
