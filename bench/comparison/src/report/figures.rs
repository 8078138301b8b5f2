//! Which plots a run gives.

use braid_results::units::{digits, rate, time};
use braid_results::{Network, Run, Series, Spread};

use super::plot::{self, Axis, HEIGHT, INK, Style, Trace, WIDTH};
use super::tables::{PEERS, groups};

/// braid is in blues and greens, the peers in warm colours, and a limit is dashed in its link's colour.
const STYLES: [(&str, &str, &str); 15] = [
    ("braid-auto", "braid", "#2f7de1"),
    ("braid-attached", "braid, attached", "#7a6ff0"),
    ("braid-xdp", "braid xdp", "#14a0b4"),
    ("braid-zero-copy", "braid zero-copy", "#1b4f9c"),
    ("braid-udp", "braid udp", "#2e9e5b"),
    ("braid-tcp", "braid tcp", "#0f8b8d"),
    ("braid-rdma", "braid rdma", "#7fb800"),
    ("braid-torch", "braid in torch", "#6b8aa8"),
    ("tcp", "best TCP", "#d9730d"),
    ("mpi", "Open MPI", "#dd4455"),
    ("gloo", "Gloo", "#a661d9"),
    ("nccl", "NCCL sockets", "#8a8f1c"),
    ("raw-xdp", "raw AF_XDP", "#14a0b4"),
    ("raw-udp", "raw UDP", "#2e9e5b"),
    ("memcpy", "memcpy", INK),
];

/// A trace for each contender that has points.
fn traces(points: impl Fn(&str) -> Vec<(u64, Spread)>) -> Vec<Trace> {
    let trace = |(name, label, colour): (&str, &str, &'static str)| {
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
fn speed_up(title: &str, group: &[&Series]) -> Option<String> {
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
    let axis = Axis::logarithmic(&traces, Some(0.9), |ratio| brief(digits(ratio)) + "×");
    (!traces.is_empty()).then(|| plot::lines(title, &axis, &traces, Some(1.0)))
}

/// One stream under each of the fabric's conditions, at the largest size that ran.
fn goodput(run: &Run, is_shown: fn(&str) -> bool) -> Option<String> {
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
    let axis = Axis::linear(&traces, |mbit| format!("{mbit:.0}"));
    Some(plot::bars("One stream over four paths: goodput, Mb/s", &axis, &labels, &traces))
}

/// The page's plots, under their headings.
pub fn all(run: &Run) -> Vec<(String, Vec<String>)> {
    let (mut sections, groups) = (Vec::new(), groups(run, &run.best()));
    for network in run.networks.iter().filter(|network| network.capacity_mbit.is_none()) {
        let mut plots = Vec::new();
        for (_, op, group) in groups.iter().filter(|(of, ..)| of.name == network.name) {
            let mut add = |title: String, body: Option<String>| {
                plots.extend(body.map(|body| plot::image(WIDTH, HEIGHT, &title, &body)))
            };
            if *op != "stream" {
                let (title, traces) = (format!("{op}: latency (lower is better)"), by_size(group, Series::time_us));
                let axis = Axis::logarithmic(&traces, None, |micros| brief(time(micros)));
                add(title.clone(), Some(plot::lines(&title, &axis, &traces, None)));
            }
            if *op != "pingpong" {
                let (title, traces) = (format!("{op}: bandwidth (higher is better)"), by_size(group, Series::gbit));
                let label = |gbit| brief(rate(gbit));
                // memcpy would flatten the others.
                let axis = if *op == "stream" {
                    Axis::logarithmic(&traces, None, label)
                } else {
                    Axis::linear(&traces, label)
                };
                add(title.clone(), Some(plot::lines(&title, &axis, &traces, None)));
            }
            if matches!(*op, "allreduce" | "alltoall") {
                let title = format!("{op}: braid's speed-up (above 1× it wins)");
                add(title.clone(), speed_up(&title, group));
            }
        }
        sections.push((network.description.clone(), plots));
    }
    let faults = goodput(run, |_| true).map(|body| plot::image(WIDTH, HEIGHT, "Goodput under faults", &body));
    sections.extend(faults.map(|plot| ("The fabric, under faults".into(), vec![plot])));
    sections
}

/// The all-reduce on the first network that has no fabric, beside goodput under faults; whichever of them ran.
pub fn headline(run: &Run) -> Option<String> {
    let groups = groups(run, &run.best());
    let all_reduce = groups.iter().find(|(network, op, _)| network.capacity_mbit.is_none() && *op == "allreduce");
    let speed = all_reduce.and_then(|(network, _, group)| {
        let place = network.mtu.map_or(format!("{} ranks", group[0].world), |mtu| format!("one cable, MTU {mtu}"));
        speed_up(&format!("All-reduce, {place}: braid's speed-up"), group)
    });
    let panels: Vec<String> =
        [speed, goodput(run, |name| ["braid-auto", "tcp"].contains(&name))].into_iter().flatten().collect();
    let placed = |(index, panel): (u32, &String)| {
        format!(r#"<g transform="translate({})">{panel}</g>"#, f64::from(index) * WIDTH)
    };
    let body: String = (0..).zip(&panels).map(placed).collect();
    let site =
        if run.networks.iter().any(|network| network.mtu.is_some()) { "Network namespaces on" } else { "Hosts with" };
    let note = run.machines.first().map(|it| format!("{site} {} cores of {}. Medians and ranges.", it.cores, it.cpu));
    let body = body + &plot::text(12.0, HEIGHT - 8.0, "start", &note.unwrap_or_default());
    (!panels.is_empty()).then(|| plot::image(WIDTH * panels.len() as f64, HEIGHT, "braid beside its peers", &body))
}
