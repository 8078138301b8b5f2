//! Who sends to whom in each probe.

use std::collections::HashMap;
use std::net::IpAddr;

use braid::Rank;

use crate::tuning::probes::EVERY_PAIR_MAX;

/// Beyond that, hosts are tried against those this far along in rank order. Launchers fill one rack after another, or
/// deal hosts out among a few.
const RANK_STRIDES: [usize; 11] = [1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64];
/// And this far along in the order of their addresses, since a rack usually has a subnet.
const ADDRESS_STRIDES: [usize; 3] = [1, 2, 3];

/// The ranks by IP address. A host's first rank measures for all of them.
pub(super) struct Hosts {
    pub ranks: Vec<Vec<Rank>>,
    addresses: Vec<IpAddr>,
}

/// One rank's part in a probe.
#[derive(Clone, Copy)]
pub(super) struct Partners {
    pub to: Rank,
    pub from: Rank,
}

impl Hosts {
    pub fn of(addresses: impl Iterator<Item = IpAddr>) -> Self {
        let (mut hosts, mut numbers) = (Self { ranks: Vec::new(), addresses: Vec::new() }, HashMap::new());
        for (rank, address) in addresses.enumerate() {
            let host = *numbers.entry(address).or_insert_with(|| {
                hosts.ranks.push(Vec::new());
                hosts.addresses.push(address);
                hosts.ranks.len() - 1
            });
            hosts.ranks[host].push(Rank(rank));
        }
        hosts
    }

    /// For each probe between hosts, the host that each one sends to. The first is the ring in rank order.
    pub fn shifts(&self) -> Vec<Vec<usize>> {
        let count = self.ranks.len();
        let shift = |order: &[usize], stride: usize| {
            let mut next = vec![0; count];
            (0..count).for_each(|place| next[order[place]] = order[(place + stride) % count]);
            next
        };
        let by_rank: Vec<_> = (0..count).collect();
        if count <= EVERY_PAIR_MAX {
            return (1..=count / 2).map(|stride| shift(&by_rank, stride)).collect();
        }
        let mut by_address = by_rank.clone();
        by_address.sort_by_key(|&host| self.addresses[host]);
        let in_rank_order = RANK_STRIDES.iter().filter(|&&stride| stride <= count / 2).map(|&it| shift(&by_rank, it));
        let in_address_order =
            ADDRESS_STRIDES.iter().filter(|_| by_address != by_rank).map(|&it| shift(&by_address, it));
        in_rank_order.chain(in_address_order).collect()
    }

    pub fn host_of(&self, rank: Rank) -> usize {
        self.ranks.iter().position(|ranks| ranks.contains(&rank)).expect("every rank has an address")
    }

    /// `rank`'s part in each of the [`shifts`](Self::shifts), and then in a ring within each host if any has several.
    pub fn partners(&self, rank: Rank) -> Vec<Option<Partners>> {
        let host = self.host_of(rank);
        let (mates, first) = (&self.ranks[host], |host: usize| self.ranks[host][0]);
        let across = |next: Vec<usize>| {
            let from = next.iter().position(|&to| to == host).filter(|_| rank == mates[0])?;
            Some(Partners { to: first(next[host]), from: first(from) })
        };
        let place = mates.iter().position(|&mate| mate == rank).filter(|_| mates.len() > 1);
        let mate = |place: usize| mates[place % mates.len()];
        let within = place.map(|place| Partners { to: mate(place + 1), from: mate(place + mates.len() - 1) });
        let is_shared = self.ranks.iter().any(|ranks| ranks.len() > 1);
        self.shifts().into_iter().map(across).chain(is_shared.then_some(within)).collect()
    }
}
