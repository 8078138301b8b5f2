//! The tuning constants of the protocol, by the module that uses them. Each says where its value came from.
//!
//! Two ends may differ in any of them. What both must agree on is in `limits` and `wire`.

pub mod bulk {
    /// So many small messages that are ready together count as bulk.
    pub const BATCH_MIN: usize = 8;
}

pub mod carrier {
    use std::time::Duration;

    /// A carrier that gets nothing through for this long, beyond the lane's own patience, is dropped. That costs a few
    /// milliseconds of set-up if the peer was only descheduled, which seldom lasts this long.
    pub const PATIENCE: Duration = Duration::from_millis(300);
}

pub mod ending {
    use std::time::Duration;

    /// A close is repeated at least this often and for at least this long, unless it is acknowledged. Its acknowledgement
    /// can always be lost, so the wait must end.
    pub const CLOSE_ATTEMPTS: u32 = 8;
    pub const CLOSE_INTERVAL_MIN: Duration = Duration::from_millis(10);
    pub const CLOSE_INTERVAL_MAX: Duration = Duration::from_millis(100);
    /// A peer that stopped answering is told too, in case it can still hear; but briefly, since it is probably dead.
    pub const CLOSE_ATTEMPTS_IF_SILENT: u32 = 2;
}

pub mod grants {
    /// The rate is measured over this many of the shortest round trips.
    pub const RATE_ROUND_TRIPS: u32 = 2;
}

pub mod handshake {
    use std::time::Duration;

    /// A hello is repeated at intervals that double between these.
    pub const HELLO_INTERVAL_MIN: Duration = Duration::from_millis(2);
    pub const HELLO_INTERVAL_MAX: Duration = Duration::from_millis(100);
}

pub mod liveness {
    use std::time::Duration;

    /// A silent peer is pinged this many times in a time-out; each ping is itself repeated until it is answered.
    pub const PINGS_PER_TIMEOUT: u32 = 8;
    /// However long the time-out, a peer's end is noticed soon where nothing else announces it.
    pub const PING_INTERVAL_MAX: Duration = Duration::from_secs(1);
    /// An answer this late, beyond the round trips, is more than loss or a descheduled peer commonly costs.
    pub const OVERDUE: Duration = Duration::from_millis(200);
    /// A stopped process answers what waits for it when it resumes, so more probes would only cost CPU.
    pub const STOPPED_INTERVAL: Duration = Duration::from_millis(500);
    /// Time for the last packets of a process that is said to be gone, or for it to show that it is not.
    pub const LAST_CALL: Duration = Duration::from_millis(20);
}

pub mod messages {
    /// Over a long route a peer gets credit for large messages too: this much, and twice what it sends in a round trip,
    pub const LONG_CREDIT: u64 = 8 << 20;
    /// up to this much for all of a shard's peers together.
    pub const LONG_CREDIT_TOTAL: u64 = 256 << 20;
}

pub mod outbox {
    /// Messages up to this size are sent twice while loss is being seen. Above it, the loss of the last packet, which only a
    /// timer can find, is a small part of the time.
    pub const COPIED_MAX: u64 = 32 * 1024;
    /// Copies that may wait for spare capacity.
    pub const COPIES_MAX: usize = 256;
    /// Copies may go ahead of other data with one byte in this many, saved up to one eager message.
    pub const COPY_SHARE: u64 = 32;
}

pub mod queues {
    /// How far back a stream's queue is looked for. Missing it only lets two of its messages take turns.
    pub const SEARCHED: usize = 256;
}

pub mod train {
    /// A longer train of arrivals is begun anew, which no chunk needs.
    pub const ARRIVALS_MAX: u64 = 1 << 16;
}

pub mod transmit {
    /// The most that a policy may put on one path at once.
    pub const RUN_MAX: u64 = 1 << 20;
    /// More controls than this get packets of their own, so that a long queue is not measured for every packet.
    pub const RIDING_CONTROLS_MAX: usize = 16;
    /// A chunk or a message of this many packets is bulk. Shorter runs cost less by AF_XDP than by a system call of their own.
    pub const BULK_PACKETS: u64 = 4;
    /// Signals follow a chunk longer than this in the same send. Only a fast lane makes one; on a slow link they would wait
    /// behind it for too long.
    pub const TRAILED_ABOVE: u64 = 32 * 1024;
}

