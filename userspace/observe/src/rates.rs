//! One refresh of `braid top`: the endpoints' statuses, with their rates since the last.

use std::collections::HashMap;

use braid_counters::Stats;
use serde::Serialize;

use crate::local::Survey;
use crate::status::{Identity, Operations, Path, Peer, Status, VERSION};

#[derive(Serialize)]
pub struct Frame {
    version: u32,
    pub endpoints: Vec<EndpointRow>,
    pub silent: Vec<Silent>,
}

#[derive(Serialize)]
pub struct Silent {
    pub pid: u32,
    pub error: String,
}

#[derive(Serialize)]
pub struct EndpointRow {
    #[serde(flatten)]
    pub identity: Identity,
    pub uptime_us: u64,
    paused_us: u64,
    pub totals: Stats,
    pub operations: Operations,
    pub operations_per_s: f64,
    pub peers: Vec<PeerRow>,
}

#[derive(Serialize)]
pub struct PeerRow {
    #[serde(flatten)]
    pub peer: Peer,
    #[serde(flatten)]
    pub rates: Rates,
    pub receive_gbit: f64,
    pub paths: Vec<PathRow>,
}

#[derive(Serialize)]
pub struct PathRow {
    #[serde(flatten)]
    pub path: Path,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Serialize)]
pub struct Rates {
    pub send_gbit: f64,
    /// Bytes lost for each byte sent, from 0 to 1.
    pub loss: f64,
}

fn gbit(bytes: u64, micros: u64) -> f64 {
    bytes as f64 * 8.0 / 1e3 / micros.max(1) as f64
}

impl Rates {
    /// Each of `now` and `before` is the bytes sent and the bytes lost.
    fn of(now: [u64; 2], before: [u64; 2], micros: u64) -> Self {
        let [sent, lost] = [0, 1].map(|at| now[at].saturating_sub(before[at]));
        // A loss is found some time after its sending, so more may be lost in an interval than was sent in it.
        Self { send_gbit: gbit(sent, micros), loss: lost as f64 / sent.max(lost).max(1) as f64 }
    }
}

impl PeerRow {
    fn of(mut peer: Peer, before: &Peer, micros: u64) -> Self {
        // Without a list of paths before, there is nothing to take their rates from.
        let was_unlisted = before.paths.is_empty() && before.bytes_sent > 0;
        let row = |path: Path| {
            let now = [path.bytes_sent, path.bytes_lost];
            let earlier = before.paths.binary_search_by_key(&path.index, |path| path.index).map(|at| &before.paths[at]);
            let earlier =
                earlier.map_or(if was_unlisted { now } else { [0; 2] }, |path| [path.bytes_sent, path.bytes_lost]);
            PathRow { rates: Rates::of(now, earlier, micros), path }
        };
        Self {
            paths: std::mem::take(&mut peer.paths).into_iter().map(row).collect(),
            rates: Rates::of([peer.bytes_sent, peer.bytes_lost], [before.bytes_sent, before.bytes_lost], micros),
            receive_gbit: gbit(peer.bytes_received.saturating_sub(before.bytes_received), micros),
            peer,
        }
    }
}

impl EndpointRow {
    /// An endpoint that was not there before gets its rates since it opened.
    pub fn of(status: Status, before: &Status) -> Self {
        let micros = status.uptime_us.saturating_sub(before.uptime_us);
        let earlier: HashMap<&str, &Peer> = before.peers.iter().map(|peer| (peer.id.as_str(), peer)).collect();
        let new = Peer::default();
        let row = |peer: Peer| {
            let before = earlier.get(peer.id.as_str()).copied().unwrap_or(&new);
            PeerRow::of(peer, before, micros)
        };
        let mut peers: Vec<_> = status.peers.into_iter().map(row).collect();
        peers.sort_by_key(|row| row.peer.rank);
        let begun = status.operations.begun.saturating_sub(before.operations.begun);
        Self {
            identity: status.endpoint,
            uptime_us: status.uptime_us,
            paused_us: status.paused_us,
            totals: status.totals,
            operations: status.operations,
            operations_per_s: begun as f64 * 1e6 / micros.max(1) as f64,
            peers,
        }
    }
}

pub struct Frames {
    survey: Survey,
    peer: Option<String>,
    last: HashMap<String, Status>,
}

impl Frames {
    /// Takes the counters from which the first frame's rates are reckoned.
    pub fn start(survey: Survey, peer: Option<String>) -> Self {
        let mut frames = Self { survey, peer, last: HashMap::new() };
        frames.refresh();
        frames
    }

    pub fn has_endpoints(&self) -> bool {
        !self.last.is_empty()
    }

    pub fn refresh(&mut self) -> Frame {
        let mut frame = Frame { version: VERSION, endpoints: Vec::new(), silent: Vec::new() };
        let mut before = std::mem::take(&mut self.last);
        for reply in self.survey.statuses_with_paths(self.peer.as_deref()) {
            match reply.answer {
                Ok(mut status) => {
                    // In a container the process knows itself by another number.
                    status.endpoint.pid = reply.pid;
                    self.last.insert(status.endpoint.id.clone(), status.clone());
                    let before = before.remove(&status.endpoint.id).unwrap_or_default();
                    frame.endpoints.push(EndpointRow::of(status, &before));
                }
                Err(error) => frame.silent.push(Silent { pid: reply.pid, error: error.to_string() }),
            }
        }
        frame.endpoints.sort_by_key(|row| (row.identity.job.clone(), row.identity.rank));
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_of_the_interval_on_the_endpoints_own_clock() {
        let status = |uptime_us, bytes_sent, bytes_lost| {
            let paths = vec![Path { index: 7, bytes_sent, bytes_lost, ..Path::default() }];
            let peer = Peer { bytes_sent, bytes_lost, bytes_received: 2 * bytes_sent, paths, ..Peer::default() };
            Status { uptime_us, peers: vec![peer], ..Status::default() }
        };
        let row =
            EndpointRow::of(status(7_000_000, 300_000_000, 30_000_000), &status(5_000_000, 50_000_000, 5_000_000));
        let (peer, path) = (&row.peers[0], &row.peers[0].paths[0]);
        assert_eq!((peer.rates.send_gbit, peer.receive_gbit, peer.rates.loss), (1.0, 2.0, 0.1));
        assert_eq!((path.rates.send_gbit, path.rates.loss), (1.0, 0.1));
        assert_eq!(serde_json::to_string(peer).unwrap().matches("\"paths\"").count(), 1);
    }
}
