//! braid's targets, judged by the ratios of one run's medians. A target over several sizes is judged by its worst.

use std::ops::RangeInclusive;

use braid_results::{Network, Run, Series, Spread};
use braid_text::show::{digits, size, time};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const AUTO: &str = "braid-auto";
const ATTACHED: &str = "braid-attached";
/// At this MTU and below, large all-reduces are held to less.
const SMALL_MTU: u16 = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Met,
    Missed,
    /// Met as far as it was measured, but a peer or a size was not.
    Partly,
    Unmeasured,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Verdict::Met => "met",
            Verdict::Missed => "MISSED",
            Verdict::Partly => "met in part",
            Verdict::Unmeasured => "not measured",
        }
    }
}

/// One level of a target: what it asks, what was measured, and whether that is enough.
pub struct Level {
    pub asks: String,
    pub found: String,
    pub verdict: Verdict,
}

pub struct Target {
    pub network: String,
    pub case: String,
    pub must: Level,
    pub goal: Level,
}

/// The worst figure over some cases.
struct Finding {
    value: f64,
    text: String,
    is_whole: bool,
}

fn level(asks: String, finding: Option<&Finding>, is_enough: impl Fn(f64) -> bool) -> Level {
    let verdict = match finding {
        None => Verdict::Unmeasured,
        Some(finding) if !is_enough(finding.value) => Verdict::Missed,
        Some(finding) if finding.is_whole => Verdict::Met,
        Some(_) => Verdict::Partly,
    };
    Level { asks, found: finding.map_or("-".into(), |finding| finding.text.clone()), verdict }
}

fn at_least(least: f64, show: fn(f64) -> String, finding: Option<&Finding>) -> Level {
    level(format!("≥ {}", show(least)), finding, |value| value >= least)
}

fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share).replace(".0%", "%")
}

/// The least time that a fabric's links allow: a ring for the all-reduce.
pub fn wire_limit_us(network: &Network, series: &Series) -> Option<f64> {
    let world = series.world as f64;
    let copies = match series.op.as_str() {
        "stream" => 1.0,
        "allreduce" => 2.0 * (world - 1.0) / world,
        // Each of a leaf's ranks sends half of its buffer across.
        "alltoall" => world / 4.0,
        _ => return None,
    };
    Some(copies * series.bytes as f64 * 8.0 / network.capacity_mbit?)
}

struct Judge<'a> {
    network: &'a Network,
    best: Vec<&'a Series>,
}

