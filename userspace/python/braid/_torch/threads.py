"""Tells threads that race in a group from ranks that merely use it on different threads.

One rank may well call from a helper thread where another calls from its main one. But if each of the two also has a
busy thread with the other's name, both run both threads, and their calls have crossed.
"""

from __future__ import annotations

import sys
import threading
import zlib
from array import array
from collections.abc import Iterable
from concurrent.futures import thread as pools
from contextlib import suppress
from typing import TYPE_CHECKING

from braid import _native
from braid._torch.tensors import cut_evenly

if TYPE_CHECKING:
    from braid._native import _Call

# A rank shows the checksum of its caller's name, and those of up to this many other threads.
_OTHERS = 63


def crossed_ranks(
    communicator: _native.Communicator, call: _Call, size: int, queued: Iterable[str]
) -> tuple[int, int] | None:
    """A collective, which gives every rank the same answer. `queued` are the threads whose calls wait their turn."""
    caller = call[4]
    others = [name for name in dict.fromkeys([*queued, *_busy_threads()]) if name != caller]
    names = [caller, *others, *[caller] * _OTHERS][: 1 + _OTHERS]
    own = array("I", [zlib.crc32(name.encode()) for name in names])
    table = own * size
    blocks = cut_evenly(_span(table), size)
    communicator.all_gather(call, None, _span(own), blocks, "uint32")
    seen: dict[tuple[int, int], int] = {}
    for rank in range(size):
        first, *rest = table[rank * len(own) : (rank + 1) * len(own)]
        for other in sorted(set(rest) - {first}):
            if (other, first) in seen:
                # So that every rank has found this before any ends the group.
                with suppress(_native.Error):
                    communicator.barrier(call)
                return seen[other, first], rank
            seen.setdefault((first, other), rank)
    return None


def _busy_threads() -> list[str]:
    """All but the workers of a pool that have no task, since any of those may get the next."""
    idle = {ident for ident, frame in sys._current_frames().items() if frame.f_code is pools._worker.__code__}
    return [thread.name for thread in threading.enumerate() if thread.ident not in idle]


def _span(words: array[int]) -> tuple[int, int]:
    return words.buffer_info()[0], len(words) * words.itemsize
