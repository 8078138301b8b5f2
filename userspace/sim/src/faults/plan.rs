//! What one seed stands for: a network, its hosts, their messages and their misfortunes.

use braid_proto::limits::{CUT, EAGER_MAX, EAGER_OVERHEAD};
use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{Settings, Stream};
use fastrand::Rng;

use crate::cluster::host_settings;
use crate::network::{Effect, Fault, HostId, LinkSpec, NetworkSpec, Node, Place, Topology};
use crate::units::{Rate, Time};

/// A passing fault or a pause lasts at most this long. Even several in a row stay short of the 8 s peer time-out, so
/// they excuse nothing.
const PASSING_MAX: Time = Time::from_secs(1);

/// A pause that outlasts the peer time-out.
const COMA: Time = Time::from_secs(10);

/// Anything slower would hold a packet in a full queue for a good part of the peer time-out.
const RATE_MIN: u64 = 10_000_000;

const MTUS: [u64; 6] = [1228, 1280, 1500, 3498, 4096, 9000];

/// With this many paths, each pair of hosts is all but sure to have plenty that avoid a dead spine.
const PATHS_TO_SURVIVE: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct HostPlan {
    pub settings: Settings,
    pub cc: Congestion,
    pub lb: Balancing,
}

/// The nth send and the nth receive on a stream. Either may never be posted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub from: HostId,
    pub to: HostId,
    pub stream: Stream,
    pub len: u64,
    pub capacity: u64,
    pub send_at: Time,
    pub receive_at: Time,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Send(usize),
    Receive(usize),
    Pause(HostId),
    Resume(HostId),
    Kill(HostId),
    Close(HostId),
}

#[derive(Debug)]
pub(super) struct Plan {
    pub network: NetworkSpec,
    pub hosts: Vec<HostPlan>,
    pub messages: Vec<Message>,
    /// In order of time.
    pub actions: Vec<(Time, Action)>,
    /// A host that will be out of reach for longer than the peer time-out, and from when.
    pub lost_host: Option<(HostId, Time)>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// A number up to `max` whose length in bits is uniform, so that every scale is as likely.
fn any_scale(rng: &mut Rng, min: u64, max: u64) -> u64 {
    let bits = rng.u32(min.max(1).ilog2()..=max.max(min).max(1).ilog2());
    rng.u64(1 << bits..2 << bits).min(max).max(min)
}

impl Plan {
    pub fn new(rng: &mut Rng) -> Self {
        // Most seeds are tiny, so that a million run in minutes; the rest reach steady state.
        let (hosts_max, messages_max, bytes_max) = match rng.u32(..200) {
            0 => (16, 200, 4 << 20),
            1..20 => (6, 24, 512 << 10),
            _ => (3, 8, 96 << 10),
        };
        let network = network(rng);
        let active = network.topology.hosts().min(rng.usize(2..=hosts_max));
        let mut cast: Vec<HostId> = (0..network.topology.hosts()).collect();
        rng.shuffle(&mut cast);
        cast.truncate(active);

        let hosts = hosts(rng, &network);
        let mut plan = Self { network, hosts, messages: Vec::new(), actions: Vec::new(), lost_host: None };
        // Roughly how long the traffic lasts, so that what happens happens during it.
        let links = plan.network.spine_links;
        let span = Time(any_scale(rng, 8, 64) * links.delay.0)
            + links.rate.time_for(any_scale(rng, 4096, bytes_max)).min(PASSING_MAX);
        let count = rng.usize(1..=messages_max);
        plan.add_messages(rng, &cast, count, bytes_max, span);
        plan.add_network_faults(rng, &cast, span);
        plan.add_host_faults(rng, &cast, span);
        plan.actions.retain(|&(at, _)| at != Time::NEVER);
        plan.actions.sort_by_key(|&(at, _)| at);
        plan
    }

