//! A message over several sockets, each chunk by whichever is ready, so that a slow path carries less.
//!
//! On a socket, a chunk follows its number. A number past the last chunk ends the message on that socket, so that the
//! receiver never reads into the next one.

use std::ops::Range;

use anyhow::Result;

use super::socket::Socket;

const HEADER: usize = size_of::<u32>();

/// One socket's part in a message that it has not finished.
pub struct Lane<'a> {
    pub socket: &'a Socket,
    header: [u8; HEADER],
    /// Bytes of the current header and chunk that have gone or come.
    done: usize,
}

impl Lane<'_> {
    /// Where the current chunk lies in a message of `len`; empty for the end.
    fn range(&self, chunk: usize, len: usize) -> Range<usize> {
        let start = (u32::from_le_bytes(self.header) as usize * chunk).min(len);
        start..len.min(start + chunk)
    }
}

fn lanes(sockets: &[Socket]) -> Vec<Lane<'_>> {
    sockets.iter().map(|socket| Lane { socket, header: [0; HEADER], done: 0 }).collect()
}

/// Gives each lane a turn, which says how many bytes it moved and whether the lane is finished.
fn take_turns<'a>(
    lanes: &mut Vec<Lane<'a>>,
    mut turn: impl FnMut(&mut Lane<'a>) -> Result<(usize, bool)>,
) -> Result<bool> {
    let mut moved = false;
    for index in (0..lanes.len()).rev() {
        let (bytes, is_finished) = turn(&mut lanes[index])?;
        moved |= bytes > 0;
        if is_finished {
            lanes.swap_remove(index);
        }
    }
    Ok(moved)
}

pub struct Outgoing<'a> {
    pub lanes: Vec<Lane<'a>>,
    message: &'a [u8],
    chunk: usize,
    next: u32,
}

impl<'a> Outgoing<'a> {
    pub fn new(sockets: &'a [Socket], message: &'a [u8], chunk: usize) -> Self {
        Outgoing { lanes: lanes(sockets), message, chunk, next: 0 }
    }

    pub fn advance(&mut self) -> Result<bool> {
        take_turns(&mut self.lanes, |lane| {
            // A chunk becomes a lane's only when its socket takes the first byte.
            let is_new = lane.done == 0;
            if is_new {
                lane.header = self.next.to_le_bytes();
            }
            let body = &self.message[lane.range(self.chunk, self.message.len())];
            let rest = [&lane.header[lane.done.min(HEADER)..], &body[lane.done.saturating_sub(HEADER)..]];
            let sent = lane.socket.send_some_of(rest)?;
            self.next += u32::from(is_new && sent > 0);
            lane.done = (lane.done + sent) % (HEADER + body.len());
            Ok((sent, sent > 0 && lane.done == 0 && body.is_empty()))
        })
    }
}

pub struct Incoming<'a> {
    pub lanes: Vec<Lane<'a>>,
    space: &'a mut [u8],
    chunk: usize,
}

impl<'a> Incoming<'a> {
    pub fn new(sockets: &'a [Socket], space: &'a mut [u8], chunk: usize) -> Self {
        Incoming { lanes: lanes(sockets), space, chunk }
    }

    pub fn advance(&mut self) -> Result<bool> {
        take_turns(&mut self.lanes, |lane| {
            let before = lane.done;
            if lane.done < HEADER {
                lane.done += lane.socket.receive_some(&mut lane.header[lane.done..])?;
            }
            if lane.done < HEADER {
                return Ok((lane.done - before, false));
            }
            let range = lane.range(self.chunk, self.space.len());
            let body = &mut self.space[range];
            if !body.is_empty() {
                lane.done += lane.socket.receive_some(&mut body[lane.done - HEADER..])?;
            }
            let received = lane.done - before;
            lane.done %= HEADER + body.len();
            Ok((received, body.is_empty()))
        })
    }
}
