//! The AF_XDP half of the XDP link: the program, a socket for each queue, the steered port, and the way to each peer.

mod binding;
mod hops;

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use braid_counters::Stats;

use self::binding::QueueBinding;
pub(crate) use self::hops::Egress;
use self::hops::Hops;
use crate::error::During;
use crate::interface::Interface;
use crate::udp::{Listener, Receiver, Selector};
use crate::xsk::{Counts, frame, refusal};
use crate::{Arrival, Envelope, LinkConfig, LinkError, congestion_experienced, sys};

/// How often an idle link looks at its kernel sockets. A look costs under 1 µs, so it delays few round trips.
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// A call that has frames to deliver puts the look off, so as not to delay their answer, but only this long.
const POLL_OVERDUE: Duration = Duration::from_micros(200);
/// After traffic through the kernel, every call looks for this long, which spans a round trip in a data centre.
const KERNEL_LINGER: Duration = Duration::from_millis(1);
/// The program's log is for people.
const LOG_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Xdp {
    /// First, so that steering stops before the port is free.
    binding: QueueBinding,
    /// Queues that only receive.
    further: Vec<QueueBinding>,
    /// Holds the steered port, and gets what arrives for it on other queues.
    steered: Listener,
    hops: Hops,
    polled: Instant,
    logged: Instant,
    kernel_busy_until: Instant,
    bytes_sent: u64,
    bytes_received: u64,
    unsteered_datagrams: u64,
}

impl Xdp {
    pub(crate) fn open(interface: &Interface, config: &LinkConfig, required: bool) -> Result<Self, LinkError> {
        let mac = refusal::check(interface, config.zero_copy)?;
        let steered = Listener::bind(interface.ip, config.ports.as_ref())?;
        Self::new(interface, mac, QueueBinding::acquire(interface, config, required, &steered)?, steered)
    }

    pub(crate) fn sibling(
        &self,
        interface: &Interface,
        config: &LinkConfig,
        selector: Selector,
    ) -> Result<Self, LinkError> {
        // The queue comes first: a second listener takes a share of the datagrams, which would be lost with it.
        let binding = self.binding.another(interface, config, &self.steered)?;
        Self::new(interface, self.hops.mac(), binding, self.steered.sibling(selector)?)
    }

    fn new(interface: &Interface, mac: sys::Mac, binding: QueueBinding, steered: Listener) -> Result<Self, LinkError> {
        let now = Instant::now();
        let hops = Hops::new(interface, mac, binding.socket.shape().offloads_checksum);
        Ok(Self {
            binding,
            further: Vec::new(),
            steered,
            hops: hops.during("subscribe to routes and neighbours")?,
            polled: now,
            logged: now,
            kernel_busy_until: now,
            bytes_sent: 0,
            bytes_received: 0,
            unsteered_datagrams: 0,
        })
    }

    pub(crate) fn add_queue(&mut self, interface: &Interface, config: &LinkConfig) -> Result<(), LinkError> {
        self.further.push(self.binding.another(interface, config, &self.steered)?);
        Ok(())
    }

    fn bindings(&self) -> impl Iterator<Item = &QueueBinding> {
        [&self.binding].into_iter().chain(&self.further)
    }

    pub(crate) fn listener(&self) -> &Listener {
        &self.steered
    }

    pub(crate) fn queue(&self) -> u32 {
        self.binding.queue
    }

    pub(crate) fn describe(&self) -> String {
        format!("AF_XDP in {} on queue {}{}", self.binding.socket.mode(), self.queue(), self.binding.provenance())
    }

    /// How many datagrams can wait unread.
    pub(crate) fn capacity(&self) -> usize {
        self.binding.socket.capacity()
    }

    /// Routes are numbered in the order in which they are added.
    pub(crate) fn add_route(&mut self, steered: SocketAddr) {
        self.hops.add(steered);
    }

