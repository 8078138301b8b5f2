//! The default controller's law for a long route, where the pipe holds far more than any queue does.
//!
//! The window is the pipe and a small queue, as in FAST TCP, and it is paced over the round trip, so that a burst after
//! silence starts at the rate that the last one found. Routes differ in length and hosts pause, but both only add delay, so
//! the queue is read from the least round trip of each short block of samples. The first overshoot ends at the rate of the
//! acknowledgements, and loss takes from the window just what did not fit.
//!
//! Flows share a link as they share its queue. So at each drain a lane takes all of its own bytes out, sees what other traffic
//! keeps there, and then claims a share of that.

mod background;
mod measures;

use std::time::Duration;

use self::background::Background;
use self::measures::{Block, Recent, ReturnQueue, Round, Tally};
use super::floor::Floor;
use super::pacer::Pacer;
use super::{Controller, Feedback, Instant, Lane, Loss, Permit, window};
use crate::Class;
use crate::lane::Confirmation;
use crate::tuning::long_haul::{
    BAND, BLOCK_SAMPLES, BLOCKS_A_ROUND_TRIP, BLOCKS_MIN, CHUNK_PACKETS, CHUNK_SECONDS, CLAIMED, CROWDED_CHUNK_PACKETS,
    CROWDED_LOSS, DRAIN_ROUND_TRIPS, DRAINED, GAIN_DOWN, GAIN_UP, HEAVY_LOSS, KEPT, LOSS_PACKETS, OWN_BESIDE_OTHERS,
    QUEUE_MIN, QUEUE_SCALE, START_GROWTH, START_LIMIT, STEP_GROWTH, STEP_KEPT, STEP_SHARE_MIN, TOLERANCE,
};
use crate::tuning::swift::PACING_SLACK;

#[derive(Debug)]
pub(super) struct LongHaul {
    window: f64,
    /// The window at the last sign of a full pipe. There is none during the start.
    full_at: Option<f64>,
    /// Of the blocks that met a queue, in bytes a second. That is what the link gives this lane.
    rates: Recent,
    round_trips: Recent,
    /// The typical round trip but for the queue, which the window is spread over.
    round_trip: Duration,
    /// Of [`GAIN_UP`]. Where the target does not fit in the queue, each whole step towards it would overflow.
    step_share: f64,
    /// The last round's, in seconds.
    queue: f64,
    return_queue: ReturnQueue,
    background: Background,
    /// The most that the start may reach, by the rate of the last block.
    start_limit: f64,
    moved: Instant,
    /// A loss may be found rounds after it, and counts unless the window has since been cut for loss.
    cut: Instant,
    /// When data last had to wait.
    held: Instant,
    /// In seconds. A queue that has held twice as much cannot be overflowing, so loss beside it is a bad cable's.
    longest_queue: f64,
    block: Option<Block>,
    round: Round,
    floor: Floor,
    confirmation: Confirmation,
    pacer: Pacer,
}

impl LongHaul {
    pub fn new(lane: &Lane) -> Self {
        let (moved, cut, held, block, round, confirmation, pacer) = Default::default();
        let (window, round_trip, floor) = (window::INITIAL, lane.min_rtt, Floor::every(DRAIN_ROUND_TRIPS));
        Self {
            window,
            full_at: None,
            start_limit: window::MAX,
            round_trip,
            step_share: 1.0,
            queue: 0.0,
            return_queue: ReturnQueue::default(),
            background: Background::default(),
            moved,
            cut,
            held,
            longest_queue: 0.0,
            block,
            round,
            floor,
            confirmation,
            rates: Recent::default(),
            round_trips: Recent::default(),
            pacer,
        }
    }

    fn rate(&self) -> f64 {
        self.window / (self.round_trip.as_secs_f64() + self.queue)
    }

    /// The seconds of queue that the last drain left. A route that has grown longer looks the same.
    fn others(&self, lane: &Lane) -> f64 {
        self.floor.rtt.min(lane.smoothed_rtt).saturating_sub(lane.min_rtt).as_secs_f64()
    }