pub mod writes {
    /// The most that is written at once: a full chunk.
    pub const WRITE_MAX: u64 = 32 * 1024;
    /// Writes that must arrive in a row before their size doubles, so that at most about one in this many is lost.
    pub const WRITES_TO_GROW: u64 = 256;
}

pub mod acks {
    use std::time::Duration;

    /// The sender marks the end of each chunk, so this timer only runs when that packet is lost or still queued.
    pub const DELAY_MAX: Duration = Duration::from_millis(1);
    /// Packets that force an acknowledgement, whatever the sender asks.
    pub const UNACKED_MAX: u32 = 32;
    /// How long an acknowledgement waits to ride on a reply, on a lane that has been replying that fast. A packet of its own
    /// would cost a small round trip half as much again. A loop of collectives in Python replies within about 30 µs.
    pub const REPLY_WAIT: Duration = Duration::from_micros(50);
    /// Runs of numbers that are remembered. At 5% loss this is five thousand packets of reordering.
    pub const RUNS_MAX: usize = 256;
    /// The same on a long route. Routes that differ by 2 ms leave several hundred open at 100 Gb/s.
    pub const LONG_RUNS_MAX: usize = 4096;
    /// Every acknowledgement has the highest runs, and each other run in this many after it last grew, to outlast their loss.
    pub const HIGHEST_RUNS: usize = 8;
    pub const REPEATS: u8 = 6;
}

pub mod flight {
    /// Lost packets are remembered for a while, in case they were only late. This is more than a window of them.
    pub const LOST_MAX: usize = 256;
}

pub mod lane {
    use std::time::Duration;

    /// One bare acknowledgement in this many asks to be acknowledged, so that the health of their paths is known too.
    pub const ACKS_PER_PING: u32 = 16;
    /// Loss counts as being seen for this long after the last one.
    pub const LOSS_MEMORY: Duration = Duration::from_secs(2);
    /// Each chunk is acknowledged, so the writer of a ring refills one quarter while the reader empties the others.
    pub const LOCAL_CHUNKS_PER_WINDOW: u64 = 4;
    /// A round trip within a data centre, with little queued.
    pub const QUICK_RTT: Duration = Duration::from_micros(200);
    /// From this least round trip a route is long: it has left the data centre, and at 25 Gb/s holds more than any queue.
    pub const LONG_RTT: Duration = Duration::from_micros(900);
    /// A busy host makes a few round trips this long, but hardly ever so many in a row.
    pub const VERY_LONG_RTT: Duration = Duration::from_millis(5);
    pub const VERY_LONG_SAMPLES: u8 = 8;
    /// A reliable carrier's time to repeat a packet a few times.
    pub const RELIABLE_PATIENCE: Duration = Duration::from_millis(150);
}

pub mod mtu {
    use std::time::Duration;

    /// Probes of one size that go at once, on different paths, and that must be lost before the size is ruled out. With
    /// one link in four dead, six are all lost once in 4,000 searches.
    pub const PROBES_AT_ONCE: u8 = 2;
    pub const LOSSES_TO_FAIL: u8 = 6;
    /// Large packets lost with none delivered, before the size in use is doubted.
    pub const LOSSES_TO_DOUBT: u32 = 4;
    /// A search that ended below the ceiling is repeated, at intervals that double between these.
    pub const RETRY_MIN: Duration = Duration::from_secs(1);
    pub const RETRY_MAX: Duration = Duration::from_secs(64);
}

pub mod recovery {
    /// Packets of controls that one tail probe sends again.
    pub const CONTROL_PACKETS_PER_PROBE: usize = 4;
}

pub mod return_delay {
    use std::time::Duration;

