//! The tuning constants of the collectives, by the module that uses them. Each says where its value came from.

pub mod model {
    /// Seconds to copy a byte: 10 GB/s, one core's rate outside its cache.
    pub const COPY: f64 = 1e-10;
    /// Two ranks move the same bytes by any algorithm. Swapping whole buffers saves the ring's second phase and costs a copy,
    /// which measures cheaper while it stays in a core's cache.
    pub const SWAPPED_MAX: usize = 1 << 20;
    /// A direct reduction connects every pair, so it is not chosen among more ranks than this.
    pub const DIRECT_RANKS_MAX: usize = 64;
    /// What each further message that a rank sends at once adds, as a share of one message's whole time.
    pub const MESSAGE_SHARE: f64 = 0.1;
    /// Predictions that are this close count as equal: surveys of one network differ by as much.
    pub const TIE: f64 = 1.1;
}

pub mod planner {
    /// The cache of plans is emptied past this weight: about 10 MiB, and room for every bucket of a large model.
    pub const CACHED_STEPS: usize = 1 << 16;
    /// The large collectives that measure the network: the first, and later ones if the result was doubtful. Hosts are at
    /// their busiest while a job starts, and a few training steps later they may not be.
    pub const MEASURED_AT: [u64; 3] = [1, 64, 1024];
}

pub mod queue {
    /// A collective of up to a few packets takes as long as an empty one, by any schedule that suits its latency.
    pub const TINY: usize = 4 << 10;
    /// The bytes of like-sized collectives that may be under way when another starts: over a round trip at 100 Gb/s.
    pub const TAIL: usize = 4 << 20;
    /// The same between sites: a round trip of 100 ms at 5 Gb/s, each way.
    pub const FAR_TAIL: usize = 128 << 20;
    /// A collective overtakes those that are this many times as large, which it then delays by little.
    pub const OVERTAKING: usize = 8;
}

pub mod executor {
    /// Steps in flight to or from one peer. In segments that is at least 16 MiB, over 1 ms of a 100 Gb/s link.
    pub const WINDOW: usize = 128;
    /// Routes that are looked at after each packet; the rest wait their turn, or the next tick. A direct reduction that
    /// braid chooses has fewer, so only all-to-all and its kin have more, and their steps free no others.
    pub const WATCHED: usize = 128;
}

pub mod run {
    /// The scratch memory that is kept between calls. Rings and trees need under 7 MiB each.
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
    /// Hosts this many nanoseconds apart are on different sites, if that is also a quarter of the longest round trip.
    pub const FAR_RTT: u64 = 2_000_000;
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

pub mod compression {
    use std::ops::RangeInclusive;

    /// A shorter message is all latency, and no schedule has a longer one.
    pub const LENGTHS: RangeInclusive<usize> = 32 << 10..=4 << 20;
    /// A call that sends less says more of the latency than of the rate.
    pub const MEASURED_MIN: usize = 512 << 10;
    pub const CALLS_KEPT: usize = 8;
    /// On a link of over 2 Gb/s the codec is not even tried.
    pub const SECONDS_A_BYTE_MIN: f64 = 4e-9;
    /// Coding must save this many times what it takes: a rank also decodes, and the job has other use for its cores.
    pub const MARGIN: f64 = 3.0;
    /// Where it does not pay, one message in so many is tried, in case the data has changed.
    pub const PROBE_EVERY: u32 = 32;
}
