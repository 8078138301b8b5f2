//! What all the connections of a transport share.

use std::collections::VecDeque;

use braid_counters::Stats;

use super::grants::Budget;
use crate::key::ExchangeKey;
use crate::lane::Scratch;
use crate::{Address, Class, Event, Instant, Settings};

#[derive(Debug)]
pub(crate) struct Context {
    pub settings: Settings,
    pub address: Address,
    pub events: VecDeque<Event>,
    pub stats: Stats,
    /// When this host last came back from being descheduled.
    pub stalled_at: Instant,
    /// Connections that are part-way through sending to this endpoint, by class.
    pub(super) senders: [usize; Class::COUNT],
    pub paths_per_peer: usize,
    pub send_cost: f64,
    pub crowded: bool,
    /// That of new connections.
    pub class: Class,
    pub scheduled: bool,
    pub(super) scratch: Scratch,
    pub(super) budget: Budget,
    /// What all connections have lent over long routes.
    pub(super) long_credit: u64,
    /// Whether any connection has been encrypted.
    pub encrypts: bool,
    pub(super) exchange: ExchangeKey,
}

impl Context {
    pub fn new(settings: Settings, address: Address) -> Self {
        Self {
            long_credit: 0,
            encrypts: false,
            exchange: ExchangeKey::new(&settings.seed),
            paths_per_peer: settings.paths,
            settings,
            address,
            events: VecDeque::new(),
            stats: Stats::default(),
            stalled_at: Instant::default(),
            senders: [0; Class::COUNT],
            send_cost: 0.0,
            crowded: false,
            class: Class::default(),
            scheduled: false,
            scratch: Scratch::default(),
            budget: Budget::default(),
        }
    }

    /// How many senders one of `class` must share this endpoint with. Lower classes give way, so they do not count.
    pub(super) fn rivals(&self, class: Class) -> usize {
        self.senders[class as usize..].iter().sum::<usize>().max(1)
    }
}
