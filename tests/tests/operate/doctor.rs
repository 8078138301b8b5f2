use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use braid_tests::{Testbed, eventually};
use serde_json::{Value, json};
use xtask::lab::{Fault, Settings};
use xtask::process::{Background, Finished, clear_braid_variables};

use crate::sshd::Cluster;
use crate::{braid, finish, run, shell};

fn start_ranks(testbed: &Testbed, flags: &str) -> Vec<Background> {
    let (world, master) = (testbed.lab().settings().host_count(), testbed.master());
    let arguments = |rank| format!("doctor --json --rank {rank} --world {world} --master {master} {flags}");
    (0..world).map(|rank| Background::start(&mut braid(testbed, rank, &arguments(rank))).unwrap()).collect()
}

/// Rank 0's report, once every rank has exited with `code`.
fn report_of(ranks: Vec<Background>, code: i32) -> Value {
    let ends: Vec<Finished> = ranks.into_iter().map(finish).collect();
    assert!(ends.iter().all(|end| end.status.code() == Some(code)), "{ends:#?}");
    serde_json::from_str(&ends[0].stdout).unwrap()
}

/// The one finding of `check`.
#[track_caller]
fn finding<'a>(holder: &'a Value, check: &str) -> &'a Value {
    let found: Vec<_> =
        holder["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == check).collect();
    assert_eq!(found.len(), 1, "{holder:#}");
    found[0]
}

fn pairs(report: &Value) -> impl Iterator<Item = (u64, u64, &Value)> {
    report["pairs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|pair| (pair["from"].as_u64().unwrap(), pair["to"].as_u64().unwrap(), pair))
}

fn mtu_and_queues(testbed: &Testbed) -> String {
    shell(testbed, 0, "cd /sys/class/net/eth0; echo $(cat mtu) $(ls queues | grep -c rx)")
}

#[test]
#[ignore = "needs root"]
fn a_host_whose_udp_is_blocked_is_named_even_if_it_is_rank_zero() {
    let testbed = Testbed::fabric();
    for (bad, hook, way) in [(0, "input", "no packet reaches it"), (3, "output", "what it sends is lost")] {
        // A host's own firewall does not see AF_XDP, hence the UDP link.
        let chain = format!("chain c {{ type filter hook {hook} priority 0; meta l4proto udp drop; }}");
        shell(&testbed, bad, &format!("nft 'table ip block {{ {chain}; }}'"));
        let report = report_of(start_ranks(&testbed, "--link udp --peer-timeout 3"), 3);
        let blocked = finding(&report, "reachability");
        let summary = blocked["summary"].as_str().unwrap();
        assert!(blocked["ranks"] == json!([bad]) && summary.contains(way), "{blocked:#}");
        assert!(summary.contains(&testbed.lab().address(bad).unwrap().to_string()));
        for (from, to, pair) in pairs(&report) {
            let works = from != bad as u64 && to != bad as u64;
            assert!(pair["reachable"] == works && pair["gbit"].is_number() == works, "{pair}");
        }
        shell(&testbed, bad, "nft flush ruleset");
    }
}

#[test]
#[ignore = "needs root"]
fn a_network_that_blocks_all_udp_still_gets_its_matrix() {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::BlockUdp).unwrap();
    let report = report_of(start_ranks(&testbed, "--peer-timeout 1"), 3);
    assert_eq!(pairs(&report).filter(|(_, _, pair)| pair["reachable"] == false).count(), 12);
    assert_eq!(finding(&report, "reachability")["summary"], "UDP does not pass between any two hosts");
}

#[test]
#[ignore = "needs root"]
fn a_silent_small_hop_shows_in_the_pairs_that_cross_it() {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Mtu { bytes: 1500, silent: true }).unwrap();
    let report = report_of(start_ranks(&testbed, "--link xdp"), 0);
    for (from, to, pair) in pairs(&report) {
        let mtu = if from % 2 == to % 2 { 3498 } else { 1500 };
        assert!((mtu - 127..=mtu).contains(&pair["packet_bytes"].as_u64().unwrap()), "{pair}");
    }
    let narrow = finding(&report, "path-mtu");
    assert!(narrow["status"] == "warning" && narrow["ranks"] == json!([]), "{narrow:#}");
    assert_eq!(report["hosts"][2]["link"], "xdp");
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_dies_while_measuring_is_named_and_the_rest_is_measured() {
    let testbed = Testbed::fabric();
    let mut ranks = start_ranks(&testbed, "--link udp --peer-timeout 3");
    eventually("the measuring has begun", || testbed.bytes_crossed() > 500_000);
    drop(ranks.remove(2));
    let report = report_of(ranks, 3);
    assert_eq!(finding(&report, "reachability")["ranks"], json!([2]));
    assert!(pairs(&report).all(|(from, to, pair)| from == 2 || to == 2 || pair["gbit"].is_number()), "{report:#}");
}

#[test]
#[ignore = "needs root and sshd"]
fn under_the_launcher_it_prints_the_matrices_and_names_a_host_with_a_smaller_mtu() {
    let cluster = Cluster::start(Settings::fabric());
    shell(&cluster.testbed, 1, "ip link set eth0 mtu 1500");
    let end = run(&mut cluster.launch("--hosts node0,node1,node2 --no-label doctor --link udp --strict"));
    assert_eq!(end.status.code(), Some(3), "{end:#?}");
    for text in ["  1  yes    .  yes\n", "198.18.1.2) has MTU 1500, where others have 3498", "Bandwidth (Gb/s)"] {
        assert!(end.stdout.contains(text), "{}", end.stdout);
    }
}

