//! `cargo xtask run --hosts`: builds `braid` here, and has `braid launch` copy it to the hosts and start it there.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use xtask::cargo;

use crate::packages::{self, Package, Provides};
use crate::privilege::become_command;

const SSH: &[Package] = &[Package("openssh-client", Provides::Program("ssh"))];
const DEFAULT_JOB: [&str; 2] = ["bench", "allreduce"];

/// `arguments` are `braid launch`'s, and begin with `--hosts` or `--hostfile`.
pub fn run(arguments: &[OsString]) -> Result<()> {
    packages::ensure_installed(&[packages::BUILD, SSH].concat())?;
    let programs = cargo::build(&["--profile=dist", "--package", "braid-cli"])?;
    let mut launch = Command::new(programs.path("braid")?);
    // The doctor only looks.
    if env::var_os("BRAID_ATTACH").is_none() && !arguments.iter().any(|word| word == "doctor") {
        launch.env("BRAID_ATTACH", "1");
    }
    // As the user, whose SSH keys these are. `--sudo` gives the ranks root on their own hosts.
    become_command(launch.args(launch_arguments(arguments)))
}

fn launch_arguments(arguments: &[OsString]) -> Vec<OsString> {
    let list_is_attached = arguments[0].as_encoded_bytes().contains(&b'=');
    let mut rest = arguments.iter().skip(if list_is_attached { 1 } else { 2 });
    let names_a_job = rest.any(|word| word != "--sudo");
    let job = DEFAULT_JOB.into_iter().filter(|_| !names_a_job).map(OsString::from);
    ["launch".into(), "--copy".into()].into_iter().chain(arguments.iter().cloned()).chain(job).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_alone_get_the_all_reduce_benchmark() {
        for (given, added) in [
            ("--hosts a,b", " bench allreduce"),
            ("--hostfile=hosts --sudo", " bench allreduce"),
            ("--hosts=a,b doctor", ""),
            ("--hostfile hosts -n 2 bench alltoall", ""),
        ] {
            let arguments = launch_arguments(&given.split(' ').map(OsString::from).collect::<Vec<_>>());
            assert_eq!(arguments.join(" ".as_ref()), *format!("launch --copy {given}{added}"));
        }
    }
}