    /// The bytes to keep queued. They grow slower than the window, so that lanes converge, and shares follow them.
    fn target(&self, lane: &Lane) -> f64 {
        let weight = match lane.class {
            Class::Background => 0.125,
            Class::Low => 0.375,
            Class::Normal => 1.0,
            Class::High => 2.0,
        };
        let own = (QUEUE_SCALE * self.window).sqrt().max(QUEUE_MIN).min(lane.peer_buffer as f64 / 2.0);
        let own = weight * own / f64::from(lane.senders);
        own.max(OWN_BESIDE_OTHERS * own + (1.0 + weight * CLAIMED) * self.rate() * self.others(lane))
    }

    fn move_to(&mut self, window: f64, is_full: bool, lane: &Lane) {
        self.window = window.clamp(lane.packet as f64, window::MAX);
        self.full_at = if is_full { Some(self.window) } else { self.full_at };
        (self.moved, self.block) = (lane.now, None);
        self.round = Round { has_rested: lane.in_flight == 0, ..Round::default() };
    }

    fn end_block(&mut self, block: Block, lane: &Lane) {
        let queue = block.least.saturating_sub(lane.min_rtt).as_secs_f64();
        let rate = block.tally.acked / (lane.now - block.began).as_secs_f64();
        let unqueued = (block.sum / block.samples).saturating_sub(Duration::from_secs_f64(queue));
        self.round_trips.push(unqueued.max(lane.min_rtt).as_secs_f64());
        self.round_trip = self.round_trips.median().map_or(self.round_trip, Duration::from_secs_f64);
        let (target, overflowed) = (self.target(lane), self.background.is_heavy(block.tally, lane));
        let is_queued = queue * rate > target / 2.0 || overflowed;
        if is_queued && self.held + lane.smoothed_rtt >= lane.now {
            self.rates.push(rate);
        }
        self.start_limit = window::INITIAL + START_LIMIT * rate * self.round_trip.as_secs_f64();
        self.round.queues.extend(self.full_at.map(|_| queue));
        let Some((last_queue, last_rate)) = self.round.last.replace((queue, rate)) else { return };
        let queue = queue.min(last_queue);
        // The loss of a burst's tail is found by a timer, which makes its block long and empty.
        let rate = if overflowed { rate.max(last_rate) } else { rate.midpoint(last_rate) };
        if self.full_at.is_none() && (overflowed || queue * rate > target) {
            // The link has been full for these blocks, so their rate is its own.
            let pipe = rate * self.round_trip.as_secs_f64();
            (self.cut, self.longest_queue) = (lane.now, queue);
            self.move_to(pipe.clamp(self.window / 16.0, self.window), true, lane);
        }
    }

    fn end_round(&mut self, full_at: f64, lane: &Lane) {
        let Round { tally, queues, .. } = &mut self.round;
        queues.sort_unstable_by(f64::total_cmp);
        let (tally, queue) = (*tally, queues.get(queues.len() / 2).copied().unwrap_or(0.0));
        (self.queue, self.longest_queue) = (queue, self.longest_queue.max(queue));
        let (window, target, queued) = (self.window, self.target(lane), self.rate() * queue);
        let was_held = self.round.first.is_some_and(|first| self.held >= first);
        let is_near = 2.0 * queue >= self.longest_queue && queued > LOSS_PACKETS * lane.packet as f64;
        let overflowed = self.background.is_exceeded(tally, if is_near { TOLERANCE } else { HEAVY_LOSS }, window, lane);
        // A host's pause looks like a queue and can overflow one, but leaves the typical rate as it was.
        let pipe = self.rates.median().map(|rate| rate * self.round_trip.as_secs_f64());
        let (least, most) = pipe.map_or((window / 2.0, 2.0 * window), |pipe| (pipe / BAND, pipe * BAND + 2.0 * target));
        let factor = if overflowed && is_near { STEP_KEPT } else { STEP_GROWTH };
        self.step_share = (self.step_share * factor).clamp(STEP_SHARE_MIN, 1.0);
        if !was_held {
            self.move_to(window, false, lane);
        } else if overflowed {
            self.cut = lane.now;
            let through = window * (KEPT - tally.share() + self.background.share);
            self.move_to(through.clamp(least.min(KEPT * window), most), true, lane);
        } else if queued < target / 4.0 {
            // The distance from the last limit doubles, so an overshoot is small where that limit still holds.
            let step = (window - full_at).max((target - queued) / 2.0).min(window);
            if window > most {
                self.rates = Recent::default();
            }
            self.move_to((window + step).max(least), false, lane);
        } else {
            let step = (target - queued) * if queued > target { GAIN_DOWN } else { self.step_share * GAIN_UP };
            self.move_to((window + step).clamp(least.min(window), most.max(window * KEPT)), true, lane);
        }
    }
}

