//! One of NCCL's one-way comms, and its requests.
//!
//! One thread at a time posts and tests on a comm, so its state is in cells and needs no lock.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

use crate::abi::GROUP_MAX;
use crate::abi::{MAX_REQUESTS, Status};
use crate::error::{Error, Result};
use crate::memory;
use crate::process::Lease;
use crate::wire::{Buffer, Message, Wire};

/// A receiver that closes says this, and how many messages it took.
const FAREWELL: &str = "its NCCL closed the comm; messages received: ";

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

/// What a comm shares with its requests.
struct Shared {
    wire: Wire,
    direction: Direction,
    /// Sends posted, or receives finished.
    messages: Cell<u64>,
    /// The first failure ends the comm.
    failure: OnceCell<Error>,
}

pub struct Comm {
    shared: Rc<Shared>,
    /// NCCL holds pointers to these.
    requests: Box<[Request]>,
    /// Requests finish in the order they were posted, so the one after the last is nearly always free.
    next: Cell<usize>,
    lease: Lease,
}

impl Comm {
    /// NCCL matches each buffer of a grouped receive with a send of its own.
    pub fn sending(wire: Wire, lease: Lease) -> Self {
        Self::new(wire, lease, Direction::Send, MAX_REQUESTS * GROUP_MAX)
    }

    pub fn receiving(wire: Wire, lease: Lease) -> Self {
        Self::new(wire, lease, Direction::Receive, MAX_REQUESTS)
    }

    fn new(wire: Wire, lease: Lease, direction: Direction, requests: usize) -> Self {
        let shared = Rc::new(Shared { wire, direction, messages: Cell::new(0), failure: OnceCell::new() });
        let requests = (0..requests).map(|_| Request { comm: shared.clone(), parts: RefCell::default() }).collect();
        Self { shared, requests, next: Cell::new(0), lease }
    }

    pub fn wire(&self) -> &Wire {
        &self.shared.wire
    }

    pub fn takes_cuda(&self) -> bool {
        self.lease.takes_cuda
    }

    /// Sends from, or receives into, each buffer under its tag. `None` while every request is in use.
    ///
    /// NCCL wants a send to fill the buffer with its tag in the oldest receive that has one, which is braid's rule too.
    pub fn post(
        &self,
        direction: Direction,
        buffers: impl IntoIterator<Item = (c_int, Buffer)>,
        may_be_watched: bool,
    ) -> Result<Option<&Request>> {
        let Shared { wire, messages, .. } = &*self.shared;
        if direction != self.shared.direction {
            return Err(Error::new(Status::InvalidArgument, "NCCL used a comm in the wrong direction"));
        }
        self.shared.check()?;
        let mut candidates = (self.next.get()..self.requests.len()).chain(0..self.next.get());
        let Some(index) = candidates.find(|&i| self.requests[i].parts.borrow().is_empty()) else { return Ok(None) };
        self.next.set(index + 1);
        let start = |(tag, buffer): (c_int, Buffer)| {
            let len = memory::len_of(&buffer);
            let message = match direction {
                Direction::Send => {
                    messages.set(messages.get() + 1);
                    wire.send(tag as u32, buffer)
                }
                Direction::Receive => wire.recv(tag as u32, buffer, may_be_watched),
            };
            Part { tag, len, message: Some(message) }
        };
        self.requests[index].parts.borrow_mut().extend(buffers.into_iter().map(start));
        Ok(Some(&self.requests[index]))
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let Shared { wire, direction, messages, .. } = &*self.shared;
        match direction {
            Direction::Send => wire.close(""),
            Direction::Receive => wire.close(&format!("{FAREWELL}{}", messages.get())),
        }
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Whether a send failed only because the receiver took everything, and closed before its acknowledgement arrived.
    fn was_received(&self, error: &Error) -> bool {
        let received = error.farewell.as_ref().and_then(|cause| cause.strip_prefix(FAREWELL)?.parse().ok());
        self.direction == Direction::Send && received == Some(self.messages.get())
    }

    /// Ends the comm, so that the other end fails too and no other buffer stays in use.
    fn fail(&self, error: Error, tag: c_int) -> Error {
        let what = if self.direction == Direction::Send { "send" } else { "receive" };
        let error = error.during(format_args!("{what} with tag {tag}"));
        self.wire.close(&error.to_string());
        self.failure.get_or_init(|| self.wire.engine.record(error)).clone()
    }
}

/// One buffer of a request.
struct Part {
    tag: c_int,
    /// The buffer's length, and then the message's.
    len: usize,
    /// `None` once it has finished.
    message: Option<Message>,
}

pub struct Request {
    comm: Rc<Shared>,
    /// Empty while the request is free. It keeps its capacity, so posting allocates nothing here.
    parts: RefCell<Vec<Part>>,
}

impl Request {
    /// Whether it is done. If so, it calls `report` with each buffer's index and length, and becomes free.
    pub fn test(&self, mut report: impl FnMut(usize, usize)) -> Result<bool> {
        self.comm.check()?;
        let mut parts = self.parts.borrow_mut();
        if parts.is_empty() {
            return Err(Error::new(Status::InternalError, "NCCL tested a request that had already finished"));
        }
        if !self.settle(&mut parts)? {
            self.comm.wire.poll()?;
            if !self.settle(&mut parts)? {
                return Ok(false);
            }
        }
        parts.drain(..).enumerate().for_each(|(i, part)| report(i, part.len));
        Ok(true)
    }

    /// Collects the parts that have finished, and returns whether all have.
    fn settle(&self, parts: &mut [Part]) -> Result<bool> {
        let comm = &*self.comm;
        for part in &mut *parts {
            match part.message.take_if(|message| message.test()).map(Message::finish) {
                Some(Ok(len)) if comm.direction == Direction::Receive => {
                    comm.messages.set(comm.messages.get() + 1);
                    part.len = len;
                }
                Some(Err(error)) if !comm.was_received(&error) => return Err(comm.fail(error, part.tag)),
                _ => {}
            }
        }
        Ok(parts.iter().all(|part| part.message.is_none()))
    }
}
