//! The AF_XDP half of the XDP link: the program, one socket, the steered port, and the way to each peer.

mod attachment;
mod bpf;
mod change;
mod claim;
mod frame;
mod hops;
mod program;
mod recess;
pub(crate) mod refusal;
mod socket;
mod table;
mod tenancy;

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

pub(crate) use self::attachment::Attachment;
pub use self::attachment::{attach_program, attaching_is_harmless, detach_program};
use self::change::Change;
pub(crate) use self::claim::{Claim, Patience, all_claimed, is_claimed};
use self::hops::Hops;
pub(crate) use self::program::{Lineage, Program, Steering, program_name};
use self::recess::Recess;
pub(crate) use self::refusal::Privileges;
pub(crate) use self::socket::{Handle, LEAST_LOCKED_BYTES, Shape, Socket, kernel_has_multi_buffer};
use self::table::Counts;
use self::tenancy::Tenancy;
use crate::error::During;
use crate::interface::Interface;
use crate::udp::{Listener, Receiver, Selector};
use crate::{Arrival, Counters, Envelope, LinkConfig, LinkError, congestion_experienced, sys};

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
    tenancy: Tenancy,
    /// Holds the steered port, and gets what arrives for it on other queues.
    steered: Listener,
    hops: Hops,
    /// Only where the program may come and go.
    recess: Option<(Recess, Interface)>,
    change: Option<Change>,
    polled: Instant,
    logged: Instant,
    kernel_busy_until: Instant,
    bytes_sent: u64,
    bytes_received: u64,
    steered_datagrams: u64,
    unsteered_datagrams: u64,
}

impl Xdp {
    pub(crate) fn open(interface: &Interface, config: &LinkConfig, required: bool) -> Result<Self, LinkError> {
        let mac = refusal::check(interface)?;
        let steered = Listener::bind(interface.ip, config.ports.as_ref())?;
        let xdp = Self::new(interface, mac, Tenancy::acquire(interface, config, required, &steered)?, steered)?;
        // With one queue, nobody else can be using the program.
        let device = &interface.device;
        let may_leave = !required && xdp.tenancy.holds_program() && device.queues == 1 && device.driver == "veth";
        Ok(Self { recess: may_leave.then(|| (Recess::new(xdp.polled), interface.clone())), ..xdp })
    }

    pub(crate) fn sibling(
        &self,
        interface: &Interface,
        config: &LinkConfig,
        selector: Selector,
    ) -> Result<Self, LinkError> {
        // The queue comes first: a second listener takes a share of the datagrams, which would be lost with it.
        let tenancy = self.tenancy.another(interface, config, &self.steered)?;
        Self::new(interface, self.hops.mac(), tenancy, self.steered.sibling(selector)?)
    }

    fn new(interface: &Interface, mac: sys::Mac, tenancy: Tenancy, steered: Listener) -> Result<Self, LinkError> {
        let now = Instant::now();
        Ok(Self {
            tenancy,
            steered,
            hops: Hops::new(interface, mac).during("subscribe to routes and neighbours")?,
            recess: None,
            change: None,
            polled: now,
            logged: now,
            kernel_busy_until: now,
            bytes_sent: 0,
            bytes_received: 0,
            steered_datagrams: 0,
            unsteered_datagrams: 0,
        })
    }

    pub(crate) fn listener(&self) -> &Listener {
        &self.steered
    }

    pub(crate) fn queue(&self) -> u32 {
        self.tenancy.queue
    }

    /// Where the queue came from, in words to follow its number.
    pub(crate) fn provenance(&self) -> String {
        self.tenancy.provenance()
    }

    /// How many datagrams can wait unread.
    pub(crate) fn capacity(&self) -> usize {
        self.tenancy.socket.capacity()
    }

    /// Routes are numbered in the order in which they are added.
    pub(crate) fn add_route(&mut self, steered: SocketAddr) {
        self.hops.add(steered);
    }

    #[inline]
    pub(crate) fn slot(&mut self) -> Option<&mut [u8]> {
        self.tenancy.socket.slot()
    }

