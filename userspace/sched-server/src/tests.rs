//! From reports to orders, on a virtual clock.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::sessions::Event;
use braid_control::ClientId;
use braid_sched_client::message::{Iteration, Join, Name, Orders, Peer, Priority, Report, Route, Routes};

use super::decide::{Decisions, decide};
use super::job::Load;
use super::members::Members;
use super::trigger::Trigger;

/// Endpoint N is on host N, and sends to N ^ 1 on the other leaf.
struct Rig {
    members: Members,
    trigger: Trigger,
    decisions: Decisions,
    orders: BTreeMap<usize, Orders>,
    now: Instant,
}

fn ip(net: u8, host: usize) -> IpAddr {
    [10, net, 0, host as u8].into()
}

fn iteration(idle: f64, busy: f64, bytes: f64) -> Iteration {
    Iteration { period: idle + busy, idle, quickest: busy, bytes }
}

impl Rig {
    fn new() -> Self {
        let (members, trigger, decisions) = Default::default();
        Self { members, trigger, decisions, orders: BTreeMap::new(), now: Instant::now() }
    }

    /// A large job that sends little on endpoints 0 and 1, and a small one that sends much on 2 and 3.
    fn two_jobs() -> Self {
        let mut rig = Self::new();
        (0..4).for_each(|id| rig.join(id, id, Some(["large", "small"][id / 2]), [16, 4][id / 2]));
        rig.report(0, iteration(0.3, 0.16, 8e6));
        rig.report(2, iteration(0.1, 0.32, 16e6));
        rig
    }

    fn join(&mut self, id: usize, process: usize, job: Option<&str>, gpus: u32) {
        let (name, process, job) = (Name((id as u64) << 40), process as u64, job.map(String::from));
        self.members.note(ClientId(id), Event::Joined(Join { name, process, ip: ip(0, id), job, gpus, compute: None }));
    }

    fn report_of(&mut self, id: usize, peer: usize, iteration: Iteration, background: bool) {
        let peers = vec![Peer { name: Name((peer as u64) << 40), ip: ip(0, peer), share: 1.0 }];
        self.members.note(ClientId(id), Event::Reported(Report { background, iteration: Some(iteration), peers }));
    }

    fn report(&mut self, first: usize, iteration: Iteration) {
        [first, first + 1].into_iter().for_each(|id| self.report_of(id, id ^ 1, iteration, false));
    }

    /// Port N takes spine N.
    fn trace(&mut self, first: usize, spines: &[u8]) {
        for id in [first, first + 1] {
            let route = |&spine: &u8| Route { hops: vec![ip(1 + spine, id % 2)], ports: vec![spine.into()] };
            let routes = Routes { peer: Name((id as u64 ^ 1) << 40), routes: spines.iter().map(route).collect() };
            self.members.note(ClientId(id), Event::Traced(routes));
        }
    }

    fn run(&mut self, seconds: u32) {
        for _ in 0..4 * seconds {
            self.now += Duration::from_millis(250);
            let jobs = self.members.jobs();
            if let Some(input) = self.trigger.review(&jobs, self.now) {
                self.decisions = decide(input, &self.decisions, false);
            }
            for (job, job_plan) in jobs.iter().filter_map(|job| Some((job, self.decisions.plans.get(&job.name)?))) {
                self.orders
                    .extend(self.members.new_orders(job, job_plan).into_iter().map(|(to, orders)| (to.0, orders)));
            }
        }
    }

    fn classes(&self) -> [Option<Priority>; 2] {
        [0, 2].map(|id| self.orders[&id].class)
    }
}

const LARGE_FIRST: [Option<Priority>; 2] = [Some(Priority::High), Some(Priority::Low)];

#[test]
fn endpoints_make_jobs_by_name_connection_or_process_and_storage_joins_none() {
    let mut rig = Rig::new();
    for (id, process, job) in [(0, 0, Some("a")), (1, 1, Some("a")), (2, 2, Some("b")), (3, 3, None), (4, 4, None)] {
        rig.join(id, process, job, 2);
    }
    rig.join(5, 4, None, 2);
    rig.join(6, 6, None, 2);
    for (id, peer, background) in [(0, 2, false), (3, 4, false), (6, 0, true), (5, 6, false)] {
        rig.report_of(id, peer, iteration(0.1, 0.1, 1e6), background);
    }
    let jobs = rig.members.jobs();
    let jobs: Vec<_> = jobs.iter().map(|job| (job.name.as_str(), job.endpoints.len(), job.gpus)).collect();
    assert_eq!(jobs, [("10.0.0.3/000003", 3, 4), ("10.0.0.6/000006", 1, 2), ("a", 2, 4), ("b", 1, 2)]);
}

