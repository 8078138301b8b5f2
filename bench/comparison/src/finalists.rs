//! Which variants of a peer run in the rounds, at which sizes, and for how long. One that fails costs only itself.

use std::time::Duration;

use crate::flags::Contender;
use braid_results::{Sample, Series};

use crate::contender::Variant;
use crate::plan::{Kind, Workload};

/// A trial stands in for any larger size at this one, which no cache holds.
pub const LARGEST_TRIAL: u64 = 32 << 20;
/// A job is stopped once it has taken this many times what a trial that worked suggests, and some slack.
pub const PATIENCE: u32 = 2;
/// Room for a round whose flows hash worse than its trial's did, or that backs off after losses.
const ROUND_SLACK: Duration = Duration::from_secs(10);
/// A short trial is noisy, so up to this size, where a job is cheap, its runner-up goes on to the rounds too.
const LARGEST_WITH_RUNNER_UP: u64 = 1 << 20;
/// At larger sizes a variant leads only on the median of this many trials: one may be the luck of where its flows hash.
const TRIALS_TO_WIN: usize = 3;
/// After this many failed jobs an entry is withdrawn.
const MAX_FAILURES: u32 = 2;

/// A trial's share of a round's iterations. On the fabric a round has so few that fewer would time only BBR's start.
pub fn trial_effort(kind: Kind) -> f64 {
    if matches!(kind, Kind::Fabric(_) | Kind::Cloud) { 1.0 } else { 0.25 }
}

/// One variant of one contender. With no sizes it is in reserve.
pub struct Entry {
    pub contender: Contender,
    pub variant: Variant,
    pub workload: Workload,
    /// Absent if it failed or was stopped, and for a contender's only variant.
    pub trial: Option<Trial>,
    pub failures: u32,
    /// The latest round in which it ran; 0 before the first.
    pub last_round: u16,
}

pub struct Trial {
    pub took: Duration,
    pub effort: f64,
    pub series: Vec<Series>,
}

impl Trial {
    /// Counts a further trial at one size. One that was stopped has no time, and is slower than any other.
    pub fn add(&mut self, size: u64, time_us: Option<f64>) {
        let sample = Sample { time_us: time_us.unwrap_or(f64::INFINITY), ..Sample::default() };
        if let Some(series) = self.series.iter_mut().find(|series| series.bytes == size) {
            series.samples.push(sample);
        }
    }
}

impl Entry {
    pub fn new(contender: Contender, variant: Variant, workload: Workload) -> Entry {
        Entry { contender, variant, workload, trial: None, failures: 0, last_round: 0 }
    }

    pub fn is_due_in(&self, round: u16) -> bool {
        self.last_round < round && self.failures < MAX_FAILURES && !self.workload.sizes.is_empty()
    }

    fn is_sound_variant_of(&self, contender: Contender) -> bool {
        self.contender == contender && self.failures == 0
    }

    fn trials_at(&self, size: u64) -> &[Sample] {
        let mut all = self.trial.iter().flat_map(|trial| &trial.series);
        all.find(|series| series.bytes == size.min(LARGEST_TRIAL)).map_or(&[], |series| &series.samples)
    }

    /// The median of its trials, or the better of two, so that one unlucky trial does not put it out.
    fn trial_us(&self, size: u64) -> f64 {
        let mut times: Vec<f64> = self.trials_at(size).iter().map(|sample| sample.time_us).collect();
        times.sort_by(f64::total_cmp);
        times.get(times.len().saturating_sub(1) / 2).copied().unwrap_or(f64::INFINITY)
    }

    /// For one round. A hang is cut short only while another variant can give the figure.
    pub fn limit(&self, entries: &[Entry], longest: Duration) -> Duration {
        let can_stand_in = |other: &Entry| {
            other.is_sound_variant_of(self.contender) && other.trial.is_some() && other.variant != self.variant
        };
        let Some(trial) = self.trial.as_ref().filter(|_| entries.iter().any(can_stand_in)) else { return longest };
        let tried: u64 = trial.series.iter().map(|series| series.bytes).sum();
        let growth = (self.workload.sizes.iter().sum::<u64>() as f64 / tried as f64).max(1.0) / trial.effort;
        longest.min(trial.took.mul_f64(growth) * PATIENCE + ROUND_SLACK)
    }
}

/// A variant that leads on too few trials, by its index, and the size to try it at again.
pub fn unproven_leader(entries: &[Entry], contender: Contender, sizes: &[u64]) -> Option<(usize, u64)> {
    sizes.iter().filter(|&&size| size > LARGEST_WITH_RUNNER_UP).find_map(|&size| {
        let sound = entries.iter().enumerate().filter(|(_, entry)| entry.is_sound_variant_of(contender));
        let (index, leader) = sound.min_by(|(_, a), (_, b)| a.trial_us(size).total_cmp(&b.trial_us(size)))?;
        (1..TRIALS_TO_WIN).contains(&leader.trials_at(size).len()).then_some((index, size.min(LARGEST_TRIAL)))
    })
}

