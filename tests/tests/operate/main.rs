//! An operator's tools in the lab: `braid launch` and `evaluate` through a real sshd, `braid doctor`, and the Wireshark dissector.

mod doctor;
mod evaluate;
mod launch;
mod sshd;
mod wireshark;

use std::process::Command;
use std::time::Instant;

use braid_tests::{PATIENCE, Testbed};
use xtask::process::{Background, Finished, clear_braid_variables, output_of};

fn braid(testbed: &Testbed, host: usize, arguments: &str) -> Command {
    let mut command = testbed.braid(host);
    clear_braid_variables(&mut command);
    command.args(arguments.split_whitespace());
    command
}

fn shell(testbed: &Testbed, host: usize, script: &str) -> String {
    output_of(testbed.lab().command(host, "sh").unwrap().arg("-e"), script).unwrap()
}

fn finish(process: Background) -> Finished {
    let end = process.finish(Instant::now() + 2 * PATIENCE).unwrap();
    assert!(!end.overdue, "{end:#?}");
    end
}

fn run(command: &mut Command) -> Finished {
    finish(Background::start(command).unwrap())
}
