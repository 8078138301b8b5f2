//! What is known of each path: its delay, its health and where it lands.

use std::collections::VecDeque;
use std::time::Duration;

use crate::ids::PacketNumber;
use crate::tuning::paths::{
    MISSES_TO_SCOUT, OUTLIERS_ALLOWED, PACKETS_PER_PROBE, PROBE_INTERVAL_MAX, REDRAWS, SCOUTS_AT_ONCE, SLOW,
    STEERED_MIN, STEERED_MIN_FOR_SMALL, STEERED_WHILE_SCOUTING, SUSPECTS, UNEVEN_PACKETS, VERY_SLOW,
};
use crate::{Instant, PathId, PathReport, PathState};

#[derive(Clone, Copy, Debug, Default)]
struct Path {
    rtt_nanos: u32,
    /// By what share its round trip exceeded the typical one of that time. Unlike a delay, this outlasts a change of load.
    slowness: f32,
    /// What is left of its [`OUTLIERS_ALLOWED`].
    outliers_left: u8,
    usable: bool,
    /// The kernel sends it, to the peer's plain port, and it is kept for bulk.
    by_kernel: bool,
    misses_xdp: bool,
    /// An acknowledgement has said where it lands.
    located: bool,
    quarantined: bool,
    /// Outside the set that a scheduler chose.
    excluded: bool,
    /// Probes sent in this quarantine.
    probes: u8,
    /// Quarantines since the path last delivered a datagram as large as the one it lost.
    relapses: u8,
    lost_datagram: u16,
    /// One more than the largest number that was delivered, and than the one whose loss began the quarantine.
    delivered_end: u64,
    lost_end: u64,
    /// Likewise of the last packet of data that was sent.
    data_end: u64,
    probe_at: Instant,
    bytes_sent: u64,
    bytes_lost: u64,
}

impl Path {
    fn is_unlocated(&self) -> bool {
        !self.located && !self.by_kernel
    }
}

/// The paths of one lane, for a policy to choose from.
#[derive(Debug)]
pub struct Paths {
    paths: Vec<Path>,
    /// The ordinary ones, and those kept for bulk.
    usable: [Vec<PathId>; 2],
    /// The last chunk was of a large message. Signals go as it did, since that is where paths are best known.
    is_in_bulk: bool,
    quarantine: VecDeque<PathId>,
    pub(crate) prefers_steered: bool,
    /// The policy keeps to one path, so no second copies go on the others.
    pub(crate) is_single: bool,
    packets_since_probe: u32,
    uneven_for: u32,
    /// The path to scout next, while any is left.
    scout: Option<u8>,
    rng: fastrand::Rng,
}

impl Paths {
    /// The paths worth sending the next chunk on: not quarantined, of the link that suits its message, and reaching the
    /// peer's AF_XDP socket if enough do. Never empty.
    pub fn usable(&self) -> &[PathId] {
        &self.usable[usize::from(self.offers_kernel())]
    }

    #[inline]
    fn offers_kernel(&self) -> bool {
        self.usable[0].is_empty() || (self.is_in_bulk && !self.usable[1].is_empty())
    }

    /// Whether `path` is among [`Paths::usable`].
    pub fn is_usable(&self, path: PathId) -> bool {
        self.paths.get(path.index()).is_some_and(|path| path.usable && path.by_kernel == self.offers_kernel())
    }

    /// The path's latest round trip, if it has been tried.
    pub fn rtt(&self, path: PathId) -> Option<Duration> {
        self.paths
            .get(path.index())
            .filter(|path| path.rtt_nanos > 0)
            .map(|path| Duration::from_nanos(path.rtt_nanos.into()))
    }

    /// A usable path, from the lane's seeded generator, so that a simulation repeats.
    pub fn random(&mut self) -> PathId {
        let index = self.rng.usize(..self.usable().len());
        self.usable()[index]
    }

