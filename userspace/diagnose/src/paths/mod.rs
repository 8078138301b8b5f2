//! Paths that are slow or dead.
//!
//! braid sends around a bad link, so no rank need wait for it, and in a busy queue any path is slow now and then. What
//! marks a bad link is that the *same* paths are bad again: suspects are picked by the earlier half of each path's uses
//! and judged by the later half.

mod sockets;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use braid_observe::record::{PathUse, Record};
use braid_observe::status::{Path, PathState, Peer, PeerState};

use super::chance;
use super::finding::{Cause, Finding, Route, percent, quantile};
use super::run::Run;
use crate::tuning::paths::{
    DEAD_SECONDS, DEAD_USES, EVEN_LOSS_FOUND, EVEN_LOSS_NOTED, EVEN_LOSS_SENT, LOSS_FACTOR, LOSS_MIN, RECENT_SECONDS,
    RTT_EXCESS_US, RTT_FACTOR, SLOW_PER_DEAD, START_UP_LOSS, WORTH_COUNTING,
};
use braid_text::show::{bytes, time};

/// One endpoint's paths to one peer.
struct Lane<'a> {
    record: &'a Record,
    peer: &'a Peer,
    paths: Vec<(&'a Path, &'a [PathUse])>,
    last_second: u32,
}

/// Paths of one lane that a test picked out.
struct Suspects<'a> {
    lane: &'a Lane<'a>,
    /// The worst first.
    paths: Vec<&'a Path>,
    surprise: f64,
    how: String,
}

fn lanes(run: &Run) -> Vec<Lane<'_>> {
    let mut lanes = Vec::new();
    for record in &run.records {
        for histories in record.path_histories.chunk_by(|a, b| a.peer == b.peer) {
            let peer = &record.status.peers[histories[0].peer];
            let find =
                |index| peer.paths.binary_search_by_key(&index, |path| path.index).ok().map(|at| &peer.paths[at]);
            let paths: Vec<_> =
                histories.iter().filter_map(|history| Some((find(history.path)?, &history.uses[..]))).collect();
            let last_second =
                paths.iter().filter_map(|(_, uses)| uses.last()).map(|used| used.second).max().unwrap_or(0);
            lanes.push(Lane { record, peer, paths, last_second });
        }
    }
    lanes
}

fn loss(uses: impl IntoIterator<Item = PathUse>) -> f64 {
    let (lost, sent) = uses
        .into_iter()
        .fold((0.0, 0.0), |(lost, sent), used| (lost + f64::from(used.lost), sent + f64::from(used.sent)));
    (lost / sent.max(1.0)).min(1.0)
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1) as f64;
    values.sum::<f64>() / count
}

/// A path, with what is known of the earlier and the later half of its uses.
struct Halves<'a, T> {
    path: &'a Path,
    earlier: T,
    later: T,
}

/// The round trip from which a path is slow. In a busy queue they are spread wide, and only the slowest stand out.
fn slow_from(rtts: impl Iterator<Item = f64> + Clone) -> f64 {
    (RTT_FACTOR * quantile(rtts.clone(), 0.25)).max(quantile(rtts, 0.75))
}

