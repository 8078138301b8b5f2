//! However a comm, the plugin or a process ends, nothing hangs or crashes, and the log names the cause.

use std::os::unix::process::ExitStatusExt;

use braid_tests::Testbed;
use nix::sys::signal::Signal;
use xtask::lab::Fault;

use crate::driver::{Pair, assert_warned, lossy_fabric, said};
use crate::in_every_version;

/// In seconds.
const PEER_TIMEOUT: &str = "2";

in_every_version!(comms_close_and_the_plugin_reloads_under_loss, a_dead_peer_is_a_remote_error_that_names_it);

/// Each link gets versions from before and after `finalize`.
fn link_for(version: u32) -> &'static str {
    if version.is_multiple_of(2) { "xdp" } else { "udp" }
}

fn comms_close_and_the_plugin_reloads_under_loss(version: u32) {
    let testbed = lossy_fabric();
    let pair = || Pair::across(&testbed, version, link_for(version));
    let [first, second] = pair().passes(&["setup", "misuse", "too-long", "close-pending", "close-at-once", "fork"]);
    assert_warned(&first, &["no longer listens"]);
    assert_warned(&first, &["not using braid", "braid env"]);
    assert_warned(&second, &["524288 bytes", "524287 bytes"]);
    assert_warned(&second, &["requests pending"]);

    pair().passes(&["reload"]);
    assert!(!testbed.lab().has_xdp_program(0).unwrap());

    let ends = pair().run(&["exit"]);
    assert!(ends.iter().all(|end| end.status.success()) && ends[0].stderr.contains("passed exit"), "{}", said(&ends));
    assert_warned(&ends[0], &["closed its endpoint"]);
}

fn a_dead_peer_is_a_remote_error_that_names_it(version: u32) {
    let testbed = lossy_fabric();
    let pair = Pair::across(&testbed, version, link_for(version));
    // The news comes by TCP, which takes a second or more to repeat a lost packet.
    let ends = pair.env("BRAID_PEER_TIMEOUT", "15").run(&["dead-peer"]);
    assert!(ends[0].status.success() && ends[1].status.signal() == Some(Signal::SIGKILL as i32), "{}", said(&ends));
    let address = testbed.lab().address(3).unwrap().to_string();
    for during in ["send with tag", "receive with tag", "connect"] {
        assert_warned(&ends[0], &[during, &address, "is gone"]);
    }
}

/// Were `connect` to succeed unheard, every rank of a ring would wait in `accept` for ever.
#[test]
#[ignore = "needs root"]
fn blocked_udp_fails_the_set_up() {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::BlockUdp).unwrap();
    for end in Pair::across(&testbed, 12, "xdp").env("BRAID_PEER_TIMEOUT", PEER_TIMEOUT).run(&["short"]) {
        assert!(end.stderr.contains("returned 6, not ncclSuccess"), "{}", end.stderr);
        assert_warned(&end, &["connect", "UDP is blocked"]);
    }
}

#[test]
fn another_key_fails_the_set_up() {
    let _turn = Testbed::loopback();
    let ends =
        Pair::on_loopback(12).each(|rank, command| command.env("BRAID_KEY", format!("key {rank}"))).run(&["short"]);
    ends.iter().for_each(|end| assert_warned(end, &["BRAID_KEY"]));
    assert!(ends.iter().all(|end| end.status.code() == Some(1)), "{}", said(&ends));
}
