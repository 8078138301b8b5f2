//! `cargo xtask test --gpu`: everything that needs a GPU, from a directory that can be built on another machine.

mod nccl;
mod pack;
mod suites;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tempfile::TempDir;
use xtask::cargo;
use xtask::process::{Background, Finished, POLL_INTERVAL, clear_braid_variables};

use self::pack::Pack;

/// What the tests' stand-in for the driver calls its devices.
const STAND_IN: &str = "stand-in";

/// Longer than braid's peer time-out, so that a rank gets to say what it saw.
const STRAGGLING: Duration = Duration::from_secs(40);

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
    /// Seconds that each suite may take
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    timeout: u32,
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

const SUITES: [(&str, Suite); 8] = [
    ("cuda", suites::cuda),
    ("torch", suites::torch),
    ("bench-host-against-device", suites::bench),
    ("nccl-sockets", |machine| nccl::run(machine, nccl::Net::Sockets, None)),
    ("nccl-braid-host-pointers", |machine| nccl::run(machine, nccl::Net::BraidHost, None)),
    ("nccl-braid-device-pointers", |machine| nccl::run(machine, nccl::Net::BraidDevice, None)),
    // Left to itself, NCCL may never pick the protocol that depends on the order of the stores.
    ("nccl-braid-host-pointers-ll128", |machine| nccl::run(machine, nccl::Net::BraidHost, Some("LL128"))),
    ("nccl-braid-device-pointers-ll128", |machine| nccl::run(machine, nccl::Net::BraidDevice, Some("LL128"))),
];

struct Gpu {
    name: String,
    /// NCCL gives a plugin device pointers only on a GPU that has this.
    has_gpudirect: bool,
}

/// What the suites share.
struct Machine<'a> {
    args: &'a Args,
    pack: Pack,
    gpu: Gpu,
    scratch: &'a Path,
    nccl_times: Vec<(nccl::Net, Vec<nccl::Row>)>,
}

pub fn test(arguments: &[String]) -> Result<()> {
    let args = Args::parse_from(arguments);
    if let Some(directory) = &args.pack {
        return Pack::build(directory, &args.profile).map(drop);
    }
    let is_chosen = |name: &str| args.filters.is_empty() || args.filters.iter().any(|filter| name.contains(filter));
    let suites: Vec<_> = SUITES.into_iter().filter(|(name, _)| is_chosen(name)).collect();
    ensure!(!suites.is_empty(), "no suite has such a name; they are: {}", SUITES.map(|(name, _)| name).join(", "));

    let scratch = TempDir::with_prefix("braid-gpu-").context("cannot make a directory; set TMPDIR")?;
    let verdicts = run(&args, scratch.path(), &suites)?;

    println!("\n{}", if args.rehearse { "A rehearsal, which says nothing about any GPU:" } else { "Summary:" });
    for ((name, _), verdict) in suites.iter().zip(&verdicts) {
        match verdict {
            Ok(Verdict::Passed) => println!("passed {name}"),
            Ok(Verdict::Skipped(why)) => println!("skipped {name}: {why}"),
            Err(error) => println!("FAILED {name}: {}", error.to_string().lines().next().unwrap_or_default()),
        }
    }
    ensure!(verdicts.iter().all(Result::is_ok), "some suites failed; their output is above");
    ensure!(
        !args.no_skip || verdicts.iter().all(|verdict| matches!(verdict, Ok(Verdict::Passed))),
        "some suites were skipped"
    );
    Ok(())
}

fn run(args: &Args, scratch: &Path, suites: &[(&str, Suite)]) -> Result<Vec<Result<Verdict>>> {
    // Looking first saves a machine with no GPU the whole build.
    let packed = args.from.as_deref().map(Pack::at).transpose()?;
    let prober =
        packed.as_ref().map_or_else(|| pack::compile_nccl_rank(scratch), |pack| Ok(pack.program("nccl-rank")))?;
    let gpu = match probe(&prober, args)? {
        Ok(gpu) => gpu,
        Err(why) => return Ok(suites.iter().map(|_| Ok(Verdict::Skipped(format!("no GPU: {why}")))).collect()),
    };
    println!("GPU: {}", gpu.name);
    let pack = packed.map_or_else(|| Pack::build(&scratch.join("pack"), &args.profile), Ok)?;
    let mut machine = Machine { args, pack, gpu, scratch, nccl_times: Vec::new() };
    let run = |(name, suite): &(&str, Suite)| {
        println!("\n== {name}");
        suite(&mut machine).inspect_err(|error| println!("{error:#}"))
    };
    let verdicts = suites.iter().map(run).collect();
    print!("{}", nccl::comparison(&machine.nccl_times, args.gpus[0] == args.gpus[1]));
    Ok(verdicts)
}

/// The first rank's GPU, or why there is none.
fn probe(prober: &Path, args: &Args) -> Result<Result<Gpu, String>> {
    let deadline = Instant::now() + Duration::from_secs(args.timeout.into());
    let probed =
        Background::start(Command::new(prober).args(["probe", &args.gpus[0].to_string()]))?.finish(deadline)?;
    if probed.status.code() == Some(2) {
        return Ok(Err(probed.stderr.trim().into()));
    }
    let described = probed.stdout.trim().split_once(' ').filter(|_| probed.status.success());
    let (gpudirect, name) =
        described.with_context(|| format!("cannot look for a GPU ({}): {}", probed.status, probed.stderr))?;
    if name.starts_with(STAND_IN) && !args.rehearse {
        return Ok(Err("the driver is the tests' stand-in; take it out of LD_LIBRARY_PATH".into()));
    }
    Ok(Ok(Gpu { name: name.into(), has_gpudirect: gpudirect == "1" }))
}

impl Machine<'_> {
    /// Ranks meet on loopback, and pass packets as they would between hosts.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        clear_braid_variables(&mut command);
        command.envs([("BRAID_IFNAME", "lo"), ("BRAID_LINK", "udp")]);
        command
    }

    /// Runs the commands at once. They must all succeed in time.
    fn run<const N: usize>(&self, mut commands: [Command; N]) -> Result<Vec<Finished>> {
        let mut deadline = Instant::now() + Duration::from_secs(self.args.timeout.into());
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
