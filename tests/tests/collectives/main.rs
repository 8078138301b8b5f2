//! Collectives across the fabric: exact on bad networks, and in schedules that spare the spines and the route between two sites.

use std::time::Instant;

use braid_tests::{Job, PATIENCE, Testbed, on_both_links};
use serde_json::Value;
use xtask::lab::{Cloud, Fault, Settings};

on_both_links!(every_collective_is_exact_while_packets_are_lost);

fn every_collective_is_exact_while_packets_are_lost(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Loss { per_10000: 200 }).unwrap();
    let others = ["allgather", "reducescatter", "broadcast", "reduce", "gather", "scatter"].map(|op| (op, "auto"));
    let all_reduces =
        ["recursive-doubling", "halving-doubling", "tree", "hierarchical"].map(|algo| ("allreduce", algo));
    for (op, algo) in others.into_iter().chain(all_reduces) {
        let job = testbed.job(op, link).set("--algo", algo).set("--sizes", "64,20000,600K").set("--iters", 2);
        job.set("BRAID_DETERMINISTIC", 1).run_exact();
    }
}

/// The row of a 4 MiB all-reduce with rank `i` on `hosts[i]`.
fn all_reduce_on(testbed: &Testbed, hosts: &[usize], deterministic: bool) -> Value {
    let job = testbed.job("allreduce", "udp").set("--sizes", "4M").set("--iters", 1).set("--warmup", 0);
    run_on(job.set("BRAID_DETERMINISTIC", u8::from(deterministic)), hosts)
}

fn run_on(job: Job, hosts: &[usize]) -> Value {
    let job = job.set("--world", hosts.len());
    let ranks: Vec<_> = hosts.iter().enumerate().map(|(rank, &host)| job.start_on(host, rank)).collect();
    let ends: Vec<_> = ranks.into_iter().map(|rank| rank.finish(Instant::now() + PATIENCE)).collect();
    assert!(ends.iter().all(|end| end.status.success()), "{ends:#?}");
    serde_json::from_str(&ends[0].stdout).unwrap()
}

/// How often the row's ring goes from one `place` to another.
fn crossings(row: &Value, place: impl Fn(usize) -> usize) -> usize {
    let ring: Vec<usize> = serde_json::from_value(row["ring"].clone()).unwrap();
    (0..ring.len()).filter(|&at| place(ring[at]) != place(ring[(at + 1) % ring.len()])).count()
}

/// Even hosts are on one leaf, and odd hosts on the other.
fn leaf(host: usize) -> usize {
    host % 2
}

#[test]
#[ignore = "needs root"]
fn the_ring_crosses_the_spines_once_each_way_wherever_the_ranks_are() {
    let testbed = Testbed::fabric();
    for hosts in [[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]] {
        let row = all_reduce_on(&testbed, &hosts, false);
        assert_eq!((crossings(&row, |rank| leaf(hosts[rank])), row["algo"].as_str()), (2, Some("ring")), "{row}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_ranks_of_a_host_are_neighbours_in_the_ring() {
    let testbed = Testbed::fabric();
    let hosts = [0, 1, 0, 1, 0];
    assert_eq!(crossings(&all_reduce_on(&testbed, &hosts, false), |rank| hosts[rank]), 2);
}

#[test]
#[ignore = "needs root"]
fn a_deterministic_ring_is_in_rank_order_wherever_the_ranks_are() {
    let testbed = Testbed::fabric();
    assert_eq!(all_reduce_on(&testbed, &[0, 1, 2, 3], true)["ring"], serde_json::json!([0, 1, 2, 3]));
}

#[test]
#[ignore = "needs root"]
fn each_byte_crosses_once_each_way_between_two_sites() {
    // A queue that never overflows, so that nothing is sent again.
    let cloud = Cloud { rtt_us: 20_000, queue_kb: 16 << 10, ..Cloud::default() };
    let testbed = Testbed::with(Settings { cloud: Some(cloud), ..Settings::pair() });
    let job = testbed.job("allreduce", "udp").set("--sizes", "8M").set("--iters", 12).set("--warmup", 0);
    let row = run_on(job.set("BRAID_COMPRESS", 0), &[0, 1, 0, 1]);
    assert_eq!(row["algo"], "hierarchical", "{row}");
    for host in 0..2 {
        let copies = testbed.lab().host_bytes(host).unwrap() as f64 / f64::from(12 * (8 << 20));
        // Headers and the survey come on top. A ring would send 1.5.
        assert!((1.0..1.2).contains(&copies), "host {host} sent {copies} copies");
    }
}
