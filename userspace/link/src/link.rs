//! The one interface to both links. The UDP link is the kernel's half alone; the XDP link adds a faster way beside it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use braid_counters::Stats;

use crate::error::During;
use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::udp::{Listener, Paths, Receiver, Selector, Sender, Target};
use crate::xdp::{Egress, Xdp};
use crate::{Arrival, Envelope, LinkChoice, LinkConfig, LinkError, LinkInfo, LinkKind, LinkState, Route, egress, sys};

/// Routes are never freed, so this bounds their memory at a few MiB.
const MAX_ROUTES: usize = 1 << 16;

/// Sends and receives datagrams on one interface. Only opening and dropping one wait.
///
/// To send, write into a [`slot`](Self::slot), [`commit`](Self::commit) it, and [`flush`](Self::flush) after a batch.
pub struct Link {
    info: LinkInfo,
    xdp: Option<Xdp>,
    plain: Listener,
    sender: Sender,
    receiver: Receiver,
    routes: HashMap<(IpAddr, u16, u16), Route>,
    /// By route: the peer's plain port, where the kernel's datagrams keep GRO and are spread over its queues.
    destinations: Vec<Target>,
    netlink: Netlink,
    interface: Interface,
    config: LinkConfig,
    reported_removal: bool,
    reported_filter: bool,
}

impl Link {
    pub fn open(config: &LinkConfig) -> Result<Self, LinkError> {
        config.validate()?;
        Self::open_on(Interface::choose(config)?, config)
    }

    pub(crate) fn open_on(interface: Interface, config: &LinkConfig) -> Result<Self, LinkError> {
        let plain = Listener::bind(interface.ip, config.ports.as_ref())?;
        let (xdp, how) = choose(config, &interface)?;
        let (range, listeners) = (config.ports.as_ref(), listeners(&plain, &xdp));
        let paths = Paths::bind(interface.ip, interface.egress, config.paths, range, &listeners)?;
        Self::new(config.clone(), interface.recounted()?, plain, xdp, paths, &how)
    }

    /// Another link for another thread, with this one's address, ports and source ports, and routes and counters of its
    /// own. On XDP it takes one more queue, and fails if none is free. The kernel gives a datagram to the sibling that
    /// `selector` finds in it, counting from this one as 0. By AF_XDP, or merged with others, it may arrive at any.
    pub fn sibling(&mut self, selector: Selector) -> Result<Self, LinkError> {
        let xdp = self.xdp.as_ref().map(|xdp| xdp.sibling(&self.interface, &self.config, selector)).transpose()?;
        let plain = self.plain.sibling(selector)?;
        let paths = self.sender.paths().sibling(self.interface.ip, &listeners(&plain, &xdp))?;
        let how = xdp.as_ref().map_or("kernel UDP".into(), Xdp::describe) + ", as a sibling";
        Self::new(self.config.clone(), self.interface.clone(), plain, xdp, paths, &how)
    }

    /// Also receives on one more of the NIC's queues, and fails if none is free. Call it before `descriptors`.
    pub fn add_queue(&mut self) -> Result<(), LinkError> {
        let xdp = self.xdp.as_mut().ok_or_else(|| self.interface.no_xdp("this link does not use it"))?;
        xdp.add_queue(&self.interface, &self.config)
    }

