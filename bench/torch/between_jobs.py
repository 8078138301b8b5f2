"""Times weights, one-sided writes and compression. Start it on each rank; rank 0 prints a line of JSON.

delta      32 MiB of bf16 weights of which 1% change, from rank 0 to rank 1, in turns with Gloo's broadcast
fan-out    all of them from rank 0 to the last rank alone, in turns with the same to all the others
writes     batches of scattered 64 KiB writes from rank 0 to rank 1; with --mooncake, in turns with Mooncake's
gradients  an all-reduce of 16 MiB of bf16 gradients and one of random bits, each in turns with the same uncompressed

Weights and gradients are distilgpt2's, the gradients from a part of this project's README on each rank. The ranks must
share a clock, as those of a lab do.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._transport import new_transport

import braid

MODEL, ROUNDS, BLOCK = "distilbert/distilgpt2", 5, 64 << 10


def check(is_right: bool) -> None:
    if not is_right:
        raise SystemExit("error: some results arrived wrong")


def millis(call: Callable[[], object]) -> float:
    """From the first rank's start to the last one's end."""
    dist.barrier()
    start = time.time()
    call()
    dist.all_reduce(span := torch.tensor([-start, time.time()], dtype=torch.float64), dist.ReduceOp.MAX)
    return 1e3 * float(span.sum())


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def from_rank(rank: int, value: Any) -> Any:
    dist.broadcast_object_list(values := [value], rank)
    return values[0]


def model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL)


def weights() -> torch.Tensor:
    return torch.cat([each.detach().flatten().bfloat16() for each in model().transformer.h.parameters()])[
        : 16 << 20
    ].clone()


def ends() -> Any:
    publisher = braid.Publisher(f"{os.environ['MASTER_ADDR']}:0") if dist.get_rank() == 0 else None
    address = from_rank(0, publisher and publisher.address)
    return publisher or braid.Subscriber(address)


def hand_over(end: Any, tensor: torch.Tensor, step: int) -> object:
    return end.publish({"w": tensor}, step) if dist.get_rank() == 0 else end.update({"w": tensor}, 60)


def delta() -> dict[str, float]:
    end, own, rounds = ends(), weights(), []
    for step in range(ROUNDS + 2):
        if dist.get_rank() == 0:
            own.view(torch.int16)[torch.randint(len(own), (len(own) // 100,))] += 1
        sent, copy = end.stats()["bytes_sent"], own.clone()
        took = millis(lambda: hand_over(end, own, step))  # noqa: B023
        sent = end.stats()["bytes_sent"] - sent
        rounds.append({"braid_ms": took, "gloo_ms": millis(lambda: dist.broadcast(copy, 0)), "sent_kb": sent / 1e3})  # noqa: B023
        check(torch.equal(own, copy))
    return medians(rounds)


def fan_out() -> dict[str, float]:
    end, real, rank, rounds = ends(), weights(), dist.get_rank(), list[dict[str, float]]()
    for step in range(2 * ROUNDS):
        name, takes_part = ("one", rank in (0, dist.get_world_size() - 1)) if step % 2 == 0 else ("all", True)
        rounds += [{}] * (name == "one")
        wanted, sent = real.roll(step * 1001), end.stats()["bytes_sent"]
        own = wanted.clone() if rank == 0 else torch.zeros_like(real)
        if rank == 0:
            end.publish({"w": own}, step)
        rounds[-1][f"{name}_ms"] = millis(lambda: rank > 0 and takes_part and hand_over(end, own, step))  # noqa: B023
        rounds[-1][f"{name}_publisher_mb"] = (end.stats()["bytes_sent"] - sent) / 1e6
        check(not takes_part or torch.equal(own, wanted))
    return medians(rounds)


def mooncake_writer(memory: torch.Tensor, places: list[int]) -> Callable[[], object]:
    os.environ["MC_FORCE_TCP"] = "1"
    from mooncake.engine import TransferEngine

    engine, host = TransferEngine(), os.environ["HOST_ADDR"]
    check(
        engine.initialize(host, "P2PHANDSHAKE", "tcp", "")
        == engine.register_memory(memory.data_ptr(), memory.nbytes)
        == 0
    )
    peer, start = from_rank(1, (f"{host}:{engine.get_rpc_port()}", memory.data_ptr()))
    sources, targets = (
        [memory.data_ptr() + BLOCK * at for at in range(len(places))],
        [start + BLOCK * at for at in places],
    )
    return lambda: check(engine.batch_transfer_sync_write(peer, sources, targets, [BLOCK] * len(places)) == 0)


def writes() -> dict[str, float]:
    torch.manual_seed(0)
    data, places = (
        torch.randint(256, (options.blocks, BLOCK), dtype=torch.uint8),
        torch.randperm(options.blocks).tolist(),
    )
    transport, own, rank, rounds = (
        new_transport("braid", "cpu"),
        data.clone(),
        dist.get_rank(),
        list[dict[str, float]](),
    )
    memory = transport.register_memory(own)
    address, remote = from_rank(1, (transport.bind(), memory.to_remote_buffer()))
    if rank == 0:
        transport.connect(address)
    blocks = [(memory.to_view(BLOCK * at, BLOCK), remote.slice(BLOCK * to, BLOCK)) for at, to in enumerate(places)]
    writers: dict[str, Callable[[], object]] = {"braid_mbps": lambda: transport.write_batch(blocks)}
    if options.mooncake:
        writers["mooncake_mbps"] = mooncake_writer(own, places)
    for _ in range(ROUNDS + 1):
        rounds.append({})
        for name, write in writers.items():
            own.mul_(rank == 0)
            rounds[-1][name] = 8e-3 * data.nbytes / millis(lambda: rank == 0 and write())  # noqa: B023
            # Mooncake's call ends before its bytes have all landed.
            time.sleep(0.2)
            check(rank != 1 or torch.equal(own[places], data))
    stats = transport.stats()
    return {**medians(rounds), "by_tcp_percent": 100 * stats["tcp_bytes_sent"] / max(stats["bytes_sent"], 1)}


def gradients() -> dict[str, float]:
    from transformers import AutoTokenizer

    network, text = model(), (Path(__file__).parents[2] / "README.md").read_text()[1000 * dist.get_rank() :][:1000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    network(tokens, labels=tokens).loss.backward()
    real = torch.cat([each.grad.flatten().bfloat16() for each in network.transformer.h.parameters()])[: 8 << 20].clone()
    noise, figures, results = torch.randint(-(2**15), 2**15, real.shape, dtype=torch.int16), {}, dict[str, Any]()
    for label, setting in [("plain", "0"), ("default", None)]:
        os.environ.pop("BRAID_COMPRESS", None)
        os.environ.update({"BRAID_COMPRESS": setting} if setting else {})
        group = dist.new_group(backend="braid")
        for name, data in [("gradients", real), ("noise", noise)]:
            times = []
            for _ in range(ROUNDS + 1):
                total = data.clone()
                times.append(millis(lambda: dist.all_reduce(total, group=group)))  # noqa: B023
            figures[f"{name}_{label}_ms"] = statistics.median(times[1:])
            check(torch.equal(results.setdefault(name, total), total))
        dist.destroy_process_group(group)
    return figures


if __name__ == "__main__":
    cases = {"delta": delta, "fan-out": fan_out, "writes": writes, "gradients": gradients}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--blocks", type=int, default=512, help="in a batch of writes")
    parser.add_argument("--mooncake", action="store_true", help="needs this rank's IP address in HOST_ADDR")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    figures = cases[options.case]()
    if dist.get_rank() == 0:
        print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}), flush=True)
    dist.barrier()
