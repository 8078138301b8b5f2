//! One simulation of some flows: connect, settle, then run against the clock.

use std::collections::{BTreeMap, VecDeque};

use braid_proto::policy::{Balancing, Builtin, Policy};
use braid_proto::{Class, ConnectionId, Event, OpId, Stream, Transmit};

use super::RunError;
use super::flows::Flow;
use crate::cluster::{Application, Cluster, host_settings};
use crate::network::{Counters, HostId, NetworkSpec, Packet, Priority};
use crate::scenario::{Scenario, Workload};
use crate::units::Time;

/// Above every priority that a workload can have.
const CONTROL_PRIORITY: Priority = 8;

/// Longer than the peer time-out, by when a connection is either made or given up.
const SETTLING_MAX: Time = Time::from_secs(20);

/// How long to wait for the network to empty once all are connected. On long routes keep-alives may never let it.
const QUIETING_MAX: Time = Time::from_secs(1);

/// What one flow did. Times count from the start of the run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// When the last message was acknowledged.
    pub finished: Option<Time>,
    pub failure: Option<String>,
    pub delivered: u64,
    pub longest_pause: Time,
    pub last_delivery: Time,
    sends_posted: u64,
    acknowledged: u64,
    receives_posted: u64,
}

pub(crate) struct Trial {
    pub flows: Vec<Progress>,
    /// For each workload's first flow, the bytes that the workload delivered in each interval.
    pub timelines: BTreeMap<usize, Vec<u64>>,
    pub ended: Time,
    pub counters: Counters,
    pub retransmitted: f64,
}

/// What an operation is for. With its flow's index, this makes its id.
#[derive(Clone, Copy)]
enum Role {
    Send,
    Receive,
    Greeting,
}

impl Role {
    const ALL: [Self; 3] = [Self::Send, Self::Receive, Self::Greeting];

    fn op(self, flow: usize) -> OpId {
        OpId((flow * Self::ALL.len() + self as usize) as u64)
    }

    fn of(op: OpId) -> (Self, usize) {
        (Self::ALL[op.0 as usize % Self::ALL.len()], op.0 as usize / Self::ALL.len())
    }

    fn stream(self, flow: usize) -> Stream {
        Stream { channel: flow as u32, tag: matches!(self, Self::Greeting).into() }
    }
}

struct Traffic<'a> {
    scenario: &'a Scenario,
    flows: &'a [Flow<'a>],
    progress: Vec<Progress>,
    /// For each flow, the first flow of its workload.
    first_of_workload: Vec<usize>,
    timelines: BTreeMap<usize, Vec<u64>>,
    /// The priority of packets without data: that of the most urgent flow between the two hosts.
    pair_priority: BTreeMap<(HostId, HostId), Priority>,
    /// Operations to post, now that earlier ones are done.
    due: VecDeque<(Role, usize)>,
    /// The flows that are to send after a pause, by its end.
    pausing: BTreeMap<Time, Vec<usize>>,
    greetings: usize,
    running: usize,
    origin: Time,
}

impl Traffic<'_> {
    fn on_delivery(&mut self, now: Time, op: OpId, bytes: u64) {
        let (now, index) = (now - self.origin, Role::of(op).1);
        let progress = &mut self.progress[index];
        progress.delivered += bytes;
        progress.longest_pause = progress.longest_pause.max(now - progress.last_delivery);
        progress.last_delivery = now;
        if let Some(interval) = self.scenario.interval {
            let timeline = self.timelines.entry(self.first_of_workload[index]).or_default();
            let slot = (now.0 / interval.0) as usize;
            timeline.resize(slot + 1, 0);
            timeline[slot] += bytes;
        }
    }

    fn on_done(&mut self, now: Time, op: OpId) {
        let (role, index) = Role::of(op);
        let (flow, progress) = (&self.flows[index], &mut self.progress[index]);
        match role {
            Role::Greeting => self.greetings -= 1,
            Role::Receive => {
                self.due.push_back((Role::Receive, index));
                self.due.extend(flow.feeds.map(|offset| (Role::Send, index.wrapping_add_signed(offset))));
            }
            Role::Send => {
                progress.acknowledged += 1;
                if progress.acknowledged == flow.workload.messages && progress.failure.is_none() {
                    progress.finished = Some(now - self.origin);
                    self.running -= 1;
                } else if flow.workload.pause > Time::ZERO {
                    self.pausing.entry(now + flow.workload.pause).or_default().push(index);
                } else if flow.feeds.is_none() {
                    self.due.push_back((Role::Send, index));
                }
            }
        }
    }
}

