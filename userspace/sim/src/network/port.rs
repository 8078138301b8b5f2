//! One direction of a link: its queues, its shaper and its present condition.

use std::collections::VecDeque;

use super::{ETHERNET_HEADER, Node, Packet, Priority};
use crate::units::{Rate, Time};

/// A healthy link. Sizes are bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkSpec {
    pub rate: Rate,
    pub delay: Time,
    /// Each flow takes up to this much longer, as over routes of unequal length.
    pub spread: Time,
    /// The limit of each priority's queue.
    pub queue: u64,
    /// An ECN-capable packet that finds this much ahead of it is marked.
    pub ecn: Option<u64>,
    /// What an idle link may send at once, as Linux's tbf does.
    pub burst: u64,
    pub mtu: u64,
}

/// A link with its faults of the moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Condition {
    pub rate: Rate,
    pub mtu: u64,
    pub loss: f64,
    pub duplication: f64,
    /// Its start and its period.
    pub flapping: Option<(Time, Time)>,
    /// Its rate and its burst.
    pub policer: Option<(Rate, u64)>,
    pub reordering: Option<(f64, Time)>,
}

impl Condition {
    pub fn healthy(spec: &LinkSpec) -> Self {
        let LinkSpec { rate, mtu, .. } = *spec;
        Self { rate, mtu, loss: 0.0, duplication: 0.0, flapping: None, policer: None, reordering: None }
    }

    pub fn is_down(&self, now: Time) -> bool {
        self.flapping.is_some_and(|(since, period)| (now - since).0 % period.0 < period.0 / 2)
    }
}

#[derive(Default)]
struct Queue {
    packets: VecDeque<Box<Packet>>,
    bytes: u64,
}

pub(super) struct Port {
    pub to: Node,
    pub spec: LinkSpec,
    pub condition: Condition,
    /// When the packet being sent has left.
    pub free_at: Time,
    /// Bytes that wait, in all queues.
    pub backlog: u64,
    queues: Vec<Queue>,
    /// Each token bucket is kept as the time at which it is full again.
    shaper_full_at: Time,
    policer_full_at: Time,
}

impl Port {
    pub fn new(to: Node, spec: LinkSpec) -> Self {
        let (condition, zero) = (Condition::healthy(&spec), Time::ZERO);
        Self {
            to,
            spec,
            condition,
            free_at: zero,
            backlog: 0,
            queues: Vec::new(),
            shaper_full_at: zero,
            policer_full_at: zero,
        }
    }

    /// Whether a frame passes the MTU and the policer, which then charges for it.
    pub fn admits(&mut self, now: Time, frame: u64) -> bool {
        if frame > self.condition.mtu + ETHERNET_HEADER {
            return false;
        }
        let Some((rate, burst)) = self.condition.policer else { return true };
        let full_at = self.policer_full_at.max(now) + rate.time_for(frame);
        let conforms = full_at - now <= rate.time_for(burst);
        if conforms {
            self.policer_full_at = full_at;
        }
        conforms
    }

    pub fn queued(&self, priority: Priority) -> u64 {
        self.queues.get(usize::from(priority)).map_or(0, |queue| queue.bytes)
    }

    pub fn push(&mut self, packet: Box<Packet>) {
        let priority = usize::from(packet.priority);
        if self.queues.len() <= priority {
            self.queues.resize_with(priority + 1, Queue::default);
        }
        self.backlog += packet.frame();
        self.queues[priority].bytes += packet.frame();
        self.queues[priority].packets.push_back(packet);
    }

    pub fn pop(&mut self) -> Option<Box<Packet>> {
        let queue = self.queues.iter_mut().rfind(|queue| queue.bytes > 0)?;
        let packet = queue.packets.pop_front()?;
        queue.bytes -= packet.frame();
        self.backlog -= packet.frame();
        Some(packet)
    }

    /// Starts sending a frame, and moves `free_at` to its last bit.
    pub fn occupy(&mut self, now: Time, frame: u64) {
        let rate = self.condition.rate;
        self.shaper_full_at = self.shaper_full_at.max(now) + rate.time_for(frame);
        self.free_at = now.max(self.shaper_full_at - rate.time_for(self.spec.burst));
    }
}
