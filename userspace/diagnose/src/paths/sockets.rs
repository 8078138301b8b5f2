//! Bad routes among TCP's sockets. braid replaces a socket on one, so the evidence is in those that it gave up.

use braid_observe::status::{Path, PathState};

use super::{Lane, Suspects};
use crate::finding::quantile;
use crate::run::Run;
use crate::tuning::sockets::{RTT_EXCESS_US, RTT_FACTOR, SLOW_MIN, UNANSWERED_MIN};
use braid_text::show::time;

pub(super) fn lanes(run: &Run) -> Vec<Lane<'_>> {
    let peers = run.records.iter().flat_map(|record| record.status.peers.iter().map(move |peer| (record, peer)));
    let lanes = peers.map(|(record, peer)| {
        let paths = peer.paths.iter().filter(|path| path.tcp).map(|path| (path, &[][..])).collect();
        Lane { record, peer, paths, last_second: 0 }
    });
    lanes.filter(|lane| working(lane).next().is_some()).collect()
}

/// Their round trips.
fn working<'a>(lane: &'a Lane) -> impl Iterator<Item = f64> + 'a {
    lane.paths.iter().filter(|(path, _)| path.bytes_sent > 0).filter_map(|(path, _)| Some(path.rtt_us? as f64))
}

fn given_up<'a>(lane: &'a Lane) -> impl Iterator<Item = &'a Path> {
    lane.paths.iter().map(|&(path, _)| path).filter(|path| path.state == PathState::Quarantined && path.bytes_sent == 0)
}

pub(super) fn slow<'a>(lane: &'a Lane<'a>) -> Option<Suspects<'a>> {
    let (usual, rtt) = (quantile(working(lane), 0.5), |path: &Path| path.rtt_us.unwrap_or(0) as f64);
    let is_slow = |path: &&Path| rtt(path) >= (RTT_FACTOR * usual).max(usual + RTT_EXCESS_US);
    let paths: Vec<_> = given_up(lane).filter(is_slow).collect();
    let theirs = quantile(paths.iter().copied().map(rtt), 0.5);
    let how = format!("took {} there and back (others {}), and were replaced", time(theirs), time(usual));
    (paths.len() >= SLOW_MIN).then_some(Suspects { lane, paths, surprise: f64::INFINITY, how })
}

pub(super) fn dead<'a>(lane: &'a Lane<'a>) -> Option<Suspects<'a>> {
    let (paths, replaced): (Vec<_>, Vec<_>) = given_up(lane).partition(|path| path.rtt_us.is_none());
    let is_dead = paths.len() >= UNANSWERED_MIN.max(replaced.len());
    let how = "got no answer, while the others connected".into();
    is_dead.then_some(Suspects { lane, paths, surprise: f64::INFINITY, how })
}

/// Whether there are sockets between the ends of `lane`, in either direction, and they show no dead route.
pub(super) fn get_through(by_tcp: &[Lane], lane: &Lane) -> bool {
    let ends = (&lane.record.status.endpoint.id, &lane.peer.id);
    let joins = |it: &&Lane| {
        let (from, to) = (&it.record.status.endpoint.id, &it.peer.id);
        ends == (from, to) || ends == (to, from)
    };
    let between: Vec<_> = by_tcp.iter().filter(joins).collect();
    !between.is_empty() && between.iter().all(|it| dead(it).is_none())
}