    /// The shortest way back is let rise by one part in this many of the time that passes. Two crystals drift apart by
    /// less, so drift can hide a little queueing but never passes for some.
    pub const DRIFT: u128 = 4096;
    /// After this long the drift could have wrapped the clock's 32 bits.
    pub const MEMORY: Duration = Duration::from_secs(600);
}

pub mod sent {
    /// The least that a packet of data counts for in a window: about what the kernel charges a socket for an empty one.
    pub const WEIGHT_MIN: u64 = 768;
}

pub mod paths {
    use std::time::Duration;

    /// A quarantined path is probed at least this often, so it is back well within two seconds of healing.
    pub const PROBE_INTERVAL_MAX: Duration = Duration::from_millis(500);
    /// Paths that miss the peer's AF_XDP queue are used only to make up this many: enough to cover eight links nine times in
    /// ten, since a link left idle costs more than the kernel does.
    pub const STEERED_MIN: usize = 32;
    /// Where bulk has paths of its own, these carry too little to need every link.
    pub const STEERED_MIN_FOR_SMALL: usize = 8;
    /// Once this many paths have missed the peer's queue, the untried ones are tried with bare packets: a chunk on each would
    /// send megabytes through the kernel. Fewer misses may only be packets that waited for ARP.
    pub const MISSES_TO_SCOUT: usize = 3;
    /// Meanwhile data keeps to the steered paths, made up to this many.
    pub const STEERED_WHILE_SCOUTING: usize = 4;
    /// Scouts between two chunks: few enough for acknowledgements to report on each.
    pub const SCOUTS_AT_ONCE: u32 = 8;
    /// Data packets, either way, between two probes: probing costs little and stops when the lane is idle.
    pub const PACKETS_PER_PROBE: u32 = 2;
    /// Further draws for a path that is not slow. One draw of two leaves a 16th of the chunks on the slow one of four links,
    /// which at a tenth of the rate can carry half of that.
    pub const REDRAWS: usize = 4;
    /// A path is slow above this `Path::slowness`.
    pub const SLOW: f32 = 0.5;
    /// A path this slow may be on a bad link. The lane then counts as uneven for this many packets of data, in which
    /// exploring meets that link again unless it has healed.
    pub const VERY_SLOW: f32 = 1.5;
    pub const UNEVEN_PACKETS: u32 = 4096;
    /// A path that was as quick as is typical may then be that slow this many times, and is taken to be behind a passing
    /// queue. Such queues are common where many links share one window, and keeping to a few paths would make more of them.
    pub const OUTLIERS_ALLOWED: u8 = 2;
    /// Such paths that are tried again: few, so that each is tried often, and enough to rule out chance.
    pub const SUSPECTS: usize = 16;
}

pub mod backoff {
    use std::time::Duration;

    /// Fruitless round trips in a row that chance or a dead path can explain.
    pub const GRACE: u32 = 3;
    /// Short enough that a lane is back to work soon after the fault has gone.
    pub const PAUSE_MAX: Duration = Duration::from_millis(50);
}

pub mod balance {
    /// Enough returned paths for a whole window of chunks.
    pub const RETURNED_MAX: usize = 128;
    /// A path is used again within this many hundredths of the average round trip. On a simulated fat tree at full load, 110
    /// and 125 both leave the slowest flow slower.
    pub const LATE_PERCENT: u32 = 115;
    /// One chunk in this many explores, also among the paths that were slow, so that a healed link is found. Beside a
    /// bad link chunks are half the size, and half as many explore.
    pub const EXPLORE_EVERY: u32 = 32;
    /// Beside a bad link, one in this many goes back to it. That shows when it heals, and `braid diagnose` blames only paths
    /// that were slow twice.
    pub const RETRY_EVERY: u32 = 256;
    /// Distinct paths that are remembered to have come back fast. Fewer than the least might miss some good links.
    pub const PROVEN_MAX: usize = 64;
    pub const PROVEN_MIN: usize = 16;
}

pub mod floor {
    use std::time::Duration;