    pub(crate) fn new(count: usize, prefers_steered: bool, seed: u64) -> Self {
        let mut paths = Self {
            paths: vec![Path::default(); count],
            usable: Default::default(),
            is_in_bulk: false,
            quarantine: VecDeque::new(),
            prefers_steered,
            is_single: false,
            packets_since_probe: 0,
            uneven_for: 0,
            scout: None,
            rng: fastrand::Rng::with_seed(seed),
        };
        paths.select_usable();
        paths
    }

    /// Forgets everything, for paths that now lead another way.
    pub(crate) fn replace(&mut self, count: usize, prefers_steered: bool) {
        *self = Self::new(count, prefers_steered, self.rng.u64(..));
    }

    /// Keeps every other path of each of so many NICs for bulk. With 0, none.
    pub(crate) fn keep_for_bulk(&mut self, nics: usize) {
        for (index, path) in self.paths.iter_mut().enumerate() {
            path.by_kernel = index.checked_div(nics).is_some_and(|on_its_nic| on_its_nic % 2 == 1);
        }
        self.select_usable();
    }

    #[inline]
    pub(crate) fn prepare_for(&mut self, is_bulk: bool) {
        self.is_in_bulk = is_bulk;
    }

    /// Whether that packet or a later one has been delivered on the path.
    pub(crate) fn has_passed(&self, id: PathId, number: PacketNumber) -> bool {
        self.paths.get(id.index()).is_some_and(|path| path.delivered_end > number.0)
    }

    pub(crate) fn better_of_two(&mut self) -> PathId {
        let (first, second) = (self.random(), self.random());
        if self.paths[second.index()].slowness < self.paths[first.index()].slowness { second } else { first }
    }

    /// As [`Self::better_of_two`], but seldom a slow path.
    pub(crate) fn not_slow(&mut self) -> PathId {
        for _ in 0..REDRAWS {
            let path = self.better_of_two();
            if self.paths[path.index()].slowness <= SLOW {
                return path;
            }
        }
        self.better_of_two()
    }

    /// As [`Self::not_slow`], but seldom a path with data on its way. A path's delay is known only once that has come through,
    /// so without this a link whose queue has begun to grow goes on drawing chunks for as long as that queue takes.
    pub(crate) fn idle(&mut self) -> PathId {
        for _ in 0..REDRAWS {
            let id = self.not_slow();
            if self.paths[id.index()].delivered_end >= self.paths[id.index()].data_end {
                return id;
            }
        }
        self.not_slow()
    }

    pub(crate) fn on_data_sent(&mut self, id: PathId, end: u64, bytes: u64) {
        if let Some(path) = self.paths.get_mut(id.index()) {
            (path.data_end, path.bytes_sent) = (end, path.bytes_sent + bytes);
        }
    }

    pub(crate) fn keep_to_first(&mut self) -> PathId {
        self.is_single = true;
        PathId(0)
    }

    /// Whether some path has lately been far slower than the rest.
    pub(crate) fn are_uneven(&self) -> bool {
        self.uneven_for > 0
    }

    pub(crate) fn is_sound(&self, id: PathId) -> bool {
        self.paths.get(id.index()).is_some_and(|path| path.usable && path.slowness <= SLOW)
    }

    /// One of the first few paths that were far slower than the rest.
    pub(crate) fn suspect(&mut self) -> Option<PathId> {
        let count = self.rng.usize(1..=SUSPECTS);
        self.usable().iter().filter(|id| self.paths[id.index()].slowness > VERY_SLOW).take(count).last().copied()
    }

    /// A good path that is not `avoided`, if there is any other.
    pub(crate) fn other_than(&mut self, avoided: PathId) -> PathId {
        let path = self.better_of_two();
        let mut candidates = [&path].into_iter().chain(self.usable()).chain(self.usable.iter().flatten());
        *candidates.find(|&&other| other != avoided).unwrap_or(&path)
    }

