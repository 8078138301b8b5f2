//! The master's record of who has joined, and the rules that decide the outcome. No I/O.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::message::{Join, Verdict};

struct Slot {
    process: u64,
    from: SocketAddr,
    address: Option<String>,
}

pub(super) struct Roster {
    slots: Vec<Option<Slot>>,
    /// This host's address on the first connection from another host.
    reached_at: Option<IpAddr>,
}

impl Roster {
    pub fn new(world: usize, master: SocketAddr) -> Self {
        let mut slots: Vec<_> = (0..world).map(|_| None).collect();
        slots[0] = Some(Slot { process: 0, from: master, address: None });
        Self { slots, reached_at: None }
    }

    pub fn set_own_address(&mut self, address: Option<String>) {
        if let Some(slot) = &mut self.slots[0] {
            slot.address = address;
        }
    }

    /// Admits a rank whose connection runs from `from` to this host's address `to`.
    pub fn admit(&mut self, join: &Join, from: SocketAddr, to: IpAddr) -> Result<(), Verdict> {
        let (rank, masters) = (join.rank, self.slots.len());
        if join.world != masters {
            return Err(Verdict::World { rank, from, theirs: join.world, masters });
        }
        let slot = self.slots[rank].get_or_insert(Slot { process: join.process, from, address: None });
        if rank == 0 || slot.process != join.process {
            return Err(Verdict::Duplicate { rank, first: slot.from, second: from });
        }
        // A slow first attempt may arrive after the one that brought the address.
        if join.address.is_some() {
            slot.address.clone_from(&join.address);
        }
        if !to.is_loopback() {
            self.reached_at.get_or_insert(to);
        }
        Ok(())
    }

    /// Frees the slot of a process that has gone, so that it can be started again.
    pub fn vacate(&mut self, rank: usize) {
        self.slots[rank] = None;
    }

    pub fn holds(&self, join: &Join) -> bool {
        matches!(self.slots.get(join.rank), Some(Some(slot)) if slot.process == join.process)
    }

    /// The address toward which ranks on this host should open their endpoints, once that is known.
    pub fn route(&self) -> Option<IpAddr> {
        self.reached_at.or_else(|| self.slots.iter().all(Option::is_some).then_some(Ipv4Addr::LOCALHOST.into()))
    }

    pub fn table(&self) -> Option<Vec<String>> {
        let addresses = self.slots.iter().map(|slot| slot.as_ref()?.address.as_ref()).collect::<Option<Vec<_>>>()?;
        Some(addresses.into_iter().cloned().collect())
    }

    /// The ranks that hold the rest up.
    pub fn missing(&self) -> Vec<usize> {
        let all_joined = self.slots.iter().all(Option::is_some);
        let late = |rank: &usize| self.slots[*rank].as_ref().is_none_or(|slot| all_joined && slot.address.is_none());
        (0..self.slots.len()).filter(late).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    fn port(port: u16) -> SocketAddr {
        (LOOPBACK, port).into()
    }

    fn join(rank: usize, process: u64, address: Option<&str>) -> Join {
        Join { job: String::new(), rank, world: 3, process, address: address.map(str::to_owned), patience_ms: 0 }
    }

    #[test]
    fn a_retry_is_not_a_duplicate_but_another_process_is() {
        let mut roster = Roster::new(3, port(1));
        assert_eq!(roster.admit(&join(1, 7, Some("b")), port(2), LOOPBACK), Ok(()));
        assert_eq!(roster.admit(&join(1, 7, Some("b")), port(3), LOOPBACK), Ok(()));
        let verdict = roster.admit(&join(1, 8, Some("c")), port(4), LOOPBACK);
        assert_eq!(verdict, Err(Verdict::Duplicate { rank: 1, first: port(2), second: port(4) }));
    }

    #[test]
    fn a_restarted_rank_takes_its_vacated_seat() {
        let mut roster = Roster::new(3, port(1));
        roster.set_own_address(Some("a".into()));
        roster.admit(&join(1, 7, Some("old")), port(2), LOOPBACK).unwrap();
        roster.vacate(1);
        roster.admit(&join(2, 9, Some("c")), port(3), LOOPBACK).unwrap();
        assert_eq!((roster.table(), roster.missing()), (None, vec![1]));
        roster.admit(&join(1, 8, Some("new")), port(4), LOOPBACK).unwrap();
        assert_eq!(roster.table().unwrap(), ["a", "new", "c"]);
    }

    #[test]
    fn ranks_on_the_masters_host_use_the_address_that_another_host_reached() {
        let outside = "192.0.2.1".parse().unwrap();
        for last_reaches in [outside, LOOPBACK] {
            let mut roster = Roster::new(3, port(1));
            roster.admit(&join(1, 7, None), port(2), LOOPBACK).unwrap();
            assert_eq!((roster.route(), roster.missing()), (None, vec![2]));
            roster.admit(&join(2, 8, Some("c")), port(3), last_reaches).unwrap();
            assert_eq!(roster.route(), Some(last_reaches));
        }
    }
}
