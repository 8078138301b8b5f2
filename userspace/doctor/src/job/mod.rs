//! The doctor across ranks. Rank 0 directs the others over TCP, so that it hears from a host that UDP does not reach.

mod control;
mod coordinator;
mod probe;
mod verdict;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid::policy::Builtin;
use braid::{Config, Group, Membership, Rank};
use braid_config::ConfigExt;

use self::control::Order;
use self::coordinator::Coordinator;
use super::finding::Status;
use super::report::Report;
use super::{Doctor, gather};

/// Rank 0 holds a connection to each, and the rounds grow with the world.
const MAX_WORLD: usize = 256;
/// What a loaded rank gets for a step, beyond the step's own limits.
const SLACK: Duration = Duration::from_secs(10);

/// Rank 0 prints the report, and every rank returns its status.
pub fn run(doctor: &Doctor, membership: &Membership, config: &Config) -> Result<Status> {
    let world = membership.world;
    ensure!(
        world <= MAX_WORLD,
        "the doctor takes up to {MAX_WORLD} ranks, not {world}; run one on each host, or in parts"
    );
    let mut config = config.clone();
    // Shared memory would say nothing of the network.
    config.shm = Some(false);
    config.peer_timeout = config.short_timeout();
    let mut by_nic = gather::facts(&config);
    // With a policy given, `auto` keeps to datagrams, and does not hide a firewall by going round it.
    let (cc, lb) = (config.cc, config.lb);
    let group = match Group::join_with(membership, &config, move || Builtin::new(cc, lb)) {
        Ok(group) => group,
        Err(error) => {
            // This host's own findings may be the reason.
            doctor.publish(Report::of_one(doctor.examine(&by_nic)))?;
            return Err(error.into());
        }
    };
    // On rank 0's host, the rendezvous may have found that the others come by another interface.
    let interface = group.endpoint().interface();
    if by_nic[0].nic.as_ref().ok().map(|nic| nic.name.as_str()) != interface.split(',').next() {
        config.ifname = Some(interface.into());
        by_nic = gather::facts(&config);
    }
    // Not every launcher says how many ranks a host has.
    let ip = |rank| group.address(Rank(rank)).map(|address| address.socket_addr().ip());
    let engines = (0..world).filter(|&rank| ip(rank) == ip(membership.rank.0)).count() * config.engines.max(1);
    by_nic.iter_mut().for_each(|facts| facts.job.engines = facts.job.engines.max(engines as u64));
    let mut host = doctor.examine(&by_nic);
    host.link = Some(group.endpoint().link().to_string());

    let (timeout, step) = (config.peer_timeout, 2 * config.peer_timeout + SLACK);
    if membership.rank == Rank(0) {
        let mut coordinator = Coordinator::gather(&group, membership.master, host, timeout, step)?;
        let survey = coordinator.survey();
        let findings = doctor.chosen(verdict::judge(&survey));
        // The report is out before any rank exits, since a launcher stops them all at the first failure.
        let status = doctor.publish(Report::new(survey.hosts, survey.pairs, findings))?;
        coordinator.dismiss(status);
        return Ok(status);
    }
    let mut connection = control::call(&group, membership.master, host, step)?;
    loop {
        // Rank 0 may itself be waiting a whole step for another rank.
        match connection.receive(3 * step).context("lost rank 0 while measuring; see its output")? {
            Order::Perform(task) => connection.send(&probe::perform(&group, task, timeout)),
            Order::Leave(status) => return Ok(status),
            Order::Welcome => bail!("rank 0 runs another release of braid; run the same on every host"),
        }
    }
}
