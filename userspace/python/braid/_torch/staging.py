"""Runs collectives whose tensors need copies, or that take several parts. Each blocks until its outputs are written."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from braid import _native
from braid._torch.tensors import CPU, Stage, cut, overwrite, type_name

if TYPE_CHECKING:
    from braid._native import _Reduction, _Span, _What

# For the one input and for the one output, the bytes of each rank's block, if it is to be divided.
Cuts: TypeAlias = tuple[list[int] | None, list[int] | None]
# The ranks' sparse tensors differ in size, and all must give one.
SPARSE_SIZE = 1 << 20


class Staged(NamedTuple):
    # In bytes, and the same on every rank.
    size: int
    run: Callable[[_native.Call], None]


def lend(
    stage: Stage, what: _What, rank: int, inputs: list[Tensor], outputs: list[Tensor], cuts: Cuts
) -> tuple[list[_Span], list[_Span]]:
    is_sent = what[0] == "broadcast" and what[3] == rank
    use = stage.read if is_sent else stage.update if what[0] in ("all_reduce", "reduce") else stage.write
    return cut(list(map(stage.read, inputs)), cuts[0]), cut(list(map(use, outputs)), cuts[1])


def run_staged(
    what: _What, rank: int, inputs: list[Tensor], outputs: list[Tensor], cuts: Cuts, call: _native.Call
) -> None:
    stage = Stage(CPU)
    call.run(what, *lend(stage, what, rank, inputs, outputs, cuts))
    stage.store()


def _all_reduce(call: _native.Call, tensor: Tensor, op: _Reduction) -> None:
    run_staged(("all_reduce", type_name(tensor), op, 0), 0, [], [tensor], (None, None), call)


def _all_gather(call: _native.Call, outputs: list[Tensor], tensor: Tensor) -> None:
    run_staged(("all_gather", type_name(tensor), None, 0), 0, [tensor], outputs, (None, None), call)


def all_reduce_together(tensors: list[Tensor], op: _Reduction, call: _native.Call) -> None:
    """One collective for all the tensors of each type."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        if len(alike) == 1:
            _all_reduce(call, alike[0], op)
            continue
        whole = torch.cat([tensor.detach().reshape(-1) for tensor in alike])
        _all_reduce(call, whole, op)
        for tensor, part in zip(alike, whole.split([tensor.numel() for tensor in alike]), strict=True):
            overwrite(tensor, part.view(tensor.shape))


def all_reduce_sparse(tensor: Tensor, op: _Reduction, rank: int, size: int, call: _native.Call) -> None:
    """Every rank gathers every entry and adds them up in the same order, so all get the same bits."""
    own = tensor.detach().cpu().coalesce()
    indices, values = own.indices().t(), own.values()
    outline = torch.tensor([len(values), own.sparse_dim(), *own.shape], device=CPU)
    outlines = outline.new_empty(size, len(outline))
    _all_gather(call, list(outlines), outline)
    for other, theirs in enumerate(outlines.tolist()):
        if theirs[1:] != outline[1:].tolist():
            raise ValueError(
                f"rank {rank} of the group reduces a sparse tensor of shape {list(own.shape)} with "
                f"{own.sparse_dim()} sparse dimensions, and rank {other} one of {theirs[2:]} with {theirs[1]}"
            )
    counts = outlines[:, 0].tolist()
    all_indices, all_values = (part.new_empty(sum(counts), *part.shape[1:]) for part in (indices, values))
    _all_gather(call, list(all_indices.split(counts)), indices)
    if op[0] == "AVG":
        # A sum could overflow. So each rank has zeros for the others' entries, and the values are averaged densely.
        all_values.zero_().split(counts)[rank].copy_(values)
    else:
        _all_gather(call, list(all_values.split(counts)), values)
    total = torch.sparse_coo_tensor(all_indices.t(), all_values, own.shape, device=CPU, check_invariants=True)
    total = total.coalesce()
    if op[0] == "AVG":
        _all_reduce(call, total.values(), op)
    overwrite(tensor, total.to(tensor.device))
