"""A collective that a callback or a thread starts meets the same one on every rank, or fails."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.futures import Future, collect_all
from torch.nn.parallel import DistributedDataParallel

from ranks import check_usable, failure_of, run, seconds


def full(value):
    return torch.full((1000,), float(value))


def start(tensor, group=None, **how):
    return dist.all_reduce(tensor, group=group, async_op=True, **how)


def store():
    return dist.distributed_c10d._get_default_store()


def skewed(rank, name, attach, is_first, parents=None, group=None):
    """Calls `attach(future, callback)` while the future is pending on rank 0, and when it is done on rank 1.

    Returns the sums of a call that comes after the parent, and of the callback's; or an error in place of each."""
    tensors, works, ran = [full(10), full(1000)], {}, threading.Event()

    def call(which):
        try:
            works[which] = start(tensors[which], group)
        except dist.DistBackendError as error:
            works[which] = error

    def outcome(which):
        if isinstance(works[which], Exception):
            return str(works[which])
        try:
            return works[which].wait() and tensors[which][0].item()
        except dist.DistBackendError as error:
            return str(error)

    if rank == 1:
        store().wait([name])
    parent = (parents or (lambda: start(full(1)).get_future()))()
    if not is_first:
        call(0)
    if rank == 1:
        parent.wait()
    attach(parent, lambda _: (call(1), ran.set()))
    if is_first:
        call(0)
    store().set(name, "")
    assert ran.wait(100)
    return [outcome(0), outcome(1)]


WAYS = {
    "then": lambda future, callback: future.then(callback),
    "add_done_callback": lambda future, callback: future.add_done_callback(callback),
    "chain": lambda future, callback: future.then(lambda _: None).then(lambda _: None).then(callback),
    "collect_all": lambda future, callback: collect_all([future, future.then(lambda _: None)]).then(callback),
    "nested": lambda future, callback: future.then(lambda _: start(full(5)).get_future().then(callback)),
    "nested on its own future": lambda future, callback: future.then(lambda done: done.add_done_callback(callback)),
}


@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
def test_a_callbacks_collective_has_one_place_however_it_was_attached(is_first):
    def body(rank):
        other = dist.new_group()
        parents = {
            "same group": None,
            "another group": lambda: start(full(1), other).get_future(),
            "two groups": lambda: collect_all([start(full(1), each).get_future() for each in (None, other)]),
            "message": lambda: (dist.isend(full(1), 0) if rank else dist.irecv(full(0), 1)).get_future(),
        }
        for kind, parent in parents.items():
            for way, attach in WAYS.items():
                assert skewed(rank, kind + way, attach, is_first, parent) == [20, 2000], (kind, way)

    run(2, body)


def test_the_place_is_the_moment_of_attaching():
    def body(rank):
        if rank == 1:
            store().wait(["attached"])
        parent, tensor = start(full(1)), full(rank + 1)
        start(tensor)
        if rank == 1:
            parent.wait()
        parent.get_future().then(lambda _: start(tensor, op=dist.ReduceOp.PRODUCT))
        last = start(tensor)
        store().set("attached", "")
        return last.wait() and tensor[0].item()

    assert run(2, body) == [(1 + 2) ** 2 * 2] * 2


def play(seed, rank, groups):
    """A random program, which is the same on every rank but for its pauses and some callbacks that only look."""
    pace, futures, sums, callbacks = random.Random(f"{seed} {rank}"), [], [], []

    def reduce(dice):
        value = dice.randrange(1 << 20)
        sums.append((tensor := full(value), value))
        if work := dist.all_reduce(tensor, group=dice.choice(groups), async_op=dice.random() < 0.85):
            return [work.get_future()]
        return []

    def attach(dice, known, depth):
        own_dice, older = random.Random(dice.random()), list(known)
        parent = collect_all(dice.choices(known, k=2)) if dice.random() < 0.3 else dice.choice(known)
        callbacks.append(ended := Future())

        def callback(_):
            try:
                for _ in range(own_dice.randrange(4)):
                    step(own_dice, older, depth + 1)
            except BaseException as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        return [parent.then(callback)] if dice.random() < 0.7 else parent.add_done_callback(callback) or []

    def step(dice, known, depth):
        time.sleep(pace.choice([0, 0, 0, 0.001, 0.004]))
        if known and not depth and pace.random() < 0.2:
            pace.choice(known).then(lambda _: None) if pace.random() < 0.5 else pace.choice(known).wait()
        known += attach(dice, known, depth) if known and depth < 3 and dice.random() < 0.45 else reduce(dice)
        if depth and known and dice.random() < 0.3:
            known[-1].wait()

    dice = random.Random(seed)
    for _ in range(14):
        step(dice, futures, 0)
    for future in futures:
        future.wait()
    # The list grows until the last has ended.
    for future in callbacks:
        future.wait()
    assert all(torch.equal(tensor, full(value * dist.get_world_size())) for tensor, value in sums), seed
    return len(sums)


def test_random_programs_get_the_right_sums_on_ranks_that_keep_different_paces():
    def body(rank):
        groups = [dist.new_group(timeout=seconds(60)) for _ in range(3)]
        return [play(seed, rank, groups[: 1 + seed % 3]) for seed in range(60)]

    counts = run(3, body)
    assert counts == [counts[0]] * 3 and sum(counts[0]) > 600


