"""A trainer that publishes every step, and two processes that generate text from its newest weights.

The second generator joins halfway. The three share nothing but an address, and could be on three hosts.
"""

import argparse
import multiprocessing
from multiprocessing.synchronize import Barrier

import torch

import braid

TEXT = b"many strands make one rope, and the rope is stronger than any of them. "
CONTEXT = 8


def new_model() -> torch.nn.Module:
    """Predicts a byte from those before it. Each process starts with other random weights."""
    layers = torch.nn.Embedding(128, 32), torch.nn.Flatten(), torch.nn.Linear(32 * CONTEXT, 256), torch.nn.ReLU()
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 128))


def generate(name: str, address: str, last_step: int, started: Barrier) -> None:
    model, step = new_model().bfloat16(), None
    with braid.Subscriber(address) as subscriber, torch.no_grad():
        started.wait(120)
        while step != last_step:
            step, text = subscriber.update(model.state_dict(), timeout=120), list(TEXT[:CONTEXT])
            for _ in range(32):
                text.append(int(model(torch.tensor([text[-CONTEXT:]])).argmax()))
            print(f"{name} has the trainer's weights of step {step}: {bytes(text)!r}", flush=True)


def train(steps: int) -> None:
    model, processes, generators = new_model(), multiprocessing.get_context("spawn"), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    windows = torch.tensor(list(2 * TEXT)).unfold(0, CONTEXT + 1, 1)
    with braid.Publisher("127.0.0.1:0") as publisher:
        for step in range(1, steps + 1):
            if name := {steps // 2 + 1: "late", 1: "early"}.get(step):
                started = processes.Barrier(2)
                generators.append(processes.Process(target=generate, args=(name, publisher.address, steps, started)))
                generators[-1].start()
                started.wait(120)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1]).backward()
            optimizer.step()
            publisher.publish({name: tensor.bfloat16() for name, tensor in model.state_dict().items()}, step)
        # A publisher that closes takes its last version with it.
        for generator in generators:
            generator.join()
    if any(generator.exitcode for generator in generators):
        raise SystemExit("error: a generator failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    train(parser.parse_args().steps)