impl Application for Traffic<'_> {
    fn on_event(&mut self, now: Time, _: HostId, event: Event, _: Option<&Packet>) {
        match event {
            Event::Place { op, packet, .. } => self.on_delivery(now, op, packet.len() as u64),
            Event::Unstash { op, range, .. } => self.on_delivery(now, op, range.end - range.start),
            Event::Done { op, .. } => self.on_done(now, op),
            Event::Failed { op, failure, .. } => {
                let (role, index) = Role::of(op);
                self.greetings -= usize::from(matches!(role, Role::Greeting));
                let progress = &mut self.progress[index];
                if progress.finished.is_none() && progress.failure.is_none() {
                    progress.failure = Some(format!("{failure:?}"));
                    self.running -= 1;
                }
            }
            Event::Opened { .. } | Event::Ended { .. } | Event::Stash { .. } | Event::Release { .. } => {}
            Event::Overdue { .. } => {}
            Event::Dial { .. } | Event::HangUp { .. } => unreachable!("no host has TCP"),
            Event::Bonded { .. } | Event::Divided { .. } => unreachable!("no host has several shards"),
            Event::Placed { .. } | Event::Told { .. } | Event::DropCarrier { .. } => unreachable!("no host has RDMA"),
        }
    }

    fn on_transmit(&mut self, from: HostId, to: HostId, transmit: &Transmit) -> Priority {
        match &transmit.payload {
            Some(payload) => self.flows[Role::of(payload.op).1].workload.priority,
            None if self.scenario.control_first => CONTROL_PRIORITY,
            None => self.pair_priority.get(&(from.min(to), from.max(to))).copied().unwrap_or(0),
        }
    }
}

struct Runner<'a, P> {
    cluster: Cluster<P>,
    traffic: Traffic<'a>,
    /// Each flow's connection at its sender and at its receiver.
    connections: Vec<(ConnectionId, ConnectionId)>,
}

impl<P: Policy> Runner<'_, P> {
    /// Posts nothing once the flow has posted all its messages.
    fn post(&mut self, role: Role, index: usize) {
        let Flow { workload: &Workload { size, messages, .. }, from, to, .. } = self.traffic.flows[index];
        let ((out, back), progress) = (self.connections[index], &mut self.traffic.progress[index]);
        let (stream, op) = (role.stream(index), role.op(index));
        match role {
            Role::Greeting => {
                self.traffic.greetings += 2;
                self.cluster.act(to, &mut self.traffic, |transport, _| transport.recv(back, stream, 0, op));
                self.cluster.act(from, &mut self.traffic, |transport, _| transport.send(out, stream, 0, op));
            }
            Role::Send if progress.sends_posted < messages => {
                progress.sends_posted += 1;
                self.cluster.act(from, &mut self.traffic, |transport, _| transport.send(out, stream, size, op));
            }
            Role::Receive if progress.receives_posted < messages => {
                progress.receives_posted += 1;
                self.cluster.act(to, &mut self.traffic, |transport, _| transport.recv(back, stream, size, op));
            }
            Role::Send | Role::Receive => {}
        }
    }

    fn set_class(&mut self, index: usize) {
        let (Flow { workload, from, .. }, (out, _)) = (self.traffic.flows[index], self.connections[index]);
        self.cluster.act(from, &mut self.traffic, |transport, _| transport.set_connection_class(out, workload.class));
    }

    fn run_while(&mut self, until: Time, busy: impl Fn(&Self) -> bool) -> Result<(), RunError> {
        while busy(self) {
            let next = self.traffic.pausing.first_key_value().map_or(until, |(&end, _)| end.min(until));
            if !self.cluster.step(next, &mut self.traffic).map_err(|spin| RunError(spin.to_string()))? {
                let Some(rested) = self.traffic.pausing.remove(&next) else { break };
                self.traffic.due.extend(rested.into_iter().map(|index| (Role::Send, index)));
            }
            while let Some((role, index)) = self.traffic.due.pop_front() {
                self.post(role, index);
            }
        }
        Ok(())
    }

    /// Connects, posts the first receives and passes an empty message on each flow.
    fn settle(&mut self) -> Result<(), RunError> {
        for (index, flow) in self.traffic.flows.iter().enumerate() {
            let mut connect = |from, to| {
                let connection = self.cluster.connect(from, to, &mut self.traffic);
                connection.map_err(|failure| RunError(format!("host {from} cannot connect to {to}: {failure:?}")))
            };
            self.connections.push((connect(flow.from, flow.to)?, connect(flow.to, flow.from)?));
            // Twice what is in flight, so that a sender never waits to hear of a receive.
            (0..2 * flow.workload.in_flight).for_each(|_| self.post(Role::Receive, index));
            self.post(Role::Greeting, index);
        }
        self.run_while(SETTLING_MAX, |runner| runner.traffic.greetings > 0)?;
        self.run_while(self.cluster.now() + QUIETING_MAX, |runner| !runner.cluster.network.is_empty())
    }

    /// Bytes sent and bytes sent again, by all hosts.
    fn bytes_sent(&self, hosts: usize) -> (u64, u64) {
        let stats = (0..hosts).map(|host| self.cluster.transport(host).stats());
        stats.fold((0, 0), |(sent, again), stats| (sent + stats.bytes_sent, again + stats.bytes_retransmitted))
    }
}

