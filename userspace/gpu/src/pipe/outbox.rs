//! The sends of one tag: from the device into the pool, and from there to the network, in order. With
//! GPUDirect, a run of segments skips the pool.

use std::collections::VecDeque;

use braid::{Channel, Region, Transfer, direct};

use super::message::{BODIES, HEADERS, Header, Message, load_of};
use super::{Lane, Wire};
use crate::copy::Copies;
use crate::device::Direction;
use crate::direct::Keys;
use crate::limits::{RUN, SEGMENT, WINDOW};
use crate::{Error, Result};

enum Stage {
    Copying(Copies),
    Ready(Region),
    /// So many bytes, which the NIC will read from the device.
    Direct(Keys, usize),
}

struct Flight {
    /// `None` for the header.
    offset: Option<usize>,
    transfer: Transfer,
}

struct Outgoing {
    message: Message,
    number: u64,
    /// Bytes that have a place on the host; `None` until the head has.
    staged: Option<usize>,
    /// Bytes that the network has been given.
    posted: usize,
    stages: VecDeque<Stage>,
    flights: Vec<Flight>,
    load: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    next_number: u64,
    messages: VecDeque<Outgoing>,
}

impl Outbox {
    pub fn push(&mut self, message: Message) {
        let (number, stages, flights) = (self.next_number, VecDeque::new(), Vec::new());
        self.messages.push_back(Outgoing { message, number, staged: None, posted: 0, stages, flights, load: 0 });
        self.next_number += 1;
    }

    fn begun(&self) -> impl Iterator<Item = &Outgoing> {
        self.messages.iter().take_while(|outgoing| outgoing.staged.is_some())
    }
}

impl Lane for Outbox {
    fn advance(&mut self, wire: Wire) {
        self.messages.iter_mut().take_while(|outgoing| outgoing.staged.is_some()).for_each(|each| each.reap(wire));
        let mut load = self.begun().map(|outgoing| outgoing.load).sum();
        let (mut at, mut may_post) = (0, true);
        while let Some(outgoing) = self.messages.get_mut(at) {
            if let Err(error) = outgoing.stage(wire, &mut load).and_then(|()| outgoing.post(wire, may_post)) {
                outgoing.message.fail(wire.channel, error);
            }
            if outgoing.message.has_failed() {
                outgoing.abandon();
            }
            let is_staged = outgoing.is_staged();
            may_post &= outgoing.stages.is_empty();
            if is_staged && outgoing.stages.is_empty() && outgoing.flights.is_empty() {
                let Outgoing { message, load: lost, .. } = self.messages.remove(at).expect("it was just seen");
                let len = message.size;
                message.finish(len);
                load -= lost;
            } else if is_staged {
                at += 1;
            } else {
                break;
            }
        }
    }

    fn unfinished(&self) -> usize {
        self.messages.len()
    }

    fn has_news(&self) -> bool {
        self.begun().flat_map(|outgoing| &outgoing.flights).any(|flight| flight.transfer.is_done())
    }

    fn waits_for_device(&self) -> bool {
        self.begun().any(|outgoing| !outgoing.stages.is_empty())
    }

    fn cancel(&mut self, error: &dyn Fn() -> Error) {
        self.messages.iter_mut().for_each(|outgoing| outgoing.message.note(error()));
    }
}

impl Outgoing {
    fn is_staged(&self) -> bool {
        self.staged == Some(self.message.size)
    }

    fn reap(&mut self, wire: Wire) {
        let size = self.message.size;
        for Flight { offset, transfer } in self.flights.extract_if(.., |flight| flight.transfer.is_done()) {
            self.load -= offset.map_or(0, |offset| load_of((size - offset).min(SEGMENT)));
            match (transfer.wait(), offset) {
                (Ok(done), Some(offset)) => self.message.give_back(offset, done.region),
                (Ok(_), None) => {}
                (Err(failed), _) => match failed.error {
                    // The receiver closes the channel, once the header has told it the whole length.
                    braid::Error::TooLong { capacity, .. } => {
                        self.message.note(Error::TooLong { message: size as u64, capacity });
                    }
                    error => self.message.fail(wire.channel, error.into()),
                },
            }
        }
    }

