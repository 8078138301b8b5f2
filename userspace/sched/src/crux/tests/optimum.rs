//! Each step against the best of all its choices, on generated cases of 5 jobs and 3 levels.
//!
//! A choice scores its simulated utilisation, from phases that the planner never sees. Only cases in which the best
//! choice beats the worst by 5% count. The mean of all choices, which is what a blind one scores, must miss the mark.

use std::collections::BTreeSet;

use crate::crux::{paths, rank};
use crate::demand::{self, Demand};
use crate::fluid::{self, Service, Simulator};
use crate::model::Choice;
use crate::sharing::{self, Rivals};
use crate::{Fabric, Flow, Job, LinkId, Options, Plan};

const CASES: usize = 1500;
const JOBS: usize = 5;
const SPINES: usize = 2;
const MARK: f64 = 0.97;

struct Case {
    fabric: Fabric,
    jobs: Vec<Job>,
    phases: Vec<f64>,
}

impl Case {
    /// Each job is a ring across two of two to four leaves.
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let leaves = random.usize(2..=4);
        let mut job = |_| {
            let from = random.usize(..leaves);
            let to = (from + random.usize(1..leaves)) % leaves;
            let path = |spine| [from, to].map(|leaf| LinkId((leaf * SPINES + spine) as u32)).to_vec();
            let compute = 0.5 + 1.5 * random.f64();
            let flow = Flow { bytes: compute * (0.2 + random.f64()), paths: (0..SPINES).map(path).collect() };
            Job { gpus: 4 << random.u32(..4), compute, overlap: 0.7 * random.f64(), flows: vec![flow] }
        };
        let jobs = (0..JOBS).map(&mut job).collect();
        let fabric = Fabric { capacities: vec![1.0; leaves * SPINES] };
        Self { fabric, jobs, phases: fluid::random_phases(JOBS, random.u64(..)) }
    }

    fn crux_paths(&self) -> Vec<Choice> {
        let sprayed = Demand::all_sprayed(&self.fabric, &self.jobs);
        paths::least_loaded(&self.fabric, &self.jobs, &paths::by_intensity(&sprayed))
    }

    /// Paths as a hash gives them, which leave the later steps more to decide than chosen ones do.
    fn crowded_paths(&self) -> Vec<Choice> {
        self.jobs.iter().map(|job| vec![vec![job.compute.to_bits() as usize % SPINES]]).collect()
    }

    fn plan_on(&self, choices: Vec<Choice>) -> (Vec<Demand>, Plan) {
        let demands = Demand::of_all(&self.fabric, &self.jobs, &choices);
        let plan = rank(&self.jobs, &demands, choices, &Options::default());
        (demands, plan)
    }

    fn score(&self, demands: &[Demand], simulator: &Simulator<'_>, ranks: &[usize]) -> f64 {
        let periods = simulator.periods(Service::Ranked(ranks), &self.phases);
        demands.iter().zip(periods).map(|(demand, period)| demand.busy_gpus(period)).sum()
    }

    /// The scores of `chosen` and of all `candidates`, less those that order every pair of rivals as an earlier one does.
    fn scores(&self, demands: &[Demand], chosen: &[usize], candidates: &[Vec<usize>]) -> (f64, Vec<f64>) {
        let rivals = &Rivals::new(JOBS, &sharing::shared_links(demands));
        let pairs: Vec<_> = (0..JOBS).flat_map(|job| rivals.of(job).map(move |rival| (job, rival))).collect();
        let (simulator, mut seen) = (Simulator::new(demands), BTreeSet::new());
        let key = |ranks: &[usize]| pairs.iter().fold(0u32, |key, &(a, b)| key << 1 | u32::from(ranks[a] < ranks[b]));
        let distinct = candidates.iter().filter(|ranks| seen.insert(key(ranks)));
        let score = |ranks: &[usize]| self.score(demands, &simulator, ranks);
        (score(chosen), distinct.map(|ranks| score(ranks)).collect())
    }
}

/// Every way to give each job one of `values` values.
fn assignments(values: usize) -> Vec<Vec<usize>> {
    let digits = |number: usize| (0..JOBS as u32).map(|job| number / values.pow(job) % values).collect();
    (0..values.pow(JOBS as u32)).map(digits).collect()
}

fn strict_order(plan: &Plan) -> Vec<usize> {
    demand::ranks(&demand::falling(&plan.jobs.iter().map(|decision| decision.priority).collect::<Vec<_>>()))
}

/// `scores` gives the score of the step's choice, and those of all choices.
fn assert_near_the_optimum(step: &str, scores: impl Fn(&Case) -> (f64, Vec<f64>)) {
    let shares = (0..).map(Case::new).filter_map(|case| {
        let (chosen, all) = scores(&case);
        let (worst, best) = all.iter().fold((chosen, chosen), |(worst, best), &it| (it.min(worst), it.max(best)));
        (best > 1.05 * worst).then(|| [chosen / best, all.iter().sum::<f64>() / all.len() as f64 / best])
    });
    let sums = shares.take(CASES).fold([0.0; 2], |sums, shares| [sums[0] + shares[0], sums[1] + shares[1]]);
    let [crux, blind] = sums.map(|sum| sum / CASES as f64);
    println!("{step}: {:.2}% of the optimum; a blind choice {:.2}%", 100.0 * crux, 100.0 * blind);
    assert!(crux >= MARK && blind < MARK);
}

#[test]
fn path_selection_reaches_97_percent_of_the_optimum() {
    // The spines are alike, so the first job may as well take the first.
    let candidates: Vec<_> = assignments(SPINES).into_iter().filter(|spines| spines[0] == 0).collect();
    assert_near_the_optimum("paths", |case| {
        let order = strict_order(&case.plan_on(vec![vec![vec![0]]; JOBS]).1);
        let score = |choices: Vec<Choice>| {
            let demands = Demand::of_all(&case.fabric, &case.jobs, &choices);
            case.score(&demands, &Simulator::new(&demands), &order)
        };
        let all = candidates.iter().map(|spines| score(spines.iter().map(|&spine| vec![vec![spine]]).collect()));
        (score(case.crux_paths()), all.collect())
    });
}

#[test]
fn priorities_reach_97_percent_of_the_optimum() {
    let mut orders = assignments(JOBS);
    orders.retain(|ranks| (0..JOBS).all(|rank| ranks.contains(&rank)));
    assert_near_the_optimum("priorities", |case| {
        let (demands, plan) = case.plan_on(case.crowded_paths());
        case.scores(&demands, &strict_order(&plan), &orders)
    });
}

#[test]
fn compression_reaches_97_percent_of_the_optimum() {
    let levels = assignments(Options::default().levels);
    assert_near_the_optimum("compression", |case| {
        let (demands, plan) = case.plan_on(case.crowded_paths());
        case.scores(&demands, &plan.ranks(), &levels)
    });
}
