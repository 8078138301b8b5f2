//! What is measured where: the networks, their operations, and each case's size and iterations.

use std::thread::available_parallelism;

use braid_results as results;
use xtask::bench_flags::{Condition, Flags, Op, Suite, name};
use xtask::lab::{Fabric, Fault, Nic, Settings};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const SLOW_SPINE_MBIT: u32 = 10;
/// IPv4 and TCP with timestamps, within the MTU, and Ethernet around it. The wire's limit is what TCP could carry.
const TCP_HEADERS: f64 = 52.0;
const ETHERNET_HEADER: f64 = 14.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Pair,
    Fabric(Condition),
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

pub fn for_lab(flags: &Flags) -> Vec<(Settings, Option<Fault>, Network)> {
    let mtus = flags.mtu.iter().filter(|_| flags.suites.contains(&Suite::Pair));
    let conditions = flags.faults.iter().filter(|_| flags.suites.contains(&Suite::Fabric));
    let pairs = flags.nic.iter().flat_map(|&nic| mtus.clone().map(move |&mtu| pair(flags, nic, mtu)));
    let mut labs: Vec<_> = pairs.chain(conditions.map(|&it| fabric(flags, it))).collect();
    labs.retain(|(_, _, network)| !network.workloads.is_empty());
    labs
}

fn can_pin(flags: &Flags, ranks: usize) -> bool {
    !flags.no_pin && available_parallelism().is_ok_and(|cores| cores.get() >= ranks)
}

fn pair(flags: &Flags, nic: Nic, mtu: u16) -> (Settings, Option<Fault>, Network) {
    let mut settings = Settings::pair();
    (settings.hosts.nic, settings.hosts.mtu) = (nic, mtu);
    let facts = results::Network {
        name: if nic == Nic::Bare { format!("pair-{mtu}") } else { format!("pair-{}-{mtu}", name(nic)) },
        description: format!("Two hosts on one cable, {} NICs, MTU {mtu}", name(nic)),
        mtu: Some(mtu),
        pinned: can_pin(flags, 2),
        capacity_mbit: None,
    };
    let workloads = workloads(flags, Kind::Pair, &[Op::Pingpong, Op::Stream, Op::Allreduce], 2);
    (settings, None, Network { facts, kind: Kind::Pair, workloads })
}

fn fabric(flags: &Flags, condition: Condition) -> (Settings, Option<Fault>, Network) {
    let mut settings = Settings::fabric();
    settings.hosts.mtu = flags.fabric_mtu;
    let (Fabric { spines, mbit, .. }, hosts) = (Fabric::default(), settings.host_count());
    let (fault, lost_mbit, what) = match condition {
        Condition::Healthy => (None, 0, "healthy".into()),
        Condition::Slow => {
            let fault = Fault::Slow { spine: 0, mbit: SLOW_SPINE_MBIT };
            (Some(fault), mbit - SLOW_SPINE_MBIT, format!("one at {SLOW_SPINE_MBIT} Mb/s"))
        }
        Condition::Loss1 => (Some(Fault::Loss { per_10000: 100 }), 0, "1% loss".into()),
        Condition::Loss5 => (Some(Fault::Loss { per_10000: 500 }), 0, "5% loss".into()),
        Condition::Dead => (Some(Fault::Blackhole { spine: 0 }), mbit, "one dead".into()),
    };
    let mtu = f64::from(flags.fabric_mtu);
    let facts = results::Network {
        name: format!("fabric-{}", name(condition)),
        description: format!("{hosts} hosts under {spines} spines of {mbit} Mb/s: {what}"),
        mtu: Some(flags.fabric_mtu),
        pinned: false,
        capacity_mbit: Some(
            f64::from(u32::from(spines) * mbit - lost_mbit) * (mtu - TCP_HEADERS) / (mtu + ETHERNET_HEADER),
        ),
    };
    let has_collectives = matches!(condition, Condition::Healthy | Condition::Slow);
    let ops: &[Op] = if has_collectives { &[Op::Stream, Op::Allreduce, Op::Alltoall] } else { &[Op::Stream] };
    let kind = Kind::Fabric(condition);
    (settings, fault, Network { facts, kind, workloads: workloads(flags, kind, ops, hosts) })
}

pub fn for_hosts(flags: &Flags, ranks: usize) -> Network {
    let description = format!("{ranks} ranks on the listed hosts");
    let facts = results::Network { name: "hosts".into(), description, ..results::Network::default() };
    let workloads = workloads(flags, Kind::Hosts, &[Op::Pingpong, Op::Stream, Op::Allreduce, Op::Alltoall], ranks);
    Network { facts, kind: Kind::Hosts, workloads }
}

fn workloads(flags: &Flags, kind: Kind, ops: &[Op], ranks: usize) -> Vec<Workload> {
    let workload = |&op: &Op| {
        let defaults: &[u64] = match (op, kind) {
            (_, Kind::Fabric(_)) => &[4 * MIB],
            (Op::Pingpong, _) => &[64, KIB, 8 * KIB, 32 * KIB],
            (Op::Stream, _) => &[4 * KIB, 64 * KIB, MIB, 32 * MIB],
            (Op::Allreduce, _) => &[8, 64, KIB, 4 * KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB],
            (Op::Alltoall, _) => &[4 * KIB, 256 * KIB, 4 * MIB, 32 * MIB],
        };
        // Rounded here, to whole f32s, so that every contender moves the same bytes.
        let (world, granule) = match op {
            Op::Pingpong | Op::Stream => (2, 1),
            Op::Allreduce => (ranks, 4),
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
/// The times and rates make the default comparison take about 15 minutes on two cores.
pub fn case(kind: Kind, op: Op, bytes: u64, overhead_us: f64, effort_percent: f64) -> Case {
    let (budget_us, bytes_per_us) = match (kind, op) {
        (Kind::Fabric(_), Op::Stream) => (850_000.0, 50.0),
        (Kind::Fabric(_), _) => (600_000.0, 35.0),
        (_, Op::Stream) => (120_000.0, 1000.0),
        _ => (70_000.0, 1000.0),
    };
    // Real hosts are several times as fast as the lab.
    let budget_us = budget_us * effort_percent / 100.0 * if kind == Kind::Hosts { 4.0 } else { 1.0 };
    let least = match (effort_percent < 100.0, bytes > 32 * MIB) {
        (true, _) => 2,
        (_, true) => 3,
        _ => 5,
    };
    let iters = ((budget_us / (overhead_us + bytes as f64 / bytes_per_us)).round() as u64).max(least);
    Case { bytes, iters, warmup: (iters / 10).max(if bytes > 4 * MIB || iters <= 3 { 1 } else { 2 }) }
}

/// The bytes that must cross between the two halves of a lab, both ways together, whatever the algorithm.
pub fn least_crossing(op: Op, world: usize, cases: &[Case]) -> u64 {
    let copies = match op {
        Op::Stream => 1,
        Op::Pingpong | Op::Allreduce => 2,
        Op::Alltoall => world as u64 / 2,
    };
    cases.iter().map(|case| copies * case.bytes * (case.iters + case.warmup)).sum()
}