impl<'a> Lane<'a> {
    /// Paths that reach the peer through its kernel are slower by right, so only the commoner kind is compared.
    fn halves(&self, counts: fn(&PathUse) -> bool) -> Vec<Halves<'a, Vec<PathUse>>> {
        let misses = |path: &Path| path.state == PathState::MissesXdp;
        let most_miss = 2 * self.paths.iter().filter(|(path, _)| misses(path)).count() > self.paths.len();
        let halve = |&(path, uses): &(&'a Path, &[PathUse])| {
            let is_recent = |used: &PathUse| self.last_second.saturating_sub(used.second) <= RECENT_SECONDS;
            let mut earlier: Vec<_> = uses.iter().copied().filter(is_recent).filter(counts).collect();
            let later = earlier.split_off(earlier.len() / 2);
            (!earlier.is_empty() && misses(path) == most_miss).then_some(Halves { path, earlier, later })
        };
        self.paths.iter().filter_map(halve).collect()
    }

    /// On a slow link packets are overtaken by so much that they are taken for lost.
    fn losing(&'a self) -> Option<Suspects<'a>> {
        let lost = |uses: &[PathUse]| uses.iter().any(|used| used.lost > 0);
        let (mut suspects, others): (Vec<_>, Vec<_>) =
            self.halves(|_| true).into_iter().partition(|it| lost(&it.earlier));
        let later = |paths: &[Halves<Vec<PathUse>>]| loss(paths.iter().flat_map(|it| it.later.iter().copied()));
        let (theirs, usual, before) = (later(&suspects), later(&others), suspects.len());
        suspects.retain(|it| lost(&it.later));
        suspects.sort_by_key(|it| Reverse(it.path.bytes_lost));
        let after = suspects.len() + others.iter().filter(|it| lost(&it.later)).count();
        let matters = theirs >= LOSS_MIN && theirs >= LOSS_FACTOR * usual;
        (before > 0).then(|| Suspects {
            lane: self,
            surprise: if matters {
                chance::of_overlap(before + others.len(), before, after, suspects.len())
            } else {
                0.0
            },
            paths: suspects.iter().map(|it| it.path).collect(),
            how: format!("lose {} or deliver it late (others {})", percent(theirs), percent(usual)),
        })
    }

    /// The median round trip of each second: a path that happened to be used in bad moments is not a bad path.
    fn levels(&self) -> BTreeMap<u32, f64> {
        let mut seconds: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
        for used in self.paths.iter().flat_map(|(_, uses)| *uses).filter(|used| used.rtt_us > 0) {
            seconds.entry(used.second).or_default().push(used.rtt_us.into());
        }
        seconds.into_iter().map(|(second, rtts)| (second, quantile(rtts, 0.5))).collect()
    }

    fn lagging(&'a self) -> Option<Suspects<'a>> {
        let mut halves = self.halves(|used| used.rtt_us > 0);
        // Paths that leave together keep their places in a burst for a while, so the halves must be seconds apart.
        for Halves { earlier, later, .. } in &mut halves {
            later.retain(|used| earlier.iter().all(|before| before.second < used.second));
        }
        halves.retain(|it| !it.later.is_empty());
        let levels = self.levels();
        let level = quantile(levels.values().copied(), 0.5);
        let rtt =
            |uses: &[PathUse]| mean(uses.iter().map(|used| f64::from(used.rtt_us) * level / levels[&used.second]));
        let mut paths: Vec<_> = halves
            .iter()
            .map(|it| Halves { path: it.path, earlier: rtt(&it.earlier), later: rtt(&it.later) })
            .collect();
        let slow_before = slow_from(paths.iter().map(|it| it.earlier));
        let slow_after = slow_from(paths.iter().map(|it| it.later));
        paths.sort_by(|a, b| b.later.total_cmp(&a.later));
        let (suspects, others): (Vec<_>, Vec<_>) = paths.iter().partition(|it| it.earlier >= slow_before);
        let later = |paths: &[&Halves<f64>]| mean(paths.iter().map(|it| it.later));
        let (theirs, usual) = (later(&suspects), later(&others));
        let again: Vec<_> = suspects.iter().filter(|it| it.later >= slow_after).map(|it| it.path).collect();
        let after = paths.iter().filter(|it| it.later >= slow_after).count();
        let sent = |paths: &[&Halves<f64>]| mean(paths.iter().map(|it| it.path.bytes_sent as f64));
        // The sender, which sees every round trip, favours no path that is really slow.
        let matters =
            theirs >= RTT_FACTOR * usual && theirs - usual >= RTT_EXCESS_US && sent(&suspects) <= sent(&others);
        (!suspects.is_empty()).then(|| Suspects {
            lane: self,
            surprise: if matters { chance::of_overlap(paths.len(), suspects.len(), after, again.len()) } else { 0.0 },
            paths: again,
            how: format!("take {} there and back (others {})", time(theirs), time(usual)),
        })
    }

    fn dead(&'a self) -> Option<Suspects<'a>> {
        let mut seconds: Vec<_> = self
            .paths
            .iter()
            .flat_map(|(_, uses)| *uses)
            .filter(|used| used.rtt_us > 0)
            .map(|used| used.second)
            .collect();
        seconds.sort_by_key(|&second| Reverse(second));
        let latest = seconds.get(DEAD_USES)?.checked_sub(DEAD_SECONDS)?;
        let is_dead = |(path, uses): &&(&Path, &[PathUse])| {
            path.state == PathState::Quarantined && uses.last().is_some_and(|used| used.second <= latest)
        };
        let paths: Vec<_> = self.paths.iter().filter(is_dead).map(|&(path, _)| path).collect();
        let how = "have delivered nothing for seconds, while the others did".into();
        (paths.len() > 1).then_some(Suspects { lane: self, paths, surprise: f64::INFINITY, how })
    }
}

impl Suspects<'_> {
    fn evidence(&self) -> String {
        let Lane { record, peer, paths: all, .. } = self.lane;
        let carried = self.paths.iter().map(|path| path.bytes_sent as f64).sum::<f64>() / peer.bytes_sent.max(1) as f64;
        // A socket that was given up has left its bytes to the one that replaced it.
        let carried = match self.paths.iter().any(|path| path.tcp) {
            true => String::new(),
            false => format!(", and have carried {} of the bytes", percent(carried)),
        };
        let has_several_nics = all.iter().any(|(path, _)| path.nic > 0);
        let nic = self.paths.first().map(|path| path.nic).filter(|&nic| self.paths.iter().all(|path| path.nic == nic));
        let nic = nic.filter(|_| has_several_nics).and_then(|nic| record.status.endpoint.interface.split(',').nth(nic));
        format!(
            "{} to {}: {} of {} paths{} {}{carried}",
            record.status.endpoint.name(),
            peer.name,
            self.paths.len(),
            all.len(),
            nic.map(|nic| format!(", all on {nic},")).unwrap_or_default(),
            self.how,
        )
    }

    fn route(&self) -> Route {
        let (own, peer) = (&self.lane.record.status.endpoint, self.lane.peer);
        let source_ports = self.paths.iter().map(|path| path.port).collect();
        Route {
            from: own.address.clone(),
            to: peer.address.clone(),
            from_rank: own.rank,
            to_rank: peer.rank,
            source_ports,
        }
    }
}

fn convincing<'a>(tried: impl Iterator<Item = Suspects<'a>>) -> Vec<Suspects<'a>> {
    let mut tried: Vec<_> = tried.collect();
    let is_convincing = chance::is_convincing(tried.iter().map(|suspects| suspects.surprise).collect());
    tried.retain(|suspects| is_convincing && suspects.surprise >= WORTH_COUNTING);
    tried
}

