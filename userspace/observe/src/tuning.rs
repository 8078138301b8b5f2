//! The tuning constants of the flight recorder, by the module that uses them. Each says where its value came from.

pub mod history {
    use std::time::Duration;

    /// A minute and a half of a busy endpoint.
    pub const SAMPLES: usize = 480;
    /// Peers' rows in all samples together, 160 KiB; an endpoint with many busy peers remembers less time.
    pub const PEER_SAMPLES: usize = 4096;
    /// Peers whose paths are followed, at up to 48 KiB each. Peers share the fabric, so some of them show its faults.
    pub const FOLLOWED_PEERS: usize = 32;
    /// A followed peer that was sent nothing for this long makes room for another.
    pub const FOLLOWED_IDLE: Duration = Duration::from_secs(30);
    /// More than tail probes to a silent peer send between two samples. They are no reason to watch closely.
    pub const PROBING_BYTES: u64 = 64 << 10;
    /// Counted for each path and not by age, since a slow path is seldom used and its uses are the evidence.
    pub const USES: usize = 8;
}

pub mod journal {
    /// 160 KiB: minutes of a training job that runs some ten collectives a second.
    pub const ENTRIES: usize = 2048;
    /// Operations kept past their turn in the ring because they still run: one group may hang while others go on.
    pub const STRAGGLERS: usize = 64;
    /// Groups remembered without an operation in the ring; a rank of a large job is in about ten.
    pub const GROUPS: usize = 256;
}

pub mod recorder {
    use std::time::Duration;

    /// How long a failure or an exit waits for its record. Writing takes milliseconds, unless the file system hangs.
    pub const WRITE_LIMIT: Duration = Duration::from_secs(1);
}

pub mod sampler {
    /// Reading the counters holds the engine, for longer with more peers. Samples are at least this many times their cost
    /// apart, so they take at most 0.2% of it.
    pub const SAMPLE_SPACING: u32 = 500;
    /// However often clients ask, they take at most 2% of the engine: sooner than this they get the same counters again.
    pub const REQUEST_SPACING: u32 = 50;
    /// Peers whose paths one answer lists: about 2 MB.
    pub const PEERS_WITH_PATHS: usize = 64;
}

pub mod server {
    use std::time::Duration;

    /// For each listener; the oldest makes room. Few, since the descriptors are the application's.
    pub const CLIENTS_MAX: usize = 16;
    /// Prometheus's default time-out for a scrape.
    pub const CLIENT_LIFE: Duration = Duration::from_secs(10);
    /// What web servers commonly allow a request's head.
    pub const REQUEST_MAX: usize = 8192;
    /// The pause when the process is out of descriptors.
    pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);
}

pub mod store {
    /// Records of one host that a directory keeps: sixteen runs of eight ranks.
    pub const KEPT: usize = 128;
}

pub mod watcher {
    use std::time::Duration;

    /// While the endpoint is busy the thread wakes this often, and how late it wakes shows that the process was paused.
    /// A fifth of the period in which a container's CPU limit is enforced.
    pub const BUSY_TICK: Duration = Duration::from_millis(20);
    /// Later than a wake-up is on a host with free cores, with the timer's own millisecond.
    pub const LATE: Duration = Duration::from_millis(6);
    /// Often enough to see each path in several samples of a run of a few seconds.
    pub const BUSY_SAMPLING: Duration = Duration::from_millis(200);
    pub const IDLE_SAMPLING: Duration = Duration::from_millis(500);
    /// How long after its last work an endpoint still counts as busy.
    pub const BUSY_FOR: Duration = Duration::from_secs(1);
    /// An operation this old is written down, since a hung job usually ends by a signal. Above the peer time-out.
    pub const STALL: Duration = Duration::from_secs(10);
    /// Between the records of an endpoint that keeps failing.
    pub const REWRITE_SPACING: Duration = Duration::from_secs(1);
}
