"""Where futures and calls come from: what fixes a callback's place in the order, and what the ranks compare."""

from __future__ import annotations

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import thread as pools
from types import FrameType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

_T = TypeVar("_T")


class Source(NamedTuple):
    """What a future of braid's waits for."""

    # The scheduler of its group. Messages have none, and nor do the futures of several groups together.
    home: object
    # The number of the collective, among those that the program itself made in that group.
    call: int
    moment: int
    devices: frozenset[torch.device]
    # For each work that it stems from, the callbacks that the work's `wait` must cover.
    followers: tuple[list[Any], ...]


# Of a future that is complete from the start on every rank, since the GPU waits. Its callbacks are the program.
IN_STREAM = Source(None, 0, 0, frozenset(), ())


class Callback(NamedTuple):
    """A callback that is running."""

    # The thread that attached it.
    thread: str
    # `None` if the future is not braid's. The callback then has no fixed place, and is known by the last two fields.
    source: Source | None = None
    # When it was attached.
    moment: int = 0
    function: str = ""
    ordinal: int = 0


class _ThisThread(threading.local):
    # The innermost callback, and the frame that called it.
    running: tuple[Callback, FrameType] | None = None
    # Of the future that a work made last.
    source: Source | None = None

    @property
    def callback(self) -> Callback | None:
        """A signal handler that has interrupted a callback is no part of it."""
        if not self.running:
            return None
        callback, outermost = self.running
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not outermost:
            if _is_signal_handler(frame):
                return None
            frame = frame.f_back
        return callback


def _is_signal_handler(frame: FrameType) -> bool:
    """Python gives a handler the frame that it interrupts, and nothing else tells it from another function."""
    names, rest, _, values = inspect.getargvalues(frame)
    others = values.get(rest or "")
    arguments = [*map(values.get, names), *(others if isinstance(others, tuple) else ())]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


this_thread = _ThisThread()
sources: WeakKeyDictionary[torch._C.Future, Source] = WeakKeyDictionary()
# How often each function has been attached to futures that are not braid's.
attachments: Counter[str] = Counter()


def call_as(callback: Callback, function: Callable[..., _T], *arguments: object) -> _T:
    outer, this_thread.running = this_thread.running, (callback, sys._getframe())
    try:
        return function(*arguments)
    finally:
        this_thread.running = outer


def busy_threads() -> list[str]:
    """All but the workers of a pool that have no task, since any of those may get the next."""
    idle = {ident for ident, frame in sys._current_frames().items() if frame.f_code is pools._worker.__code__}
    return [thread.name for thread in threading.enumerate() if thread.ident not in idle]
