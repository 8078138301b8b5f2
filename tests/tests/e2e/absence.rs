//! With default settings, a dead process, a stopped one and a silent host each get what is due to them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use braid_tests::{Ranks, Testbed};
use nix::sys::signal::Signal;
use xtask::lab::{Fault, Settings};

use crate::MIB;

/// Far below the two minutes that a silent host gets.
const SOON: Duration = Duration::from_secs(6);
const TWO_MINUTES: Duration = Duration::from_secs(120);

fn under_way(testbed: &Testbed, world: usize) -> Ranks {
    let mut ranks = testbed.job("allreduce", "udp").set("--world", world).endless("256K").start();
    ranks.await_traffic(testbed, 2 * MIB);
    ranks
}

/// One test, so that its two long waits are the same two minutes.
#[test]
#[ignore = "needs root"]
fn a_silent_host_gets_a_warning_and_two_minutes_and_a_stopped_process_gets_longer() {
    let testbed = Testbed::with(Settings::fabric());
    // With ranges under way on a second engine, which must be told to wait too.
    let mut stopped = testbed.job("allreduce", "udp").set("--world", 2).set("--engines", 2).endless("4M").start();
    stopped.await_traffic(&testbed, 24 * MIB);
    stopped.0[1].signal(Signal::SIGSTOP);
    let master = (testbed.lab().address(2).unwrap(), testbed.master().port());
    let job = testbed.job("allreduce", "udp").set("--world", 2).set("--master", std::net::SocketAddr::from(master));
    let mut parted = Ranks([0, 1].map(|rank| job.clone().endless("256K").start_on(2 + rank, rank)).into());
    parted.await_traffic(&testbed, 2 * MIB);

    let cut = || testbed.lab().inject(Fault::Cut { nic: 0, host: Some(3) }).unwrap();
    cut();
    // A pause of the rank that waits must not make it warn again.
    for (seconds, signal) in [(8, Signal::SIGSTOP), (1, Signal::SIGCONT)] {
        testbed.meanwhile(|| sleep(Duration::from_secs(seconds)));
        parted.0[0].signal(signal);
    }
    testbed.meanwhile(|| sleep(Duration::from_secs(11)));
    testbed.lab().heal().unwrap();
    parted.await_traffic(&testbed, 2 * MIB);
    cut();
    let began = Instant::now();
    let end = testbed.meanwhile(|| {
        sleep(TWO_MINUTES - 2 * SOON);
        parted.assert_running();
        parted.0.remove(0).finish(began + TWO_MINUTES + SOON)
    });
    let peer = format!("rank 1 ({}", testbed.lab().address(3).unwrap());
    let says = |start: &str, cause: &str| {
        end.stderr.lines().filter(|line| [start, &peer, cause].iter().all(|part| line.contains(part))).count()
    };
    assert!(!end.overdue && !end.status.success(), "{end:#?}");
    assert_eq!((says("WARN", "two minutes"), says("error", "stopped answering for 120")), (2, 1), "{end:#?}");
    assert!(!end.stderr.contains("blocked"), "{end:#?}");

    drop(parted);
    stopped.0[1].signal(Signal::SIGCONT);
    stopped.await_traffic(&testbed, 24 * MIB);
}

#[test]
#[ignore = "needs root"]
fn a_time_out_that_the_user_set_holds_for_a_stopped_process_too() {
    let testbed = Testbed::fabric();
    let mut ranks = testbed.job("allreduce", "udp").set("--world", 2).set("--peer-timeout", 2).endless("256K").start();
    ranks.await_traffic(&testbed, 2 * MIB);
    ranks.0[1].signal(Signal::SIGSTOP);
    ranks.0.remove(0).assert_fails(Instant::now() + SOON, &["rank 1", "is stopped", "BRAID_PEER_TIMEOUT"]);
}

#[test]
#[ignore = "needs root"]
fn a_process_that_is_killed_while_stopped_is_named() {
    let testbed = Testbed::fabric();
    let mut ranks = under_way(&testbed, 4);
    ranks.0[2].signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(1));
    ranks.0.remove(2).signal(Signal::SIGKILL);
    ranks.assert_fail(SOON, &["rank 2", "is gone"]);
}

#[test]
#[ignore = "needs root"]
fn a_death_is_noticed_though_its_hosts_resets_were_lost() {
    let testbed = Testbed::fabric();
    let mut ranks = under_way(&testbed, 2);
    ranks.0[1].signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(1));
    testbed.lab().inject(Fault::Cut { nic: 0, host: Some(1) }).unwrap();
    ranks.0.remove(1).signal(Signal::SIGKILL);
    sleep(Duration::from_millis(200));
    testbed.lab().heal().unwrap();
    ranks.assert_fail(SOON, &["rank 1", "is gone"]);
}

#[test]
#[ignore = "needs root"]
fn a_death_is_noticed_past_a_dead_spine() {
    let testbed = Testbed::fabric();
    for spine in 0..2 {
        let mut ranks = under_way(&testbed, 2);
        testbed.lab().inject(Fault::Blackhole { spine }).unwrap();
        ranks.0.remove(1).signal(Signal::SIGKILL);
        ranks.assert_fail(SOON, &["rank 1", "is gone"]);
        testbed.lab().heal().unwrap();
    }
}
