//! Hosts on a network, each driving one real [`Transport`] as the engine would.

use std::net::Ipv4Addr;

use braid_proto::policy::Policy;
use braid_proto::{Address, Arrival, ConnectionId, Ecn, Event, Failure, Instant, Settings, Transmit, Transport};

use crate::network::{ForHost, HostId, IP_AND_UDP_HEADERS, Network, NetworkSpec, Packet, Priority};
use crate::units::Time;

/// Timers of one host that may fire at one moment, and in a row with no packet either way. A sound protocol needs a
/// handful of each for a connection, so only a loop gets this far.
const TIMERS_AT_ONCE_MAX: u32 = 100;
const IDLE_TIMERS_MAX: u32 = 20_000;

/// Addresses count up from the start of the range that RFC 2544 sets aside for benchmarks.
const FIRST_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const PORT: u16 = 4000;

/// What runs above the transports.
pub(crate) trait Application {
    /// `packet` is the one whose arrival caused the event.
    fn on_event(&mut self, now: Time, host: HostId, event: Event, packet: Option<&Packet>);

    fn on_transmit(&mut self, from: HostId, to: HostId, transmit: &Transmit) -> Priority;
}

/// A host's timer keeps firing and nothing comes of it.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the timer of host {host} spins at {now:?}")]
pub(crate) struct Spin {
    host: HostId,
    now: Time,
}

enum State {
    Running,
    Paused { since: Time, unread: Vec<Packet>, room: usize },
    Killed,
}

struct Host<P> {
    transport: Transport<P>,
    state: State,
    /// The far end of each connection.
    peers: Vec<HostId>,
    receive_buffer: usize,
    nic_free_at: Time,
    nic_reminder: bool,
    timer_at: Time,
    last_timer: Time,
    timers_at_once: u32,
    idle_timers: u32,
}

pub(crate) struct Cluster<P> {
    pub network: Network,
    hosts: Vec<Host<P>>,
    /// The hosts' clock at time zero.
    epoch: Instant,
    buffer: Vec<u8>,
}

/// The default settings of a host whose interface has this MTU.
pub(crate) fn host_settings(host: HostId, mtu: u64, rng: &mut fastrand::Rng) -> Settings {
    let mut seed = [0; 32];
    rng.fill(&mut seed);
    let ip = Ipv4Addr::from_bits(FIRST_IP.to_bits() + host as u32);
    Settings { max_datagram: (mtu - IP_AND_UDP_HEADERS) as usize, ..Settings::new(ip.into(), PORT, seed) }
}

fn host_at(address: &Address) -> HostId {
    match address.socket_addr().ip() {
        std::net::IpAddr::V4(ip) => (ip.to_bits() - FIRST_IP.to_bits()) as HostId,
        std::net::IpAddr::V6(_) => unreachable!("simulated hosts have IPv4 addresses"),
    }
}

