//! One program on every rank, run to its end within a limit.

use std::fmt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use braid_process::{Background, POLL_INTERVAL};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// For a launcher to stop its ranks once it is told to.
const GRACE: Duration = Duration::from_secs(3);
/// Ranks end together, so the others of one that has ended get this long. It is more than braid's peer time-out.
const STRAGGLING: Duration = Duration::from_secs(20);
const COMPLAINT_CHARS: usize = 400;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub struct Job {
    /// The same on every rank, which learns its place from its environment.
    pub words: Vec<String>,
    pub world: usize,
    /// Open MPI's options, if `mpirun` starts it.
    pub mpirun: Option<Vec<String>>,
    pub may_pin: bool,
    /// Neighbouring ranks share a leaf, as a careful user would place them. braid must find that order itself.
    pub ranks_by_leaf: bool,
    /// It gets the user's `BRAID_KEY`.
    pub takes_key: bool,
}

impl Job {
    /// A shell script on the first `world` ranks.
    pub fn script(script: &str, arguments: &[&str], world: usize) -> Job {
        let words = ["sh", "-c", script, "sh"].iter().chain(arguments).map(|word| word.to_string()).collect();
        Job { words, world, mpirun: None, may_pin: false, ranks_by_leaf: false, takes_key: false }
    }
}

/// The error of a job that ran past its limit.
#[derive(Debug)]
pub struct Overdue(Duration);

impl fmt::Display for Overdue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "did not finish in {:.0?}", self.0)
    }
}

impl std::error::Error for Overdue {}

/// A signal only raises a flag, so that ranks, labs and files go the ordinary way: by being dropped.
pub fn catch_signals() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub fn check_interruption() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Runs the commands together, and returns their standard output, end to end. `sweep` ends what they left running.
pub fn run_all(commands: Vec<Command>, limit: Duration, sweep: impl FnOnce()) -> Result<String> {
    check_interruption()?;
    let mut processes = commands.into_iter().map(|mut it| Background::start(&mut it)).collect::<Result<Vec<_>>>()?;
    let mut deadline = Instant::now() + limit;
    while Instant::now() < deadline && check_interruption().is_ok() {
        match processes.iter_mut().map(Background::is_running).filter(|&is_running| is_running).count() {
            0 => break,
            running if running < processes.len() => deadline = deadline.min(Instant::now() + STRAGGLING),
            _ => {}
        }
        if processes.iter_mut().any(Background::has_failed) {
            deadline = deadline.min(Instant::now() + GRACE);
        }
        sleep(POLL_INTERVAL);
    }
    let stopped: Vec<bool> = processes.iter_mut().map(Background::is_running).collect();
    for (process, _) in processes.iter().zip(&stopped).filter(|(_, stopped)| **stopped) {
        // It has not been waited for, so the id is still its own.
        let _ = kill(Pid::from_raw(process.id() as i32), Signal::SIGTERM);
    }
    let deadline = Instant::now() + GRACE;
    while processes.iter_mut().any(Background::is_running) && Instant::now() < deadline {
        sleep(POLL_INTERVAL);
    }
    // Before the output is read to its end, since a straggler may hold the pipes.
    sweep();
    let ends = processes.into_iter().map(|process| process.finish(deadline)).collect::<Result<Vec<_>>>()?;
    check_interruption()?;
    if let Some((end, _)) = ends.iter().zip(&stopped).find(|(end, stopped)| !end.status.success() && !**stopped) {
        bail!(complaint(&end.stderr).unwrap_or_else(|| format!("ended with {}", end.status)));
    }
    ensure!(!stopped.contains(&true), Overdue(limit));
    Ok(ends.into_iter().map(|end| end.stdout).collect())
}

/// The line that gives the cause, or else the last words.
fn complaint(stderr: &str) -> Option<String> {
    let cause = stderr.lines().find_map(|line| {
        line.strip_prefix("error: ").filter(|cause| !cause.starts_with("rank ") || !cause.contains(" exit"))
    });
    let exception = || stderr.lines().rfind(|line| line.contains("Error: "));
    let words: Vec<&str> = cause
        .or_else(exception)
        .unwrap_or(stderr)
        .split_whitespace()
        .filter(|word| !word.starts_with("-----"))
        .collect();
    Some(words.join(" ").chars().take(COMPLAINT_CHARS).collect()).filter(|_| !words.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shells(scripts: &[&str]) -> Vec<Command> {
        let shell = |script: &&str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            shell
        };
        scripts.iter().map(shell).collect()
    }

    #[test]
    fn the_rank_that_failed_gives_the_cause_and_the_others_are_stopped() {
        let ranks = shells(&["exec sleep 600", "echo INFO link udp >&2; echo error: no XDP here >&2; exit 1"]);
        assert_eq!(run_all(ranks, Duration::from_secs(300), || {}).unwrap_err().to_string(), "no XDP here");
    }

    #[test]
    fn a_job_past_its_limit_is_overdue() {
        assert!(run_all(shells(&["exec sleep 600"]), Duration::ZERO, || {}).unwrap_err().is::<Overdue>());
    }
}