impl Judge<'_> {
    fn find(&self, contender: &str, op: &str, bytes: u64) -> Option<&Series> {
        self.best.iter().copied().find(|it| it.contender == contender && it.op == op && it.bytes == bytes)
    }

    /// The least speed of `ours`, as a multiple of the fastest rival's. Each span's ends must be there for it to be whole.
    fn speed(
        &self,
        ours: &str,
        rivals: &[&str],
        spans: &[(&str, RangeInclusive<u64>)],
        show: fn(f64) -> String,
    ) -> Option<Finding> {
        let is_there = |op, bytes| rivals.iter().chain([&ours]).all(|who| self.find(who, op, bytes).is_some());
        let mut is_whole = spans.iter().all(|(op, sizes)| is_there(op, *sizes.start()) && is_there(op, *sizes.end()));
        let is_due = |it: &&&Series| {
            it.contender == ours && spans.iter().any(|(op, sizes)| it.op == *op && sizes.contains(&it.bytes))
        };
        let mut ratios = Vec::new();
        for own in self.best.iter().filter(is_due) {
            is_whole &= is_there(&own.op, own.bytes);
            let ratio = |rival: &Series| (rival.time_us().median / own.time_us().median, *own, rival.contender.clone());
            ratios.extend(rivals.iter().filter_map(|rival| self.find(rival, &own.op, own.bytes)).map(ratio));
        }
        let (value, own, rival) = ratios.into_iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
        let op = if spans.len() > 1 { format!("{} ", own.op) } else { String::new() };
        Some(Finding { value, text: format!("{} ({op}{}, {rival})", show(value), size(own.bytes)), is_whole })
    }

    fn target(&self, case: &str, must: Level, goal: Level) -> Target {
        Target { network: self.network.name.clone(), case: case.into(), must, goal }
    }

    fn of_speed(&self, case: &str, found: Option<Finding>, [must, goal]: [f64; 2], show: fn(f64) -> String) -> Target {
        self.target(case, at_least(must, show, found.as_ref()), at_least(goal, show, found.as_ref()))
    }

    fn on_one_cable(&self) -> Vec<Target> {
        let round_trip = |who| Some(self.find(who, "pingpong", 64)?.time_us().median);
        let gap = round_trip(ATTACHED).zip(round_trip("raw-xdp")).map(|(ours, raw)| ours - raw);
        let gap = gap.map(|value| Finding { value, text: format!("{value:+.2} µs"), is_whole: true });
        let over_tcp = self.speed(ATTACHED, &["tcp"], &[("pingpong", 64..=64)], times);
        let (small, large) = ([("allreduce", 8..=4 * KIB)], [("allreduce", 32 * KIB..=256 * MIB)]);
        let least = if self.network.mtu.is_some_and(|mtu| mtu <= SMALL_MTU) { 0.85 } else { 1.0 };
        let stream = |link: &str| {
            let found =
                self.speed(&format!("braid-{link}"), &[&format!("raw-{link}")], &[("stream", MIB..=32 * MIB)], percent);
            self.of_speed(&format!("stream from 1 MiB, {link}, of the raw link"), found, [0.75, 0.9], percent)
        };
        // As a time, since "within 25%" then asks more than it would as a speed.
        let behind = |spans: &[(&str, RangeInclusive<u64>)], most: f64| {
            let found = self.speed(AUTO, &["braid-xdp", "braid-udp", "braid-tcp"], spans, |speed| times(1.0 / speed));
            level(format!("≤ {}", times(most)), found.as_ref(), |speed| 1.0 / speed <= most)
        };
        let (ends, every) = (
            [
                ("pingpong", 64..=64),
                ("allreduce", 64..=64),
                ("stream", 32 * MIB..=32 * MIB),
                ("allreduce", 32 * MIB..=32 * MIB),
            ],
            [("pingpong", 64..=32 * KIB), ("stream", 4 * KIB..=32 * MIB), ("allreduce", 8..=256 * MIB)],
        );
        vec![
            self.target(
                "64 B round trip with the program attached, to TCP; goal: over raw AF_XDP",
                at_least(1.2, times, over_tcp.as_ref()),
                level("≤ 1 µs".into(), gap.as_ref(), |gap| gap <= 1.0),
            ),
            self.of_speed(
                "all-reduce 8 B to 4 KiB, to MPI",
                self.speed(AUTO, &["mpi"], &small, times),
                [1.2, 2.5],
                times,
            ),
            self.of_speed(
                "all-reduce 32 KiB to 256 MiB, to Gloo and MPI",
                self.speed(AUTO, &["gloo", "mpi"], &large, times),
                [least, 1.5],
                times,
            ),
            self.of_speed(
                "all-reduce from 1 KiB through torch, to Gloo",
                self.speed("braid-torch", &["gloo"], &[("allreduce", KIB..=256 * MIB)], times),
                [1.1, 2.0],
                times,
            ),
            stream("xdp"),
            stream("udp"),
            self.target("auto's time, to the best link's", behind(&ends, 1.25), behind(&every, 1.1)),
            self.of_cpu("stream"),
            self.of_cpu("allreduce"),
        ]
    }

    fn of_cpu(&self, op: &str) -> Target {
        let cost = |who| self.find(who, op, 32 * MIB)?.cpu_seconds_per_gigabyte();
        let found = cost(AUTO).zip(cost("tcp")).map(|(ours, theirs)| ours / theirs);
        let found = found.map(|value| Finding { value, text: times(value), is_whole: true });
        let at_most = |most: f64| level(format!("≤ {}", times(most)), found.as_ref(), |ratio| ratio <= most);
        self.target(&format!("CPU for a gigabyte of {op} at 32 MiB, to TCP's"), at_most(1.5), at_most(1.1))
    }

    /// The series' speed, as a share of what the wire allows after `delay_us`.
    fn share_of_wire(&self, series: Option<&Series>, delay_us: f64) -> Option<Finding> {
        let (took, limit) = (series?.time_us().median, delay_us + wire_limit_us(self.network, series?)?);
        let text = format!("{} ({} for {})", percent(limit / took), time(took), time(limit));
        Some(Finding { value: limit / took, text, is_whole: true })
    }

    fn of_wire(&self, contender: &str, op: &str, case: &str, levels: [f64; 2]) -> Target {
        let found = self.share_of_wire(self.find(contender, op, 4 * MIB), 0.0);
        self.of_speed(&format!("{case} 4 MiB, of the wire's limit"), found, levels, percent)
    }

    fn across_regions(&self, round_trip_us: f64) -> Vec<Target> {
        let target = |case: &str, ours, rival, op, bytes, [must, goal]: [f64; 2], delay_us| {
            let to_rival = self.speed(ours, &[rival], &[(op, bytes..=bytes)], times);
            let of_wire = self.share_of_wire(self.find(ours, op, bytes), delay_us);
            self.target(case, at_least(must, times, to_rival.as_ref()), at_least(goal, percent, of_wire.as_ref()))
        };
        let all_reduce = |bytes| {
            let case =
                format!("all-reduce of {} through torch, to Gloo; goal: of the wire and a round trip", size(bytes));
            target(&case, "braid-torch", "gloo", "allreduce", bytes, [1.0, 1.0], round_trip_us)
        };
        let case = "stream, to 16 BBR flows; goal: of the wire's limit";
        vec![target(case, AUTO, "tcp", "stream", 4 * MIB, [0.95, 0.97], 0.0), all_reduce(4 * MIB), all_reduce(64 * MIB)]
    }

    fn on_the_fabric(&self) -> Vec<Target> {
        let collectives = [("allreduce", "all-reduce"), ("alltoall", "all-to-all")];
        let collectives = collectives.map(|(op, case)| self.of_wire(AUTO, op, case, [0.85, 0.95]));
        let by_tcp = |levels| self.of_wire("braid-tcp", "stream", "--link tcp, stream of", levels);
        match self.network.name.as_str() {
            "fabric-healthy" => collectives.into_iter().chain([by_tcp([0.9, 0.97])]).collect(),
            "fabric-slow" => collectives.into_iter().chain([by_tcp([0.85, 0.95])]).collect(),
            "fabric-loss1" | "fabric-dead" => vec![by_tcp([0.85, 0.95])],
            _ => Vec::new(),
        }
    }
}

