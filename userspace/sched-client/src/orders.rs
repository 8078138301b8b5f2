//! Who decides an endpoint's class and paths: the application, or the scheduler for as long as it answers.

use std::sync::{Arc, Mutex, MutexGuard};

use braid_fork::lock;
use braid_proto::{Address, Class};

use crate::Scheduled;
use crate::message::{Name, Orders};

struct State {
    /// The class that the application chose.
    own: Class,
    orders: Orders,
    restricted: Vec<Address>,
}

pub(crate) struct Overrides {
    pub endpoint: Arc<dyn Scheduled>,
    state: Mutex<State>,
}

impl Overrides {
    pub fn new(endpoint: Arc<dyn Scheduled>, own: Class) -> Self {
        Self { endpoint, state: Mutex::new(State { own, orders: Orders::default(), restricted: Vec::new() }) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn is_background(&self) -> bool {
        self.state().own == Class::Background
    }

    pub fn has_orders(&self) -> bool {
        self.state().orders != Orders::default()
    }

    pub fn set_own_class(&self, class: Class) {
        let mut state = self.state();
        state.own = class;
        self.apply_class(&state);
    }

    fn apply_class(&self, state: &State) {
        self.endpoint.set_class(state.ranked().unwrap_or(state.own), state.ranked().is_some());
    }

    pub fn obey(&self, orders: Orders) {
        let mut state = self.state();
        if state.orders == orders {
            return;
        }
        let peers = self.endpoint.traffic().sent.into_iter().map(|(address, _)| (Name::of(&address), address));
        let ports_for = |name| orders.paths.iter().find(|(peer, _)| *peer == name).map(|(_, ports)| &ports[..]);
        let mut restricted = Vec::new();
        for (name, address) in peers {
            let ports = ports_for(name);
            if (ports.is_some() || state.restricted.contains(&address)) && self.endpoint.restrict_paths(&address, ports)
            {
                restricted.extend(ports.map(|_| address));
            }
        }
        let before = (state.ranked(), state.restricted.len());
        (state.orders, state.restricted) = (orders, restricted);
        // Setting the same class again would undo those that the application gave single connections.
        if before.0 != state.ranked() {
            self.apply_class(&state);
        }
        if before != (state.ranked(), state.restricted.len()) {
            let class = state.ranked().unwrap_or(state.own);
            match state.restricted.len() {
                0 => tracing::info!("scheduling: class {class}, on all paths"),
                count => tracing::info!("scheduling: class {class}, on chosen paths to {count} of its peers"),
            }
        }
    }
}

impl State {
    /// The scheduler's class, if one holds.
    fn ranked(&self) -> Option<Class> {
        self.orders.class.filter(|_| self.own != Class::Background).map(Class::from)
    }
}
