//! The paper's worked examples, and plans whose right answer is plain.

use crate::crux::compress::Dag;
use crate::crux::priority::link_shares;
use crate::demand::Demand;
use crate::outcome::Outcome;
use crate::{Fabric, Flow, Job, LinkId, Options, Plan, PlanError, Routing, plan, predict};

fn plan_on_one_link(jobs: &[Job]) -> Plan {
    plan(&Fabric::one_link(), jobs, &Options::default()).unwrap()
}

fn levels(plan: &Plan) -> Vec<Option<usize>> {
    plan.jobs.iter().map(|decision| decision.level).collect()
}

fn demands(jobs: &[Job; 2]) -> [Demand; 2] {
    jobs.each_ref().map(|job| Demand::sprayed(&Fabric::one_link(), job))
}

fn assert_near(figure: f64, expected: f64) {
    assert!((figure - expected).abs() < 1e-6, "{figure} against {expected}");
}

/// A job of one flow, with a path of one link for each of `links`.
fn over(links: &[u32], gpus: u32, compute: f64, bytes: f64) -> Job {
    let paths = links.iter().map(|&link| vec![LinkId(link)]).collect();
    Job { gpus, compute, overlap: 0.0, flows: vec![Flow { bytes, paths }] }
}

#[test]
fn example_1_serves_the_shorter_iteration_first() {
    let jobs = [Job::on_one_link(10, 2.0, 0.0, 2.0), Job::on_one_link(10, 1.0, 0.0, 1.0)];
    let pair = demands(&jobs);
    let (long_first, short_first) = link_shares(&pair[0], &pair[1]);
    for (shares, seconds_of_12, utilisation) in [(long_first, [6.0, 3.0], 0.375), (short_first, [4.0, 6.0], 5.0 / 12.0)]
    {
        (0..2).for_each(|job| assert_near(12.0 * shares[job], seconds_of_12[job]));
        let periods = (0..2).map(|job| pair[job].link_time / shares[job]).collect();
        assert_near(Outcome::new(&pair, periods).utilisation, utilisation);
    }
    let plan = plan_on_one_link(&jobs);
    assert_eq!((plan.reference, plan.jobs[0].intensity), (Some(0), plan.jobs[1].intensity));
    assert_near(plan.jobs[1].correction, 1.5);
    assert_eq!(levels(&plan), [Some(2), Some(0)]);
}

#[test]
fn example_2_gives_zero_over_zero_and_serves_the_exposed_job_first() {
    let jobs = [Job::on_one_link(2, 4.0, 0.5, 1.0), Job::on_one_link(12, 2.0, 0.5, 3.0)];
    let pair = demands(&jobs);
    let (hidden_first, exposed_first) = link_shares(&pair[0], &pair[1]);
    (0..2).for_each(|job| assert_near(hidden_first[job], exposed_first[job]));
    let plan = plan_on_one_link(&jobs);
    assert_eq!(plan.jobs[0].intensity, plan.jobs[1].intensity);
    assert_near(plan.jobs[0].correction, 0.5);
    assert_eq!(levels(&plan), [Some(2), Some(0)]);
}

#[test]
fn two_levels_cut_every_edge_of_two_pairs() {
    // By priority alone, nodes 0 and 1 would share a level, or 2 and 3 would.
    let dag = Dag { above: vec![vec![], vec![0], vec![], vec![2]], weights: vec![4.0, 3.0, 2.0, 1.0] };
    assert_eq!(dag.max_cut(2, 1), [0, 1, 0, 1]);
    assert_eq!(dag.max_cut(1, 1), [0; 4]);
}

#[test]
fn too_few_levels_merge_the_least_intense_jobs() {
    let jobs = [1000, 100, 10, 1].map(|gpus| Job::on_one_link(gpus, 1.0, 0.0, 0.8));
    assert_eq!(levels(&plan_on_one_link(&jobs)), [0, 1, 2, 2].map(Some));
}

