//! What is measured where: the networks, their operations, and each case's size and iterations.

use braid_results as results;

use crate::flags::{Condition, Flags, Op};

/// The name of a host list's network.
pub const HOSTS: &str = "hosts";

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const CLOUD_US: f64 = 3e6;
const CLOUD_BYTES_PER_US: f64 = 35.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Pair,
    Fabric(Condition),
    Cloud,
    Hosts,
}

pub struct Network {
    pub facts: results::Network,
    pub kind: Kind,
    pub workloads: Vec<Workload>,
}

#[derive(Clone)]
pub struct Workload {
    pub op: Op,
    pub world: usize,
    pub sizes: Vec<u64>,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub bytes: u64,
    pub iters: u64,
    pub warmup: u64,
}

pub fn for_hosts(flags: &Flags, ranks: usize, has_program: bool) -> Network {
    let program = if has_program { ", with an XDP program attached throughout" } else { "" };
    let description = format!("{ranks} ranks on the listed hosts{program}");
    let facts = results::Network { name: HOSTS.into(), description, ..results::Network::default() };
    let workloads = workloads(flags, Kind::Hosts, &[Op::Pingpong, Op::Stream, Op::Allreduce, Op::Alltoall], ranks);
    Network { facts, kind: Kind::Hosts, workloads }
}

pub fn workloads(flags: &Flags, kind: Kind, ops: &[Op], ranks: usize) -> Vec<Workload> {
    let workload = |&op: &Op| {
        let defaults: &[u64] = match (op, kind) {
            (Op::Ddp | Op::Fsdp, _) => &[12 * MIB],
            (Op::Allreduce, Kind::Cloud) => &[4 * MIB, 64 * MIB],
            (_, Kind::Fabric(_) | Kind::Cloud) => &[4 * MIB],
            (Op::Pingpong, _) => &[64, KIB, 8 * KIB, 32 * KIB],
            (Op::Stream, _) => &[4 * KIB, 64 * KIB, MIB, 32 * MIB],
            (Op::Allreduce, _) => &[8, 64, KIB, 4 * KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB],
            (Op::Alltoall, _) => &[4 * KIB, 256 * KIB, 4 * MIB, 32 * MIB],
        };
        // Rounded here, to whole f32s, so that every contender moves the same bytes.
        let (world, granule) = match op {
            Op::Pingpong | Op::Stream => (2, 1),
            Op::Allreduce | Op::Ddp | Op::Fsdp => (ranks, 4),
            Op::Alltoall => (ranks, 4 * ranks as u64),
        };
        let asked = if flags.sizes.is_empty() { defaults } else { &flags.sizes };
        let mut sizes: Vec<u64> = asked.iter().map(|size| (size / granule).max(1) * granule).collect();
        sizes.sort_unstable();
        sizes.dedup();
        Workload { op, world, sizes }
    };
    ops.iter().filter(|op| flags.ops.contains(op)).map(workload).collect()
}

/// Iterations that fill a fixed time at a rough rate. `overhead_us` is what one costs besides its bytes.
///
/// The times and rates make the default comparison take about 25 minutes on two cores.
pub fn case(kind: Kind, op: Op, bytes: u64, overhead_us: f64, effort_percent: f64) -> Case {
    let (budget_us, bytes_per_us) = match (kind, op) {
        (Kind::Cloud, _) => (CLOUD_US, CLOUD_BYTES_PER_US),
        (Kind::Fabric(_), Op::Stream) => (850_000.0, 50.0),
        (Kind::Fabric(_), _) => (600_000.0, 35.0),
        (_, Op::Stream) => (120_000.0, 1000.0),
        _ => (70_000.0, 1000.0),
    };
    if op.trains() {
        // DDP arranges its buckets in the first two steps. On a cable a step is nearly all computation, which varies.
        let iters = (effort_percent * if kind == Kind::Pair { 0.4 } else { 0.04 }).ceil() as u64;
        return Case { bytes, iters: iters.max(2), warmup: 2 };
    }
    // Real hosts are several times as fast as the lab.
    let budget_us = budget_us * effort_percent / 100.0 * if kind == Kind::Hosts { 4.0 } else { 1.0 };
    let least = match (effort_percent < 100.0, bytes > 32 * MIB) {
        (true, _) => 2,
        (_, true) => 3,
        _ => 5,
    };
    let iters = ((budget_us / (overhead_us + bytes as f64 / bytes_per_us)).round() as u64).max(least);
    // A long route's first second is spent finding its rate.
    let settling =
        if kind == Kind::Cloud { (1e6 * CLOUD_BYTES_PER_US / bytes as f64).ceil().min(1e4) as u64 } else { 0 };
    Case { bytes, iters, warmup: (iters / 10).max(if bytes > 4 * MIB || iters <= 3 { 1 } else { 2 }).max(settling) }
}

/// The bytes that must cross between the two halves of a lab, both ways together, whatever the algorithm.
pub fn least_crossing(op: Op, world: usize, cases: &[Case]) -> u64 {
    let copies = match op {
        Op::Stream => 1,
        Op::Pingpong | Op::Allreduce | Op::Ddp | Op::Fsdp => 2,
        Op::Alltoall => world as u64 / 2,
    };
    cases.iter().map(|case| copies * case.bytes * (case.iters + case.warmup)).sum()
}
