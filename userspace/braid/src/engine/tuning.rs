//! The tuning constants of the engine, by the module that uses them. Each says where its value came from.

pub mod batch {
    /// A post that begins this many nanoseconds after the last one ended belongs to its run.
    pub const GAP: u64 = 2000;
    /// The first of a run go at once, so a few messages in a row keep their latency.
    pub const PROMPT: u64 = 8;
    /// Of the rest, each batch has this many: at most 512 KiB.
    pub const BATCH: u64 = 32;
}

pub mod driver {
    use std::time::Duration;

    /// A caller that left a wait this recently is probably about to begin the next.
    pub const BETWEEN_WAITS: Duration = Duration::from_micros(100);
}

pub mod links {
    /// Packets sent between two looks at the receive ring: about 100 µs of a copy-mode link.
    pub const BATCH_PACKETS: usize = 40;
    /// A batch ends at this many bytes too, which only shared memory's datagrams and chunks reach.
    pub const BATCH_BYTES: usize = 384 << 10;
}

pub mod nics {
    use std::time::Duration;

    /// A link that stays full this long is down, not busy, and no longer holds up the others. A full ring of the slowest
    /// cloud NIC drains in a few milliseconds.
    pub const STALL: Duration = Duration::from_millis(10);
    /// GSO makes packets cheap, so a batch of long sends goes on to this many bytes: three sends, as at MTU 3498. At 1500 one
    /// would fill it, and a pass for each costs about 4%.
    pub const GSO_BATCH_BYTES: usize = 128 << 10;
}

pub mod rdma {
    /// Buffers from which receives are combined, all together: two windows of a ring's segments. Past this, or for a
    /// receive larger than a quarter of it, the bytes come in datagrams.
    pub const STAGING_MAX: usize = 64 << 20;
}

pub mod tcp {
    use std::time::Duration;

    /// A peer's datagrams have sockets of their own, where they wait behind no chunk. One of so many avoids a dead path.
    pub const TUNNELS: u8 = 4;
    /// Between two attempts to open one of them.
    pub const REDIAL_AFTER: Duration = Duration::from_millis(50);
    /// A shorter chunk is cheaper to copy than to give a system call of its own.
    pub const COPIED_BELOW: usize = 16 << 10;
    /// A peer's sockets that are remembered after their routes failed, since `braid diagnose` has no other sign of those.
    pub const GIVEN_UP_MAX: usize = 16;
}

pub mod memory {
    /// The processor finds a longer run by itself.
    pub const PREFETCHED_MAX: usize = 4096;
    /// Released stashes that are kept for the next early messages: at most 1 MiB.
    pub const SPARE_STASHES: usize = 16;
}

pub mod engine {
    use std::time::Duration;

    /// A batch of at least one full packet says what bulk costs to send; an acknowledgement or a small message does not.
    pub const TIMED_BYTES: usize = 1024;
    /// Batches received before timers fire all the same, so that a flood cannot postpone them.
    pub const DRAIN_BATCHES: usize = 32;
    /// A pause between passes that would distort a delay sample. A wake-up on a VM takes a fraction of this.
    pub const POLLING_GAP: Duration = Duration::from_micros(400);
    /// When to flush again after a link was full; no descriptor signals that it has room.
    pub const FLUSH_RETRY: Duration = Duration::from_micros(50);
}

pub mod dialler {
    use std::time::Duration;

    /// A connection that the peer's kernel has not accepted by then may be on a dead path. TCP's own repeat would take the same.
    pub const CONNECT_LIMIT: Duration = Duration::from_millis(900);
}

pub mod probe {
    use std::time::Duration;

    /// How long the first connection of a silence gets to bring a name. Each further one gets that much more.
    pub const ANSWER_TIME: Duration = Duration::from_millis(200);
    pub const ANSWER_TIME_MAX: Duration = Duration::from_secs(2);
    /// An answer is asked for again at this age.
    pub const ANSWER_LIFE: Duration = Duration::from_secs(1);
    /// A dying process may accept a connection or two more, so one that closes is replaced at once, but not for ever.
    pub const REDIALS: u8 = 3;
    /// A peer that holds too many connections has closed a further one by then.
    pub const HELD_AFTER: Duration = Duration::from_millis(200);
    /// A kernel refuses by its own routes, which may be dead where the named interface is not. So silence this soon after a
    /// hang-up counts as a refusal.
    pub const HANG_UP_LIFE: Duration = Duration::from_secs(2);
    /// Linux sends one ICMP error a second to a host, for whichever packet comes next. So at first these come far more
    /// often than the engine's repeats.
    pub const KNOCK_INTERVAL: Duration = Duration::from_millis(5);
    pub const KNOCKING_TIME: Duration = Duration::from_secs(3);
}

