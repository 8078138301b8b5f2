"""Where futures and calls come from: what fixes a callback's place in the order, and what the ranks compare."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import thread as pools
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch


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
    callback: Callback | None = None
    # Of the future that a work made last.
    source: Source | None = None


this_thread = _ThisThread()
sources: WeakKeyDictionary[torch._C.Future, Source] = WeakKeyDictionary()
# How often each function has been attached to futures that are not braid's.
attachments: Counter[str] = Counter()


@contextmanager
def running(callback: Callback) -> Iterator[None]:
    outer, this_thread.callback = this_thread.callback, callback
    try:
        yield
    finally:
        this_thread.callback = outer


def busy_threads() -> list[str]:
    """All but the workers of a pool that have no task, since any of those may get the next."""
    idle = {ident for ident, frame in sys._current_frames().items() if frame.f_code is pools._worker.__code__}
    return [thread.name for thread in threading.enumerate() if thread.ident not in idle]
