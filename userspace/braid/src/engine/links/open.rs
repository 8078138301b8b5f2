//! Opening the links that the settings ask for, for each shard.

use braid_config::ConfigExt;
use braid_link::{Link, LinkChoice, LinkConfig, LinkInfo, LinkKind, Selector, Tracer};
use braid_proto::{Address, BulkLink, Class, wire};

use super::DatagramLink;
use super::nics::Nics;
use super::rdma::Offload;
use super::shm::Local;
use super::tcp::Streams;
use crate::engine::presence;
use crate::engine::shards::default_count;
use crate::{Config, Error, Result};

/// In the order in which they are offered a packet.
pub(in crate::engine) type Links = Vec<Box<dyn DatagramLink>>;

/// The NICs and the RDMA device, opened before the endpoint has an address.
pub(in crate::engine) struct Host {
    pub nics: Vec<LinkInfo>,
    /// The best link that there is.
    pub kind: LinkKind,
    /// Absent where a source port does not name a route: on RDMA, and with several NICs.
    pub tracer: Option<Tracer>,
    /// By shard, then by NIC.
    pub queues: Vec<Vec<Link>>,
    offload: Offload,
}

impl Host {
    pub fn open(config: &Config) -> Result<Self> {
        let mut queues = vec![open_nics(config)?];
        let nics: Vec<LinkInfo> = queues[0].iter().map(|link| link.info().clone()).collect();
        let offload = Offload::open(config, nics[0].ip)?;
        let count = match config.engines {
            // The NIC does the work that shards would share.
            _ if offload.is_open() => 1,
            0 if config.class == Class::Background => 1,
            0 => default_count(&nics, config),
            count => count,
        };
        while queues.len() < count {
            let selector = Selector { offset: wire::SHARD_AT as u32, shift: wire::SHARD_SHIFT.into() };
            match queues[0].iter_mut().map(|link| link.sibling(selector)).collect() {
                Ok(siblings) => queues.push(siblings),
                Err(error) if config.engines > 0 => return Err(Error::from(error)),
                Err(error) => {
                    tracing::info!("{} engines in place of {count}: {error}", queues.len());
                    break;
                }
            }
        }
        if config.queues.is_some() {
            take_share_of_queues(&mut queues, config.ranks_on_host.map_or(1, usize::from));
        }
        let note = if leaves_xdp(config) { "; the background class leaves AF_XDP to others" } else { "" };
        let engines = if queues.len() > 1 { format!("; {} engines", queues.len()) } else { String::new() };
        let kind = |nic: &LinkInfo| if config.link == LinkChoice::Tcp { LinkKind::Tcp } else { nic.kind };
        nics.iter().for_each(|nic| tracing::info!("link {}: {}{note}{engines}", kind(nic), nic.reason));
        let kind = if offload.is_open() { LinkKind::Rdma } else { kind(&nics[0]) };
        let tracer = (nics.len() == 1 && kind != LinkKind::Rdma).then(|| queues[0][0].tracer(kind));
        Ok(Self { nics, kind, tracer, queues, offload })
    }

    /// By shard.
    pub fn into_links(self, config: &Config, address: &Address, bulk_link: BulkLink) -> Result<Vec<Links>> {
        let (budget, mut offload) = (presence::budget().div_ceil(self.queues.len()), Some(self.offload));
        let links = |(shard, nics): (usize, Vec<Link>)| {
            let mut links = Links::new();
            links.extend(Local::open(config, address, shard)?.map(|link| Box::new(link) as _));
            links.extend(offload.take().map(|link| Box::new(link) as _));
            links.push(Box::new(Streams::new(bulk_link, budget, nics.len()).map_err(Error::cannot_start)?));
            links.push(Box::new(Nics::new(nics)));
            Ok(links)
        };
        self.queues.into_iter().enumerate().map(links).collect()
    }
}

/// Deals this rank's share of each NIC's given queues to its shards, which have one each so far.
fn take_share_of_queues(shards: &mut [Vec<Link>], ranks: usize) {
    let count = shards.len();
    for nic in 0..shards[0].len() {
        let LinkInfo { kind: LinkKind::Xdp, queues, interface, .. } = shards[0][nic].info().clone() else { continue };
        let share = (queues as usize / ranks.max(1)).max(count);
        match (count..share).try_for_each(|taken| shards[taken % count][nic].add_queue().map_err(|why| (taken, why))) {
            Ok(()) => tracing::info!("receiving on {share} of the {queues} queues of {interface} that braid was given"),
            Err((taken, why)) => tracing::warn!("receiving on {taken} queues of {interface}, and not {share}: {why}"),
        }
    }
}

/// A NIC's queue serves one process, and a job that starts later needs it more than a background copy does.
fn leaves_xdp(config: &Config) -> bool {
    config.link == LinkChoice::Auto && config.class == Class::Background
}

fn open_nics(config: &Config) -> Result<Vec<Link>> {
    let names = config.ifnames();
    let count = names.len().max(1);
    let open = |nic: usize| {
        Ok(Link::open(&LinkConfig {
            choice: if leaves_xdp(config) { LinkChoice::Udp } else { config.link },
            ifname: names.get(nic).map(|&name| name.into()),
            ifname_patterns: config.ifname_patterns.clone(),
            route_to: config.route_to,
            ports: config.ports.clone(),
            paths: config.paths.div_ceil(count),
            zero_copy: config.zero_copy,
            attach: config.attach,
            queues: config.queues.clone(),
            agent: config.agent.clone(),
        })?)
    };
    (0..count).map(open).collect()
}
