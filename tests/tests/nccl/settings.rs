//! What the plugin tells NCCL about itself, and what it takes from NCCL and the environment.

use std::process::Command;

use braid_tests::Testbed;
use xtask::lab::Settings;
use xtask::process::output_of;

use crate::VERSIONS;
use crate::driver::{PLUGIN, Pair, assert_warned, with_two_nics};

#[test]
fn the_library_exports_only_its_tables_and_is_never_unloaded() {
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(&*PLUGIN), "").unwrap();
    let mut expected = VERSIONS.map(|version| format!("ncclNetPlugin_v{version}"));
    expected.sort();
    assert_eq!(symbols.lines().collect::<Vec<_>>(), expected);
    let dynamic = output_of(Command::new("readelf").arg("-d").arg(&*PLUGIN), "").unwrap();
    assert!(dynamic.contains("NODELETE") && !dynamic.contains("libcuda"), "{dynamic}");
}

#[test]
fn every_version_reports_the_device() {
    for version in VERSIONS {
        let properties = Pair::on_loopback(version).env("BRAID_SPEED", "25000").properties();
        let mut expected = vec![
            ("plugin", "braid"),
            ("devices", "1"),
            ("name", "lo"),
            ("pciPath", "none"),
            ("speed", "25000"),
            ("ptrSupport", "1"),
            ("maxRecvs", "8"),
            ("netDeviceType", "0"),
        ];
        expected.extend((version >= 9).then_some(("maxP2pBytes", "1073741824")));
        expected.extend((version >= 11).then_some(("maxMultiRequestSize", "1")));
        expected.extend((version >= 12).then_some(("planeId", "-1")));
        for (name, value) in expected {
            assert_eq!(properties[name], value, "{name} in version {version}");
        }
    }
}

/// NCCL would give it as the cause of any later failure.
#[test]
fn a_warning_is_shown_but_not_as_one_of_nccls() {
    let end = Pair::on_loopback(12).env("BRAID_NCCL_CUDA", "1").rank_0_alone("properties");
    assert!(end.stdout.contains(" ptrSupport=1 ") && !end.stderr.contains("NCCL WARN"), "{end:#?}");
    assert!(end.stderr.lines().any(|line| line.starts_with("NET/braid: warning: BRAID_NCCL_CUDA is set")), "{end:#?}");
}

#[test]
#[ignore = "needs root"]
fn each_interface_that_matches_is_a_device_and_any_two_can_be_paired() {
    let testbed = with_two_nics();
    let pair = || Pair::across(&testbed, 12, "udp").env("NCCL_SOCKET_IFNAME", "^docker");
    let second = pair().arg("--dev=1").properties();
    assert_eq!(["devices", "name", "guid", "dev"].map(|name| &second[name]), ["2", "eth1", "1", "1"]);
    pair().arg("--dev=1").passes(&["short"]);
    pair().each(|rank, command| command.arg(format!("--dev={rank}"))).passes(&["short"]);
}

#[test]
fn a_communicator_that_is_aborted_during_set_up_leaves_no_thread() {
    for version in [8, 12] {
        Pair::on_loopback(version).passes(&["aborted", "short"]);
    }
}

#[test]
#[ignore = "needs root"]
fn nccl_socket_ifname_and_the_master_choose_the_interface() {
    let testbed = with_two_nics();
    let second_network = testbed.lab().second_address(1).unwrap().to_string();
    for (variables, chosen) in [
        (&[][..], "eth0"),
        (&[("NCCL_SOCKET_IFNAME", "=eth1")], "eth1"),
        (&[("NCCL_SOCKET_IFNAME", "^lo,eth0")], "eth1"),
        (&[("NCCL_SOCKET_IFNAME", "eth1"), ("BRAID_IFNAME", "eth0")], "eth0"),
        (&[("MASTER_ADDR", &second_network)], "eth1"),
        (&[("NCCL_COMM_ID", &format!("{second_network}:2000"))], "eth1"),
    ] {
        let pair = Pair::across(&testbed, 12, "udp").each(|_, command| command.envs(variables.iter().copied()));
        assert_eq!(pair.properties()["name"], chosen, "{variables:?}");
    }
    let end = Pair::across(&testbed, 12, "udp").env("NCCL_SOCKET_IFNAME", "ib").rank_0_alone("properties");
    assert!(!end.status.success());
    assert_warned(&end, &["ib", "eth0"]);
}

#[test]
fn a_bad_setting_fails_init_and_is_named_in_the_log() {
    for version in [8, 12] {
        for (name, value) in [("BRAID_SPEED", "100%s%n"), ("BRAID_CC", "reno"), ("BRAID_NCCL_CUDA", "maybe")] {
            let pair = Pair::on_loopback(version).env(name, value);
            let end = pair.rank_0_alone("properties");
            assert!(end.stderr.contains("plugin_load(): returned"), "{}", end.stderr);
            assert_warned(&end, &[name, value]);
        }
    }
    assert_warned(&Pair::on_loopback(12).arg("--traffic-class=256").rank_0_alone("properties"), &["traffic class 256"]);
}

/// Version 10 gives the class to `connect`, and later ones to `init`.
#[test]
#[ignore = "needs root"]
fn the_traffic_class_marks_the_packets() {
    let testbed = Testbed::with(Settings::pair());
    let nft =
        |arguments: &[&str], input| output_of(testbed.lab().command(0, "nft").unwrap().args(arguments), input).unwrap();
    let rules = "table ip classes {
        counter marked {}
        chain out { type filter hook output priority 0; ip protocol udp ip dscp 26 counter name marked; }
    }";
    nft(&["-f", "-"], rules);
    let marked = || {
        let listing = nft(&["list", "counter", "ip", "classes", "marked"], "");
        listing.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse::<u64>().unwrap()
    };
    for (version, class, marks) in [(12, -1, false), (10, 104, true), (11, 106, true), (12, 104, true)] {
        let before = marked();
        Pair::across(&testbed, version, "udp").arg(format!("--traffic-class={class}")).passes(&["short"]);
        assert_eq!(marked() > before + 20, marks, "version {version}, class {class}");
    }
}
