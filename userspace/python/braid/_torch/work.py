"""The `Work` objects that operations return.

A signal handler may wait for a work in the middle of any line here. So nothing that a wait needs is behind a lock.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork, WorkResult
from torch.futures import Future

from braid import _native
from braid._torch.origin import Callback, Source, call_as, sources, this_thread

# torch's own, before `callbacks` wraps it.
_then = torch._C.Future.then
_init_work = dist.Work.__init__
# Any call made while a future completes is a callback's, even if that was attached out of sight, as from C++.
_UNSEEN = Callback("")
_SUCCEEDED: Future[Any] = Future()
_SUCCEEDED.set_result(WorkResult.SUCCESS.value)
# For a call that has blocked, whose work torch only waits for. It is all C++, which saves three calls into Python.
ALREADY_DONE: dist.Work = FakeWork()


def translated(error: object) -> Exception:
    failure: Exception = dist.DistBackendError(f"braid: {error}")
    return failure


def seconds(timeout: timedelta | None, default: float | None) -> float | None:
    """torch says "none given" with zero or less."""
    given = timeout.total_seconds() if timeout else 0.0
    return min(given, threading.TIMEOUT_MAX) if given > 0 else default


def begin_span(name: str, tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Shows an operation and its shapes in torch's profiler, until the result is called, on any thread."""
    ended: Future[None] = Future()
    span = torch.autograd._record_function_with_args_enter(f"braid:{name}", *tensors)
    torch.ops.profiler._call_end_callbacks_on_jit_fut(span, ended)
    return partial(ended.set_result, None)


class Finished(dist.Work):
    """An operation that has succeeded, and the base of those that may not have yet."""

    moment = 0

    def __init__(self, results: list[torch.Tensor], home: object = None, call: int = 0) -> None:
        _init_work(self)
        self._results, self._home, self._call = results, home, call

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def when_ended(self, hook: Callable[[], None]) -> None:
        hook()

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=list(self._devices()))
        future.set_result(self._results)
        return self._marked(future)

    def get_future_result(self) -> Future[Any]:
        """torch's flight recorder asks every work for this."""
        return _SUCCEEDED

    def _devices(self) -> frozenset[torch.device]:
        return frozenset(tensor.device for tensor in self._results if tensor.is_cuda)

    def _marked(self, future: Future[Any], *followers: list[Pending]) -> Future[Any]:
        sources[future] = this_thread.source = Source(self._home, self._call, self.moment, self._devices(), followers)
        return future


class Pending(Finished):
    """An operation that some thread will finish."""

    def __init__(self, results: list[torch.Tensor], moment: int, home: object = None, call: int = 0) -> None:
        super().__init__(results, home, call)
        self.moment = moment
        # Its futures' callbacks that were put off. Programs count on those having run when `wait` returns.
        self._followers: list[Pending] = []
        self._hooks: deque[Callable[[], None]] = deque()
        # The first entry is that of the thread that finishes it, with the outcome.
        self._claims: list[tuple[int, BaseException | None]] = []
        # Held until the futures are complete too. It is much cheaper than an Event.
        self._running = threading.Lock()
        self._running.acquire()
        self._is_settled = False

    def finish(self, error: BaseException | None) -> None:
        """Only the first call counts."""
        self._claims.append(claim := (threading.get_ident(), error))
        if self._claims[0] is claim:
            try:
                if self._hooks:
                    call_as(_UNSEEN, self._run_hooks)
            finally:
                self._is_settled = True
                self._running.release()

    def when_ended(self, hook: Callable[[], None]) -> None:
        self._hooks.append(hook)
        if self._claims:
            with suppress(ValueError):
                self._hooks.remove(hook)
                hook()

    def _run_hooks(self) -> None:
        with suppress(IndexError):
            while True:
                self._hooks.popleft()()

    def has_ended_by(self, deadline: float | None) -> bool:
        if not self._is_settled:
            patience = -1 if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
            if not self._running.acquire(timeout=patience):
                return False
            self._running.release()
        return True

    def _finish_by(self, deadline: float | None) -> bool:
        """For a waiter to finish it, if no other thread will."""
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout, None)
        deadline = limit and time.monotonic() + limit
        has_ended = self._finish_by(deadline)
        # A future's callback, or a signal handler, may wait for the work that its thread is finishing.
        if not self._claims or self._claims[0][0] != threading.get_ident() or self._is_settled:
            works = [self] if this_thread.callback else [self, *self._followers]
            has_ended = has_ended and all(work.has_ended_by(deadline) for work in works)
        if not has_ended:
            raise dist.DistBackendError(
                f"braid: wait() timed out after {limit:g} s. The operation goes on until the group's own time-out, "
                "which names the ranks that never arrived"
            )
        if error := self._claims[0][1]:
            raise error
        return True

    def is_completed(self) -> bool:
        return bool(self._claims)

    def exception(self) -> BaseException | None:
        return self._claims[0][1] if self.is_completed() else None

    def _complete(self, future: Future[Any]) -> None:
        if (error := self._claims[0][1]) is None:
            future.set_result(self._results)
        else:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    def _watch(self) -> None:
        """Sees to it that the work is finished even if nobody waits."""

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=list(self._devices()))
        self.when_ended(partial(self._complete, future))
        self._watch()
        # Older torch keeps a future's exception as its value, which DDP's C++ takes for a tensor. What a callback
        # raises is a real error.
        if not hasattr(future, "_set_exception"):
            future = _then(future, lambda done: done.wait())
        return self._marked(future, self._followers)

    def get_future_result(self) -> Future[Any]:
        future: Future[Any] = Future()
        # The hook must not refer to the work, which would then outlive its last user.
        claims, results = self._claims, (WorkResult.SUCCESS.value, WorkResult.COMM_ERROR.value)
        self.when_ended(lambda: future.set_result(results[claims[0][1] is not None]))
        return future


