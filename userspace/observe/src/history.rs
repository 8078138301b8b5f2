//! The peers' and paths' counters over time, in bounded memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::record::{PathHistory, PathUse, PeerSample, Sample};
use crate::stats::{PathStats, PeerStats};
use crate::status::micros;
use crate::tuning::history::{FOLLOWED_IDLE, FOLLOWED_PEERS, PEER_SAMPLES, PROBING_BYTES, SAMPLES, USES};

#[derive(Default)]
pub(crate) struct History {
    samples: VecDeque<Sample>,
    peer_samples: usize,
    sampled_at: Duration,
    /// Each peer's bytes sent, received and lost at the last sample.
    totals: Vec<[u64; 3]>,
    followed: BTreeMap<usize, Followed>,
}

struct Followed {
    used_at: Duration,
    trails: BTreeMap<usize, Trail>,
}

#[derive(Default)]
struct Trail {
    sent: u64,
    lost: u64,
    rtt: Option<Duration>,
    /// Data has left and no round trip was measured since. Other round trips are of packets too small to say much.
    awaits_rtt: bool,
    uses: VecDeque<PathUse>,
}

impl Trail {
    fn update(&mut self, now: Duration, path: &PathStats) {
        let narrow = |amount: u64| u32::try_from(amount).unwrap_or(u32::MAX);
        let sent = narrow(path.bytes_sent.saturating_sub(self.sent));
        let lost = narrow(path.bytes_lost.saturating_sub(self.lost));
        self.awaits_rtt |= sent > 0;
        let rtt = path.rtt.filter(|_| path.rtt != self.rtt && std::mem::take(&mut self.awaits_rtt));
        (self.sent, self.lost, self.rtt) = (path.bytes_sent, path.bytes_lost, path.rtt);
        if sent > 0 || lost > 0 || rtt.is_some() {
            if self.uses.len() == USES {
                self.uses.pop_front();
            }
            let rtt_us = narrow(rtt.map_or(0, micros));
            self.uses.push_back(PathUse { second: narrow(now.as_secs()), rtt_us, sent, lost });
        }
    }
}

impl History {
    /// `paused` and `starved` are since the last call; `worked` says that operations began. A peer keeps its place in
    /// `peers`. Returns whether the endpoint was busy.
    pub fn sample(
        &mut self,
        now: Duration,
        peers: &[PeerStats],
        [paused, starved]: [Duration; 2],
        worked: bool,
    ) -> bool {
        self.totals.resize(self.totals.len().max(peers.len()), [0; 3]);
        let mut moved = Vec::new();
        for (index, peer) in peers.iter().enumerate() {
            let totals = [peer.bytes_sent, peer.bytes_received, peer.bytes_lost];
            let before = std::mem::replace(&mut self.totals[index], totals);
            let [sent, received, lost] = std::array::from_fn(|at| totals[at].saturating_sub(before[at]));
            if totals != before {
                moved.push(PeerSample { peer: index, sent, received, lost, rtt_us: micros(peer.rtt) });
            }
            self.follow(now, index, peer, sent);
        }
        let begin = std::mem::replace(&mut self.sampled_at, now);
        let busy = worked || moved.iter().any(|peer| peer.received > 0 || peer.sent > PROBING_BYTES);
        if worked || !moved.is_empty() || paused > now.saturating_sub(begin) / 2 {
            moved.truncate(PEER_SAMPLES);
            self.peer_samples += moved.len();
            let [begin_us, end_us, paused_us, starved_us] = [begin, now, paused, starved].map(micros);
            self.samples.push_back(Sample { begin_us, end_us, paused_us, starved_us, peers: moved });
        }
        while self.samples.len() > SAMPLES || self.peer_samples > PEER_SAMPLES {
            self.peer_samples -= self.samples.pop_front().map_or(0, |oldest| oldest.peers.len());
        }
        busy
    }

    fn follow(&mut self, now: Duration, index: usize, peer: &PeerStats, sent: u64) {
        // TCP hides a path's loss, and a chunk's round trip cannot be compared with a datagram's.
        let used = peer.paths.iter().enumerate().filter(|(_, path)| path.bytes_sent > 0 && !path.is_tcp);
        if sent > 0 && !self.followed.contains_key(&index) && used.clone().next().is_some() && self.make_room(now) {
            // What it sent before this sample belongs to no use.
            let resume = |(at, path): (usize, &PathStats)| {
                (at, Trail { sent: path.bytes_sent, lost: path.bytes_lost, rtt: path.rtt, ..Trail::default() })
            };
            let trails = used.clone().filter(|_| peer.bytes_sent > sent).map(resume).collect();
            self.followed.insert(index, Followed { used_at: now, trails });
        }
        // The engine forgets an ended peer's paths when another peer comes.
        if peer.paths.is_empty() {
            self.followed.remove(&index);
        }
        if let Some(followed) = self.followed.get_mut(&index) {
            followed.used_at = if sent > 0 { now } else { followed.used_at };
            used.for_each(|(at, path)| followed.trails.entry(at).or_default().update(now, path));
        }
    }

    fn make_room(&mut self, now: Duration) -> bool {
        if self.followed.len() == FOLLOWED_PEERS {
            self.followed.retain(|_, followed| now.saturating_sub(followed.used_at) < FOLLOWED_IDLE);
        }
        self.followed.len() < FOLLOWED_PEERS
    }

    pub fn follows(&self, peer: usize) -> bool {
        self.followed.contains_key(&peer)
    }

    pub fn export(&self) -> (Vec<Sample>, Vec<PathHistory>) {
        let histories = self.followed.iter().flat_map(|(&peer, followed)| {
            followed.trails.iter().map(move |(&path, trail)| PathHistory {
                peer,
                path,
                uses: trail.uses.clone().into(),
            })
        });
        (self.samples.clone().into(), histories.collect())
    }
}
