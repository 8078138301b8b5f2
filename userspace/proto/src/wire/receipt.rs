//! What acknowledges the chunks of one socket.

use crate::SocketId;
use crate::limits::SOCKETS_MAX;
use crate::wire::Reader;
use crate::wire::Writer;

/// Every chunk of one socket has arrived, up to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub socket: SocketId,
    pub number: u64,
}

impl Receipt {
    pub(crate) fn write(self, out: &mut Writer) {
        out.u8(self.socket.0);
        out.u48(self.number);
    }

    pub(crate) fn parse(input: &mut Reader) -> Option<Self> {
        Some(Self { socket: SocketId(input.u8().filter(|&id| usize::from(id) < SOCKETS_MAX)?), number: input.u48()? })
    }
}
