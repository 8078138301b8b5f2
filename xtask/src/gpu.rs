//! `cargo xtask test --gpu`: everything that needs a GPU, from a directory that can be built on another machine.

mod nccl;
mod pack;
mod suites;

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tempfile::TempDir;
use xtask::cargo;
use xtask::process::{Background, Finished, POLL_INTERVAL, clear_braid_variables};

pub use self::pack::Pack;

/// What the tests' stand-in for the driver calls its devices.
const STAND_IN: &str = "stand-in";

/// For a rank whose peer has ended to say what it saw.
const STRAGGLING: Duration = Duration::from_secs(15);

/// Runs the CUDA tests, NCCL over the plugin, the PyTorch backend on CUDA tensors, and the comparisons.
#[derive(Parser)]
#[command(bin_name = "cargo xtask test --gpu --", no_binary_name = true)]
struct Args {
    /// Only build, into this new directory, whose `run` needs no cargo, compiler or network
    #[arg(long, value_name = "DIR", conflicts_with = "from")]
    pack: Option<PathBuf>,
    /// Run what was packed into this directory
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// The cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
    /// NCCL's library [default: torch's, or else the system's]
    #[arg(long, value_name = "FILE")]
    nccl: Option<PathBuf>,
    /// An interpreter that has torch
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// The GPUs of the two ranks
    #[arg(long, value_name = "N,N", default_value = "0,0", value_parser = parse_gpus)]
    gpus: [u32; 2],
    /// Seconds that each suite may take [default: its share of nine minutes, and what earlier ones have left]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "braid-gpu-report.txt")]
    report: PathBuf,
    /// Fail if anything is skipped
    #[arg(long)]
    no_skip: bool,
    /// Try the runner itself on the tests' stand-in for the driver
    #[arg(long, hide = true)]
    rehearse: bool,
    /// Run only the suites whose names contain one of these
    filters: Vec<String>,
}

fn parse_gpus(text: &str) -> Result<[u32; 2]> {
    let (first, second) = text.split_once(',').context("give two numbers, such as 0,1")?;
    Ok([first.trim().parse()?, second.trim().parse()?])
}

enum Verdict {
    Passed,
    Skipped(String),
}

type Suite = fn(&mut Machine) -> Result<Verdict>;

/// Each with its seconds, which come to nine minutes.
const SUITES: [(&str, u32, Suite); 11] = [
    ("nccl-sockets-simple", 60, |machine| nccl::run(machine, nccl::Net::Sockets, "Simple")),
    ("nccl-braid-simple", 60, |machine| nccl::run(machine, nccl::Net::Braid, "Simple")),
    ("torch", 60, |machine| suites::torch(machine, "torch_cuda.py")),
    ("training", 80, |machine| suites::torch(machine, "training.py")),
    ("pcie", 25, suites::pcie),
    ("cuda", 70, suites::cuda),
    ("nccl-sockets-ll", 40, |machine| nccl::run(machine, nccl::Net::Sockets, "LL")),
    ("nccl-braid-ll", 40, |machine| nccl::run(machine, nccl::Net::Braid, "LL")),
    ("nccl-sockets-ll128", 40, |machine| nccl::run(machine, nccl::Net::Sockets, "LL128")),
    ("nccl-braid-ll128", 40, |machine| nccl::run(machine, nccl::Net::Braid, "LL128")),
    ("bench-host-against-device", 25, suites::bench),
];

/// The terminal and a file, which has all that was said even if the run is cut short.
struct Report(File);

impl Report {
    fn say(&self, text: impl Display) {
        println!("{text}");
        // The terminal has it.
        let _ = writeln!(&self.0, "{text}");
    }
}

/// What the suites share.
struct Machine<'a> {
    args: &'a Args,
    pack: Pack,
    /// Of the suite that is running.
    deadline: Instant,
    report: &'a Report,
    scratch: &'a Path,
    /// Those of NCCL's sockets, by protocol.
    nccl_times: HashMap<&'static str, Vec<nccl::Row>>,
}

