use super::*;
use crate::model::{Fabric, Flow, Job, LinkId};

fn demands(links: usize, jobs: &[Job]) -> Vec<Demand> {
    Demand::all_sprayed(&Fabric { capacities: vec![1.0; links] }, jobs)
}

fn always_sending(links: &[u32]) -> Job {
    let flows = vec![Flow { bytes: 1.0, paths: vec![links.iter().copied().map(LinkId).collect()] }];
    Job { gpus: 1, compute: 0.0, overlap: 0.0, flows }
}

fn assert_near(periods: &[f64], expected: &[f64], tolerance: f64) {
    let is_near = periods.iter().zip(expected).all(|(period, expected)| (period / expected - 1.0).abs() < tolerance);
    assert!(is_near, "{periods:?} against {expected:?}");
}

#[test]
fn flows_of_one_rank_share_max_min_fairly() {
    let jobs = [&[0][..], &[0], &[0, 1], &[1]].map(always_sending);
    let periods = Simulator::new(&demands(2, &jobs)).periods(Service::Ranked(&[0; 4]), &[0.0; 4]);
    assert_near(&periods, &[3.0, 3.0, 3.0, 1.5], 1e-9);
}

#[test]
fn traffic_hidden_behind_computation_costs_nothing() {
    let jobs = [Job::on_one_link(1, 4.0, 1.0, 1.0), Job::on_one_link(1, 4.0, 1.0, 2.0)];
    let periods = Simulator::new(&demands(1, &jobs)).periods(Service::Ranked(&[1, 0]), &[0.0; 2]);
    assert_near(&periods, &[4.0, 4.0], 1e-9);
}

#[test]
fn a_starved_job_has_a_long_but_finite_period() {
    let jobs = [&[0][..], &[0]].map(always_sending);
    let periods = Simulator::new(&demands(1, &jobs)).periods(Service::Ranked(&[0, 1]), &[0.0; 2]);
    assert_near(&periods, &[1.0, SLOWDOWN_MAX], 1e-9);
}

#[test]
fn shortest_first_lets_the_short_transfer_pass() {
    let jobs = [Job::on_one_link(1, 0.0, 0.0, 50.0), Job::on_one_link(1, 1.0, 0.0, 1.0)];
    let periods = Simulator::new(&demands(1, &jobs)).periods(Service::ShortestFirst, &[0.0; 2]);
    assert_near(&periods, &[100.0, 2.0], 0.02);
}

#[test]
fn shortest_first_starves_nobody() {
    let jobs = [Job::on_one_link(1, 0.0, 0.0, 1.0), Job::on_one_link(1, 0.0, 0.0, 0.05)];
    let periods = Simulator::new(&demands(1, &jobs)).periods(Service::ShortestFirst, &[0.0; 2]);
    // It gets 0.2 s in every 2.2.
    assert!((9.0..13.0).contains(&periods[0]), "{periods:?}");
}

#[test]
fn periods_a_billion_times_apart_end_in_bounded_time() {
    let jobs = [Job::on_one_link(1, 1e-6, 0.0, 1e-6), Job::on_one_link(1, 1e3, 0.0, 1e3)];
    let periods = Simulator::new(&demands(1, &jobs)).periods(Service::Ranked(&[0, 1]), &[0.0; 2]);
    assert_near(&periods[..1], &[2e-6], 1e-6);
    assert!(periods[1] > 2e3);
}

/// The same model on one link, written another way: a clock that ticks, and no events.
fn ticked_periods(jobs: &[Job], ranks: &[usize], window: f64) -> Vec<f64> {
    const TICK: f64 = 1e-3;
    let lead = |job: &Job| job.compute * (1.0 - job.overlap);
    let mut states: Vec<(f64, f64, Vec<f64>)> = jobs.iter().map(|job| (lead(job), 0.0, Vec::new())).collect();
    for tick in 1..(window / TICK) as u32 {
        let wants = |job: usize| states[job].0 >= lead(&jobs[job]) && states[job].1 < jobs[job].flows[0].bytes;
        let first = (0..jobs.len()).filter(|&job| wants(job)).map(|job| ranks[job]).min();
        let served: Vec<_> = (0..jobs.len()).filter(|&job| wants(job) && Some(ranks[job]) == first).collect();
        served.iter().for_each(|&job| states[job].1 += TICK / served.len() as f64);
        for (job, (computed, sent, ends)) in jobs.iter().zip(&mut states) {
            *computed += TICK;
            if *computed >= job.compute && *sent >= job.flows[0].bytes {
                (*computed, *sent) = (0.0, 0.0);
                ends.push(f64::from(tick) * TICK);
            }
        }
    }
    states.iter().map(|(.., ends)| (ends[ends.len() - 1] - ends[0]) / (ends.len() - 1) as f64).collect()
}

#[test]
fn events_agree_with_a_ticking_clock() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        let jobs =
            [(); 3].map(|()| Job::on_one_link(1, 1.0 + random.f64(), random.f64() / 2.0, 0.2 + random.f64() / 2.0));
        let ranks = [(); 3].map(|()| random.usize(..2));
        let demands = demands(1, &jobs);
        let expected = ticked_periods(&jobs, &ranks, window(demands.iter().map(Demand::period)));
        assert_near(&Simulator::new(&demands).periods(Service::Ranked(&ranks), &[0.0; 3]), &expected, 0.03);
    }
}
