//! Rank 0's part: it leads every rank through the measurements in step, and goes on without those that it loses.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use braid::Group;
use braid_control::Connection;

use super::control::{self, Order};
use super::probe::{self, Outcome, Task};
use crate::finding::Status;
use crate::report::{HostReport, Pair};

/// Up to here one pair is measured at a time, with the network to itself. Beyond, that would take minutes.
const ONE_AT_A_TIME: usize = 8;

/// All that was measured.
#[derive(Default)]
pub struct Survey {
    pub hosts: Vec<Option<HostReport>>,
    /// Where each rank listens, as `ADDRESS port N`.
    pub ports: Vec<String>,
    /// Whether any packet reached each rank.
    pub heard: Vec<bool>,
    /// The ranks that rank 0 lost, and how.
    pub lost: Vec<(usize, String)>,
    /// Every ordered pair, by `from` and then `to`.
    pub pairs: Vec<Pair>,
}

pub struct Coordinator<'a> {
    group: &'a Group,
    connections: Vec<Option<Connection>>,
    survey: Survey,
    timeout: Duration,
    step: Duration,
}

impl<'a> Coordinator<'a> {
    pub fn gather(
        group: &'a Group,
        master: SocketAddr,
        own: HostReport,
        timeout: Duration,
        step: Duration,
    ) -> Result<Self> {
        let (connections, mut hosts): (Vec<_>, Vec<_>) =
            control::answer(group, master, step)?.into_iter().map(Option::unzip).unzip();
        hosts[0] = Some(own);
        let world = group.world();
        let absent = (1..world).filter(|&rank| connections[rank].is_none());
        let ports = |address: braid::Address| match (address.socket_addr(), address.plain_port()) {
            (socket, plain) if socket.port() == plain => format!("{} port {plain}", socket.ip()),
            (socket, plain) => format!("{} ports {} and {plain}", socket.ip(), socket.port()),
        };
        let survey = Survey {
            hosts,
            ports: (0..world).filter_map(|rank| group.address(braid::Rank(rank))).map(ports).collect(),
            lost: absent.map(|rank| (rank, "it joined, and never sent its report".into())).collect(),
            ..Survey::new(world)
        };
        Ok(Coordinator { group, connections, survey, timeout, step })
    }

    pub fn survey(&mut self) -> Survey {
        let world = self.group.world();
        for (from, outcome) in self.perform(&vec![Task::GreetAll; world]).into_iter().enumerate() {
            if let Some(Outcome::Greeted { answered, heard, faults }) = outcome {
                self.survey.heard[from] = heard;
                let present = (0..world).filter(|&to| to != from && self.is_present(to)).collect::<Vec<_>>();
                present.into_iter().for_each(|to| self.survey.pair_mut(from, to).reachable = answered.get(to).copied());
                for (to, fault) in faults.into_iter().filter(|&(to, _)| to < world && to != from) {
                    self.survey.pair_mut(from, to).error = Some(fault);
                }
            }
        }
        for round in rounds(world) {
            let back: Vec<_> = round.iter().map(|&(from, to)| (to, from)).collect();
            for pairs in [round, back] {
                self.measure(&pairs, Task::Ping, Task::Echo);
                self.measure(&pairs, Task::Send, Task::Receive);
            }
        }
        std::mem::take(&mut self.survey)
    }

    pub fn dismiss(self, status: Status) {
        // A rank that has gone needs no telling.
        self.connections.into_iter().flatten().for_each(|mut connection| connection.send(&Order::Leave(status)));
    }

    fn is_present(&self, rank: usize) -> bool {
        rank == 0 || self.connections[rank].is_some()
    }