    fn new(
        config: LinkConfig,
        interface: Interface,
        plain: Listener,
        xdp: Option<Xdp>,
        paths: Paths,
        how: &str,
    ) -> Result<Self, LinkError> {
        let mut reason = format!("{} ({}, MTU {}), {how}", interface.name, interface.ip, interface.mtu);
        let has_kernel_paths = xdp.is_some() && !config.requires_xdp() && paths.len() > 1;
        if has_kernel_paths {
            reason += "; bulk goes by kernel UDP";
        }
        if let Some(limit) = paths.shortage() {
            reason += &format!("; only {} of {} paths fit in {limit}", paths.len(), config.paths);
        }
        let max_datagram = interface.max_datagram();
        let kernel_buffer = plain.capacity(max_datagram);
        let info = LinkInfo {
            kind: if xdp.is_some() { LinkKind::Xdp } else { LinkKind::Udp },
            reason,
            interface: interface.name.clone(),
            queue: xdp.as_ref().map(Xdp::queue),
            queues: interface.device.given_queues().len() as u32,
            speed: interface.device.speed(),
            numa_node: interface.device.numa_node(),
            ip: interface.ip,
            steered_port: xdp.as_ref().map_or(&plain, Xdp::listener).port(),
            plain_port: plain.port(),
            max_datagram,
            receive_buffer: xdp.as_ref().map_or(kernel_buffer, Xdp::capacity).min(kernel_buffer) * max_datagram,
            paths: paths.len(),
            has_kernel_paths,
            egress: interface.egress,
        };
        Ok(Self {
            info,
            xdp,
            plain,
            sender: Sender::new(paths, max_datagram),
            receiver: Receiver::new(),
            routes: HashMap::new(),
            destinations: Vec::new(),
            netlink: Netlink::open().during("open a netlink socket")?,
            interface,
            config,
            reported_removal: false,
            reported_filter: false,
        })
    }

    /// Asks the kernel, by a system call or two.
    pub fn state(&self) -> LinkState {
        sys::state(&self.netlink, self.interface.index)
    }

    /// The UDP source port of datagrams on `path`.
    pub fn source_port(&self, path: u8) -> u16 {
        self.sender.paths().port(path)
    }

    /// Finds the routes of this link's source ports, as a link of this `kind` uses them.
    pub fn tracer(&self, kind: LinkKind) -> crate::Tracer {
        crate::Tracer::new(&self.info, kind, self.sender.paths())
    }

    pub fn info(&self) -> &LinkInfo {
        &self.info
    }

    /// Names a peer by the address and ports in its [`LinkInfo`]. The same arguments give the same route.
    ///
    /// It never waits for ARP: datagrams go through the kernel until the neighbour is known.
    pub fn route(&mut self, ip: IpAddr, steered_port: u16, plain_port: u16) -> Result<Route, LinkError> {
        let ip = ip.to_canonical();
        if let Some(&route) = self.routes.get(&(ip, steered_port, plain_port)) {
            return Ok(route);
        }
        if ip.is_unspecified()
            || ip.is_multicast()
            || ip == IpAddr::from([255; 4])
            || steered_port == 0
            || plain_port == 0
        {
            let problem = format!("{ip} with ports {steered_port} and {plain_port} is not the address of one peer");
            return Err(LinkError::Config(problem));
        }
        if self.destinations.len() == MAX_ROUTES {
            return Err(LinkError::TooManyRoutes(MAX_ROUTES));
        }
        let other_local = self.check_reachable(ip)? && ip != self.info.ip;
        let route = Route(self.destinations.len() as u32);
        self.destinations.push(Target { address: SocketAddr::new(ip, plain_port), other_local });
        self.routes.insert((ip, steered_port, plain_port), route);
        if let Some(xdp) = &mut self.xdp {
            xdp.add_route(SocketAddr::new(ip, steered_port));
        }
        Ok(route)
    }

    /// Returns whether the peer is on this host.
    fn check_reachable(&mut self, peer: IpAddr) -> Result<bool, LinkError> {
        let cause = match (self.info.ip, peer) {
            (IpAddr::V4(_), IpAddr::V6(peer)) => return Err(LinkError::Ipv6(peer)),
            (IpAddr::V6(_), IpAddr::V4(_)) => io::Error::other("this end uses IPv6, and every rank needs one family"),
            (_, IpAddr::V6(peer)) if peer.is_unicast_link_local() => io::Error::other("the address is link-local"),
            _ => match self.netlink.route_by(self.info.ip, peer, self.interface.egress) {
                Ok(route) if route.broadcast => io::Error::other("it is a broadcast address"),
                Ok(route) if route.local => return Ok(true),
                Ok(_) => return self.check_egress(peer).map(|()| false),
                Err(error) if error.raw_os_error().is_some_and(|code| code != libc::EOPNOTSUPP) => {
                    if self.interface.egress.is_some() {
                        return Err(self.no_route_by(peer, &format!("it has no route there ({error}); add one")));
                    }
                    error
                }
                // A sandbox's kernel may be unable to say, and still send.
                Err(_) => return Ok(Interface::with_address(peer).is_ok()),
            },
        };
        Err(LinkError::NoRoute { to: peer, cause: Arc::new(cause) })
    }

