"""Times what a backend adds around its collectives. Start it on each rank; rank 0 prints a line of JSON.

overhead  an 8 B all-reduce, in turns with one on a Python backend that does nothing
overtake  a 64 B all-reduce, alone and just after a 32 MiB one has started
recover   from the last rank's death in an all-reduce to the others' next exact sum; all must share a clock
"""

import argparse
import json
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Nothing(torch._C._distributed_c10d.Backend):
    def allreduce(self, tensors: object, opts: object) -> Done:
        return Done()

    def getBackendName(self) -> str:
        return "nothing"


def micros(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def overhead() -> dict[str, float]:
    dist.Backend.register_backend("nothing", lambda _store, rank, size, _timeout: Nothing(rank, size), devices=["cpu"])
    groups, tensor = {"backend_us": dist.new_group(), "nothing_us": dist.new_group(backend="nothing")}, torch.zeros(2)

    def median(group: dist.ProcessGroup) -> float:
        return statistics.median(micros(lambda: dist.all_reduce(tensor, group=group)) for _ in range(1000))

    rounds = [{name: median(group) for name, group in groups.items()} for _ in range(21)]
    return {name: statistics.median(each[name] for each in rounds) for name in groups}


def overtake() -> dict[str, float]:
    large, small, rounds = torch.empty(8 << 20), torch.empty(16), []
    for _ in range(8):
        large.fill_(1)
        dist.barrier()
        alone = micros(lambda: dist.all_reduce(small.fill_(1)))
        start, work = time.perf_counter(), dist.all_reduce(large, async_op=True)
        time.sleep(0.002)
        behind = micros(lambda: dist.all_reduce(small.fill_(1)))
        work.wait()
        rounds.append({"alone_us": alone, "behind_us": behind, "large_us": 1e6 * (time.perf_counter() - start)})
        if torch.cat([large, small]).ne(dist.get_world_size()).any():
            raise SystemExit("error: some results arrived wrong")
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def recover() -> dict[str, float]:
    last, tensor = dist.get_world_size() - 1, torch.ones(1 << 20)
    dist.all_reduce(tensor)
    dist.broadcast(death := torch.tensor(time.time() + 0.5, dtype=torch.float64), last)
    if dist.get_rank() == last:
        threading.Timer(death.item() - time.time(), os.kill, [os.getpid(), signal.SIGKILL]).start()
    with suppress(dist.DistBackendError):
        while True:
            dist.all_reduce(tensor.fill_(1))
    dist.shrink_group([last])
    dist.all_reduce(total := torch.ones(16))
    if total.ne(last).any():
        raise SystemExit("error: some results arrived wrong")
    return {"recovery_us": 1e6 * (time.time() - death.item())}


if __name__ == "__main__":
    cases = {case.__name__: case for case in (overhead, overtake, recover)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--backend", default="braid")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group(options.backend)
    figures = cases[options.case]()
    if dist.get_rank() == 0:
        print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}), flush=True)
    dist.destroy_process_group()
