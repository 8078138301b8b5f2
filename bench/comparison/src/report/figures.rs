//! Which plots a run gives.

use braid_results::{Network, Run, Series, Spread};
use braid_text::show::{digits, rate, time};
use plotters::style::RGBColor;

use super::plot::{INK, Plot, Shape, Style, Trace, image};
use super::tables::{PEERS, groups};

/// braid is in blues and greens, the peers in warm colours, and a limit is dashed in its link's colour.
const STYLES: [(&str, &str, RGBColor); 15] = [
    ("braid-auto", "braid", RGBColor(0x2f, 0x7d, 0xe1)),
    ("braid-attached", "braid, attached", RGBColor(0x7a, 0x6f, 0xf0)),
    ("braid-xdp", "braid xdp", RGBColor(0x14, 0xa0, 0xb4)),
    ("braid-zero-copy", "braid zero-copy", RGBColor(0x1b, 0x4f, 0x9c)),
    ("braid-udp", "braid udp", RGBColor(0x2e, 0x9e, 0x5b)),
    ("braid-tcp", "braid tcp", RGBColor(0x0f, 0x8b, 0x8d)),
    ("braid-rdma", "braid rdma", RGBColor(0x7f, 0xb8, 0x00)),
    ("braid-torch", "braid in torch", RGBColor(0x6b, 0x8a, 0xa8)),
    ("tcp", "best TCP", RGBColor(0xd9, 0x73, 0x0d)),
    ("mpi", "Open MPI", RGBColor(0xdd, 0x44, 0x55)),
    ("gloo", "Gloo", RGBColor(0xa6, 0x61, 0xd9)),
    ("nccl", "NCCL sockets", RGBColor(0x8a, 0x8f, 0x1c)),
    ("raw-xdp", "raw AF_XDP", RGBColor(0x14, 0xa0, 0xb4)),
    ("raw-udp", "raw UDP", RGBColor(0x2e, 0x9e, 0x5b)),
    ("memcpy", "memcpy", INK),
];

/// A trace for each contender that has points.
fn traces(points: impl Fn(&str) -> Vec<(u64, Spread)>) -> Vec<Trace> {
    let trace = |(name, label, colour): (&str, &str, RGBColor)| {
        let style = Style { colour, is_limit: name.starts_with("raw-") || name == "memcpy" };
        Trace { label: label.into(), style, points: points(name) }
    };
    STYLES.into_iter().map(trace).filter(|trace| !trace.points.is_empty()).collect()
}

fn by_size(group: &[&Series], value: fn(&Series) -> Spread) -> Vec<Trace> {
    traces(|name| group.iter().filter(|it| it.contender == name).map(|it| (it.bytes, value(it))).collect())
}

/// Without the zeros that a round number has no need of.
fn brief(text: String) -> String {
    let (number, unit) = text.split_at(text.find(' ').unwrap_or(text.len()));
    format!("{}{unit}", if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number })
}

/// How many times as fast as each peer braid's all-reduce is. Torch's backends are set against braid's own.
fn speed_up(title: String, group: &[&Series]) -> Option<Plot> {
    let ratios = |peer: &str| {
        let own = if matches!(peer, "gloo" | "nccl") { "braid-torch" } else { "braid-auto" };
        let ratio = |theirs: &&Series| {
            let ours = group.iter().find(|it| it.contender == own && it.bytes == theirs.bytes)?.time_us();
            let Spread { median, least, most } = theirs.time_us();
            Some((
                theirs.bytes,
                Spread { median: median / ours.median, least: least / ours.most, most: most / ours.least },
            ))
        };
        group.iter().filter(|it| it.contender == peer && PEERS.contains(&peer)).filter_map(ratio).collect()
    };
    let mut traces = traces(ratios);
    for trace in &mut traces {
        let both = if ["Gloo", "NCCL sockets"].contains(&trace.label.as_str()) { ", in torch" } else { "" };
        trace.label = format!("to {}{both}", trace.label);
    }
    let (shape, label) = (Shape::LogLines { rules_one: true }, |ratio| brief(digits(ratio)) + "×");
    (!traces.is_empty()).then_some(Plot { title, shape, traces, label })
}