    /// Any path at all: when nothing is answered, what is known of health may be stale.
    pub(crate) fn any(&mut self) -> PathId {
        PathId(self.rng.usize(..self.paths.len()) as u8)
    }

    /// Keeps a policy's choice within the pool.
    pub(crate) fn bounded(&self, path: PathId) -> PathId {
        PathId((path.index() % self.paths.len()) as u8)
    }

    pub(crate) fn limit(&mut self, count: usize) {
        if count < self.paths.len() {
            self.paths.truncate(count);
            self.paths.shrink_to_fit();
            self.quarantine.retain(|path| path.index() < count);
            self.select_usable();
        }
    }

    /// Keeps to the allowed paths while any of them is healthy.
    pub(crate) fn restrict(&mut self, is_allowed: impl Fn(PathId) -> bool) {
        self.paths.iter_mut().enumerate().for_each(|(index, path)| path.excluded = !is_allowed(PathId(index as u8)));
        self.select_usable();
    }

    fn select_usable(&mut self) {
        let restricted = self.paths.iter().any(|path| !path.quarantined && !path.excluded);
        let is_barred = |path: &Path| path.quarantined || (restricted && path.excluded);
        let count = |is: fn(&Path) -> bool| self.paths.iter().filter(|path| !is_barred(path) && is(path)).count();
        let (healthy, for_bulk) = (count(|path| !path.by_kernel), count(|path| path.by_kernel));
        let (misses, unlocated) = (count(|path| path.misses_xdp), count(Path::is_unlocated));
        let scouting = misses >= MISSES_TO_SCOUT && unlocated > 0;
        self.scout = scouting.then(|| self.scout.unwrap_or(0));
        let mut stand_ins = match scouting {
            true => STEERED_WHILE_SCOUTING.saturating_sub(healthy - misses - unlocated),
            false if for_bulk > 0 => STEERED_MIN_FOR_SMALL.saturating_sub(healthy - misses),
            false => STEERED_MIN.saturating_sub(healthy - misses),
        };
        self.usable.iter_mut().for_each(Vec::clear);
        for (index, path) in self.paths.iter_mut().enumerate() {
            let is_stand_in = path.misses_xdp || (scouting && path.is_unlocated());
            path.usable = healthy + for_bulk == 0 || !(is_barred(path) || (is_stand_in && stand_ins == 0));
            stand_ins = stand_ins.saturating_sub((path.usable && is_stand_in).into());
            if path.usable {
                self.usable[usize::from(path.by_kernel)].push(PathId(index as u8));
            }
        }
    }

    pub(crate) fn on_sample(&mut self, id: PathId, rtt: Option<Duration>, typical: Duration, steered: bool) {
        if let Some(rtt) = rtt {
            self.set_rtt(id, rtt, typical);
        }
        let Some(path) = self.paths.get_mut(id.index()) else { return };
        if self.prefers_steered && !path.by_kernel && (path.misses_xdp == steered || !path.located) {
            (path.misses_xdp, path.located) = (!steered, true);
            self.select_usable();
        }
    }

    pub(crate) fn set_rtt(&mut self, id: PathId, rtt: Duration, typical: Duration) {
        if let Some(path) = self.paths.get_mut(id.index()) {
            path.rtt_nanos = u32::try_from(rtt.as_nanos()).unwrap_or(u32::MAX).max(1);
            path.slowness = rtt.div_duration_f32(typical) - 1.0;
            if path.slowness <= 0.0 {
                path.outliers_left = OUTLIERS_ALLOWED;
            } else if path.slowness > VERY_SLOW {
                self.uneven_for = if path.outliers_left > 0 { 0 } else { UNEVEN_PACKETS };
                path.outliers_left = path.outliers_left.saturating_sub(1);
            }
        }
    }

    pub(crate) fn on_kept_up(&mut self, id: PathId) {
        if let Some(path) = self.paths.get_mut(id.index()) {
            path.slowness = 0.0;
        }
    }