fn without_io(run: &Run) -> [Target; 2] {
    let of_case = |case: &'static str| run.protocol.iter().filter(move |sample| sample.case == case);
    let gbit = Spread::of(of_case("stream").filter(|sample| sample.mtu == 3498).map(|sample| sample.gbit));
    let rate: fn(f64) -> String = |gbit| format!("{} Gb/s", digits(gbit));
    let gbit = gbit.map(|it| Finding { value: it.median, text: rate(it.median), is_whole: true });
    let cost =
        |peers| Spread::of(of_case("peers").filter(|sample| sample.peers == peers).map(|sample| sample.ns_per_packet));
    let growth = cost(1000).zip(cost(1)).map(|(Spread { median: many, .. }, Spread { median: one, .. })| Finding {
        value: many / one,
        text: format!("{} ({} ns to {})", times(many / one), digits(many), digits(one)),
        is_whole: true,
    });
    let at_most = |most: f64| level(format!("≤ {}", times(most)), growth.as_ref(), |growth| growth <= most);
    let target = |case: &str, must, goal| Target { network: "no I/O".into(), case: case.into(), must, goal };
    [
        target(
            "protocol alone, one core, MTU 3498",
            at_least(50.0, rate, gbit.as_ref()),
            at_least(100.0, rate, gbit.as_ref()),
        ),
        target("cost of a packet, 1,000 peers to one", at_most(1.5), at_most(1.1)),
    ]
}

