//! Every schedule, for every world to 64.

mod simulation;

use braid::EAGER_MAX;

use self::simulation::{Memory, Runs, Value, simulate};
use super::span::{CUT, LAP};
use super::*;
use crate::model::algorithms;
use crate::signature::Kind;

/// One collective among the ranks of a layout.
struct Case {
    layout: Layout,
    algorithm: Algorithm,
    len: usize,
}

/// Ranks are shuffled into clusters of unequal sizes. Small worlds also get buffers of several segments and laps.
fn cases(collective: Kind) -> impl Iterator<Item = Case> {
    let in_world = move |world: usize| {
        let mut random = fastrand::Rng::with_seed(world as u64);
        let mut ranks: Vec<_> = (0..world).map(Rank).collect();
        random.shuffle(&mut ranks);
        let shuffled = Layout::new(ranks.chunk_by(|_, _| random.usize(..4) > 0).map(<[_]>::to_vec).collect());
        let mut shapes = vec![(Layout::in_rank_order(world), 12), (shuffled.clone(), world * 200 + 4)];
        shapes.push((shuffled.clone().apart(std::time::Duration::from_millis(60)), world * 200 + 4));
        shapes.extend((world <= 7).then(|| [(shuffled.clone(), 0), (shuffled, 2 * LAP + 68)]).into_iter().flatten());
        let of = move |&algorithm| shapes.clone().into_iter().map(move |(layout, len)| Case { layout, algorithm, len });
        algorithms(collective).iter().flat_map(of)
    };
    (1..=64).flat_map(in_world)
}

impl Case {
    fn world(&self) -> usize {
        self.layout.order.len()
    }

    fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.world()).map(Rank)
    }

    /// Uneven, and some empty.
    fn block_lens(&self) -> Vec<usize> {
        (0..self.world()).map(|rank| self.len * ((rank + 2) % 4) / 2).collect()
    }

    /// `given` lists a rank's buffers that hold its data: which, how long, and as which of its blocks.
    fn run(
        &self,
        seed: u64,
        task: impl Fn(Rank) -> Task,
        given: impl Fn(Rank) -> Vec<(Buffer, usize, usize)>,
    ) -> Vec<Memory> {
        let plan = |rank| Plan::new(build(&task(rank), self.algorithm, &self.layout, rank));
        let memory = |rank| {
            let mut memory = Memory::default();
            given(rank)
                .into_iter()
                .for_each(|(at, len, block)| memory.write(at, 0, vec![(len, Value::of(rank, block))]));
            memory
        };
        let mut memories: Vec<_> = self.ranks().map(memory).collect();
        simulate(&self.ranks().map(plan).collect::<Vec<_>>(), &mut memories, seed);
        memories
    }

    /// Runs a task on one buffer for each rank, and returns what they hold after.
    fn run_in_place(&self, seed: u64, task: Task, len: usize) -> Vec<Runs> {
        let memories = self.run(seed, |_| task.clone(), |_| vec![(Buffer::Output(0), len, 0)]);
        memories.iter().map(|memory| output(memory, 0, len)).collect()
    }

    fn assert_whole_sum(&self, runs: &Runs, block: usize) {
        let mut offset = 0;
        for (len, value) in runs {
            let everyone = u64::MAX >> (64 - self.world());
            assert_eq!((value.ranks, value.block, value.offset), (everyone, block, offset), "{}", self.algorithm);
            offset += len;
        }
    }
}

fn output(memory: &Memory, index: usize, len: usize) -> Runs {
    memory.read(Span::whole(Buffer::Output(index), len))
}

fn untouched(rank: Rank, block: usize, len: usize) -> Runs {
    (len > 0).then(|| (len, Value::of(rank, block))).into_iter().collect()
}

#[test]
fn all_reduce_gives_every_rank_the_same_whole_sum_whatever_the_order_of_arrival() {
    for case in cases(Kind::AllReduce) {
        let len = if case.len > LAP { case.len * case.world() } else { case.len };
        let sums = [1, 2].map(|seed| case.run_in_place(seed, Task::AllReduce { len }, len)).concat();
        case.assert_whole_sum(&sums[0], 0);
        assert!(sums.iter().all(|sum| *sum == sums[0]), "{} among {} sums in two orders", case.algorithm, case.world());
    }
}

#[test]
fn reduce_gives_the_root_the_whole_sum_and_changes_no_other_rank() {
    for case in cases(Kind::Reduce) {
        for (root, len) in [(Rank(0), case.len), (Rank(case.world() * 2 / 3), case.len)] {
            let buffers = case.run_in_place(1, Task::Reduce { len, root }, len);
            case.assert_whole_sum(&buffers[root.0], 0);
            assert!(case.ranks().all(|rank| rank == root || buffers[rank.0] == untouched(rank, 0, len)));
        }
    }
}

