//! The model against figures worked out by hand.

use super::*;

/// 1,000 bytes on the wire, which take 1 µs at 8 Gb/s.
const FRAME: u64 = 1000;
const LINK: LinkSpec = LinkSpec {
    spread: Time::ZERO,
    rate: Rate(8_000_000_000),
    delay: Time::from_micros(10),
    queue: 4 * FRAME,
    ecn: None,
    burst: 0,
    mtu: 1500,
};

/// Two hosts on two leaves, whose own links take no time to speak of.
fn network(spines: usize, spine_links: LinkSpec, effects: &[Effect]) -> Network {
    let topology =
        Topology { pods: 1, leaves_per_pod: 2, spines_per_pod: spines, cores_per_spine: 0, hosts_per_leaf: 1 };
    let host_links = LinkSpec { rate: Rate(u64::MAX), delay: Time::ZERO, ..LINK };
    let fault = |&effect| Fault { place: Place::Node(Node::Spine(0)), effect, from: None, until: Time::NEVER };
    let faults = effects.iter().map(fault).collect();
    let spec = NetworkSpec { topology, host_links, spine_links, core_links: LINK, nic_rate: host_links.rate, faults };
    Network::new(&spec, fastrand::Rng::with_seed(7))
}

/// Sends a packet for each priority at once, each on its own path, and returns the arrivals in µs.
fn burst(network: &mut Network, priorities: &[Priority]) -> Vec<(f64, Packet)> {
    let start = network.now();
    for (index, &priority) in priorities.iter().enumerate() {
        let head = vec![0; (FRAME - ETHERNET_HEADER - IP_AND_UDP_HEADERS) as usize - TRAILER];
        let path = PathId(index as u8);
        let packet = Packet { from: 0, to: 1, path, priority, ecn_capable: true, marked: false, head, payload: None };
        network.send(Box::new(packet));
    }
    let mut arrivals = Vec::new();
    while let Some(ForHost::Packet(packet)) = network.advance(start + Time::from_secs(1)) {
        arrivals.push(((network.now() - start).as_micros(), *packet));
    }
    assert!(network.is_empty());
    arrivals
}

fn times(network: &mut Network, packets: usize) -> Vec<f64> {
    burst(network, &vec![0; packets]).into_iter().map(|(at, _)| at).collect()
}

const DEEP: LinkSpec = LinkSpec { queue: 1 << 30, ..LINK };

#[test]
fn each_hop_stores_and_forwards_and_a_full_queue_drops() {
    let mut network = network(1, LINK, &[]);
    assert_eq!(times(&mut network, 7), [22.0, 23.0, 24.0, 25.0, 26.0]);
    assert_eq!((network.counters.queue_drops, network.counters.deepest_queue), (2, 4 * FRAME));
}

#[test]
fn a_burst_allowance_lets_the_first_packets_go_at_once() {
    assert_eq!(times(&mut network(1, LinkSpec { burst: 2 * FRAME, ..LINK }, &[]), 4), [20.0, 20.0, 21.0, 22.0]);
}

#[test]
fn a_higher_priority_overtakes_all_that_wait() {
    let order: Vec<_> =
        burst(&mut network(1, LINK, &[]), &[0, 0, 1, 7]).iter().map(|(_, packet)| packet.path.0).collect();
    assert_eq!(order, [0, 3, 2, 1]);
}

#[test]
fn packets_behind_the_threshold_are_marked() {
    let arrivals = burst(&mut network(1, LinkSpec { ecn: Some(2 * FRAME), ..LINK }, &[]), &[0; 5]);
    assert_eq!(arrivals.iter().map(|(_, packet)| packet.marked).collect::<Vec<_>>(), [false, false, false, true, true]);
}

#[test]
fn a_dead_spine_takes_the_same_quarter_of_the_paths_each_time() {
    let mut network = network(4, DEEP, &[Effect::Dead]);
    let mut survivors = || burst(&mut network, &[0; 256]).iter().map(|(_, packet)| packet.path).collect::<Vec<_>>();
    let first = survivors();
    assert!((170..=214).contains(&first.len()), "{}", first.len());
    assert_eq!(first, survivors());
}

#[test]
fn a_lossy_switch_takes_its_share_once() {
    let arrived = times(&mut network(1, DEEP, &[Effect::Lossy(0.1)]), 10_000).len();
    assert!((8_900..=9_100).contains(&arrived), "{arrived}");
}

#[test]
fn a_slow_switch_is_slow_on_both_of_its_links() {
    assert_eq!(times(&mut network(1, LINK, &[Effect::Slow(Rate(800_000_000))]), 2), [40.0, 50.0]);
}

#[test]
fn a_policer_drops_what_exceeds_its_rate_and_delays_nothing() {
    let policer = Effect::Policer { rate: Rate(2_000_000_000), burst: FRAME };
    assert_eq!(times(&mut network(1, DEEP, &[policer]), 9), [22.0, 26.0, 30.0]);
}

#[test]
fn a_flapping_link_is_down_for_half_of_its_period() {
    // Packet n enters the two links at n and n + 11 µs.
    let arrivals = times(&mut network(1, DEEP, &[Effect::Flapping(Time::from_micros(100))]), 100);
    assert_eq!((arrivals.len(), arrivals[0]), (39, 72.0));
}

#[test]
fn a_packet_over_the_mtu_is_dropped() {
    let mtu = FRAME - ETHERNET_HEADER;
    assert_eq!(times(&mut network(1, LINK, &[Effect::Mtu(mtu)]), 1).len(), 1);
    assert_eq!(times(&mut network(1, LINK, &[Effect::Mtu(mtu - 1)]), 1).len(), 0);
}
