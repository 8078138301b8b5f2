//! Classes mark packets on the wire, and leave AF_XDP to the foreground.

use braid_tests::{Testbed, on_both_links};
use xtask::lab::Settings;
use xtask::process::output_of;

on_both_links!(each_class_has_its_own_mark);

/// The marks are counted at the receiver, whose packets go through its kernel.
fn each_class_has_its_own_mark(link: &str) {
    let testbed = Testbed::with(Settings::pair());
    let nft =
        |arguments: &[&str], input: &str| output_of(testbed.lab().command(1, "nft").unwrap().args(arguments), input);
    for (class, dscp) in [("background", 8), ("low", 10), ("normal", 0), ("high", 18)] {
        let rules = format!(
            "table ip {class}_class {{
                counter marked {{}}
                chain arriving {{ type filter hook input priority 0; ip protocol udp ip dscp {dscp} counter name marked; }}
            }}"
        );
        nft(&["-f", "-"], &rules).unwrap();
        let job = testbed.job("pingpong", link).set("--sizes", 64).set("--iters", 30);
        let ranks = [job.clone().set("--class", class).start_rank(0), job.clone().set("--link", "udp").start_rank(1)];
        job.assert_exact(braid_tests::Ranks(ranks.into()));
        let listing = nft(&["list", "counter", "ip", &format!("{class}_class"), "marked"], "").unwrap();
        let packets = listing.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap();
        assert!(packets.parse::<u64>().unwrap() >= 30, "{class}: {listing}");
    }
}

#[test]
#[ignore = "needs root"]
fn by_default_only_the_foreground_takes_af_xdp() {
    let testbed = Testbed::with(Settings::pair());
    for (class, link) in [("low", "xdp"), ("background", "udp")] {
        let rows = testbed.job("pingpong", "auto").set("--sizes", 64).set("--class", class).run_exact();
        assert_eq!(rows[0].link, link, "{class}");
    }
}
