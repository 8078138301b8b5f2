//! Most hosts cap a socket's buffer at 208 KiB.

use std::process::Command;

use braid_tests::{Testbed, eventually};
use xtask::lab::{HostSettings, Nic, Settings};
use xtask::process::output_of;

#[test]
#[ignore = "needs root"]
fn bulk_is_exact_within_the_usual_cap_on_every_link_and_engine() {
    let hosts = HostSettings { nic: Nic::Tso, mtu: 1500, queues: 2, ..HostSettings::default() };
    let testbed = Testbed::with(Settings { hosts, ..Settings::pair() });
    let directory = tempfile::tempdir().unwrap();
    let (library, mut compiler) = (directory.path().join("small_buffers.so"), Command::new("cc"));
    compiler.args(["-shared", "-fPIC", "-xc", "-", "-o"]).arg(&library);
    output_of(&mut compiler, include_str!("small_buffers.c")).unwrap();
    let job = |link| testbed.job("allreduce", link).set("LD_PRELOAD", library.display());

    let ranks = job("udp").endless("8M").start();
    // The kernel doubles what it is asked for.
    let sockets = || output_of(testbed.lab().command(0, "ss").unwrap().arg("-uam"), "").unwrap();
    eventually("a listener has the capped buffer", || sockets().contains("rb425984,"));
    drop(ranks);
    for (link, engines) in [("udp", 1), ("udp", 2), ("tcp", 1), ("auto", 1), ("auto", 2)] {
        job(link).set("--engines", engines).set("--sizes", "70000,8M").run_exact();
    }
}
