//! Runs the surveys of the busiest peers, one round of probes at a time.

use std::time::Instant;

use braid_link::{Probe, Tracer};

use crate::message::{Name, Peer, Route, Routes, TRACED_PEERS_MAX};
use crate::routes::{Question, Survey};
use crate::tuning::probing::{LEAST_SHARE, RETRACE_AFTER, ROUND, ROUND_INTERVAL, ROUND_LIMIT};

use braid_proto::Address;

struct Traced {
    address: Address,
    survey: Survey,
    ended: Option<Instant>,
    /// The routes that an earlier survey found stand until this one is over.
    is_repeat: bool,
    routes: Option<Vec<Route>>,
    is_reported: bool,
}

struct Round {
    peer: Address,
    probes: Vec<(Question, Option<Probe>)>,
    began: Instant,
}

#[derive(Default)]
pub(crate) struct Probing {
    /// In the order of their turns.
    peers: Vec<Traced>,
    round: Option<Round>,
    has_warned: bool,
}

impl Probing {
    /// `peers` are the busiest first. One that is being traced stays for as long as it gets any traffic.
    pub fn follow(&mut self, tracer: Option<&Tracer>, peers: &[(Address, Peer)]) {
        self.peers.retain(|traced| peers.iter().any(|(address, peer)| *address == traced.address && peer.share > 0.0));
        for &(address, _) in peers.iter().filter(|(_, peer)| peer.share >= LEAST_SHARE) {
            if self.peers.len() < TRACED_PEERS_MAX && self.peers.iter().all(|traced| traced.address != address) {
                let survey = Survey::new(tracer.map(Tracer::ports).unwrap_or_default());
                let routes = tracer.is_none().then(Vec::new);
                self.peers.push(Traced { address, survey, ended: None, is_repeat: false, routes, is_reported: false });
            }
        }
    }

    pub fn advance(&mut self, tracer: &Tracer, now: Instant) {
        if let Some(round) = &mut self.round {
            if let Some(traced) = self.peers.iter_mut().find(|traced| traced.address == round.peer) {
                traced.collect(&mut round.probes);
            }
            if now < round.began + if round.probes.is_empty() { ROUND_INTERVAL } else { ROUND_LIMIT } {
                return;
            }
        }
        // The old probes go first, since the new ones may be on the same ports.
        self.round = None;
        let is_due = |traced: &Traced| traced.ended.is_none_or(|ended| now >= ended + RETRACE_AFTER);
        let Some(turn) = self.peers.iter().position(is_due) else { return };
        let mut traced = self.peers.remove(turn);
        if traced.ended.take().is_some() {
            (traced.survey, traced.is_repeat) = (Survey::new(tracer.ports()), true);
        }
        let found = traced.survey.routes();
        let questions = traced.survey.ask(ROUND);
        traced.ended = questions.is_empty().then_some(now);
        if found.is_some() && found != traced.routes && (!traced.is_repeat || traced.ended.is_some()) {
            (traced.routes, traced.is_reported) = (found, false);
        }
        let probes = questions.into_iter().map(|question| (question, self.send(tracer, &traced, question))).collect();
        self.round = Some(Round { peer: traced.address, probes, began: now });
        self.peers.push(traced);
    }

    fn send(&mut self, tracer: &Tracer, traced: &Traced, question: Question) -> Option<Probe> {
        let (to, plain_port) = (traced.address.socket_addr(), traced.address.plain_port());
        let tcp_port = traced.address.presence_port().unwrap_or(0);
        let sent = match question.source {
            None => tracer.sound(to.ip(), question.ttl),
            Some(source) => tracer.trace(traced.survey.port(source), to, [plain_port, tcp_port], question.ttl),
        };
        if let Err(cause) = &sent
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("cannot send a probe towards {}, so the scheduler may not see its routes: {cause}", to.ip());
        }
        sent.ok()
    }

    /// Routes that the scheduler has not heard.
    pub fn take_news(&mut self) -> Option<Routes> {
        let traced = self.peers.iter_mut().find(|traced| !traced.is_reported && traced.routes.is_some())?;
        traced.is_reported = true;
        Some(Routes { peer: Name::of(&traced.address), routes: traced.routes.clone()? })
    }

    /// For a scheduler that has heard nothing yet.
    pub fn report_again(&mut self) {
        self.peers.iter_mut().for_each(|traced| traced.is_reported = false);
    }
}

impl Traced {
    /// Takes in the answers that have come, and keeps the probes that still wait for one.
    fn collect(&mut self, probes: &mut Vec<(Question, Option<Probe>)>) {
        probes.retain(|(question, probe)| {
            let echo = probe.as_ref().and_then(Probe::echo);
            echo.inspect(|&echo| self.survey.hear(*question, echo)).is_none()
        });
        probes.retain(|(question, _)| !self.survey.is_beyond_the_peer(*question));
    }
}