impl Controller for LongHaul {
    fn permit(&mut self, lane: &Lane) -> Permit {
        let (mut window, target, packet) = (self.window, self.target(lane), lane.packet as f64);
        if self.floor.is_draining(lane) && self.full_at.is_some() {
            let pipe = self.round_trip - DRAINED.min(self.round_trip / 8);
            window = (self.rate() * pipe.as_secs_f64()).max(2.0 * packet);
        }
        let rate = window / self.round_trip.as_secs_f64();
        // A queue that others keep overflowing has room for only the head of a burst.
        let (slack, packets) = match self.background.share > CROWDED_LOSS {
            true => (PACING_SLACK, CROWDED_CHUNK_PACKETS),
            false => (Duration::from_secs_f64(target / 2.0 / rate).min(self.round_trip), CHUNK_PACKETS),
        };
        let wait = match lane.in_flight as f64 >= window + self.rate() * self.return_queue.allowed().as_secs_f64() {
            true => Some(Permit::Blocked),
            false => self.pacer.delay(lane, Some(rate), slack).map(Permit::At),
        };
        self.held = wait.map_or(self.held, |_| lane.now);
        let chunk = (rate * CHUNK_SECONDS).max(packets * packet).min(window / f64::from(2 * BLOCK_SAMPLES));
        wait.unwrap_or(Permit::Send(chunk.min(window::CHUNK_LONGEST) as u64))
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        let since =
            if self.full_at.is_some() { self.moved.max(self.floor.drained + self.round_trip) } else { self.moved };
        let bytes =
            |losses: &[Loss]| losses.iter().filter(|it| it.sent >= self.cut).map(|it| it.bytes as f64).sum::<f64>();
        let acked = if feedback.newest_acked >= self.cut { feedback.acked as f64 } else { 0.0 };
        let lost = bytes(&feedback.losses) - bytes(&feedback.recovered);
        for tally in self.block.iter_mut().map(|block| &mut block.tally).chain([&mut self.round.tally]) {
            *tally = Tally { acked: tally.acked + acked, lost: tally.lost + lost };
        }
        self.round.fresh += if feedback.newest_acked >= since { acked } else { 0.0 };
        for sample in &feedback.samples {
            let delay = sample.delay();
            self.floor.observe(self.confirmation.of(lane.now, delay));
            self.return_queue.push(sample.queued_back);
            if sample.data && sample.sent >= since {
                let block = self.block.get_or_insert(Block {
                    began: lane.now,
                    samples: 0,
                    least: delay,
                    sum: Duration::ZERO,
                    tally: Tally::default(),
                });
                (block.samples, block.least) = (block.samples + 1, block.least.min(delay));
                block.sum += sample.rtt.saturating_sub(self.return_queue.allowed());
                self.round.first.get_or_insert(sample.sent);
            }
        }
        if self.full_at.is_none() && self.held >= feedback.newest_acked {
            // A burst that is over in a round trip grows it too, as long as it lasts long enough to show a queue.
            let growth = if lane.backlog > 0 { START_GROWTH } else { f64::from(self.round.last.is_some()) };
            self.window = (self.window + growth * acked).min(self.start_limit.clamp(self.window, window::MAX));
        }
        // A window of a few packets has no more samples than that in a round trip.
        let enough = BLOCK_SAMPLES.min((self.window / lane.packet as f64) as u32);
        let is_whole =
            |block: &mut Block| block.samples >= enough && lane.now - block.began >= lane.min_rtt / BLOCKS_A_ROUND_TRIP;
        self.block.take_if(is_whole).into_iter().for_each(|block| self.end_block(block, lane));

        let is_idle = lane.in_flight + lane.backlog == 0;
        let (Round { tally, fresh, has_rested, .. }, has_queue) = (&self.round, self.round.queues.len() >= BLOCKS_MIN);
        let is_over = has_queue && (*fresh >= self.window || (is_idle && *has_rested));
        let is_cut_short = (has_queue || is_idle) && self.background.is_heavy(*tally, lane);
        if let Some(full_at) = self.full_at.filter(|_| is_over || is_cut_short) {
            self.end_round(full_at, lane);
        } else if is_idle {
            (self.block, self.round.last, self.round.has_rested) = (None, None, true);
        }
    }
}
