//! A rank that only waits costs almost nothing.

use std::thread::sleep;
use std::time::Duration;

use braid_tests::{Ranks, Testbed, on_both_links, on_every_link};
use nix::sys::signal::Signal;

use crate::MIB;

/// For start-up, or the first retransmissions, to pass.
const SETTLING: Duration = Duration::from_secs(1);
const WATCHED: Duration = Duration::from_secs(2);
const MAX_RESIDENT_KIB: u64 = 64 << 10;

on_every_link!(ranks_that_wait_for_a_stopped_peer_are_idle);
on_both_links!(ranks_that_wait_for_a_late_peer_are_idle);

fn assert_idle(ranks: &mut Ranks) {
    sleep(SETTLING);
    ranks.assert_running();
    let before: Vec<Duration> = ranks.0.iter().map(|rank| rank.cpu_time()).collect();
    sleep(WATCHED);
    ranks.assert_running();
    for (number, (rank, before)) in ranks.0.iter().zip(before).enumerate() {
        let (used, resident) = (rank.cpu_time() - before, rank.peak_resident_kib());
        assert!(used < WATCHED / 100, "rank {number} used {used:?} of CPU in {WATCHED:?}");
        assert!(resident <= MAX_RESIDENT_KIB, "rank {number} has had {resident} KiB resident");
    }
}

fn ranks_that_wait_for_a_stopped_peer_are_idle(link: &str) {
    let testbed = Testbed::fabric();
    let mut ranks = testbed.job("allreduce", link).endless("256K").set("--peer-timeout", 60).start();
    ranks.await_traffic(&testbed, 8 * MIB);
    ranks.0[3].signal(Signal::SIGSTOP);
    assert_idle(&mut ranks);
    ranks.0[3].signal(Signal::SIGCONT);
    ranks.await_traffic(&testbed, 8 * MIB);
}

fn ranks_that_wait_for_a_late_peer_are_idle(link: &str) {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", link);
    let mut ranks = Ranks((0..3).map(|rank| job.start_rank(rank)).collect());
    assert_idle(&mut ranks);
    ranks.0.push(job.start_rank(3));
    job.assert_exact(ranks);
}