/// Gives each size to the contender's variants that did best in their trials and have not failed. Nobody loses a size,
/// so after a failure the next best runs beside the one that failed. One whose trial was stopped is the last resort.
pub fn promote(entries: &mut [Entry], contender: Contender, sizes: &[u64]) {
    for &size in sizes {
        let sound = entries.iter_mut().filter(|entry| entry.is_sound_variant_of(contender));
        let mut ranked: Vec<_> = sound.map(|entry| (entry.trial_us(size), entry)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let has_runner_up = size <= LARGEST_WITH_RUNNER_UP && ranked.get(1).is_some_and(|(time, _)| time.is_finite());
        for (_, entry) in ranked.into_iter().take(if has_runner_up { 2 } else { 1 }) {
            if let Err(at) = entry.workload.sizes.binary_search(&size) {
                entry.workload.sizes.insert(at, size);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::flags::{Condition, Op};

    use super::*;

    const SIZE: u64 = 4 << 20;
    const LONGEST: Duration = Duration::from_secs(90);

    /// Open MPI's variants after trials of two seconds, which the second won.
    fn after_the_trials() -> [Entry; 2] {
        let mut entries = [("default", 300.0), ("16 sockets", 200.0)].map(|(name, time_us)| {
            let mut variant = Variant::default();
            variant.name.push_str(name);
            let samples = vec![Sample { time_us, ..Sample::default() }];
            let series = vec![Series { bytes: SIZE, samples, ..Series::default() }];
            let workload = Workload { op: Op::Alltoall, world: 4, sizes: Vec::new() };
            let trial = Some(Trial { took: Duration::from_secs(2), effort: trial_effort(Kind::Hosts), series });
            Entry { trial, ..Entry::new(Contender::Mpi, variant, workload) }
        });
        promote(&mut entries, Contender::Mpi, &[SIZE]);
        entries
    }

    /// Answers each call for another trial with the variant's next time, and returns who goes on to the rounds.
    fn winners_after(mut times: [&[Option<f64>]; 2]) -> [bool; 2] {
        let mut entries = after_the_trials();
        entries.iter_mut().for_each(|entry| entry.workload.sizes.clear());
        while let Some((index, size)) = unproven_leader(&entries, Contender::Mpi, &[SIZE]) {
            entries[index].trial.as_mut().unwrap().add(size, *times[index].split_off_first().unwrap());
        }
        assert!(times.iter().all(|unused| unused.is_empty()), "{times:?}");
        promote(&mut entries, Contender::Mpi, &[SIZE]);
        entries.each_ref().map(|entry| entry.is_due_in(1))
    }

    #[test]
    fn one_lucky_trial_does_not_win_and_one_unlucky_repeat_does_not_lose() {
        let steady = [Some(300.0); 2];
        assert_eq!(winners_after([&steady, &[Some(900.0), Some(800.0)]]), [true, false]);
        assert_eq!(winners_after([&steady, &[None, None]]), [true, false]);
        assert_eq!(winners_after([&[], &[None, Some(250.0)]]), [false, true]);
    }

    #[test]
    fn trials_are_not_repeated_beside_a_runner_up_or_when_none_finished() {
        let mut entries = after_the_trials();
        entries[1].trial.as_mut().unwrap().series[0].bytes = LARGEST_WITH_RUNNER_UP;
        assert_eq!(unproven_leader(&entries, Contender::Mpi, &[LARGEST_WITH_RUNNER_UP]), None);
        entries.iter_mut().for_each(|entry| entry.trial = None);
        assert_eq!(unproven_leader(&entries, Contender::Mpi, &[SIZE]), None);
    }

    #[test]
    fn the_next_best_variant_steps_in_during_the_round_in_which_the_winner_fails() {
        let mut entries = after_the_trials();
        let due = |entries: &[Entry; 2], round| entries.each_ref().map(|entry| entry.is_due_in(round));
        assert_eq!(due(&entries, 1), [false, true]);
        (entries[1].last_round, entries[1].failures) = (1, 1);
        promote(&mut entries, Contender::Mpi, &[SIZE]);
        assert_eq!((due(&entries, 1), due(&entries, 2)), ([true, false], [true, true]));
        entries[1].failures = MAX_FAILURES;
        promote(&mut entries, Contender::Mpi, &[SIZE]);
        assert_eq!((due(&entries, 3), &entries[0].workload.sizes[..]), ([true, false], &[SIZE][..]));
    }

    #[test]
    fn a_variant_whose_trial_was_stopped_runs_only_when_every_other_has_failed() {
        let mut entries = after_the_trials();
        entries[0].trial = None;
        entries[1].trial.as_mut().unwrap().series[0].bytes = LARGEST_WITH_RUNNER_UP;
        promote(&mut entries, Contender::Mpi, &[LARGEST_WITH_RUNNER_UP]);
        assert!(!entries[0].is_due_in(1));
        assert_eq!(entries[1].limit(&entries, LONGEST), LONGEST);
        entries[1].failures = 1;
        promote(&mut entries, Contender::Mpi, &[LARGEST_WITH_RUNNER_UP]);
        assert!(entries[0].is_due_in(1));
    }

    #[test]
    fn a_trial_on_the_fabric_is_as_long_as_a_round() {
        let mut entries = after_the_trials();
        entries[1].trial.as_mut().unwrap().effort = trial_effort(Kind::Fabric(Condition::Slow));
        assert_eq!(entries[1].limit(&entries, LONGEST), Duration::from_secs(2) * PATIENCE + ROUND_SLACK);
    }

    #[test]
    fn a_round_is_limited_by_its_trial_only_while_another_variant_can_stand_in() {
        let mut entries = after_the_trials();
        assert_eq!(entries[1].limit(&entries, LONGEST), Duration::from_secs(26));
        entries[1].failures = 1;
        promote(&mut entries, Contender::Mpi, &[SIZE]);
        assert_eq!(entries.each_ref().map(|it| it.limit(&entries, LONGEST)), [LONGEST, Duration::from_secs(26)]);
    }
}
