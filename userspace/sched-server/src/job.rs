//! A running job, as its endpoints describe it.

use std::collections::HashMap;
use std::net::IpAddr;

use braid_control::ClientId;
use braid_sched_client::message::{Iteration, Name};

use crate::tuning::job::TRACED_ENOUGH;

/// The addresses that answered along a route.
pub type Hops = Vec<IpAddr>;

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub name: String,
    pub endpoints: Vec<ClientId>,
    pub gpus: u32,
    /// All its endpoints are in the background class.
    pub is_background: bool,
    /// Absent while it sends nothing, or has not been measured yet.
    pub load: Option<Load>,
    pub flows: Vec<Flow>,
}

/// One iteration. Times are seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub period: f64,
    pub compute: f64,
    pub is_hinted: bool,
    pub overlap: f64,
    /// The least time that its traffic has lately taken.
    pub quickest: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Flow {
    pub sender: Name,
    pub receiver: Name,
    pub from: IpAddr,
    pub to: IpAddr,
    /// In an iteration.
    pub bytes: f64,
    /// Absent until they are traced; empty if no switch answers.
    pub routes: Option<Vec<Hops>>,
}

/// How much is known of a job's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Seen,
    Hidden,
    Untraced,
}

impl Load {
    /// From the iteration of the endpoint that is idle least, and the user's hint.
    pub fn new(measured: Iteration, hint: Option<f64>) -> Self {
        let compute = hint.unwrap_or(measured.idle);
        // What repeats faster than the computation takes is a part of an iteration.
        let parts = (compute / measured.period).max(1.0);
        Self {
            period: measured.period * parts,
            compute,
            is_hinted: hint.is_some(),
            overlap: hint.map_or(0.0, |hint| (1.0 - measured.idle * parts / hint).clamp(0.0, 1.0)),
            quickest: measured.quickest * parts,
        }
    }
}

impl Job {
    pub fn bytes(&self) -> f64 {
        self.flows.iter().map(|flow| flow.bytes).sum()
    }

    /// What the busiest host sends or receives in an iteration.
    pub fn host_bytes(&self) -> f64 {
        let mut by_link = HashMap::<(IpAddr, bool), f64>::new();
        for flow in &self.flows {
            *by_link.entry((flow.from, true)).or_default() += flow.bytes;
            *by_link.entry((flow.to, false)).or_default() += flow.bytes;
        }
        by_link.into_values().fold(0.0, f64::max)
    }

    /// What the busiest link between switches carries in an iteration, when every route is sprayed over.
    pub fn switch_bytes(&self) -> f64 {
        let mut by_link = HashMap::<IpAddr, f64>::new();
        for (flow, routes) in self.flows.iter().filter_map(|flow| Some((flow, flow.routes.as_ref()?))) {
            for &hop in routes.iter().flatten() {
                *by_link.entry(hop).or_default() += flow.bytes / routes.len() as f64;
            }
        }
        by_link.into_values().fold(0.0, f64::max)
    }

    pub fn visibility(&self) -> Visibility {
        let traced = self.flows.iter().filter(|flow| flow.routes.is_some());
        if traced.clone().map(|flow| flow.bytes).sum::<f64>() < TRACED_ENOUGH * self.bytes() {
            Visibility::Untraced
        } else if traced.flat_map(|flow| &flow.routes).any(|routes| !routes.is_empty()) {
            Visibility::Seen
        } else {
            Visibility::Hidden
        }
    }
}
