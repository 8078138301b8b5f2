//! The receives of one tag: from the network into the pool, and from there to the device as each segment is whole.
//! With GPUDirect, the NIC writes a segment to the device.

use std::collections::VecDeque;
use std::ops::AddAssign;

use braid::{Region, Transfer};

use super::message::{BODIES, HEADERS, Header, Message, load_of};
use super::{Lane, Place, Wire};
use crate::copy::Copies;
use crate::device::Direction;
use crate::limits::{SEGMENT, WINDOW};
use crate::{Error, Result};

/// Heads have a window of their own: those of later messages would otherwise keep out the body that they wait behind.
#[derive(Clone, Copy, Default)]
struct Load {
    heads: usize,
    bodies: usize,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        (self.heads, self.bodies) = (self.heads + other.heads, self.bodies + other.bodies);
    }
}

struct Flight {
    offset: usize,
    load: Load,
    is_direct: bool,
    transfer: Transfer,
}

struct Incoming {
    message: Message,
    number: u64,
    place: Option<Place>,
    /// Known from a short head, or from the header.
    len: Option<usize>,
    /// Where the posted receives end; `None` until the head is posted.
    posted: Option<usize>,
    flights: Vec<Flight>,
    uploads: Vec<(Load, Copies)>,
    needs_flush: bool,
}

/// Where the next header is.
#[derive(Default)]
enum Headers {
    #[default]
    NotAskedFor,
    Awaited(Transfer),
    /// Its receive has not been posted yet.
    Early(Header),
    Over(braid::Error),
}

#[derive(Default)]
pub(super) struct Inbox {
    next_number: u64,
    messages: VecDeque<Incoming>,
    headers: Headers,
    has_failed: bool,
}

fn out_of_step(what: &str) -> Error {
    Error::Refused(format!(
        "the peer sent {what}; both ends of this channel must use a braid-gpu pipe, and nothing else"
    ))
}

impl Inbox {
    pub fn push(&mut self, message: Message, place: Option<Place>) {
        let (number, (len, posted, flights, uploads, needs_flush)) = (self.next_number, Default::default());
        self.messages.push_back(Incoming { message, number, place, len, posted, flights, uploads, needs_flush });
        self.next_number += 1;
    }

    fn begun(&self) -> impl Iterator<Item = &Incoming> {
        self.messages.iter().take_while(|incoming| incoming.posted.is_some())
    }

    fn read_headers(&mut self, wire: Wire) -> Result<()> {
        loop {
            self.headers = match std::mem::take(&mut self.headers) {
                Headers::NotAskedFor => {
                    Headers::Awaited(wire.channel.recv(wire.tag | HEADERS, Region::zeroed(Header::LEN)?))
                }
                Headers::Awaited(transfer) if transfer.is_done() => match transfer.wait() {
                    Ok(done) => Headers::Early(
                        Header::decode(&done.region[..done.len]).ok_or_else(|| out_of_step("a bad header"))?,
                    ),
                    Err(failed) if matches!(failed.error, braid::Error::TooLong { .. }) => {
                        return Err(out_of_step("a bad header"));
                    }
                    Err(failed) => Headers::Over(failed.error),
                },
                Headers::Early(header) if header.number < self.next_number => {
                    match self.messages.binary_search_by_key(&header.number, |incoming| incoming.number) {
                        // A header may have outlived its message.
                        Ok(at) if self.messages[at].message.has_failed() => {}
                        Err(_) if self.has_failed => {}
                        Ok(at) => self.messages[at].learn(wire, header.len),
                        Err(_) => return Err(out_of_step("a header for no message")),
                    }
                    Headers::NotAskedFor
                }
                waiting => {
                    self.headers = waiting;
                    return Ok(());
                }
            };
        }
    }
}

impl Lane for Inbox {
    fn advance(&mut self, wire: Wire) {
        if let Err(error) = self.read_headers(wire) {
            let cause = error.to_string();
            wire.channel.close(&cause);
            self.cancel(&|| Error::Refused(cause.clone()));
            self.headers = Headers::Over(braid::Error::ChannelClosed(cause));
        }
        let mut load = Load::default();
        for incoming in self.messages.iter_mut().take_while(|incoming| incoming.posted.is_some()) {
            incoming.reap(wire);
            load += incoming.load();
        }
        let (mut at, mut may_post_body) = (0, true);
        while let Some(incoming) = self.messages.get_mut(at) {
            if let Err(error) = incoming.post(wire, &mut load, may_post_body) {
                incoming.message.fail(wire.channel, error);
            }
            // Its head was a whole segment, so the next header must be its own.
            if incoming.posted.is_some() && incoming.flights.is_empty() && incoming.len.is_none() {
                match &self.headers {
                    Headers::Over(error) => incoming.message.fail(wire.channel, error.clone().into()),
                    Headers::Early(_) => incoming.message.fail(wire.channel, out_of_step("no header")),
                    Headers::NotAskedFor | Headers::Awaited(_) => {}
                }
            }
            if incoming.message.has_failed() {
                incoming.abandon();
                self.has_failed = true;
            }
            let Some(posted) = incoming.posted else { break };
            may_post_body &= incoming.len.is_none_or(|len| len <= posted);
            match incoming.len {
                Some(len) if len <= posted && incoming.flights.is_empty() && incoming.uploads.is_empty() => {
                    self.messages.remove(at).expect("it was just seen").finish(wire, len);
                }
                _ => at += 1,
            }
        }
    }

    fn unfinished(&self) -> usize {
        self.messages.len()
    }

    fn has_news(&self) -> bool {
        matches!(&self.headers, Headers::Awaited(transfer) if transfer.is_done())
            || self.begun().flat_map(|incoming| &incoming.flights).any(|flight| flight.transfer.is_done())
    }

