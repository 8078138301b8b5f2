//! The survey's reasoning, on networks in which flows share each rack's uplink equally.

use std::net::Ipv4Addr;

use super::*;
use crate::algorithm::Algorithm;

/// Nanoseconds for a flow at the NIC's rate.
const ALONE: f64 = 20e6;

/// `racks` has each host's, and an uplink carries `uplink` flows at full rate. Times are up to `noise` too long.
fn surveyed(racks: &[usize], address: impl Fn(usize) -> usize, uplink: f64, noise: f64) -> (Vec<Vec<Rank>>, Costs) {
    let hosts = Hosts::of((0..racks.len()).map(|host| Ipv4Addr::from(address(host) as u32).into()));
    let mut random = fastrand::Rng::with_seed(digest(racks.iter().copied()));
    let mut timings = Timings { len: 1 << 20, spans: Vec::new(), samples: Vec::new(), hop: 50_000, is_doubtful: false };
    for next in hosts.shifts() {
        let leaves = |host: usize| racks[host] != racks[next[host]];
        let mut leaving = vec![0.0; racks.len()];
        (0..racks.len()).filter(|&host| leaves(host)).for_each(|host| leaving[racks[host]] += 1.0);
        let crowd =
            |host: usize| if leaves(host) { f64::max(leaving[racks[host]], leaving[racks[next[host]]]) } else { 0.0 };
        let mut noisy = |value: f64| (value * (1.0 + noise * random.f64())) as u64;
        let sample = |host| [noisy(ALONE * (crowd(host) / uplink).max(1.0)), noisy(20e3)];
        let samples: Vec<_> = (0..racks.len()).map(sample).collect();
        timings.spans.extend(samples.iter().map(|[time, _]| *time).max());
        timings.samples.extend(samples);
    }
    interpret(&hosts, &timings)
}

/// How often the ring goes from one rack to another.
fn crossings(racks: &[usize], clusters: &[Vec<Rank>]) -> usize {
    let ring = clusters.concat();
    assert_eq!(ring.iter().collect::<std::collections::HashSet<_>>().len(), racks.len());
    (0..ring.len()).filter(|&at| racks[ring[at].0] != racks[ring[(at + 1) % ring.len()].0]).count()
}

#[test]
fn the_ring_crosses_twice_however_up_to_ten_hosts_are_placed_on_two_leaves() {
    for hosts in 2..=10 {
        for placement in 1..1usize << (hosts - 1) {
            let racks: Vec<_> = (0..hosts).map(|host| placement >> host & 1).collect();
            assert_eq!(crossings(&racks, &surveyed(&racks, |host| host, 1.0, 0.2).0), 2, "{racks:?}");
        }
    }
}

#[test]
fn shuffled_hosts_are_sorted_into_their_racks() {
    for seed in 0..20 {
        let mut racks: Vec<_> = (0..32).map(|host| host % 4).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut racks);
        assert_eq!(crossings(&racks, &surveyed(&racks, |host| host, 2.0, 0.2).0), 4, "{racks:?}");
    }
}

#[test]
fn a_thousand_hosts_need_few_probes_if_their_ranks_or_addresses_follow_the_racks() {
    let dealt: Vec<_> = (0..1024).map(|host| host % 16).collect();
    assert_eq!(crossings(&dealt, &surveyed(&dealt, |host| host, 8.0, 0.2).0), 16);
    let mut shuffled = dealt;
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let address = |host: usize| shuffled[host] << 16 | host;
    assert_eq!(crossings(&shuffled, &surveyed(&shuffled, address, 8.0, 0.2).0), 16);
    assert!(Hosts::of((0..1024).map(|host| Ipv4Addr::from(address(host) as u32).into())).shifts().len() <= 16);
}

#[test]
fn a_flat_network_keeps_rank_order() {
    assert_eq!(surveyed(&[0, 1, 0, 1, 0, 1], |host| host, 3.0, 0.1).0, [(0..6).map(Rank).collect::<Vec<_>>()]);
}

#[test]
fn two_leaves_of_two_take_the_ring_for_a_large_all_reduce() {
    for racks in [[0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 1, 0]] {
        let (clusters, costs) = surveyed(&racks, |host| host, 1.0, 0.2);
        assert_eq!(Model::new(Layout::new(clusters), costs).choose(Kind::AllReduce, 4 << 20, false), Algorithm::Ring);
    }
}

#[test]
fn a_survey_is_repeated_at_most_twice_and_replaced_by_a_steadier_or_quicker_one() {
    let survey = |is_doubtful, far| Survey {
        round_trip: Duration::ZERO,
        id: 1,
        places: HashMap::new(),
        costs: Costs { far, ..Costs::ASSUMED },
        is_doubtful,
    };
    let planner = crate::planner::Planner::new(3);
    assert_eq!((0..100_000).filter(|_| planner.count_use()).count(), 3);
    let old = survey(true, 1.0);
    assert_eq!(
        [(false, 2.0), (true, 0.5), (true, 2.0)].map(|(doubt, far)| survey(doubt, far).betters(&old)),
        [true, true, false]
    );
}

#[test]
fn the_ranks_of_a_host_are_neighbours_and_one_of_them_measures() {
    let hosts = Hosts::of([1, 2, 1, 2, 1].into_iter().map(|host| Ipv4Addr::from(host).into()));
    let sends_to = |rank| hosts.partners(Rank(rank)).iter().map(|it| it.map(|it| it.to.0)).collect::<Vec<_>>();
    assert_eq!([0, 1, 4].map(sends_to), [[Some(1), Some(2)], [Some(0), Some(3)], [None, Some(0)]]);
    let timings = Timings { len: 1000, spans: vec![900, 100], samples: vec![[900, 1]; 4], hop: 1, is_doubtful: false };
    let (clusters, costs) = interpret(&hosts, &timings);
    assert_eq!(clusters.concat(), [0, 2, 4, 1, 3].map(Rank));
    assert!(costs.near < costs.ring && costs.ring < costs.far, "{costs:?}");
}

#[test]
fn between_two_sites_each_byte_crosses_once_each_way_and_every_host_carries_some() {
    use crate::schedule::{Action, Task, build};

    let (site, len) = ([0, 1, 1, 0, 1, 0, 1], 48 << 20);
    let hosts = Hosts::of((0..7).map(|host| Ipv4Addr::from(host as u32).into()));
    let ring: Vec<_> = (0..7).map(Rank).collect();
    let timings = |far: u64| {
        let sample = |(from, &to): (usize, &usize)| [1, if site[from] == site[to] { 90_000 } else { far }];
        let samples = hosts.shifts().iter().flat_map(|next| next.iter().enumerate().map(sample)).collect();
        Timings { len: 1, spans: Vec::new(), samples, hop: 0, is_doubtful: false }
    };
    assert_eq!(sites(&hosts, &timings(900_000), &ring), None);
    let (clusters, round_trip) = sites(&hosts, &timings(60_000_000), &ring).unwrap();
    let model = Model::new(Layout::new(clusters).apart(round_trip), Costs::ASSUMED);
    let mut crossing = [0; 2];
    for rank in ring {
        let steps = build(&Task::AllReduce { len }, model.choose(Kind::AllReduce, len, true), &model.layout, rank);
        let leaving = steps.iter().filter(|step| matches!(step.action, Action::Send(to) if site[to.0] != site[rank.0]));
        let bytes: usize = leaving.map(|step| step.span.len).sum();
        assert!((len / 4..=len / 3).contains(&bytes), "{rank:?} sends {bytes}");
        crossing[site[rank.0]] += bytes;
    }
    assert_eq!(crossing, [len; 2]);
}