impl<P: Policy> Cluster<P> {
    pub fn new<F: FnMut() -> P + Send + 'static>(
        spec: &NetworkSpec,
        hosts: impl Iterator<Item = (Settings, F)>,
        mut rng: fastrand::Rng,
    ) -> Self {
        let mut largest = 0;
        let host = |(settings, make_policy): (Settings, F)| {
            largest = settings.max_datagram.max(largest);
            Host {
                receive_buffer: settings.receive_buffer,
                transport: Transport::new(settings, make_policy),
                state: State::Running,
                peers: Vec::new(),
                nic_free_at: Time::ZERO,
                nic_reminder: false,
                timer_at: Time::NEVER,
                last_timer: Time::NEVER,
                timers_at_once: 0,
                idle_timers: 0,
            }
        };
        let hosts = hosts.map(host).collect();
        // Policies act at moments of the wall clock, so the seed picks the date too.
        let epoch = Instant::from_nanos(rng.u64(1 << 60..1 << 61));
        Self { network: Network::new(spec, rng), hosts, epoch, buffer: vec![0; largest] }
    }

    pub fn now(&self) -> Time {
        self.network.now()
    }

    fn clock(&self) -> Instant {
        self.epoch + self.now().as_duration()
    }

    pub fn transport(&self, host: HostId) -> &Transport<P> {
        &self.hosts[host].transport
    }

    /// Calls a host's transport. What that makes it send goes once the calls of this moment are over.
    pub fn act<T>(
        &mut self,
        host: HostId,
        app: &mut impl Application,
        call: impl FnOnce(&mut Transport<P>, Instant) -> T,
    ) -> T {
        let clock = self.clock();
        let result = call(&mut self.hosts[host].transport, clock);
        self.pass_events(host, app, None);
        self.await_nic(host);
        result
    }

    pub fn connect(&mut self, from: HostId, to: HostId, app: &mut impl Application) -> Result<ConnectionId, Failure> {
        let address = self.transport(to).address();
        self.act(from, app, |transport, now| transport.connect(now, &address))
    }

    /// Whether the host has had more than one connection to `peer`.
    pub fn has_reopened(&self, host: HostId, peer: HostId) -> bool {
        self.hosts[host].peers.iter().filter(|&&other| other == peer).count() > 1
    }

    /// Stops a host's engine. Packets wait for it as long as its buffer lasts.
    pub fn pause(&mut self, id: HostId) {
        let (since, host) = (self.now(), &mut self.hosts[id]);
        if let State::Running = host.state {
            host.state = State::Paused { since, unread: Vec::new(), room: host.receive_buffer };
        }
    }

    pub fn resume(&mut self, id: HostId, app: &mut impl Application) {
        let (now, clock, host) = (self.now(), self.clock(), &mut self.hosts[id]);
        let State::Paused { since, unread, .. } = &mut host.state else { return };
        let unread = std::mem::take(unread);
        host.transport.on_polling_gap(clock, (now - *since).as_duration());
        host.state = State::Running;
        unread.iter().for_each(|packet| self.receive(packet, app));
        self.serve(id, app);
    }

    pub fn kill(&mut self, host: HostId) {
        self.hosts[host].state = State::Killed;
    }

    /// Lets one host do one thing. Returns false instead when the clock reaches `until`.
    pub fn step(&mut self, until: Time, app: &mut impl Application) -> Result<bool, Spin> {
        let id = match self.network.advance(until) {
            None => return Ok(false),
            Some(ForHost::Packet(packet)) => {
                let to = packet.to;
                match &mut self.hosts[to].state {
                    State::Running => self.receive(&packet, app),
                    State::Paused { unread, room, .. } if packet.body() <= *room => {
                        *room -= packet.body();
                        unread.push(*packet);
                    }
                    State::Paused { .. } | State::Killed => {}
                }
                to
            }
            Some(ForHost::NicFree(id)) => {
                self.hosts[id].nic_reminder = false;
                id
            }
            Some(ForHost::Timer(id)) => {
                self.fire_timer(id, app)?;
                id
            }
        };
        self.serve(id, app);
        Ok(true)
    }

    fn receive(&mut self, packet: &Packet, app: &mut impl Application) {
        let (clock, host) = (self.clock(), &mut self.hosts[packet.to]);
        let arrival = Arrival { congestion_experienced: packet.marked, ..Arrival::default() };
        let outcome = host.transport.receive(clock, &packet.head, packet.body(), arrival);
        host.idle_timers = 0;
        let Packet { from, to, path, payload, .. } = packet;
        tracing::trace!("{:?} {from}>{to} arrived: {path:?} {payload:?} {outcome:?}", self.now());
        self.pass_events(packet.to, app, Some(packet));
    }

    fn fire_timer(&mut self, id: HostId, app: &mut impl Application) -> Result<(), Spin> {
        let (now, clock, host) = (self.now(), self.clock(), &mut self.hosts[id]);
        // A reminder cannot be withdrawn, so one that an earlier deadline replaced still comes.
        if host.timer_at != now {
            return Ok(());
        }
        host.timer_at = Time::NEVER;
        if !matches!(host.state, State::Running) {
            return Ok(());
        }
        host.timers_at_once = if host.last_timer == now { host.timers_at_once + 1 } else { 0 };
        (host.last_timer, host.idle_timers) = (now, host.idle_timers + 1);
        if host.timers_at_once > TIMERS_AT_ONCE_MAX || host.idle_timers > IDLE_TIMERS_MAX {
            return Err(Spin { host: id, now });
        }
        host.transport.on_timeout(clock);
        self.pass_events(id, app, None);
        Ok(())
    }

    fn pass_events(&mut self, id: HostId, app: &mut impl Application, packet: Option<&Packet>) {
        let (now, host) = (self.now(), &mut self.hosts[id]);
        while let Some(event) = host.transport.poll_event() {
            tracing::trace!("{now:?} host {id}: {event:?}");
            if let Event::Opened { peer, .. } = &event {
                host.peers.push(host_at(peer));
            }
            app.on_event(now, id, event, packet);
        }
    }

    /// Sends one packet if the NIC has room, and arranges the host's next turn.
    fn serve(&mut self, id: HostId, app: &mut impl Application) {
        let (now, clock, host) = (self.now(), self.clock(), &mut self.hosts[id]);
        if !matches!(host.state, State::Running) {
            return;
        }
        if host.nic_free_at <= now
            && let Some(transmit) = host.transport.poll_transmit(clock, &mut self.buffer)
        {
            let (to, head) = (host.peers[transmit.connection.index()], &self.buffer[..transmit.head]);
            tracing::trace!("{now:?} {id}>{to} sent: {transmit:?} {:02x?}", &head[..head.len().min(96)]);
            host.idle_timers = 0;
            host.nic_free_at = self.network.send(Box::new(Packet {
                from: id,
                to,
                path: transmit.path,
                priority: app.on_transmit(id, to, &transmit),
                ecn_capable: transmit.ecn == Ecn::Capable,
                marked: false,
                head: head.to_vec(),
                payload: transmit.payload,
            }));
        }
        self.pass_events(id, app, None);
        self.await_nic(id);

        let host = &mut self.hosts[id];
        let Some(deadline) = host.transport.deadline() else { return };
        let at = Time::from_nanos(deadline.as_nanos().saturating_sub(self.epoch.as_nanos())).max(now);
        if at < host.timer_at {
            host.timer_at = at;
            self.network.remind(at, ForHost::Timer(id));
        }
    }

    fn await_nic(&mut self, id: HostId) {
        let host = &mut self.hosts[id];
        if host.transport.may_transmit() && !std::mem::replace(&mut host.nic_reminder, true) {
            self.network.remind(host.nic_free_at, ForHost::NicFree(id));
        }
    }
}
