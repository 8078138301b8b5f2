//! The tuning constants of the diagnosis, by the module that uses them. Each says where its value came from.

pub mod align {
    /// The last ones count, since clocks drift and the end of a record matters most.
    pub const COMPARED: usize = 64;
}

pub mod chance {
    /// About one healthy job in 100,000 would pass this, if its paths were independent.
    pub const CONVINCING: f64 = 11.5;
}

pub mod finding {
    /// Lines of evidence for one finding; a large job would have thousands alike.
    pub const EVIDENCE_MAX: usize = 8;
}

pub mod paths {
    /// Uses older than this say nothing of the network now.
    pub const RECENT_SECONDS: u32 = 120;
    /// Suspects must lose this share, and this many times what the other paths do. A spine at two fifths of its rate in
    /// the lab gives 4% and four times or more.
    pub const LOSS_MIN: f64 = 0.02;
    pub const LOSS_FACTOR: f64 = 3.0;
    /// Or their round trip must be this many times the others', and longer by more than two more switches would explain.
    pub const RTT_FACTOR: f64 = 1.75;
    pub const RTT_EXCESS_US: f64 = 200.0;
    /// Once a fault is certain, a pair of ranks counts towards its extent if its own evidence is one in twenty.
    pub const WORTH_COUNTING: f64 = 3.0;
    /// A path is dead if it stayed in quarantine through this long and this many uses of others. A probe comes at least
    /// twice a second while data flows, and brings a sound path back.
    pub const DEAD_SECONDS: u32 = 2;
    pub const DEAD_USES: usize = 30;
    /// Dead paths are told apart from slow ones only if there is one for this many. A spine at a fiftieth of its rate in
    /// the lab has about one for fifty.
    pub const SLOW_PER_DEAD: usize = 4;
    /// The shares from which loss on all paths alike is a note, and a finding. A healthy job that fills the lab's queues
    /// takes about 1% for lost.
    pub const EVEN_LOSS_NOTED: f64 = 0.02;
    pub const EVEN_LOSS_FOUND: f64 = 0.05;
    /// Of fewer bytes than this, one lost burst is a large share.
    pub const EVEN_LOSS_SENT: f64 = 4e6;
    /// What a new connection may lose while it finds its rate: about two of the lab's queues.
    pub const START_UP_LOSS: u64 = 512 << 10;
}

pub mod sockets {
    /// A socket is also given up when TCP waits for its own timer. The route was slow only if the kernel's round trip was so
    /// many times a working socket's, and longer by more than a shallow queue explains.
    pub const RTT_FACTOR: f64 = 4.0;
    pub const RTT_EXCESS_US: f64 = 10_000.0;
    pub const SLOW_MIN: usize = 3;
    /// Loss of 5% leaves up to three calls unanswered in the lab, and has more sockets than that replaced.
    pub const UNANSWERED_MIN: usize = 4;
}

pub mod silence {
    /// A pause that the shortest sensible peer time-out would take for death.
    pub const SUSPENDED_US: u64 = 1_000_000;
}

pub mod slow {
    /// A rank is slow if it loses this share of the time more than most ranks do, and this many times as much. Healthy
    /// ranks on an overloaded host differ by a few percent.
    pub const EXCESS_SHARE: f64 = 0.2;
    pub const EXCESS_FACTOR: f64 = 3.0;
    /// Less than this in all is a hiccup, however short the record.
    pub const EXCESS_US: f64 = 300e3;
    /// Of a record's samples, those of the last minute count, so that a fault that began lately is not averaged away.
    pub const RECENT_US: u64 = 60_000_000;
}

pub mod stuck {
    /// The live ranks' records are not of one instant, and a collective may be large: one that runs is stuck after this.
    pub const RUNNING_US: f64 = 2e6;
    /// A receive is often posted long before its message is due.
    pub const RECEIVING_US: f64 = 10e6;
    /// One that failed sooner than this was not waiting for anybody: a rank that had not begun it was only a step behind.
    pub const FAILED_US: f64 = 0.5e6;
}
