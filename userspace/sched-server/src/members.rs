//! The endpoints that have joined, and the jobs that they make.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use crate::sessions::Event;
use crate::tuning::members::{FLOW_BYTES_MAX, SAME_PERIOD};
use braid_control::ClientId;
use braid_sched_client::message::{Iteration, Join, Name, Orders, Report, Route, Routes, TRACED_PEERS_MAX};

use super::decide::JobPlan;
use super::job::{Flow, Job, Load};

struct Member {
    join: Join,
    report: Report,
    /// By peer, the latest last.
    routes: Vec<Routes>,
    ordered: Option<Orders>,
}

impl Member {
    /// Shares out among its peers the `bytes` that it sends in one of its job's iterations.
    fn flows(&self, bytes: f64) -> impl Iterator<Item = Flow> {
        self.report.peers.iter().filter(|peer| peer.share > 0.0).map(move |peer| {
            let routes = self.routes.iter().find(|routes| routes.peer == peer.name);
            Flow {
                sender: self.join.name,
                receiver: peer.name,
                from: self.join.ip,
                to: peer.ip,
                bytes: (bytes * peer.share).min(FLOW_BYTES_MAX),
                routes: routes.map(|known| known.routes.iter().map(|Route { hops, .. }| hops.clone()).collect()),
            }
        })
    }
}

#[derive(Default)]
pub struct Members(BTreeMap<ClientId, Member>);

impl Members {
    pub fn note(&mut self, client: ClientId, event: Event) {
        match (event, self.0.get_mut(&client)) {
            (Event::Joined(join), _) => {
                tracing::debug!("an endpoint at {} joined", join.ip);
                self.0.insert(client, Member { join, report: Report::default(), routes: Vec::new(), ordered: None });
            }
            (Event::Reported(report), Some(member)) => member.report = report,
            (Event::Traced(routes), Some(member)) => {
                member.routes.retain(|known| known.peer != routes.peer);
                if member.routes.len() == 2 * TRACED_PEERS_MAX {
                    member.routes.remove(0);
                }
                member.routes.push(routes);
            }
            (Event::Left(why), Some(member)) => {
                tracing::debug!("an endpoint at {} left: {why}", member.join.ip);
                self.0.remove(&client);
            }
            _ => {}
        }
    }

    /// In the order of their names. Endpoints of one name are a job. One without a name belongs with those that it is
    /// connected to or shares a process with, unless it is in the background: storage serves many jobs.
    pub fn jobs(&self) -> Vec<Job> {
        let members: Vec<(ClientId, &Member)> = self.0.iter().map(|(client, member)| (*client, member)).collect();
        let places: HashMap<Name, usize> = members.iter().zip(0..).map(|((_, it), at)| (it.join.name, at)).collect();
        let (mut sets, mut named, mut processes) = (Sets((0..members.len()).collect()), HashMap::new(), HashMap::new());
        for (at, (_, member)) in members.iter().enumerate() {
            let Member { join, report, .. } = member;
            if let Some(job) = &join.job {
                sets.unite_by(&mut named, job, at);
            } else {
                sets.unite_by(&mut processes, (join.process, report.background), at);
                let peers = report.peers.iter().filter_map(|peer| places.get(&peer.name).copied());
                let alike = |&peer: &usize| members[peer].1.report.background == report.background;
                peers.filter(alike).for_each(|peer| sets.unite(at, peer));
            }
        }
        let mut groups = BTreeMap::<usize, Vec<_>>::new();
        members.into_iter().enumerate().for_each(|(at, member)| groups.entry(sets.root(at)).or_default().push(member));
        let mut jobs: Vec<Job> = groups.values().map(|group| job_of(group)).collect();
        jobs.sort_by(|a, b| a.name.cmp(&b.name));
        jobs
    }

    /// The orders of those of the job's endpoints that have not had them. A route's ports are looked up anew, since
    /// tracing goes on finding more.
    pub fn new_orders(&mut self, job: &Job, job_plan: &JobPlan) -> Vec<(ClientId, Orders)> {
        let mut news = Vec::new();
        for client in &job.endpoints {
            let Some(member) = self.0.get_mut(client) else { continue };
            let ports = |Routes { peer, routes }: &Routes| {
                let chosen = job_plan.routes.get(&(member.join.name, *peer))?;
                let chosen = routes.iter().filter(|route| chosen.contains(&route.hops));
                let ports: Vec<u16> = chosen.flat_map(|route| route.ports.iter().copied()).collect();
                (!ports.is_empty()).then_some((*peer, ports))
            };
            let orders = match member.report.background {
                true => Orders::default(),
                false => Orders { class: job_plan.class, paths: member.routes.iter().filter_map(ports).collect() },
            };
            if member.ordered.as_ref() != Some(&orders) {
                news.push((*client, member.ordered.insert(orders).clone()));
            }
        }
        news
    }
}

fn job_of(group: &[(ClientId, &Member)]) -> Job {
    let members = || group.iter().map(|(_, member)| *member);
    let first = &members().min_by_key(|member| (member.join.ip, member.join.name)).expect("a set has a member").join;
    let given = members().filter_map(|member| member.join.job.clone()).min();
    let by_process: HashMap<u64, u32> = members().map(|member| (member.join.process, member.join.gpus)).collect();
    let foreground = || members().filter(|member| !member.report.background);
    let active = || foreground().filter_map(|member| Some((member, member.report.iteration?)));
    let idleness = |iteration: &Iteration| iteration.idle / iteration.period;
    let lead = active().map(|(_, iteration)| iteration).min_by(|a, b| idleness(a).total_cmp(&idleness(b)));
    let hint = foreground().filter_map(|member| member.join.compute).reduce(f64::max);
    let load = lead.map(|lead| Load::new(lead, hint));
    let mut flows = Vec::new();
    if let Some((lead, load)) = lead.zip(load) {
        for (member, own) in active() {
            let is_same = (1.0 / SAME_PERIOD..SAME_PERIOD).contains(&(own.period / lead.period));
            flows.extend(member.flows(own.bytes * load.period / if is_same { lead.period } else { own.period }));
        }
    }
    flows.sort_by_key(|flow| (flow.sender, flow.receiver));
    Job {
        name: given.unwrap_or_else(|| format!("{}/{:06x}", first.ip, first.name.0 >> 40)),
        endpoints: group.iter().map(|(client, _)| *client).collect(),
        gpus: by_process.into_values().fold(0, u32::saturating_add),
        is_background: foreground().next().is_none(),
        load: load.filter(|_| !flows.is_empty()),
        flows,
    }
}

/// Disjoint sets: each element's parent.
struct Sets(Vec<usize>);

impl Sets {
    fn root(&mut self, mut at: usize) -> usize {
        while self.0[at] != at {
            self.0[at] = self.0[self.0[at]];
            at = self.0[at];
        }
        at
    }

    fn unite(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.0[a.max(b)] = a.min(b);
    }

    /// Unites `at` with the first that had this key.
    fn unite_by<K: Hash + Eq>(&mut self, firsts: &mut HashMap<K, usize>, key: K, at: usize) {
        self.unite(*firsts.entry(key).or_insert(at), at);
    }
}
