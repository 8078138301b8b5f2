//! What to do about a peer that does not answer, given what its host says.

use std::time::Duration;

use braid_proto::{ConnectionId, Failure, Instant, PeerState};

use super::State;
use crate::Presence;
use crate::engine::peers::Silence;
use crate::engine::presence::Notice;
use crate::engine::shards::Task;
use crate::engine::tuning::silence::{BLOCKED_AFTER, OPEN_TUNNEL_AFTER, TUNNEL_AFTER, WARNING_AFTER};

impl State {
    pub(super) fn on_overdue(&mut self, id: ConnectionId, since: Instant) {
        let (now, slot) = (self.now, &mut self.peers[id].silence);
        slot.take_if(|silence| silence.checked < since);
        match self.transport.rails(id) {
            [] => return,
            rails if slot.is_none() => self.monitor.send(Notice::Overdue(id, rails.into())),
            _ => self.monitor.send(Notice::StillOverdue(id)),
        }
        let silence = slot.get_or_insert(Silence::new(since));
        silence.checked = now;
        let (presence, steady, waited) = (silence.presence, now - silence.presence_since, now - since);
        if waited >= WARNING_AFTER && !std::mem::replace(&mut silence.has_warned, true) {
            self.warn(id, presence, waited);
        }
        let is_greeting = presence == Presence::Running && self.transport.report(id).state == PeerState::Connecting;
        if presence == Presence::Running && steady >= if is_greeting { TUNNEL_AFTER } else { OPEN_TUNNEL_AFTER } {
            self.on_blocked(id, "it does not answer over UDP; allow UDP to BRAID_PORTS");
        }
        match presence {
            _ if self.peer_timeout.is_some() => {}
            Presence::Stopped => self.perform(id, Task::RestartTimeout),
            Presence::Running if steady >= BLOCKED_AFTER && is_greeting => {
                self.transport.abandon(id, Failure::Unreachable { waited });
            }
            _ => {}
        }
    }

    pub(in crate::engine) fn on_blocked(&mut self, id: ConnectionId, why: &'static str) {
        if self.peers[id].blocked.is_none() {
            self.perform(id, Task::Blocked(why));
        }
    }

    fn warn(&self, id: ConnectionId, presence: Presence, waited: Duration) {
        let (name, address) = (self.peers.name_of(id), self.peers.address(id).socket_addr());
        let seen = match presence {
            Presence::Stopped => "its process is stopped, as by a signal or a debugger",
            Presence::Running => "it answers over TCP, so check that UDP passes both ways",
            _ => "nor has its host, which may be down, cut off or behind a firewall",
        };
        let limit = match self.peer_timeout {
            Some(timeout) => format!("waiting for up to {timeout:.0?} (BRAID_PEER_TIMEOUT)"),
            None if presence == Presence::Unknown => "waiting for up to two minutes".into(),
            None => "still waiting".into(),
        };
        tracing::warn!("{name} ({address}) has not answered for {waited:.0?}: {seen}; {limit}");
    }

    pub(super) fn on_presence(&mut self, id: ConnectionId, presence: Presence) {
        // A peer that UDP never reached may give up first, and its end must not hide the cause.
        let was_blocked = self.transport.report(id).state == PeerState::Connecting
            && self.peers[id].silence.as_ref().is_some_and(|silence| {
                silence.presence == Presence::Running && self.now - silence.presence_since >= TUNNEL_AFTER
            });
        if !was_blocked {
            self.perform(id, Task::Note(presence));
        }
        if presence == Presence::Gone {
            self.transport.on_refusal(self.now, id);
        }
    }

    pub(super) fn note_presence(&mut self, id: ConnectionId, presence: Presence) {
        // One that begins here gives way to the first that the protocol reports.
        let silence = self.peers[id].silence.get_or_insert(Silence::new(Instant::default()));
        if std::mem::replace(&mut silence.presence, presence) != presence {
            silence.presence_since = self.now;
        }
    }
}
