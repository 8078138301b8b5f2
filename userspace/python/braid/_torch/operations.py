"""The collectives on checked tensors. Each blocks until its outputs are written."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from braid import _native
from braid._torch.tensors import CPU, Stage, cut, cut_evenly, overwrite, type_name

if TYPE_CHECKING:
    from braid._native import _Call, _Reduction


class Operations:
    def __init__(self, communicator: _native.Communicator, rank: int, size: int) -> None:
        self._native = communicator
        self._rank = rank
        self._size = size

    def reduce(self, call: _Call, tensor: Tensor, op: _Reduction, root: int | None = None) -> None:
        stage = Stage(tensor.device)
        self._native.reduce(call, stage.stream, stage.update(tensor), type_name(tensor), op, root)
        stage.store()

    def all_reduce_together(self, call: _Call, tensors: list[Tensor], op: _Reduction) -> None:
        """One collective for all the tensors of each type."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            if len(alike) == 1:
                self.reduce(call, alike[0], op)
                continue
            whole = torch.cat([tensor.detach().reshape(-1) for tensor in alike])
            self.reduce(call, whole, op)
            for tensor, part in zip(alike, whole.split([tensor.numel() for tensor in alike]), strict=True):
                overwrite(tensor, part.view(tensor.shape))

    def all_reduce_sparse(self, call: _Call, tensor: Tensor, op: _Reduction) -> None:
        """Every rank gathers every entry and adds them up in the same order, so all get the same bits."""
        own = tensor.detach().cpu().coalesce()
        indices, values = own.indices().t(), own.values()
        outline = torch.tensor([len(values), own.sparse_dim(), *own.shape], device=CPU)
        outlines = outline.new_empty(self._size, len(outline))
        self.all_gather_single(call, outlines, outline)
        for rank, theirs in enumerate(outlines.tolist()):
            if theirs[1:] != outline[1:].tolist():
                raise ValueError(
                    f"rank {self._rank} of the group reduces a sparse tensor of shape {list(own.shape)} with "
                    f"{own.sparse_dim()} sparse dimensions, and rank {rank} one of {theirs[2:]} with {theirs[1]}"
                )
        counts = outlines[:, 0].tolist()
        all_indices, all_values = (part.new_empty(sum(counts), *part.shape[1:]) for part in (indices, values))
        self.all_gather(call, list(all_indices.split(counts)), indices)
        if op[0] == "AVG":
            # A sum could overflow. So each rank has zeros for the others' entries, and the values are averaged densely.
            all_values.zero_().split(counts)[self._rank].copy_(values)
        else:
            self.all_gather(call, list(all_values.split(counts)), values)
        total = torch.sparse_coo_tensor(all_indices.t(), all_values, own.shape, device=CPU, check_invariants=True)
        total = total.coalesce()
        if op[0] == "AVG":
            self.reduce(call, total.values(), op)
        overwrite(tensor, total.to(tensor.device))

    def broadcast(self, call: _Call, tensor: Tensor, root: int) -> None:
        stage = Stage(tensor.device)
        data = stage.read(tensor) if root == self._rank else stage.write(tensor)
        self._native.broadcast(call, stage.stream, data, type_name(tensor), root)
        stage.store()

    def all_gather(self, call: _Call, outputs: list[Tensor], tensor: Tensor) -> None:
        stage = Stage(tensor.device)
        blocks = [stage.write(output) for output in outputs]
        self._native.all_gather(call, stage.stream, stage.read(tensor), blocks, type_name(tensor))
        stage.store()

    def all_gather_single(self, call: _Call, output: Tensor, tensor: Tensor) -> None:
        stage = Stage(tensor.device)
        blocks = cut_evenly(stage.write(output), self._size)
        self._native.all_gather(call, stage.stream, stage.read(tensor), blocks, type_name(tensor))
        stage.store()

    def reduce_scatter(self, call: _Call, output: Tensor, inputs: list[Tensor], op: _Reduction) -> None:
        stage = Stage(output.device)
        blocks = [stage.read(tensor) for tensor in inputs]
        self._native.reduce_scatter(call, stage.stream, blocks, stage.write(output), type_name(output), op)
        stage.store()

    def reduce_scatter_single(self, call: _Call, output: Tensor, tensor: Tensor, op: _Reduction) -> None:
        stage = Stage(tensor.device)
        blocks = cut_evenly(stage.read(tensor), self._size)
        self._native.reduce_scatter(call, stage.stream, blocks, stage.write(output), type_name(output), op)
        stage.store()

    def all_to_all(self, call: _Call, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        stage = Stage(inputs[0].device)
        sent, received = [stage.read(tensor) for tensor in inputs], [stage.write(output) for output in outputs]
        self._native.all_to_all(call, stage.stream, sent, received, type_name(inputs[0]))
        stage.store()

    def all_to_all_single(
        self, call: _Call, output: Tensor, tensor: Tensor, received: list[int], sent: list[int]
    ) -> None:
        """`received` and `sent` are in bytes."""
        stage = Stage(tensor.device)
        inputs, outputs = cut(stage.read(tensor), sent), cut(stage.write(output), received)
        self._native.all_to_all(call, stage.stream, inputs, outputs, type_name(tensor))
        stage.store()

    def gather(self, call: _Call, outputs: list[Tensor], tensor: Tensor, root: int) -> None:
        stage = Stage(tensor.device)
        blocks = [stage.write(output) for output in outputs]
        self._native.gather(call, stage.stream, stage.read(tensor), blocks, type_name(tensor), root)
        stage.store()

    def gather_single(self, call: _Call, output: Tensor, tensor: Tensor, root: int) -> None:
        stage = Stage(tensor.device)
        blocks = cut_evenly(stage.write(output), self._size) if root == self._rank else []
        self._native.gather(call, stage.stream, stage.read(tensor), blocks, type_name(tensor), root)
        stage.store()

    def scatter(self, call: _Call, output: Tensor, inputs: list[Tensor], root: int) -> None:
        stage = Stage(output.device)
        blocks = [stage.read(tensor) for tensor in inputs]
        self._native.scatter(call, stage.stream, blocks, stage.write(output), type_name(output), root)
        stage.store()
