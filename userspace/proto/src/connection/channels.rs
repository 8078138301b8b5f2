//! Closing one channel while the connection goes on.
//!
//! Each end sends one reset, whether it closed first or is answering. The reset says what the channel's eager messages
//! cost, since those that never arrive would otherwise keep their credit for ever.

use rustc_hash::FxHashMap;

use super::{Connection, Context};
use crate::limits::STREAMS_MAX;
use crate::policy::Policy;
use crate::wire::{self, Control};
use crate::{Event, Failure, Instant};

#[derive(Debug)]
struct Closure {
    failure: Failure,
    /// The peer's reset has been applied.
    settled: bool,
}

#[derive(Debug, Default)]
pub(super) struct ClosedChannels {
    closures: FxHashMap<u32, Closure>,
    /// How many of them have a cause that the peer may not have heard.
    untold: usize,
}

impl ClosedChannels {
    pub fn contains(&self, channel: u32) -> bool {
        self.closures.contains_key(&channel)
    }

    pub fn failure(&self, channel: u32) -> Option<&Failure> {
        self.closures.get(&channel).map(|closure| &closure.failure)
    }

    pub fn has_untold_cause(&self) -> bool {
        self.untold > 0
    }

    /// The cause that goes with the channel's reset: none if the peer closed it.
    pub fn cause_to_tell(&self, channel: u32) -> &str {
        if let Some(Failure::ClosedChannel { cause }) = self.failure(channel) { wire::shorten(cause) } else { "" }
    }
}

impl<P: Policy> Connection<P> {
    pub fn close_channel(&mut self, channel: u32, cause: &str, context: &mut Context) {
        self.messages.closed_channels.untold +=
            usize::from(!cause.is_empty() && !self.messages.closed_channels.contains(channel));
        self.end_channel(channel, Failure::ClosedChannel { cause: cause.into() }, context);
        self.messages.inbox.discard_unmatched(channel, &mut context.events);
        self.count_as_sender(context);
    }

    pub(super) fn on_reset(&mut self, now: Instant, channel: u32, spent: u64, cause: &[u8], context: &mut Context) {
        if self.messages.closed_channels.closures.len() >= STREAMS_MAX
            && !self.messages.closed_channels.contains(channel)
        {
            return self.on_violation(now, Failure::Violation { rule: "it closed too many channels" }, context);
        }
        let closure = self.end_channel(channel, Failure::PeerClosedChannel { cause: wire::printable(cause) }, context);
        if !std::mem::replace(&mut closure.settled, true) {
            self.messages.closed_channels.untold -=
                usize::from(!self.messages.closed_channels.cause_to_tell(channel).is_empty());
            self.messages.inbox.settle(channel, spent);
        }
    }

    /// The first failure stands.
    fn end_channel(&mut self, channel: u32, failure: Failure, context: &mut Context) -> &mut Closure {
        if !self.messages.closed_channels.contains(channel) {
            if self.messages.inbox.exposes(channel) || self.rdma.writes.is_writing(channel) {
                self.drop_carrier("a channel was closed with transfers under way", context);
            }
            self.abandon_writes(Some(channel), context);
            let (sends, spent) = self.messages.outbox.abandon_channel(channel);
            let held = self.messages.held.extract_if(.., |send| send.stream.channel == channel).map(|send| send.op);
            let failed = |op| Event::Failed { op, connection: self.id, failure: failure.clone() };
            context.events.extend(sends.into_iter().chain(held).map(failed));
            self.messages.inbox.abandon(Some(channel), &failure, &mut context.events);
            self.liveness.unstick(|stuck| self.messages.outbox.unacked(stuck).is_none());
            self.queue_receipts();
            self.queue_control(Control::Reset { channel, spent });
        }
        self.messages.closed_channels.closures.entry(channel).or_insert(Closure { failure, settled: false })
    }
}
