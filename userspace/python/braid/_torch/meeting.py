"""How the members of a new group tell each other things through torch's store.

A store outlives `destroy_process_group` and an elastic restart, and the same keys come up again. So the first member
names a random generation, under which all other keys go. The others may read the name that an earlier run left, and
know it by a roster that lacks their own random token.
"""

from __future__ import annotations

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import torch.distributed as dist

from braid import _native

# Ranks of releases that disagree on how to exchange values must not meet.
_GENERATION = "braid/1/generation"
# Polling, unlike the store's own wait, can be called off. A large group slows down, to spare the store's one thread.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_POLLS_PER_SECOND = 5000
# How long past the time-out the store has, to show who is missing.
_STORE_GRACE_SECONDS = 5.0
# Enough for a meeting that was called off to end, unless the store hangs.
_LAST_POLL_SECONDS = 0.5


class NeverJoinedError(RuntimeError):
    """The time-out passed with these ranks of the job missing."""

    def __init__(self, ranks: list[int], timeout: float | None) -> None:
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
        super().__init__(
            f"{who} did not join the group within {timeout:g} s; see that every member makes the same groups in the "
            "same order, or give a longer timeout"
        )
        self.ranks = ranks


class Meeting:
    """`members` are ranks of the whole job, and `place` is this rank's index among them."""

    def __init__(self, store: dist.Store, members: list[int], place: int, timeout: float | None) -> None:
        self._store = store
        self._members = members
        self._place = place
        self._timeout = timeout
        self._deadline = time.monotonic() + (timeout or float("inf"))
        self._token = secrets.token_hex(8)
        self._round = 0
        self._listeners = 0
        self._is_abandoned = False

    def exchange(self, value: Any) -> list[Any]:
        """Every member's value, in order. Values are JSON."""
        self._round += 1
        card = {"token": self._token, "value": value}
        roster = self._in_time(lambda: self._collect(card) if self._place == 0 else self._hand_in(card))
        missing = [rank for rank, card in zip(self._members, roster, strict=True) if card is None]
        if missing:
            raise NeverJoinedError(missing, self._timeout)
        return [card["value"] for card in roster]

    def wait_until_heard(self, patience: float) -> None:
        """For the first member, whose exit may end the store, before it raises what the last roster says."""
        if self._place == 0 and not self._is_abandoned:
            self._deadline, heard = time.monotonic() + patience, self._key(self._token, "heard")
            self._in_time(lambda: any(self._store.add(heard, 0) >= self._listeners for _ in self._polls()))

    def _in_time(self, talk: Callable[[], Any]) -> Any:
        """Talks to the store on another thread: if its host is stopped, a call to it heeds no time-out or Ctrl-C."""
        outcome: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(talk())
            except BaseException as error:
                outcome.set_exception(error)

        (thread := threading.Thread(target=run, name="braid-meeting", daemon=True)).start()
        try:
            thread.join(min(max(self._deadline - time.monotonic(), 0) + _STORE_GRACE_SECONDS, threading.TIMEOUT_MAX))
        finally:
            if not outcome.done():
                self._is_abandoned = True
                thread.join(_LAST_POLL_SECONDS)
        if self._is_abandoned:
            raise _native.Error(
                f"torch's store did not answer within the group's time-out of {self._timeout:g} s; see what the "
                "process that serves it is doing, which is usually rank 0 or its launcher"
            )
        return outcome.result()

    def _collect(self, own: Any) -> list[Any]:
        if self._round == 1:
            self._store.set(_GENERATION, self._token)
        roster = [own] + [None] * (len(self._members) - 1)
        absent = list(range(len(roster) - 1, 0, -1))
        for _ in self._polls():
            while absent and (card := self._read(self._key(self._token, absent[-1]))):
                roster[absent.pop()] = card
            if not absent:
                break
        for place in absent:
            roster[place] = self._read(self._key(self._token, place))
        self._listeners = sum(card is not None for card in roster) - 1
        self._store.set(self._key(self._token, "roster"), json.dumps(roster))
        return roster

    def _hand_in(self, card: Any) -> list[Any]:
        generation = None
        is_stale = False
        for _ in self._polls():
            # Read before the roster: the first member may be through this meeting already, and at its next.
            latest = self._store.get(_GENERATION).decode() if self._store.check([_GENERATION]) else None
            if generation and not is_stale and (roster := self._read(self._key(generation, "roster"))):
                if len(roster) == len(self._members) and roster[self._place] == card:
                    self._store.add(self._key(generation, "heard"), 1)
                    return list(roster)
                is_stale = True
            if latest and latest != generation:
                generation, is_stale = latest, False
                self._store.set(self._key(generation, self._place), json.dumps(card))
        if not generation or is_stale:
            raise NeverJoinedError(self._members[:1], self._timeout)
        keys = {rank: self._key(generation, place) for place, rank in enumerate(self._members) if place > 0}
        missing = [rank for rank, key in keys.items() if not self._store.check([key])]
        self._store.add(self._key(generation, "heard"), 1)
        raise NeverJoinedError(missing or self._members[:1], self._timeout)

    def _key(self, generation: str, name: int | str) -> str:
        return f"{_GENERATION}/{generation}/{self._round}/{name}"

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _polls(self) -> Iterator[None]:
        pause, longest = _FIRST_PAUSE, max(_LONGEST_PAUSE, len(self._members) / _POLLS_PER_SECOND)
        yield
        while time.monotonic() < self._deadline and not self._is_abandoned:
            time.sleep(pause)
            pause = min(2 * pause, longest)
            yield