    /// What else stands between a named interface and a peer to which it has a route.
    fn check_egress(&mut self, peer: IpAddr) -> Result<(), LinkError> {
        let Some(ifindex) = self.interface.egress else { return Ok(()) };
        if let Some(why) = self.sender.paths().untied()
            && !self.netlink.route(Some(self.info.ip), peer).is_ok_and(|route| route.ifindex == ifindex)
        {
            return Err(self.no_route_by(peer, why));
        }
        // Not an error, since the peer may answer by the other interface.
        if !self.reported_filter
            && let Some(fault) = egress::filtered(&mut self.netlink, &self.interface, peer)
        {
            tracing::warn!("{fault}");
            self.reported_filter = true;
        }
        Ok(())
    }

    fn no_route_by(&mut self, to: IpAddr, why: &str) -> LinkError {
        let usual = self.netlink.route(None, to).and_then(|route| self.netlink.link(route.ifindex));
        let other = usual.map_or("another interface".into(), |link| format!("{}, which has a route,", link.name));
        let why = format!("{why}, or name {other} with --ifname (BRAID_IFNAME)");
        LinkError::NoRouteBy { ifname: self.interface.name.clone(), to, why }
    }

    /// `max_datagram` bytes, holding leftovers, in which to write the next payload. `None` when full until flushed.
    ///
    /// A slot that is not committed is offered again.
    #[inline]
    pub fn slot(&mut self) -> Option<&mut [u8]> {
        // The envelope comes later, and may send the datagram either way, so both need room.
        let staged = self.sender.slot()?;
        match &mut self.xdp {
            Some(xdp) if !xdp.is_stalled() => xdp.slot(),
            _ => Some(staged),
        }
    }

    /// Queues the first `len` bytes of the slot, with no flush in between.
    ///
    /// # Panics
    /// If `len` exceeds `max_datagram`. It may also if there was no slot, or the route is another link's.
    #[inline]
    pub fn commit(&mut self, len: usize, envelope: Envelope) {
        assert!(len <= self.info.max_datagram, "a datagram must fit its slot");
        let mut staged_len = len;
        if let Some(xdp) = self.xdp.as_mut().filter(|xdp| !xdp.is_stalled()) {
            let port = self.sender.paths().port(envelope.path);
            match if self.info.is_kernel_path(envelope.path) { Egress::Kernel } else { xdp.commit(len, envelope, port) }
            {
                Egress::Xdp => return,
                Egress::XdpAndProbe => staged_len = 0,
                Egress::Kernel => {
                    let (frame, staged) = xdp.slot().zip(self.sender.slot()).expect("a commit follows a slot");
                    staged[..len].copy_from_slice(&frame[..len]);
                }
            }
        }
        self.sender.commit(staged_len, &self.destinations[envelope.route.index()], envelope);
    }

    /// Fills a slot by `write`, which returns the datagram's length, and commits it. With no room it is dropped.
    ///
    /// Since the path is known first, a datagram for the kernel is written in its place.
    #[inline]
    pub fn send(&mut self, envelope: Envelope, write: impl FnOnce(&mut [u8]) -> usize) {
        let by_kernel = self.info.is_kernel_path(envelope.path);
        let Some(len) = if by_kernel { self.sender.slot() } else { self.slot() }.map(write) else { return };
        if by_kernel {
            self.sender.commit(len, &self.destinations[envelope.route.index()], envelope);
        } else {
            self.commit(len, envelope);
        }
    }

