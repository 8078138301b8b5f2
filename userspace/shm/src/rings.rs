//! All of one endpoint's rings.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;

use crate::incoming::Incoming;
use crate::outgoing::Outgoing;
use crate::ring::Corrupt;
use crate::socket::Socket;
use braid_fork::Owner;

/// How often a busy caller looks for new and dead peers. One system call in this time costs well under 0.1%.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// A ring that has carried only small datagrams for this long gives its pages back. Faulting all of them in again takes
/// about a thousandth of this.
const TRIM_EVERY: Duration = Duration::from_secs(1);

/// What one ring may deliver before the next has its turn: a quarter of it, so that acknowledgements keep its writer going.
const TURN: Budget = Budget { datagrams: 32, bytes: crate::CAPACITY / 4 };

/// No further turn begins once a batch has delivered this much.
const BATCH: Budget = Budget { datagrams: 4 * TURN.datagrams, bytes: 2 * TURN.bytes };

/// Rounds of 64 events in one look, which bounds it however fast connections come.
const LOOK_ROUNDS: usize = 64;

/// An event's token is the listener's, or a place in one of the two tables.
const LISTENER: u64 = u64::MAX;
const OUTGOING: u64 = 1 << 32;

#[derive(Default)]
struct Budget {
    datagrams: usize,
    bytes: usize,
}

impl Budget {
    fn is_within(&self, limit: &Self) -> bool {
        self.datagrams < limit.datagrams && self.bytes < limit.bytes
    }
}

/// A ring to one peer. Once the peer is gone or disconnected, it takes nothing and harms nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    place: usize,
    serial: u64,
}

/// Totals since [`Rings::listen`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// System calls made to wake a peer.
    pub bells: u64,
    /// Incoming rings that were turned away: another user's, or malformed.
    pub refused: u64,
}

/// An endpoint's rings, to and from its peers on this host. Each costs one descriptor.
///
/// In a forked child it sends and receives nothing, and dropping it there leaves the parent's rings alone.
pub struct Rings {
    owner: Owner,
    epoll: Epoll,
    listener: Socket,
    outgoing: Slab<Outgoing>,
    incoming: Slab<Incoming>,
    unflushed: Vec<Ring>,
    next_serial: u64,
    next_turn: usize,
    next_look: Instant,
    next_trim: Instant,
    accept_failed: bool,
    counters: Counters,
}

