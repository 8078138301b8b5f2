"""torch's one-sided transport interface: `new_transport("braid", "cpu")` finds this by its entry point."""

from __future__ import annotations

import asyncio
import builtins
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed._transport._api import Notification, Transport, _slice_range, _subrange
from torch.distributed._transport._work import _FutureWork, _validate_timeout

from braid import _native
from braid._torch import routing, tensors

__all__ = ["BraidTransport", "Memory", "MutableView", "RemoteBuffer", "View"]

_View = TypeVar("_View", bound="View")
# How often a wait for notifications looks for Ctrl-C and for the transport's closing.
_TICK_SECONDS = 0.05


@dataclass(frozen=True)
class View:
    _memory: Memory
    _offset: int
    _length: int

    def size(self) -> int:
        return self._length

    def slice(self: _View, offset: int | None = None, length: int | None = None) -> _View:
        start, size = _subrange(self._length, offset, length, "view")
        return replace(self, _offset=self._offset + start, _length=size)

    def __getitem__(self: _View, key: builtins.slice) -> _View:
        return self.slice(*_slice_range(self._length, key))


class MutableView(View):
    @property
    def writable(self) -> Literal[True]:
        return True


@dataclass(frozen=True)
class RemoteBuffer:
    """Whoever has it and its owner's `bind()` may read and write those bytes."""

    _descriptor: _native.Descriptor

    @property
    def peer_id(self) -> str:
        return self._descriptor.peer()

    def serialize(self) -> bytes:
        return self._descriptor.to_bytes()

    @classmethod
    def deserialize(cls, data: bytes) -> RemoteBuffer:
        return cls(_native.Descriptor(data))

    def slice(self, offset: int | None = None, length: int | None = None) -> RemoteBuffer:
        return RemoteBuffer(
            self._descriptor.slice(*_subrange(self._descriptor.size(), offset, length, "remote buffer"))
        )

    def __getitem__(self, key: builtins.slice) -> RemoteBuffer:
        return self.slice(*_slice_range(self._descriptor.size(), key))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteBuffer.deserialize, (self.serialize(),)


class Memory:
    def __init__(self, native: _native.Memory, size: int, peer_id: str) -> None:
        self._native, self._size, self._peer_id, self._remote = native, size, peer_id, RemoteBuffer(native.grant())

    def to_view(self, offset: int | None = None, length: int | None = None) -> View:
        return View(self, *_subrange(self._size, offset, length))

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> MutableView:
        return MutableView(self, *_subrange(self._size, offset, length))

    def to_remote_buffer(self, *, timeout: float | None = None) -> RemoteBuffer:
        _validate_timeout(timeout)
        return self._remote


def _settle(agent: _native.Agent, pending: dict[int, Future[None]]) -> None:
    """Runs on a thread of its own, since callbacks need the GIL and the agent's thread must not wait for that."""
    while ended := agent.ended():
        for number, error in ended:
            if error is None:
                pending[number].set_result(None)
            else:
                pending[number].set_exception(dist.DistBackendError(error))
            del pending[number]


def _stop(agent: _native.Agent, thread: threading.Thread) -> None:
    agent.close()
    if thread is not threading.current_thread():
        thread.join()