    pub(crate) fn count_lost(&mut self, id: PathId, lost: u64) {
        if let Some(path) = self.paths.get_mut(id.index()) {
            path.bytes_lost += lost;
        }
    }

    pub(crate) fn report(&self) -> Vec<PathReport> {
        let report = |(index, path): (usize, &Path)| {
            let rtt = self.rtt(PathId(index as u8));
            let state = match path {
                Path { quarantined: true, .. } => PathState::Quarantined,
                Path { misses_xdp: true, .. } => PathState::MissesXdp,
                _ if rtt.is_none() => PathState::Untried,
                _ => PathState::Usable,
            };
            PathReport { state, rtt, bytes_sent: path.bytes_sent, bytes_lost: path.bytes_lost }
        };
        self.paths.iter().enumerate().map(report).collect()
    }

    pub(crate) fn has_delivered_after(&self, id: PathId, number: PacketNumber) -> bool {
        self.paths.get(id.index()).is_some_and(|path| path.delivered_end > number.0 + 1)
    }

    /// `largest` is the largest datagram that the lane now sends.
    #[inline]
    pub(crate) fn on_delivered(&mut self, id: PathId, number: PacketNumber, datagram: u16, largest: u16) {
        let Some(path) = self.paths.get_mut(id.index()) else { return };
        path.delivered_end = path.delivered_end.max(number.0 + 1);
        if datagram >= path.lost_datagram.min(largest) {
            path.relapses = 0;
        }
        // A path that relapses may pass small packets and drop large ones, so only a large one clears it.
        if path.quarantined && path.delivered_end >= path.lost_end && path.relapses < 2 {
            path.quarantined = false;
            self.quarantine.retain(|&other| other != id);
            self.select_usable();
        }
    }

    /// One loss is enough unless the path has delivered since: a probe brings an innocent path back in a round trip.
    pub(crate) fn on_lost(&mut self, now: Instant, id: PathId, number: PacketNumber, datagram: u16) {
        let Some(path) = self.paths.get_mut(id.index()) else { return };
        if path.quarantined || path.delivered_end > number.0 {
            return;
        }
        path.quarantined = true;
        // Where quick paths lose packets too, long round trips come of the bursts that follow a loss, not of a bad link.
        if path.rtt_nanos > 0 && path.slowness <= SLOW {
            self.uneven_for = 0;
        }
        path.relapses = path.relapses.saturating_add(1);
        (path.probes, path.probe_at, path.lost_end, path.lost_datagram) = (0, now, number.0 + 1, datagram);
        self.quarantine.push_front(id);
        self.select_usable();
    }

    pub(crate) fn on_data_packets(&mut self, count: u32) {
        self.packets_since_probe = self.packets_since_probe.saturating_add(count);
        self.uneven_for = self.uneven_for.saturating_sub(count);
    }

    /// A quarantined path that is due a probe, and the datagram size to probe it with (0 for any).
    pub(crate) fn next_probe(&mut self, now: Instant, timeout: impl FnOnce() -> Duration) -> Option<(PathId, u16)> {
        self.next_quarantined(now, timeout).or_else(|| Some((self.next_scout()?, 0)))
    }

    /// Each data packet earns one scout.
    fn next_scout(&mut self) -> Option<PathId> {
        let (from, count) = (usize::from(self.scout?), self.paths.len());
        self.packets_since_probe = self.packets_since_probe.min(SCOUTS_AT_ONCE).checked_sub(1)?;
        let is_unknown = |&index: &usize| self.paths[index].is_unlocated() && !self.paths[index].quarantined;
        let index = (from..from + count).map(|index| index % count).find(is_unknown)?;
        self.scout = Some((index as u8).wrapping_add(1));
        Some(PathId(index as u8))
    }