#[test]
#[ignore = "needs root"]
fn the_link_that_it_foretells_is_the_one_that_opens() {
    let testbed = Testbed::with(Settings::pair());
    for (privileged, attach, link) in [(true, "1", "xdp"), (true, "0", "udp"), (false, "1", "udp")] {
        let output_of = |arguments: &str| {
            let mut command = if privileged { testbed.braid(0) } else { testbed.unprivileged_braid(0) };
            command.env("BRAID_ATTACH", attach);
            let end = run(command.args(arguments.split(' ')).env("BRAID_AGENT", "/nonexistent").env("BRAID_JSON", "1"));
            serde_json::from_str::<Value>(&end.stdout).unwrap_or_else(|_| panic!("{end:#?}"))
        };
        let report = output_of("doctor");
        assert!(finding(&report["hosts"][0], "link")["summary"].as_str().unwrap().starts_with(link), "{report:#}");
        assert_eq!(report["hosts"][0]["driver"], "veth");
        let bench = format!("bench allreduce --rank 0 --world 1 --master {} --sizes 8 --iters 1", testbed.master());
        assert_eq!(output_of(&bench)["link"], link);
    }
}

#[test]
#[ignore = "needs root"]
fn fix_only_advises_a_change_to_a_nic() {
    let mut settings = Settings::pair();
    settings.hosts.queues = 4;
    let testbed = Testbed::with(settings);
    // A veth has XDP only while it has a queue for each of its peer's.
    shell(&testbed, 1, "ethtool -L eth0 tx 1");
    shell(&testbed, 0, "ip link set eth0 mtu 1000; ethtool -L eth0 rx 1 tx 1");
    let end = run(&mut braid(&testbed, 0, "doctor --fix --yes --only mtu,queues --engines 2"));
    assert!(end.stdout.contains("ethtool -L eth0 rx 2 tx 2\n") && end.stdout.contains("eth0 mtu 1500\n"), "{end:#?}");
    assert_eq!((end.status.code(), mtu_and_queues(&testbed)), (Some(3), "1000 1\n".into()));
}

#[test]
#[ignore = "needs root"]
fn fix_changes_nothing_without_consent_and_raises_a_limit_with_it() {
    let testbed = Testbed::with(Settings::pair());
    // The limit is the whole machine's, so a file takes its place, in a mount namespace of the command's own.
    let limit = tempfile::NamedTempFile::new().unwrap();
    let (lower, value) = (|| fs::write(&limit, "212992\n").unwrap(), || fs::read_to_string(&limit).unwrap());
    let fix = |flags: &str| {
        let script = format!(
            "mount --bind \"$1\" /proc/sys/net/core/rmem_max && exec \"$0\" doctor --fix --only buffers --strict {flags}"
        );
        let mut command = testbed.lab().command(0, "unshare").unwrap();
        clear_braid_variables(&mut command);
        command.args(["-m", "sh", "-c", &script]).arg(testbed.braid(0).get_args().last().unwrap()).arg(limit.path());
        command
    };
    let answering = |answer: &str| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut keyboard = File::from(terminal.master);
        writeln!(keyboard, "{answer}").unwrap();
        fix("").stdin(Stdio::from(terminal.slave)).output().unwrap().status.code()
    };
    lower();
    let unasked = run(&mut fix(""));
    assert!(unasked.status.code() == Some(1) && unasked.stderr.contains("add --yes"), "{unasked:#?}");
    assert!(unasked.stderr.contains("sysctl -w net.core.rmem_max=8388608\n"), "{unasked:#?}");
    assert_eq!((answering("n"), answering(""), value()), (Some(3), Some(3), "212992\n".into()));
    assert_eq!((answering("Yes"), value()), (Some(0), "8388608\n".into()));

    lower();
    let fixed = run(&mut fix("--yes --json"));
    assert_eq!(serde_json::from_str::<Value>(&fixed.stdout).unwrap()["status"], "ok", "{fixed:#?}");
    assert_eq!(value(), "8388608\n");
}

#[test]
#[ignore = "needs root"]
fn a_named_interface_that_has_no_route_or_is_filtered_is_the_verdict_and_not_a_firewall() {
    let mut settings = Settings::fabric();
    (settings.hosts.second_nic, settings.fabric.as_mut().unwrap().hosts) = (true, 1);
    let testbed = Testbed::with(settings);
    let lab = testbed.lab();
    let (peer, master) = (lab.address(0).unwrap(), lab.second_address(0).unwrap());
    let verdict = || {
        let flags = format!("--world 2 --master {master}:29500 --ifname eth0 --link udp --peer-timeout 1");
        let start =
            |rank| Background::start(&mut braid(&testbed, rank, &format!("doctor --json --rank {rank} {flags}")));
        let report = report_of((0..2).map(|rank| start(rank).unwrap()).collect(), 3);
        finding(&report, "reachability")["summary"].as_str().unwrap().to_owned()
    };
    shell(&testbed, 1, &format!("ip route add {peer} via {master}; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter"));
    let filtered = verdict();
    assert!(filtered.starts_with("rank 1") && filtered.contains("strict rp_filter"), "{filtered}");
    shell(&testbed, 1, "ip route flush dev eth0");
    let unrouted = verdict();
    assert!(unrouted.contains("by eth0, the interface that was named: it has no route"), "{unrouted}");
}
