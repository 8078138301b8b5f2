//! Several engines a rank, under faults that only the first of them is told about.

use std::thread::sleep;
use std::time::Duration;

use braid_tests::{Job, Testbed, on_every_link};
use nix::sys::signal::Signal;
use xtask::lab::{Fault, HostSettings, Settings};

use crate::MIB;

on_every_link!(ranges_are_exact_past_a_dead_spine_and_loss, a_killed_rank_is_named_though_its_ranges_were_under_way);

fn fabric() -> Testbed {
    Testbed::with(Settings { hosts: HostSettings { queues: 2, ..HostSettings::default() }, ..Settings::fabric() })
}

fn job<'a>(testbed: &'a Testbed, link: &str) -> Job<'a> {
    testbed.job("allreduce", link).set("--engines", 2).set("--world", 2).set("--sizes", "64,300000,4M")
}

fn ranges_are_exact_past_a_dead_spine_and_loss(link: &str) {
    let testbed = fabric();
    for fault in [Fault::Blackhole { spine: 1 }, Fault::Loss { per_10000: 100 }] {
        testbed.lab().inject(fault).unwrap();
    }
    job(&testbed, link).set("BRAID_ENCRYPT", 1).run_exact();
    assert!(testbed.lab().packets_struck().unwrap() > 0);
}

fn a_killed_rank_is_named_though_its_ranges_were_under_way(link: &str) {
    let testbed = fabric();
    let mut ranks = job(&testbed, link).endless("4M").start();
    ranks.await_traffic(&testbed, 24 * MIB);
    ranks.0.remove(1).signal(Signal::SIGKILL);
    ranks.assert_fail(Duration::from_secs(6), &["rank 1", "is gone"]);
}

#[test]
#[ignore = "needs root"]
fn every_engine_goes_by_tcp_once_udp_is_blocked_and_waits_for_a_stopped_peer() {
    let testbed = fabric();
    let mut ranks = job(&testbed, "auto").endless("4M").start();
    ranks.await_traffic(&testbed, 24 * MIB);
    testbed.lab().inject(Fault::BlockUdp).unwrap();
    ranks.await_traffic(&testbed, 24 * MIB);
    ranks.0[1].signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(3));
    ranks.0[1].signal(Signal::SIGCONT);
    ranks.await_traffic(&testbed, 24 * MIB);
}