#[test]
fn broadcast_gives_every_rank_the_roots_buffer() {
    for case in cases(Kind::Broadcast) {
        for (root, len) in [(Rank(0), case.len), (Rank(case.world() * 2 / 3), case.len)] {
            assert_eq!(
                case.run_in_place(1, Task::Broadcast { len, root }, len),
                vec![untouched(root, 0, len); case.world()]
            );
        }
    }
}

#[test]
fn all_gather_puts_each_ranks_block_in_its_place() {
    for case in cases(Kind::AllGather) {
        let lens = case.block_lens();
        let own_block = |Rank(rank)| vec![(Buffer::Output(rank), lens[rank], 0)];
        for memory in case.run(1, |_| Task::AllGather { lens: lens.clone() }, own_block) {
            assert!(case.ranks().all(|from| output(&memory, from.0, lens[from.0]) == untouched(from, 0, lens[from.0])));
        }
    }
}

#[test]
fn reduce_scatter_gives_each_rank_the_whole_sum_of_its_block_in_place_or_not() {
    for case in cases(Kind::ReduceScatter) {
        let (lens, in_place) = (case.block_lens(), |rank: Rank| rank.0 % 3 == 1);
        let home =
            |rank, block| if in_place(rank) && block == rank.0 { Buffer::Output(0) } else { Buffer::Input(block) };
        let blocks = |rank| (0..case.world()).map(|block| (home(rank, block), lens[block], block)).collect();
        let memories = case.run(1, |rank| Task::ReduceScatter { lens: lens.clone(), in_place: in_place(rank) }, blocks);
        (0..case.world()).for_each(|rank| case.assert_whole_sum(&output(&memories[rank], 0, lens[rank]), rank));
    }
}

#[test]
fn an_exchange_transposes_uneven_blocks() {
    for case in cases(Kind::AllToAll).filter(|case| case.len != 12) {
        let len = |from: Rank, to: Rank| case.len * ((from.0 + 2 * to.0) % 3);
        let task = |rank| Task::Exchange {
            sends: case.ranks().map(|to| Some(len(rank, to))).collect(),
            receives: case.ranks().map(|from| Some(len(from, rank))).collect(),
        };
        let blocks = |rank| case.ranks().map(|to| (Buffer::Input(to.0), len(rank, to), to.0)).collect();
        for (to, memory) in case.ranks().zip(case.run(1, task, blocks)) {
            assert!(
                case.ranks().all(|from| output(&memory, from.0, len(from, to)) == untouched(from, to.0, len(from, to)))
            );
        }
    }
}

#[test]
fn segments_are_aligned_and_above_the_eager_limit_when_the_span_is() {
    for len in (EAGER_MAX + 2 * CUT..9 * SEGMENT).step_by(1_004) {
        for segment in Span::whole(Buffer::Scratch, len).segments() {
            assert!((EAGER_MAX + 1..=2 * SEGMENT).contains(&segment.len) && segment.start % CUT == 0, "{segment:?}");
        }
    }
}

/// The bytes that go from even ranks to odd ones, and in all, in a 4 MiB all-reduce of ranks on alternate leaves.
fn traffic(algorithm: Algorithm) -> (usize, usize) {
    let layout = Layout::new(vec![vec![Rank(0), Rank(2)], vec![Rank(1), Rank(3)]]);
    let (mut across, mut all) = (0, 0);
    for rank in 0..4 {
        for step in build(&Task::AllReduce { len: 4 << 20 }, algorithm, &layout, Rank(rank)) {
            let Action::Send(Rank(peer)) = step.action else { continue };
            all += step.span.len;
            across += if (rank % 2, peer % 2) == (0, 1) { step.span.len } else { 0 };
        }
    }
    (across, all)
}

#[test]
fn schedules_meet_the_bandwidth_bound_and_spare_the_spines() {
    assert_eq!(traffic(Algorithm::Ring), (6 << 20, 24 << 20));
    assert_eq!(traffic(Algorithm::Direct), (8 << 20, 24 << 20));
    assert_eq!(traffic(Algorithm::HalvingDoubling), (4 << 20, 24 << 20));
    assert_eq!(traffic(Algorithm::Hierarchical), (4 << 20, 24 << 20));
}

#[test]
fn a_rings_scratch_memory_does_not_grow_with_the_buffer() {
    let layout = Layout::in_rank_order(8);
    for task in
        [Task::ReduceScatter { lens: vec![1 << 28; 8], in_place: false }, Task::Reduce { len: 3 << 30, root: Rank(0) }]
    {
        assert!(Plan::new(build(&task, Algorithm::Ring, &layout, Rank(3))).scratch_len <= 3 * LAP);
    }
}