    /// Drains come at multiples of a power of two nanoseconds, so lanes with different periods still meet. The period is at
    /// least about half a second and this many round trips; in a data centre a drain then costs under 1% of the rate.
    pub const PERIOD_MIN_NANOS: u64 = 1 << 29;
    pub const PERIOD_ROUND_TRIPS: u64 = 12;
    /// Longer than the error of a cloud's time service, so that hosts overlap.
    pub const DRAIN_MIN: Duration = Duration::from_millis(1);
}

pub mod loss_guard {
    use std::time::Duration;

    /// Loss that is accepted on top of one and a half times the background. Less could not be told from none in a trial.
    pub const TOLERANCE: f64 = 0.03;
    /// The same while a queue seems full. Four TCP flows in a shallow queue cause nearly this much; loss that window cuts
    /// leave above it is more likely a policer's, behind a queue.
    pub const OVERFLOW_TOLERANCE: f64 = 0.08;
    /// Packets lost beyond the tolerance that count as significant. At a third of the tolerance, chance gives this less
    /// than once in a million packets.
    pub const ALARM: f64 = 8.0;
    /// One round trip's losses count for at most this many of them. A policer goes on dropping; a burst that overflowed a
    /// queue does not, nor do packets that a paused host made late.
    pub const ROUND_EXCESS_MAX: f64 = 3.0;
    /// A trial's share of the goodput, and its length in packets: 5% loss then shows as 13 packets, give or take 4.
    pub const TRIAL_RATE: f64 = 0.6;
    pub const TRIAL_PACKETS: f64 = 256.0;
    /// A trial with no loss at all ends this early. 5% loss spares so many packets less than once in a hundred.
    pub const CLEAN_TRIAL_PACKETS: f64 = 96.0;
    /// The cap's share of the goodput at a known limit, and the first step up from there.
    pub const CAP_RATE: f64 = 0.95;
    pub const FIRST_STEP: f64 = 0.005;
    /// The first step after a trial. Its loss may have passed by itself, as a dead path's does, so the cap lifts fast.
    pub const BOLD_STEP: f64 = 0.125;
    /// Acknowledged packets that make a usable measure of goodput.
    pub const MEASURE_PACKETS: f64 = 64.0;
    /// In a data centre a round trip this long is a queue, and other flows' overflow there looks like a policer that no rate
    /// satisfies. So the cap then leaves a lane this many packets a round trip, and the window rules below that.
    pub const QUEUED_ROUND_TRIP: Duration = Duration::from_millis(2);
    pub const QUEUED_PACKETS: f64 = 16.0;
    /// Alarms further apart than this are taken to have different causes.
    pub const CYCLE_MAX: Duration = Duration::from_secs(2);
    /// The background is forgotten over this many packets, so that it is tested again at a cost of under 1%.
    pub const FORGET_PACKETS: f64 = 32_768.0;
    /// Silence longer than this and eight round trips is an outage or a descheduled host, and only this much of it counts as
    /// sending time.
    pub const SILENCE: Duration = Duration::from_millis(10);
}

pub mod long_haul {
    use std::time::Duration;

