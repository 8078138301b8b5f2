//! Finds a job's iteration in samples of its endpoint's counters.
//!
//! An iteration may hold many bursts, as DDP's buckets are, and contention stretches them all. What it does not change
//! is the bytes. So iterations are cut at the longest kind of gap that leaves the same bytes between all recent cuts.

use std::collections::VecDeque;
use std::time::Duration;

use crate::message::Iteration;
use crate::tuning::iteration::{
    AGREEING, AVERAGE_AFTER, IDLE_AFTER, MARK_INTERVAL, MARKS_MAX, SHORTEST_GAP, SUMMED, THRESHOLD_STEP, TOLERANCE,
};

/// The counters at one moment. All are totals since the endpoint opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub at: Duration,
    pub busy: Duration,
    pub bytes: u64,
    pub bursts: u64,
}

#[derive(Clone, Copy)]
struct Mark {
    /// The last sample before traffic went on.
    before: Sample,
    gap: Duration,
}

#[derive(Default)]
pub(crate) struct IterationEstimator {
    marks: VecDeque<Mark>,
    latest: Sample,
    active_at: Option<Duration>,
    /// The last iteration that was found, and when.
    found: Option<(Iteration, Duration)>,
}

impl IterationEstimator {
    pub fn record(&mut self, sample: Sample) {
        // An engine that has stopped gives zeros.
        let sample = if sample.bytes < self.latest.bytes { Sample { at: sample.at, ..self.latest } } else { sample };
        let before = std::mem::replace(&mut self.latest, sample);
        if sample.busy == before.busy && sample.bytes == before.bytes {
            return;
        }
        let gap = self.active_at.replace(sample.at).map_or(Duration::ZERO, |at| before.at - at);
        // The last sample with traffic and this one are idle for part of their time too.
        let gap = if gap.is_zero() { gap } else { gap + (sample.at - before.at).min(SHORTEST_GAP) };
        if gap >= SHORTEST_GAP || self.marks.back().is_none_or(|last| before.at - last.before.at >= MARK_INTERVAL) {
            if self.marks.len() == MARKS_MAX {
                self.marks.pop_front();
            }
            self.marks.push_back(Mark { before, gap });
        }
    }

    /// How long ago anything was sent.
    pub fn silence(&self) -> Duration {
        self.latest.at - self.active_at.unwrap_or_default()
    }

    pub fn iteration(&mut self) -> Option<Iteration> {
        let recent_gap = self.marks.iter().rev().take(MARKS_MAX / 4).map(|mark| mark.gap).max()?;
        if self.silence() > IDLE_AFTER.max(2 * recent_gap) {
            return None;
        }
        let (now, longest) = (self.latest.at, self.marks.iter().map(|mark| mark.gap).max()?);
        let thresholds = std::iter::successors(Some(longest), |gap| Some(gap.mul_f64(THRESHOLD_STEP))).skip(1);
        let mut thresholds = thresholds.take_while(|gap| *gap >= SHORTEST_GAP.mul_f64(THRESHOLD_STEP));
        if let Some(iteration) = thresholds.find_map(|gap| self.cut_at(gap.max(SHORTEST_GAP))) {
            self.found = Some((iteration, now));
        }
        let is_fresh = |(found, at): &(Iteration, Duration)| {
            (now - *at).as_secs_f64() <= AVERAGE_AFTER.as_secs_f64().max(found.period * (AGREEING + 2) as f64)
        };
        let found = self.found.filter(is_fresh).map(|(iteration, _)| iteration);
        found.or_else(|| self.averages()).filter(Iteration::is_sane)
    }

    fn cut_at(&self, gap: Duration) -> Option<Iteration> {
        let cuts = self.marks.iter().rev().filter(|mark| mark.gap >= gap).take(SUMMED + 1);
        let cuts: Vec<Sample> = cuts.map(|mark| mark.before).collect();
        let spans: Vec<Iteration> = cuts.windows(2).map(|pair| between(pair[1], pair[0], 1)).collect();
        let bytes = median(spans.get(..AGREEING)?.iter().map(|span| span.bytes));
        let agrees = |span: &&Iteration| (span.bytes - bytes).abs() <= TOLERANCE * bytes;
        let spans: Vec<&Iteration> = spans.iter().take_while(agrees).collect();
        let is_overdue = (self.latest.bytes - cuts[0].bytes) as f64 > (1.0 + TOLERANCE) * bytes;
        (spans.len() >= AGREEING && !is_overdue).then(|| Iteration {
            period: median(spans.iter().map(|span| span.period)),
            idle: median(spans.iter().map(|span| span.idle)),
            quickest: spans.iter().map(|span| span.quickest).fold(f64::INFINITY, f64::min),
            bytes: median(spans.iter().map(|span| span.bytes)),
        })
    }