/// `flows` has each workload's flows together.
pub(crate) fn run<P: Policy>(
    scenario: &Scenario,
    network: &NetworkSpec,
    flows: &[Flow],
    make_policy: &(impl FnMut() -> P + Clone + Send + 'static),
) -> Result<Trial, RunError> {
    let mut rng = fastrand::Rng::with_seed(scenario.seed);
    let (network_rng, hosts) = (rng.fork(), network.topology.hosts());
    let own_cc: BTreeMap<_, _> = flows.iter().filter_map(|flow| Some((flow.from, flow.workload.cc?))).collect();
    let host = |host| {
        let mut settings = host_settings(host, network.host_links.mtu, &mut rng);
        settings.paths = scenario.paths;
        settings.receive_buffer = scenario.receive_buffer.map_or(settings.receive_buffer, |bytes| bytes as usize);
        let (cc, mut make_policy) = (own_cc.get(&host).copied(), make_policy.clone());
        let make_policy = move || -> Box<dyn Policy> {
            match cc {
                Some(cc) => Box::new(Builtin::new(cc, Balancing::Single)),
                None => Box::new(make_policy()),
            }
        };
        (settings, make_policy)
    };
    let cluster = Cluster::new(network, (0..hosts).map(host), network_rng);
    let mut traffic = Traffic {
        scenario,
        flows,
        progress: Vec::new(),
        first_of_workload: Vec::new(),
        timelines: BTreeMap::new(),
        pair_priority: BTreeMap::new(),
        due: VecDeque::new(),
        pausing: BTreeMap::new(),
        greetings: 0,
        running: flows.len(),
        origin: Time::ZERO,
    };
    for group in flows.chunk_by(|a, b| std::ptr::eq(a.workload, b.workload)) {
        traffic.first_of_workload.extend(std::iter::repeat_n(traffic.progress.len(), group.len()));
        for &Flow { workload, from, to, .. } in group {
            traffic.progress.push(Progress { last_delivery: workload.start, ..Progress::default() });
            let priority = traffic.pair_priority.entry((from.min(to), from.max(to))).or_default();
            *priority = workload.priority.max(*priority);
        }
    }
    let mut runner = Runner { cluster, traffic, connections: Vec::new() };
    for host in (0..hosts).filter(|_| scenario.scheduled) {
        runner.cluster.act(host, &mut runner.traffic, |transport, _| transport.set_class(Class::Normal, true));
    }
    runner.settle()?;

    let origin = runner.cluster.now();
    runner.traffic.origin = origin;
    runner.cluster.network.counters = Counters::default();
    runner.cluster.network.start_fault_clock();
    let mut by_start: Vec<usize> = (0..flows.len()).collect();
    by_start.sort_by_key(|&index| flows[index].workload.start);
    for index in by_start {
        let start = origin + flows[index].workload.start;
        runner.run_while(start, |runner| runner.cluster.now() < start)?;
        runner.set_class(index);
        (0..flows[index].workload.in_flight).for_each(|_| runner.post(Role::Send, index));
    }
    runner.run_while(origin + scenario.time_limit, |runner| runner.traffic.running > 0)?;

    let (sent, again) = runner.bytes_sent(hosts);
    Ok(Trial {
        ended: runner.cluster.now() - origin,
        counters: runner.cluster.network.counters,
        retransmitted: again as f64 / sent.max(1) as f64,
        flows: runner.traffic.progress,
        timelines: runner.traffic.timelines,
    })
}