pub fn test(arguments: &[String]) -> Result<()> {
    let args = Args::parse_from(arguments);
    if let Some(directory) = &args.pack {
        return Pack::build(directory, &args.profile).map(drop);
    }
    let is_chosen = |name: &str| args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter));
    let suites: Vec<_> = SUITES.into_iter().filter(|(name, ..)| is_chosen(name)).collect();
    ensure!(!suites.is_empty(), "no suite has such a name; they are: {}", SUITES.map(|(name, ..)| name).join(", "));

    let scratch = TempDir::with_prefix("braid-gpu-").context("cannot make a directory; set TMPDIR")?;
    let report = Report(
        File::create(&args.report).with_context(|| format!("cannot write {}; give --report", args.report.display()))?,
    );
    let verdicts = run(&args, &report, scratch.path(), &suites)?;

    report.say(if args.rehearse { "\nA rehearsal, which says nothing about any GPU:" } else { "\nSummary:" });
    for ((name, ..), verdict) in suites.iter().zip(&verdicts) {
        report.say(match verdict {
            Ok(Verdict::Passed) => format!("passed {name}"),
            Ok(Verdict::Skipped(why)) => format!("skipped {name}: {why}"),
            Err(error) => format!("FAILED {name}: {}", error.to_string().lines().next().unwrap_or_default()),
        });
    }
    println!("The report is {}.", args.report.display());
    ensure!(verdicts.iter().all(Result::is_ok), "some suites failed; their output is above");
    ensure!(
        !args.no_skip || verdicts.iter().all(|verdict| matches!(verdict, Ok(Verdict::Passed))),
        "some suites were skipped"
    );
    Ok(())
}

fn run(args: &Args, report: &Report, scratch: &Path, suites: &[(&str, u32, Suite)]) -> Result<Vec<Result<Verdict>>> {
    // Looking first saves a machine with no GPU the whole build.
    let packed = args.from.as_deref().map(Pack::at).transpose()?;
    let prober =
        packed.as_ref().map_or_else(|| pack::compile("nccl_rank", scratch), |pack| Ok(pack.program("nccl-rank")))?;
    let gpu = match probe(&prober, args)? {
        Ok(gpu) => gpu,
        Err(why) => return Ok(suites.iter().map(|_| Ok(Verdict::Skipped(format!("no GPU: {why}")))).collect()),
    };
    report.say(format_args!("GPU: {gpu}"));
    let pack = packed.map_or_else(|| Pack::build(&scratch.join("pack"), &args.profile), Ok)?;
    let mut machine = Machine { args, pack, deadline: Instant::now(), report, scratch, nccl_times: HashMap::new() };
    let run = |&(name, seconds, suite): &(&str, u32, Suite)| {
        report.say(format_args!("\n== {name}"));
        machine.deadline = match args.timeout {
            Some(seconds) => Instant::now() + Duration::from_secs(seconds.into()),
            None => machine.deadline + Duration::from_secs(seconds.into()),
        };
        suite(&mut machine).inspect_err(|error| report.say(format_args!("{error:#}")))
    };
    Ok(suites.iter().map(run).collect())
}

/// The first rank's GPU, or why there is none.
fn probe(prober: &Path, args: &Args) -> Result<Result<String, String>> {
    let deadline = Instant::now() + 2 * STRAGGLING;
    let probed =
        Background::start(Command::new(prober).args(["probe", &args.gpus[0].to_string()]))?.finish(deadline)?;
    if probed.status.code() == Some(2) {
        return Ok(Err(probed.stderr.trim().into()));
    }
    ensure!(probed.status.success(), "cannot look for a GPU ({}): {}", probed.status, probed.stderr);
    let name = probed.stdout.trim();
    if name.starts_with(STAND_IN) && !args.rehearse {
        return Ok(Err("the driver is the tests' stand-in; take it out of LD_LIBRARY_PATH".into()));
    }
    Ok(Ok(name.into()))
}

impl Machine<'_> {
    /// Ranks meet on loopback, and pass packets as they would between hosts.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        clear_braid_variables(&mut command);
        command.envs([("BRAID_IFNAME", "lo"), ("BRAID_SHM", "0"), ("BRAID_KEY", &self.scratch.display().to_string())]);
        command.env("BRAID_RECORD_DIR", self.scratch);
        command
    }

    /// Runs the commands at once. They must all succeed in time.
    fn run<const N: usize>(&self, mut commands: [Command; N]) -> Result<Vec<Finished>> {
        let mut deadline = self.deadline;
        let mut running = commands.iter_mut().map(Background::start).collect::<Result<Vec<_>>>()?;
        while running.iter_mut().all(Background::is_running) && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        // Ranks end together, unless one has failed and the other will wait for it for ever.
        deadline = deadline.min(Instant::now() + STRAGGLING);
        let ended = running.into_iter().map(|process| process.finish(deadline)).collect::<Result<Vec<_>>>()?;
        let tell = |(rank, end): (usize, &Finished)| {
            let how = if end.overdue {
                "was stopped, since it had not ended".into()
            } else {
                format!("ended with {}", end.status)
            };
            format!("process {rank} {how}\n{}{}", end.stdout, end.stderr)
        };
        let failures: Vec<_> = ended.iter().enumerate().filter(|(_, end)| !end.status.success()).map(tell).collect();
        ensure!(failures.is_empty(), failures.join("\n"));
        Ok(ended)
    }
}

fn source(name: &str) -> PathBuf {
    cargo::root().join("tests/gpu").join(name)
}
