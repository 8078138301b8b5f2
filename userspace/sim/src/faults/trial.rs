//! Playing one seed's plan, with the checker watching.

use braid_proto::policy::Builtin;
use braid_proto::{Event, Transmit};

use super::checker::{Check, Checker, Side, cause_of};
use super::plan::{Action, HostPlan, Plan};
use crate::cluster::{Application, Cluster};
use crate::network::{HostId, Packet, Priority};
use crate::units::Time;

/// After the last action, everything must end within this. It is several peer time-outs, and over ten times what the
/// slowest link needs for the largest plan.
const ENDING_MAX: Time = Time::from_secs(60);

/// Steps in one run. The largest plans take under a tenth of this, so only a livelock gets here.
const STEPS_MAX: u64 = 2_000_000;

/// Stands between the protocol and the checker, so that a test can show the checker a broken protocol.
pub(super) type Relay = fn(Event, &mut dyn FnMut(Event));

/// What a sound run did.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub succeeded: u64,
    pub failed: u64,
    pub packets: u64,
}

struct Watcher<'a> {
    checker: Checker<'a>,
    relay: Relay,
    packets: u64,
    verdict: Check,
}

impl Application for Watcher<'_> {
    fn on_event(&mut self, now: Time, host: HostId, event: Event, packet: Option<&Packet>) {
        (self.relay)(event, &mut |event| {
            if self.verdict.is_ok() {
                let check = self.checker.on_event(now, host, &event, packet);
                self.verdict = check.map_err(|broken| format!("{broken}; host {host} at {now:?}: {event:?}"));
            }
        });
    }

    fn on_transmit(&mut self, from: HostId, to: HostId, transmit: &Transmit) -> Priority {
        self.packets += 1;
        if self.verdict.is_ok() {
            let check = self.checker.on_transmit(from, to, transmit);
            self.verdict = check.map_err(|broken| format!("{broken}; host {from}: {transmit:?}"));
        }
        0
    }
}

struct Trial<'a> {
    plan: &'a Plan,
    cluster: Cluster<Builtin>,
    watcher: Watcher<'a>,
    steps: u64,
}

impl Trial<'_> {
    fn run_while(&mut self, until: Time, busy: impl Fn(&Self) -> bool) -> Check {
        while self.watcher.verdict.is_ok() && busy(self) {
            if !self.cluster.step(until, &mut self.watcher).map_err(|spin| spin.to_string())? {
                break;
            }
            self.steps += 1;
            if self.steps > STEPS_MAX {
                return Err(format!("the hosts never come to rest: {STEPS_MAX} steps by {:?}", self.cluster.now()));
            }
        }
        self.watcher.verdict.clone()
    }

    fn post(&mut self, side: Side, index: usize) -> Check {
        let (message, op) = (self.plan.messages[index], side.op(index));
        let (host, peer) = if side == Side::Send { (message.from, message.to) } else { (message.to, message.from) };
        if self.watcher.checker.is_alive(host) {
            let connection = self.cluster.connect(host, peer, &mut self.watcher);
            let connection = connection.map_err(|failure| format!("a connection was refused: {failure:?}"))?;
            // Its other side ended with the last connection, so on this one it would rightly wait for ever.
            if self.cluster.has_reopened(host, peer) && self.watcher.checker.has_failed(index) {
                return Ok(());
            }
            self.watcher.checker.on_post(side, index);
            self.cluster.act(host, &mut self.watcher, |transport, _| match side {
                Side::Send => transport.send(connection, message.stream, message.len, op),
                Side::Receive => transport.recv(connection, message.stream, message.capacity, op),
            });
        }
        Ok(())
    }

    fn perform(&mut self, action: Action) -> Check {
        tracing::debug!("{:?} {action:?}", self.cluster.now());
        match action {
            Action::Send(index) => self.post(Side::Send, index)?,
            Action::Receive(index) => self.post(Side::Receive, index)?,
            Action::Pause(host) => self.cluster.pause(host),
            Action::Resume(host) => self.cluster.resume(host, &mut self.watcher),
            Action::Kill(host) => {
                self.cluster.kill(host);
                self.watcher.checker.on_kill(host);
            }
            Action::Close(host) if self.watcher.checker.is_alive(host) => {
                self.watcher.checker.on_close(host);
                self.cluster.act(host, &mut self.watcher, |transport, now| transport.close(now, &cause_of(host)));
            }
            Action::Close(_) => {}
        }
        Ok(())
    }

    fn play(&mut self) -> Check {
        self.cluster.network.start_fault_clock();
        for &(at, action) in &self.plan.actions {
            self.run_while(at, |trial| trial.cluster.now() < at)?;
            self.perform(action)?;
        }
        self.run_while(self.cluster.now() + ENDING_MAX, |trial| trial.watcher.checker.awaited > 0)?;
        self.watcher.checker.check_ended(false)?;
        // Stragglers and duplicates must meet open connections whose operations are over.
        self.run_while(self.cluster.now() + ENDING_MAX, |trial| !trial.cluster.network.is_empty())?;

        let living: Vec<HostId> =
            (0..self.plan.hosts.len()).filter(|&host| self.watcher.checker.is_alive(host)).collect();
        living.iter().try_for_each(|&host| self.perform(Action::Close(host)))?;
        let any_open = |trial: &Self| living.iter().any(|&host| !trial.cluster.transport(host).is_closed());
        self.run_while(self.cluster.now() + ENDING_MAX, any_open)?;
        if any_open(self) {
            return Err("a host never finished closing".into());
        }
        let checker = &self.watcher.checker;
        checker.check_ended(true)?;
        living.iter().try_for_each(|&host| checker.check_released(host, self.cluster.transport(host).stashed()))
    }
}

pub(super) fn run(seed: u64, relay: Relay) -> Result<Tally, String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = &Plan::new(&mut rng);
    tracing::debug!("seed {seed}: {:?}", plan.network);
    plan.hosts.iter().enumerate().for_each(|(index, host)| tracing::debug!("host {index}: {host:?}"));
    plan.messages.iter().enumerate().for_each(|(index, message)| tracing::debug!("message {index}: {message:?}"));

    let hosts =
        plan.hosts.iter().cloned().map(|HostPlan { settings, cc, lb }| (settings, move || Builtin::new(cc, lb)));
    let watcher = Watcher { checker: Checker::new(plan), relay, packets: 0, verdict: Ok(()) };
    let mut trial = Trial { plan, cluster: Cluster::new(&plan.network, hosts, rng), watcher, steps: 0 };
    trial.play()?;
    let Watcher { checker, packets, .. } = trial.watcher;
    Ok(Tally { succeeded: checker.succeeded, failed: checker.failed, packets })
}