    /// A lane's queue is the root of its window times this, and at least the next: 2.2 ms at 300 Mb/s, which outlasts a
    /// host's short pauses, and 1.3 MB at 100 Gb/s and 70 ms.
    pub const QUEUE_SCALE: f64 = 2048.0;
    pub const QUEUE_MIN: f64 = 80.0 * 1024.0;
    /// Beside other traffic's queue a lane adds this share of it, which takes 0.7 in 1.7 of a link with a deep queue, and
    /// this share of its own usual queue. Both were set beside four CUBIC flows, from 1 to 100 ms and from 256 KiB to 4 MiB.
    pub const CLAIMED: f64 = 0.7;
    pub const OWN_BESIDE_OTHERS: f64 = 0.5;
    /// The share of the queue's distance from its target that a round makes up. It gives way faster, or a flow that is
    /// growing would overflow the queue first.
    pub const GAIN_UP: f64 = 0.75;
    pub const GAIN_DOWN: f64 = 1.5;
    /// An overflow leaves this share of the steps up, down to the least, and six clean rounds make that good.
    pub const STEP_KEPT: f64 = 0.25;
    pub const STEP_SHARE_MIN: f64 = 0.03;
    pub const STEP_GROWTH: f64 = 1.25;
    /// The window follows this share of the queue on the way back, read as the least of so many samples. With all of it,
    /// two ends that both send would drive each other up.
    pub const RETURN_SHARE: f64 = 0.5;
    pub const RETURN_SAMPLES: usize = 4;
    /// A block has both so many samples, that some are of a short route, and such a part of a round trip.
    pub const BLOCK_SAMPLES: u32 = 8;
    pub const BLOCKS_A_ROUND_TRIP: u32 = 8;
    /// The fewest that have a median.
    pub const BLOCKS_MIN: usize = 3;
    /// A lane remembers the rates of so many blocks. Delay moves its window only within this factor of their median.
    pub const BLOCKS_KEPT: usize = 24;
    pub const BAND: f64 = 1.02;
    /// The start adds this much for each byte that is acknowledged. Paced, that is BBR's 2.9 times in each round trip.
    pub const START_GROWTH: f64 = 3.0;
    /// It stays within this many times what the last block's rate would fill.
    pub const START_LIMIT: f64 = 3.5;
    /// Each chunk has an acknowledgement, which takes 1% of a full link back for chunks of this many packets.
    pub const CHUNK_PACKETS: f64 = 12.0;
    pub const CHUNK_SECONDS: f64 = 100e-6;
    /// Beside a queue, loss is an overflow above this share and this many packets. The window then keeps what got
    /// through, less a little.
    pub const TOLERANCE: f64 = 0.003;
    pub const LOSS_PACKETS: f64 = 3.0;
    pub const KEPT: f64 = 0.98;
    /// Loss that is no bad cable's, and that waits for no round's end.
    pub const HEAVY_LOSS: f64 = 0.08;
    /// Loss that goes on below this share of what got through is background, up to this share of all bytes. So many times
    /// that is tolerated, and each round keeps this much of it, so that it is tested again after about twenty.
    pub const CURED_BELOW: f64 = 0.85;
    pub const BACKGROUND_MAX: f64 = 0.25;
    pub const BACKGROUND_MARGIN: f64 = 1.5;
    pub const BACKGROUND_KEPT: f64 = 0.98;
    /// Above this background, chunks are this short. Beside four BBR flows that halves their loss, or better.
    pub const CROWDED_LOSS: f64 = 0.02;
    pub const CROWDED_CHUNK_PACKETS: f64 = 2.0;
    /// A drain takes the lane's queue and this much more, up to an eighth, out of the pipe, once in so many round trips.
    pub const DRAINED: Duration = Duration::from_millis(1);
    pub const DRAIN_ROUND_TRIPS: u64 = 32;
}

pub mod overflow {
    use std::time::Duration;

    /// What is kept at a loss, and the packets added each round trip after it. These and the next three were set beside four
    /// CUBIC flows in queues of 64 KiB, 256 KiB and 2 MiB, so that each side keeps over a fifth of a long run.
    pub const KEPT: f64 = 0.8;
    pub const INCREASE: f64 = 0.43;
    /// Below this many packets the increase shrinks with the window, or small windows would overflow in every round.
    pub const FULL_INCREASE_PACKETS: f64 = 16.0;
    /// Loss never cuts a receiver's senders together below this. TCP keeps a shallow queue overflowing whatever this lane
    /// does, and a smaller window would not grow back between two losses.
    pub const CEILING_MIN_PACKETS: f64 = 6.0;
    /// Above this round trip the increase grows with it, as TCP Hybla's does, since CUBIC's growth goes by the clock.
    pub const LONG_ROUND_TRIP: Duration = Duration::from_millis(10);
    /// A delay this close to the lowest shows no queue at all.
    pub const QUEUED: f64 = 1.05;
}

pub mod scavenger {
    use std::time::Duration;

