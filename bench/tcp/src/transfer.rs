//! One message on its way, by one socket or dealt over several.

use anyhow::Result;
use nix::poll::PollFlags;

use crate::balance::Incoming;
use crate::balance::Outgoing;
use crate::socket::Socket;
use crate::socket::Task;

/// Bytes that have yet to leave by, or arrive on, one socket; or, balanced, all of a peer's.
pub enum Transfer<'a> {
    Send(&'a Socket, &'a [u8]),
    Receive(&'a Socket, &'a mut [u8]),
    Deal(Outgoing<'a>),
    Collect(Incoming<'a>),
}

impl Task for Transfer<'_> {
    fn advance(&mut self) -> Result<bool> {
        match self {
            Transfer::Send(socket, rest) => {
                let sent = socket.send_some(rest)?;
                *rest = &rest[sent..];
                Ok(sent > 0)
            }
            Transfer::Receive(socket, rest) => {
                let received = socket.receive_some(rest)?;
                *rest = &mut std::mem::take(rest)[received..];
                Ok(received > 0)
            }
            Transfer::Deal(outgoing) => outgoing.advance(),
            Transfer::Collect(incoming) => incoming.advance(),
        }
    }

    fn awaited(&self) -> impl Iterator<Item = (&Socket, PollFlags)> {
        let (one, lanes, flags) = match self {
            Transfer::Send(socket, rest) => ((!rest.is_empty()).then_some(*socket), &[][..], PollFlags::POLLOUT),
            Transfer::Receive(socket, rest) => ((!rest.is_empty()).then_some(*socket), &[][..], PollFlags::POLLIN),
            Transfer::Deal(outgoing) => (None, &outgoing.lanes[..], PollFlags::POLLOUT),
            Transfer::Collect(incoming) => (None, &incoming.lanes[..], PollFlags::POLLIN),
        };
        one.into_iter().chain(lanes.iter().map(|lane| lane.socket)).map(move |socket| (socket, flags))
    }
}