    fn add_messages(&mut self, rng: &mut Rng, cast: &[HostId], count: usize, mut bytes_left: u64, span: Time) {
        let streams = [(0, 0), (0, 1), (1, 0), (u32::MAX, u32::MAX), (rng.u32(..), rng.u32(..))];
        let streams = &streams[..rng.usize(1..=streams.len())];
        let incast = one_in(rng, 4);
        for index in 0..count {
            let receiver = if incast { 0 } else { rng.usize(..cast.len()) };
            let (from, to) = (cast[(receiver + rng.usize(1..cast.len())) % cast.len()], cast[receiver]);
            let (channel, tag) = pick(rng, streams);
            let stream = Stream { channel, tag };
            let len = match rng.u32(..12) {
                0 => 0,
                1 => rng.u64(1..40) * CUT + rng.u64(..3) - 1,
                2 => EAGER_MAX + rng.u64(..3) - 1,
                3 => rng.u64(..=bytes_left),
                _ => any_scale(rng, 1, bytes_left),
            }
            .min(bytes_left);
            bytes_left -= len;
            let capacity = match rng.u32(..16) {
                0 if len > 0 => len - any_scale(rng, 1, len),
                1..5 => len + any_scale(rng, 1, 1 << 33),
                _ => len,
            };
            let mut moment = || match rng.u32(..64) {
                0 => Time::NEVER,
                1 => Time(any_scale(rng, span.0, Time::from_secs(12).0)),
                2..24 => Time::ZERO,
                _ => Time(rng.u64(..=span.0)),
            };
            let (mut send_at, mut receive_at) = (moment(), moment());
            if let Some(last) =
                self.messages.iter().rfind(|last| (last.from, last.to, last.stream) == (from, to, stream))
            {
                (send_at, receive_at) = (send_at.max(last.send_at), receive_at.max(last.receive_at));
            }
            self.messages.push(Message { from, to, stream, len, capacity, send_at, receive_at });
            self.actions.extend([(send_at, Action::Send(index)), (receive_at, Action::Receive(index))]);
        }
    }

    fn add_network_faults(&mut self, rng: &mut Rng, cast: &[HostId], span: Time) {
        let (topology, rate) = (self.network.topology, self.network.spine_links.rate);
        // `single` is the baseline that stays on a broken path.
        let adaptive = self.hosts.iter().all(|host| host.lb != Balancing::Single);
        let mut can_lose_spine = adaptive
            && topology.spines_per_pod > 1
            && self.hosts.iter().all(|host| host.settings.paths.min(host.settings.flow_budget) >= PATHS_TO_SURVIVE);
        for _ in 0..rng.u32(..5) {
            let (host, spine) = (pick(rng, cast), rng.usize(..topology.spines()));
            let leaf = Node::Leaf(host / topology.hosts_per_leaf);
            let place = match rng.u32(..8) {
                0 | 1 => Place::Node(Node::Host(host)),
                2 => Place::Node(leaf),
                3 => Place::Spines,
                4 => Place::Link(leaf, Node::Spine(spine)),
                _ => Place::Node(Node::Spine(spine)),
            };
            let one_spine = matches!(place, Place::Link(..) | Place::Node(Node::Spine(_)));
            let slower = Rate((rate.0 / any_scale(rng, 2, 100)).max(RATE_MIN));
            // Each effect, and whether the protocol must bear it for ever.
            let (effect, bearable) = match rng.u32(..12) {
                0..3 => (Effect::Lossy(any_scale(rng, 5, 100) as f64 / 1000.0), true),
                3 => (Effect::Lossy(0.1 + 0.6 * rng.f64()), false),
                4 => (Effect::Duplicating(0.5 * rng.f64()), true),
                5 | 6 => (Effect::Reordering(0.5 * rng.f64(), Time(any_scale(rng, span.0 / 64, span.0 / 2))), true),
                7 => (Effect::Dead, one_spine && std::mem::take(&mut can_lose_spine)),
                8 => {
                    let period = Time(any_scale(rng, span.0 / 16, span.0));
                    (Effect::Flapping(period), one_spine && std::mem::take(&mut can_lose_spine))
                }
                9 => (Effect::Mtu(pick(rng, &MTUS[..5])), adaptive || matches!(place, Place::Node(Node::Host(_)))),
                10 => (Effect::Slow(slower), true),
                _ => (Effect::Policer { rate: slower, burst: any_scale(rng, 10_000, 100_000) }, true),
            };
            let from = rng.bool().then(|| Time(rng.u64(..=span.0)));
            let passing = from.unwrap_or_default() + Time(any_scale(rng, span.0 / 8, PASSING_MAX.0)).min(PASSING_MAX);
            let until = if bearable && !one_in(rng, 4) { Time::NEVER } else { passing };
            self.network.faults.push(Fault { place, effect, from, until });
        }
    }

