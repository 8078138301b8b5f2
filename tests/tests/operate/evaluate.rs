use std::fs;
use std::time::Instant;

use braid_tests::PATIENCE;
use serde_json::Value;
use xtask::lab::Settings;
use xtask::process::Background;

use crate::sshd::Cluster;
use crate::{braid, run, shell};

#[test]
#[ignore = "needs root and sshd"]
fn one_program_measures_each_link_beside_tcp_says_what_it_could_not_and_leaves_the_nics_as_they_were() {
    let cluster = Cluster::start(Settings::pair());
    let nics =
        || [0, 1].map(|host| shell(&cluster.testbed, host, "ip -d link show eth0; ethtool -k eth0; ethtool -l eth0"));
    let before = nics();
    let flags = "--hosts node0,node1 --ops allreduce --sizes 4K --rounds 1 --effort 1 --python /nonesuch --out report";
    let mut command = braid(&cluster.testbed, 0, &format!("evaluate {flags}"));
    command.arg(format!("--ssh=ssh -F {}/ssh", cluster.directory().display())).current_dir(cluster.directory());
    // Some thirty jobs.
    let end = Background::start(&mut command).unwrap().finish(Instant::now() + 8 * PATIENCE).unwrap();
    assert!(end.status.success() && end.stdout.contains("== Verdict"), "{end:#?}");
    assert_eq!(nics(), before);

    let read = |name| fs::read_to_string(cluster.directory().join("report").join(name)).unwrap();
    let results: Value = serde_json::from_str(&read("results.json")).unwrap();
    let of =
        |list: &str, who: &str| results[list].as_array().unwrap().iter().find(|it| it["contender"] == who).cloned();
    for (who, link) in [("braid-xdp", "xdp"), ("braid-udp", "udp"), ("braid-tcp", "tcp"), ("tcp", "tcp")] {
        let share = of("series", who).and_then(|series| series["samples"][0]["carried_by"][link].as_f64());
        assert!(share > Some(0.5), "{who}: {results:#}");
    }
    for (who, reason) in [("braid-zero-copy", "zero-copy"), ("braid-rdma", "RDMA"), ("gloo", "torch does not run")] {
        assert!(of("absences", who).is_some_and(|it| it["reason"].to_string().contains(reason)), "{who}: {results:#}");
    }
    assert!(read("report.html").contains("<h2>Verdict") && read("report.html").contains("<code>braid evaluate"));

    let alone = run(&mut braid(&cluster.testbed, 0, "evaluate"));
    assert!(alone.status.code() == Some(1) && alone.stderr.contains("--hosts node1,node2"), "{alone:#?}");
}