    /// For traffic that is irregular, never pauses, or iterates faster than it is sampled: each burst is an iteration.
    /// The ratio of idle time to bytes, which decides the intensity, is right all the same.
    fn averages(&self) -> Option<Iteration> {
        let first = self.marks[self.marks.len().saturating_sub(MARKS_MAX / 4)].before;
        let bursts = (self.latest.bursts - first.bursts).max(1);
        (self.active_at? - first.at >= AVERAGE_AFTER).then(|| between(first, self.latest, bursts))
    }
}

fn between(start: Sample, end: Sample, iterations: u64) -> Iteration {
    let (period, count) = (end.at - start.at, iterations as f64);
    let busy = end.busy.saturating_sub(start.busy).min(period);
    Iteration {
        period: period.as_secs_f64() / count,
        idle: (period - busy).as_secs_f64() / count,
        quickest: busy.as_secs_f64() / count,
        bytes: (end.bytes - start.bytes) as f64 / count,
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An endpoint on a virtual clock, sampled every 10 ms.
    #[derive(Default)]
    struct Sender {
        estimator: IterationEstimator,
        now: Sample,
    }

    impl Sender {
        fn run(&mut self, idle_ms: u64, busy_ms: u64, bytes: u64) {
            for ms in 0..idle_ms + busy_ms {
                self.now.at += Duration::from_millis(1);
                if ms >= idle_ms {
                    self.now.busy += Duration::from_millis(1);
                    self.now.bytes += bytes / busy_ms;
                    self.now.bursts += u64::from(ms == idle_ms && idle_ms >= 10);
                }
                if self.now.at.as_millis().is_multiple_of(10) {
                    self.estimator.record(self.now);
                }
            }
        }

        #[track_caller]
        fn assert_measures(&mut self, idle: f64, bytes: f64) -> Iteration {
            let found = self.estimator.iteration().unwrap();
            assert!((found.idle / idle - 1.0).abs() < 0.1 && (found.bytes / bytes - 1.0).abs() < 0.05, "{found:?}");
            found
        }
    }

    #[test]
    fn contention_changes_the_period_and_nothing_that_a_plan_rests_on() {
        let (mut sender, mut rng) = (Sender::default(), fastrand::Rng::with_seed(1));
        for round in 0..200 {
            sender.run(rng.u64(190..210), if round % 5 == 0 { 100 } else { rng.u64(100..900) }, 8_000_000);
            if round >= 6 {
                assert!((sender.assert_measures(0.2, 8e6).quickest - 0.1).abs() < 0.001);
            }
        }
    }

    #[test]
    fn the_buckets_of_one_step_are_one_iteration_even_after_a_slow_start() {
        let mut sender = Sender::default();
        [(9000, 5000), (4000, 90_000), (7000, 100)].into_iter().for_each(|(idle, bytes)| sender.run(idle, 10, bytes));
        for _ in 0..5 {
            [300, 40, 40, 40].into_iter().for_each(|idle| sender.run(idle, 30, 3_000_000));
        }
        assert!((sender.assert_measures(0.42, 12e6).period - 0.54).abs() < 0.011);
    }

    #[test]
    fn one_checkpoint_changes_nothing_and_a_new_period_is_followed() {
        let mut sender = Sender::default();
        (0..20).for_each(|_| sender.run(200, 100, 1_000_000));
        sender.assert_measures(0.2, 1e6);
        sender.run(500, 800, 9_000_000);
        for _ in 0..6 {
            sender.assert_measures(0.2, 1e6);
            sender.run(200, 100, 1_000_000);
        }
        (0..20).for_each(|_| sender.run(60, 200, 5_000_000));
        sender.assert_measures(0.06, 5e6);
    }

    #[test]
    fn the_zeros_of_a_stopped_engine_are_silence() {
        let mut sender = Sender::default();
        (0..20).for_each(|_| sender.run(200, 100, 1_000_000));
        sender.now = Sample { at: sender.now.at, ..Sample::default() };
        sender.run(100, 0, 0);
        sender.assert_measures(0.2, 1e6);
        sender.run(11_000, 0, 0);
        assert_eq!(sender.estimator.iteration(), None);
    }

    #[test]
    fn traffic_that_never_pauses_has_no_idle_time_and_silence_has_no_iteration() {
        let mut sender = Sender::default();
        sender.run(0, 1000, 1_000_000);
        assert_eq!(sender.estimator.iteration(), None);
        sender.run(0, 4000, 4_000_000);
        let found = sender.estimator.iteration().unwrap();
        assert_eq!((found.idle, found.bytes / found.quickest), (0.0, 1e6));
        sender.run(11_000, 0, 0);
        assert_eq!(sender.estimator.iteration(), None);
    }

    #[test]
    fn iterations_faster_than_the_sampling_keep_their_ratio_of_idle_time_to_bytes() {
        let mut sender = Sender::default();
        (0..1000).for_each(|_| sender.run(4, 2, 50_000));
        let found = sender.estimator.iteration().unwrap();
        assert!((found.idle / found.bytes / (0.004 / 5e4) - 1.0).abs() < 0.02, "{found:?}");
    }
}