    /// A pair that has failed once is left alone, since each try would take a time-out.
    fn measure(&mut self, pairs: &[(usize, usize)], active: fn(usize) -> Task, passive: fn(usize) -> Task) {
        let works = |from, to| self.is_present(from) && self.survey.pair(from, to).is_sound();
        let pairs: Vec<_> = pairs.iter().copied().filter(|&(from, to)| works(from, to) && works(to, from)).collect();
        let mut tasks = vec![Task::Rest; self.group.world()];
        for &(from, to) in &pairs {
            (tasks[from], tasks[to]) = (active(to), passive(from));
        }
        let mut outcomes = self.perform(&tasks);
        for (from, to) in pairs {
            let pair = self.survey.pair_mut(from, to);
            match outcomes[from].take() {
                Some(Outcome::RoundTrip { micros }) => pair.rtt_us = Some(micros),
                Some(Outcome::Sent { gbit, packet_bytes }) => {
                    (pair.gbit, pair.packet_bytes) = (Some(gbit), packet_bytes)
                }
                Some(Outcome::Failed(why)) => pair.error = Some(why),
                _ => {}
            }
        }
    }

    /// Has each rank do its task, and waits for them all.
    fn perform(&mut self, tasks: &[Task]) -> Vec<Option<Outcome>> {
        let deadline = Instant::now() + self.step;
        for (connection, &task) in self.connections.iter_mut().zip(tasks) {
            // A connection that cannot be written cannot be read either.
            connection.iter_mut().for_each(|connection| connection.send(&Order::Perform(task)));
        }
        let mut outcomes = vec![Some(probe::perform(self.group, tasks[0], self.timeout))];
        for (rank, connection) in self.connections.iter_mut().enumerate().skip(1) {
            let outcome = connection
                .as_mut()
                .map(|connection| connection.receive(deadline.saturating_duration_since(Instant::now())));
            if let Some(Err(error)) = &outcome {
                self.survey.lost.push((rank, format!("it {error}")));
                *connection = None;
            }
            outcomes.push(outcome.and_then(Result::ok));
        }
        outcomes
    }
}

impl Survey {
    pub fn new(world: usize) -> Survey {
        let all = (0..world).flat_map(|from| (0..world).map(move |to| Pair { from, to, ..Pair::default() }));
        Survey {
            heard: vec![false; world],
            pairs: all.filter(|pair| pair.from != pair.to).collect(),
            ..Survey::default()
        }
    }

    fn index(&self, from: usize, to: usize) -> usize {
        from * (self.heard.len() - 1) + to - usize::from(to > from)
    }

    pub fn pair(&self, from: usize, to: usize) -> &Pair {
        &self.pairs[self.index(from, to)]
    }

    fn pair_mut(&mut self, from: usize, to: usize) -> &mut Pair {
        let index = self.index(from, to);
        &mut self.pairs[index]
    }
}

impl Pair {
    fn is_sound(&self) -> bool {
        self.reachable == Some(true) && self.error.is_none()
    }
}

/// Every pair once, in rounds in which no rank is twice.
fn rounds(world: usize) -> Vec<Vec<(usize, usize)>> {
    let with_sum = |sum: usize| (0..world).map(move |a| (a, (sum + world - a) % world)).filter(|(a, b)| a < b);
    if world <= ONE_AT_A_TIME {
        (0..world).flat_map(with_sum).map(|pair| vec![pair]).collect()
    } else {
        (0..world).map(|sum| with_sum(sum).collect()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_pair_meets_once_and_no_rank_is_in_two_places() {
        for world in 2..20 {
            let (rounds, survey) = (rounds(world), Survey::new(world));
            for round in &rounds {
                assert_eq!(round.iter().flat_map(|&(a, b)| [a, b]).collect::<HashSet<_>>().len(), 2 * round.len());
            }
            let mut met = rounds.concat();
            met.sort();
            assert!(met.into_iter().eq(survey.pairs.iter().map(|pair| (pair.from, pair.to)).filter(|(a, b)| a < b)));
            assert!(survey.pairs.iter().all(|pair| std::ptr::eq(pair, survey.pair(pair.from, pair.to))));
        }
    }
}
