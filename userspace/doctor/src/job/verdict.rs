//! Reads the matrix, and tells a bad host from a bad route. No I/O.

use braid_text::show;

use super::coordinator::Survey;
use crate::finding::{Check, Finding, Status, command_line};
use crate::report::Pair;

/// The protocol searches packet sizes in steps of this, and up to the next.
const SIZE_STEP: usize = 128;
const LARGEST_PACKET: usize = 9000;
/// How many times worse than usual is worth a warning: more than a farther rack or a busy neighbour explains.
const SLOWER: f64 = 3.0;
/// A round trip varies by this much with whether the peer was asleep.
const WAKING_MICROS: f64 = 200.0;
/// Pairs that a summary names.
const NAMED: usize = 6;

/// Silence does not say which of these it is.
const OPEN_UDP: &str = "if a firewall or security group drops it, set BRAID_PORTS to a range, and allow UDP to that from \
                        any port, both ways; if the ranks' interfaces are not on one network, set BRAID_IFNAME; behind \
                        NAT, set BRAID_ADVERTISE";

pub fn judge(survey: &Survey) -> Vec<Finding> {
    let lost = survey.lost.iter().map(|(rank, how)| {
        let finding = Check::Reachability.finds(Status::Failure, format!("rank 0 lost {}: {how}", survey.who(*rank)));
        finding.advising("see that rank's output").blaming([*rank])
    });
    let mut findings: Vec<_> = lost.chain(reachability(survey)).chain(packet_sizes(survey)).collect();
    findings.extend(outliers(survey, &LATENCY).into_iter().chain(outliers(survey, &BANDWIDTH)));
    findings
}

impl Survey {
    fn who(&self, rank: usize) -> String {
        self.hosts[rank].as_ref().map_or_else(|| format!("rank {rank}"), |host| format!("rank {rank} ({host})"))
    }

    fn address(&self, rank: usize) -> Option<&String> {
        self.hosts[rank].as_ref()?.address.as_ref()
    }

    /// The ranks of each host. Those of one host reach each other whatever its network does.
    fn machines(&self) -> Vec<Vec<usize>> {
        let mut machines: Vec<Vec<usize>> = Vec::new();
        for rank in 0..self.hosts.len() {
            match machines
                .iter_mut()
                .find(|ranks| self.address(rank).is_some() && self.address(ranks[0]) == self.address(rank))
            {
                Some(ranks) => ranks.push(rank),
                None => machines.push(vec![rank]),
            }
        }
        machines
    }

    fn crossing(&self) -> impl Iterator<Item = &Pair> {
        self.pairs.iter().filter(|pair| self.address(pair.from) != self.address(pair.to))
    }

    fn name_machine(&self, ranks: &[usize]) -> String {
        self.hosts[ranks[0]].as_ref().map_or_else(
            || show::ranks(ranks.iter().copied()),
            |host| format!("{} ({host})", show::ranks(ranks.iter().copied())),
        )
    }
}

impl Pair {
    fn touches(&self, ranks: &[usize]) -> bool {
        ranks.contains(&self.from) || ranks.contains(&self.to)
    }

    fn has_known_fault(&self) -> bool {
        self.reachable == Some(false) && self.error.is_some()
    }
}

/// Splits the pairs for which `is_bad` into the hosts that are bad toward every other, and the pairs left over. A
/// host is blamed only while some pair between other hosts is good.
fn blame(survey: &Survey, is_bad: impl Fn(&Pair) -> Option<bool>) -> (Vec<Vec<usize>>, Vec<&Pair>) {
    let some_are_good = survey.crossing().any(|pair| is_bad(pair) == Some(false));
    let mut hosts = survey.machines();
    hosts.retain(|ranks| {
        let verdicts: Vec<_> = survey.crossing().filter(|pair| pair.touches(ranks)).filter_map(&is_bad).collect();
        some_are_good && !verdicts.is_empty() && verdicts.iter().all(|&bad| bad)
    });
    let is_explained = |pair: &Pair| hosts.iter().any(|ranks| pair.touches(ranks));
    let rest = survey.pairs.iter().filter(|pair| is_bad(pair) == Some(true) && !is_explained(pair)).collect();
    (hosts, rest)
}

fn name_pairs(pairs: &[&Pair]) -> String {
    let named: Vec<_> = pairs.iter().take(NAMED).map(|pair| format!("{}>{}", pair.from, pair.to)).collect();
    let more = if pairs.len() > NAMED { format!(" and {} more", pairs.len() - NAMED) } else { String::new() };
    format!("{}{more}", named.join(", "))
}

