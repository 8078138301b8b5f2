"""Times collectives through `torch.distributed`, the same way for every backend.

Start it on each rank, with torchrun or with its variables. Rank 0 prints a line of JSON for each case. An iteration's
time is the slowest rank's, from the end of a barrier. Every iteration's result is checked, outside the timed part.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}
# Small integers, whose float sums are exact. A prime, so that a misplaced piece shows.
PERIOD = 251


Case = tuple[str, int, list[int]]


def case(text: str) -> Case:
    return case_of(text, ("allreduce", "alltoall"))


def case_of(text: str, operations: tuple[str, ...]) -> Case:
    operation, size, *counts = text.split(":")
    if operation not in operations or len(counts) not in (0, 2):
        raise ValueError(text)
    unit = UNITS.get(size[-1:].upper())
    return operation, int(size[:-1]) * unit if unit else int(size), [int(count) for count in counts]


def carried() -> dict[str, int]:
    """The bytes that this rank has sent by each of braid's links."""
    if dist.get_backend() != "braid":
        return {}
    import braid

    stats = braid.stats()
    return {
        "xdp": stats["xdp_bytes_sent"],
        "udp": stats["kernel_bytes_sent"],
        "tcp": stats["tcp_bytes_sent"],
        "shm": stats["shm_bytes_sent"],
    }


def measure(operation: str, size: int, iterations: int, warmup: int, device: str) -> dict[str, object]:
    rank, world = dist.get_rank(), dist.get_world_size()
    count = size // 4 if operation == "allreduce" else size // 4 // world * world
    base = torch.arange(PERIOD, device=device).float().repeat(count // PERIOD + 1)[:count]
    if operation == "allreduce":
        expected, growth = world * base + sum(range(world)), world
    else:
        expected, growth = torch.cat([base.view(world, -1)[rank] + sender for sender in range(world)]), 1
    sent, wanted = torch.empty_like(base), torch.empty_like(base)
    received = sent if operation == "allreduce" else torch.empty_like(base)
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    times, wrong, before, cpu = [], 0, {}, 0.0
    for iteration in range(-warmup, iterations):
        if iteration == 0:
            before, cpu = carried(), 0.0
        # Different each time, so that a result left from the last iteration is wrong.
        shift = iteration % PERIOD
        torch.add(base, rank + shift, out=sent)
        dist.barrier()
        finish()
        cpu -= time.process_time()
        start = time.perf_counter()
        if operation == "allreduce":
            dist.all_reduce(sent)
        else:
            dist.all_to_all_single(received, sent)
        finish()
        times.append(time.perf_counter() - start)
        cpu += time.process_time()
        # Where ranks share cores, one that is checking would slow one that is still being timed.
        dist.barrier()
        wrong += not torch.equal(received, torch.add(expected, growth * shift, out=wanted))

    return report(operation, 4 * count, times[warmup:], wrong, before, cpu)


def report(
    operation: str, size: int, times: list[float], wrong: int, before: dict[str, int], cpu: float
) -> dict[str, object]:
    """Joins the ranks' figures. `before` is what had been `carried` when the timing began."""
    world, iterations = dist.get_world_size(), len(times)
    links = {link: total - before[link] for link, total in carried().items()}
    reports = [(times, wrong, links, cpu)] * world
    dist.all_gather_object(reports, reports[0])
    slowest = sorted(1e6 * max(each) for each in zip(*(report[0] for report in reports), strict=True))
    link_bytes = {link: sum(report[2][link] for report in reports) for link in links}
    return {
        "backend": dist.get_backend(),
        "torch": str(torch.__version__),
        "op": operation,
        "world": world,
        "bytes": size,
        "iters": iterations,
        "p50_us": round(statistics.median(slowest), 1),
        "p99_us": round(slowest[int(0.99 * iterations)], 1),
        "cpu_us": round(1e6 * sum(report[3] for report in reports) / iterations, 1),
        "wrong": sum(report[1] for report in reports),
        "link_bytes": link_bytes,
    }


def run_cases(parser: argparse.ArgumentParser, measure: Callable[..., dict[str, object]]) -> None:
    parser.add_argument("--backend", default="braid")
    parser.add_argument("--iters", type=int, help="default: 1,000 up to 64 KiB, 100 up to 1 MiB, and 15 above")
    options = parser.parse_args()

    torch.set_num_threads(1)
    device = "cuda" if options.backend == "nccl" else "cpu"
    dist.init_process_group(options.backend)
    is_wrong = False
    for operation, size, counts in options.cases:
        iterations = options.iters or (1000 if size <= 2**16 else 100 if size <= 2**20 else 15)
        iterations, warmup = counts or (iterations, max(3, iterations // 10))
        result = measure(operation, size, iterations, warmup, device)
        is_wrong |= result["wrong"] != 0
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()
    if is_wrong:
        raise SystemExit("error: some results arrived wrong")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument(
        "cases", nargs="+", type=case, metavar="OP:SIZE[:ITERS:WARMUP]", help="such as allreduce:32K"
    )
    run_cases(arguments, measure)