#[test]
fn with_hidden_hops_the_intense_job_goes_first_by_class_alone_until_the_other_leaves() {
    let mut rig = Rig::two_jobs();
    [0, 2].into_iter().for_each(|first| rig.trace(first, &[]));
    rig.run(2);
    assert_eq!(rig.classes(), LARGE_FIRST);
    assert!(rig.decisions.plans["large"].reason.contains("hidden") && rig.decisions.gain > Some(0.05));
    [0, 1].into_iter().for_each(|id| rig.members.note(ClientId(id), Event::Left("")));
    rig.run(2);
    assert_eq!((rig.decisions.cause.as_str(), &rig.orders[&2]), ("large left", &Orders::default()));
}

#[test]
fn jobs_get_classes_only_if_their_routes_may_meet() {
    let mut rig = Rig::two_jobs();
    rig.trace(0, &[0, 1]);
    rig.run(2);
    assert_eq!(rig.classes(), LARGE_FIRST);
    rig.trace(2, &[2, 3]);
    rig.run(2);
    assert_eq!(rig.classes(), [None, None]);
    rig.trace(2, &[0, 1]);
    rig.run(2);
    assert_eq!(rig.classes(), LARGE_FIRST);
}

#[test]
fn a_job_that_can_avoid_a_busy_route_is_given_the_ports_of_the_others() {
    let mut rig = Rig::two_jobs();
    rig.report(0, iteration(0.3, 1.6, 20e6));
    rig.trace(0, &[0]);
    rig.trace(2, &[0, 1, 2, 3]);
    rig.run(2);
    assert_eq!(rig.orders[&2].paths, [(Name(3 << 40), vec![1, 2, 3])], "{:?}", rig.decisions.plans);
    assert_eq!(rig.orders[&0].paths, []);
}

#[test]
fn jitter_contention_and_a_passing_change_make_no_plan_and_a_lasting_change_does() {
    let (mut rig, mut rng) = (Rig::two_jobs(), fastrand::Rng::with_seed(1));
    rig.run(2);
    for second in 0..200 {
        let mut jitter = || 0.9 + 0.2 * rng.f64();
        let checkpoint = if second % 20 < 3 { 10.0 } else { 1.0 };
        rig.report(0, iteration(0.3 * jitter(), 0.16 * checkpoint, 8e6 * jitter() * checkpoint));
        rig.report(2, iteration(0.1 * jitter(), 0.32 * (1.0 + f64::from(second % 30)), 16e6));
        rig.run(1);
    }
    assert_eq!((rig.decisions.number, rig.classes()), (1, LARGE_FIRST));
    rig.report(2, iteration(3.0, 0.02, 1e6));
    rig.run(6);
    assert_eq!(rig.decisions.cause, "the computation of small changed");
    assert_eq!(rig.classes(), [Some(Priority::Low), Some(Priority::High)]);
}

#[test]
fn jobs_in_step_are_ranked_alike_at_every_link_speed_and_twins_not_at_all() {
    for (gpus, expected) in [(4, LARGE_FIRST), (16, [None, None])] {
        let mut rig = Rig::new();
        (0..4).for_each(|id| rig.join(id, id, Some(["a", "b"][id / 2]), [16, gpus][id / 2]));
        for (step, busy) in [0.36, 0.265, 0.182, 0.14].into_iter().enumerate() {
            rig.report(0, iteration(0.202, busy, 8.4e6));
            rig.report(2, iteration(0.211, busy, 8.38e6));
            rig.run(6);
            assert_eq!((rig.decisions.number, rig.classes()), (step as u64 + 1, expected), "{:?}", rig.decisions.plans);
        }
    }
}

#[test]
fn a_background_endpoint_gets_no_orders_even_in_a_job_that_does() {
    let mut rig = Rig::two_jobs();
    rig.join(4, 0, Some("large"), 16);
    rig.report_of(4, 9, iteration(0.0, 9.0, 1e12), true);
    rig.run(2);
    assert_eq!((rig.classes(), &rig.orders[&4]), (LARGE_FIRST, &Orders::default()));
}

#[test]
fn a_hint_beyond_the_idle_time_is_computation_that_overlaps_the_traffic() {
    let Load { compute, overlap, period, .. } = Load::new(iteration(0.25, 1.0, 1e6), Some(1.0));
    assert_eq!((compute, overlap, period), (1.0, 0.75, 1.25));
    let Load { period, quickest, .. } = Load::new(iteration(0.125, 0.125, 1e6), Some(1.0));
    assert_eq!((period, quickest), (1.0, 0.5));
}

#[test]
fn the_wildest_figures_that_an_endpoint_may_report_still_give_a_plan() {
    for (seconds, bytes) in [(1e-9, 1e18), (1.5e7, 1.0), (1e-9, 1.0), (1.5e7, 1e18)] {
        let mut rig = Rig::two_jobs();
        rig.report(2, iteration(seconds, seconds, bytes));
        rig.trace(2, &[0, 1]);
        rig.run(2);
        assert!(rig.decisions.plans.values().all(|job_plan| job_plan.score.is_some()), "{:?}", rig.decisions.plans);
    }
}
