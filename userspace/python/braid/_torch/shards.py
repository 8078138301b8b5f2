"""Which bytes of a state dict a rank publishes, and where they belong at a subscriber."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from braid._torch.tensors import CPU, Stage, is_dense, type_name

_LISTED_MAX = 30


class Shard(NamedTuple):
    """A box within a tensor."""

    name: str
    dtype: str
    shape: list[int]
    offsets: list[int]
    sizes: list[int]


def _is_distributed(tensor: object) -> bool:
    # Importing it takes a second, and no program has a `DTensor` without having done so.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _check(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"expected a mapping of names to tensors, such as model.state_dict(), not {type(state).__name__}"
        )
    for name, tensor in state.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise TypeError(f"expected names and tensors, but {name!r} is {type(tensor).__name__}; leave it out")
        if not is_dense(tensor) or tensor.is_quantized or tensor.is_meta:
            raise ValueError(
                f"{name!r} is sparse, nested, quantized or on the meta device; give a dense tensor with values"
            )


def _own_box(name: str, tensor: Any) -> tuple[torch.Tensor, list[int]] | None:
    """Its local shard and the offsets of that, unless a rank before this one has the same."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name!r} is a partial sum; redistribute it first")
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or any(
        at and it.is_replicate() for at, it in zip(coordinate, tensor.placements, strict=True)
    ):
        return None
    _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tensor.to_local(), list(offsets)


class Part:
    """What this rank publishes. In a sharded model, rank 0 also has the tensors that are not sharded."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        _check(state)
        is_sharded = any(map(_is_distributed, state.values()))
        self.place: tuple[int, int] = (dist.get_rank(), dist.get_world_size()) if is_sharded else (0, 1)
        self._stage, shards = Stage(CPU), []
        self.spans: list[tuple[int, int]] = []
        self.element_sizes: list[int] = []
        for name, tensor in state.items():
            whole = (tensor, [0] * tensor.dim()) if self.place[0] == 0 else None
            if box := _own_box(name, tensor) if _is_distributed(tensor) else whole:
                local, offsets = box
                shards.append(Shard(name, type_name(tensor), list(tensor.shape), offsets, list(local.shape)))
                self.spans.append(self._stage.read(local.detach()))
                self.element_sizes.append(local.element_size())
        self.description = json.dumps(shards)


def _differences(state: Mapping[str, Any], shards: list[Shard]) -> list[str]:
    published, covered = {shard.name: (shard.dtype, shard.shape) for shard in shards}, Counter[str]()
    for shard in shards:
        covered[shard.name] += math.prod(shard.sizes)
    found = [f"{name!r} is published, but missing here" for name in published if name not in state]
    for name, tensor in state.items():
        if name not in published:
            found.append(f"{name!r} is not published")
        elif (own := (type_name(tensor), list(tensor.shape))) != (theirs := published[name]):
            found.append(f"{name!r} is {own[0]} {own[1]} here, but published as {theirs[0]} {theirs[1]}")
        elif _is_distributed(tensor):
            found.append(f"{name!r} is sharded here, and a subscriber takes whole tensors")
        elif covered[name] != tensor.numel():
            found.append(f"{name!r} has {tensor.numel()} values, of which the ranks publish {covered[name]}")
    return found


class Targets:
    """The memory for each published shard, in order. Tied weights have theirs once."""

    def __init__(self, state: Mapping[str, Any], descriptions: list[str]) -> None:
        _check(state)
        shards = [Shard(*shard) for description in descriptions for shard in json.loads(description)]
        if found := _differences(state, shards):
            more = [f"and {len(found) - _LISTED_MAX} more"] * (len(found) > _LISTED_MAX)
            raise ValueError(
                "\n  ".join(["the tensors are not those that are published:", *found[:_LISTED_MAX], *more])
            )
        self.stage, known = Stage(CPU), dict[object, int]()
        self.spans: list[tuple[int, int]] = []
        self.order: list[int] = []
        for name, _, shape, offsets, sizes in shards:
            view = state[name].detach()
            if sizes != shape:
                view = view[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))]
            if (key := (view.device, view.data_ptr(), view.dtype, view.shape, view.stride())) not in known:
                known[key] = len(self.spans)
                self.spans.append(self.stage.update(view))
            self.order.append(known[key])
