"""What the groups of one process share: the endpoints, the numbers of their channels, and their end.

Several threads may make groups at once, and none holds a lock while it waits for a member.
"""

from __future__ import annotations

import atexit
import hashlib
import json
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
from braid._torch.origin import busy_threads
from braid._torch.scheduler import BARRIER, Scheduler
from braid._torch.work import translated

# Raised whenever the members of a new group come to tell each other something else.
_VERSION = 3
# How long bad news may take to reach the other ranks; they poll the store 20 times a second.
_LAST_WORDS_SECONDS = 3.0
# How long an exiting rank lets unfinished collectives go on, since peers that do wait for them need its part.
_EXIT_GRACE_SECONDS = 5.0
# Groups that wanted the same channel each try again up to this far on, at random, so that they part.
_CHANNEL_SPREAD = 256
# Channels from here up are derived by a hash, for members that cannot meet; those above twice this are the library's.
_HASHED_CHANNELS = 1 << 29


class Membership(NamedTuple):
    communicator: _native.Communicator
    scheduler: Scheduler
    endpoint: _native.Endpoint
    # Each one's rank in the whole job, and its address.
    members: list[tuple[int, str]]
    place: int
    channel: int
    name: str
    # Kept alive for as long as the group lasts.
    owners: list[object]


class Process:
    def __init__(self) -> None:
        self._start_afresh()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

    def _start_afresh(self) -> None:
        self._endpoints = Endpoints()
        # Each number that was ever claimed, and the meeting that claimed it. `setdefault` does that in one step.
        self._channels: dict[int, object] = {}
        self._hashed_channels: dict[int, object] = {}
        self._groups: dict[_native.Communicator, Membership] = {}
        # Endpoints that stay open between groups, with those who want that.
        self._listeners: list[tuple[_native.Endpoint, object]] = []

    def join(
        self,
        store: dist.Store,
        members: list[int],
        place: int,
        name: str,
        timeout: float | None,
        succeeds: bool = False,
    ) -> Membership:
        """Meets the other `members`, which are ranks of the whole job, and proves that data gets through."""
        meeting = Meeting(store, members, place, timeout)
        with ExitStack() as on_failure:
            try:
                endpoint, addresses, channel = self._meet(meeting, store, members, place, on_failure)
                membership = self._open(endpoint, addresses, channel, name, succeeds)
            except (NeverJoinedError, _native.Error) as error:
                with suppress(_native.Error):
                    if isinstance(error, NeverJoinedError) and (endpoints := self._endpoints.all()):
                        endpoints[0].never_joined(error.ranks, str(error))
                    meeting.wait_until_heard(_LAST_WORDS_SECONDS)
                raise dist.DistBackendError(f"braid: {error}") from None
            on_failure.pop_all()
        # It also keeps the first rank, and so the store, from going away while another still reads the roster.
        self.greet(membership, timeout)
        return membership

    def join_known(
        self, endpoint: _native.Endpoint, members: list[tuple[int, str]], occasion: object, name: str, succeeds: bool
    ) -> Membership:
        """For members that have each other's addresses and the same new `occasion`, which is JSON. It sends nothing."""
        digest = hashlib.sha256(json.dumps(occasion).encode()).digest()
        channel = _HASHED_CHANNELS + int.from_bytes(digest, "little") % _HASHED_CHANNELS
        if self._hashed_channels.setdefault(channel, claim := object()) is not claim:
            raise ValueError("these ranks have made this group before; give a new uuid")
        with ExitStack() as on_failure:
            self._endpoints.share(endpoint)
            on_failure.callback(self._endpoints.release, endpoint)
            try:
                membership = self._open(endpoint, members, channel, name, succeeds)
            except _native.Error as error:
                raise translated(error) from None
            on_failure.pop_all()
        return membership

    def _open(
        self, endpoint: _native.Endpoint, members: list[tuple[int, str]], channel: int, name: str, succeeds: bool
    ) -> Membership:
        communicator = _native.Communicator(endpoint, members, channel, name, succeeds, busy_threads)
        place = [address for _, address in members].index(endpoint.address)
        membership = Membership(
            communicator, Scheduler(communicator, place), endpoint, members, place, channel, name, []
        )
        self._groups[communicator] = membership
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _native.watch_for_ctrl_c()
        return membership

    def greet(self, membership: Membership, timeout: float | None) -> None:
        """The first barrier, which the members may reach from any thread or callback."""
        try:
            membership.communicator.start((timeout, False, 0, None, ""), BARRIER, [], [], None, True)
        except BaseException as error:
            self.leave(membership)
            raise (translated(error) if isinstance(error, _native.Error) else error) from None

    def listen(self, store: dist.Store, rank: int, world: int, owner: object) -> _native.Endpoint:
        """An endpoint for peers that are not known yet. It stays open until `stop_listening`."""
        try:
            endpoint = self._endpoints.acquire(rank, world, routing.route_to_strangers(store))
        except _native.Error as error:
            raise translated(error) from None
        self._listeners.append((endpoint, owner))
        return endpoint

    def keep_listening(self, endpoint: _native.Endpoint, owner: object) -> None:
        self._endpoints.share(endpoint)
        self._listeners.append((endpoint, owner))

    def stop_listening(self, endpoint: _native.Endpoint, owner: object) -> None:
        with suppress(ValueError):
            self._listeners.remove((endpoint, owner))
            self._endpoints.release(endpoint)

    def _meet(
        self, meeting: Meeting, store: dist.Store, members: list[int], place: int, on_failure: ExitStack
    ) -> tuple[_native.Endpoint, list[tuple[int, str]], int]:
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
        return endpoint, addresses, channel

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

    def leave(
        self, group: Membership, patience: float | None = None, cause: str = "", linger: float | None = None
    ) -> None:
        """Collectives that last over `patience` seconds more fail with `cause`. An endpoint's last group closes it."""
        if self._groups.get(group.communicator):
            group.scheduler.close(patience, cause)
            try:
                group.communicator.close(linger)
            finally:
                group.scheduler.stop()
                if self._groups.pop(group.communicator, None):
                    group.owners.clear()
                    self._endpoints.release(group.endpoint)

    def stats(self) -> Stats:
        return cast(Stats, self._endpoints.stats())

    def _at_exit(self) -> None:
        # A thread that is still in torch when the interpreter ends would crash the process.
        for group in reversed(list(self._groups.values())):
            self.leave(group, _EXIT_GRACE_SECONDS, "the process exited in the middle of a collective")
        for endpoint, owner in list(self._listeners):
            self.stop_listening(endpoint, owner)
        callbacks.join_threads(_EXIT_GRACE_SECONDS)

    def _after_fork(self) -> None:
        for group in self._groups.values():
            group.scheduler.disown()
        self._start_afresh()


process = Process()
