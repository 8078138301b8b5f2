//! The tuning constants of the collectives, by the module that uses them. Each says where its value came from.

pub mod model {
    /// Seconds to copy a byte: 10 GB/s, one core's rate outside its cache.
    pub const COPY: f64 = 1e-10;
    /// Two ranks move the same bytes by any algorithm. Swapping whole buffers saves the ring's second phase and costs a copy,
    /// which measures cheaper while it stays in a core's cache.
    pub const SWAPPED_MAX: usize = 1 << 20;
}

pub mod executor {
    /// Steps in flight to or from one peer. In segments that is at least 16 MiB, over 1 ms of a 100 Gb/s link.
    pub const WINDOW: usize = 128;
    /// Routes that are looked at after each packet; the rest wait their turn, or the next tick. Halving-doubling among
    /// 65,536 ranks has this many, so only all-to-all and its kin have more, and their steps free no others.
    pub const WATCHED: usize = 32;
}

pub mod run {
    /// More scratch memory than this is freed after the call that needed it. Rings and trees need under 7 MiB.
    pub const SCRATCH_KEPT: usize = 32 << 20;
}

pub mod pool {
    /// Holds the pool to about 8 MiB, and is several agreements' worth in the largest world.
    pub const MAX_IN_FLIGHT: usize = 64;
    /// Regions come in powers of two from this size. A late acknowledgement keeps many sends in flight, and the pool stays as
    /// large as that made it, so a short send must not hold a long region.
    pub const SMALLEST: usize = 1024;
}

pub mod locality {
    /// Far flows must on average cost this many times the near ones, or the network is taken to be flat. Two flows on one
    /// uplink give 2, and noise on a quiet network under 1.1.
    pub const CONTRAST: f64 = 1.2;
    /// What a round trip of twice the least, or more, adds to a flow's cost: just enough to count where load shows nothing.
    pub const LATENCY_WEIGHT: f64 = 0.25;
}

pub mod probes {
    /// Up to this many hosts, every pair is tried, in half as many probes.
    pub const EVERY_PAIR_MAX: usize = 32;
}

pub mod timing {
    use std::time::Duration;

    /// and grows until the slowest takes several of the kernel's time slices,
    pub const SPAN_WANTED: Duration = Duration::from_millis(30);
    /// A probe is trusted once this many runs took at most this many hundredths of its quickest. On a busy host two are
    /// often close by chance.
    pub const CLOSE_RUNS: usize = 3;
    pub const CLOSE_PERCENT: u64 = 110;
    /// The most passes over all probes at the final length. Within one host the order is moot, and the first few will do.
    pub const PASSES_MAX: usize = 24;
    /// No pass begins after this long, or once a rank has sent this much.
    pub const TIME_LIMIT: Duration = Duration::from_secs(3);
    pub const TRAFFIC_LIMIT: usize = 256 << 20;
    /// Barriers that are timed for the latency.
    pub const BARRIERS: usize = 8;
}