#[test]
fn the_most_intense_jobs_get_paths_apart() {
    let jobs = [over(&[0, 1], 1, 1.0, 1.0), over(&[0, 1], 64, 1.0, 1.0), over(&[0, 1], 32, 1.0, 1.0)];
    let options = Options { routing: Routing::SinglePath, ..Options::default() };
    let plan = plan(&Fabric { capacities: vec![1.0; 2] }, &jobs, &options).unwrap();
    assert_ne!(plan.jobs[1].paths, plan.jobs[2].paths);
}

#[test]
fn spraying_jobs_keep_all_paths_of_an_even_fabric() {
    let jobs = [over(&[0, 1, 2, 3], 8, 1.0, 4.0), over(&[0, 1, 2, 3], 64, 1.3, 3.0)];
    let plan = plan(&Fabric { capacities: vec![1.0; 4] }, &jobs, &Options::default()).unwrap();
    assert!(plan.jobs.iter().all(|decision| !decision.restricted && decision.paths == [[0, 1, 2, 3]]));
}

#[test]
fn a_spraying_job_leaves_the_only_path_of_another_when_that_pays() {
    let fabric = Fabric { capacities: vec![1.0; 4] };
    let jobs = [over(&[0, 1, 2, 3], 32, 1.0, 4.0), over(&[0], 64, 0.7, 2.0)];
    let plan = plan(&fabric, &jobs, &Options::default()).unwrap();
    assert_eq!(plan.jobs[0].paths, [[1, 2, 3]]);
    assert!(predict(&fabric, &jobs, &plan).gain() > 0.05);
}

#[test]
fn a_spraying_job_keeps_a_crowded_path_when_leaving_it_gains_nothing() {
    let hidden = Job { overlap: 1.0, ..over(&[0, 1, 2, 3], 32, 100.0, 0.4) };
    let plan = plan(&Fabric { capacities: vec![1.0; 4] }, &[hidden, over(&[0], 64, 0.7, 2.0)], &Options::default());
    assert!(!plan.unwrap().jobs[0].restricted);
}

#[test]
fn jobs_without_traffic_or_computation_get_finite_figures() {
    let jobs = [(8, 0.0, 0.0), (8, 1.0, 0.0), (8, 0.0, 1.0), (0, 1.0, 1.0), (8, 1e18, 1e-11), (8, 1.0, 1e-300)]
        .map(|(gpus, compute, seconds)| Job::on_one_link(gpus, compute, 0.5, seconds));
    let plan = plan_on_one_link(&jobs);
    assert!(plan.jobs.iter().all(|decision| decision.priority.is_finite()));
    assert_eq!(levels(&plan)[..2], [None, None]);
    assert!(predict(&Fabric::one_link(), &jobs, &plan).gain().is_finite());
    assert_eq!(plan_on_one_link(&[]).jobs, []);
}

#[test]
fn impossible_input_is_refused() {
    let refusal = |job: Job| plan(&Fabric::one_link(), &[job], &Options::default()).unwrap_err().to_string();
    assert!(refusal(Job::on_one_link(1, f64::NAN, 0.0, 1.0)).contains("computation"));
    assert!(refusal(Job::on_one_link(1, 1.0, 1.5, 1.0)).contains("overlap"));
    assert!(refusal(Job::on_one_link(1, 1.0, 0.0, -1.0)).contains("bytes"));
    assert!(refusal(over(&[], 1, 1.0, 1.0)).contains("needs a path"));
    assert!(refusal(over(&[1], 1, 1.0, 1.0)).contains("does not have"));
    assert_eq!(plan(&Fabric { capacities: vec![0.0] }, &[], &Options::default()), Err(PlanError::Capacity(0)));
    let no_levels = Options { levels: 0, ..Options::default() };
    assert_eq!(plan(&Fabric::one_link(), &[], &no_levels), Err(PlanError::Levels(0)));
}
