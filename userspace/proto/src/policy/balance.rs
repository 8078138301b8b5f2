//! Path choice.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Balancing, Feedback, Lane, PathId, Paths, Sample};
use crate::Class;
use crate::tuning::balance::{EXPLORE_EVERY, LATE_PERCENT, PROVEN_MAX, PROVEN_MIN, RETRY_EVERY, RETURNED_MAX};

#[derive(Debug)]
pub(super) struct Balancer {
    balancing: Balancing,
    /// Paths whose last chunk came back no slower than the average. Sending one chunk for each that returns keeps
    /// every link's queue level, and gives a slow link only what it delivers (REPS, Bonato et al.).
    returned: VecDeque<PathId>,
    /// Beside a bad link, these stand in for a returned path: each untried one may cost a chunk on that link.
    proven: VecDeque<PathId>,
    uneven: bool,
    chunks: u32,
    /// The moving average of what acknowledgements spend in queues.
    queued_back: Duration,
}

impl Balancer {
    pub fn new(balancing: Balancing) -> Self {
        Self {
            balancing,
            returned: VecDeque::new(),
            proven: VecDeque::with_capacity(PROVEN_MAX),
            uneven: false,
            chunks: 0,
            queued_back: Duration::ZERO,
        }
    }

    pub fn choose(&mut self, paths: &mut Paths) -> PathId {
        match self.balancing {
            Balancing::Recycle => self.recycle(paths),
            Balancing::P2c => paths.better_of_two(),
            Balancing::Random => paths.random(),
            Balancing::Single => paths.keep_to_first(),
        }
    }

    fn recycle(&mut self, paths: &mut Paths) -> PathId {
        self.chunks = self.chunks.wrapping_add(1);
        let returned = self.returned.pop_front().filter(|&path| paths.is_usable(path));
        if self.uneven
            && self.chunks.is_multiple_of(RETRY_EVERY)
            && let Some(suspect) = paths.suspect()
        {
            return suspect;
        }
        if self.chunks.is_multiple_of(if self.uneven { 2 * EXPLORE_EVERY } else { EXPLORE_EVERY }) {
            return paths.better_of_two();
        }
        returned.or_else(|| self.next_proven(paths)).unwrap_or_else(|| paths.idle())
    }

    fn next_proven(&mut self, paths: &Paths) -> Option<PathId> {
        if !self.uneven {
            return None;
        }
        self.proven.retain(|&path| paths.is_sound(path));
        // Those of the other link stay, for its next message.
        let mut usable = (0..self.proven.len()).filter(|&at| paths.is_usable(self.proven[at]));
        let oldest = usable.next().filter(|_| usable.count() + 1 >= PROVEN_MIN)?;
        self.proven.remove(oldest).inspect(|&path| self.proven.push_back(path))
    }

    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        if self.balancing != Balancing::Recycle {
            return;
        }
        self.uneven = lane.uneven;
        let back = feedback.samples.iter().fold(self.queued_back, |back, it| back - back / 8 + it.queued_back / 8);
        self.queued_back = back;
        let is_fast = |it: &Sample| match lane.class {
            // Beside a bad link, a path that is a little late is a better bet than another draw.
            _ if lane.uneven => it.rtt <= lane.smoothed_rtt + lane.smoothed_rtt / 2,
            // These queue so little that a chunk or two ahead already makes a path late.
            Class::Background | Class::Low => it.rtt <= lane.smoothed_rtt + lane.smoothed_rtt / 4,
            // The acknowledgement took a path of its own, which says nothing of this one.
            _ => 100 * (it.delay() + back) <= LATE_PERCENT * lane.smoothed_rtt,
        };
        let timed = feedback.samples.iter().filter(|sample| sample.data && !sample.noisy && is_fast(sample));
        for path in timed.map(|sample| sample.path).chain(feedback.kept_up.iter().copied()) {
            if self.returned.len() == RETURNED_MAX {
                self.returned.pop_front();
            }
            self.returned.push_back(path);
            if lane.uneven && !self.proven.contains(&path) {
                if self.proven.len() == PROVEN_MAX {
                    self.proven.pop_front();
                }
                self.proven.push_back(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beside_a_bad_link_each_message_keeps_to_its_own_links_paths_and_bulk_to_its_proven_ones() {
        let mut paths = Paths::new(256, true, 1);
        paths.keep_for_bulk(1);
        let mut balancer = Balancer::new(Balancing::Recycle);
        balancer.uneven = true;
        balancer.proven.extend((1..40).step_by(2).map(PathId));
        for is_bulk in [false, true].repeat(25) {
            paths.prepare_for(is_bulk);
            let path = balancer.choose(&mut paths);
            assert!(paths.is_usable(path) && (!is_bulk || path.0 < 40), "{path:?}");
        }
    }
}
