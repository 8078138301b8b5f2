//! The tables that the terminal and the page share.

use std::ops::Range;

use braid_results::{Network, Run, Series, Spread};
use braid_text::show::{digits, rate, size, time};

use crate::plan::HOSTS;
use crate::targets::{self, Level, Verdict, wire_limit_us};

pub const PEERS: [&str; 4] = ["tcp", "mpi", "gloo", "nccl"];

pub struct Table {
    pub title: String,
    /// The first is the heading.
    pub rows: Vec<Vec<String>>,
    /// The columns that are aligned to the right.
    pub numbers: Range<usize>,
}

fn heading(names: &[&str]) -> Vec<Vec<String>> {
    vec![names.iter().map(|name| name.to_string()).collect()]
}

/// `None` for a run on hosts that measured none of them.
pub fn targets(run: &Run) -> Option<Table> {
    let mut rows = heading(&["network", "case", "found, at worst", "must", "", "goal", "", "found for the goal"]);
    let is_on_hosts = run.networks.iter().any(|network| network.name == HOSTS);
    for targets::Target { network, case, must, goal } in targets::judge(run) {
        if is_on_hosts && must.verdict == Verdict::Unmeasured {
            continue;
        }
        let judged = |level: &Level| [level.asks.clone(), level.verdict.word().into()];
        let other = if goal.found == must.found { String::new() } else { goal.found.clone() };
        rows.push([&[network, case, must.found.clone()][..], &judged(&must), &judged(&goal), &[other]].concat());
    }
    (rows.len() > 1).then(|| Table { title: "Targets".into(), rows, numbers: 0..0 })
}

/// For a host list: at each size, what braid does as it comes, its fastest setting, and the peers.
pub fn verdict(run: &Run) -> Option<Table> {
    let mut rows = heading(&[
        "operation",
        "size",
        "braid",
        "TCP",
        "to TCP",
        "at its best",
        "to TCP",
        "in torch",
        "Gloo",
        "NCCL",
        "best setting",
    ]);
    for (_, op, group) in groups(run, &run.best()).iter().filter(|(network, ..)| network.name == HOSTS) {
        for alike in group.chunk_by(|a, b| a.bytes == b.bytes) {
            let micros = |who: &str| Some(alike.iter().find(|it| it.contender == who)?.time_us().median);
            let settings =
                alike.iter().filter(|it| it.contender.starts_with("braid-") && it.contender != "braid-torch");
            let best = settings.min_by(|a, b| a.time_us().median.total_cmp(&b.time_us().median));
            let best = best.map_or("-", |it| &it.contender);
            let shown = |who| micros(who).map_or("-".into(), time);
            let to_tcp =
                |who| micros("tcp").zip(micros(who)).map_or("-".into(), |(tcp, own)| format!("{:.2}×", tcp / own));
            let mut row =
                vec![op.to_string(), size(alike[0].bytes), shown("braid-auto"), shown("tcp"), to_tcp("braid-auto")];
            row.extend([shown(best), to_tcp(best), shown("braid-torch"), shown("gloo"), shown("nccl"), best.into()]);
            rows.push(row);
        }
    }
    (rows.len() > 1).then(|| Table { title: "Verdict: above 1× braid wins".into(), rows, numbers: 1..10 })
}

/// Each network's series, by operation, in the order in which they ran.
pub fn groups<'a>(run: &'a Run, all: &[&'a Series]) -> Vec<(&'a Network, &'a str, Vec<&'a Series>)> {
    let mut groups: Vec<(&Network, &str, Vec<&Series>)> = Vec::new();
    for network in &run.networks {
        for &series in all.iter().filter(|series| series.network == network.name) {
            match groups.iter_mut().find(|(of, op, _)| of.name == network.name && *op == series.op) {
                Some((_, _, group)) => group.push(series),
                None => groups.push((network, &series.op, vec![series])),
            }
        }
    }
    groups.iter_mut().for_each(|(_, _, group)| group.sort_by_key(|series| series.bytes));
    groups
}

