//! Which probes to send towards one peer, and what their answers say of its routes. No sockets, no clock.
//!
//! Switches answer few probes: Linux gives a host six, then one a second. So each hop is asked about only until it is
//! seen to follow from the hops before it, as the far leaf's does from the spine's. Only a fork needs every port.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use braid_link::Echo;

use crate::message::{HOPS_MAX, Route};
use crate::tuning::routes::{
    CONFIRMATIONS, FIRST_CONFIRMATIONS, FIRST_PORTS, FIRST_TTL, PORTS_A_ROUTE, SOUNDINGS, TRIES,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Question {
    /// The source port's place in the survey. Without one, it asks how far off the peer is.
    pub source: Option<usize>,
    pub ttl: u8,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    answer: Option<IpAddr>,
    tries: u8,
}

pub(crate) struct Survey {
    ports: Vec<u16>,
    soundings: u8,
    /// The least time to live with which a sounding arrived.
    distance: u8,
    /// For each hop that has answered a sounding, by its time to live: what each port has learned of it.
    hops: BTreeMap<u8, Vec<Cell>>,
}

/// What follows from the answers so far.
#[derive(Default)]
struct Reading {
    /// By port: its links, if it has answers from every fork.
    routes: Vec<Option<Vec<IpAddr>>>,
    /// Each with whether its hop is a fork.
    questions: Vec<(Question, bool)>,
    is_forked: bool,
}

impl Survey {
    pub fn new(ports: Vec<u16>) -> Self {
        Self { ports, soundings: 0, distance: FIRST_TTL + HOPS_MAX as u8, hops: BTreeMap::new() }
    }

    pub fn port(&self, source: usize) -> u16 {
        self.ports[source]
    }

    fn unsounded(&self) -> Vec<Question> {
        let is_open = |ttl: &u8| self.soundings < SOUNDINGS && !self.hops.contains_key(ttl);
        (FIRST_TTL..self.distance).filter(is_open).map(|ttl| Question { source: None, ttl }).collect()
    }

    /// The next probes, at most one from each port. None when the survey is over.
    pub fn ask(&mut self, most: usize) -> Vec<Question> {
        let mut asked = self.unsounded();
        self.soundings += u8::from(!asked.is_empty());
        let mut open = self.read(FIRST_CONFIRMATIONS).questions;
        if open.is_empty() {
            open = self.read(CONFIRMATIONS).questions;
        }
        // Ports that went unanswered wait for the others, since their switch is probably out of answers.
        open.sort_by_key(|(question, _)| {
            question.source.map(|source| (self.hops[&question.ttl][source].tries, source))
        });
        // The few questions about the other hops must not wait until a fork has heard from every port.
        let others = open.iter().filter(|(_, is_fork)| !is_fork).take(most / 4);
        for &(question, _) in others.chain(&open) {
            if asked.len() < most && asked.iter().all(|other| other.source != question.source) {
                self.cell(question).into_iter().for_each(|cell| cell.tries += 1);
                asked.push(question);
            }
        }
        asked
    }

    fn cell(&mut self, question: Question) -> Option<&mut Cell> {
        self.hops.get_mut(&question.ttl)?.get_mut(question.source?)
    }

    pub fn hear(&mut self, question: Question, echo: Echo) {
        match (question.source, echo) {
            (None, Echo::Arrived) => self.distance = self.distance.min(question.ttl),
            (None, Echo::Hop(_)) => {
                _ = self.hops.entry(question.ttl).or_insert(vec![Cell::default(); self.ports.len()])
            }
            (Some(_), Echo::Hop(address)) => {
                self.cell(question).into_iter().for_each(|cell| cell.answer = Some(address))
            }
            (Some(_), Echo::Arrived) => {}
        }
    }

    /// Whether a sounding has not been answered, which is no sign of a rate limit once the distance is known.
    pub fn is_beyond_the_peer(&self, question: Question) -> bool {
        question.ttl >= self.distance
    }

    /// The routes, once enough is known; none if no switch shows itself.
    pub fn routes(&self) -> Option<Vec<Route>> {
        let reading = self.read(FIRST_CONFIRMATIONS);
        let is_over = reading.questions.is_empty() && self.unsounded().is_empty();
        let mut routes = BTreeMap::<Vec<IpAddr>, Vec<u16>>::new();
        for (hops, &port) in reading.routes.into_iter().zip(&self.ports) {
            hops.filter(|hops| !hops.is_empty())
                .into_iter()
                .for_each(|hops| routes.entry(hops).or_default().push(port));
        }
        if !is_over {
            routes.retain(|_, ports| ports.len() >= PORTS_A_ROUTE);
        }
        let is_enough = reading.is_forked && routes.values().map(Vec::len).sum::<usize>() >= FIRST_PORTS;
        (is_over || is_enough).then(|| routes.into_iter().map(|(hops, ports)| Route { hops, ports }).collect())
    }

    fn read(&self, confirmations: usize) -> Reading {
        let everyone = || vec![Some(Vec::new()); self.ports.len()];
        // By port: its answers from the forks so far.
        let mut keys: Vec<Option<Vec<IpAddr>>> = everyone();
        let (mut reading, mut common) = (Reading { routes: everyone(), ..Reading::default() }, Vec::new());
        for (&ttl, cells) in &self.hops {
            let (mut leads_to, mut confirmed, mut is_fork) = (HashMap::new(), 0, false);
            for (key, answer) in keys.iter().zip(cells).filter_map(|(key, cell)| key.clone().zip(cell.answer)) {
                match leads_to.insert(key, answer) {
                    Some(earlier) if earlier == answer => confirmed += 1,
                    Some(_) => is_fork = true,
                    None => {}
                }
            }
            let only = leads_to.values().next().filter(|first| !is_fork && leads_to.values().all(|hop| hop == *first));
            common.extend(only);
            let (mut unconfirmed, mut asked_after) = (confirmations.saturating_sub(confirmed), Vec::new());
            for (source, cell) in cells.iter().enumerate() {
                let Some(key) = keys[source].clone() else { continue };
                if cell.answer.is_none() && cell.tries < TRIES {
                    let is_new = !leads_to.contains_key(&key) && !asked_after.contains(&key);
                    if is_fork || is_new || unconfirmed > 0 {
                        unconfirmed = unconfirmed.saturating_sub((!is_new).into());
                        reading.questions.push((Question { source: Some(source), ttl }, is_fork));
                        asked_after.push(key.clone());
                    }
                }
                let hop = if is_fork { cell.answer } else { leads_to.get(&key).copied().filter(|_| only.is_none()) };
                reading.routes[source].iter_mut().for_each(|route| route.extend(hop));
                if is_fork {
                    keys[source] = hop.map(|hop| [key, vec![hop]].concat());
                    reading.routes[source].take_if(|_| hop.is_none());
                }
            }
            reading.is_forked |= is_fork;
        }
        // Beside a fork, an address that every route has is a switch's own, and not that of one link into it.
        if !reading.is_forked {
            reading.routes.fill(Some(common));
        }
        reading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Surveys a fabric whose switches give six answers and then one a round, as Linux does with a round a second.
    /// `route` gives a port's hops after the first, as switch and interface. Returns the routes after each round.
    fn survey(arrives: bool, route: impl Fn(u16) -> Vec<Option<(u8, u8)>>) -> Vec<Option<Vec<Route>>> {
        let (mut survey, mut spent, mut history) = (Survey::new((0..256).collect()), HashMap::new(), Vec::new());
        loop {
            let questions = survey.ask(32);
            if questions.is_empty() {
                return history;
            }
            for question in questions {
                let hops = route(question.source.map_or(999, |source| survey.port(source)));
                match hops.get(usize::from(question.ttl - FIRST_TTL)) {
                    None if question.source.is_some() => panic!("a probe reached the peer's socket"),
                    None if arrives => survey.hear(question, Echo::Arrived),
                    Some(&Some((switch, interface))) if *spent.entry(switch).or_insert(0) < 6 + history.len() => {
                        *spent.get_mut(&switch).unwrap() += 1;
                        survey.hear(question, Echo::Hop([10, 0, switch, interface].into()));
                    }
                    _ => {}
                }
            }
            history.push(survey.routes());
        }
    }

    fn hash(port: u16, salt: u64, ways: u8) -> u8 {
        fastrand::Rng::with_seed(u64::from(port) * 7919 + salt).u8(..ways)
    }

    fn assert_true_to(routes: &[Route], expected: impl Fn(u16) -> Vec<(u8, u8)>) {
        for (route, &port) in routes.iter().flat_map(|route| route.ports.iter().map(move |port| (route, port))) {
            let hops: Vec<IpAddr> = expected(port).into_iter().map(|(a, b)| [10, 0, a, b].into()).collect();
            assert_eq!(route.hops, hops, "port {port}");
        }
    }

    #[test]
    fn four_spines_are_found_in_a_few_rounds_and_the_far_leaf_is_not_asked_about_every_port() {
        let route = |port| vec![(hash(port, 0, 4), 0), (9, hash(port, 0, 4))];
        let history = survey(true, |port| route(port).into_iter().map(Some).collect());
        assert_eq!(history[3].as_ref().map(Vec::len), Some(4), "{history:?}");
        assert_true_to(history[6].as_ref().unwrap(), route);
        let last = history.last().unwrap().as_ref().unwrap();
        assert!(last.iter().map(|route| route.ports.len()).sum::<usize>() >= 100, "{last:?}");
        assert_true_to(last, route);
    }

    #[test]
    fn a_fork_is_found_though_the_first_ports_all_go_one_way() {
        let route = |port| vec![(if port < 12 { 0 } else { hash(port, 0, 2) }, 0)];
        let last = survey(true, |port| vec![Some(route(port)[0])]).pop().unwrap().unwrap();
        assert_eq!(last.len(), 2);
        assert_true_to(&last, route);
    }

    #[test]
    fn a_switch_that_answers_from_one_address_is_not_taken_for_one_link() {
        let history = survey(false, |port| vec![Some((hash(port, 0, 4), 0)), Some((9, 0))]);
        assert_true_to(history.last().unwrap().as_ref().unwrap(), |port| vec![(hash(port, 0, 4), 0)]);
    }

    #[test]
    fn three_tiers_fork_twice_even_past_a_silent_switch() {
        let route = |port| vec![(hash(port, 0, 2), 0), (10 + 2 * hash(port, 0, 2) + hash(port, 1, 2), 0)];
        let history = survey(true, |port| vec![Some(route(port)[0]), None, Some(route(port)[1])]);
        let last = history.last().unwrap().as_ref().unwrap();
        assert_eq!(last.len(), 4);
        assert_true_to(last, route);
    }

    #[test]
    fn a_network_without_a_choice_has_one_route_of_every_port() {
        let last = survey(true, |_| vec![Some((1, 0)), Some((2, 0))]).pop().unwrap().unwrap();
        assert_eq!((last.len(), last[0].hops.len(), last[0].ports.len()), (1, 2, 256));
    }

    #[test]
    fn hidden_hops_and_neighbours_have_no_routes() {
        assert_eq!(survey(false, |_| vec![None, None]), [None, None, Some(Vec::new())]);
        assert_eq!(survey(true, |_| Vec::new()), [Some(Vec::new())]);
    }
}
