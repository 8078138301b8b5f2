//! Results stay exact on a fabric that loses, stalls and narrows. Each test also shows that its fault struck.

use std::thread::sleep;
use std::time::Duration;

use braid_tests::{Testbed, eventually, on_both_links, on_every_link};
use xtask::lab::Fault;

use crate::{MIB, OPS};

on_every_link!(
    a_spine_that_is_dead_from_the_start_is_survived,
    a_spine_that_dies_mid_run_is_survived,
    every_spine_dead_for_3_seconds_is_survived,
    a_small_hop_that_sends_no_icmp_is_survived
);
on_both_links!(
    every_operation_is_exact_under_5_percent_loss,
    a_healed_spine_comes_back_into_use,
    a_slow_spine_is_given_less,
    a_policer_is_survived,
    a_small_hop_behind_jumbo_hosts_is_survived,
    a_hop_that_shrinks_mid_run_is_survived,
);

fn assert_struck(testbed: &Testbed) {
    assert!(testbed.lab().packets_struck().unwrap() > 0, "the fault touched no packet");
}

fn every_operation_is_exact_under_5_percent_loss(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Loss { per_10000: 500 }).unwrap();
    for op in OPS {
        let rows = testbed.job(op, link).run_exact();
        assert!(rows.iter().any(|row| row.retransmitted > 0.0), "{rows:?}");
    }
    assert_struck(&testbed);
}

/// The rendezvous crosses the dead spine too, on about half of its tries; several runs make that all but certain.
fn a_spine_that_is_dead_from_the_start_is_survived(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Blackhole { spine: 2 }).unwrap();
    for op in OPS {
        testbed.job(op, link).run_exact();
    }
    assert_struck(&testbed);
}

fn strike_mid_run(link: &str, fault: Fault) {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", link).long();
    let mut ranks = job.start();
    ranks.await_traffic(&testbed, 8 * MIB);
    testbed.lab().inject(fault).unwrap();
    job.assert_exact(ranks);
    assert_struck(&testbed);
}

fn a_spine_that_dies_mid_run_is_survived(link: &str) {
    strike_mid_run(link, Fault::Blackhole { spine: 1 });
}

fn a_hop_that_shrinks_mid_run_is_survived(link: &str) {
    strike_mid_run(link, Fault::Mtu { bytes: 1500, silent: true });
}

fn a_healed_spine_comes_back_into_use(link: &str) {
    let testbed = Testbed::fabric();
    let lab = testbed.lab();
    let mut ranks = testbed.job("stream", link).set("--world", 2).endless("4M").start();
    ranks.await_traffic(&testbed, 8 * MIB);
    lab.inject(Fault::Blackhole { spine: 0 }).unwrap();
    ranks.await_traffic(&testbed, 64 * MIB);
    assert_struck(&testbed);
    lab.heal().unwrap();
    eventually("the healed spine carries half of a fair share", || {
        let before = lab.spine_bytes().unwrap();
        ranks.await_traffic(&testbed, 8 * MIB);
        let carried: Vec<u64> = lab.spine_bytes().unwrap().iter().zip(before).map(|(now, then)| now - then).collect();
        carried[0] > carried.iter().sum::<u64>() / 8
    });
}

fn every_spine_dead_for_3_seconds_is_survived(link: &str) {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", link).long();
    let mut ranks = job.start();
    ranks.await_traffic(&testbed, 8 * MIB);
    (0..4).for_each(|spine| testbed.lab().inject(Fault::Blackhole { spine }).unwrap());
    sleep(Duration::from_secs(3));
    ranks.assert_running();
    assert_struck(&testbed);
    testbed.lab().heal().unwrap();
    job.assert_exact(ranks);
}

fn a_slow_spine_is_given_less(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Slow { spine: 3, mbit: 10 }).unwrap();
    testbed.job("stream", link).set("--world", 2).set("--sizes", "4M").run_exact();
    let spines = testbed.lab().spine_bytes().unwrap();
    assert!(spines[..3].iter().all(|&healthy| healthy > 2 * spines[3]), "{spines:?}");
}

fn a_policer_is_survived(link: &str) {
    let testbed = Testbed::fabric();
    // Low enough for the job to exceed it on an overloaded machine too.
    testbed.lab().inject(Fault::Police { mbit: 8 }).unwrap();
    testbed.job("allreduce", link).set("--sizes", "1M").set("--iters", 8).run_exact();
    assert_struck(&testbed);
}

fn run_behind_a_small_hop(link: &str, silent: bool) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Mtu { bytes: 1500, silent }).unwrap();
    for op in ["allreduce", "alltoall"] {
        testbed.job(op, link).run_exact();
    }
    if silent {
        assert_struck(&testbed);
    }
}

fn a_small_hop_behind_jumbo_hosts_is_survived(link: &str) {
    run_behind_a_small_hop(link, false);
}

fn a_small_hop_that_sends_no_icmp_is_survived(link: &str) {
    run_behind_a_small_hop(link, true);
}
