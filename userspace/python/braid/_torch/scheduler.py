"""Starts a group's collectives, and has the two threads that do what takes Python.

The native library numbers and runs them. The *worker* only stages those whose tensors it cannot take as they are, and
the *notifier* completes futures.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from braid import _native
from braid._torch import callbacks, cuda
from braid._torch.origin import Callback, attachments, this_thread
from braid._torch.staging import Cuts, Staged, lend, run_staged
from braid._torch.tensors import Stage, footprints, is_plain, spans
from braid._torch.work import Finished, Receipt, Running, begin_span, translated

if TYPE_CHECKING:
    from braid._native import _Settings, _What

# How long a group's end is put off for a message that another thread is waiting for: many round trips, and enough for
# the peers to finish the last collective before they hear of an abort.
_MESSAGE_GRACE_SECONDS = 1.0
# The orders of a group's collectives: the program's, and those of callbacks on the group's own futures, on others of
# braid's, and on futures that are not braid's.
_PROGRAM, _OWN_CALLBACKS, _OTHER_CALLBACKS, _FOREIGN_CALLBACKS = range(4)
BARRIER: _What = ("barrier", "uint8", None, 0)
_SIZED_BY_INPUTS = ("reduce_scatter", "all_to_all", "gather")
_is_deterministic = torch.are_deterministic_algorithms_enabled
_current_thread = threading.current_thread


class Scheduler:
    def __init__(self, communicator: _native.Communicator, rank: int) -> None:
        self._communicator = communicator
        self._rank = rank
        self._attached_before = attachments.copy()
        self._refusal: str | None = None
        # Callbacks that were attached before this may still make calls.
        self._closed_at = 0
        # Whether a wait for CUDA tensors blocks the thread, and so can raise their failure.
        self.waits_block = cuda.waits_block()
        self._jobs, self._notices = _native.Queue(), _native.Queue()
        self._threads = [_serve(self._jobs, "worker", self._stage), _serve(self._notices, "notifier", Running.conclude)]
        # They must end with the group.
        self.messages: WeakSet[Receipt] = WeakSet()
        # Receives that the GPU may still be waiting for, although the program has dropped their works.
        self.arrivals: list[cuda.EnqueuedReceipt] = []

    def start(
        self,
        blocking: bool,
        timeout: float | None,
        what: _What,
        inputs: list[Tensor],
        outputs: list[Tensor],
        cuts: Cuts = (None, None),
        staged: Staged | None = None,
    ) -> Finished:
        """Without a way to run it `staged`, it is one native call on the tensors, which `cuts` may divide."""
        if (callback := this_thread.callback) or self._refusal:
            settings = self._enter_order(timeout, callback)
            # As it has no place in the program's order, nothing there could wait for it.
            blocking = blocking or settings[2] != _PROGRAM
        else:
            settings = (timeout, _is_deterministic(), _PROGRAM, None, _current_thread().name)
        tensors = inputs + outputs
        end_span = profiler._is_profiler_enabled and begin_span(what[0], inputs or outputs)
        work: Running | None = None
        call = None
        errors: list[BaseException] = []
        try:
            if not staged and all(map(is_plain, tensors)):
                # Storages and not tensors, since a tensor can be given other memory while the operation runs.
                owner = tensors if blocking else [tensor.untyped_storage() for tensor in tensors]
                memory = spans(inputs, cuts[0]), spans(outputs, cuts[1])
                call = self._communicator.start(settings, what, *memory, owner, blocking)
            elif not staged and tensors[0].is_cuda:
                work = self._enqueue(settings, what, inputs, outputs, cuts, blocking)
                return work
            if not call:
                size = sum(
                    tensor.nbytes for tensor in (inputs if what[0] in _SIZED_BY_INPUTS else outputs) if not staged
                )
                staged = staged or Staged(size, partial(run_staged, what, self._rank, inputs, outputs, cuts))
                call = self._reserve(settings, what, staged, inputs, outputs, errors)
                if blocking:
                    self._communicator.finish(call)
            if blocking:
                return Finished(outputs, self, call.number)
            return (work := Running(outputs, self, call, self._notices, errors))
        except _native.Error as error:
            raise (errors[0] if errors else translated(error)) from None
        except Exception as error:
            # Such as a tensor with no memory. The other ranks must not wait for this one's part.
            self._communicator.abort(f"{type(error).__name__}: {error}")
            raise
        finally:
            if end_span:
                work.when_ended(end_span) if work else end_span()

    def _enqueue(
        self, settings: _Settings, what: _What, inputs: list[Tensor], outputs: list[Tensor], cuts: Cuts, blocking: bool
    ) -> Running:
        first = (inputs or outputs)[0]
        gpu, stage = first.get_device(), Stage(first.device)
        memory = lend(stage, what, self._rank, inputs, outputs, cuts)
        call, launch = self._communicator.enqueue(settings, what, cuda.current_stream(gpu), *memory, stage)
        if blocking or stage.has_copies():
            cuda.precede(launch, gpu)
            stage.store()
        if not self.waits_block:
            return cuda.Enqueued(outputs, self, call, self._notices, launch, gpu)
        if blocking:
            self._communicator.finish(call)
        return Running(outputs, self, call, self._notices, [])

    def run_in_place(self, timeout: float | None, what: _What, tensors: list[Tensor]) -> bool:
        """A blocking `start` on one plain tensor. Returns false, having done nothing, if there is more to it."""
        if this_thread.running or self._refusal or profiler._is_profiler_enabled:
            return False
        settings, [tensor] = (timeout, _is_deterministic(), _PROGRAM, None, _current_thread().name), tensors
        if not (address := tensor.data_ptr()):
            return False
        try:
            call = self._communicator.start(settings, what, (), ((address, tensor.nbytes),), tensors, True)
        except _native.Error as error:
            raise translated(error) from None
        return call is not None

    def _enter_order(self, timeout: float | None, callback: Callback | None) -> _Settings:
        """A callback's collectives follow the program's that are older than it, and those of older callbacks."""
        if not callback or (self._refusal and not 0 < callback.moment < self._closed_at):
            raise dist.DistBackendError(self._refusal)
        if not (callback.source or callback.function):
            # Attached out of sight. On a rank where its future was complete, it is taken for the program.
            return timeout, _is_deterministic(), _PROGRAM, "unseen", callback.thread
        if not callback.source:
            ordinal = callback.ordinal - self._attached_before[callback.function]
            order, name = _FOREIGN_CALLBACKS, f"{callback.function} {ordinal}"
        elif callback.source.home is self:
            order, name = _OWN_CALLBACKS, f"of call {callback.source.call}"
        else:
            order, name = _OTHER_CALLBACKS, "from elsewhere"
        self._wait_for_callbacks(callback.moment, order != _OTHER_CALLBACKS, timeout)
        try:
            self._wait_for_calls(callback.moment, None)
        except _native.Error as error:
            raise translated(error) from None
        return timeout, _is_deterministic(), order, name, callback.thread

    def _wait_for_callbacks(self, moment: int, only_own: bool, timeout: float | None) -> None:
        if not callbacks.wait_for_older(moment, self if only_own else None, timeout):
            cause = (
                f"a collective timed out after {timeout:g} s behind a callback that was attached earlier; see what "
                "that one, or its future, is waiting for"
            )
            self._communicator.abort(cause)
            raise dist.DistBackendError(f"braid: {cause}")

    def _wait_for_calls(self, moment: int, patience: float | None) -> bool:
        deadline = None if patience is None else time.monotonic() + patience
        while older := self._communicator.older_than(moment):
            if not older.wait(None if deadline is None else max(deadline - time.monotonic(), 0)):
                return False
        return True

    def _reserve(
        self,
        settings: _Settings,
        what: _What,
        staged: Staged,
        inputs: list[Tensor],
        outputs: list[Tensor],
        errors: list[BaseException],
    ) -> _native.Call:
        """What the job raises goes in `errors`."""
        for tensor in inputs + outputs:
            # The result of a functional collective. Older torch lets only the thread that started it wait for it.
            if hasattr(tensor, "trigger_wait"):
                tensor.trigger_wait()
        # The worker must not call CUDA, which could wait behind the program while that waits for a later collective.
        is_queued = settings[2] == _PROGRAM and not any(tensor.is_cuda for tensor in inputs + outputs)
        follows_callbacks = not this_thread.callback

        def job(call: _native.Call) -> None:
            try:
                if settings[2] == _PROGRAM:
                    self._wait_for_calls(call.moment, None)
                if follows_callbacks:
                    self._wait_for_callbacks(call.moment, True, settings[0])
                staged.run(call)
            except BaseException as error:
                errors.append(translated(error) if isinstance(error, _native.Error) else error)
                self._communicator.abort(f"{type(error).__name__}: {error}")
            finally:
                call.end()

        memory = footprints(inputs), footprints(outputs)
        call = self._communicator.reserve(settings, what, staged.size, *memory, self._jobs if is_queued else None, job)
        if not is_queued:
            job(call)
        return call

    @staticmethod
    def _stage(item: tuple[_native.Call, Callable[[_native.Call], None]]) -> None:
        item[1](item[0])

    def is_needed_here(self) -> bool:
        """Whether the caller is something that the group's end waits for."""
        source = this_thread.callback and this_thread.callback.source
        return _current_thread() in self._threads or bool(source and source.home is self)

    def close(self, patience: float | None, cause: str) -> None:
        """Refuses new collectives. Those that have not ended after `patience` seconds fail with `cause`."""
        if self.is_needed_here():
            raise dist.DistBackendError("braid: a callback cannot destroy the group that runs it")
        self._refusal, self._closed_at = "braid: the group was destroyed; make a new one", _native.next_moment()
        # Another thread may be closing it too.
        with suppress(_native.Error):
            has_ended = self._wait_for_calls(sys.maxsize, patience)
            has_ended = has_ended and all(arrival.has_landed_within(patience) for arrival in self.arrivals)
            if not (has_ended and callbacks.wait_for_older(sys.maxsize, self, patience)):
                self._communicator.abort(cause)
                self._wait_for_calls(sys.maxsize, None)
        for message in list(self.messages):
            message.abandon()
            if not message.is_left_alone_within(_MESSAGE_GRACE_SECONDS):
                self._communicator.abort("the group was destroyed while a send or receive was being waited for")
                message.is_left_alone_within(None)

    def stop(self) -> None:
        """Once no collective is left to end."""
        for queue in self._jobs, self._notices:
            queue.put(None)
        for thread in self._threads:
            thread.join()

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        self._refusal = "braid: this process was forked from the one that made the group; communicate in that one"


def _serve(queue: _native.Queue, name: str, handle: Callable[[Any], None]) -> threading.Thread:
    def serve() -> None:
        while item := queue.get():
            handle(item)
            del item

    (thread := threading.Thread(target=serve, name=f"braid-{name}", daemon=True)).start()
    return thread
