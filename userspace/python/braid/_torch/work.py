"""The `Work` objects that operations return."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.futures import Future

from braid import _native
from braid._torch.origin import Source, next_moment, sources, this_thread

if TYPE_CHECKING:
    from braid._torch.sequencer import Sequencer

# torch's own, before `callbacks` wraps it.
_then = torch._C.Future.then


def translated(error: _native.Error) -> Exception:
    failure: Exception = dist.DistBackendError(f"braid: {error}")
    return failure


def seconds(timeout: timedelta | None, default: float | None) -> float | None:
    """torch says "none given" with zero or less."""
    given = timeout.total_seconds() if timeout else 0.0
    return min(given, threading.TIMEOUT_MAX) if given > 0 else default


class Finished(dist.Work):
    """An operation that has succeeded, and the base of those that may not have yet."""

    _error: BaseException | None = None
    moment = 0

    def __init__(self, results: list[torch.Tensor], home: Sequencer | None = None, call: int = 0) -> None:
        super().__init__()
        self._results, self._home, self._call = results, home, call

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=list(self._devices()))
        future.set_result(self._results)
        return self._marked(future)

    def _devices(self) -> frozenset[torch.device]:
        return frozenset(tensor.device for tensor in self._results if tensor.is_cuda)

    def _marked(self, future: Future[Any], *followers: list[Pending]) -> Future[Any]:
        sources[future] = this_thread.source = Source(self._home, self._call, self.moment, self._devices(), followers)
        return future


class Pending(Finished):
    """An operation that another thread will finish."""

    def __init__(self, results: list[torch.Tensor], home: Sequencer | None = None, call: int = 0) -> None:
        super().__init__(results, home, call)
        self.moment = next_moment()
        # Its futures' callbacks that were put off. Programs count on those having run when `wait` returns.
        self._followers: list[Pending] = []
        self._lock = threading.Lock()
        self._finisher: int | None = None
        self._futures: list[Future[Any]] = []
        # Held until the futures are complete too. It is much cheaper than an Event.
        self._running = threading.Lock()
        self._running.acquire()
        self._is_settled = False

    def finish(self, error: BaseException | None) -> None:
        with self._lock:
            self._error, self._finisher = error, threading.get_ident()
            futures, self._futures = self._futures, []
        try:
            for future in futures:
                self._complete(future)
        finally:
            self._is_settled = True
            self._running.release()

    def finish_by(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self.finish(error)
        else:
            self.finish(None)

    def has_ended_by(self, deadline: float | None) -> bool:
        if not self._is_settled:
            patience = -1 if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
            if not self._running.acquire(timeout=patience):
                return False
            self._running.release()
        return True

    def _complete(self, future: Future[Any]) -> None:
        if self._error is None:
            future.set_result(self._results)
        else:
            future.set_exception(self._error if isinstance(self._error, Exception) else RuntimeError(repr(self._error)))

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout, None)
        deadline = limit and time.monotonic() + limit
        # A future's callback may wait for its own work.
        own = [] if self._finisher == threading.get_ident() else [self]
        for work in own if this_thread.callback else own + self._followers:
            if not work.has_ended_by(deadline):
                raise dist.DistBackendError(
                    f"braid: wait() timed out after {limit:g} s. The operation goes on until the group's own "
                    "time-out, which names the ranks that never arrived"
                )
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._finisher is not None

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=list(self._devices()))
        with self._lock:
            if is_running := self._finisher is None:
                self._futures.append(future)
        if not is_running:
            self._complete(future)
        # Older torch keeps a future's exception as its value, which DDP's C++ takes for a tensor. What a callback
        # raises is a real error.
        if not hasattr(future, "_set_exception"):
            future = _then(future, lambda done: done.wait())
        return self._marked(future, self._followers)


class Awaited(Pending):
    """An operation that goes on by itself, and is finished by whoever first asks for its outcome."""

    def __init__(
        self, results: list[torch.Tensor], is_done: Callable[[], bool], conclude: Callable[[timedelta | None], None]
    ) -> None:
        super().__init__(results)
        self._steps: tuple[Callable[[], bool], Callable[[timedelta | None], None]] | None = (is_done, conclude)
        self._waiter: threading.Thread | None = None

    def _conclude(self, timeout: timedelta | None = None) -> None:
        with self._lock:
            steps, self._steps = self._steps, None
        if steps:
            try:
                steps[1](timeout)
            except BaseException as error:
                self.finish(translated(error) if isinstance(error, _native.Error) else error)
            else:
                self.finish(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._conclude(timeout)
        return super().wait(timeout)

    def is_completed(self) -> bool:
        with self._lock:
            is_done = self._steps is not None and self._steps[0]()
        if is_done:
            self._conclude()
        return super().is_completed()

    def get_future(self) -> Future[Any]:
        future = super().get_future()
        if not self.is_completed() and not self._waiter:
            self._waiter = threading.Thread(target=self._conclude, name="braid-future", daemon=True)
            self._waiter.start()
        return future

    def abandon(self) -> None:
        """Lets go of the operation, which would keep the endpoint open, unless some thread is waiting for it."""
        self.is_completed()
        with self._lock:
            steps, self._steps = self._steps, None
        if steps:
            self.finish(dist.DistBackendError("braid: the group was destroyed before this message's wait()"))

    def is_left_alone_within(self, patience: float | None) -> bool:
        if self._waiter and self._waiter is not threading.current_thread():
            self._waiter.join(patience)
        elif not self.is_completed() and self._running.acquire(timeout=-1 if patience is None else patience):
            self._running.release()
        return self.is_completed()


class Receipt(Awaited):
    """A send or a receive, which knows afterwards who was at the other end."""

    def __init__(self, message: _native.Message, tensor: torch.Tensor, store: Callable[[], None], limit: float | None):
        # A list, so that the closure does not refer to the work and keep the tensor alive in a cycle.
        source: list[int] = []

        def conclude(timeout: timedelta | None) -> None:
            source.append(message.wait(seconds(timeout, limit)))
            store()

        super().__init__([tensor], message.is_done, conclude)
        self._source = source

    def source_rank(self) -> int:
        self.wait()
        return self._source[0]

    _source_rank = source_rank


def joined(works: list[dist.Work]) -> dist.Work:
    """One work for several."""

    def conclude(timeout: timedelta | None) -> None:
        for work in works:
            work.wait(timeout)

    results = [tensor for work in works for tensor in work._results]
    return Awaited(results, lambda: all(work.is_completed() for work in works), conclude)
