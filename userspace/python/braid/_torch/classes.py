"""The object that torch gets. Newer releases let Python implement a `Backend`; older ones only a `ProcessGroup`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.nn.parallel import DistributedDataParallel

from braid._torch.collectives import Collectives
from braid._torch.process import Membership, process
from braid._torch.tensors import CPU
from braid._torch.work import seconds

# The first whose options all say whether a call blocks.
_OLDEST_TORCH = "2.8"
_IN_SHORT_FORMS = {torch.Tensor, torch.nn.Parameter, dist.ReduceOp.RedOpType, dist.ReduceOp}
_DEVICES = [CPU, torch.device("cuda")]
_SHRINK_ABORT = 1


class BraidBackend(Collectives, Backend):
    """One device's part of a torch process group, so it can stand beside NCCL, under torch's hooks and dispatcher."""

    def __init__(self, membership: Membership, timeout: timedelta) -> None:
        Backend.__init__(self, membership.place, len(membership.members))
        self._options = Backend.Options("braid", timeout)
        self._enter(membership, timeout)

    @property
    def options(self) -> Backend.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        Collectives.set_timeout(self, timeout)

    _set_default_timeout = set_timeout
    supports_splitting = supports_shrinking = True

    def split(self, store: dist.Store, ranks: list[int], options: Backend.Options) -> BraidBackend | None:
        if self._rank not in ranks:
            return None
        members, timeout = [self._membership.members[rank][0] for rank in ranks], options._timeout
        place = ranks.index(self._rank)
        return BraidBackend(process.join(store, members, place, options.group_name, seconds(timeout, None)), timeout)

    def shrink(self, excluded: list[int], flags: int = 0, options: Backend.Options | None = None) -> BraidBackend:
        """Needs neither the store nor the ranks that are left out."""
        if flags & _SHRINK_ABORT:
            self._communicator.abort("the group was shrunk")
        old, timeout = self._membership, (options or self._options)._timeout
        members = [member for rank, member in enumerate(old.members) if rank not in excluded]
        if is_default := self._is_default():
            members = list(enumerate(address for _, address in members))
        membership = process.join_known(old.endpoint, members, [old.channel, excluded], old.name, is_default)
        process.greet(membership, seconds(timeout, None))
        return BraidBackend(membership, timeout)

    def _is_default(self) -> bool:
        world = dist.group.WORLD
        return world is not None and any(world._get_backend(device) is self for device in world._device_types)

    def eager_connect_single_device(self, _device: torch.device | None) -> None:
        """The group is connected once it exists."""

    def perform_nocolor_split(self, _device: torch.device | None) -> None:
        """Only a new group's members take part in making it."""


class GroupOfBackend(dist.ProcessGroup):
    """For where torch does not put the backend in a group itself."""

    def __init__(self, store: dist.Store, backend: BraidBackend, device: torch.device | None = None) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend, self.bound_device_id = backend, device
        self._set_default_backend(self.BackendType.CUSTOM)
        for each in _DEVICES:
            self._register_backend(each, self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return "braid"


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

    def __init__(self, membership: Membership, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, membership.place, len(membership.members))
        self._name = self._description = ""
        self._enter(membership, timeout)

    @property
    def _device_types(self) -> list[torch.device]:
        return list(_DEVICES)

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


def whole_group(store: dist.Store, membership: Membership, timeout: timedelta) -> dist.ProcessGroup:
    if can_implement_backend():
        return GroupOfBackend(store, BraidBackend(membership, timeout))
    return BraidProcessGroup(membership, timeout)


@cache
def _name_in_ddps_log() -> None:
    """torch calls every backend but its own "custom" there. A subclass of its group could say otherwise, but would add
    several microseconds to each collective."""
    torchs = DistributedDataParallel._get_ddp_logging_data

    def logging_data(model: DistributedDataParallel) -> dict[str, Any]:
        data: dict[str, Any] = torchs(model)
        group = model.process_group
        if any(
            isinstance(group._get_backend(device), BraidBackend)
            for device in group._device_types
            if device.type == model.device_type
        ):
            data["backend_name"] = "braid"
        return data

    DistributedDataParallel._get_ddp_logging_data = logging_data


@cache
def _route_set_timeout() -> None:
    """Older torch passes a new time-out only to the backends that it knows by class."""
    torchs = dist.distributed_c10d._set_pg_timeout

    def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        target = group or dist.group.WORLD
        target.set_timeout(timeout) if isinstance(target, BraidProcessGroup) else torchs(timeout, group)

    dist.distributed_c10d._set_pg_timeout = set_pg_timeout


def create(options: Any, config: dist.BackendConfig | None) -> BraidBackend | BraidProcessGroup:
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(f"braid needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}")
    if config and set(config.get_device_backend_map().values()) != {"braid"} and not can_implement_backend():
        raise ValueError(
            f'torch {torch.__version__} would drop the other backend of "{config}". Upgrade torch, or start with that '
            'backend alone and add new_group(backend="braid")'
        )
    members, timeout = list(options.global_ranks_in_group) or list(range(options.group_size)), options.timeout
    membership = process.join(options.store, members, options.group_rank, options.group_id, seconds(timeout, None))
    if can_implement_backend():
        _name_in_ddps_log()
        return BraidBackend(membership, timeout)
    _route_set_timeout()
    return BraidProcessGroup(membership, timeout)