    fn waits_for_device(&self) -> bool {
        self.begun().any(|incoming| !incoming.uploads.is_empty())
    }

    fn cancel(&mut self, error: &dyn Fn() -> Error) {
        self.messages.iter_mut().for_each(|incoming| incoming.message.note(error()));
    }
}

impl Incoming {
    fn load(&self) -> Load {
        let mut sum = Load::default();
        let loads = self.flights.iter().map(|flight| flight.load).chain(self.uploads.iter().map(|&(load, _)| load));
        loads.for_each(|load| sum += load);
        sum
    }

    /// Takes the length that a header gives.
    fn learn(&mut self, wire: Wire, len: u64) {
        let capacity = self.message.size as u64;
        if self.len.is_some() || len < SEGMENT as u64 {
            self.message.fail(wire.channel, out_of_step("a header for a short message"));
        } else if len > capacity {
            self.message.fail(wire.channel, Error::TooLong { message: len, capacity });
        } else {
            self.len = Some(len as usize);
        }
    }

    fn reap(&mut self, wire: Wire) {
        let landed: Vec<_> = self.flights.extract_if(.., |flight| flight.transfer.is_done()).collect();
        for flight in landed {
            if let Err(error) = self.land(flight) {
                self.message.fail(wire.channel, error);
            }
        }
        if self.message.has_failed() {
            return;
        }
        let mut failure = None;
        self.uploads.retain_mut(|(_, copies)| match copies.advance() {
            Ok(has_ended) => !has_ended,
            // The device may still have its buffers, so it stays until `abandon` has wound it down.
            Err(error) => {
                failure = Some(error);
                true
            }
        });
        if let Some(error) = failure {
            self.message.fail(wire.channel, error);
        }
    }

    /// Flights land in the order of their offsets, so a segment can join the copy of the one before it.
    fn land(&mut self, Flight { offset, load, is_direct, transfer }: Flight) -> Result<()> {
        let done = match transfer.wait().map_err(|failed| failed.error) {
            Ok(done) => done,
            // The header is on its way, with the whole length.
            Err(braid::Error::TooLong { message, .. }) if offset == 0 && message == SEGMENT as u64 => return Ok(()),
            Err(braid::Error::TooLong { message, capacity, .. }) if message < SEGMENT as u64 && offset == 0 => {
                return Err(Error::TooLong { message, capacity });
            }
            Err(braid::Error::TooLong { .. }) => return Err(out_of_step("a segment that is too long")),
            Err(error) => return Err(error.into()),
        };
        match self.len {
            Some(len) if done.len != len.saturating_sub(offset).min(SEGMENT) => {
                return Err(out_of_step("a segment that is too short"));
            }
            None if done.len < SEGMENT => self.len = Some(done.len),
            _ => {}
        }
        let Some(whole) = self.message.device.as_ref().filter(|_| !is_direct) else {
            self.message.give_back(offset, done.region);
            return Ok(());
        };
        let part = whole.slice(offset..offset + done.len);
        let unmerged = match self.uploads.last_mut() {
            Some((_, copies)) => copies.merge(done.region, &part, whole),
            None => Some(done.region),
        };
        if let Some(host) = unmerged {
            let direction = if self.place.is_some() { Direction::UpFlagsLast } else { Direction::Up };
            self.uploads.push((Load::default(), Copies::new(direction, host, [(0, part)])));
        }
        self.uploads.last_mut().expect("the segment is in one").0 += load;
        Ok(())
    }

    /// Posts as many segments as the windows and the pool allow. `load` is the whole tag's.
    fn post(&mut self, wire: Wire, load: &mut Load, may_post_body: bool) -> Result<()> {
        while !self.message.has_failed() {
            let (offset, len, tag, used) = match (self.posted, self.len) {
                (None, _) => (0, self.message.size.min(SEGMENT), wire.tag, load.heads),
                (Some(posted), Some(len)) if posted < len && may_post_body => {
                    (posted, (len - posted).min(SEGMENT), wire.tag | BODIES, load.bodies)
                }
                _ => break,
            };
            if used >= WINDOW {
                break;
            }
            // While the caller's stream has the memory, the pool takes the bytes, so that later messages need not wait.
            let keys = if self.message.is_ready()? { self.message.keys(wire.channel, len) } else { None };
            let transfer = if let Some(keys) = &keys {
                self.needs_flush = true;
                keys.recv(wire.channel, tag, offset, len)
            } else {
                let Some(host) = self.message.host_memory(len, used == 0)? else { break };
                match self.place {
                    Some(place) if self.message.device.is_none() => wire.channel.recv_with(tag, host, place),
                    _ => wire.channel.recv(tag, host),
                }
            };
            let added = match self.posted.replace(offset + len) {
                None => Load { heads: load_of(len), bodies: 0 },
                Some(_) => Load { heads: 0, bodies: load_of(len) },
            };
            *load += added;
            self.flights.push(Flight { offset, load: added, is_direct: keys.is_some(), transfer });
        }
        Ok(())
    }

    /// Even a receive that failed is flushed, or the NIC's writes could land on what a kernel stores next.
    fn finish(mut self, wire: Wire, len: usize) {
        let device = self.message.device.as_ref().filter(|_| self.needs_flush);
        if let Some(Err(error)) = device.map(|device| device.gpu().0.device.flush()) {
            self.message.fail(wire.channel, error);
        }
        self.message.finish(len);
    }

    /// Lets go of each buffer as soon as the device has.
    fn abandon(&mut self) {
        (self.len, self.posted) = (Some(0), Some(0));
        self.uploads.retain_mut(|(_, copies)| !copies.wind_down());
    }
}
