use super::*;
use crate::report::HostReport;

/// Healthy hosts of `per_host` ranks each, with `change` applied to every pair between two hosts.
fn survey(hosts: usize, per_host: usize, change: impl Fn(&mut Pair)) -> Survey {
    let world = hosts * per_host;
    let host = |rank: usize| {
        let (name, address) = (format!("node{}", rank / per_host), Some(format!("192.0.2.{}", rank / per_host)));
        Some(HostReport { name, address, interface: Some("eth0".into()), mtu: Some(3498), ..HostReport::default() })
    };
    let mut survey =
        Survey { hosts: (0..world).map(host).collect(), ports: vec!["port 7".into(); world], ..Survey::new(world) };
    survey.heard.fill(true);
    for pair in &mut survey.pairs {
        (pair.reachable, pair.packet_bytes, pair.rtt_us, pair.gbit) = (Some(true), Some(3406), Some(50.0), Some(20.0));
        if pair.from / per_host != pair.to / per_host {
            change(pair);
        } else {
            (pair.rtt_us, pair.gbit) = (Some(5.0), Some(200.0));
        }
    }
    survey
}

/// Checks that one thing is wrong.
#[track_caller]
fn assert_blames(survey: &Survey, check: Check, ranks: &[usize], text: &str) {
    let wrong: Vec<_> = judge(survey).into_iter().filter(|finding| finding.status > Status::Note).collect();
    let is_it = |finding: &Finding| finding.check == check && finding.ranks == ranks && finding.summary.contains(text);
    assert!(wrong.len() == 1 && is_it(&wrong[0]), "{wrong:#?}");
}

fn cut(pair: &mut Pair) {
    *pair = Pair { from: pair.from, to: pair.to, reachable: Some(false), ..Pair::default() };
}

#[test]
fn a_healthy_job_passes_every_check_even_with_faster_pairs_within_hosts() {
    let findings = judge(&survey(3, 4, |_| ()));
    assert!(findings.len() == 4 && findings.iter().all(|finding| finding.status == Status::Ok), "{findings:#?}");
}

#[test]
fn a_blocked_host_is_named_with_all_of_its_ranks() {
    let blocked = survey(3, 2, |pair| {
        if pair.touches(&[2, 3]) {
            cut(pair)
        }
    });
    assert_blames(&blocked, Check::Reachability, &[2, 3], "ranks 2, 3 (node1, 192.0.2.1)");
}

#[test]
fn of_two_hosts_only_one_that_alone_hears_nothing_is_blamed() {
    let mut blocked = survey(2, 1, cut);
    blocked.heard = vec![true, false];
    assert_blames(&blocked, Check::Reachability, &[1], "no packet reaches it");
    blocked.heard = vec![false, false];
    assert_blames(&blocked, Check::Reachability, &[], "any two hosts");
}

#[test]
fn a_partition_blames_no_host() {
    let split = survey(4, 1, |pair| {
        if pair.from % 2 != pair.to % 2 {
            cut(pair)
        }
    });
    assert_blames(&split, Check::Reachability, &[], "0>1, 0>3, 1>0, 1>2, 2>1, 2>3 and 2 more");
}

#[test]
fn a_small_mtu_is_traced_to_a_host_its_port_or_a_hop() {
    let narrow = |is_narrow: fn(&Pair) -> bool| {
        survey(4, 1, |pair| {
            if is_narrow(pair) {
                pair.packet_bytes = Some(1486)
            }
        })
    };
    let mut one_host = narrow(|pair| pair.touches(&[3]));
    assert_blames(&one_host, Check::PathMtu, &[3], "the way to rank 3");
    one_host.hosts[3].as_mut().unwrap().mtu = Some(1500);
    assert_blames(&one_host, Check::PathMtu, &[3], "has MTU 1500, where others have 3498");
    assert_blames(&narrow(|pair| pair.from % 2 != pair.to % 2), Check::PathMtu, &[], "down to 1486 bytes");
}

#[test]
fn a_slow_host_is_named_with_its_direction_and_a_slow_pair_blames_nobody() {
    for hosts in [3, 8] {
        let receives_slowly = survey(hosts, 1, |pair| {
            if pair.to == 1 {
                pair.gbit = Some(2.0)
            }
        });
        assert_blames(&receives_slowly, Check::Bandwidth, &[1], "at best 2.000 Gb/s to it, against 20.000 Gb/s");
        let far = survey(hosts, 1, |pair| {
            if pair.touches(&[0]) {
                pair.rtt_us = Some(900.0)
            }
        });
        assert_blames(&far, Check::Latency, &[0], "rank 0 (node0");
    }
    let one_route = survey(4, 1, |pair| {
        if pair.from + pair.to == 1 {
            pair.gbit = Some(1.0)
        }
    });
    assert_blames(&one_route, Check::Bandwidth, &[], "far worse: 0>1, 1>0");
}

#[test]
fn a_lost_rank_is_the_only_one_blamed_for_what_failed_with_it() {
    let mut died = survey(3, 1, |pair| pair.error = (pair.to == 2).then(|| "it stopped answering".into()));
    died.lost = vec![(2, "it closed the connection".into())];
    assert_blames(&died, Check::Reachability, &[2], "lost rank 2");
}

#[test]
fn a_fault_that_a_rank_has_seen_is_named_in_place_of_a_guess() {
    let unrouted = survey(3, 1, |pair| {
        if pair.touches(&[1]) {
            cut(pair);
            pair.error = (pair.from == 1).then(|| "it has no route there".into());
        }
    });
    assert_blames(&unrouted, Check::Reachability, &[1], ": it has no route there");
}
