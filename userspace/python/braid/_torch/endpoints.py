"""The process's endpoints, which its groups share. Most processes have one.

A job on one host stays on loopback. A later group with other hosts then gets a second endpoint, and so does one that
another interface leads to.
"""

from __future__ import annotations

import threading
from typing import Any

from braid import _native
from braid._torch import routing
from braid._torch.cuda import gpu_address


class Endpoints:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Oldest first, with the number of groups on each, counting those that are being made.
        self._users: dict[_native.Endpoint, int] = {}

    def all(self) -> list[_native.Endpoint]:
        return list(self._users)

    def acquire(self, rank: int, world: int, route: str | None) -> _native.Endpoint:
        """An endpoint on the interface that holds or reaches `route`, which is opened if there is none."""
        with self._lock:
            suitable = (each for each in self._users if routing.serves(each.ip, route))
            endpoint = next(suitable, None) or _native.Endpoint(
                rank, world, route, routing.interface_patterns(), gpu_address()
            )
            self._users[endpoint] = self._users.get(endpoint, 0) + 1
            return endpoint

    def share(self, endpoint: _native.Endpoint) -> None:
        with self._lock:
            self._users[endpoint] += 1

    def release(self, endpoint: _native.Endpoint) -> None:
        # The close is under the lock, so that whoever opens the next finds the ports and the NIC's queue free.
        with self._lock:
            self._users[endpoint] -= 1
            if not self._users[endpoint]:
                del self._users[endpoint]
                endpoint.close()

    def stats(self) -> dict[str, Any]:
        if not (endpoints := self.all()):
            raise RuntimeError('this process is in no braid group; call init_process_group("braid") first')
        counters = [endpoint.counters() for endpoint in endpoints]
        totals = {name: sum(each[name] for each in counters) for name in counters[0]}
        return {"link": endpoints[-1].link, "interface": endpoints[-1].interface, **totals}