class BraidTransport(Transport):
    """`timeout` is the default of every wait, in seconds. `ifname` takes the place of `BRAID_IFNAME`."""

    def __init__(
        self, device: torch.device | str | None = None, *, timeout: float | None = None, ifname: str | None = None
    ) -> None:
        super().__init__(device)
        _validate_timeout(timeout)
        self._default_timeout = timeout
        self._agent = _native.Agent(ifname, routing.interface_patterns())
        self._memories: dict[tuple[int | None, int, int], Memory] = {}
        self._pending: dict[int, Future[None]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._is_connected = self._is_closing = False
        thread = threading.Thread(
            target=_settle, args=(self._agent, self._pending), name="braid-transport", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._agent, thread)

    @staticmethod
    def supported() -> bool:
        return True

    def _check(self, timeout: float | None) -> float | None:
        _validate_timeout(timeout)
        if self._is_closing:
            raise RuntimeError("the transport is closed; make a new one")
        return self._default_timeout if timeout is None else timeout

    def bind(self, *, timeout: float | None = None) -> bytes:
        self._check(timeout)
        return self._agent.address.encode()

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        self._check(timeout)
        self._agent.connect(peer_url.decode(errors="replace"))
        self._is_connected = True
        return 0

    def connected(self) -> bool:
        return self._is_connected and not self._is_closing

    @property
    def peer_id(self) -> str:
        return self._agent.id

    def stats(self) -> dict[str, int]:
        """The endpoint's counters, such as `bytes_sent` and `tcp_bytes_sent`."""
        return self._agent.counters()

    def register_memory(self, tensor: torch.Tensor, *, timeout: float | None = None) -> Memory:
        self._check(timeout)
        self._check_device(tensor.device)
        if not ((tensor.is_cpu or tensor.is_cuda) and tensors.is_dense(tensor) and tensors.is_flat(tensor)):
            raise ValueError("braid registers contiguous CPU and CUDA tensors; call contiguous() first")
        key = gpu, address, size = tensor.get_device() if tensor.is_cuda else None, tensor.data_ptr(), tensor.nbytes
        with self._lock:
            if key not in self._memories:
                native = self._agent.register((address, size), gpu, tensor.untyped_storage())
                self._memories[key] = Memory(native, size, self.peer_id)
            return self._memories[key]

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        self._check(timeout)
        self._check_own(memory)
        with self._lock:
            self._memories = {key: other for key, other in self._memories.items() if other is not memory}
        memory._native.close()

    def _check_own(self, memory: Memory) -> None:
        if not isinstance(memory, Memory) or memory._peer_id != self.peer_id:
            raise ValueError("the memory is registered with another transport")

    def _check_transfer(self, local_buffer: View, remote_buffer: RemoteBuffer, *, mutable: bool) -> None:
        if not isinstance(local_buffer, MutableView if mutable else View) or not isinstance(
            remote_buffer, RemoteBuffer
        ):
            raise TypeError(f"expected braid's to_{'mutable_' * mutable}view() and to_remote_buffer()")
        self._check_own(local_buffer._memory)

    def _begin(self, start: Callable[[int], None], timeout: float | None) -> dist.Work:
        future: Future[None] = Future()
        with self._lock:
            work = _FutureWork(future, self._check(timeout))
            self._pending[number := next(self._numbers)] = future
            try:
                start(number)
            except Exception:
                del self._pending[number]
                raise
        return work

    def _transfer(
        self,
        writes: bool,
        blocks: Sequence[tuple[View, RemoteBuffer]],
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | dist.Work:
        if notification is not None:
            self._check_notification(notification)
        for view, remote in blocks:
            self._check_transfer(view, remote, mutable=not writes)
        native = [(view._memory._native, view._offset, view._length, remote._descriptor) for view, remote in blocks]
        work = self._begin(lambda number: self._agent.transfer(number, writes, native, notification or b""), timeout)
        if async_op:
            return work
        work.wait()
        return 0

    def write(self, local_buffer: View, remote_buffer: RemoteBuffer, **options: Any) -> int | dist.Work:
        return self._transfer(True, [(local_buffer, remote_buffer)], **options)

    def read(self, local_buffer: MutableView, remote_buffer: RemoteBuffer, **options: Any) -> int | dist.Work:
        return self._transfer(False, [(local_buffer, remote_buffer)], **options)

    def write_batch(self, blocks: Sequence[tuple[View, RemoteBuffer]], **options: Any) -> int | dist.Work:
        """Like `write`, for many blocks of one peer. torch's interface has no such call."""
        return self._transfer(True, blocks, **options)

    def read_batch(self, blocks: Sequence[tuple[MutableView, RemoteBuffer]], **options: Any) -> int | dist.Work:
        """Like `read`, for many blocks of one peer."""
        return self._transfer(False, blocks, **options)

    def max_notification_size(self) -> int:
        return _native.Agent.NOTIFICATION_MAX

    def send_notification(self, peer: str, payload: bytes, *, timeout: float | None = None) -> dist.Work:
        self._check_notification(payload)
        return self._begin(lambda number: self._agent.notify(number, peer, payload), timeout)

    def wait_notifications(self, *, timeout: float | None = None) -> list[Notification]:
        timeout = self._check(timeout)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            if (received := self._agent.notifications(min(left, _TICK_SECONDS))) or not left:
                return [Notification(*each) for each in received]
            self._check(None)

    def close(self, *, timeout: float | None = None) -> None:
        _validate_timeout(timeout)
        self._close_cuda_streams()
        with self._lock:
            self._is_closing = True
        if wait(list(self._pending.values()), self._default_timeout if timeout is None else timeout).not_done:
            raise TimeoutError("transfers are still pending; call close again")
        while self._memories:
            self._memories.popitem()[1]._native.close()
        self._stop()

    async def close_async(self, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.close, timeout=timeout)
