//! Running a scenario: the run itself, and the quieter runs that it is compared with.

use std::collections::BTreeSet;

use braid_proto::policy::{Builtin, Policy};

use crate::network::NetworkSpec;
use crate::report::{Baselines, Report, WorkloadReport};
use crate::scenario::Scenario;
use crate::workload::RunError;
use crate::workload::{Flow, flows, trial};

/// Bytes of the protocol's state, measured and rounded down: for each end of a connection, for each path of that, and
/// for each posted send or receive.
const CONNECTION_BYTES: u64 = 7000;
const PATH_BYTES: u64 = 60;
const OPERATION_BYTES: u64 = 96;

impl Scenario {
    /// About the bytes of memory that a run takes before its first message. Packets in flight come on top.
    pub fn least_memory(&self) -> u64 {
        let flows = flows::expand(self).concat();
        let ends: BTreeSet<_> = flows.iter().flat_map(|flow| [(flow.from, flow.to), (flow.to, flow.from)]).collect();
        // Two receives are posted for each send.
        let operations: u64 = flows.iter().map(|flow| 3 * flow.workload.in_flight).sum();
        ends.len() as u64 * (CONNECTION_BYTES + self.paths as u64 * PATH_BYTES) + operations * OPERATION_BYTES
    }
}

/// Simulates a scenario with the built-in policies that it names.
pub fn run(scenario: &Scenario) -> Result<Report, RunError> {
    let (cc, lb) = (scenario.cc, scenario.lb);
    Ok(Report { cc: cc.to_string(), lb: lb.to_string(), ..run_with(scenario, move || Builtin::new(cc, lb))? })
}

/// Simulates a scenario with any policy. Each host has its own clone of `make_policy`, and calls it once for each lane.
pub fn run_with<P: Policy>(
    scenario: &Scenario,
    make_policy: impl FnMut() -> P + Clone + Send + 'static,
) -> Result<Report, RunError> {
    let groups = flows::expand(scenario);
    let simulate = |network: &NetworkSpec, flows: &[Flow]| trial::run(scenario, network, flows, &make_policy);
    let all = groups.concat();
    let trial = simulate(&scenario.network, &all)?;

    let bystanders: Vec<Flow> = all.iter().copied().filter(|flow| flow.workload.bystander).collect();
    let undisturbed = if bystanders.is_empty() { Vec::new() } else { simulate(&scenario.network, &bystanders)?.flows };
    let healthy = NetworkSpec { faults: Vec::new(), ..scenario.network.clone() };

    let (mut workloads, mut first, mut undisturbed) = (Vec::new(), 0, undisturbed.as_slice());
    for flows in &groups {
        let farthest = flows.iter().max_by_key(|flow| healthy.topology.distance(flow.from, flow.to));
        // A flow of a ring cannot go on alone.
        let lone = match farthest.filter(|flow| flow.feeds.is_none()) {
            Some(_) if all.len() == 1 && scenario.network.faults.is_empty() => trial.flows[0].finished,
            Some(&flow) => simulate(&healthy, &[flow])?.flows[0].finished,
            None => None,
        };
        let undisturbed = if flows[0].workload.bystander { undisturbed.split_off(..flows.len()) } else { None };
        workloads.push(WorkloadReport::new(scenario, flows, &trial, first, Baselines { lone, undisturbed }));
        first += flows.len();
    }
    Ok(Report::new(scenario, &trial, workloads))
}
