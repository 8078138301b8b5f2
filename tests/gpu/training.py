"""DDP and FSDP2 through the backend, as one of two ranks, against a single process. It needs nothing but torch.

training.py DEVICE RANK MEETING_FILE
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import braid

DEVICE, RANK = torch.device(sys.argv[1]), int(sys.argv[2])
LAYERS, STEPS = 6, 6
WIDTH, ROWS = (2048, 8192) if DEVICE.type == "cuda" else (256, 64)


def model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(LAYERS))
    ).to(DEVICE)


def sharded() -> nn.Module:
    whole, mesh = model(), init_device_mesh(DEVICE.type, (2,))
    for module in [*whole, whole]:
        fully_shard(module, mesh=mesh)
    return whole


def timed(step: Callable[[], Any]) -> tuple[list[Any], float]:
    """Each step's result, and the mean seconds of all but the first two. Nothing waits for the GPU between those."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    results = [step(), step()]
    synchronize()
    dist.barrier()
    began = time.perf_counter()
    results += [step() for _ in range(STEPS - 2)]
    synchronize()
    return results, (time.perf_counter() - began) / (STEPS - 2)


def train(network: nn.Module, rows: slice) -> tuple[torch.Tensor, float]:
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    inputs = torch.randn(2 * ROWS, WIDTH, generator=torch.Generator().manual_seed(1))[rows].to(DEVICE)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = (network(inputs) - inputs.flip(1).tanh()).square().mean()
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    losses, seconds = timed(step)
    return torch.stack(losses), seconds


def communicate(gathers: int) -> None:
    """A step's traffic alone: each layer is scattered once, and gathered so many times."""
    whole, half = torch.zeros(WIDTH * WIDTH, device=DEVICE), torch.zeros(WIDTH * WIDTH // 2, device=DEVICE)
    for _ in range(LAYERS):
        dist.reduce_scatter(half, list(whole.chunk(2)))
        for _ in range(gathers):
            dist.all_gather(list(whole.chunk(2)), half)


def compare(name: str, network: nn.Module, gathers: int) -> None:
    losses, seconds = train(network, own)
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    error, (_, traffic) = ((losses - expected) / expected).abs().max().item(), timed(lambda: communicate(gathers))
    assert error < 1e-4, f"{name} has the losses {losses.tolist()}, and a single process {expected.tolist()}"
    overlapped = min(max((computing + traffic - seconds) / traffic, 0), 1)
    print(
        f"{name}: the losses are a single process's to {error:.1e}. A step takes {1e3 * seconds:.1f} ms, its computing"
    )
    print(
        f"{1e3 * computing:.1f} and its traffic {1e3 * traffic:.1f}, so {overlapped:.0%} of the traffic overlapped.",
        flush=True,
    )


if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
braid.register()
dist.init_process_group("braid", f"file://{sys.argv[3]}", timedelta(seconds=60), world_size=2, rank=RANK)
own = slice(RANK * ROWS, (RANK + 1) * ROWS)
expected, computing = train(model(), slice(None))[0], train(model(), own)[1]
assert expected[-1] < 0.99 * expected[0], "the steps change too little to show a wrong gradient"
compare("DDP", nn.parallel.DistributedDataParallel(model()), 1)
compare("FSDP2", sharded(), 2)
dist.barrier()
dist.destroy_process_group()
