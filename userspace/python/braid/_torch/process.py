"""What the groups of one process share: the endpoints, the numbers of their channels, and their end.

Several threads may make groups at once, and none holds a lock while it waits for a member.
"""

from __future__ import annotations

import atexit
import os
import secrets
import signal
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast

import torch.distributed as dist

from braid import Stats, _native
from braid._torch import callbacks, routing
from braid._torch.endpoints import Endpoints
from braid._torch.meeting import Meeting, NeverJoinedError
from braid._torch.sequencer import Sequencer

# Raised whenever the members of a new group come to tell each other something else.
_VERSION = 2
# How long bad news may take to reach the other ranks; they poll the store 20 times a second.
_LAST_WORDS_SECONDS = 3.0
# How long an exiting rank lets unfinished collectives go on, since peers that do wait for them need its part.
_EXIT_GRACE_SECONDS = 5.0
# Groups that wanted the same channel each try again up to this far on, at random, so that they part.
_CHANNEL_SPREAD = 256


class _Membership(NamedTuple):
    sequencer: Sequencer
    endpoint: _native.Endpoint
    # torch's object for the group: some releases keep only its C++ half alive.
    owner: object


class Process:
    def __init__(self) -> None:
        self._start_afresh()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

    def _start_afresh(self) -> None:
        self._endpoints = Endpoints()
        # Each number that was ever claimed, and the meeting that claimed it. `setdefault` does that in one step.
        self._channels: dict[int, object] = {}
        self._groups: dict[_native.Communicator, _Membership] = {}

    def join(
        self, store: dist.Store, members: list[int], place: int, name: str, timeout: float | None, owner: object
    ) -> tuple[_native.Communicator, Sequencer]:
        """Meets the other `members`, which are ranks of the whole job, and proves that data gets through."""
        meeting = Meeting(store, members, place, timeout)
        with ExitStack() as on_failure:
            try:
                endpoint, communicator = self._connect(meeting, store, members, place, name, on_failure)
            except (NeverJoinedError, _native.Error) as error:
                with suppress(_native.Error):
                    if isinstance(error, NeverJoinedError) and (endpoints := self._endpoints.all()):
                        endpoints[0].never_joined(error.ranks, str(error))
                    meeting.wait_until_heard(_LAST_WORDS_SECONDS)
                raise dist.DistBackendError(f"braid: {error}") from None
            sequencer = Sequencer(communicator, members)
            self._groups[communicator] = _Membership(sequencer, endpoint, owner)
            on_failure.pop_all()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _native.watch_for_ctrl_c()
        try:
            # It also keeps the first rank, and so the store, from going away while another still reads the roster.
            sequencer.greet(timeout)
        except BaseException:
            self.leave(communicator)
            raise
        return communicator, sequencer

    def _connect(
        self, meeting: Meeting, store: dist.Store, members: list[int], place: int, name: str, on_failure: ExitStack
    ) -> tuple[_native.Endpoint, _native.Communicator]:
        world = dist.get_world_size() if dist.is_initialized() else len(members)
        here = routing.whereabouts(store, [each.ip for each in self._endpoints.all()], len(members) == world)
        first_cards = meeting.exchange({"version": _VERSION, "where": here, "channel": self._next_channel()})
        for rank, card in zip(members, first_cards, strict=True):
            if card.get("version") != _VERSION:
                raise _native.Error(f"rank {rank} runs another release of braid; install the same on every host")
        places = [card["where"] for card in first_cards]
        try:
            endpoint = self._endpoints.acquire(members[place], world, routing.route_to(here, places))
            on_failure.callback(self._endpoints.release, endpoint)
            routing.ensure_reachable(endpoint, places)
            offer = {"address": endpoint.address}
        except _native.Error as error:
            # It is passed round like an address, so that no rank waits for one that has given up.
            offer = {"error": str(error)}
        channel, cards = self._agree_on_channel(meeting, max(card["channel"] for card in first_cards), offer)
        failures = [
            f"rank {rank} cannot start: {c['error']}" for rank, c in zip(members, cards, strict=True) if "error" in c
        ]
        if failures:
            raise _native.Error(failures[0] + (f" ({len(failures)} ranks failed)" if len(failures) > 1 else ""))
        addresses = [(rank, card["address"]) for rank, card in zip(members, cards, strict=True)]
        return endpoint, _native.Communicator(endpoint, addresses, channel, name)

    def _agree_on_channel(self, meeting: Meeting, channel: int, offer: dict[str, str]) -> tuple[int, list[Any]]:
        """A number that no member has used, and so no connection between them; and every member's `offer`."""
        claim = object()
        while True:
            is_free = self._channels.setdefault(channel, claim) is claim
            instead = None if is_free else self._next_channel() + secrets.randbelow(_CHANNEL_SPREAD)
            cards = meeting.exchange({**offer, "instead": instead})
            if not (wishes := [card["instead"] for card in cards if card["instead"] is not None]):
                return channel, cards
            channel = max(wishes)

    def _next_channel(self) -> int:
        return max(self._channels.copy(), default=-1) + 1

    def leave(self, communicator: _native.Communicator, patience: float | None = None) -> None:
        """Lets the group's collectives finish, for at most `patience` seconds. An endpoint's last group closes it."""
        if group := self._groups.get(communicator):
            group.sequencer.close(patience)
            try:
                communicator.close()
            finally:
                if self._groups.pop(communicator, None):
                    self._endpoints.release(group.endpoint)

    def stats(self) -> Stats:
        return cast(Stats, self._endpoints.stats())

    def _at_exit(self) -> None:
        # A thread that is still in torch when the interpreter ends would crash the process.
        for communicator in reversed(list(self._groups)):
            self.leave(communicator, _EXIT_GRACE_SECONDS)
        callbacks.join_threads(_EXIT_GRACE_SECONDS)

    def _after_fork(self) -> None:
        for group in self._groups.values():
            group.sequencer.disown()
        self._start_afresh()


process = Process()