class Running(Pending):
    """A collective. It is finished by whoever first waits for it, or by the thread that reads `notices`."""

    def __init__(
        self,
        results: list[torch.Tensor],
        home: object,
        call: _native.Call,
        notices: _native.Queue,
        errors: list[BaseException],
    ) -> None:
        super().__init__(results, call.moment, home, call.number)
        self._native, self._notices, self._errors = call, notices, errors

    def conclude(self) -> None:
        if not self._claims:
            cause = self._native.failure()
            self.finish(self._errors[0] if self._errors else None if cause is None else translated(cause))

    def _finish_by(self, deadline: float | None) -> bool:
        try:
            has_ended = self._native.wait(deadline and max(deadline - time.monotonic(), 0))
        except _native.Error as error:
            raise translated(error) from None
        if has_ended:
            self.conclude()
        return has_ended

    def is_completed(self) -> bool:
        if self._native.is_done():
            self.conclude()
        return super().is_completed()

    def when_ended(self, hook: Callable[[], None]) -> None:
        if not self.is_completed() and not self._hooks:
            self._native.notify(self._notices, self)
        super().when_ended(hook)


class Awaited(Pending):
    """An operation that goes on by itself, and is finished by whoever first asks for its outcome."""

    def __init__(
        self, results: list[torch.Tensor], is_done: Callable[[], bool], conclude: Callable[[timedelta | None], None]
    ) -> None:
        super().__init__(results, _native.next_moment())
        self._is_done, self._steps = is_done, [conclude]
        self._waiter: threading.Thread | None = None

    def _conclude(self, timeout: timedelta | None = None) -> None:
        try:
            conclude = self._steps.pop()
        except IndexError:
            return
        try:
            conclude(timeout)
        except BaseException as error:
            self.finish(translated(error) if isinstance(error, _native.Error) else error)
        else:
            self.finish(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._conclude(timeout)
        return super().wait(timeout)

    def is_completed(self) -> bool:
        if self._steps and self._is_done():
            self._conclude()
        return super().is_completed()

    def _watch(self) -> None:
        if not self.is_completed() and not self._waiter:
            self._waiter = threading.Thread(target=self._conclude, name="braid-future", daemon=True)
            self._waiter.start()

    def is_left_alone_within(self, patience: float | None) -> bool:
        if self._waiter and self._waiter is not threading.current_thread():
            self._waiter.join(patience)
        elif not self.is_completed():
            self.has_ended_by(None if patience is None else time.monotonic() + patience)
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
        self._message, self._source = message, source

    def abandon(self) -> None:
        """Lets go of the operation, which would keep the endpoint open, unless some thread is waiting for it."""
        self.is_completed()
        with suppress(IndexError):
            self._steps.pop()
            self._message.abandon()
            self.finish(translated("the group was destroyed before this message's wait()"))

    def source_rank(self) -> int:
        self.wait()
        return self._source[0]

    _source_rank = source_rank


class _Joined(Awaited):
    def __init__(self, works: list[Finished]) -> None:
        def conclude(timeout: timedelta | None) -> None:
            for work in works:
                work.wait(timeout)

        results = [tensor for work in works for tensor in work._results]
        super().__init__(results, lambda: all(work.is_completed() for work in works), conclude)
        if works and all(work._home is works[0]._home for work in works):
            self._home, self._call = works[-1]._home, works[-1]._call


def joined(works: list[Finished]) -> Finished:
    """One work for several."""
    if len(works) == 1:
        return works[0]
    # Those that blocked may be given to nobody to wait for.
    (work := _Joined(works)).is_completed()
    return work
