//! Telling whoever connects this endpoint's public name, and holding the connection for the kernel to close.

use std::io;
use std::os::fd::AsRawFd;

use braid_link::Descriptor;
use mio::{Registry, Token};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, accept4, recv, send};
use slab::Slab;

use super::RESPONDER;
use super::socket::{self, FLAGS, Listener};

pub(super) struct Responder {
    name: u64,
    listeners: Vec<Descriptor>,
    held: Slab<Descriptor>,
}

/// The token of every listener. Those of the held connections follow it.
const LISTENERS: Token = Token(RESPONDER);

impl Responder {
    pub fn new(name: u64, tcp: Listener, registry: &Registry) -> io::Result<Self> {
        let listeners: Vec<_> = [socket::listen_locally(name)?].into_iter().chain(tcp.sockets).collect();
        listeners.iter().try_for_each(|listener| socket::watch(listener, LISTENERS, registry))?;
        Ok(Self { name, listeners, held: Slab::new() })
    }

    pub fn on_ready(&mut self, token: Token, registry: &Registry) {
        let Some(place) = token.0.checked_sub(LISTENERS.0 + 1) else { return self.answer(registry) };
        // A peer sends nothing, so whatever comes ends the connection.
        let is_over = |held: &Descriptor| recv(held.as_raw_fd(), &mut [0], MsgFlags::empty()) != Err(Errno::EAGAIN);
        if self.held.get(place).is_some_and(is_over) {
            self.held.remove(place);
        }
    }

    fn answer(&mut self, registry: &Registry) {
        for listener in &self.listeners {
            while let Ok(socket) = Descriptor::new(|| accept4(listener, FLAGS)) {
                if send(socket.as_raw_fd(), &self.name.to_le_bytes(), MsgFlags::MSG_NOSIGNAL).is_ok()
                    && self.held.len() < socket::budget()
                    && socket::watch(&socket, Token(LISTENERS.0 + 1 + self.held.vacant_key()), registry).is_ok()
                {
                    self.held.insert(socket);
                }
            }
        }
    }
}
