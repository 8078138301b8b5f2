"""The collectives under the names and signatures by which torch calls them. Arguments are checked before any is queued.

torch has renamed several between releases, so those have both names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from braid._torch.group import Group
from braid._torch.tensors import TYPE_NAMES, gpu_of, is_dense, is_flat, only, reduction

if TYPE_CHECKING:
    from braid._native import _Call

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


class Collectives(Group):
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        op = reduction(opts.reduceOp if opts else _SUM, tensor)
        if opts and not opts.asyncOp and tensor.is_cpu and is_dense(tensor) and is_flat(tensor):
            # Small ones are so quick that staging would show.
            data, kind = (tensor.data_ptr(), tensor.nbytes), TYPE_NAMES[tensor.dtype]
            return self._start(opts, None, [tensor], self._communicator.reduce, None, data, kind, op, None)
        if tensor.is_sparse:
            if op[0] not in ("SUM", "AVG"):
                raise ValueError(f"a sparse tensor can be reduced by SUM or AVG, not {op[0]}")
            gpu = tensor.device if tensor.is_cuda else None
            return self._start(opts, gpu, [tensor], self._operations.all_reduce_sparse, tensor, op)
        return self._start(opts, gpu_of(tensor), [tensor], self._operations.reduce, tensor, op)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        ops = [reduction(opts.reduceOp if opts else _SUM, tensor) for tensor in tensors]
        gpu = _one_gpu([gpu_of(tensor) for tensor in tensors])
        return self._start(opts, gpu, list(tensors), self._operations.all_reduce_together, list(tensors), ops[0])

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        op = reduction(opts.reduceOp if opts else _SUM, tensor)
        return self._start(opts, gpu_of(tensor), [tensor], self._operations.reduce, tensor, op, self._root(opts))

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        return self._start(opts, gpu_of(tensor), [tensor], self._operations.broadcast, tensor, self._root(opts))

    def allgather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        outputs = self._blocks(only(output_lists), tensor)
        return self._start(opts, gpu_of(tensor, *outputs), outputs, self._operations.all_gather, outputs, tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        pairs = list(zip(outputs, tensors, strict=True))
        gpu = _one_gpu([self._check_whole(output, tensor) for output, tensor in pairs])
        return self._start(opts, gpu, list(outputs), _each, self._operations.all_gather_single, pairs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def allgather_coalesced(self, by_rank: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        by_tensor = zip(*by_rank, strict=True)
        pairs = [(self._blocks(list(outputs), own), own) for outputs, own in zip(by_tensor, tensors, strict=True)]
        gpu = _one_gpu([gpu_of(own, *outputs) for outputs, own in pairs])
        results = [output for outputs in by_rank for output in outputs]
        return self._start(opts, gpu, results, _each, self._operations.all_gather, pairs)

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> dist.Work:
        output = only(outputs)
        inputs = self._blocks(only(input_lists), output)
        op = reduction(opts.reduceOp if opts else _SUM, output)
        return self._start(opts, gpu_of(output, *inputs), [output], self._operations.reduce_scatter, output, inputs, op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    _reduce_scatter_base = reduce_scatter_single

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> dist.Work:
        op = opts.reduceOp if opts else _SUM
        jobs = [(output, tensor, reduction(op, tensor)) for output, tensor in zip(outputs, tensors, strict=True)]
        gpu = _one_gpu([self._check_whole(tensor, output) for output, tensor, _ in jobs])
        return self._start(opts, gpu, list(outputs), _each, self._operations.reduce_scatter_single, jobs)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        inputs = self._blocks(inputs, None)
        outputs = self._blocks(outputs, inputs[self._rank])
        return self._start(opts, gpu_of(*outputs, *inputs), outputs, self._operations.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> dist.Work:
        gpu = gpu_of(output, tensor)
        received, sent = self._lengths(output, output_rows), self._lengths(tensor, input_rows)
        return self._start(opts, gpu, [output], self._operations.all_to_all_single, output, tensor, received, sent)

    alltoall_base = all_to_all_single

    def gather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor, root = only(tensors), self._root(opts)
        outputs = self._blocks(only(output_lists), tensor) if root == self._rank else []
        return self._start(opts, gpu_of(tensor, *outputs), outputs, self._operations.gather, outputs, tensor, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        root = self._root(opts)
        gpu = self._check_whole(output, tensor) if root == self._rank else gpu_of(tensor)
        return self._start(opts, gpu, [output], self._operations.gather_single, output, tensor, root)

    gather_into_tensor = gather_single

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> dist.Work:
        output, root = only(outputs), self._root(opts)
        inputs = self._blocks(only(input_lists), output) if root == self._rank else []
        return self._start(opts, gpu_of(output, *inputs), [output], self._operations.scatter, output, inputs, root)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._start(opts, None, [], self._communicator.barrier)

    def _root(self, opts: Any) -> int:
        return self._peer(opts.rootRank if opts else 0)

    def _blocks(self, blocks: list[Tensor], own: Tensor | None) -> list[Tensor]:
        """Checks a list with a tensor for each rank, in which this rank's stands for `own`."""
        if len(blocks) != self._size:
            raise ValueError(f"expected a tensor for each of the group's {self._size} ranks, but got {len(blocks)}")
        if own is not None and blocks[self._rank].numel() != own.numel():
            raise ValueError(
                f"this rank's place in the list has {blocks[self._rank].numel()} elements, and its tensor {own.numel()}"
            )
        return list(blocks)

    def _check_whole(self, whole: Tensor, part: Tensor) -> torch.device | None:
        if whole.numel() != self._size * part.numel():
            raise ValueError(
                f"expected {self._size * part.numel()} elements, which is {part.numel()} for each of the group's "
                f"{self._size} ranks, but got {whole.numel()}"
            )
        return gpu_of(whole, part)

    def _lengths(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The bytes for each rank, from torch's split sizes."""
        total = tensor.size(0) if tensor.dim() else 1
        split = list(rows) or [total // self._size] * self._size
        if len(split) != self._size or sum(split) != total or min(split) < 0:
            how = f"as {split}" if rows else "evenly"
            raise ValueError(f"{total} rows cannot be split {how} among the group's {self._size} ranks")
        return [count * tensor.nbytes // max(total, 1) for count in split]


def _one_gpu(gpus: list[torch.device | None]) -> torch.device | None:
    if len(set(gpus)) != 1:
        raise ValueError("a coalesced collective needs at least one tensor, and all on one device")
    return gpus[0]


def _each(call: _Call, operation: Callable[..., None], jobs: list[tuple[Any, ...]]) -> None:
    for job in jobs:
        operation(call, *job)
