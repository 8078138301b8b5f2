//! The tuning constants of the scheduler's client, by the module that uses them. Each says where its value came from.

pub mod client {
    use std::time::Duration;

    /// How often the counters are sampled: every twentieth of the present silence, within these bounds. The first shows an
    /// iteration of 50 ms; the second lets an idle endpoint rest.
    pub const QUICKEST_TICK: Duration = Duration::from_millis(10);
    pub const SLOWEST_TICK: Duration = Duration::from_millis(200);
    /// The pause before calling a scheduler that is away, and one that will not have this endpoint.
    pub const RETRY: Duration = Duration::from_secs(1);
    pub const RETRY_REFUSED: Duration = Duration::from_secs(10);
    /// Replies read in one tick, so that a scheduler that talks without end cannot keep the thread from stopping.
    pub const REPLIES_A_TICK: usize = 64;
}

pub mod iteration {
    use std::time::Duration;

    /// Room for several iterations of a hundred bursts each.
    pub const MARKS_MAX: usize = 512;
    /// Traffic without a gap is marked this often, so that the history moves on.
    pub const MARK_INTERVAL: Duration = Duration::from_millis(250);
    /// Shorter gaps are a collective's own pauses, or the sampling's.
    pub const SHORTEST_GAP: Duration = Duration::from_millis(15);
    /// Each threshold that is tried is this part of the one before: gaps that differ only by jitter then fall on one side.
    pub const THRESHOLD_STEP: f64 = 0.7;
    /// Iterations that must agree, and the most that are summed up.
    pub const AGREEING: usize = 3;
    pub const SUMMED: usize = 15;
    /// How far their bytes may differ. Repeats count, and a sample can straddle a cut.
    pub const TOLERANCE: f64 = 0.15;
    /// Traffic that has shown no period for this long, or for `AGREEING` + 2 of its last periods, is reported as averages.
    pub const AVERAGE_AFTER: Duration = Duration::from_secs(3);
    /// An endpoint is idle once it has been silent for this long, and for twice its longest recent gap.
    pub const IDLE_AFTER: Duration = Duration::from_secs(10);
}

pub mod probing {
    use std::time::Duration;

    /// Probes in a round, each of which takes a descriptor while it lasts.
    pub const ROUND: usize = 16;
    /// The least time from a round to the next: at most 80 probes a second.
    pub const ROUND_INTERVAL: Duration = Duration::from_millis(200);
    /// How long a round with unanswered probes lasts: the time in which Linux earns one more answer.
    pub const ROUND_LIMIT: Duration = Duration::from_secs(1);
    /// A failed link changes the hash's outcome for many ports, so routes are traced afresh this long after a survey ends.
    pub const RETRACE_AFTER: Duration = Duration::from_secs(300);
    /// Peers with less of the traffic are not worth the switches' answers.
    pub const LEAST_SHARE: f64 = 0.02;
}

pub mod routes {
    /// The first hop is the host's own gateway, the same for every route.
    pub const FIRST_TTL: u8 = 2;
    /// How often a hop is sounded before it counts as silent.
    pub const SOUNDINGS: u8 = 3;
    /// How often one port asks about one hop.
    pub const TRIES: u8 = 4;
    /// Answers that must bear out that a hop follows from those before: until routes are reported, and until the survey ends.
    /// A fork of two ways passes for none once in 32 times at the first, and once in a million at the second.
    pub const FIRST_CONFIRMATIONS: usize = 5;
    pub const CONFIRMATIONS: usize = 20;
    /// A route counts once this many ports are known to take it: one port alone cannot be sprayed over.
    pub const PORTS_A_ROUTE: usize = 2;
    /// Routes are reported once this many ports have one. They miss one of four equal routes once in 25 times.
    pub const FIRST_PORTS: usize = 16;
}

pub mod shares {
    use std::time::Duration;

    /// Shares are taken over one to two such spans, or over as many iterations if those are longer.
    pub const SPAN: Duration = Duration::from_secs(10);
    pub const SPAN_ITERATIONS: f64 = 4.0;
}