/// One stream under each of the fabric's conditions, at the largest size that ran.
fn goodput(run: &Run, is_shown: fn(&str) -> bool) -> Option<Plot> {
    let mut streams = groups(run, &run.best());
    streams.retain(|(network, op, _)| network.capacity_mbit.is_some() && *op == "stream");
    let megabits =
        |Spread { median, least, most }| Spread { median: median * 1e3, least: least * 1e3, most: most * 1e3 };
    let mut traces = traces(|name| {
        let of_group = |(index, (_, _, group)): (u64, &(_, _, Vec<&Series>))| {
            Some((index, megabits(group.iter().rfind(|it| it.contender == name && is_shown(name))?.gbit())))
        };
        (0..).zip(&streams).filter_map(of_group).collect()
    });
    if traces.is_empty() {
        return None;
    }
    let capacities =
        (0..).zip(&streams).filter_map(|(index, (network, ..))| Some((index, Spread::of(network.capacity_mbit)?)));
    traces.push(Trace {
        label: "capacity".into(),
        style: Style { colour: INK, is_limit: true },
        points: capacities.collect(),
    });
    let condition = |network: &Network| match network.name.as_str() {
        "fabric-slow" => "slow spine".into(),
        "fabric-dead" => "dead spine".into(),
        _ => network.description.rsplit(": ").next().unwrap_or_default().to_owned(),
    };
    let labels: Vec<String> = streams.iter().map(|(network, ..)| condition(network)).collect();
    let title = "One stream over four paths: goodput, Mb/s".into();
    Some(Plot { title, shape: Shape::Bars(labels), traces, label: |mbit| format!("{mbit:.0}") })
}

/// The page's plots, under their headings.
pub fn all(run: &Run) -> Vec<(String, Vec<String>)> {
    let (mut sections, groups) = (Vec::new(), groups(run, &run.best()));
    for network in run.networks.iter().filter(|network| network.capacity_mbit.is_none()) {
        let mut plots = Vec::new();
        for (_, op, group) in groups.iter().filter(|(of, ..)| of.name == network.name) {
            let logarithmic = || Shape::LogLines { rules_one: false };
            if *op != "stream" {
                let (title, traces) = (format!("{op}: latency (lower is better)"), by_size(group, Series::time_us));
                plots.push(Plot { title, shape: logarithmic(), traces, label: |micros| brief(time(micros)) });
            }
            if !matches!(*op, "pingpong" | "ddp" | "fsdp") {
                let (title, traces) = (format!("{op}: bandwidth (higher is better)"), by_size(group, Series::gbit));
                // memcpy would flatten the others.
                let shape = if *op == "stream" { logarithmic() } else { Shape::Lines };
                plots.push(Plot { title, shape, traces, label: |gbit| brief(rate(gbit)) });
            }
            if matches!(*op, "allreduce" | "alltoall") {
                plots.extend(speed_up(format!("{op}: braid's speed-up (above 1× it wins)"), group));
            }
        }
        sections.push((network.description.clone(), plots.into_iter().map(|plot| image(&[plot], "")).collect()));
    }
    let faults = goodput(run, |_| true).map(|plot| image(&[plot], ""));
    sections.extend(faults.map(|plot| ("The fabric, under faults".into(), vec![plot])));
    sections
}

/// The all-reduce on the first network that has no fabric, beside goodput under faults; whichever of them ran.
pub fn headline(run: &Run) -> Option<String> {
    let groups = groups(run, &run.best());
    let all_reduce = groups.iter().find(|(network, op, _)| network.capacity_mbit.is_none() && *op == "allreduce");
    let speed = all_reduce.and_then(|(network, _, group)| {
        let place = network.mtu.map_or(format!("{} ranks", group[0].world), |mtu| format!("one cable, MTU {mtu}"));
        speed_up(format!("All-reduce, {place}: braid's speed-up"), group)
    });
    let panels: Vec<Plot> =
        [speed, goodput(run, |name| ["braid-auto", "tcp"].contains(&name))].into_iter().flatten().collect();

    let site =
        if run.networks.iter().any(|network| network.mtu.is_some()) { "Network namespaces on" } else { "Hosts with" };
    let note = run.machines.first().map(|it| format!("{site} {} cores of {}. Medians and ranges.", it.cores, it.cpu));
    (!panels.is_empty()).then(|| image(&panels, &note.unwrap_or_default()))
}
