"""A group's life, and its sends and receives."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from braid import _native
from braid._torch.operations import Operations
from braid._torch.process import process
from braid._torch.tensors import CPU, Stage, gpu_of, only
from braid._torch.work import Receipt, joined, seconds, translated

_is_deterministic = torch.are_deterministic_algorithms_enabled
# torch's tags are C ints.
_TAGS = range(2**31)


class Group:
    def _join(self, store: dist.Store, members: list[int], rank: int, name: str, timeout: timedelta) -> None:
        self._members = members
        self._rank = rank
        self._size = len(members)
        self._timeout = seconds(timeout, None)
        self._started = 0
        self._batch: list[dist.Work] | None = None
        self._communicator, self._sequencer = process.join(store, members, rank, name, self._timeout, self)
        self._operations = Operations(self._communicator, rank, self._size)

    def _start(
        self, opts: Any, gpu: torch.device | None, results: list[Tensor], action: Callable[..., None], *arguments: Any
    ) -> dist.Work:
        settings = (seconds(opts.timeout, self._timeout) if opts else self._timeout, _is_deterministic())
        self._started += 1
        work = self._sequencer.run(bool(opts) and not opts.asyncOp, gpu, results, settings, action, *arguments)
        if self._batch is not None:
            self._batch.append(work)
        return work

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
        """Messages bypass the sequencer, or two ranks that both send before they receive would wait for ever."""
        gpu_of(tensor)
        if tag not in _TAGS:
            raise ValueError(f"a tag runs from 0 to {_TAGS[-1]}, and {tag} does not")
        stage = Stage(CPU)
        try:
            work = Receipt(post(lend(stage, tensor), stage, peer, tag), tensor, stage.store, self._timeout)
        except _native.Error as error:
            raise translated(error) from None
        self._sequencer.messages.add(work)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Always names every missing rank. torch's C++ passes options, and its Python the time-out itself."""
        settings = (seconds(getattr(timeout, "timeout", timeout), self._timeout), False)
        self._sequencer.run(True, None, [], settings, self._communicator.monitored_barrier)

    def start_coalescing(self, _device: torch.device | None = None) -> None:
        self._batch = []

    def end_coalescing(self, _device: torch.device | None = None) -> dist.Work:
        works, self._batch = self._batch or [], None
        return joined(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout, None)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        """Fails whatever is in progress, here and on every other member, and leaves the group."""
        self._communicator.abort("the program aborted the group")
        if not self._sequencer.is_held_here():
            self.shutdown()

    def shutdown(self) -> None:
        process.leave(self._communicator)

    def getBackendName(self) -> str:
        return "braid"

    def _get_sequence_number_for_group(self) -> int:
        return self._started

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank already."""