fn reachability(survey: &Survey) -> Vec<Finding> {
    let failure = |summary: String| Check::Reachability.finds(Status::Failure, summary);
    let faulty: Vec<_> = survey.pairs.iter().filter(|pair| pair.has_known_fault()).collect();
    let is_explained = |pair: &Pair| pair.has_known_fault() || survey.pair(pair.to, pair.from).has_known_fault();
    let (mut hosts, mut rest) =
        blame(survey, |pair| pair.reachable.filter(|_| !is_explained(pair)).map(|reachable| !reachable));
    // With no good pair to compare, as between two hosts, a host is still to blame if it alone heard nothing.
    let deaf: Vec<_> = (0..survey.heard.len()).filter(|&rank| !survey.heard[rank]).collect();
    if hosts.is_empty() && deaf.len() == 1 && !rest.is_empty() && rest.iter().all(|pair| pair.touches(&deaf)) {
        (hosts, rest) = (vec![deaf], Vec::new());
    }
    let mut findings = Vec::new();
    for pairs in faulty.chunk_by(|a, b| a.from == b.from) {
        let (from, why) = (pairs[0].from, pairs[0].error.as_deref().unwrap_or_default());
        let peers = show::ranks(pairs.iter().map(|pair| pair.to));
        findings.push(failure(format!("{} does not reach {peers}: {why}", survey.who(from))).blaming([from]));
    }
    for ranks in hosts {
        let way = match ranks[..] {
            [rank] if survey.heard[rank] => "; packets reach it, so what it sends is lost",
            [_] => "; no packet reaches it",
            _ => "",
        };
        let (who, ports) = (survey.name_machine(&ranks), &survey.ports[ranks[0]]);
        findings.push(
            failure(format!("UDP does not pass between {who} and every other host{way}, at {ports}"))
                .advising(OPEN_UDP)
                .blaming(ranks),
        );
    }
    if !rest.is_empty() {
        let none_works = faulty.is_empty() && survey.crossing().all(|pair| pair.reachable != Some(true));
        let pairs =
            if none_works { "any two hosts".into() } else { format!("these pairs of ranks: {}", name_pairs(&rest)) };
        findings.push(failure(format!("UDP does not pass between {pairs}")).advising(OPEN_UDP));
    }
    let lost: Vec<_> = survey.lost.iter().map(|lost| lost.0).collect();
    let broken: Vec<_> = survey
        .pairs
        .iter()
        .filter(|pair| pair.error.is_some() && !pair.has_known_fault() && !pair.touches(&lost))
        .collect();
    if let Some(why) = broken.first().and_then(|pair| pair.error.as_ref()) {
        findings.push(failure(format!("{} connected, and then failed: {why}", name_pairs(&broken))));
    }
    if findings.is_empty() && lost.is_empty() {
        findings.push(Check::Reachability.finds(Status::Ok, "every rank reaches every other"));
    }
    findings
}

fn packet_sizes(survey: &Survey) -> Vec<Finding> {
    let warning = |summary: String| Check::PathMtu.finds(Status::Warning, summary);
    let mtu = |rank: usize| survey.hosts[rank].as_ref()?.mtu;
    let machines = survey.machines();
    let mtus = machines.iter().filter_map(|ranks| mtu(ranks[0])).map(|mtu| mtu as f64);
    let Some(usual) = median(mtus.collect()).map(|mtu| mtu as usize) else { return Vec::new() };
    let mut findings = Vec::new();
    for ranks in machines {
        if let Some(own) = mtu(ranks[0]).filter(|&own| own + SIZE_STEP <= usual) {
            let interface =
                survey.hosts[ranks[0]].as_ref().and_then(|host| host.interface.as_deref()).unwrap_or_default();
            let command = command_line(&["ip", "link", "set", "dev", interface, "mtu", &usual.to_string()]);
            let finding = warning(format!("{} has MTU {own}, where others have {usual}", survey.name_machine(&ranks)));
            findings.push(finding.advising(format!("there, if its network carries that: {command}")).blaming(ranks));
        }
    }
    let is_narrow =
        |pair: &Pair| Some(pair.packet_bytes? + SIZE_STEP <= mtu(pair.from)?.min(mtu(pair.to)?).min(LARGEST_PACKET));
    let smallest =
        survey.pairs.iter().filter(|pair| is_narrow(pair) == Some(true)).filter_map(|pair| pair.packet_bytes).min();
    if let Some(smallest) = smallest {
        let carries = format!("carries smaller packets than the hosts' MTU, down to {smallest} bytes");
        let advice = "braid adapts, at a cost in speed; raise the MTU of that switch port, VPC or tunnel";
        let (hosts, rest) = blame(survey, is_narrow);
        for ranks in hosts {
            findings.push(
                warning(format!("the way to {} {carries}", survey.name_machine(&ranks)))
                    .advising(advice)
                    .blaming(ranks),
            );
        }
        if !rest.is_empty() {
            findings.push(warning(format!("a hop on {} {carries}", name_pairs(&rest))).advising(advice));
        }
    }
    if findings.is_empty() && survey.pairs.iter().any(|pair| pair.packet_bytes.is_some()) {
        findings.push(Check::PathMtu.finds(Status::Ok, "every route that was measured carries the hosts' MTU"));
    }
    findings
}

