"""Where futures and calls come from: what fixes a callback's place in the order, and what the ranks compare."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch

if TYPE_CHECKING:
    from braid._torch.sequencer import Sequencer
    from braid._torch.work import Pending


class Source(NamedTuple):
    """What a future of braid's waits for."""

    # The group whose queue completes it. Messages have none, and nor do the futures of several groups together.
    home: Sequencer | None
    # The number of the collective, among those that the program itself made in that group.
    call: int
    moment: int
    devices: frozenset[torch.device]
    # For each work that it stems from, the callbacks that the work's `wait` must cover.
    followers: tuple[list[Pending], ...]


class Callback(NamedTuple):
    """A callback that is running."""

    # The thread that attached it.
    thread: str
    # `None` if the future is not braid's. The callback then has no fixed place, and is known by the last two fields.
    source: Source | None = None
    moment: int = 0
    function: str = ""
    ordinal: int = 0

    def name_in(self, group: Sequencer) -> str:
        """The same on every rank of the group that runs the same program."""
        if not self.source:
            return f"{self.function} {self.ordinal - group.attached_before[self.function]}"
        return f"of call {self.source.call}" if self.source.home is group else "from elsewhere"


class _ThisThread(threading.local):
    callback: Callback | None = None
    # Of the future that a work made last.
    source: Source | None = None


this_thread = _ThisThread()
# Numbers the operations and callbacks of the process in the order in which the program starts and attaches them.
next_moment = itertools.count(1).__next__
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
