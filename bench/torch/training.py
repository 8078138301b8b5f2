"""Times a DDP or an FSDP2 step of `examples/train`, the same way for every backend.

The model is a GPT-2 with random weights, and as many blocks as make its parameters about SIZE. A step's time is the
slowest rank's. The first losses are checked against those of one process on the whole batch.
"""

import argparse
import copy
import time

import torch
import torch.distributed as dist
from collectives import Case, carried, case_of, report, run_cases
from transformers import GPT2Config, GPT2LMHeadModel

import train

WIDTH, VOCABULARY, TOKENS, SEQUENCES_PER_RANK = 256, 512, 64, 2
BLOCK_BYTES = 4 * 12 * WIDTH**2
CHECKED_STEPS, TOLERANCE = 2, 1e-3


def measure(operation: str, size: int, iterations: int, warmup: int, device: str) -> dict[str, object]:
    batch = SEQUENCES_PER_RANK * dist.get_world_size()
    options = train.parse(["--parallel", operation, "--device", device, "--batch", str(batch)])
    torch.manual_seed(0)
    shape = {"n_positions": TOKENS, "n_embd": WIDTH, "n_head": 4, "n_layer": -(-size // BLOCK_BYTES)}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, use_cache=False, **shape)
    model, sequences = GPT2LMHeadModel(config).eval().to(device), torch.randint(VOCABULARY, (batch, TOKENS))
    alone = train.steps(copy.deepcopy(model), sequences, options, 0, 1)
    expected = [next(alone) for _ in range(CHECKED_STEPS)]
    steps = train.steps(train.parallelise(model, options), sequences, options, dist.get_rank(), dist.get_world_size())

    losses = [next(steps) for _ in range(max(warmup, 1))]
    times, before, cpu = [], carried(), time.process_time()
    for _ in range(iterations):
        start = time.perf_counter()
        losses.append(next(steps))
        times.append(time.perf_counter() - start)
    wrong = sum(not abs(got - wanted) < TOLERANCE for got, wanted in zip(losses, expected, strict=False))
    return report(operation, size, times, wrong, before, time.process_time() - cpu)


def case(text: str) -> Case:
    return case_of(text, ("ddp", "fsdp"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=case, metavar="OP:SIZE[:ITERS:WARMUP]", help="such as ddp:24M")
    run_cases(parser, measure)