fn finding(cause: Cause, summary: &str, mut found: Vec<Suspects>) -> Option<Finding> {
    found.sort_by(|a, b| b.surprise.total_cmp(&a.surprise));
    let mut routes: Vec<Route> = Vec::new();
    for route in found.iter().map(Suspects::route) {
        if !routes.iter().any(|known| (&known.from, &known.to) == (&route.from, &route.to)) {
            routes.push(route);
        }
    }
    let worst = routes.first()?;
    let is_tcp = found[0].paths.iter().any(|path| path.tcp);
    let ip = |address: &str| address.rsplit_once(':').map_or("", |(ip, _)| ip.trim_matches(['[', ']'])).to_owned();
    let ports: Vec<_> = worst.source_ports.iter().take(3).map(u16::to_string).collect();
    let next = format!(
        "Find the link that these paths share, and check its rate, errors and load. The worst are {} from {} to {} \
         with source ports {}; --json lists all.",
        if is_tcp { "TCP" } else { "UDP" },
        ip(&worst.from),
        if is_tcp { ip(&worst.to) } else { worst.to.clone() },
        ports.join(", ")
    );
    Some(Finding { routes, ..Finding::new(cause, summary.into(), found.iter().map(Suspects::evidence), &next) })
}

pub fn examine(run: &Run) -> Vec<Finding> {
    let lanes = lanes(run);
    let mut slow = convincing(lanes.iter().filter_map(Lane::losing));
    slow.extend(convincing(lanes.iter().filter_map(Lane::lagging)));
    let mut dead: Vec<_> = lanes.iter().filter_map(Lane::dead).collect();
    let by_tcp = sockets::lanes(run);
    let slow_sockets: Vec<_> = by_tcp.iter().filter_map(sockets::slow).collect();
    // A slow link that TCP fills can keep many paths in quarantine. A dead one would have left sockets unanswered too.
    if !slow_sockets.is_empty() {
        dead.retain(|suspects| !sockets::get_through(&by_tcp, suspects.lane));
    }
    slow.extend(slow_sockets);
    dead.extend(by_tcp.iter().filter_map(sockets::dead));
    // A very slow link keeps a few of its paths in quarantine for seconds; a dead one keeps all of them there.
    let count = |found: &[Suspects]| found.iter().map(|suspects| suspects.paths.len()).sum::<usize>();
    if count(&dead) * SLOW_PER_DEAD < count(&slow) {
        dead.clear();
    }
    // An innocent pair would send the reader to the wrong link, but a certain fault needs at least one to start from.
    let surest = slow.iter().map(|suspects| suspects.surprise).fold(0.0, f64::max);
    slow.retain(|suspects| suspects.surprise >= chance::to_name_one_of(lanes.len()).min(surest));
    let slow = finding(Cause::SlowPath, "a link that only some paths cross, such as a spine, is slow or lossy", slow);
    let dead = finding(Cause::DeadPath, "a link that only some paths cross, such as a spine, drops everything", dead);
    dead.into_iter().chain(slow).collect()
}

