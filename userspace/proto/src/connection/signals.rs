//! What waits to be said to the peer, besides data and acknowledgements.

use std::collections::VecDeque;

use super::Connection;
use crate::policy::Policy;
use crate::wire::Control;

#[derive(Debug, Default)]
pub(super) struct Signals {
    pub controls: VecDeque<Control>,
    pub ping_owed: bool,
}

impl Signals {
    /// Running totals for one stream replace each other, so posting a pipeline's receives costs one frame.
    fn push(&mut self, control: Control) {
        match (self.controls.back_mut(), control) {
            (Some(Control::Posted(last)), Control::Posted(next))
            | (Some(Control::Announce(last)), Control::Announce(next))
                if last.stream == next.stream =>
            {
                if last.sequence.precedes(next.sequence) {
                    *last = next;
                }
            }
            (Some(Control::Receipt(last)), Control::Receipt(next)) if last.socket == next.socket => {
                last.number = last.number.max(next.number);
            }
            _ => self.controls.push_back(control),
        }
    }
}

impl<P: Policy> Connection<P> {
    pub(super) fn queue_control(&mut self, control: Control) {
        match control {
            _ if self.failure.is_some() || self.rdma.notes.is_outdated(control) => {}
            Control::Demand(_) => self.grants.demand_lost = true,
            _ => self.signals.push(control),
        }
    }
}