    fn add_host_faults(&mut self, rng: &mut Rng, cast: &[HostId], span: Time) {
        let moment = |rng: &mut Rng| (pick(rng, cast), Time(rng.u64(..=2 * span.0)));
        if one_in(rng, 4) {
            let (host, at) = moment(rng);
            let length = Time(any_scale(rng, span.0 / 16, PASSING_MAX.0)).min(PASSING_MAX);
            self.actions.extend([(at, Action::Pause(host)), (at + length, Action::Resume(host))]);
        }
        if one_in(rng, 8) {
            let (host, at) = moment(rng);
            self.actions.push((at, Action::Close(host)));
        }
        if one_in(rng, 10) {
            let (host, at) = moment(rng);
            self.lost_host = Some((host, at));
            let place = Place::Node(Node::Host(host));
            match rng.u32(..4) {
                0 => self.actions.extend([(at, Action::Pause(host)), (at + COMA, Action::Resume(host))]),
                1 => {
                    self.network.faults.push(Fault { place, effect: Effect::Dead, from: Some(at), until: Time::NEVER })
                }
                _ => self.actions.push((at, Action::Kill(host))),
            }
        }
    }
}

fn network(rng: &mut Rng) -> NetworkSpec {
    let pods = if one_in(rng, 8) { 2 } else { 1 };
    let topology = Topology {
        pods,
        leaves_per_pod: rng.usize(2..=3),
        spines_per_pod: rng.usize(1..=4),
        cores_per_spine: if pods == 1 { 0 } else { rng.usize(1..=2) },
        hosts_per_leaf: if one_in(rng, 4) { rng.usize(2..=3) } else { 1 },
    };
    let queue = any_scale(rng, 10_000, 512 << 10);
    let spine_links = LinkSpec {
        rate: Rate(any_scale(rng, 4 * RATE_MIN, 400_000_000_000)),
        delay: Time::from_nanos(any_scale(rng, 200, 500_000)),
        spread: Time::ZERO,
        queue,
        ecn: rng.bool().then(|| rng.u64(..queue)),
        burst: pick(rng, &[0, 0, 32 << 10]),
        mtu: if one_in(rng, 6) { pick(rng, &MTUS) } else { 9000 },
    };
    let host_links = LinkSpec { rate: Rate(spine_links.rate.0 * rng.u64(1..=4)), mtu: 9000, ..spine_links };
    let nic_rate = Rate(host_links.rate.0 * pick(rng, &[1, 1, 16]));
    NetworkSpec { topology, host_links, spine_links, core_links: spine_links, nic_rate, faults: Vec::new() }
}

fn hosts(rng: &mut Rng, network: &NetworkSpec) -> Vec<HostPlan> {
    let first_sequence = pick(rng, &[0, u32::MAX, u32::MAX, u32::MAX / 2]).wrapping_sub(rng.u32(..3));
    let traits = |rng: &mut Rng| {
        let paths = pick(rng, &[1, 2, 8, 64, 64, 256]);
        (pick(rng, &MTUS), paths, pick(rng, Congestion::ALL), pick(rng, Balancing::ALL))
    };
    let (common, mixed) = (traits(rng), one_in(rng, 3));
    let host = |host| {
        let (mtu, paths, cc, lb) = if mixed { traits(rng) } else { common };
        let defaults = host_settings(host, mtu, rng);
        let settings = Settings {
            paths,
            first_sequence,
            first_packet: pick(rng, &[0_u64, 1 << 16, 1 << 32, 1 << 62]).saturating_sub(rng.u64(..40)),
            flow_budget: if one_in(rng, 16) { 16 } else { defaults.flow_budget },
            receive_buffer: pick(rng, &[16 << 10, 208 << 10, defaults.receive_buffer]),
            long_credit: pick(rng, &[0, 0, 200_000, 64 << 20]),
            eager_credit: pick(rng, &[0, EAGER_OVERHEAD as u32, 4096, 70_000, 1 << 20, 1 << 20]),
            ..defaults
        };
        HostPlan { settings, cc, lb }
    };
    (0..network.topology.hosts()).map(host).collect()
}
