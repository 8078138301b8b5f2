"""CUDA tensors, with two ranks on one GPU."""

import pytest
import torch
import torch.distributed as dist

import test_against_gloo as differential
import test_training as training
from ranks import check_usable, failure_of, run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class CudaCase(differential.Case):
    def data(self, size=None):
        values = super().data(size)
        return differential.LAYOUTS[self.layout](values.cuda())


@needs_gpu
def test_cuda_tensors_get_the_answers_of_cpu_tensors():
    def body(rank):
        for seed, operation in enumerate(differential.OPERATIONS):
            reduction = "SUM" if operation in differential.REDUCING else None
            # The largest goes through the pipeline in chunks.
            for dtype, size in [(torch.bfloat16, 0), (torch.int64, 1021), (torch.float32, 3_000_001)]:
                parameters = (seed + size, dtype, size, reduction, None)
                on_gpu, on_cpu = operation(CudaCase(*parameters)), operation(differential.Case(*parameters))
                assert all(torch.equal(a.cpu(), b) for a, b in zip(on_gpu, on_cpu, strict=True)), operation.__name__

    run(2, body)


@needs_gpu
@pytest.mark.parametrize("async_op", [False, True])
def test_a_collective_waits_for_the_callers_stream(async_op):
    def body(rank):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1_000_000, device="cuda")
            torch.cuda._sleep(500_000_000)
            if work := dist.all_reduce(tensor.add_(rank + 1), async_op=async_op):
                work.get_future().wait()
            return tensor.unique().item()

    assert run(2, body) == [3, 3]


@needs_gpu
def test_ddp_on_a_gpu_follows_a_single_process():
    def body(rank):
        expected, model = training.fit(training.small_model()), training.small_model().cuda()
        with torch.device("cuda"):
            losses = training.fit(torch.nn.parallel.DistributedDataParallel(model), rank, 2)
        assert losses == pytest.approx(expected, abs=1e-3)

    run(2, body)


@needs_gpu
@pytest.mark.newest_only
def test_braid_serves_the_cpu_beside_nccl():
    def body(rank):
        check_usable()
        dist.all_reduce(tensor := torch.ones(1, device="cuda"))
        return tensor.item(), dist.group.WORLD._get_backend(tensor.device).name()

    [(total, backend)] = run(1, body, backend="cpu:braid,cuda:nccl")
    assert total == 1 and backend.startswith("nccl")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_device_memory_without_a_driver_is_a_clear_error_on_every_rank():
    def body(rank):
        from braid import _native

        if rank == 0:
            return failure_of(dist.all_reduce, torch.ones(1))
        # torch cannot make a CUDA tensor here, so this is the call that one would lead to.
        communicator = dist.group.WORLD._get_backend(torch.device("cpu"))._communicator
        what = ("all_reduce", "float32", ("SUM", 1.0), 0)
        with pytest.raises(_native.Error) as raised:
            communicator.enqueue((None, False, 0, None, ""), what, (0, 0), [], [(4096, 4)], None)
        return str(raised.value)

    assert all("driver" in message for message in run(2, body))
