//! Times an operation among the ranks of a job, and checks every byte that it moved.

mod collective;
mod compare;
mod device;
mod device_choice;
mod exchange;
mod memory;
mod op;
mod operands;
mod pattern;
mod pingpong;
mod plan;
mod raw;
mod report;
mod stream;
mod workload;

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid::{Channel, Config, Group, Membership, Rank};
use braid_collective::{Algorithm, Communicator, DataType, ReduceOp};
use braid_raw::cpu_time;
use clap::builder::BoolishValueParser;

pub use self::compare::compare;
use self::device::{Cuda, Device, Host};
use self::op::Op;
use self::plan::{Case, Choices, Plan};
use self::report::Printer;
use self::workload::{ROOT, Workload};
use crate::device_choice::DeviceChoice;

/// The tag of the empty messages that start a timed stretch.
const START: u32 = 1;
/// A collective of more than this measures the network first, unless that has been done.
const MEASURES_ABOVE: usize = braid::EAGER_MAX;

#[derive(clap::Args)]
pub struct Options {
    /// pingpong, stream, incast, allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather or scatter
    #[arg(required = true)]
    op: Option<Op>,
    /// Sizes in bytes, such as 8,4K,1M; K, M and G are powers of 1,024 [default: by operation]
    #[arg(long, env = "BRAID_SIZES", value_name = "LIST", value_delimiter = ',', value_parser = plan::parse_size)]
    sizes: Vec<usize>,
    /// Timed iterations: one number for all sizes, or one for each [default: fewer as the size grows]
    #[arg(long, env = "BRAID_ITERS", value_name = "N", value_delimiter = ',', value_parser = plan::parse_count::<1>)]
    iters: Vec<usize>,
    /// Untimed iterations before them, likewise [default: a tenth of --iters, from 1 to 1000]
    #[arg(long, env = "BRAID_WARMUP", value_name = "N", value_delimiter = ',', value_parser = plan::parse_count::<0>)]
    warmup: Vec<usize>,
    /// auto, ring, recursive-doubling, halving-doubling, tree, hierarchical or direct
    #[arg(long, env = "BRAID_ALGO", value_name = "NAME", default_value = "auto", value_parser = Algorithm::parse_choice)]
    // Spelt in full, or clap would take the flag for optional and its parser for one of plain algorithms.
    algo: std::option::Option<Algorithm>,
    /// f16, bf16, f32, f64, i8 to i64, u8 to u64, bool, complex64 or complex128 [default: f32 to reduce, else u8]
    #[arg(long, env = "BRAID_DTYPE", value_name = "TYPE", value_parser = plan::parse_data_type)]
    dtype: Option<DataType>,
    /// The reduction: sum, prod, min, max, avg, premulsum, and, or, xor
    #[arg(long = "op", env = "BRAID_OP", value_name = "NAME", default_value = "sum", value_parser = plan::parse_reduce_op)]
    reduce_op: ReduceOp,
    /// Where the buffers are: cpu, cuda, or cuda:N
    #[arg(long, env = "BRAID_DEVICE", value_name = "DEVICE", default_value = "cpu", value_parser = DeviceChoice::parse)]
    device: DeviceChoice,
    /// Time the link with no protocol: pingpong or stream, on two ranks, with --link xdp or udp
    #[arg(long, env = "BRAID_RAW", value_parser = BoolishValueParser::new())]
    raw: bool,
    /// Print one JSON object for each size, in place of the table
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

/// What one rank saw of one size.
#[derive(Default)]
struct Measurement {
    /// One for each timed iteration, or none on a rank that keeps no time.
    times: Vec<Duration>,
    /// Elements that differed from what was due, warm-up included.
    wrong: u64,
    /// What this process used in the timed iterations.
    cpu: Duration,
    algorithm: Option<Algorithm>,
}

impl Measurement {
    /// Adds the CPU time since `before`, if the stretch was a timed one.
    fn charge(&mut self, before: Duration, timed: bool) {
        self.cpu += if timed { cpu_time() - before } else { Duration::ZERO };
    }
}

/// Rank 0 prints each size's results as soon as it has them.
pub fn run(options: &Options, config: &Config, membership: &Membership) -> Result<()> {
    // The patterns here shrink as no real data does.
    let config = &mut config.clone();
    config.compress.get_or_insert(false);

    let op = options.op.context("name an operation")?;

    let data_type = options.dtype.unwrap_or(if op.reduces() { DataType::F32 } else { DataType::U8 });
    let choices = Choices { algorithm: options.algo, data_type, reduce_op: options.reduce_op, device: options.device };
    let iters = if options.raw && op == Op::Stream && options.iters.is_empty() {
        &[raw::STREAM_ITERS]
    } else {
        &options.iters[..]
    };
    let plan = Plan::new(op, membership.world, &options.sizes, iters, &options.warmup, choices)?;
    let printer = (membership.rank == Rank(0)).then(|| Printer::new(options.json));
    if options.raw {
        return raw::run(&plan, config, membership, printer);
    }
    memory::ensure_room(&plan, membership.rank)?;
    let gpu = options.device.open(membership.rank)?;
    let mut communicator = Communicator::new(Group::join(membership, config)?);
    let wrong = match gpu {
        None => run_plan(&mut communicator, &Host, &plan, printer),
        Some(gpu) => {
            Cuda::new(gpu, communicator.group()).and_then(|cuda| run_plan(&mut communicator, &cuda, &plan, printer))
        }
    }
    .inspect_err(|error| communicator.group().endpoint().abort(&error.to_string()))?;
    ensure!(wrong == 0, "{wrong} elements arrived wrong");
    Ok(())
}

/// Returns the number of wrong elements, over all ranks and sizes.
fn run_plan<D: Device>(
    communicator: &mut Communicator,
    device: &D,
    plan: &Plan,
    mut printer: Option<Printer>,
) -> Result<u64> {
    // Ranks that were given different algorithms must still be able to compare their plans.
    communicator.set_algorithm(None);
    exchange::ensure_agreement(communicator, plan)?;
    communicator.set_algorithm(plan.choices.algorithm);
    if plan.op.has_choice() && plan.cases.iter().any(|case| case.bytes > MEASURES_ABOVE) {
        communicator.measure()?;
    }
    let rank = communicator.group().rank();
    let peers = match plan.op {
        Op::Pingpong | Op::Stream => vec![Rank(rank.0 ^ 1)],
        Op::Incast if rank == ROOT => (1..plan.world).map(Rank).collect(),
        Op::Incast => vec![ROOT],
        _ => Vec::new(),
    };
    let links = peers.into_iter().map(|peer| device.link(communicator.group(), peer)).collect::<Result<Vec<_>>>()?;
    let mut wrong = 0;
    for case in &plan.cases {
        let before = exchange::Counters::read(communicator);
        let measurement = match plan.op {
            Op::Pingpong => pingpong::run(communicator, device, &links[0], case),
            Op::Stream => stream::run(communicator, device, &links[0], case),
            Op::Incast => collective::incast(communicator, device, &links, case),
            _ => collective::run(communicator, device, &Workload::new(plan, case, rank), case),
        }?;
        let row = exchange::combine(communicator, plan, case, measurement, &before)?;
        wrong += row.wrong;
        if let Some(printer) = &mut printer {
            printer.print(&mut std::io::stdout(), &row).context("cannot write the results")?;
        }
    }
    // Nobody closes while another rank still waits for its acknowledgements.
    communicator.barrier()?;
    Ok(wrong)
}

fn channel_to(communicator: &Communicator, peer: Rank) -> braid::Result<Channel> {
    Ok(communicator.group().connection(peer)?.channel(0))
}

impl Case {
    /// The iterations, numbered from the first of the warm-up, in runs of at most `len`, each with whether it is timed.
    fn batches(&self, len: usize) -> impl Iterator<Item = (Range<usize>, bool)> {
        let cut = move |(all, timed): (Range<usize>, bool)| {
            all.clone().step_by(len).map(move |start| (start..all.end.min(start + len), timed))
        };
        [(0..self.warmup, false), (self.warmup..self.warmup + self.iters, true)].into_iter().flat_map(cut)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_cover_every_iteration_and_keep_the_warmup_apart() {
        let batches: Vec<_> = Case { bytes: 8, iters: 5, warmup: 3 }.batches(2).collect();
        assert_eq!(batches, [(0..2, false), (2..3, false), (3..5, true), (5..7, true), (7..8, true)]);
    }
}
