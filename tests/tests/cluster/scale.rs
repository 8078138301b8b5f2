//! Many peers, and peers that come and go. The program makes the checks; its longer runs are benchmarks.

use std::process::Command;
use std::time::Instant;

use braid_tests::{PATIENCE, Testbed};
use xtask::process::{Background, clear_braid_variables};

use crate::STRESS;

/// Returns what the program printed.
fn stress(arguments: &str, variables: &[(&str, &str)]) -> String {
    let _turn = Testbed::loopback();
    let mut command = Command::new(STRESS);
    clear_braid_variables(&mut command);
    command.args(arguments.split(' ')).envs(variables.iter().copied());
    let end = Background::start(&mut command).unwrap().finish(Instant::now() + 5 * PATIENCE).unwrap();
    assert!(end.status.success(), "{}{}", end.stdout, end.stderr);
    end.stdout
}

/// With 64 ranks to a core or two, one may not run for a long time.
const PATIENT: (&str, &str) = ("BRAID_PEER_TIMEOUT", "40");

#[test]
#[ignore = "needs root"]
fn among_64_ranks_on_one_host_an_idle_peer_costs_at_most_64_kib() {
    let output = stress("crowd --hosts 1", &[PATIENT]);
    assert!(output.contains("all 2016 connections") && output.contains("\n64 ranks used shared memory"), "{output}");
}

#[test]
#[ignore = "needs root"]
fn among_64_ranks_on_the_network_an_idle_peer_costs_at_most_64_kib() {
    let output = stress("crowd --hosts 2", &[PATIENT, ("BRAID_SHM", "0")]);
    assert!(output.contains("all 2016 connections") && output.contains("\n0 ranks used shared memory"), "{output}");
}

#[test]
#[ignore = "needs root"]
fn a_short_soak_is_exact_and_flat() {
    let output = stress("soak --minutes 0.2", &[("BRAID_PEER_TIMEOUT", "3")]);
    assert!(output.ends_with("are flat.\n"), "{output}");
}