    fn next_quarantined(&mut self, now: Instant, timeout: impl FnOnce() -> Duration) -> Option<(PathId, u16)> {
        if self.packets_since_probe < PACKETS_PER_PROBE {
            return None;
        }
        let id = self.quarantine.pop_front()?;
        self.quarantine.push_back(id);
        let path = &mut self.paths[id.index()];
        if path.probe_at > now {
            return None;
        }
        path.probe_at = now + timeout().saturating_mul(1 << (2 * path.probes.min(8))).min(PROBE_INTERVAL_MAX);
        path.probes = path.probes.saturating_add(1);
        self.packets_since_probe = 0;
        Some((id, if path.relapses < 2 { 0 } else { path.lost_datagram }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steered_paths_are_found_by_bare_packets_and_not_by_chunks() {
        let mut paths = Paths::new(256, true, 1);
        let mut missed_chunks = 0;
        for _ in 0..100 {
            let mut sent = vec![paths.random()];
            missed_chunks += usize::from(sent[0].0 % 4 != 0);
            paths.on_data_packets(10);
            sent.extend(std::iter::from_fn(|| Some(paths.next_probe(Instant::default(), Duration::default)?.0)));
            sent.into_iter().for_each(|path| paths.on_sample(path, None, Duration::ZERO, path.0 % 4 == 0));
        }
        assert!(missed_chunks <= 6 && paths.usable().len() == 64 && paths.scout.is_none(), "{missed_chunks}");
    }

    #[test]
    fn a_lane_is_uneven_for_a_path_that_stays_slow_and_not_for_one_that_was_quick() {
        let mut paths = Paths::new(2, false, 1);
        let uneven_after = |(path, millis)| {
            paths.set_rtt(PathId(path), Duration::from_millis(millis), Duration::from_millis(10));
            paths.are_uneven()
        };
        let trips = [(0, 9), (1, 40), (0, 40), (0, 40), (0, 40)];
        assert_eq!(trips.map(uneven_after), [false, true, false, false, true]);
    }

    #[test]
    fn bulk_has_the_kernels_paths_of_every_nic_and_small_messages_those_that_reach_the_queue() {
        let usable = |paths: &mut Paths, is_bulk| {
            paths.prepare_for(is_bulk);
            paths.usable().iter().map(|path| path.0).collect::<Vec<_>>()
        };
        let mut paths = Paths::new(256, true, 1);
        paths.keep_for_bulk(1);
        (0..=255).for_each(|path| paths.on_sample(PathId(path), None, Duration::ZERO, path % 16 == 0));
        assert!(usable(&mut paths, true).into_iter().eq((1..=255).step_by(2)));
        assert!(usable(&mut paths, false).into_iter().eq((0..=255).step_by(16)));
        assert!(paths.is_usable(PathId(16)) && !paths.is_usable(PathId(17)));

        let mut paths = Paths::new(6, true, 1);
        paths.keep_for_bulk(3);
        assert_eq!([false, true].map(|is_bulk| usable(&mut paths, is_bulk)), [[0, 1, 2], [3, 4, 5]]);
        (0..3).for_each(|path| paths.on_lost(Instant::default(), PathId(path), PacketNumber(1), 100));
        assert_eq!(usable(&mut paths, false), [3, 4, 5]);
        paths.restrict(|path| path.0 == 4);
        assert_eq!(usable(&mut paths, true), [4]);
    }

    #[test]
    fn with_many_queues_every_steered_path_is_used_and_few_others() {
        for (queues, others) in [(4, 0), (8, 0), (10, 6), (64, 28)] {
            let mut paths = Paths::new(256, true, 1);
            (0..=255).for_each(|path| paths.on_sample(PathId(path), None, Duration::ZERO, path % queues == 0));
            let steered = paths.usable().iter().filter(|path| path.0 % queues == 0).count();
            assert_eq!((steered, paths.usable().len() - steered), (256usize.div_ceil(queues.into()), others));
        }
    }
}
