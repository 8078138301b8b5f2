//! Asking a peer's kernel whether its process is running, stopped or gone, which silence alone cannot tell.
//!
//! Every endpoint listens on a stream socket, and writes its public name to whoever connects. A stopped process's kernel
//! accepts the connection and no name comes. A dead one's kernel closes the connections that it had, and refuses new
//! ones. One thread an endpoint does both sides, and sleeps while every peer answers. It also opens the TCP link's sockets,
//! which come to the same port.

mod dialler;
mod probe;
mod responder;
mod socket;

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use braid_fork::Descriptor;
use braid_link::{LinkInfo, Outlet};
use braid_proto::{Address, ConnectionId, Rail};
use mio::{Events, Poll, Token, Waker};

use self::dialler::Dialler;
pub(super) use self::dialler::{Call, Dialled};
use self::probe::Probe;
use self::responder::Responder;
use self::socket::Sockets;
pub(super) use self::socket::{Listener, budget};
use crate::Presence;

/// A datagram for the peer's kernel to answer, which an endpoint ignores.
pub(super) const KNOCK: &[u8] = b"braid?";

/// What a caller says to have its connection held.
const HOLD: u8 = 0;

/// Tokens below these are connections' numbers.
const WAKER: Token = Token(usize::MAX);
const RESPONDER: usize = usize::MAX / 2;
const DIALLER: usize = usize::MAX / 4;

/// What the engine tells the monitor.
pub(super) enum Notice {
    Opened(ConnectionId, Address),
    /// The peer, which has these NICs, has begun to owe an answer.
    Overdue(ConnectionId, Vec<Rail>),
    StillOverdue(ConnectionId),
    Ended(ConnectionId),
    Dial(Call),
    /// This shard's connection has ended, and needs no socket to say so.
    Finished(usize, ConnectionId),
    Stop,
}

/// What the monitor tells a shard.
pub(crate) enum Report {
    /// Of a peer that is overdue, or of any that is gone.
    Presence(ConnectionId, Presence),
    Dialled(Outlet, Dialled),
    Accepted(Descriptor),
}

#[derive(Clone)]
pub(super) struct Notices(mpsc::Sender<Notice>, Arc<Waker>);

impl Notices {
    pub fn send(&self, notice: Notice) {
        // The monitor goes only after the engine has stopped.
        let _ = self.0.send(notice).map(|()| self.1.wake());
    }
}

pub(super) struct Monitor {
    poll: Poll,
    notices: mpsc::Receiver<Notice>,
    responder: Responder,
    nics: Vec<LinkInfo>,
    ports: Option<RangeInclusive<u16>>,
}

impl Monitor {
    pub fn new(
        own: &Address,
        nics: Vec<LinkInfo>,
        listener: Listener,
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<(Self, Notices)> {
        let (poll, (sender, notices)) = (Poll::new()?, mpsc::channel());
        let waker = Waker::new(poll.registry(), WAKER)?;
        let responder = Responder::new(own, listener, poll.registry())?;
        Ok((Self { poll, notices, responder, nics, ports }, Notices(sender, Arc::new(waker))))
    }

    pub fn start(self, report: impl FnMut(usize, Report) + Send + 'static) -> io::Result<JoinHandle<()>> {
        thread::Builder::new().name("braid-presence".into()).spawn(move || {
            if let Err(cause) = self.run(report) {
                tracing::warn!("a dead or stopped peer will look like a silent host from now on: {cause}");
            }
        })
    }

    fn run(mut self, mut report: impl FnMut(usize, Report)) -> io::Result<()> {
        let sockets = Sockets {
            registry: self.poll.registry().try_clone()?,
            nics: self.nics,
            ports: self.ports,
            open: Rc::default(),
        };
        let (mut events, mut probes) = (Events::with_capacity(64), HashMap::<ConnectionId, Probe>::new());
        let mut dialler = Dialler::default();
        loop {
            let deadline = probes.values().filter_map(Probe::deadline).chain(dialler.deadline()).min();
            match self.poll.poll(&mut events, deadline.map(|at| at.saturating_duration_since(Instant::now()))) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            let now = Instant::now();
            for token in events.iter().map(|event| event.token()).filter(|&token| token != WAKER) {
                if token.0 >= RESPONDER {
                    self.responder.on_ready(token, &sockets.registry);
                } else if token.0 >= DIALLER {
                    dialler.on_ready(token, &sockets);
                } else if let Some(probe) = probes.get_mut(&ConnectionId(token.0 as u32)) {
                    probe.on_ready(now, &sockets);
                }
            }
            for notice in self.notices.try_iter() {
                match notice {
                    Notice::Opened(id, peer) => {
                        _ = probes.insert(id, Probe::new(now, Token(id.index()), peer, &sockets))
                    }
                    Notice::Overdue(id, rails) => {
                        if let Some(probe) = probes.get_mut(&id) {
                            probe.on_overdue(now, rails, &sockets);
                        }
                    }
                    Notice::StillOverdue(id) => probes.get_mut(&id).into_iter().for_each(|it| it.ask(now, &sockets)),
                    Notice::Ended(id) => _ = probes.remove(&id),
                    Notice::Dial(call) => dialler.dial(now, call, &sockets),
                    Notice::Finished(shard, id) => dialler.forget(shard, id.0),
                    Notice::Stop => return Ok(()),
                }
            }
            for (&id, probe) in &mut probes {
                probe.on_timeout(now);
                probe.take_news().into_iter().for_each(|presence| report(0, Report::Presence(id, presence)));
            }
            dialler.on_timeout(now);
            dialler.ended.drain(..).for_each(|(call, socket)| report(call.shard, Report::Dialled(call.outlet, socket)));
            self.responder.admitted.drain(..).for_each(|(shard, socket)| report(shard, Report::Accepted(socket)));
        }
    }
}