impl Rings {
    /// Takes rings from processes that know `name`, which must be unique in this network namespace.
    pub fn listen(name: u64) -> io::Result<Self> {
        let (epoll, listener) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Socket::listen(name)?);
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        let now = Instant::now();
        Ok(Self {
            owner: Owner::this_process(),
            epoll,
            listener,
            outgoing: Slab::new(),
            incoming: Slab::new(),
            unflushed: Vec::new(),
            next_serial: 0,
            next_turn: 0,
            next_look: now,
            next_trim: now,
            accept_failed: false,
            counters: Counters::default(),
        })
    }

    /// Makes a ring to the listener of that name, ready for use at once. `None` if there is no such listener here.
    ///
    /// Fails with `PermissionDenied` if the listener is another user's.
    pub fn connect(&mut self, name: u64) -> io::Result<Option<Ring>> {
        if !self.owner.is_this_process() {
            return Err(io::Error::other("these rings belong to the process that this one was forked from"));
        }
        let Some(socket) = Socket::connect(name)? else { return Ok(None) };
        let ring = Ring { place: self.outgoing.vacant_key(), serial: self.next_serial };
        let mut outgoing = Outgoing::new(socket, ring.serial)?;
        self.epoll.add(&outgoing.socket, EpollEvent::new(EpollFlags::EPOLLRDHUP, OUTGOING | ring.place as u64))?;
        if !outgoing.notify(&mut self.counters.bells) {
            outgoing.unflushed = true;
            self.unflushed.push(ring);
        }
        self.outgoing.insert(outgoing);
        self.next_serial += 1;
        Ok(Some(ring))
    }

    /// False once the ring is disconnected, or `receive` has found its reader gone.
    pub fn is_connected(&self, ring: Ring) -> bool {
        self.owner.is_this_process() && self.outgoing.get(ring.place).is_some_and(|found| found.serial == ring.serial)
    }

    /// Ends a ring. Its reader still gets what was committed.
    pub fn disconnect(&mut self, ring: Ring) {
        if self.is_connected(ring) {
            let mut outgoing = self.outgoing.remove(ring.place);
            outgoing.notify(&mut self.counters.bells);
            let _ = self.epoll.delete(&outgoing.socket);
        }
    }

    /// Room for a datagram of `len` bytes, holding anything. `None` if the ring is full or gone, or `len` is more than
    /// [`DATAGRAM_MAX`](crate::DATAGRAM_MAX). A slot need not be committed. Nothing announces that a full ring has room again.
    pub fn slot(&mut self, ring: Ring, len: usize) -> Option<&mut [u8]> {
        self.is_connected(ring).then(|| self.outgoing[ring.place].writer.slot(len))?
    }

    /// Sends the first `len` bytes of the ring's last slot. A reader that is awake sees them at once.
    ///
    /// # Panics
    /// If there is no such slot, or it is shorter.
    pub fn commit(&mut self, ring: Ring, len: usize) {
        if self.is_connected(ring) {
            let outgoing = &mut self.outgoing[ring.place];
            outgoing.writer.commit(len);
            self.counters.bytes_sent += len as u64;
            if !std::mem::replace(&mut outgoing.unflushed, true) {
                self.unflushed.push(ring);
            }
        }
    }

    /// Wakes the sleeping readers of what was committed.
    pub fn flush(&mut self) {
        if self.owner.is_this_process() {
            self.unflushed.retain(|ring| {
                self.outgoing.get_mut(ring.place).filter(|found| found.serial == ring.serial).is_some_and(|outgoing| {
                    outgoing.unflushed = !outgoing.notify(&mut self.counters.bells);
                    outgoing.unflushed
                })
            });
        }
    }

    /// Hands a bounded batch of datagrams to `each`, from every ring in turn, and returns how many.
    ///
    /// It makes a system call only now and then, or if `thorough`. A thorough call that returns 0 has drained the
    /// descriptor. Idle rings give their pages back in here, so call it every few seconds even when nothing happens.
    pub fn receive(&mut self, now: Instant, thorough: bool, mut each: impl FnMut(&[u8])) -> usize {
        if !self.owner.is_this_process() {
            return 0;
        }
        if thorough || now >= self.next_look {
            self.look(now);
        }
        let (mut batch, places) = (Budget::default(), self.incoming.capacity());
        for place in (self.next_turn..places).chain(0..self.next_turn) {
            if !batch.is_within(&BATCH) {
                self.next_turn = place;
                break;
            }
            if self.incoming.get(place).is_some_and(|incoming| incoming.abandoned || !incoming.is_empty()) {
                let turn = self.take_turn(place, &mut each);
                batch.datagrams += turn.datagrams;
                batch.bytes += turn.bytes;
            }
        }
        self.counters.bytes_received += batch.bytes as u64;
        batch.datagrams
    }

    fn take_turn(&mut self, place: usize, each: &mut impl FnMut(&[u8])) -> Budget {
        let mut turn = Budget::default();
        while turn.is_within(&TURN) {
            let incoming = &mut self.incoming[place];
            match incoming.reader.as_mut().map_or(Ok(None), |reader| reader.take(each)) {
                Ok(Some(len)) => {
                    turn = Budget { datagrams: turn.datagrams + 1, bytes: turn.bytes + len };
                    continue;
                }
                Ok(None) if incoming.abandoned => self.forget(place),
                Ok(None) => {}
                Err(Corrupt) => {
                    self.forget(place);
                    self.refuse(&io::Error::other("its writer has corrupted it"));
                }
            }
            break;
        }
        turn
    }

    /// Asks every peer to ring for its next datagram. False if one is waiting already.
    ///
    /// The request holds until the descriptor becomes readable or `receive` returns more than 0, on any thread.
    pub fn prepare_to_sleep(&mut self) -> bool {
        !self.owner.is_this_process()
            || self.incoming.iter().filter_map(|(_, incoming)| incoming.reader.as_ref()).all(|reader| {
                reader.request_bell();
                reader.is_empty()
            })
    }

    /// Becomes readable when a peer rings, connects or leaves. Register it edge-triggered.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    fn look(&mut self, now: Instant) {
        self.next_look = now + LOOK_EVERY;
        let mut events = [EpollEvent::empty(); 64];
        for _ in 0..LOOK_ROUNDS {
            let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            let mut more = count == events.len();
            for event in &events[..count] {
                more |= self.on_event(event);
            }
            if !more {
                break;
            }
        }
        self.flush();
        if now >= self.next_trim {
            self.next_trim = now + TRIM_EVERY;
            self.outgoing.iter_mut().for_each(|(_, outgoing)| outgoing.writer.trim());
        }
    }

    /// Returns whether the socket may have more to say.
    fn on_event(&mut self, event: &EpollEvent) -> bool {
        let place = (event.data() % OUTGOING) as usize;
        if event.data() == LISTENER {
            return self.accept();
        } else if event.data() >= OUTGOING {
            self.disconnect(Ring { place, serial: self.outgoing[place].serial });
            return false;
        }
        let incoming = &mut self.incoming[place];
        let more = incoming.reader.is_none() || event.events() != EpollFlags::EPOLLIN;
        match incoming.on_readable() {
            Ok(()) if incoming.abandoned => _ = self.epoll.delete(&incoming.socket),
            Ok(()) => return more,
            Err(why) => {
                self.forget(place);
                self.refuse(&why);
            }
        }
        false
    }

    fn accept(&mut self) -> bool {
        let accepted = self.listener.accept();
        let failed_before = std::mem::replace(&mut self.accept_failed, accepted.is_err());
        match accepted {
            Ok(Some(socket)) => {
                let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP;
                let event = EpollEvent::new(flags, self.incoming.vacant_key() as u64);
                match Incoming::new(socket).and_then(|new| Ok(self.epoll.add(&new.socket, event).map(|()| new)?)) {
                    Ok(incoming) => _ = self.incoming.insert(incoming),
                    Err(why) => self.refuse(&why),
                }
                return true;
            }
            Err(why) if !failed_before => tracing::warn!("a peer's shared memory must wait: {why}; raise `ulimit -n`"),
            Ok(None) | Err(_) => {}
        }
        false
    }

    fn forget(&mut self, place: usize) {
        // Closing would not do this while a forked child holds a copy of the descriptor.
        let _ = self.epoll.delete(&self.incoming.remove(place).socket);
    }

    fn refuse(&mut self, why: &io::Error) {
        self.counters.refused += 1;
        // Any user can connect, and must not be able to fill the log.
        if self.counters.refused.is_power_of_two() {
            tracing::warn!("refused a peer's shared memory: {why}");
        }
    }
}