pub mod socket {
    /// A connection to a host that has gone silent breaks within 20 s.
    pub const KEEP_ALIVE_IDLE_SECONDS: u32 = 10;
    pub const KEEP_ALIVE_INTERVAL_SECONDS: u32 = 2;
    pub const KEEP_ALIVE_COUNT: u32 = 5;
    /// A port that the kernel finds free on one NIC may be taken on another.
    pub const ATTEMPTS: usize = 8;
    /// Source ports that are tried for one connection. A port serves many, but only one to each peer.
    pub const SOURCES_TRIED: usize = 32;
}

pub mod report {
    /// Peers described under one hold of the lock: about 20 µs of copying.
    pub const PEERS_AT_ONCE: usize = 8;
}

pub mod runtime {
    use std::time::Duration;

    /// How long a dropped endpoint lets unfinished sends go on.
    pub const FLUSH_LIMIT: Duration = Duration::from_secs(2);
    /// The protocol gives up on a close well within this.
    pub const CLOSE_LIMIT: Duration = Duration::from_secs(2);
}

pub mod bonding {
    /// A shorter message stays on the first shard. This is the least segment of a collective.
    pub const DEALT_MIN: usize = 128 << 10;
    /// Another shard costs a round trip and a wake-up, in which time the first moves about this much. So no range is shorter,
    /// and the first shard counts as having this much less to do.
    pub const RANGE_MIN: u64 = 256 << 10;
}

pub mod count {
    /// In Mb/s: what one core moves each way by TCP, with the reduction.
    pub const CORE_SPEED: usize = 25_000;
    /// What a NIC that does not say is taken to have for each core, up to the most that is common. Clouds size them so.
    pub const SPEED_A_CORE: usize = 1000;
    pub const ASSUMED_MIN: usize = 10_000;
    pub const ASSUMED_MAX: usize = 100_000;
    /// The rest are the application's.
    pub const CORES_A_SHARD: usize = 4;
}

pub mod shards {
    /// Orders that a shard may be behind by and still be passed datagrams: about what an AF_XDP ring holds.
    pub const PASSED_MAX: usize = 4096;
}

pub mod sleeper {
    /// While a socket is registered, the kernel calls into epoll for each of its packets, on the sender's time and whether
    /// or not anyone sleeps. Registering again costs about as much as this many of those calls.
    pub const BUSY_PASSES: u32 = 32;
}

pub mod spin {
    use std::time::Duration;

    /// Longer than a round trip to a peer that must itself be woken.
    pub const SPIN: Duration = Duration::from_micros(150);
    /// In the middle of a fast transfer the peer is only busy with a batch, and a core that has gone idle can take longer
    /// than this to come back.
    pub const FAST_SPIN: Duration = Duration::from_millis(1);
    /// A transfer is fast for this long after this much has moved within that time, which is 2 Gb/s.
    pub const FAST_TIME: Duration = Duration::from_millis(2);
    pub const FAST_BYTES: usize = 512 << 10;
    /// Pauses between two looks at an empty ring: reading it constantly slows the writer through the shared cache line.
    pub const BACKOFF: usize = 2;
    /// A spin offers its core after this long, by when a small message's answer has come.
    pub const YIELD_AFTER: Duration = Duration::from_micros(20);
    /// An offer that takes this long was taken up by more than an interrupt or a timer's tick. For a while, spins then offer
    /// the core from their start, which would cost a lone rank's round trip a microsecond.
    pub const DISPLACED: Duration = Duration::from_micros(150);
    pub const YIELDING_FOR: Duration = Duration::from_millis(10);
    /// After spins that found nothing, up to this many waits go straight to sleep.
    pub const SKIPS_MAX: u32 = 15;
    /// A pause in the middle of a spin that means another thread wanted the core: the scheduler's slices are longer.
    pub const PREEMPTION: Duration = Duration::from_micros(700);
    /// Two preemptions this close together are not chance.
    pub const CROWDING_WINDOW: Duration = Duration::from_millis(50);
    /// Spinning then stops for a time that doubles between these, while the crowding lasts.
    pub const ABSTAIN_MIN: Duration = Duration::from_millis(50);
    pub const ABSTAIN_MAX: Duration = Duration::from_secs(2);
}

pub mod standby {
    use std::time::Duration;

    /// This bounds the pause when an application turns from waiting to computing.
    pub const TICK: Duration = Duration::from_millis(1);
    /// A caller that waits for all that it posts leaves little behind. Waking on its core at every tick would take a
    /// twentieth of its time on a VM.
    pub const ATTENDED_TICK: Duration = Duration::from_millis(5);
}

pub mod silence {
    use std::time::Duration;

    /// Longer than a busy host keeps a process waiting, and short enough to reach someone who is watching the log.
    pub const WARNING_AFTER: Duration = Duration::from_secs(5);
    /// A peer that has answered over TCP for this long, and never over UDP, will not do so later.
    pub const BLOCKED_AFTER: Duration = Duration::from_secs(8);
    /// Under `auto`, TCP takes over after this long of that. An open connection waits longer, since its peer's engine may only
    /// be held up.
    pub const TUNNEL_AFTER: Duration = Duration::from_millis(500);
    pub const OPEN_TUNNEL_AFTER: Duration = Duration::from_secs(3);
}
