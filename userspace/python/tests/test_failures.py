"""Every failure is an error on every rank, which says who and what; nothing hangs."""

import inspect
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranks import KILLED, Job, check_usable, failure_of, run, run_programs, seconds


def meet_at_store(name):
    """A barrier that needs no working group."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def ones(size, dtype=torch.float32):
    return torch.ones(size, dtype=dtype)


# What most ranks call, what the last one calls, and what the message must show of each.
DISAGREEMENTS = {
    "size": (lambda: dist.all_reduce(ones(1000)), lambda: dist.all_reduce(ones(1001)), "4000 bytes", "4004 bytes"),
    "algorithm": (
        lambda: dist.all_reduce(ones(3_000_000)),
        lambda: dist.all_reduce(ones(17)),
        "12000000 bytes",
        "68 bytes",
    ),
    "empty": (lambda: dist.all_reduce(ones(777)), lambda: dist.all_reduce(ones(0)), "3108 bytes", " 0 bytes"),
    "type": (lambda: dist.all_reduce(ones(8)), lambda: dist.all_reduce(ones(8, torch.int32)), "f32", "i32"),
    "moved type": (lambda: dist.broadcast(ones(8), 0), lambda: dist.broadcast(ones(8, torch.int32), 0), "f32", "i32"),
    "reduction": (lambda: dist.all_reduce(ones(8)), lambda: dist.all_reduce(ones(8), dist.ReduceOp.MAX), "sum", "max"),
    "order": (lambda: dist.all_reduce(ones(8)), lambda: dist.broadcast(ones(8), 0), "all.reduce", "broadcast"),
    "barrier": (lambda: dist.barrier(), lambda: dist.all_reduce(ones(8)), "barrier", "all.reduce"),
    "root": (lambda: dist.broadcast(ones(8), 0), lambda: dist.broadcast(ones(8), 1), "root 0", "root 1"),
}


@pytest.mark.parametrize("about", DISAGREEMENTS)
def test_ranks_that_disagree_are_all_shown_both_sides(about):
    usual, odd, *sides = DISAGREEMENTS[about]
    for message in run(3, lambda rank: failure_of(odd if rank == 2 else usual)):
        assert all(re.search(side, message) for side in [*sides, "rank 2"]), message


@pytest.mark.parametrize("size", [9, 11])
def test_a_message_of_another_size_than_its_receive_is_an_error(size):
    def body(rank):
        if rank == 0:
            return failure_of(dist.recv, ones(10), 1)
        failure_of(lambda: (dist.send(ones(size), 0), dist.barrier()))

    message = run(2, body)[0]
    assert "40" in message and str(4 * size) in message


@pytest.mark.parametrize("link", ["auto", "udp"])
def test_a_dead_rank_is_named_by_every_other(link):
    def body(rank):
        check_usable()
        meet_at_store("alive")
        if rank == 2:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        receiving = dist.irecv(ones(1), 2)
        queued = [dist.all_reduce(ones(1_000_000), async_op=True) for _ in range(2)]
        with pytest.raises(RuntimeError) as from_future:
            queued[0].get_future().wait()
        return [str(from_future.value), *map(failure_of, [queued[1].wait, receiving.wait, dist.barrier])]

    results = run(4, body, env={"BRAID_LINK": link})
    assert results.pop(2) == KILLED
    assert all(re.search("rank 2 .* is gone", message) for messages in results for message in messages), results


def test_a_rank_that_cannot_take_its_part_tells_the_others():
    def body(rank):
        tensor = ones(5)
        if rank == 1:
            tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError if rank else dist.DistBackendError, match="storage freed"):
            dist.all_reduce(tensor)

    run(2, body)


def test_ddp_raises_the_cause_from_backward():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        meet_at_store("ready")
        if rank == 1:
            dist.group.WORLD.abort()
        else:
            with pytest.raises(RuntimeError, match=r"rank 1.*aborted"):
                model(ones(4)).sum().backward()

    run(2, body)


def start_sleeper():
    def body(rank):
        check_usable()
        if rank == 1:
            time.sleep(61)
        began = time.monotonic()
        check_usable()
        return time.monotonic() - began

    return Job(3, body, env={"BRAID_LINK": "udp"})


@pytest.mark.starts_early(start=start_sleeper)
def test_a_rank_that_saves_a_checkpoint_for_a_minute_is_waited_for(early_job):
    early_job.deadline = time.monotonic() + 200
    waits = early_job.results()
    assert min(waits[0], waits[2]) > 50


@pytest.mark.parametrize("async_op", [False, True])
def test_a_time_out_names_the_ranks_that_never_arrived_and_spares_other_groups(async_op):
    def body(rank):
        group, message = dist.new_group([1, 2, 3, 4], timeout=seconds(5)), None
        dist.barrier()
        if rank in (1, 3):
            message = failure_of(lambda: dist.all_reduce(ones(10), group=group, async_op=async_op).wait())
        check_usable()
        return message

    for message in run(5, body)[1::2]:
        assert "ranks 2, 4 never" in message, message


def test_a_monitored_barrier_names_the_missing_rank():
    def body(rank):
        # Older torch lets only Gloo through `dist.monitored_barrier`.
        barrier = dist.monitored_barrier if torch.__version__ >= "2.16" else dist.group.WORLD.monitored_barrier
        barrier(timeout=seconds(100))
        message = failure_of(barrier, timeout=seconds(3)) if rank != 1 else None
        meet_at_store("done")
        return message

    for message in run(3, body)[::2]:
        assert "rank 1 never" in message, message


def test_a_wait_with_a_time_out_gives_up_and_leaves_the_collective_running():
    def body(rank):
        if rank == 1:
            meet_at_store("late")
        work = dist.all_reduce(tensor := ones(3), async_op=True)
        if rank == 0:
            assert "timed out after 0.2 s" in failure_of(work.wait, seconds(0.2))
            meet_at_store("late")
        return work.wait() and tensor[0].item()

    assert run(2, body) == [2, 2]


def test_a_receive_that_times_out_names_the_sender():
    def body(rank):
        message = failure_of(dist.irecv(ones(1), 1).wait, seconds(0.5)) if rank == 0 else None
        meet_at_store("done")
        return message

    assert "rank 1" in run(2, body)[0]


def test_abort_from_another_thread_ends_the_wait_everywhere_and_a_new_group_works():
    def body(rank):
        group, message = dist.new_group(), None
        meet_at_store("made")
        if rank == 0:
            (timer := threading.Timer(0.5, dist.distributed_c10d._abort_process_group, [group])).start()
        if rank < 2:
            # torch's wrapper looks the group up to log an error, and fails if the abort has removed it by then.
            message = failure_of(inspect.unwrap(dist.all_reduce), ones(1), group=group)
        if rank == 0:
            timer.join()
        check_usable(dist.new_group())
        meet_at_store("done")
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()
        return message

    assert all("aborted" in message for message in run(3, body)[:2])


WAITS = {
    "blocking": lambda model: dist.all_reduce(ones(1)),
    "async": lambda model: dist.all_reduce(ones(1), async_op=True).wait(),
    "receive": lambda model: dist.recv(ones(1), 1),
    "backward": lambda model: model(ones(4)).sum().backward(),
    "joining": lambda model: dist.new_group(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait(wait):
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        if rank == 0:
            # As from a user, who presses it again if the first came before the wait began.
            stop = threading.Event()

            def press():
                while not stop.wait(2):
                    os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=press).start()
            with pytest.raises(KeyboardInterrupt):
                try:
                    WAITS[wait](model)
                finally:
                    stop.set()
        meet_at_store("done")

    run(2, body)


def test_a_signal_handler_that_does_not_raise_leaves_the_collective_running():
    def body(rank):
        def handler(*_):
            meet_at_store("handled")

        if rank == 0:
            signal.signal(signal.SIGINT, handler)
            threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            meet_at_store("handled")
        check_usable()

    run(2, body)


EXIT_WITHOUT_DESTROY = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("braid")
rank, spare, tensor = dist.get_rank(), dist.new_group(), torch.ones(1_000_000)
loader = torch.utils.data.DataLoader(range(6), num_workers=2, multiprocessing_context="fork")
for item in loader:
    dist.all_reduce(item, async_op=True).get_future().then(lambda future: future.value()).wait()

if not (child := os.fork()):
    for call in (lambda: dist.all_reduce(tensor, async_op=True), lambda: dist.isend(tensor, 1 - rank)):
        try:
            call()
        except dist.DistBackendError as error:
            print(error)
    dist.destroy_process_group()
    sys.exit(7)
print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

dist.barrier()
if rank == 0:
    dist.irecv(torch.ones(1), 1, group=spare).get_future()
    dist.barrier(group=spare, async_op=True)
dist.all_reduce(tensor)
print("total", tensor.unique().item())
"""


def test_a_job_survives_forks_and_exits_cleanly_without_destroy():
    for code, output in run_programs(2, ["-c", EXIT_WITHOUT_DESTROY]):
        assert (code, output.count("was forked")) == (0, 2), output
        assert "child 7" in output and "total 2.0" in output and "Traceback" not in output, output


@pytest.mark.parametrize("link", ["auto", "udp"])
def test_a_rank_that_leaves_right_after_its_last_collective_fails_no_other(link):
    def body(rank):
        for turn in range(15):
            group, tensor = dist.new_group(), torch.full((10 ** (turn % 7),), rank)
            dist.broadcast(tensor, 1, group=group)
            assert tensor.unique().item() == 1
            if turn % 2 and rank < 2:
                dist.send(tensor, 0, group=group) if rank else dist.recv(tensor, 1, group=group)
            dist.destroy_process_group(group)

    run(3, body, env={"BRAID_LINK": link})