    /// Several of the drains in which every lane holds back, so that a lane that is often idle still sees one.
    pub const JOB_MEMORY: Duration = Duration::from_secs(2);
    /// The delay is the median of this many samples, which ignores a slow path and a late wake-up.
    pub const SAMPLES: usize = 7;
    /// A rate is measured over this much, so that the credit of a shaper that was idle adds little to it.
    pub const RATE_BYTES: u64 = 768 * 1024;
    /// The best rate fades, since the network may have become slower.
    pub const RATE_HALF_LIFE: Duration = Duration::from_secs(30);
    /// Growth is damped, since its effect shows a round trip late. Cuts are not.
    pub const GROWTH: f64 = 0.5;
    /// A small window must still cover several paths: in the lab, four chunks fill 92% of four, and eight 96%.
    pub const CHUNKS_PER_WINDOW_MIN: f64 = 8.0;
}

pub mod spill {
    /// A round trip's loss is heavy from this many packets, and this share of the window.
    pub const HEAVY_PACKETS: f64 = 6.0;
    pub const HEAVY_SHARE: f64 = 0.1;
}

pub mod swift {
    use std::time::Duration;

    /// Swift's published values: the cut per unit of excess delay, and the deepest cut.
    pub const BETA: f64 = 0.8;
    pub const DEEPEST_CUT: f64 = 0.5;
    /// A new lane grows with each acknowledgement while the delay is under this many floors, up to this many queue budgets:
    /// one to queue, and a data centre's pipe at 100 Gb/s. A higher delay doubles the loss on a simulated 4:1 fat tree.
    pub const START_DELAY: f64 = 1.5;
    pub const START_BUDGETS: f64 = 2.25;
    /// The smallest window, in packets.
    pub const WINDOW_MIN: f64 = 1.0 / 64.0;
    pub const DELAYS_MAX: usize = 256;
    /// What a paced sender may catch up after a late wake-up, which takes about this long on a VM.
    pub const PACING_SLACK: Duration = Duration::from_micros(250);
}

pub mod window {
    /// The bytes that all senders to one receiver together keep queued in the network and at that receiver: six full
    /// chunks, so that several links stay busy while a host is briefly descheduled.
    pub const QUEUE_BUDGET: u64 = 192 * 1024;
    /// The target's multiple of the floor. Where other traffic makes the floor, this claims a third of its queue.
    pub const FLOOR_FACTOR: f64 = 1.25;
    /// Two full chunks; one eager message goes without waiting.
    pub const INITIAL: f64 = 64.0 * 1024.0;
    /// 100 Gb/s for 170 ms. The bytes stay in the user's buffers, so this only bounds the record of them, to about 4 MiB.
    pub const MAX: f64 = 2048.0 * 1024.0 * 1024.0;
    /// UCCL-Tran's chunk: large enough to spread the cost of a decision, an acknowledgement and a GSO call.
    pub const CHUNK_MAX: f64 = 32.0 * 1024.0;
    /// The finer the spraying, the fewer the collisions: on a simulated fat tree at full load, the slowest flow takes about
    /// 6% longer with half as many chunks a window.
    pub const CHUNKS_PER_WINDOW: f64 = 64.0;
    /// But each chunk costs the host, so chunks grow with the share of a core that the lane needs, to full size at this.
    pub const FULL_CHUNK_LOAD: f64 = 0.5;
    /// They stay this many to a window all the same, or one chunk on a slow link would hold up the end of a message.
    /// They are twice as many while such a link is known.
    pub const CHUNKS_PER_WINDOW_MIN: f64 = 16.0;
    /// A fast lane that is short of CPU takes chunks of this long, up to [`STRETCH_MAX`] full ones.
    pub const STRETCHED_CHUNK_SECONDS: f64 = 200e-6;
    /// With their headers and an acknowledgement, this many bytes still fit in one GSO send at MTU 1500, 3498 or 9000.
    pub const STRETCH_MAX: f64 = 63_300.0 / CHUNK_MAX;
}