pub fn judge(run: &Run) -> Vec<Target> {
    let (mut targets, best) = (Vec::new(), run.best());
    for network in &run.networks {
        let judge = Judge { network, best: best.iter().copied().filter(|it| it.network == network.name).collect() };
        targets.extend(match (network.round_trip_us, network.capacity_mbit) {
            (Some(round_trip_us), _) => judge.across_regions(round_trip_us),
            (None, Some(_)) => judge.on_the_fabric(),
            (None, None) => judge.on_one_cable(),
        });
    }
    targets.extend(without_io(run));
    targets
}

#[cfg(test)]
mod tests {
    use braid_results::Sample;

    use super::*;

    fn series(contender: &str, variant: &str, bytes: u64, times: &[f64]) -> Series {
        let samples = times.iter().map(|&time_us| Sample { time_us, ..Sample::default() }).collect();
        let (network, op) = ("pair".into(), "allreduce".into());
        Series { network, op, world: 2, bytes, contender: contender.into(), variant: variant.into(), samples }
    }

    /// The verdicts on large all-reduces, where braid takes 100 µs at both ends of the span.
    fn verdicts(mtu: u16, rivals: Vec<Series>) -> [Verdict; 2] {
        let ours = [32 * KIB, 256 * MIB].map(|bytes| series(AUTO, "", bytes, &[100.0]));
        let networks = vec![Network { name: "pair".into(), mtu: Some(mtu), ..Network::default() }];
        let target = judge(&Run { networks, series: [ours.into(), rivals].concat(), ..Run::default() }).remove(2);
        [target.must.verdict, target.goal.verdict]
    }

    fn both_ends(contender: &str, micros: f64) -> Vec<Series> {
        [32 * KIB, 256 * MIB].map(|bytes| series(contender, "", bytes, &[micros])).into()
    }

    #[test]
    fn the_best_variant_of_the_best_peer_at_the_worst_size_decides() {
        let mut rivals = [both_ends("gloo", 400.0), both_ends("mpi", 150.0)].concat();
        assert_eq!(verdicts(3498, rivals.clone()), [Verdict::Met; 2]);
        rivals.push(series("mpi", "ring", 256 * MIB, &[10.0, 90.0, 900.0]));
        assert_eq!(verdicts(3498, rivals.clone()), [Verdict::Missed; 2]);
        assert_eq!(verdicts(1500, rivals), [Verdict::Met, Verdict::Missed]);
    }

    #[test]
    fn across_regions_an_all_reduce_is_held_to_gloo_and_to_the_wire_with_a_round_trip() {
        let name = "cloud-60ms-rough";
        // The wire takes 100 ms.
        let (capacity_mbit, round_trip_us) = (Some(335.544_32), Some(60e3));
        let network = Network { name: name.into(), capacity_mbit, round_trip_us, ..Network::default() };
        let verdicts = |ours| {
            let timed = |(who, micros)| Series { network: name.into(), ..series(who, "", 4 * MIB, &[micros]) };
            let series = [("braid-torch", ours), ("gloo", 200e3)].map(timed).into();
            let target = judge(&Run { networks: vec![network.clone()], series, ..Run::default() }).remove(1);
            [target.must.verdict, target.goal.verdict].map(|verdict| verdict == Verdict::Met)
        };
        assert_eq!([159e3, 161e3, 201e3].map(verdicts), [[true, true], [true, false], [false, false]]);
    }

    #[test]
    fn a_target_is_never_met_while_a_peer_is_missing() {
        assert_eq!(verdicts(3498, both_ends("gloo", 400.0)), [Verdict::Partly; 2]);
        assert_eq!(verdicts(3498, Vec::new()), [Verdict::Unmeasured; 2]);
    }
}
