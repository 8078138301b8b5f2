//! What only the TCP link, and `auto`'s choice of it, must do.

use braid_tests::Testbed;
use xtask::lab::{Fault, Firewall, HostSettings, Nic, Ports, Settings};
use xtask::process::output_of;

use crate::MIB;

fn cable(nic: Nic) -> Testbed {
    Testbed::with(Settings { hosts: HostSettings { nic, mtu: 1500, ..HostSettings::default() }, ..Settings::pair() })
}

#[test]
#[ignore = "needs root"]
fn chunks_are_exact_with_every_offload_and_encrypted() {
    for (nic, encrypt) in [(Nic::Csum, 0), (Nic::Tso, 0), (Nic::Uso, 1), (Nic::Pod, 1)] {
        let testbed = cable(nic);
        let rows =
            testbed.job("allreduce", "tcp").set("BRAID_ENCRYPT", encrypt).set("--sizes", "64,20000,4M").run_exact();
        assert!(rows.iter().all(|row| row.link == "tcp"), "{rows:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn chunks_are_exact_under_loss() {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Loss { per_10000: 300 }).unwrap();
    testbed.job("alltoall", "tcp").run_exact();
    assert!(testbed.lab().packets_struck().unwrap() > 0);
}

#[test]
#[ignore = "needs root"]
fn auto_goes_by_tcp_where_udp_is_blocked_from_the_start_or_later() {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", "auto").long();
    let mut ranks = job.start();
    ranks.await_traffic(&testbed, 8 * MIB);
    testbed.lab().inject(Fault::BlockUdp).unwrap();
    job.assert_exact(ranks);
    let rows = testbed.job("allreduce", "auto").run_exact();
    assert!(rows.iter().all(|row| row.link == "tcp"), "{rows:?}");
}

/// The fabric is fast enough for `auto` to try TCP early on.
#[test]
#[ignore = "needs root"]
fn auto_keeps_to_datagrams_where_tcp_is_blocked() {
    let mut settings = Settings::fabric();
    settings.fabric.iter_mut().for_each(|fabric| fabric.mbit = 100_000);
    let testbed = Testbed::with(settings);
    let ports = Ports { first: 7000, last: 7099 };
    testbed.lab().inject(Fault::Firewall(Firewall { ports, tcp: testbed.master().port(), udp_only: true })).unwrap();
    let job = testbed.job("stream", "auto").set("--world", 2).set("BRAID_PORTS", ports).set("--sizes", "32M");
    assert_ne!(job.run_exact()[0].link, "tcp");
}

#[test]
#[ignore = "needs root"]
fn sockets_keep_to_the_users_ports_at_both_ends() {
    let testbed = Testbed::fabric();
    let mut ranks =
        testbed.job("allreduce", "tcp").set("--world", 2).set("BRAID_PORTS", "7000-7099").endless("4M").start();
    ranks.await_traffic(&testbed, 16 * MIB);
    let listing =
        output_of(testbed.lab().command(0, "ss").unwrap().args(["-Htn", "state", "established"]), "").unwrap();
    let ports = |line: &str| line.split_whitespace().filter_map(|word| word.rsplit_once(':')?.1.parse().ok()).collect();
    let sockets: Vec<Vec<u16>> = listing.lines().map(ports).collect();
    let own: Vec<_> = sockets.iter().filter(|ports| !ports.contains(&testbed.master().port())).collect();
    assert!(own.len() >= 4 && own.iter().copied().flatten().all(|port| (7000..=7099).contains(port)), "{listing}");
}