pub mod ranges {
    /// More messages than this are seldom out of order at once.
    pub const SPARE_MAX: usize = 16;
}

pub mod choice {
    use std::time::Duration;

    /// A round ends once it has both this many bytes and this much time with bulk in flight.
    pub const ROUND_BYTES: u64 = 1 << 20;
    pub const ROUND_TIME: Duration = Duration::from_millis(1);
    /// It also lasts this many round trips, or on a long route it would time a window's growth.
    pub const ROUND_TRIPS: u32 = 8;
    /// A way's rate is the best of this many rounds, since a pause of either host spoils one, and so does warming up.
    pub const ROUNDS: usize = 4;
    /// The other way must be this much faster to take over.
    pub const MARGIN: f64 = 1.1;
    /// Below this many bytes a second, 1 Gb/s, datagrams leave a core time to spare, and the first trial is in no hurry.
    pub const FAST: f64 = 125e6;
    pub const SLOW_GAP: u32 = 1024;
    /// Rounds between trials, which grow fourfold while the answer stays the same. New sockets are slow, so their first loss
    /// counts for little.
    pub const GAP_FIRST: u32 = 8;
    pub const GAP_MIN: u32 = 128;
    pub const GAP_MAX: u32 = 8192;
    /// Sockets gain with a message's length, so where they have lost, one this many times as long gets them another trial.
    pub const LONGER: u64 = 4;
}

pub mod sockets {
    use std::time::Duration;

    /// All sockets together hold this much for each [`WINDOW_TIME`] of round trip, and one more. That fills 80 Gb/s, and what
    /// waits for a busy receiver is still in its cache.
    pub const WINDOW: u64 = 1 << 20;
    pub const WINDOW_TIME: Duration = Duration::from_micros(100);
    /// Sockets that connect at once. One of them may be on a dead path.
    pub const DIALS_MAX: usize = 4;
    /// After sockets that delivered nothing, the next waits for a time that doubles between these.
    pub const REST_MIN: Duration = Duration::from_millis(1);
    pub const REST_MAX: Duration = Duration::from_secs(60);
    /// No chunk is doubted sooner. A peer that computes looks at its sockets about this often.
    pub const PATIENCE_MIN: Duration = Duration::from_millis(6);
}

pub mod receipts {
    use std::time::Duration;

    /// How long the receipt for a small message waits to ride on a chunk that answers it.
    pub const REPLY_WAIT: Duration = Duration::from_micros(50);
}

pub mod socket {
    /// Two chunks, so that one's loss is shown by the next and not by TCP's timer.
    pub const WINDOW_MIN: u64 = 16 << 10;
    pub const WINDOW_INITIAL: u64 = 64 << 10;
    /// A stalled socket gets this many times the lane's patience to catch up.
    pub const REPLACED_AFTER: u32 = 4;
}

pub mod transport {
    use std::time::Duration;

    /// A pause of the driver this long was a suspension, in which peers could not be heard.
    pub const SUSPENSION: Duration = Duration::from_millis(100);
}

pub mod opening {
    /// However many peers there are, each keeps enough paths to route around a dead link.
    pub const PATHS_PER_PEER_MIN: usize = 8;
}

pub mod packets {
    /// What a connection may send in one turn of the deficit round robin: a full chunk.
    pub const QUANTUM: i64 = 32 * 1024;
    /// Among this many busy connections, each one's state has left the cache by its next turn. Fetching it costs as much as
    /// sending ten packets, so turns are then longer.
    pub const CROWD: usize = 64;
    pub const CROWDED_QUANTUM: i64 = 3 * QUANTUM;
}

pub mod sharing {
    use std::time::Duration;

    /// A pause this long ends a burst: longer than the gaps between the steps of a collective, and shorter than the
    /// computation of a training iteration.
    pub const BURST_GAP: Duration = Duration::from_millis(10);
}

pub mod turns {
    /// A class that has waited this many turns takes the next, so it keeps about a sixteenth of a busy link.
    pub const WAIT_MAX: u8 = 15;
}
