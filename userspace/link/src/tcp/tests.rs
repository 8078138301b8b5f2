use std::io::Write;
use std::net::{TcpListener, TcpStream};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const OUTLET: Outlet = Outlet { peer: 70_000, number: 25 };
const PACKET_MAX: usize = 300_000;

fn adopt(stream: TcpStream) -> Descriptor {
    stream.set_nonblocking(true).unwrap();
    Descriptor::new(|| io::Result::Ok(stream.into())).unwrap()
}

/// A link, and the other end of its one incoming socket.
fn link() -> (Tcp, TcpStream) {
    let (mut tcp, listener) = (Tcp::new(PACKET_MAX).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    tcp.add_incoming(adopt(listener.accept().unwrap().0)).unwrap();
    (tcp, caller)
}

fn receive_until(tcp: &mut Tcp, accepts: bool, done: impl Fn(&Tcp, usize) -> bool) -> Vec<Vec<u8>> {
    let (deadline, mut packets) = (Instant::now() + Duration::from_secs(60), Vec::new());
    while !done(tcp, packets.len()) {
        assert!(Instant::now() < deadline, "only {} packets came", packets.len());
        tcp.receive(Instant::now(), true, |packet| {
            packets.push(packet.to_vec());
            accepts
        });
    }
    packets
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Far more is sent than the kernel holds, before any is read.
    #[test]
    fn packets_of_any_length_arrive_whole_and_in_order(
        lens in prop::collection::vec(prop_oneof![0..100usize, 69_000..70_000usize, 0..=PACKET_MAX], 100),
    ) {
        let (mut tcp, caller) = link();
        tcp.add_outgoing(OUTLET, adopt(caller)).unwrap();
        let packets: Vec<Vec<u8>> = lens.iter().map(|&len| (0..len).map(|at| (at % 251 + len) as u8).collect()).collect();
        for packet in &packets {
            let (head, rest) = packet.split_at(packet.len().min(60));
            tcp.send(OUTLET, 0, [head, &rest[..rest.len() / 2], &rest[rest.len() / 2..]]);
        }
        prop_assert!(receive_until(&mut tcp, true, |_, count| count == packets.len()) == packets);
        prop_assert_eq!(tcp.bytes_sent, tcp.bytes_received);
    }

    #[test]
    fn any_bytes_give_packets_within_the_limit_and_then_end(bytes in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..2000)) {
        let (mut tcp, mut caller) = link();
        caller.write_all(&bytes).unwrap();
        drop(caller);
        let packets = receive_until(&mut tcp, true, |tcp, _| tcp.incoming() == 0);
        let records: Vec<u8> = packets.iter().flat_map(|it| [&(it.len() as u32).to_le_bytes(), &it[..]].concat()).collect();
        prop_assert!(bytes.starts_with(&records));
    }
}

#[test]
fn a_refused_packet_is_its_sockets_last_and_the_sender_learns_of_it() {
    let (mut tcp, caller) = link();
    tcp.add_outgoing(OUTLET, adopt(caller)).unwrap();
    (1..=2).for_each(|byte| tcp.queue(OUTLET, 32, 10, |room| (room[0] = byte, 1).1));
    tcp.flush();
    assert_eq!(receive_until(&mut tcp, false, |tcp, _| !tcp.is_open(OUTLET)), [[1]]);
    assert_eq!((tcp.take_broken(), tcp.take_broken()), (Some(OUTLET), None));
}