pub fn results(run: &Run) -> Vec<Table> {
    let mut tables: Vec<Table> =
        groups(run, &run.best()).iter().map(|(network, op, group)| of_group(network, op, group)).collect();
    tables.extend(protocol(run));
    tables
}

fn of_group(network: &Network, op: &str, group: &[&Series]) -> Table {
    let names = ["size", "who", "median", "least", "most", "rounds", "algbw", "to best peer", "CPU s/GB"];
    let on_fabric: &[&str] = if network.capacity_mbit.is_some() { &["of wire", "MB by spine"] } else { &[] };
    let mut rows = heading(&[&names[..], on_fabric, &["carried by", "variant"]].concat());
    for series in group {
        let Spread { median, least, most } = series.time_us();
        let peers = group.iter().filter(|peer| peer.bytes == series.bytes && PEERS.contains(&peer.contender.as_str()));
        let best_peer = peers.map(|peer| peer.time_us().median).min_by(f64::total_cmp);
        let mut row = vec![size(series.bytes), series.contender.clone(), time(median), time(least), time(most)];
        row.extend([
            series.samples.len().to_string(),
            rate(series.gbit().median),
            best_peer.map_or("-".into(), |peer| format!("{:.2}×", peer / median)),
            series.cpu_seconds_per_gigabyte().map_or("-".into(), digits),
        ]);
        if !on_fabric.is_empty() {
            row.push(
                wire_limit_us(network, series).map_or("-".into(), |limit| format!("{:.0}%", 100.0 * limit / median)),
            );
            row.push(spine_megabytes(series));
        }
        row.extend([series.carriers(), series.variant.clone()]);
        rows.push(row);
    }
    let pinning = if network.pinned { ", pinned" } else { "" };
    let title = format!("{}: {op} on {} ranks{pinning}. {}", network.name, group[0].world, network.description);
    Table { title, rows, numbers: 2..names.len() + on_fabric.len() }
}

/// The mean over the rounds.
fn spine_megabytes(series: &Series) -> String {
    let mean = |spine: usize| {
        let bytes: f64 =
            series.samples.iter().filter_map(|sample| sample.spine_bytes.get(spine)).map(|&bytes| bytes as f64).sum();
        format!("{:.0}", bytes / 1e6 / series.samples.len() as f64)
    };
    (0..series.samples[0].spine_bytes.len()).map(mean).collect::<Vec<_>>().join(" ")
}

fn protocol(run: &Run) -> Option<Table> {
    let mut cases: Vec<(&str, u32, u32)> = run.protocol.iter().map(|it| (it.case.as_str(), it.mtu, it.peers)).collect();
    cases.sort_unstable();
    cases.dedup();
    let mut rows = heading(&["case", "MTU", "peers", "median", "least", "most", "ns a packet"]);
    for (case, mtu, peers) in cases {
        let samples = || run.protocol.iter().filter(|it| (it.case.as_str(), it.mtu, it.peers) == (case, mtu, peers));
        let (gbit, cost) =
            (Spread::of(samples().map(|it| it.gbit))?, Spread::of(samples().map(|it| it.ns_per_packet))?);
        rows.push(vec![
            case.into(),
            mtu.to_string(),
            peers.to_string(),
            rate(gbit.median),
            rate(gbit.least),
            rate(gbit.most),
            digits(cost.median),
        ]);
    }
    (rows.len() > 1).then(|| Table { title: "The protocol alone, with no I/O".into(), rows, numbers: 1..7 })
}

/// The first pass, with each size's fastest variant first.
pub fn trials(run: &Run) -> Vec<Table> {
    let table = |(network, op, mut group): (&Network, &str, Vec<&Series>)| {
        group.sort_by(|a, b| a.key().cmp(&b.key()).then(a.time_us().median.total_cmp(&b.time_us().median)));
        let mut rows = heading(&["size", "who", "time", "variant"]);
        rows.extend(
            group
                .iter()
                .map(|it| vec![size(it.bytes), it.contender.clone(), time(it.time_us().median), it.variant.clone()]),
        );
        Table { title: format!("{}: {op}", network.name), rows, numbers: 2..3 }
    };
    groups(run, &run.trials.iter().collect::<Vec<_>>()).into_iter().map(table).collect()
}
