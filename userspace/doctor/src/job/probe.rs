//! The measurements that one rank makes, each through braid itself and each bounded in time.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid::{Channel, Completion, Group, Rank, Region, Transfer};
use serde::{Deserialize, Serialize};

const GREETING: u32 = 0;
const PING: u32 = 1;
const BULK: u32 = 2;

/// Enough for a steady median, unless the peer is so slow that time runs out.
const PINGS: usize = 41;
/// The fewest whose median leaves out one pause of a host.
const PINGS_MIN: usize = 3;
/// For each direction of each pair: several round trips of even a slow network, and quick for a hundred hosts.
const MEASURING_TIME: Duration = Duration::from_millis(250);
/// A message doubles between these until it takes a good part of the time, which hides its handshake and any burst.
const FIRST_MESSAGE: usize = 128 << 10;
const LARGEST_MESSAGE: usize = 32 << 20;
/// The rate is the best of this many last messages, so that one pause of a host does not count.
const MESSAGES_JUDGED: usize = 3;
/// As many as are sure to fit in one line to rank 0.
const FAULTS_TOLD: usize = 128;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Task {
    Rest,
    GreetAll,
    Ping(usize),
    Echo(usize),
    Send(usize),
    Receive(usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// Who answered, by rank, and whether any of braid's packets came at all.
    Greeted {
        answered: Vec<bool>,
        heard: bool,
        /// What this host itself shows to be wrong with the way to some that did not answer.
        faults: Vec<(usize, String)>,
    },
    RoundTrip {
        micros: f64,
    },
    Sent {
        gbit: f64,
        packet_bytes: Option<usize>,
    },
    Failed(String),
}

/// It takes at most twice `timeout`, and the measuring time.
pub fn perform(group: &Group, task: Task, timeout: Duration) -> Outcome {
    let probe = Probe { group, timeout, deadline: Instant::now() + 2 * timeout + MEASURING_TIME };
    let outcome = match task {
        Task::Rest => Ok(Outcome::Done),
        Task::GreetAll => Ok(probe.greet_all()),
        Task::Ping(peer) => probe.ping(peer),
        Task::Echo(peer) => probe.echo(peer),
        Task::Send(peer) => probe.send(peer),
        Task::Receive(peer) => probe.receive(peer),
    };
    outcome.unwrap_or_else(|error| Outcome::Failed(error.to_string()))
}

struct Probe<'a> {
    group: &'a Group,
    timeout: Duration,
    deadline: Instant,
}

impl Probe<'_> {
    fn channel(&self, peer: usize) -> Result<Channel> {
        Ok(self.group.connection(Rank(peer))?.channel(0))
    }

    fn finish(&self, transfer: Transfer) -> Result<Completion> {
        let in_time = transfer.wait_for(self.deadline.saturating_duration_since(Instant::now()));
        ensure!(in_time, "a transfer did not end in {:.0?}", 2 * self.timeout);
        Ok(transfer.wait()?)
    }

    /// A send ends when the peer's engine has acknowledged it, which shows that packets pass both ways.
    fn greet_all(&self) -> Outcome {
        let greet = |peer| anyhow::Ok(self.channel(peer)?.send(GREETING, Region::zeroed(1)?));
        let greetings: Vec<_> = (0..self.group.world()).map(greet).collect();
        let outcomes: Vec<_> = greetings.into_iter().map(|greeting| self.finish(greeting?)).collect();
        let fault = |peer: usize| Some((peer, self.local_fault(peer, outcomes[peer].as_ref().err()?)?));
        Outcome::Greeted {
            answered: outcomes.iter().map(Result::is_ok).collect(),
            heard: self.group.endpoint().stats().packets_received > 0,
            faults: (0..outcomes.len()).filter_map(fault).take(FAULTS_TOLD).collect(),
        }
    }

    fn local_fault(&self, peer: usize, error: &anyhow::Error) -> Option<String> {
        if let Some(braid::Error::Link(error)) = error.downcast_ref() {
            return Some(error.to_string());
        }
        let [own, peer] = [self.group.endpoint().address(), self.group.address(Rank(peer))?];
        braid_link::reverse_path_fault(own.socket_addr().ip(), peer.socket_addr().ip())
    }

    /// An empty message ends the echoes, as it ends a stream.
    fn ping(&self, peer: usize) -> Result<Outcome> {
        let (channel, started, mut times) = (self.channel(peer)?, Instant::now(), Vec::new());
        while times.len() < PINGS_MIN || (times.len() < PINGS && started.elapsed() < MEASURING_TIME) {
            let (echo, ping, sent) = (channel.recv(PING, Region::zeroed(1)?), Region::zeroed(1)?, Instant::now());
            drop(channel.send(PING, ping));
            self.finish(echo)?;
            times.push(sent.elapsed());
        }
        self.finish(channel.send(PING, Region::zeroed(0)?))?;
        times.sort();
        Ok(Outcome::RoundTrip { micros: times[times.len() / 2].as_secs_f64() * 1e6 })
    }

    fn echo(&self, peer: usize) -> Result<Outcome> {
        let channel = self.channel(peer)?;
        loop {
            match self.finish(channel.recv(PING, Region::zeroed(1)?))? {
                Completion { len: 0, .. } => return Ok(Outcome::Done),
                Completion { region, .. } => drop(channel.send(PING, region)),
            }
        }
    }

    fn send(&self, peer: usize) -> Result<Outcome> {
        let (channel, mut message) = (self.channel(peer)?, Region::zeroed(FIRST_MESSAGE)?);
        let (mut spent, mut rates) = (Duration::ZERO, Vec::new());
        while rates.len() < MESSAGES_JUDGED || spent < MEASURING_TIME {
            let started = Instant::now();
            message = self.finish(channel.send(BULK, message))?.region;
            let took = started.elapsed();
            spent += took;
            rates.push(message.len() as f64 * 8e-9 / took.as_secs_f64());
            if took < MEASURING_TIME / 8 && message.len() < LARGEST_MESSAGE {
                message = Region::zeroed(2 * message.len())?;
            }
        }
        self.finish(channel.send(BULK, Region::zeroed(0)?))?;
        let gbit = rates.iter().rev().take(MESSAGES_JUDGED).copied().fold(0.0, f64::max);
        Ok(Outcome::Sent { gbit, packet_bytes: self.packet_bytes(peer) })
    }

    fn receive(&self, peer: usize) -> Result<Outcome> {
        let (channel, mut buffer) = (self.channel(peer)?, Region::zeroed(LARGEST_MESSAGE)?);
        loop {
            match self.finish(channel.recv(BULK, buffer))? {
                Completion { len: 0, .. } => return Ok(Outcome::Done),
                Completion { region, .. } => buffer = region,
            }
        }
    }

    /// The protocol has searched for the largest datagram while the data flowed.
    fn packet_bytes(&self, peer: usize) -> Option<usize> {
        let address = self.group.address(Rank(peer))?;
        let ip_and_udp_headers = if address.socket_addr().is_ipv4() { 28 } else { 48 };
        let stats = self.group.endpoint().peers().into_iter().find(|stats| stats.address == address)?;
        Some(stats.datagram + ip_and_udp_headers)
    }
}
