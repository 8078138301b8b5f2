//! Telling whoever connects this endpoint's public name. The caller then says what the connection is for: to be held
//! for the kernel to close, or to carry packets.

use std::io;
use std::os::fd::AsRawFd;

use braid_fork::Descriptor;
use braid_proto::{Address, public_name, socket_pass};
use mio::unix::SourceFd;
use mio::{Registry, Token};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, accept4, recv, send};
use slab::Slab;

use super::socket::{self, FLAGS, Listener};
use super::{HOLD, RESPONDER};

pub(super) struct Responder {
    name: u64,
    pass: [u8; 16],
    listeners: Vec<Descriptor>,
    callers: Slab<Descriptor>,
    /// Sockets for the TCP link, each with its shard.
    pub admitted: Vec<(usize, Descriptor)>,
}

/// The token of every listener. Those of the callers follow it.
const LISTENERS: Token = Token(RESPONDER);

impl Responder {
    pub fn new(own: &Address, tcp: Listener, registry: &Registry) -> io::Result<Self> {
        let name = public_name(own);
        let listeners: Vec<_> = [socket::listen_locally(name)?].into_iter().chain(tcp.sockets).collect();
        listeners.iter().try_for_each(|listener| socket::watch(listener, LISTENERS, registry))?;
        Ok(Self { name, pass: socket_pass(own), listeners, callers: Slab::new(), admitted: Vec::new() })
    }

    pub fn on_ready(&mut self, token: Token, registry: &Registry) {
        let Some(place) = token.0.checked_sub(LISTENERS.0 + 1) else { return self.answer(registry) };
        let mut said = [0; 17];
        while let Some(descriptor) = self.callers.get(place).map(AsRawFd::as_raw_fd) {
            match recv(descriptor, &mut said, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => return,
                Ok(1) if said[0] == HOLD && self.callers.len() <= socket::budget() => {}
                Ok(17) if said[..16] == self.pass && registry.deregister(&mut SourceFd(&descriptor)).is_ok() => {
                    self.admitted.push((said[16].into(), self.callers.remove(place)));
                }
                _ => drop(self.callers.remove(place)),
            }
        }
    }

    fn answer(&mut self, registry: &Registry) {
        for listener in &self.listeners {
            while let Ok(socket) = Descriptor::new(|| accept4(listener, FLAGS)) {
                if send(socket.as_raw_fd(), &self.name.to_le_bytes(), MsgFlags::MSG_NOSIGNAL).is_ok()
                    && self.callers.len() < 2 * socket::budget()
                    && socket::watch(&socket, Token(LISTENERS.0 + 1 + self.callers.vacant_key()), registry).is_ok()
                {
                    self.callers.insert(socket);
                }
            }
        }
    }
}