    #[inline]
    pub(crate) fn slot(&mut self) -> Option<&mut [u8]> {
        self.binding.socket.slot()
    }

    /// Leaves the slot as it is if the datagram must go through the kernel.
    #[inline]
    pub(crate) fn commit(&mut self, len: usize, envelope: Envelope, source_port: u16) -> Egress {
        let (template, departure) = self.hops.template(envelope.route);
        if let Some(template) = template {
            self.binding.socket.commit(len, |room, payload| template.write(room, payload, source_port, envelope.tos));
            self.bytes_sent += len as u64;
        }
        departure
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Result<(), LinkError> {
        let socket = &mut self.binding.socket;
        if socket.has_unsent() || socket.is_stalled() {
            socket.flush().during("send on the AF_XDP socket")
        } else {
            Ok(())
        }
    }

    /// The interface took nothing at the last flush, so until the next one, only the kernel can send.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.binding.socket.is_stalled()
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.binding.socket.has_unsent() && !self.is_stalled()
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        thorough: bool,
        plain: &Listener,
        kernel: &mut Receiver,
        each: &mut impl FnMut(&[u8], Arrival),
    ) -> Result<usize, LinkError> {
        let mut delivered = 0;
        for binding in [&mut self.binding].into_iter().chain(&mut self.further) {
            delivered += binding.receive(thorough, |frame| {
                let Some(datagram) = frame::parse(frame) else { return false };
                let congestion_experienced = congestion_experienced(datagram.tos);
                self.bytes_received += datagram.payload.len() as u64;
                each(datagram.payload, Arrival { source: datagram.source, steered: true, congestion_experienced });
                true
            });
        }
        let interval = if delivered > 0 { POLL_OVERDUE } else { POLL_INTERVAL };
        if thorough || now < self.kernel_busy_until || now.saturating_duration_since(self.polled) >= interval {
            delivered += self.poll_kernel(now, thorough, plain, kernel, each)?;
        }
        Ok(delivered)
    }

    /// One system call, unless there is something to read.
    #[inline(never)]
    fn poll_kernel(
        &mut self,
        now: Instant,
        thorough: bool,
        plain: &Listener,
        kernel: &mut Receiver,
        each: &mut impl FnMut(&[u8], Arrival),
    ) -> Result<usize, LinkError> {
        self.polled = now;
        let [on_steered, on_plain, changes] =
            sys::readable([self.steered.as_raw_fd(), plain.as_raw_fd(), self.hops.as_raw_fd()])
                .during("poll the kernel sockets")?;
        if changes {
            self.hops.read_changes().during("read changes of routes and neighbours")?;
        }
        self.hops.catch_up(thorough);
        let mut delivered = 0;
        if on_steered {
            delivered += kernel.receive(&self.steered, each)?;
            self.unsteered_datagrams += delivered as u64;
        }
        if on_plain {
            delivered += kernel.receive(plain, each)?;
        }
        if on_steered || on_plain {
            self.kernel_busy_until = now + KERNEL_LINGER;
        }
        if now.saturating_duration_since(self.logged) >= LOG_INTERVAL {
            self.logged = now;
            self.binding.forward_log();
        }
        Ok(delivered)
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let sockets = self.bindings().map(|binding| binding.socket.as_raw_fd());
        sockets.chain([self.steered.as_raw_fd(), self.hops.as_raw_fd()])
    }

    pub(crate) fn counters(&self) -> Stats {
        let counts = self.bindings().map(QueueBinding::counts).fold(Counts::default(), Counts::plus);
        let mut stats = Stats::default();
        (stats.xdp_bytes_sent, stats.xdp_bytes_received) = (self.bytes_sent, self.bytes_received);
        (stats.xdp_redirected, stats.xdp_passed) = (counts.redirected, counts.passed);
        stats.xdp_other_queue = self.unsteered_datagrams;
        stats
    }
}

#[cfg(test)]
mod tests;
