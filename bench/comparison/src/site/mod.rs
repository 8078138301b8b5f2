//! Where ranks run: in a lab, or on hosts from a list.

mod hosts;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use braid_process::clear_braid_variables;

pub use self::hosts::Hosts;
use crate::job::Job;

/// The kernel detaches a dead process's XDP program a little after it has gone.
pub const DETACHING: Duration = Duration::from_secs(10);

pub trait Site {
    /// Runs a job to its end, and returns what its ranks printed.
    fn run(&self, job: &Job, limit: Duration) -> Result<String>;
    fn ifname(&self) -> &str;
    /// How many ranks a question must be put to for every machine to answer.
    fn probed_ranks(&self) -> usize;
    /// Fails if an XDP program is attached, which would slow the kernel's stack.
    fn ensure_no_xdp(&self) -> Result<()>;
    /// The bytes that each spine has forwarded, or each end of the cable has sent; none if that cannot be known.
    fn crossed(&self) -> Result<Vec<u64>>;
}

/// Keeps the user's settings from the ranks, but for the key.
pub fn isolate(command: &mut Command, job: &Job) {
    clear_braid_variables(command);
    let is_a_peers = |name: &str| ["OMPI_", "NCCL_", "GLOO_", "SLURM_"].iter().any(|prefix| name.starts_with(prefix));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_a_peers)) {
        command.env_remove(name);
    }
    command.envs(env::var_os("BRAID_KEY").filter(|_| job.takes_key).map(|key| ("BRAID_KEY", key)));
}

/// The arguments of an `mpirun` that reaches other hosts by `agent`, and starts each rank's words on its host.
///
/// TCP is the only transport that it is given, so it cannot go round the network by shared memory.
pub fn mpirun_arguments(
    options: &[String],
    agent: &str,
    ifname: &str,
    ranks: Vec<(String, Vec<String>)>,
) -> Vec<String> {
    let mut words: Vec<String> =
        ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"].map(String::from).into();
    let settings = [
        ("pml", "ob1"),
        ("btl", "tcp,self"),
        ("btl_tcp_if_include", ifname),
        ("plm_rsh_agent", agent),
        ("plm_rsh_no_tree_spawn", "1"),
        ("routed", "direct"),
        // In a lab the hosts share memory, where this would put every daemon's topology at one address.
        ("rtc", "^hwloc"),
    ];
    words.extend(settings.into_iter().flat_map(|(name, value)| ["--mca", name, value]).map(String::from));
    words.extend_from_slice(options);
    let contexts: Vec<Vec<String>> = ranks
        .into_iter()
        .map(|(host, words)| [vec!["-n".into(), "1".into(), "--host".into(), host], words].concat())
        .collect();
    words.extend(contexts.join(&String::from(":")));
    words
}
