"""The object that torch gets. Newer releases let Python implement a `Backend`; older ones only a `ProcessGroup`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from braid._torch.collectives import Collectives
from braid._torch.tensors import CPU

# The first whose options all say whether a call blocks.
_OLDEST_TORCH = "2.8"
_IN_SHORT_FORMS = {torch.Tensor, torch.nn.Parameter, dist.ReduceOp.RedOpType, dist.ReduceOp}


class BraidBackend(Collectives, Backend):
    """One device's part of a torch process group, so it can stand beside NCCL, under torch's hooks and dispatcher."""

    def __init__(self, store: dist.Store, members: list[int], rank: int, name: str, timeout: timedelta) -> None:
        Backend.__init__(self, rank, len(members))
        self._options = Backend.Options("braid", timeout)
        self._join(store, members, rank, name, timeout)

    @property
    def options(self) -> Backend.Options:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: dist.Store, ranks: list[int], options: Backend.Options) -> BraidBackend | None:
        if self._rank not in ranks:
            return None
        members = [self._members[rank] for rank in ranks]
        return BraidBackend(store, members, ranks.index(self._rank), options.group_name, options._timeout)

    def eager_connect_single_device(self, _device: torch.device | None) -> None:
        """The group is connected once it exists."""

    def perform_nocolor_split(self, _device: torch.device | None) -> None:
        """Only a new group's members take part in making it."""


def _with_short_forms(name: str) -> Callable[..., dist.Work]:
    """Leaves such calls as `group.allreduce(tensor, op)` to torch, which makes the long form of them and calls back."""
    ours, torchs = getattr(Collectives, name), getattr(dist.ProcessGroup, name)

    def either(group: BraidProcessGroup, *arguments: Any, **keywords: Any) -> dist.Work:
        is_short = keywords or not _IN_SHORT_FORMS.isdisjoint(map(type, arguments))
        return (torchs if is_short else ours)(group, *arguments, **keywords)

    return either


class BraidProcessGroup(Collectives, dist.ProcessGroup):
    """A whole process group, with what torch would otherwise ask of the backends in it."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, members: list[int], rank: int, name: str, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, len(members))
        self._name = self._description = ""
        self._join(store, members, rank, name, timeout)

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU, torch.device("cuda")]

    def _get_backend(self, _device: torch.device) -> BraidProcessGroup:
        return self

    def _get_backend_name(self) -> str:
        return self.getBackendName()

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return False

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # The only ones for which torch 2.8 calls back.
    allreduce = _with_short_forms("allreduce")
    broadcast = _with_short_forms("broadcast")
    allgather = _with_short_forms("allgather")
    reduce_scatter = _with_short_forms("reduce_scatter")

    _start_coalescing = Collectives.start_coalescing
    _end_coalescing = Collectives.end_coalescing


@cache
def can_implement_backend() -> bool:
    try:
        type("Probe", (Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


def create(options: Any, config: dist.BackendConfig | None) -> BraidBackend | BraidProcessGroup:
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(f"braid needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}")
    if config and set(config.get_device_backend_map().values()) != {"braid"} and not can_implement_backend():
        raise ValueError(
            f'torch {torch.__version__} would drop the other backend of "{config}". Upgrade torch, or start with that '
            'backend alone and add new_group(backend="braid")'
        )
    members = list(options.global_ranks_in_group) or list(range(options.group_size))
    kind = BraidBackend if can_implement_backend() else BraidProcessGroup
    return kind(options.store, members, options.group_rank, options.group_id, options.timeout)
