"""Fine-tunes a pretrained GPT-2 on a text file, with DDP or FSDP2.

    pip install . torch transformers
    torchrun --nproc-per-node 2 examples/train/train.py --parallel fsdp

Nothing here is specific to braid but the backend's name. Each step's batch is the same whatever the number of ranks, so
every way of running it gives the same losses, within rounding.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2LMHeadModel


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="braid")
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "none"], default="ddp", help="none: one plain process")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "LICENSE-APACHE")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--blocks", type=int, help="train only this many of the last blocks (default: everything)")
    return parser.parse_args(arguments)


def load_sequences(options: argparse.Namespace) -> torch.Tensor:
    words = options.text.read_text(encoding="utf-8-sig").split()
    tokens = AutoTokenizer.from_pretrained(options.model)(" ".join(words), verbose=False)["input_ids"]
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens; give a longer text or a smaller --length")
    return torch.tensor(tokens).unfold(0, options.length, options.length)


def load_model(options: argparse.Namespace, device: torch.device) -> GPT2LMHeadModel:
    # It stays in evaluation mode: dropout would differ with the number of ranks.
    model = GPT2LMHeadModel.from_pretrained(options.model, use_cache=False).to(device)
    if options.blocks:
        model.requires_grad_(False)
        model.transformer.h[-options.blocks :].requires_grad_(True)
    return model


def parallelise(model: GPT2LMHeadModel, options: argparse.Namespace) -> torch.nn.Module:
    if options.parallel == "ddp":
        return DistributedDataParallel(model)
    if options.parallel == "fsdp":
        mesh = init_device_mesh(options.device, (dist.get_world_size(),))
        for module in [*model.transformer.h, model]:
            fully_shard(module, mesh=mesh)
    return model


def train(options: argparse.Namespace) -> Iterator[float]:
    """Yields each step's loss over the whole batch."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if options.batch % world:
        raise SystemExit(f"--batch {options.batch} cannot be shared evenly by {world} ranks")
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    sequences, model = load_sequences(options), parallelise(load_model(options, device), options)
    return itertools.islice(steps(model, sequences, options, rank, world), options.steps)


def steps(
    model: torch.nn.Module, sequences: torch.Tensor, options: argparse.Namespace, rank: int, world: int
) -> Iterator[float]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], options.learning_rate)
    for step in itertools.count():
        chosen = (step * options.batch + torch.arange(rank, options.batch, world)) % len(sequences)
        batch = sequences[chosen].to(options.device)
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        if world > 1:
            dist.all_reduce(total)
        yield total.item() / world


def main() -> None:
    options = parse()
    if options.parallel != "none":
        dist.init_process_group(options.backend)
    for step, loss in enumerate(train(options)):
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
