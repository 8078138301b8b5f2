"""The PyTorch backend on CUDA tensors, as one of two ranks. It needs nothing but torch.

torch_cuda.py DEVICE RANK MEETING_FILE
"""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import braid

DEVICE, RANK = torch.device(sys.argv[1]), int(sys.argv[2])
PEER = 1 - RANK
# Empty, small, and three chunks of the staging pipeline.
COUNTS = (0, 5, (5 << 20) + 1)


def values(rank, count, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any type."""
    return ((torch.arange(count, device=DEVICE) * (rank + 2) + rank) % 61).to(dtype)


def blank(count):
    return torch.full((count,), -1.0, device=DEVICE)


def all_reduce_sums_each_type():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for count in COUNTS:
            tensor = values(RANK, count, dtype)
            dist.all_reduce(tensor)
            assert torch.equal(tensor, values(0, count, dtype) + values(1, count, dtype))


def rooted_collectives_reach_the_right_rank():
    for count in COUNTS:
        tensor = values(RANK, count)
        dist.broadcast(tensor, 1)
        assert torch.equal(tensor, values(1, count))
        dist.reduce(tensor, 0)
        assert RANK != 0 or torch.equal(tensor, 2 * values(1, count))
        parts = [blank(count), blank(count)] if RANK == 0 else None
        dist.gather(values(RANK, count), parts, 0)
        dist.scatter(tensor, parts and parts[::-1], 0)
        assert torch.equal(tensor, values(PEER, count))


def blocks_are_gathered_scattered_and_exchanged():
    for count in COUNTS:
        both, own, mixed = blank(2 * count), blank(count), blank(2 * count)
        dist.all_gather_into_tensor(both, values(RANK, count))
        assert torch.equal(both, torch.cat([values(0, count), values(1, count)]))
        dist.reduce_scatter_tensor(own, both)
        assert torch.equal(own, 2 * values(RANK, count))
        dist.all_to_all_single(mixed, both + RANK)
        assert torch.equal(mixed, torch.cat([values(RANK, count), values(RANK, count) + 1]))


def messages_cross():
    for count in COUNTS:
        received = blank(count)
        for work in [dist.isend(values(RANK, count), PEER), dist.irecv(received, PEER)]:
            work.wait()
        assert torch.equal(received, values(PEER, count))


def a_strided_tensor_is_reduced_in_place():
    tensor = values(RANK, 1000)
    dist.all_reduce(tensor[::2])
    assert torch.equal(tensor[::2], (values(0, 1000) + values(1, 1000))[::2])
    assert torch.equal(tensor[1::2], values(RANK, 1000)[1::2])


def operations_follow_the_kernels_of_the_callers_stream():
    module = torch.get_device_module(DEVICE)
    count, delay = 1 << 20, torch.ones(2048 if DEVICE.type == "cuda" else 8, device=DEVICE).diag()
    for stream in (module.current_stream(), module.Stream()):
        module.synchronize()
        with module.stream(stream):
            summed, sent, received, late = blank(count), blank(count), blank(count), delay
            for _ in range(200):
                late = late @ delay
            summed.copy_(values(RANK, count) * late[0, 0])
            sent.copy_(summed)
            received.fill_(-2)
            for work in [dist.isend(sent, PEER), dist.irecv(received, PEER), dist.all_reduce(summed, async_op=True)]:
                work.wait()
            assert torch.equal(summed, values(0, count) + values(1, count))
            assert torch.equal(received, values(PEER, count))


def the_host_may_wait_for_the_gpu_while_a_collective_waits_for_a_peer():
    if RANK == 1:
        time.sleep(1)
    work = dist.all_reduce(tensor := values(RANK, 1 << 20), async_op=True)
    work.wait()
    assert tensor.sum().item() == (values(0, 1 << 20) + values(1, 1 << 20)).sum().item()


def ddp_averages_gradients():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 2048, bias=False, device=DEVICE))
    for step in range(3):
        model.zero_grad()
        model(torch.full((1, 2048), 2.0 * RANK + step, device=DEVICE)).sum().backward()
        assert bool((model.module.weight.grad == 1 + step).all())


def different_lengths_fail_on_both_ranks():
    try:
        dist.all_reduce(blank((2 << 20) * (RANK + 1)), group=dist.new_group(), async_op=True).wait(
            timedelta(seconds=30)
        )
    except RuntimeError as error:
        assert "rank" in str(error), error
    else:
        raise AssertionError("the call succeeded")


if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
braid.register()
dist.init_process_group("braid", f"file://{sys.argv[3]}", timedelta(seconds=120), world_size=2, rank=RANK)
for test in (
    all_reduce_sums_each_type,
    rooted_collectives_reach_the_right_rank,
    blocks_are_gathered_scattered_and_exchanged,
    messages_cross,
    a_strided_tensor_is_reduced_in_place,
    operations_follow_the_kernels_of_the_callers_stream,
    the_host_may_wait_for_the_gpu_while_a_collective_waits_for_a_peer,
    ddp_averages_gradients,
    different_lengths_fail_on_both_ranks,
):
    test()
    print("ok", test.__name__, flush=True)
assert braid.stats()["bytes_sent"] > 4 * COUNTS[-1]
dist.barrier()
dist.destroy_process_group()
