//! What a running scheduler has measured and decided.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use braid_control::{Connection, Error};
use braid_sched_client::message::{PROTOCOL, Reply, Request};
use serde::{Deserialize, Serialize};

use super::decide::{Decisions, JobPlan};
use super::job::Job;
use crate::tuning::status::ASK_LIMIT;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub plan: u64,
    pub plan_age_s: Option<f64>,
    pub cause: String,
    pub predicted_gain: Option<f64>,
    pub host_link_gbit: f64,
    pub switch_link_gbit: f64,
    pub jobs: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub endpoints: usize,
    pub gpus: u32,
    pub period_s: Option<f64>,
    pub compute_s: Option<f64>,
    pub bytes: u64,
    /// Of the flow that has most, and of the flow that is left fewest.
    pub routes: usize,
    pub routes_used: usize,
    pub class: Option<String>,
    pub intensity: Option<f64>,
    pub correction: Option<f64>,
    pub priority: Option<f64>,
    pub reason: String,
}

pub(super) fn describe(jobs: &[Job], decisions: &Decisions) -> serde_json::Value {
    let waiting = JobPlan { reason: "it waits for the next plan".into(), ..JobPlan::default() };
    let row = |job: &Job| {
        let job_plan = decisions.plans.get(&job.name).unwrap_or(&waiting);
        let routes = job.flows.iter().filter_map(|flow| flow.routes.as_ref()).map(Vec::len).max().unwrap_or(0);
        Row {
            name: job.name.clone(),
            endpoints: job.endpoints.len(),
            gpus: job.gpus,
            period_s: job.load.map(|load| load.period),
            compute_s: job.load.map(|load| load.compute),
            bytes: job.bytes() as u64,
            routes,
            routes_used: job_plan.routes.values().map(Vec::len).min().unwrap_or(routes),
            class: if job.is_background { Some("background".into()) } else { job_plan.class_name() },
            intensity: job_plan.score.map(|score| score.intensity),
            correction: job_plan.score.map(|score| score.correction),
            priority: job_plan.score.map(|score| score.priority),
            reason: job_plan.reason.clone(),
        }
    };
    let status = Status {
        plan: decisions.number,
        plan_age_s: decisions.made_at.map(|at| at.elapsed().as_secs_f64()),
        cause: decisions.cause.clone(),
        predicted_gain: decisions.gain,
        host_link_gbit: decisions.speeds.host * 8e-9,
        switch_link_gbit: decisions.speeds.switch * 8e-9,
        jobs: jobs.iter().map(row).collect(),
    };
    serde_json::to_value(status).expect("a status holds only what JSON can")
}

/// The present plan of the scheduler at `HOST:PORT`, with any fields that a later release has added to [`Status`].
pub fn ask(scheduler: &str, keys: &[String]) -> Result<serde_json::Value, Error> {
    let mut addresses: Vec<_> = scheduler.to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    ask_in_turn(&addresses, keys, ASK_LIMIT)
}

/// A name may have an address of each family, with the scheduler on only one.
fn ask_in_turn(addresses: &[SocketAddr], keys: &[String], limit: Duration) -> Result<serde_json::Value, Error> {
    let ask = |address| {
        let mut connection = Connection::connect(address, &PROTOCOL, keys)?;
        connection.send(&Request::Ask);
        if let Reply::Plan(plan) = connection.receive(limit)? { Ok(plan) } else { Err(Error::Foreign) }
    };
    match addresses {
        [first, second, ..] => {
            ask(*first).or_else(|error| if let Error::Closed(_) = error { ask(*second) } else { Err(error) })
        }
        [only] => ask(*only),
        [] => Err(Error::no_answer()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_silent_first_address_leaves_the_second_its_own_time() {
        let listeners = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        std::thread::scope(|scope| {
            let answering =
                scope.spawn(|| listeners[1].accept().and_then(|(mut it, _)| it.write_all(b"?").map(|()| it)));
            assert!(matches!(ask_in_turn(&addresses, &[], Duration::from_secs(2)), Err(Error::Foreign)));
            answering.join().unwrap().unwrap();
        });
    }
}
