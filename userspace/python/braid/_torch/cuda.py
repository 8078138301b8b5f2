"""Works on CUDA tensors. As with NCCL, `wait` puts the caller's stream behind the operation and returns at once."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.futures import Future

from braid import _native
from braid._torch.origin import IN_STREAM, sources, this_thread
from braid._torch.tensors import Stage
from braid._torch.work import Finished, Receipt, Running, joined, seconds, translated

if TYPE_CHECKING:
    from braid._native import _Stream

_POLL_SECONDS = 0.001


def gpu_address() -> str | None:
    """On the PCI bus, of the GPU that the program has chosen."""
    if not torch.cuda.is_initialized():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def waits_block() -> bool:
    return os.environ.get("BRAID_BLOCKING_WAIT", "").strip().lower() not in ("", "0", "false", "no", "off")


def current_stream(gpu: int) -> _Stream:
    return gpu, torch.cuda.current_stream(gpu).cuda_stream


def precede(launch: _native.Launch, gpu: int) -> None:
    try:
        launch.precede(current_stream(gpu))
    except _native.Error as error:
        raise translated(error) from None


@cache
def _stream_of_futures(gpu: int, _home: int) -> torch.cuda.Stream:
    """One for each group, so that its futures wait for no other's operations."""
    return torch.cuda.Stream(gpu)


def _future(work: Finished, gpu: int, wait: Callable[[], object]) -> Future[Any]:
    """It is complete already, and holds an event that whoever uses it waits for."""
    future: Future[Any] = Future(devices=list(work._devices()))
    with torch.cuda.stream(_stream_of_futures(gpu, id(work._home))):
        wait()
        future.set_result(work._results)
    sources[future] = this_thread.source = IN_STREAM
    return future


class Enqueued(Running):
    def __init__(
        self,
        results: list[torch.Tensor],
        home: object,
        call: _native.Call,
        notices: _native.Queue,
        launch: _native.Launch,
        gpu: int,
    ) -> None:
        super().__init__(results, home, call, notices, [])
        self._launch, self._gpu = launch, gpu

    def wait(self, timeout: timedelta | None = None) -> bool:
        if seconds(timeout, None) or self.is_completed():
            super().wait(timeout)
        precede(self._launch, self._gpu)
        return True

    def get_future(self) -> Future[Any]:
        # A callback that DDP's C++ attaches would take a failed future's error for a tensor. The next call raises it.
        return _future(self, self._gpu, partial(precede, self._launch, self._gpu))


class AllEnqueued(Finished):
    """One work for several of a coalesced call or a batch."""

    def __init__(self, works: list[Finished]) -> None:
        super().__init__([tensor for work in works for tensor in work._results])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Future[Any]:
        self.wait()
        return _future(self, self._results[0].get_device(), self.wait)


def join(works: list[Finished]) -> Finished:
    is_enqueued = len(works) > 1 and any(isinstance(work, (Enqueued, EnqueuedReceipt, AllEnqueued)) for work in works)
    return AllEnqueued(works) if is_enqueued else joined(works)


class EnqueuedReceipt(Receipt):
    """The message lands in host memory, whether or not anybody waits."""

    def __init__(
        self,
        communicator: _native.Communicator,
        message: _native.Message,
        tensor: torch.Tensor,
        store: Callable[[], None],
        limit: float | None,
        peer: int,
    ) -> None:
        super().__init__(message, tensor, store, limit)
        self._communicator, self._limit, self._peer = communicator, limit, peer
        self._launch: _native.Launch | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        [tensor], has_failed = self._results, self._communicator.failure()
        if not (self._launch or self._steps) or (self._steps and (seconds(timeout, None) or has_failed)):
            return super().wait(timeout)
        gpu, stage = tensor.get_device(), Stage(tensor.device)
        if not self._launch:
            self._steps.clear()
            self._source.append(self._peer)
            self._launch = self._communicator.enqueue_arrival(
                self._message, self._limit, current_stream(gpu), stage.write(tensor), stage
            )
            self.finish(None)
        precede(self._launch, gpu)
        stage.store()
        return True

    def is_completed(self) -> bool:
        return self._launch.is_done() if self._launch else super().is_completed()

    def get_future(self) -> Future[Any]:
        gpu = self._results[0].get_device()
        # The copy must follow the tensor's last use in the caller's stream.
        self.wait()
        return _future(self, gpu, lambda: precede(self._launch, gpu) if self._launch else None)

    def is_over(self) -> bool:
        return self._launch.is_done() if self._launch else bool(self._claims)

    def has_landed_within(self, patience: float | None) -> bool:
        """True at once unless the GPU is waiting for it."""
        deadline = math.inf if patience is None else time.monotonic() + patience
        while self._launch and not (self._launch.is_done() or self._communicator.failure()):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
