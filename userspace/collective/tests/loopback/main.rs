//! Collectives among threads, over the UDP link on loopback.

mod accuracy;
mod averages;
mod concurrency;
mod failures;
mod messages;
mod operations;
mod regions;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use braid::{Config, Endpoint, Group, Rank};
use braid_collective::Communicator;

/// Long enough for a loaded machine; it only turns a hang into a failure.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn config() -> Config {
    let mut config = Config::default();
    (config.link, config.paths, config.route_to) = ("udp".parse().unwrap(), 4, Some(Ipv4Addr::LOCALHOST.into()));
    config
}

/// Runs `body` on every rank of a new group, and gives the results in rank order.
fn in_groups<T: Send>(world: usize, body: impl Fn(usize, Group) -> T + Sync) -> Vec<T> {
    let endpoints: Vec<_> = (0..world).map(|_| Arc::new(Endpoint::listen(&config()).unwrap())).collect();
    let members: Vec<_> = (0..world).map(|rank| (Rank(rank), endpoints[rank].address())).collect();
    let run = |rank: usize| body(rank, Group::over(endpoints[rank].clone(), &members).unwrap());
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..world).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A communicator of some of the group's ranks.
fn among(group: &Group, ranks: impl IntoIterator<Item = usize>, channel: u32) -> Communicator {
    let subgroup = group.subgroup(&ranks.into_iter().map(Rank).collect::<Vec<_>>()).unwrap();
    let mut communicator = Communicator::on_channel(subgroup, channel).unwrap();
    communicator.set_timeout(PATIENCE);
    communicator
}

fn on_ranks<T: Send>(world: usize, body: impl Fn(usize, &mut Communicator) -> T + Sync) -> Vec<T> {
    in_groups(world, |rank, group| body(rank, &mut among(&group, 0..world, 1)))
}

fn block(from: usize, to: usize, len: usize) -> impl Iterator<Item = u8> {
    (0..len).map(move |at| (at % 251 + from * 7 + to * 41) as u8)
}

fn shared(blocks: &[Vec<u8>]) -> Vec<&[u8]> {
    blocks.iter().map(Vec::as_slice).collect()
}

fn exclusive(blocks: &mut [Vec<u8>]) -> Vec<&mut [u8]> {
    blocks.iter_mut().map(Vec::as_mut_slice).collect()
}
