//! Frames against the layouts and checksums of the RFCs.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const VLAN: Vlan = Vlan { ethertype: 0x8100, id: 0x123 };

fn frame(vlan: Option<Vlan>, (from, to): (SocketAddr, SocketAddr), tos: u8, payload: &[u8]) -> Vec<u8> {
    let mut room = [0; HEADER_ROOM];
    let len = Template::new([[2; 6], [4; 6]], vlan, from.ip(), to).unwrap().write(&mut room, payload, from.port(), tos);
    [&room[HEADER_ROOM - len..], payload].concat()
}

fn sample(vlan: Option<Vlan>, ipv6: bool) -> Vec<u8> {
    let ends = if ipv6 { ["[fd00::1]:1000", "[fd00::2]:2000"] } else { ["192.168.0.1:1000", "192.168.0.199:2000"] };
    frame(vlan, ends.map(|end| end.parse().unwrap()).into(), 0, &[7; 87])
}

fn ends<const N: usize>() -> impl Strategy<Value = (SocketAddr, SocketAddr)>
where
    IpAddr: From<[u8; N]>,
{
    any::<[([u8; N], u16); 2]>().prop_map(|ends| ends.map(|(ip, port)| SocketAddr::new(ip.into(), port)).into())
}

/// Whether the 16-bit words add up to all ones.
fn checks(bytes: &[u8]) -> bool {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum::<u64>() % 0xffff == 0
}

/// With the pseudo-header of RFC 8200.
fn udp_over_ipv6_checks(frame: &[u8]) -> bool {
    frame[60..62] != [0, 0] && checks(&[&frame[18..20], &[0, 17], &frame[22..]].concat())
}

#[test]
fn headers_are_laid_out_as_on_the_wire() {
    let macs = [4, 4, 4, 4, 4, 4, 2, 2, 2, 2, 2, 2];
    let ip = [8, 0, 0x45, 0, 0, 115, 0, 0, 0x40, 0, 64, 17, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199];
    let udp = [3, 232, 7, 208, 0, 95];
    assert_eq!(sample(None, false)[..42], [&macs[..], &ip, &udp, &[0, 0]].concat());
    assert_eq!(sample(Some(VLAN), false)[..46], [&macs[..], &[0x81, 0, 1, 0x23], &ip, &udp, &[0, 0]].concat());
    let ip = [0x86, 0xdd, 0x60, 0, 3, 232, 0, 95, 17, 64];
    let address = |last| [&[0xfd][..], &[0; 14], &[last]].concat();
    assert_eq!(sample(None, true)[..60], [&macs[..], &ip, &address(1), &address(2), &udp].concat());
}

#[test]
fn anything_but_a_whole_datagram_with_true_lengths_is_refused() {
    let cases = [
        ("another EtherType", false, 12, 0x86),
        ("IP options", false, 14, 0x46),
        ("an IP length past the frame", false, 17, 116),
        ("an IP length short of the datagram", false, 17, 114),
        ("an IP length short of the headers", false, 17, 27),
        ("a first fragment", false, 20, 0x20),
        ("a later fragment", false, 21, 1),
        ("TCP", false, 23, 6),
        ("a UDP length past the packet", false, 39, 96),
        ("a UDP length short of its header", false, 39, 7),
        ("another EtherType", true, 13, 0),
        ("another version", true, 14, 0x40),
        ("an IP length past the frame", true, 19, 96),
        ("an IP length short of the datagram", true, 19, 94),
        ("a fragment", true, 20, 44),
    ];
    for (what, ipv6, at, value) in cases {
        let mut frame = sample(None, ipv6);
        assert!(parse(&frame).is_some() && (0..frame.len()).all(|len| parse(&frame[..len]).is_none()));
        frame[at] = value;
        assert_eq!(parse(&frame), None, "{what}");
    }
}

#[test]
fn no_payload_gets_a_udp_checksum_of_zero_over_ipv6() {
    let ends = ("[fd00::1]:1".parse().unwrap(), "[fd00::2]:2".parse().unwrap());
    assert!((0..=u16::MAX).all(|word| udp_over_ipv6_checks(&frame(None, ends, 0, &word.to_be_bytes()))));
    assert!(udp_over_ipv6_checks(&frame(None, ends, 0, &[0xff; 8952])));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_written_frame_parses_back_whatever_its_padding(
        ends in prop_oneof![ends::<4>(), ends::<16>()], tagged: bool, tos: u8, payload in vec(any::<u8>(), 0..300),
        padding in 0..20usize,
    ) {
        let padded = [frame(tagged.then_some(VLAN), ends, tos, &payload), vec![0xee; padding]].concat();
        prop_assert_eq!(parse(&padded), Some(Datagram { payload: &payload, source: ends.0, tos }));
    }

    #[test]
    fn the_ipv4_header_sums_to_all_ones(ends in ends::<4>(), tos: u8, len in 0..9000usize) {
        prop_assert!(checks(&frame(None, ends, tos, &vec![0; len])[14..34]));
    }

    #[test]
    fn udp_over_ipv6_sums_to_all_ones(ends in ends::<16>(), tos: u8, payload in vec(any::<u8>(), 0..2000)) {
        prop_assert!(udp_over_ipv6_checks(&frame(None, ends, tos, &payload)));
    }

    #[test]
    fn a_damaged_frame_never_yields_bytes_outside_its_payload(
        ipv6: bool, tagged: bool, damage in vec((0..MAX_HEADERS, any::<u8>()), 1..6),
    ) {
        let mut frame = sample(tagged.then_some(VLAN), ipv6);
        let headers = frame.len() - 87;
        for (at, value) in damage {
            frame[at % headers] = value;
        }
        prop_assert!(parse(&frame).is_none_or(|datagram| frame[headers..].starts_with(datagram.payload)));
    }
}
