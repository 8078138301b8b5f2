import torch
import torch.distributed as dist

import braid
from ranks import all_gather_single, reduce_scatter_single, run


def collectives(rank):
    torch.manual_seed(rank)
    results = []
    for dtype, count in [
        (torch.bfloat16, 900_000),
        (torch.float32, 300_003),
        (torch.float16, 60_000),
        (torch.float64, 3),
    ]:
        values = torch.randn(count).to(dtype)
        values[0], values[1] = float("inf"), -0.0
        dist.all_reduce(total := values.clone())
        dist.broadcast(copy := values.clone(), 1)
        all_gather_single(gathered := values.new_empty(3 * count), values)
        reduce_scatter_single(part := values.new_empty(count // 3), values, dist.ReduceOp.AVG)
        results += [each.view(torch.uint8).numpy().tobytes() for each in (total, copy, gathered, part)]
    sent = braid.stats()["bytes_sent"] - braid.stats()["bytes_retransmitted"]
    dist.all_reduce(noise := torch.randint(-(2**31), 2**31, (300_000,), dtype=torch.int32))
    return [*results, noise.numpy().tobytes()], sent


def test_compression_sends_less_and_changes_no_bit():
    settings = {"BRAID_SHM": "0", "BRAID_DETERMINISTIC": "1"}
    plain, coded = (run(3, collectives, env={**settings, "BRAID_COMPRESS": switch}) for switch in "01")
    assert [results for results, _ in plain] == [results for results, _ in coded]
    assert sum(sent for _, sent in coded) < 0.85 * sum(sent for _, sent in plain)