def test_a_callback_holds_up_no_other_group_and_has_run_when_its_work_was_waited_for():
    def body(rank):
        other, seen = dist.new_group(timeout=seconds(60)), []
        if rank == 1:
            check_usable(other)
        work = start(full(1))
        work.get_future().then(lambda _: time.sleep(0.1)).add_done_callback(seen.append)
        if rank == 0:
            check_usable(other)
        return work.wait() and len(seen)

    assert run(2, body) == [1, 1]


def test_a_callback_that_was_attached_before_the_groups_end_comes_before_it():
    def body(rank):
        group, tensor = dist.new_group(), full(1)
        time.sleep(0.3 * rank)
        start(full(1), group).get_future().then(lambda _: group.allreduce([tensor]))
        dist.destroy_process_group(group)
        return tensor[0].item()

    assert run(2, body) == [2, 2]


def test_a_failure_reaches_callbacks_and_ends_the_group_for_those_of_other_groups_too():
    def body(rank):
        other = dist.new_group()
        child = start(full(1)).get_future().then(lambda _: dist.all_reduce(torch.ones(1 + rank), group=other))
        with pytest.raises(RuntimeError, match="of 8 bytes"):
            child.wait()
        assert "of 8 bytes" in failure_of(dist.barrier, other)
        with pytest.raises(RuntimeError, match="of 8 bytes"):
            start(full(1), other).get_future().then(lambda done: done.value()).wait()
        check_usable()

    run(2, body)


def promised():
    """A future of the program's own, which a collective completes."""
    promise = Future()
    start(full(1)).get_future().then(lambda _: promise.set_result(None))
    return promise


def out_of_sight(future, callback):
    """As C++ does."""
    torch._C.Future.then.__wrapped__(future, callback)


@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
def test_a_callback_on_a_future_of_the_programs_own_is_right(is_first):
    assert run(2, lambda rank: skewed(rank, "attached", WAYS["then"], is_first, promised)) == [[20, 2000]] * 2


@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
def test_a_callback_that_braid_cannot_see_is_an_error_where_it_runs_at_once_on_only_some_ranks(is_first):
    for outcomes in run(2, lambda rank: skewed(rank, "attached", out_of_sight, is_first)):
        assert any("outside any callback" in str(each) for each in outcomes), outcomes


def test_callbacks_on_other_futures_that_run_in_different_orders_are_an_error():
    def body(rank):
        promises = [Future(), Future()]
        children = [each.then(lambda done: dist.all_reduce(full(done.value()))) for each in promises]
        for value in rank, 1 - rank:
            promises[value].set_result(value)
        for child in children:
            with pytest.raises(RuntimeError, match=r"from callback .* but .* from callback"):
                child.wait()

    run(2, body)


def test_ranks_that_attach_at_different_points_get_the_right_sums():
    assert run(2, lambda rank: skewed(rank, "attached", WAYS["then"], is_first=rank == 0)) == [[20, 2000]] * 2


def test_ranks_that_attach_to_different_calls_get_an_error():
    def body(rank):
        parents = [start(full(1)) for _ in range(2)]
        with pytest.raises(RuntimeError, match="same points"):
            parents[rank].get_future().then(lambda _: start(full(1))).wait()

    run(2, body)


def test_a_callback_that_races_a_later_collective_for_its_tensor_gets_an_error():
    def body(rank):
        if rank == 1:
            store().wait(["started"])
        parent, tensor = start(full(1)), full(1)
        if rank == 1:
            return store().wait(["failed"])
        child = parent.get_future().then(lambda _: start(tensor))
        start(tensor)
        store().set("started", "")
        with pytest.raises(RuntimeError, match="shares a tensor"):
            child.wait()
        store().set("failed", "")

    run(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_threads_that_race_with_tensors_of_one_shape_get_an_error(async_op):
    def body(rank):
        both_began, first_has_called = threading.Barrier(2), threading.Event()

        def reduce(which):
            both_began.wait()
            if which != rank % 2:
                first_has_called.wait()
            try:
                return failure_of(lambda: dist.all_reduce(full(which), async_op=async_op).wait())
            finally:
                first_has_called.set()

        with ThreadPoolExecutor(2, "racer") as pool:
            return list(pool.map(reduce, range(2)))

    for messages in run(3, body):
        assert all("different threads" in message for message in messages), messages


def test_ranks_may_take_turns_on_whichever_threads_they_like():
    def body(rank):
        with ThreadPoolExecutor(2, "turns") as pool:
            list(pool.map(threading.Barrier(2).wait, [None] * 2))
            for turn in range(12):
                # Until the last task's thread is idle again.
                time.sleep(0.02)
                check_usable() if turn % 4 == rank else pool.submit(check_usable).result()

    run(2, body)


@pytest.mark.parametrize("hook", ["PowerSGD", "built-in"])
def test_ddps_hooks_give_skewed_ranks_the_same_gradients_in_many_buckets(hook):
    def gradients(rank, pause):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(6)))
        model, pace = DistributedDataParallel(layers, bucket_cap_mb=0.004), random.Random(rank)
        if hook == "PowerSGD":
            model.register_comm_hook(
                powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
            )
        else:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        for weight in layers.parameters():
            weight.register_hook(lambda _: time.sleep(pause * pace.random()))
        for step in range(5):
            model.zero_grad()
            model(torch.arange(32.0) * (rank + step)).sum().backward()
        return [weight.grad.tolist() for weight in layers.parameters()]

    results = run(2, lambda rank: [gradients(rank, pause) for pause in (0, 0.01)])
    assert results == [[results[0][0]] * 2] * 2