    /// Returns false, and leaves the slot as it is, if the datagram must go through the kernel.
    #[inline]
    pub(crate) fn commit(&mut self, len: usize, envelope: Envelope, source_port: u16) -> bool {
        let Some(template) = self.hops.template(envelope.route) else { return false };
        self.tenancy.socket.commit(len, |room, payload| template.write(room, payload, source_port, envelope.tos));
        self.bytes_sent += len as u64;
        true
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Result<(), LinkError> {
        let socket = &mut self.tenancy.socket;
        if socket.has_unsent() || socket.is_stalled() {
            socket.flush().during("send on the AF_XDP socket")
        } else {
            Ok(())
        }
    }

    /// The interface took nothing at the last flush, so until the next one, only the kernel can send.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.tenancy.socket.is_stalled()
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.tenancy.socket.has_unsent() && !self.is_stalled()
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
        let (mut delivered, before) = (0, self.bytes_received + kernel.bytes_received());
        // A batch of malformed frames must not pass for an empty ring. The ring's size bounds the search.
        for _ in 0..=self.tenancy.socket.capacity() {
            let frames = self.tenancy.socket.receive(|frame| {
                let Some(datagram) = frame::parse(frame) else { return };
                let congestion_experienced = congestion_experienced(datagram.tos);
                self.bytes_received += datagram.payload.len() as u64;
                delivered += 1;
                each(datagram.payload, Arrival { source: datagram.source, steered: true, congestion_experienced });
            });
            if frames == 0 || delivered > 0 || !thorough {
                break;
            }
        }
        self.steered_datagrams += delivered as u64;
        let interval = if delivered > 0 { POLL_OVERDUE } else { POLL_INTERVAL };
        if thorough || now < self.kernel_busy_until || now.saturating_duration_since(self.polled) >= interval {
            delivered += self.poll_kernel(now, thorough, plain, kernel, each)?;
        }
        let bytes = self.bytes_received + kernel.bytes_received() - before;
        if bytes > 0
            && let Some(attached) = self.recess.as_mut().and_then(|(recess, _)| recess.on_arrival(now, bytes))
        {
            self.set_attached(attached);
        }
        Ok(delivered)
    }

    #[inline]
    pub(crate) fn on_bulk_sent(&mut self) {
        self.recess.iter_mut().for_each(|(recess, _)| recess.on_bulk_sent());
    }

    pub(crate) fn on_other_bulk(&mut self, now: Instant, bytes: u64) {
        if let Some(attached) = self.recess.as_mut().and_then(|(recess, _)| recess.on_tcp(now, bytes)) {
            self.set_attached(attached);
        }
    }

    /// Meanwhile the steered port's datagrams come through the kernel, as those on another queue do.
    #[cold]
    fn set_attached(&mut self, attached: bool) {
        let Some((_, interface)) = &self.recess else { return };
        // The interface's index would name another device in another namespace.
        if !sys::can_administer(&self.steered) || !Privileges::of_this_thread().attach {
            let error = interface.no_xdp("this thread has lost its privileges, or is in another network namespace");
            return self.end_recesses(&error);
        }
        tracing::debug!("the XDP program {} {}", if attached { "returns to" } else { "comes off" }, interface.name);
        let (interface, leaving) = (interface.clone(), self.tenancy.stop_steering());
        let make = move || {
            drop(leaving);
            attached.then(|| Program::acquire(&interface, Attachment::WhileHeld, Patience::new(false))).transpose()
        };
        match Change::start(self.change.take(), make) {
            Ok(change) => self.change = Some(change),
            Err(error) => self.end_recesses(&error),
        }
    }

    #[cold]
    fn finish_change(&mut self) {
        let Some((outcome, (_, interface))) = self.change.as_ref().and_then(Change::outcome).zip(self.recess.as_ref())
        else {
            return;
        };
        self.change = None;
        let steer = |program| self.tenancy.steer_again(program, interface, self.steered.port());
        if let Err(error) = outcome.and_then(|program| program.map_or(Ok(()), steer)) {
            self.end_recesses(&error);
        }
    }

    fn end_recesses(&mut self, cause: &LinkError) {
        if let Some((_, interface)) = self.recess.take().filter(|_| !self.tenancy.holds_program()) {
            tracing::warn!("packets on {} keep arriving through the kernel: {cause}", interface.name);
        }
        self.change = None;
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
        if self.change.is_some() {
            self.finish_change();
        }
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
            self.tenancy.forward_log();
        }
        Ok(delivered)
    }

    pub(crate) fn descriptors(&self) -> [RawFd; 3] {
        [self.tenancy.socket.as_raw_fd(), self.steered.as_raw_fd(), self.hops.as_raw_fd()]
    }

    pub(crate) fn counters(&self) -> Counters {
        let counts = self.tenancy.counts().unwrap_or(Counts { redirected: self.steered_datagrams, passed: 0 });
        Counters {
            xdp_bytes_sent: self.bytes_sent,
            xdp_bytes_received: self.bytes_received,
            xdp_redirected: counts.redirected,
            xdp_other_queue: self.unsteered_datagrams,
            xdp_passed: counts.passed,
            ..Counters::default()
        }
    }
}
