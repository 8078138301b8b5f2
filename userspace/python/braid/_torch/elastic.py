"""Groups that lose and gain ranks, for `enable_reconfigure=True`. Ranks that stay keep their connections."""

from __future__ import annotations

import secrets
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from braid._torch.classes import BraidBackend, GroupOfBackend
from braid._torch.process import process
from braid._torch.scheduler import BARRIER
from braid._torch.work import seconds

# How long the ranks of the old group have to take this one's last messages.
_LINGER_SECONDS = 1.0


class ElasticBackend(BraidBackend):
    supports_reconfigure = True

    def __init__(self, options: Any) -> None:
        self._rank, self._size, self._name = options.group_rank, options.group_size, options.group_id
        Backend.__init__(self, self._rank, self._size)
        self._options, self._timeout = Backend.Options("braid", options.timeout), seconds(options.timeout, None)
        self._endpoints = [process.listen(options.store, self._rank, self._size, self)]
        # The word after the address tells this group from others on the endpoint.
        self._handle = f"{self._endpoints[0].address} {secrets.token_hex(8)}"

    def __getattr__(self, name: str) -> Any:
        if name in ("_communicator", "_scheduler", "_membership"):
            raise dist.DistBackendError("braid: the group has no members yet; call torch.distributed._reconfigure")
        raise AttributeError(name)

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> dist.Work:
        handles = sorted(opts.handles) if isinstance(opts.handles, set) else list(opts.handles)
        if handles.count(self._handle) != 1 or len(set(handles)) != len(handles):
            raise ValueError("the handles must include this rank's own, and each only once")
        if not self._endpoints:
            raise dist.DistBackendError("braid: the group was destroyed; make a new one")
        members = [(rank, handle.partition(" ")[0]) for rank, handle in enumerate(handles)]
        new = process.join_known(self._endpoints[0], members, [opts.uuid, handles], self._name, self._is_default())
        old = vars(self).get("_membership")
        self._enter(new, self._options._timeout)
        # A program that goes on after a failure must hear of it before it uses the result.
        self._scheduler.waits_block = True
        work = self._scheduler.start(False, seconds(opts.timeout, self._timeout), BARRIER, [], [])
        if old:
            process.leave(old, 0, "the group was reconfigured", _LINGER_SECONDS)
        return work

    def abort(self) -> None:
        """It can be reconfigured afterwards."""
        if old := vars(self).get("_membership"):
            old.communicator.abort("the program aborted the group")

    def shutdown(self) -> None:
        if "_membership" in vars(self):
            super().shutdown()
        while self._endpoints:
            process.stop_listening(self._endpoints.pop(), self)

    def _get_sequence_number_for_group(self) -> int:
        return super()._get_sequence_number_for_group() if "_membership" in vars(self) else 0


class ElasticGroup(GroupOfBackend):
    """A backend's rank and size are fixed, so the group answers for them."""

    def getRank(self) -> int:
        return self._backend._rank

    def getSize(self) -> int:
        return self._backend._size


def create(options: Any) -> ElasticGroup:
    theirs = options.process_group
    return ElasticGroup(theirs.get_group_store(), ElasticBackend(options), theirs.bound_device_id)