    /// The stage for up to `run` bytes at `offset`, and how many it has. `None` if it must wait for the pool.
    fn next_stage(&mut self, wire: Wire, offset: usize, run: usize, first: bool) -> Result<Option<(Stage, usize)>> {
        let segment = run.min(SEGMENT);
        if let Some(keys) = self.message.keys(wire.channel, segment) {
            return Ok(Some((Stage::Direct(keys, run), run)));
        }
        let host = match self.message.host_memory(run, false)? {
            None => self.message.host_memory(segment, first)?,
            taken => taken,
        };
        let Some(host) = host else { return Ok(None) };
        let len = host.len();
        let stage = match &self.message.device {
            Some(device) => {
                Stage::Copying(Copies::new(Direction::Down, host, [(0, device.slice(offset..offset + len))]))
            }
            None => Stage::Ready(host),
        };
        Ok(Some((stage, len)))
    }

    /// Takes as many runs of segments as the window and the pool allow. `load` is the whole tag's.
    fn stage(&mut self, wire: Wire, load: &mut usize) -> Result<()> {
        let size = self.message.size;
        while !self.is_staged() && !self.message.has_failed() && *load < WINDOW {
            let offset = self.staged.unwrap_or(0);
            let room = (WINDOW - *load).next_multiple_of(SEGMENT);
            let run = (size - offset).min(RUN).min(room);
            let Some((stage, len)) = self.next_stage(wire, offset, run, *load == 0)? else { break };
            if offset == 0 && size >= SEGMENT {
                let header = Region::copy_of(&Header { number: self.number, len: size as u64 }.encode())?;
                self.flights.push(Flight { offset: None, transfer: wire.channel.send(wire.tag | HEADERS, header) });
            }
            self.stages.push_back(stage);
            let added = (0..len.max(1)).step_by(SEGMENT).map(|at| load_of((len - at).min(SEGMENT))).sum::<usize>();
            (self.staged, self.load, *load) = (Some(offset + len), self.load + added, *load + added);
        }
        Ok(())
    }

    /// Advances every copy, and if no earlier message has anything left to post, posts the runs that are whole.
    fn post(&mut self, wire: Wire, may_post: bool) -> Result<()> {
        if self.message.has_failed() {
            return Ok(());
        }
        let mut whole = 0;
        for (at, stage) in self.stages.iter_mut().enumerate() {
            let is_whole = match stage {
                Stage::Copying(copies) => copies.advance()?,
                Stage::Ready(_) => true,
                Stage::Direct(..) => self.message.is_ready()?,
            };
            whole += usize::from(is_whole && whole == at && may_post);
        }
        let tag_at = |offset| if offset == 0 { wire.tag } else { wire.tag | BODIES };
        for stage in self.stages.drain(..whole) {
            let mut run = match stage {
                Stage::Copying(copies) => copies.finish()?,
                Stage::Ready(region) => region,
                Stage::Direct(keys, len) => {
                    let end = self.posted + len;
                    self.flights.extend((self.posted..end).step_by(SEGMENT).map(|at| Flight {
                        offset: Some(at),
                        transfer: keys.send(wire.channel, tag_at(at), at, (end - at).min(SEGMENT)),
                    }));
                    self.posted = end;
                    continue;
                }
            };
            loop {
                let (offset, rest) = (self.posted, run.split_off(run.len().min(SEGMENT)));
                self.posted += run.len();
                // The receive may be on a GPU, where the engine could put a datagram only by waiting for a copy.
                let send = if run.len() <= braid::EAGER_MAX && direct::is_placing(wire.channel) {
                    direct::send
                } else {
                    Channel::send
                };
                self.flights.push(Flight { offset: Some(offset), transfer: send(wire.channel, tag_at(offset), run) });
                if rest.is_empty() {
                    break;
                }
                run = rest;
            }
        }
        Ok(())
    }

    /// Lets go of each run as soon as the device has.
    fn abandon(&mut self) {
        self.staged = Some(self.message.size);
        self.stages.retain_mut(|stage| if let Stage::Copying(copies) = stage { !copies.wind_down() } else { false });
    }
}