struct Measure {
    check: Check,
    of: fn(&Pair) -> Option<f64>,
    show: fn(f64) -> String,
    /// Whether the first is far worse than the second.
    is_far_worse: fn(f64, f64) -> bool,
    best: fn(f64, f64) -> f64,
}

const LATENCY: Measure = Measure {
    check: Check::Latency,
    of: |pair| pair.rtt_us,
    show: |micros| format!("{micros:.0} us"),
    is_far_worse: |own, usual| own > SLOWER * usual + WAKING_MICROS,
    best: f64::min,
};

const BANDWIDTH: Measure = Measure {
    check: Check::Bandwidth,
    of: |pair| pair.gbit,
    show: |gbit| format!("{gbit:.3} Gb/s"),
    is_far_worse: |own, usual| SLOWER * own < usual,
    best: f64::max,
};

/// A bad host is bad toward every peer, so its best in each direction is set against the others' median.
fn outliers(survey: &Survey, measure: &Measure) -> Vec<Finding> {
    let crossing: Vec<_> = survey.crossing().collect();
    let pairs = if crossing.is_empty() { survey.pairs.iter().collect() } else { crossing };
    let Some(typical) = median(pairs.iter().copied().filter_map(measure.of).collect()) else { return Vec::new() };
    let (machines, mut findings) = (survey.machines(), Vec::<Finding>::new());
    for ranks in &machines {
        let worse = ["from", "to"].into_iter().filter_map(|way| {
            let end = |pair: &Pair| if way == "from" { pair.from } else { pair.to };
            let values = |keep: &dyn Fn(&Pair) -> bool| {
                pairs.iter().copied().filter(|pair| keep(pair)).filter_map(measure.of).collect()
            };
            let own: Vec<_> = values(&|pair| ranks.contains(&end(pair)));
            let (own, usual) = (own.into_iter().reduce(measure.best)?, median(values(&|pair| !pair.touches(ranks)))?);
            (measure.is_far_worse)(own, usual)
                .then(|| format!("at best {} {way} it, against {}", (measure.show)(own), (measure.show)(usual)))
        });
        let worse = worse.collect::<Vec<_>>().join("; ");
        if !worse.is_empty() {
            let finding =
                measure.check.finds(Status::Warning, format!("{} is slow: {worse}", survey.name_machine(ranks)));
            findings.push(
                finding
                    .advising("check its load, its link's speed and errors, and its placement")
                    .blaming(ranks.clone()),
            );
        }
    }
    let is_slow = |pair: &&Pair| (measure.of)(pair).is_some_and(|value| (measure.is_far_worse)(value, typical));
    let slow: Vec<_> = pairs
        .into_iter()
        .filter(is_slow)
        .filter(|pair| !findings.iter().any(|finding| pair.touches(&finding.ranks)))
        .collect();
    let typical = format!("the median is {}", (measure.show)(typical));
    if !slow.is_empty() {
        let finding =
            measure.check.finds(Status::Warning, format!("{typical}, and these are far worse: {}", name_pairs(&slow)));
        findings.push(finding.advising("no one host explains it; look at the switches or zones between them"));
    }
    if findings.is_empty() {
        findings.push(measure.check.finds(Status::Ok, format!("{typical}, and no pair is far worse")));
    }
    findings
}

/// The upper one, so that of two hosts the larger MTU is the usual.
fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests;
