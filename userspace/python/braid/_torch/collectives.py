"""The collectives under the names and signatures by which torch calls them. Arguments are checked before any starts.

torch has renamed several between releases, so those have both names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from braid._torch import cuda
from braid._torch.group import Group
from braid._torch.scheduler import BARRIER
from braid._torch.staging import SPARSE_SIZE, Cuts, Staged, all_reduce_sparse, all_reduce_together
from braid._torch.tensors import TYPE_NAMES, check_together, is_plain, only, reduction, type_name
from braid._torch.work import ALREADY_DONE, seconds

if TYPE_CHECKING:
    from braid._native import _What

_NO_TIME = timedelta(0)
# The commonest, by type and by the hash of the reduction, which is the quickest thing to ask of it.
_PLAIN_ALL_REDUCES: dict[tuple[torch.dtype, int], _What] = {
    (dtype, hash(dist.ReduceOp(getattr(dist.ReduceOp, name)))): ("all_reduce", kind, (name, 1.0), 0)
    for dtype, kind in TYPE_NAMES.items()
    for name in ("SUM", "AVG", "MIN", "MAX")
    if not dtype.is_complex
}


class Collectives(Group):
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        if opts and not opts.asyncOp and self._batch is None and is_plain(tensor):
            # Small ones are so quick that the general way would show.
            what = _PLAIN_ALL_REDUCES.get((tensor.dtype, hash(opts.reduceOp)))
            timeout = self._timeout if opts.timeout <= _NO_TIME else seconds(opts.timeout, None)
            if what and self._scheduler.run_in_place(timeout, what, tensors):
                return ALREADY_DONE
        op = reduction(opts, tensor)
        what = ("all_reduce", type_name(tensor), op, 0)
        if not tensor.is_sparse:
            return self._start(opts, what, [], [tensor])
        if op[0] not in ("SUM", "AVG"):
            raise ValueError(f"a sparse tensor can be reduced by SUM or AVG, not {op[0]}")
        staged = Staged(SPARSE_SIZE, partial(all_reduce_sparse, tensor, op, self._rank, self._size))
        return self._start(opts, what, [], [tensor], staged=staged)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        op, *_ = _check_coalesced([[tensor] for tensor in tensors], opts, reduces=True)
        if tensors[0].is_cuda:
            return self._each(Collectives.allreduce, [([tensor],) for tensor in tensors], opts)
        staged = Staged(sum(tensor.nbytes for tensor in tensors), partial(all_reduce_together, list(tensors), op))
        what = ("all_reduce", type_name(tensors[0]), op, 0)
        return self._start(opts, what, [], list(tensors), staged=staged if len(tensors) > 1 else None)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        return self._start(opts, ("reduce", type_name(tensor), reduction(opts, tensor), self._root(opts)), [], [tensor])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        return self._start(opts, ("broadcast", type_name(tensor), None, self._root(opts)), [], [tensor])

    def allgather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor = only(tensors)
        outputs = self._blocks(only(output_lists), tensor)
        return self._start(opts, ("all_gather", type_name(tensor), None, 0), [tensor], outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        cuts: Cuts = (None, self._even_cuts(output, tensor))
        return self._start(opts, ("all_gather", type_name(tensor), None, 0), [tensor], [output], cuts)

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        _check_coalesced(pairs := list(zip(outputs, tensors, strict=True)), opts)
        for output, tensor in pairs:
            self._even_cuts(output, tensor)
        return self._each(Collectives.all_gather_single, pairs, opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def allgather_coalesced(self, by_rank: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        by_tensor = zip(*by_rank, strict=True)
        pairs = [([self._blocks(outputs, own)], [own]) for outputs, own in zip(by_tensor, tensors, strict=True)]
        _check_coalesced([[*own, *outputs] for [outputs], own in pairs], opts)
        work = self._each(Collectives.allgather, pairs, opts)
        work._results = [output for outputs in by_rank for output in outputs]
        return work

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> dist.Work:
        output = only(outputs)
        inputs = self._blocks(only(input_lists), output)
        return self._start(opts, ("reduce_scatter", type_name(output), reduction(opts, output), 0), inputs, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        what = ("reduce_scatter", type_name(output), reduction(opts, output), 0)
        return self._start(opts, what, [tensor], [output], (self._even_cuts(tensor, output), None))

    _reduce_scatter_base = reduce_scatter_single

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> dist.Work:
        _check_coalesced(pairs := list(zip(outputs, tensors, strict=True)), opts, reduces=True)
        for output, tensor in pairs:
            self._even_cuts(tensor, output)
        return self._each(Collectives.reduce_scatter_single, pairs, opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        inputs = self._blocks(inputs, None)
        outputs = self._blocks(outputs, inputs[self._rank])
        return self._start(opts, ("all_to_all", type_name(inputs[0]), None, 0), inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> dist.Work:
        check_together([output, tensor])
        cuts = self._lengths(tensor, input_rows), self._lengths(output, output_rows)
        return self._start(opts, ("all_to_all", type_name(tensor), None, 0), [tensor], [output], cuts)

    alltoall_base = all_to_all_single

    def gather(self, output_lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> dist.Work:
        tensor, root = only(tensors), self._root(opts)
        outputs = self._blocks(only(output_lists), tensor) if root == self._rank else []
        return self._start(opts, ("gather", type_name(tensor), None, root), [tensor], outputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        what = ("gather", type_name(tensor), None, self._root(opts))
        if what[3] == self._rank:
            return self._start(opts, what, [tensor], [output], (None, self._even_cuts(output, tensor)))
        (work := self._start(opts, what, [tensor], []))._results = [output]
        return work

    gather_into_tensor = gather_single

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None) -> dist.Work:
        output, root = only(outputs), self._root(opts)
        inputs = self._blocks(only(input_lists), output) if root == self._rank else []
        return self._start(opts, ("scatter", type_name(output), None, root), inputs, [output])

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._start(opts, BARRIER, [], [])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Always names every missing rank. torch's C++ passes options, and its Python the time-out itself."""
        timeout = getattr(timeout, "timeout", timeout)
        # Here alone, zero is a time-out that has passed.
        limit = 0.0 if timeout is not None and not timeout else seconds(timeout, self._timeout)
        try:
            self._scheduler.start(True, limit, BARRIER, [], [])
        except dist.DistBackendError as error:
            raise dist.DistBackendError(f"{error}{self._as_gloo_says(str(error), limit, wait_all_ranks)}") from None

    def _as_gloo_says(self, cause: str, limit: float | None, wait_all_ranks: bool) -> str:
        """Programs look for these phrases."""
        if not (found := re.search(r"ranks? ([-\d, ]+) never arrived", cause)):
            return ""
        runs = [[int(end) for end in run.split("-")] for run in found[1].split(", ")]
        missing = [str(rank) for run in runs for rank in range(run[0], run[-1] + 1)]
        who = f"Ranks {', '.join(missing)}" if wait_all_ranks else f"Rank {missing[0]}"
        phrases = [f"{who} failed to pass monitoredBarrier"]
        if limit == 0:
            phrases.append(f"Rank {self._rank} timed out in monitoredBarrier")
        elif self._rank:
            reached = f"Rank {self._rank} successfully reached monitoredBarrier"
            phrases.append(f"{reached}, but received errors while waiting for send/recv from rank 0")
        return f" (as Gloo would put it: {'; '.join(phrases)})"

    def _start(
        self,
        opts: Any,
        what: _What,
        inputs: list[Tensor],
        outputs: list[Tensor],
        cuts: Cuts = (None, None),
        staged: Staged | None = None,
    ) -> dist.Work:
        if not staged and (inputs or (outputs and not is_plain(outputs[0]))):
            check_together(outputs + inputs)
        blocking, timeout = (not opts.asyncOp, seconds(opts.timeout, self._timeout)) if opts else (False, self._timeout)
        work = self._scheduler.start(blocking, timeout, what, inputs, outputs, cuts, staged)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _each(self, start: Callable[..., dist.Work], arguments: Iterable[Any], opts: Any) -> dist.Work:
        return cuda.join([start(self, *each, opts) for each in arguments])

    def _root(self, opts: Any) -> int:
        return self._peer(opts.rootRank if opts else 0)

    def _blocks(self, blocks: Iterable[Tensor], own: Tensor | None) -> list[Tensor]:
        """Checks a list with a tensor for each rank, in which this rank's stands for `own`."""
        if len(blocks := list(blocks)) != self._size:
            raise ValueError(f"expected a tensor for each of the group's {self._size} ranks, but got {len(blocks)}")
        if own is not None and blocks[self._rank].numel() != own.numel():
            raise ValueError(
                f"this rank's place in the list has {blocks[self._rank].numel()} elements, and its tensor {own.numel()}"
            )
        return blocks

    def _even_cuts(self, whole: Tensor, part: Tensor) -> list[int]:
        if whole.numel() != self._size * part.numel():
            raise ValueError(
                f"expected {self._size * part.numel()} elements, which is {part.numel()} for each of the group's "
                f"{self._size} ranks, but got {whole.numel()}"
            )
        return [part.numel() * part.element_size()] * self._size

    def _lengths(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The bytes for each rank, from torch's split sizes."""
        total = tensor.size(0) if tensor.dim() else 1
        split = list(rows) or [total // self._size] * self._size
        if len(split) != self._size or sum(split) != total or min(split) < 0:
            how = f"as {split}" if rows else "evenly"
            raise ValueError(f"{total} rows cannot be split {how} among the group's {self._size} ranks")
        return [count * tensor.nbytes // max(total, 1) for count in split]


def _check_coalesced(parts: list[Any], opts: Any, reduces: bool = False) -> list[Any]:
    """Checks each part's tensors before any starts, and returns the parts' reductions."""
    for tensors in parts:
        check_together(tensors)
    if len({tensors[0].device for tensors in parts}) != 1:
        raise ValueError("a coalesced collective needs at least one tensor, and all on one device")
    return [reduction(opts, tensors[0]) for tensors in parts if reduces]
