//! The lab's networks, and what is measured on each.

use std::thread::available_parallelism;

use braid_comparison::flags::{Condition, Op, name};
use braid_comparison::plan::{Kind, Network, workloads};
use braid_results as results;
use xtask::bench_flags::{LabFlags, Suite};
use xtask::lab::{Cloud, Fabric, Fault, Nic, Settings, TcpCongestion};

const SLOW_SPINE_MBIT: u32 = 10;
/// IPv4 and TCP with timestamps, within the MTU, and Ethernet around it. The wire's limit is what TCP could carry.
const TCP_HEADERS: f64 = 52.0;
const ETHERNET_HEADER: f64 = 14.0;

pub fn all(flags: &LabFlags) -> Vec<(Settings, Option<Fault>, Network)> {
    let mtus = flags.mtu.iter().filter(|_| flags.suites.contains(&Suite::Pair));
    let conditions = flags.faults.iter().filter(|_| flags.suites.contains(&Suite::Fabric));
    let pairs = flags.nic.iter().flat_map(|&nic| mtus.clone().map(move |&mtu| pair(flags, nic, mtu)));
    let mut labs: Vec<_> = pairs.chain(conditions.map(|&it| fabric(flags, it))).collect();
    let rtts = flags.rtt.iter().filter(|_| flags.suites.contains(&Suite::Cloud));
    labs.extend(rtts.flat_map(|&millis| [false, true].map(|is_rough| cloud(flags, millis, is_rough))));
    labs.retain(|(_, _, network)| !network.workloads.is_empty());
    labs
}

fn can_pin(flags: &LabFlags, ranks: usize) -> bool {
    !flags.no_pin && available_parallelism().is_ok_and(|cores| cores.get() >= ranks)
}

fn pair(flags: &LabFlags, nic: Nic, mtu: u16) -> (Settings, Option<Fault>, Network) {
    let mut settings = Settings::pair();
    (settings.hosts.nic, settings.hosts.mtu) = (nic, mtu);
    let facts = results::Network {
        name: if nic == Nic::Bare { format!("pair-{mtu}") } else { format!("pair-{}-{mtu}", name(nic)) },
        description: format!("Two hosts on one cable, {} NICs, MTU {mtu}", name(nic)),
        mtu: Some(mtu),
        pinned: can_pin(flags, 2),
        ..results::Network::default()
    };
    let workloads =
        workloads(&flags.common, Kind::Pair, &[Op::Pingpong, Op::Stream, Op::Allreduce, Op::Ddp, Op::Fsdp], 2);
    (settings, None, Network { facts, kind: Kind::Pair, workloads })
}

fn cloud(flags: &LabFlags, millis: u32, is_rough: bool) -> (Settings, Option<Fault>, Network) {
    let (loss, spread_us, suffix, what) =
        if is_rough { (10, 2000, "-rough", ", 0.1% loss, routes that differ by 2 ms") } else { (0, 0, "", "") };
    let cloud = Cloud { rtt_us: 1000 * millis, loss, spread_us, ..Cloud::default() };
    let mut settings = Settings { cloud: Some(cloud), ..Settings::pair() };
    (settings.hosts.mtu, settings.hosts.tcp) = (1500, TcpCongestion::Bbr);
    let facts = results::Network {
        name: format!("cloud-{millis}ms{suffix}"),
        description: format!("Two hosts {millis} ms apart at {} Mb/s{what}", cloud.mbit),
        mtu: Some(1500),
        pinned: false,
        capacity_mbit: Some(f64::from(cloud.mbit) * (1500.0 - TCP_HEADERS) / (1500.0 + ETHERNET_HEADER)),
        round_trip_us: Some(cloud.rtt_us.into()),
    };
    let workloads = workloads(&flags.common, Kind::Cloud, &[Op::Stream, Op::Allreduce], 2);
    (settings, None, Network { facts, kind: Kind::Cloud, workloads })
}

fn fabric(flags: &LabFlags, condition: Condition) -> (Settings, Option<Fault>, Network) {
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
        round_trip_us: None,
    };
    let ops: &[Op] = match condition {
        Condition::Healthy => &[Op::Stream, Op::Allreduce, Op::Alltoall, Op::Ddp, Op::Fsdp],
        Condition::Slow => &[Op::Stream, Op::Allreduce, Op::Alltoall],
        _ => &[Op::Stream],
    };
    let kind = Kind::Fabric(condition);
    (settings, fault, Network { facts, kind, workloads: workloads(&flags.common, kind, ops, hosts) })
}