/// Loss that no paths are to blame for more than others.
pub fn even_loss(run: &Run, notes: &mut Vec<String>) -> Option<Finding> {
    let peers = run.records.iter().flat_map(|record| record.status.peers.iter().map(move |peer| (record, peer)));
    let busy = peers.filter(|(_, peer)| {
        peer.bytes_sent as f64 >= EVEN_LOSS_SENT && !matches!(peer.state, PeerState::Silent | PeerState::Gone)
    });
    let tell = |(record, peer): (&Record, &Peer)| {
        let share = peer.bytes_lost as f64 / peer.bytes_sent as f64;
        let (own, sent) = (record.status.endpoint.name(), bytes(peer.bytes_sent));
        let lasting = peer.bytes_lost.saturating_sub(START_UP_LOSS) as f64 / peer.bytes_sent as f64;
        (lasting, format!("{own} took {} of the {sent} that it sent to {} for lost", percent(share), peer.name))
    };
    let mut lossy: Vec<_> = busy.map(tell).filter(|&(share, _)| share >= EVEN_LOSS_NOTED).collect();
    lossy.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (worst, text) = lossy.first()?;
    if *worst < EVEN_LOSS_FOUND {
        notes.push(format!("Some loss, on all paths alike: {text}."));
        return None;
    }
    let next = "Look at these hosts' own links (`ethtool -S`), and for a rate limit or a cloud's packet allowance \
                (`braid doctor`).";
    let summary = "packets are lost on all paths alike".into();
    Some(Finding::new(Cause::PacketLoss, summary, lossy.into_iter().map(|(_, text)| text), next))
}
