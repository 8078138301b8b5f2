//! Firewalls and NAT: a job needs only what the manual says, and says what is missing when it is.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use braid_tests::{Job, Ranks, Testbed, on_both_links, on_every_link};
use nix::sys::signal::Signal;
use xtask::lab::{Fault, Firewall, Nat, Ports};

const PORTS: Ports = Ports { first: 7000, last: 7099 };
const PUBLISHED_AT: u16 = 31000;
const TIMEOUT_SECONDS: u64 = 2;
/// The time-out, and slack for a busy machine.
const SOON: Duration = Duration::from_secs(TIMEOUT_SECONDS + 8);

on_every_link!(a_job_needs_only_the_documented_ports, a_job_runs_behind_nat_with_published_ports);
on_both_links!(where_only_udp_passes_a_pause_is_still_told_from_a_death);

fn behind_firewall() -> Testbed {
    behind(false)
}

fn behind(udp_only: bool) -> Testbed {
    let testbed = Testbed::fabric();

    let firewall = Firewall { ports: PORTS, tcp: testbed.master().port(), udp_only };
    testbed.lab().inject(Fault::Firewall(firewall)).unwrap();

    testbed
}

/// Puts a host behind NAT, and returns its `BRAID_ADVERTISE`.
fn hide(testbed: &Testbed, host: usize, at: Option<u16>) -> String {
    let tcp = (host == 0).then_some(testbed.master().port());
    testbed.lab().inject(Fault::Nat(Nat { host, ports: PORTS, at, tcp })).unwrap();
    let public = testbed.lab().public_address(host).unwrap();
    at.map_or(public.to_string(), |first| format!("{public}:{first}"))
}

fn public_master(testbed: &Testbed) -> SocketAddr {
    (testbed.lab().public_address(0).unwrap(), testbed.master().port()).into()
}

fn advertising<'a>(job: &Job<'a>, advertised: &str) -> Job<'a> {
    job.clone().set("BRAID_ADVERTISE", advertised)
}

fn a_job_needs_only_the_documented_ports(link: &str) {
    let testbed = behind_firewall();
    let rows = testbed.job("alltoall", link).set("BRAID_PORTS", PORTS).run_exact();
    assert!(rows.iter().all(|row| row.link == link), "{rows:?}");
    assert_eq!(testbed.lab().packets_struck().unwrap(), 0, "the job sent something that the firewall dropped");
}

fn where_only_udp_passes_a_pause_is_still_told_from_a_death(link: &str) {
    let testbed = behind(true);
    let mut ranks = testbed.job("allreduce", link).set("BRAID_PORTS", PORTS).endless("1M").start();
    ranks.await_traffic(&testbed, 4 << 20);
    ranks.0[3].signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(1));
    ranks.0[3].signal(Signal::SIGCONT);
    ranks.await_traffic(&testbed, 4 << 20);
    ranks.0.remove(3).signal(Signal::SIGKILL);
    ranks.assert_fail(SOON, &["rank 3", "is gone"]);
}

#[test]
#[ignore = "needs root"]
fn ranks_outside_the_open_ports_fail_with_an_address_and_the_remedy() {
    let testbed = behind_firewall();
    let job = testbed.job("allreduce", "udp").set("--world", 2).set("--peer-timeout", TIMEOUT_SECONDS);
    let ranks = Ranks(vec![job.clone().set("BRAID_PORTS", PORTS).start_rank(0), job.start_rank(1)]);
    ranks.assert_fail(SOON, &["198.18.", "UDP", "BRAID_PORTS"]);
}

#[test]
#[ignore = "needs root"]
fn a_closed_master_port_is_named() {
    let testbed = behind_firewall();
    let master = SocketAddr::new(testbed.master().ip(), 29999);
    let job = testbed.job("allreduce", "udp").set("--world", 2).set("--master", master);
    let [first, second] = [0, 1].map(|rank| job.clone().set("--join-timeout", TIMEOUT_SECONDS).start_rank(rank));
    second.assert_fails(Instant::now() + SOON, &[&master.to_string(), "firewall", "TCP port 29999"]);
    first.assert_fails(Instant::now() + SOON, &["rank 1"]);
}

/// With their keys' checks, 24 addresses make a table of more than 1,280 bytes.
#[test]
#[ignore = "needs root"]
fn the_rendezvous_crosses_a_hop_that_silently_drops_large_packets() {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Mtu { bytes: 1280, silent: true }).unwrap();
    let job = testbed.job("allreduce", "udp").set("--world", 24).set("--sizes", 64).set("BRAID_KEY", "a secret");
    let job = job.set("--paths", 4).set("--join-timeout", 40).set("--peer-timeout", 40);
    job.assert_exact(Ranks((0..24).map(|rank| job.start_on(rank % 4, rank)).collect()));
}

/// Rank 0 and rank 1 are published at other numbers, rank 2 at its own, and rank 3 is not behind NAT.
fn a_job_runs_behind_nat_with_published_ports(link: &str) {
    let testbed = Testbed::fabric();
    let job = testbed.job("alltoall", link).set("BRAID_PORTS", PORTS).set("--master", public_master(&testbed));
    let hidden = [Some(PUBLISHED_AT), Some(PUBLISHED_AT + 500), None].into_iter().enumerate();
    let advertised: Vec<_> = hidden.map(|(host, at)| hide(&testbed, host, at)).collect();
    let ranks = advertised.iter().enumerate().map(|(rank, at)| advertising(&job, at).start_rank(rank));
    let rows = job.assert_exact(Ranks(ranks.chain([job.start_rank(3)]).collect()));
    assert!(rows.iter().all(|row| row.link == link && (row.xdp_share > 0.9) == (link == "xdp")), "{rows:?}");
    assert_eq!(testbed.lab().packets_struck().unwrap(), 0, "the job sent something that NAT had not published");
}

#[test]
#[ignore = "needs root"]
fn ranks_that_share_a_host_behind_nat_need_not_reach_its_public_address() {
    let testbed = Testbed::fabric();
    let job = testbed.job("alltoall", "auto").set("BRAID_PORTS", PORTS).set("--master", public_master(&testbed));
    let advertised = [0, 1].map(|host| hide(&testbed, host, Some(PUBLISHED_AT)));
    job.assert_exact(Ranks(
        (0..4).map(|rank| advertising(&job, &advertised[rank / 2]).start_on(rank / 2, rank)).collect(),
    ));
}

#[test]
#[ignore = "needs root"]
fn a_rank_behind_nat_that_advertises_nothing_is_named_with_the_remedy() {
    let testbed = Testbed::fabric();
    hide(&testbed, 1, None);
    let job = testbed.job("allreduce", "udp").set("--world", 2).set("BRAID_PORTS", PORTS);
    let mut ranks = job.set("--peer-timeout", TIMEOUT_SECONDS).start();
    let private = format!("rank 1 ({}:70", testbed.lab().address(1).unwrap());
    ranks.0.remove(0).assert_fails(Instant::now() + SOON, &[&private, "BRAID_ADVERTISE"]);
    ranks.assert_fail(SOON, &["BRAID_ADVERTISE"]);
}

#[test]
#[ignore = "needs root"]
fn a_rank_0_behind_nat_that_advertises_nothing_names_the_remedy() {
    let testbed = Testbed::fabric();
    hide(&testbed, 0, None);
    let rank = testbed.job("allreduce", "udp").set("--master", public_master(&testbed)).start_rank(0);
    rank.assert_fails(Instant::now() + SOON, &[&public_master(&testbed).to_string(), "BRAID_ADVERTISE"]);
}
