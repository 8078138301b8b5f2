"""The order on CUDA streams, on the stand-in driver. Its streams run late, and a wait for one stalls the driver."""

import os
import signal
import subprocess
import threading
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from ranks import ROOT, all_gather_single, failure_of, reduce_scatter_single, run, seconds
from stand_in import Gpu

COUNT = 50_000


@pytest.fixture(scope="module")
def on_gpus(tmp_path_factory):
    subprocess.run([ROOT / "tests/gpu/stand-in", directory := tmp_path_factory.mktemp("driver")], check=True)
    env = {"STAND_IN_CUDA_UNIFIED": "1", "STAND_IN_CUDA_EXCLUSIVE": "1"}
    return lambda body, **more: run(2, lambda rank: body(rank, Gpu(directory)), env={**env, **more})


def full(value, count=COUNT, kept=[]):  # noqa: B006
    """Its memory is never freed, since the CPU's allocator knows nothing of streams."""
    kept.append(numpy.full(count, value, "float32"))
    return torch.from_numpy(kept[-1])


def store():
    return dist.distributed_c10d._get_default_store()


def step(rank, gpu):
    """Each operation stands between two kernels, and all are enqueued before the first kernel may run."""
    dist.all_reduce(full(0))
    dist.recv(full(0), 1) if rank == 0 else dist.send(full(0), 0)
    gpu.synchronize()
    source, summed, both, share, mixed = full(rank + 1), full(0), full(0, 2 * COUNT), full(0), full(0, 2 * COUNT)
    received, results = full(0), [full(0), full(0, 2 * COUNT), full(0), full(0, 2 * COUNT), full(0)]
    released = gpu.stall()
    gpu.copy(summed, source)
    dist.all_reduce(summed, async_op=True).wait()
    gpu.copy(results[0], summed)
    all_gather_single(both, summed)
    gpu.copy(results[1], both)
    reduce_scatter_single(share, both, async_op=True).wait()
    gpu.copy(results[2], share)
    dist.all_to_all_single(mixed, both)
    gpu.copy(results[3], mixed)
    if rank == 0:
        dist.irecv(received, 1).wait()
        gpu.copy(results[4], received)
    time.sleep(0.3)
    released.set()
    if rank == 1:
        time.sleep(0.3)
        dist.send(full(7), 0)
    gpu.synchronize()
    return [each.unique().tolist() for each in results]


STEP = [[[3], [3], [6], [3], [7]], [[3], [3], [6], [3], [0]]]


def test_operations_return_at_once_and_keep_their_place_among_kernels(on_gpus):
    assert on_gpus(step) == STEP


@pytest.mark.newest_only
@pytest.mark.parametrize("forgetful", ["1", "2"])
def test_that_fails_without_either_dependency(on_gpus, forgetful):
    assert any(on_gpus(step, STAND_IN_CUDA_FORGETS=forgetful) != STEP for _ in range(5))


def test_a_tensor_is_kept_from_the_allocator_until_its_own_stream_is_behind_the_collective(on_gpus):
    def body(rank, gpu):
        if rank == 1:
            store().wait(["checked"])
            return dist.reduce_scatter(full(0), [full(1), full(1)])
        inputs = [full(1), full(1)]
        storage, work = (
            StorageWeakRef(inputs[1].untyped_storage()),
            dist.reduce_scatter(share := full(0), inputs, async_op=True),
        )
        del inputs
        with gpu.on(gpu.new_stream()):
            work.wait()
        assert not storage.expired()
        work.wait()
        assert storage.expired() and not work.is_completed()
        store().set("checked", "")
        gpu.synchronize()
        assert share.unique().tolist() == [2]

    on_gpus(body)


def test_a_future_is_complete_at_once_and_its_callback_is_the_programs(on_gpus):
    def body(rank, gpu):
        dist.all_reduce(tensor := full(1))
        released = gpu.stall()
        future = dist.all_reduce(tensor, async_op=True).get_future()
        assert future.then(lambda _: dist.all_reduce(tensor)).done()
        released.set()
        gpu.synchronize()
        return tensor.unique().item()

    assert on_gpus(body) == [8, 8]


@pytest.mark.parametrize("cause", ["never arrived", "interrupted"])
def test_a_time_out_or_ctrl_c_frees_the_stream_spoils_the_output_and_fails_the_next_call(on_gpus, cause):
    def body(rank, gpu):
        group = dist.new_group(timeout=seconds(300 if cause == "interrupted" else 5))
        if rank == 1:
            return store().wait(["over"])
        work = dist.all_reduce(tensor := full(1), group=group, async_op=True)
        work.wait()
        if cause == "interrupted":
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                gpu.synchronize()
                time.sleep(100)
        gpu.synchronize()
        assert tensor.isnan().all() and cause in failure_of(dist.all_reduce, tensor, group=group)
        assert cause in failure_of(work.wait, seconds(100))
        store().set("over", "")

    on_gpus(body)


def test_a_blocking_wait_raises_the_operations_own_failure(on_gpus):
    def body(rank, gpu):
        return failure_of(dist.all_reduce(full(1, COUNT + rank), async_op=True).wait)

    assert all(f" {4 * COUNT} bytes" in error for error in on_gpus(body, BRAID_BLOCKING_WAIT="1"))
