use super::*;
use crate::fluid::{Service, Simulator};
use crate::model::{Fabric, Flow, Job, LinkId};

#[test]
fn cassini_finds_the_shift_at_which_two_jobs_never_meet() {
    let jobs = [Job::on_one_link(8, 1.2, 0.0, 0.8), Job::on_one_link(8, 3.0, 0.0, 1.0)];
    let demands = jobs.map(|job| Demand::sprayed(&Fabric::one_link(), &job));
    let mut phases = [0.0; 2];
    cassini::interleave(&demands, &mut phases);
    let [first, second] = [phases[0] * 2.0, phases[1] * 4.0];
    assert!((0.79..=1.01).contains(&(second - first).rem_euclid(2.0)), "{phases:?}");
    let periods = Simulator::new(&demands).periods(Service::Ranked(&[0, 0]), &phases);
    assert!((periods[0] - 2.0).abs() < 1e-6 && (periods[1] - 4.0).abs() < 1e-6, "{periods:?}");
}

#[test]
fn sincronia_scales_the_weights_after_each_choice() {
    let job = |gpus, seconds: [f64; 2]| {
        let flows = (0..2).map(|link| Flow { bytes: seconds[link], paths: vec![vec![LinkId(link as u32)]] }).collect();
        Demand::sprayed(&Fabric { capacities: vec![1.0; 2] }, &Job { gpus, compute: 1.0, overlap: 0.0, flows })
    };
    // Link 0 is the bottleneck, and job 0 goes last. That leaves job 1 a weight of 1, which on link 1 is less than 2.
    let demands = [job(4, [4.0, 0.0]), job(3, [2.0, 2.0]), job(2, [0.0, 2.0])];
    assert_eq!(schedulers::sincronia_ranks(&demands), [2, 1, 0]);
}

#[test]
fn few_moments_stand_for_equal_shares_of_the_busy_time() {
    let stretches =
        [(0.0, 1.0), (1.0, 6.0), (20.0, 1.0), (21.0, 4.0)].map(|(start, seconds)| Stretch { start, seconds, gpus: 8 });
    assert_eq!(moments(&stretches, 4), [(0.0, 1.0), (1.0, 6.0), (20.0, 1.0), (21.0, 4.0)]);
    assert_eq!(moments(&stretches, 3), [(1.0, 4.0), (1.0, 4.0), (21.0, 4.0)]);
}
