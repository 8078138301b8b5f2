"""A group's collectives run together, and may be started from anywhere."""

import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from ranks import check_usable, run


def store():
    return dist.distributed_c10d._get_default_store()


def start(tensor, **how):
    return dist.all_reduce(tensor, async_op=True, **how)


def test_a_small_collective_ends_before_a_large_one_that_has_a_callback(lab):
    def body(rank):
        large, small, order = torch.ones(2 << 20), torch.ones(16), []
        works = {"large": start(large), "small": start(small)}
        for name, work in works.items():
            work.get_future().then(lambda _, name=name: order.append(name))
        assert works["small"].wait() and small.unique().item() == 4 and not works["large"].is_completed()
        assert works["large"].wait() and large.unique().item() == 4
        return order

    # The large one needs over a second of the wire.
    assert run(4, body, lab=lab("up", "--mbit", 20)) == [["small", "large"]] * 4


def test_collectives_that_share_memory_keep_their_order_and_a_barrier_follows_all():
    def body(rank):
        dice, pace = random.Random(1), random.Random(rank)
        pool = torch.arange(6 * 40_000).view(6, -1) % 97
        expected = pool.clone()
        for _ in range(400):
            row, other, count = *dice.sample(range(6), 2), dice.choice([3, 600, 39_000])
            own, source = (row, slice(0, count, dice.choice([1, 1, 1, 3]))), (other, slice(0, count // 3))
            if dice.random() < 0.7:
                work = start(pool[own])
                expected[own] *= 3
            else:
                outputs = list(pool[row, :count].chunk(3))
                work = dist.all_gather(outputs, pool[source], async_op=True)
                expected[row, :count] = expected[source].repeat(3)
            if pace.random() < 0.1:
                work.wait()
        dist.barrier()
        assert torch.equal(pool, expected)

    run(3, body)


def test_a_signal_handler_saves_a_checkpoint_while_the_steps_collective_is_waited_for():
    def body(rank):
        saved, gradients = [], torch.ones(500_000)

        def save(*_):
            saved.extend([None] * 2)
            store().set("in the handler", "")
            dist.all_gather_object(saved, {"rank": rank})
            dist.barrier()

        signal.signal(signal.SIGUSR1, save)
        if rank == 0:
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        else:
            store().wait(["in the handler"])
        dist.all_reduce(gradients)
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        return saved, gradients.unique().item()

    assert run(2, body) == [([{"rank": 0}, {"rank": 1}], 2)] * 2


def test_a_handler_with_a_group_of_its_own_may_come_at_any_moment():
    def body(rank):
        own, pace, sums, works = dist.new_group(), random.Random(rank), [], []

        def handler(*_):
            # The work that the program may be in the middle of finishing.
            for work in works[-1:]:
                work.is_completed() and work.wait()
            dist.all_reduce(strided := torch.full((4, 2), 1000 + len(sums))[:, 0], group=own)
            sums.append(strided[0].item())
            if len(sums) < 60:
                signal.setitimer(signal.ITIMER_REAL, 0.003 * pace.random() + 1e-5)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            works.append(start(flags := torch.tensor([1, len(sums) == 60])))
            works[-1].get_future()
            check_usable()
            assert works[-1].wait() and flags[0] == 3
            if flags[1] == 3:
                return sums

    assert run(3, body) == [[3 * (1000 + turn) for turn in range(60)]] * 3


def test_a_handler_that_interrupts_a_callback_is_not_taken_for_it():
    def body(rank):
        own = dist.new_group()
        signal.signal(signal.SIGUSR1, lambda *_: check_usable(own))
        (work := start(torch.ones(1))).wait()
        work.get_future().then(lambda _: rank == 0 and signal.raise_signal(signal.SIGUSR1)).wait()
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)

    run(2, body)


def test_a_tensor_is_let_go_once_its_collective_has_ended():
    def body(rank):
        storage = torch.multiprocessing.reductions.StorageWeakRef((tensor := torch.ones(1 << 20)).untyped_storage())
        start(tensor).wait()
        del tensor
        for _ in range(1000):
            if storage.expired():
                return True
            time.sleep(0.01)

    assert run(2, body) == [True] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_sum_among_eight_ranks_has_the_error_of_one_rounding(dtype):
    def body(rank):
        torch.use_deterministic_algorithms(True)
        for count in 1000, 20_000, 800_000:
            every = torch.randn(8, count, generator=torch.Generator().manual_seed(count)).to(dtype)
            exact, total, share = every.double().sum(0), every[rank].clone(), every.new_empty(count // 8)
            dist.reduce_scatter(share, list(every[rank].chunk(8)))
            dist.all_reduce(total)
            for got, wanted in (total, exact), (share, exact.chunk(8)[rank]):
                assert (got - wanted).norm() < 1.01 * (wanted.to(dtype) - wanted).norm(), count

    run(8, body)
