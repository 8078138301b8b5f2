"""Runs a group's collectives, and its futures' callbacks, one at a time in the order of the program."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from braid import _native
from braid._torch import callbacks
from braid._torch.origin import Callback, attachments, this_thread
from braid._torch.threads import crossed_ranks
from braid._torch.work import Awaited, Finished, Pending, translated

if TYPE_CHECKING:
    from braid._native import _Call

# How long a group's end is put off for a message that another thread is waiting for: many round trips, and enough for
# the peers to finish the last collective before they hear of an abort.
_MESSAGE_GRACE_SECONDS = 1.0


class Sequencer:
    """A blocking collective runs on its caller's thread unless others are queued; the rest run on a worker.

    A callback on the future of another group, or of a message, has no place in this queue: keeping one for it would
    make each group wait for the others. Its collectives run *aside*, on a second channel.
    """

    def __init__(self, communicator: _native.Communicator, members: list[int]) -> None:
        self._communicator = communicator
        self._members = members
        # Those that no callback made.
        self._calls = 0
        self.attached_before = attachments.copy()
        self._turn = threading.Lock()
        self._turn_aside = threading.RLock()
        self._holder: int | None = None
        # With the name of the thread that made each call.
        self._unfinished: deque[tuple[Pending, Callable[[], None], str]] = deque()
        # One True for each entry of `_unfinished`, and False to stop.
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._admission = threading.Lock()
        self._worker: threading.Thread | None = None
        self._refusal: str | None = None
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        # They do not queue, but must end with the group.
        self.messages: WeakSet[Awaited] = WeakSet()

    def greet(self, timeout: float | None) -> None:
        """The first barrier, which the members may reach from any thread or callback."""
        with self._turn:
            self._perform(self._communicator.barrier, (timeout, False, False, None, ""), ())

    def run(
        self,
        blocking: bool,
        gpu: torch.device | None,
        results: list[torch.Tensor],
        settings: tuple[float | None, bool],
        action: Callable[..., None],
        *arguments: Any,
    ) -> dist.Work:
        """Calls `action(call, *arguments)`. `settings` are the time-out, and whether torch is in deterministic mode."""
        thread, number = threading.get_ident(), 0
        # A callback that was queued before the group's end comes before it.
        if self._refusal and self._holder != thread:
            raise dist.DistBackendError(self._refusal)
        call: _Call
        if callback := this_thread.callback:
            source = callback.source
            call = (*settings, bool(source and source.home is not self), callback.name_in(self), callback.thread)
            if call[2]:
                self._run_aside(callback.moment, action, call, arguments)
                return Finished(results, self)
            # As on a rank where the callback runs on the worker.
            blocking = blocking or bool(source)
        else:
            call = (*settings, False, None, threading.current_thread().name)
            number = self._calls = self._calls + 1
        if self._holder == thread:
            # A callback at its place in the queue, which may wait for what it starts.
            self._perform(action, call, arguments)
        elif blocking and not self._unfinished:
            with self._turn:
                try:
                    self._holder = thread
                    self._perform(action, call, arguments)
                finally:
                    self._holder = None
        else:
            work, action = Pending(results, self, number), self._after_current_stream(gpu, action) if gpu else action
            if not self.offer(work, partial(self._perform, action, call, arguments), call[4]):
                raise dist.DistBackendError(self._refusal)
            if not blocking:
                return work
            work.wait()
        return Finished(results, self, number)

    def _run_aside(self, moment: int, action: Callable[..., None], call: _Call, arguments: tuple[Any, ...]) -> None:
        """Such collectives follow all that is older than their callback, and do not hold up the queue."""
        if not callbacks.wait_for_older(moment, call[0]):
            self._fail(
                f"a callback's collective timed out after {call[0]:g} s behind a callback that was attached earlier; "
                "see what that one, or its future, is waiting for"
            )
        for work, _, _ in self._unfinished.copy():
            if work.moment < moment:
                work.has_ended_by(None)
        with self._turn_aside:
            self._perform(action, call, arguments)

    def _perform(self, action: Callable[..., None], call: _Call, arguments: tuple[Any, ...]) -> None:
        try:
            action(call, *arguments)
            if not self._communicator.threads_differed(call[2]):
                return
            queued = [thread for _, _, thread in self._unfinished.copy()]
            crossed = crossed_ranks(self._communicator, call, len(self._members), queued)
        except _native.Error as error:
            raise translated(error) from None
        except Exception as error:
            # Such as no memory for a copy. The other ranks must not wait for this one's part.
            self._communicator.abort(f"{type(error).__name__}: {error}")
            raise
        if crossed:
            self._fail(
                f"ranks {self._members[crossed[0]]} and {self._members[crossed[1]]} made a collective on different "
                "threads, and each also runs the other's thread, so they may not mean the same one; give each thread a "
                "group of its own"
            )

    def _fail(self, cause: str) -> None:
        self._communicator.abort(cause)
        raise dist.DistBackendError(f"braid: {cause}")

    def _after_current_stream(self, gpu: torch.device, action: Callable[..., None]) -> Callable[..., None]:
        ready = torch.cuda.current_stream(gpu).record_event()
        side = self._side_streams.get(gpu) or self._side_streams.setdefault(gpu, torch.cuda.Stream(gpu))

        def on_side_stream(*arguments: Any) -> None:
            with torch.cuda.device(gpu), torch.cuda.stream(side):
                side.wait_event(ready)
                action(*arguments)
                side.synchronize()

        return on_side_stream

    def offer(self, work: Pending, job: Callable[[], None], thread: str = "") -> bool:
        """Queues a collective or a callback, unless the group is over."""
        with self._admission:
            if self._refusal:
                return False
            if not self._worker:
                self._worker = threading.Thread(target=self._serve, name="braid", daemon=True)
                self._worker.start()
            self._unfinished.append((work, job, thread))
            self._wakeups.put(True)
        return True

    def _serve(self) -> None:
        # Any call from this thread is a callback's, even if that was attached out of sight, as from C++.
        this_thread.callback = Callback("")
        while self._wakeups.get():
            with self._turn:
                self._holder = threading.get_ident()
                Pending.finish_by(*self._unfinished[0][:2])
                self._holder = None
                self._unfinished.popleft()

    def is_held_here(self) -> bool:
        """Whether the caller is a callback or a signal handler inside one of the group's collectives."""
        return self._holder == threading.get_ident()

    def close(self, patience: float | None) -> None:
        """Refuses new collectives. Those that have not ended after `patience` seconds fail, on every rank."""
        if self.is_held_here():
            raise dist.DistBackendError("braid: a callback or signal handler cannot destroy the group that runs it")
        with self._admission:
            self._refusal = "braid: the group was destroyed; make a new one"
            self._wakeups.put(False)
        if not self._fall_idle(patience):
            self._communicator.abort("the process exited in the middle of a collective")
            self._fall_idle(None)
        for message in list(self.messages):
            message.abandon()
            if not message.is_left_alone_within(_MESSAGE_GRACE_SECONDS):
                self._communicator.abort("the group was destroyed while a send or receive was being waited for")
                message.is_left_alone_within(None)

    def _fall_idle(self, patience: float | None) -> bool:
        if self._worker:
            self._worker.join(patience)
            if self._worker.is_alive():
                return False
        for turn in self._turn, self._turn_aside:
            if not turn.acquire(timeout=-1 if patience is None else patience):
                return False
            turn.release()
        return True

    def disown(self) -> None:
        """In a forked child, which has no worker."""
        self._refusal = "braid: this process was forked from the one that made the group; communicate in that one"
