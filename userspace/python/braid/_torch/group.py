"""A group's life, and its sends and receives."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from braid import _native
from braid._torch import cuda
from braid._torch.process import Membership, process
from braid._torch.tensors import CPU, Stage, check_together, only
from braid._torch.work import Receipt, begin_span, seconds, translated

# torch's tags are C ints.
_TAGS = range(2**31)


class Group:
    _batch: list[dist.Work] | None = None

    def _enter(self, membership: Membership, timeout: timedelta) -> None:
        self._membership, self._timeout = membership, seconds(timeout, None)
        self._rank, self._size = membership.place, len(membership.members)
        self._communicator, self._scheduler = membership.communicator, membership.scheduler
        # Some releases of torch keep only this object's C++ half alive.
        membership.owners.append(self)

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    def send(self, tensors: list[Tensor], destination: int, tag: int = 0) -> dist.Work:
        return self._post(self._communicator.send, Stage.read, only(tensors), self._peer(destination), tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> dist.Work:
        return self._post(self._communicator.recv, Stage.write, only(tensors), self._peer(source), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        return self._post(self._communicator.recv, Stage.write, only(tensors), None, tag)

    def _post(
        self, post: Callable[..., _native.Message], lend: Callable[..., Any], tensor: Tensor, peer: int | None, tag: int
    ) -> dist.Work:
        """Messages have no number, or two ranks that both send before they receive would wait for ever."""
        check_together([tensor])
        if tag not in _TAGS:
            raise ValueError(f"a tag runs from 0 to {_TAGS[-1]}, and {tag} does not")
        stage = Stage(CPU)
        try:
            message = post(lend(stage, tensor), stage, peer, tag)
        except _native.Error as error:
            raise translated(error) from None
        if tensor.is_cuda and lend is Stage.write and peer is not None and not self._scheduler.waits_block:
            arrival = cuda.EnqueuedReceipt(self._communicator, message, tensor, stage.store, self._timeout, peer)
            work: Receipt = arrival
            self._scheduler.arrivals[:] = [*(each for each in self._scheduler.arrivals if not each.is_over()), arrival]
        else:
            work = Receipt(message, tensor, stage.store, self._timeout)
        if profiler._is_profiler_enabled:
            work.when_ended(begin_span("recvAnySource" if peer is None else post.__name__, [tensor]))
        self._scheduler.messages.add(work)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def start_coalescing(self, _device: torch.device | None = None) -> None:
        self._batch = []

    def end_coalescing(self, _device: torch.device | None = None) -> dist.Work:
        works, self._batch = self._batch or [], None
        return cuda.join(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout, None)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        """Fails whatever is in progress, here and on every other member, and leaves the group."""
        self._communicator.abort("the program aborted the group")
        if not self._scheduler.is_needed_here():
            self.shutdown()

    def shutdown(self) -> None:
        process.leave(self._membership)

    def getBackendName(self) -> str:
        return "braid"

    def _get_sequence_number_for_group(self) -> int:
        return self._communicator.count()

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank already."""
