//! The benchmarks over kernel TCP, tuned as a careful user would: no Nagle delay, no copies beyond the kernel's,
//! a pipelined ring, and on request several sockets a peer, balancing between them, BBR and busy polling.
//!
//! The other peers share its flags and its output.

mod balance;
mod join;
mod mesh;
pub mod options;
pub mod report;
mod ring;
mod socket;
mod transfer;
mod workload;

use std::time::Duration;

use anyhow::{Result, ensure};
use braid_raw::{Case, cpu_time};

use crate::options::{Op, Options};
use crate::report::{Measurement, Report};
use mesh::Mesh;
use socket::{Tuning, Waiting};
pub use workload::ROUND_BYTES;
use workload::Workload;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Spin on non-blocking sockets and never sleep; needs a core for each rank
    #[arg(long)]
    busy_poll: bool,
    /// Connections to each peer; a message is striped evenly over them
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    sockets: u16,
    /// Do not stripe evenly: give the next this many KiB of a message to whichever socket is ready
    #[arg(long, value_name = "KIB", value_parser = clap::value_parser!(u16).range(1..=16_384))]
    balance: Option<u16>,
    /// The sockets' congestion control, such as cubic or bbr [default: the host's]
    #[arg(long, value_name = "NAME")]
    congestion: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let options = &args.options;
    options.validate()?;
    let waiting = Waiting { busy_poll: args.busy_poll, timeout: options.peer_timeout };
    let chunk = args.balance.map(|kib| usize::from(kib) << 10);
    let tuning = Tuning { congestion: args.congestion.as_deref(), chunk };
    let mesh = Mesh::new(options.rank, join::connect_all(options, args.sockets.into(), tuning)?, waiting, chunk);
    let report = Report::start(options, "tcp")?;
    let mut wrong = 0;
    for case in options.cases() {
        let measurement = measure(&mesh, options.op, case)?;
        report.print(&measurement)?;
        wrong += measurement.wrong;
    }
    ensure!(wrong == 0, "{wrong} elements arrived wrong");
    Ok(())
}

fn measure(mesh: &Mesh, op: Op, case: Case) -> Result<Measurement> {
    let mut workload = Workload::new(mesh, op, case.bytes, case.iters.max(case.warmup))?;
    let (mut times, mut cpu) = (Vec::with_capacity(case.iters), Duration::ZERO);
    let (mut wrong, mut round) = (0, 0);
    for mut left in [case.warmup, case.iters] {
        // The warm-up's times and CPU are dropped here.
        times.clear();
        cpu = Duration::ZERO;
        while left > 0 {
            let iterations = workload.plan_round(left);
            workload.fill(round);
            // Barriers on both sides keep one rank's filling and checking out of another's time.
            mesh.barrier()?;
            let before = cpu_time();
            workload.run(&mut times)?;
            cpu += cpu_time() - before;
            mesh.barrier()?;
            wrong += workload.count_wrong(round);
            (left, round) = (left - iterations, round + 1);
        }
    }
    let nanos: Vec<u64> = times.iter().map(|time| time.as_nanos() as u64).collect();
    let sums = mesh.combine(&[wrong, cpu.as_nanos() as u64], u64::saturating_add)?;
    Ok(Measurement {
        bytes: workload.bytes(),
        times: mesh.combine(&nanos, u64::max)?.into_iter().map(Duration::from_nanos).collect(),
        wrong: sums[0],
        cpu: Duration::from_nanos(sums[1]),
    })
}