    /// Sends what is queued. Passing trouble (a full buffer, a link that is down, a firewall, a datagram that is too
    /// large) drops or keeps datagrams, as a network would, and is no error. The first flush that finds the interface
    /// gone gives [`LinkError::Removed`]; the link can still be called, and drops what it is given.
    #[inline]
    pub fn flush(&mut self) -> Result<(), LinkError> {
        let mut troubled = false;
        if let Some(xdp) = &mut self.xdp {
            xdp.flush()?;
            troubled = xdp.is_stalled();
        }
        if self.sender.has_unsent() {
            self.sender.flush()?;
            troubled |= self.sender.take_refusal();
        }
        if troubled { self.report_removal() } else { Ok(()) }
    }

    #[cold]
    fn report_removal(&mut self) -> Result<(), LinkError> {
        if self.reported_removal || self.state() != LinkState::Removed {
            return Ok(());
        }
        self.reported_removal = true;
        Err(LinkError::Removed(self.interface.name.clone()))
    }

    /// Whether [`flush`](Self::flush) must be called again soon. No descriptor signals this.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.sender.has_unsent() || self.xdp.as_ref().is_some_and(Xdp::has_unsent)
    }

    /// Whether the last datagrams queued for the kernel fill most of one GSO send.
    #[inline]
    pub fn ends_in_long_burst(&self) -> bool {
        self.sender.ends_in_long_burst()
    }

    /// Hands one batch of datagrams to `each`, and returns how many. It also follows routes and neighbours.
    /// An empty one that comes through the kernel is a probe of the way here, and is only counted.
    ///
    /// Unless `thorough`, the XDP link looks at its kernel sockets only now and then, to save the system call.
    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        thorough: bool,
        mut each: impl FnMut(&[u8], Arrival),
    ) -> Result<usize, LinkError> {
        match &mut self.xdp {
            Some(xdp) => xdp.receive(now, thorough, &self.plain, &mut self.receiver, &mut each),
            None => self.receiver.receive(&self.plain, &mut each),
        }
    }

    /// What a sleeper registers, edge-triggered, for readability. A thorough receive that returns 0 has drained them.
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.xdp.iter().flat_map(Xdp::descriptors).chain([self.plain.as_raw_fd()]).collect()
    }

    pub fn counters(&self) -> Stats {
        let mut stats = self.xdp.as_ref().map(Xdp::counters).unwrap_or_default();
        stats.kernel_bytes_sent = self.sender.bytes_sent();
        stats.kernel_bytes_received = self.receiver.bytes_received();
        stats
    }
}

/// Opens the XDP link if it is wanted and can be had, and says what came of it.
fn choose(config: &LinkConfig, interface: &Interface) -> Result<(Option<Xdp>, String), LinkError> {
    match config.choice {
        LinkChoice::Udp => return Ok((None, "kernel UDP, as asked".into())),
        LinkChoice::Tcp => return Ok((None, "kernel TCP, as asked".into())),
        LinkChoice::Rdma => return Ok((None, "kernel UDP, beside RDMA".into())),
        LinkChoice::Auto | LinkChoice::Xdp => {}
    }
    let required = config.requires_xdp();
    match Xdp::open(interface, config, required) {
        Ok(xdp) => {
            let why = if required { "as asked" } else { "since XDP is available" };
            let how = format!("{}, {why}", xdp.describe());
            Ok((Some(xdp), how))
        }
        Err(error) if required => Err(error),
        Err(LinkError::XdpUnavailable { why, .. }) => Ok((None, format!("kernel UDP and not XDP: {why}"))),
        Err(error) => Ok((None, format!("kernel UDP and not XDP: {error}"))),
    }
}

fn listeners<'a>(plain: &'a Listener, xdp: &'a Option<Xdp>) -> Vec<&'a Listener> {
    [plain].into_iter().chain(xdp.as_ref().map(Xdp::listener)).collect()
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Link").field("info", &self.info).finish_non_exhaustive()
    }
}
